"""An agent file as a Mermaid flowchart: a box for each graph, and one for the outer loop."""

from collections.abc import Iterator

from ._model import INPUT, OUTPUT, Definition, FileGraph, OuterLoop


def draw(definition: Definition) -> str:
    # Shapes get numbered names, because an id may be a word of Mermaid's, such as "end".
    boxes = {name: f"g{number}" for number, name in enumerate(definition.graphs)}
    lines, calls = ["flowchart LR"], []
    for name, graph in definition.graphs.items():
        shapes = {id: f"{boxes[name]}n{number}" for number, id in enumerate([*graph.nodes, INPUT, OUTPUT])}
        lines += [f"subgraph {boxes[name]}[{_label(name)}]", *_indent(_graph(graph, shapes)), "end"]
        calls += [f"{shapes[id]} -.- {boxes[node.graph]}" for id, node in graph.nodes.items() if node.graph]
    if loop := definition.loop:
        shapes = {name: f"s{number}" for number, name in enumerate(loop.steps)}
        title = _label(f"loop, at most {loop.rounds} rounds")
        lines += [f"subgraph outer[{title}]", *_indent(_loop(loop, shapes)), "end"]
        calls += [f"{shapes[name]} -.- {boxes[step.graph]}" for name, step in loop.steps.items()]
    return "\n    ".join(lines + calls) + "\n"


def _graph(graph: FileGraph, shapes: dict[str, str]) -> Iterator[str]:
    for id, node in graph.nodes.items():
        label = _label(id, node.type or node.graph)
        yield f"{shapes[id]}[{label}]" if node.type else f"{shapes[id]}[[{label}]]"
    if INPUT in graph.output_conditions or any(INPUT in node.conditions for node in graph.nodes.values()):
        yield f'{shapes[INPUT]}(["input"])'
    if graph.output_conditions:
        yield f'{shapes[OUTPUT]}(["output"])'
    for id, node in graph.nodes.items():
        for source in node.depends_on | node.conditions:
            yield f"{shapes[source]} {_arrow(source in node.conditions)} {shapes[id]}"
    for source in graph.output_conditions:
        yield f"{shapes[source]} {_arrow(True)} {shapes[OUTPUT]}"
    for loop in graph.loops:
        label = _label(f"{'at most ' if loop.until else ''}{loop.rounds} rounds")
        yield f"{shapes[loop.end]} ==>|{label}| {shapes[loop.entry]}"


def _loop(loop: OuterLoop, shapes: dict[str, str]) -> Iterator[str]:
    yield f'entry(["start"]) --> {shapes[loop.entry]}'
    endings: dict[str, str] = {}
    for name, step in loop.steps.items():
        yield f"{shapes[name]}[{_label(name)}]"
        for transition in step.transitions:
            if transition.end:
                ending = endings.setdefault(transition.end, f"e{len(endings)}")
                target = f"{ending}([{_label(transition.end)}])"
            else:
                target = shapes[transition.next]
            yield f"{shapes[name]} {_arrow(transition.when is not None)} {target}"


def _arrow(has_condition: bool) -> str:
    return '-->|"if"|' if has_condition else "-->"


def _label(*lines: str) -> str:
    # Ids hold nothing else that Mermaid would read as markup.
    return '"' + "<br>".join(lines).replace("_", "#95;") + '"'


def _indent(lines: Iterator[str]) -> list[str]:
    return [f"    {line}" for line in lines]
