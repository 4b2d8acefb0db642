import re

import pytest

from ditto_trio import START, Graph, GraphError, NodeType, RunRecord, Step, optional
from ditto_trio.report import dump_record, load_record, render_mermaid
from tests.support.lab import gives, graph_of, lab, raises
from tests.support.records import record_of, troubled_graph

pytestmark = pytest.mark.anyio


def classes(source):
    return dict(re.findall(r'"(\w+)<br>.*:::(\w+)', source))


def test_steps_are_boxes_and_dependencies_are_arrows():
    say = NodeType("TEXT.SAY", str, str)
    ask, maybe, end = (Step(id, say) for id in ("ask", "maybe", "end"))
    graph = (
        Graph("talk")
        .step(ask, START, str)
        .step(maybe, ask, lambda *_: "", when=lambda *_: True)
        .step(end, ask & optional(maybe), lambda *_: "")
    )
    assert render_mermaid(graph).splitlines() == [
        "flowchart LR",
        '    s0["ask<br>TEXT.SAY"]',
        '    s1(["maybe<br>TEXT.SAY"])',
        '    s2["end<br>TEXT.SAY"]',
        "    s0 --> s1",
        "    s0 --> s2",
        "    s1 -.-> s2",
    ]


async def test_record_colours_each_step_and_says_its_status_in_words():
    graph = troubled_graph()
    record = await record_of(graph, error_grace=0)
    source = render_mermaid(graph, record)
    assert classes(source) == {
        "first": "succeeded",
        "unwanted": "skipped",
        "bad": "failed",
        "slow": "drained",
        "endless": "cancelled",
        "last": "not_started",
    }
    fills = dict(re.findall(r"classDef (\w+) fill:(#\w+)", source))
    assert fills.keys() == set(classes(source).values())
    assert len(set(fills.values())) == len(fills)
    assert '"last<br>LAB.DO<br>not started"' in source
    assert render_mermaid(graph, load_record(dump_record(record))) == source


async def test_latest_run_of_that_graph_gives_the_colours():
    outcomes = [gives(1), raises(KeyError())]
    graph, record = graph_of("twice", a=lambda ctx: outcomes.pop()(ctx)), RunRecord()

    async def body(plan):
        with pytest.raises(KeyError):
            await plan.run(graph, None)
        await plan.run(graph, None)
        with pytest.raises(KeyError):
            await plan.run(graph_of("other", a=raises(KeyError())), None)

    async with lab() as runtime:
        await runtime.plan(body, record=record)
    assert classes(render_mermaid(graph, record)) == {"a": "succeeded"}


@pytest.mark.parametrize(
    "id",
    ['"]\nclick s0 "x"', "<img src=x>", "`**bold**`", "$$x$$", "%%{init: {}}%%", "#35;", "fa:fa-car", "茶 é"],
)
def test_ids_stay_text(id):
    _, line = render_mermaid(graph_of(**{id: gives(1)})).splitlines()
    label = re.fullmatch(r'    s0\["((?:[\w ,./-]|#\d+;)*)<br>LAB\.DO"\]', line)[1]
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == id.replace("\n", "\\n")


async def test_record_of_another_graph_and_swapped_arguments_are_refused():
    graph, record = graph_of(a=gives(1)), await record_of(graph_of(b=gives(1)))
    with pytest.raises(GraphError, match="no run of graph 'g'"):
        render_mermaid(graph, record)
    with pytest.raises(GraphError, match="not a RunRecord"):
        render_mermaid(record, graph)
