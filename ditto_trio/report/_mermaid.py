"""A graph as a Mermaid flowchart."""

import re
from typing import Any

from ditto_trio._support.terminal import printable
from ditto_trio.contracts import MisuseError
from ditto_trio.runtime import Graph, RunRecord

# Each sets its text colour too, so that it reads the same on a light page and a dark one.
_STYLES = {
    "succeeded": "fill:#d9f2e0,stroke:#23864a,color:#0d3a1e",
    "drained": "fill:#dbe9ff,stroke:#2468d6,color:#0b2a5c",
    "failed": "fill:#ffdedb,stroke:#d02f2f,color:#5c0f0f,stroke-width:3px",
    "cancelled": "fill:#ffecc7,stroke:#b87400,color:#4d3000",
    "unknown": "fill:#f0deff,stroke:#8f47d1,color:#3a1261",
    "paused": "fill:#d5f3f5,stroke:#0d8791,color:#053a3f",
    "running": "fill:#ffffff,stroke:#2468d6,color:#0b2a5c",
    "skipped": "fill:#eceef1,stroke:#8b939e,color:#4b535e",
    "not_started": "fill:#ffffff,stroke:#8b939e,color:#4b535e,stroke-dasharray:4 3",
}

# Mermaid reads Markdown, HTML, maths, icons and directives in a label, so only plain characters stay.
_SPECIAL = re.compile(r"[^\w .,/-]|_|(?<=direction) |(?<=\d)\.|^[ -]")


def render_mermaid(graph: Graph[Any], record: RunRecord | None = None) -> str:
    """Give the source of a flowchart. With a `record`, steps show how they ended in the graph's latest run.

    A step with a `when` has rounded ends, and an `optional` dependency is a dotted arrow.
    """
    if not isinstance(graph, Graph):
        raise MisuseError(f"render_mermaid takes a Graph and then a record, not a {type(graph).__name__}.")
    steps = graph.steps
    statuses = {} if record is None else _statuses(graph, record)
    names = {step.id: f"s{n}" for n, step in enumerate(steps)}  # an id may be anything, even "end"

    lines = ["flowchart LR"]
    for step in steps:
        status = statuses.get(step.id)
        parts = [step.id, step.node.name, *([status.replace("_", " ")] if status else [])]
        label = '"' + "<br>".join(map(_text, parts)) + '"'
        shape = f"([{label}])" if step.when else f"[{label}]"
        lines.append(f"{names[step.id]}{shape}" + (f":::{status}" if status else ""))
    for step in steps:
        lines += [
            f"{names[id]} {'-.->' if id in step.optional else '-->'} {names[step.id]}" for id in step.needs
        ]
    lines += [
        f"classDef {status} {style}" for status, style in _STYLES.items() if status in statuses.values()
    ]
    return "\n    ".join(lines) + "\n"


def _statuses(graph: Graph[Any], record: RunRecord) -> dict[str, str]:
    ids = {step.id for step in graph.steps}
    for run in reversed(record.graphs):
        if run.graph_id == graph.id and run.steps.keys() == ids:
            status_of = {row.record: str(row.status) for row in record.summary().rows}
            return {id: status_of[step] for id, step in run.steps.items()}
    raise MisuseError(
        f"The record has no run of graph {graph.id!r}. Pass it as record= to the call that runs it."
    )


def _text(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"#{ord(match[0])};", printable(text))
