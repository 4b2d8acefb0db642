"""A record as one HTML page. This works out what to say, and `timeline.js` draws it."""

import base64
import hashlib
import html
import json
from collections import Counter
from importlib import resources
from string import Template
from typing import Any

from ditto_trio._support.usage import total_tokens
from ditto_trio.contracts import to_json
from ditto_trio.runtime import GraphRecord, RunRecord, StepRecord
from ditto_trio.runtime._records import summary as _summary

from ._json import encodable, payload_json

_PAYLOAD_CHARACTERS = 20_000


def render_timeline(record: RunRecord, *, title: str = "Run", payloads: bool = False) -> str:
    """Give a self-contained HTML page with a bar for each step. Save it as UTF-8.

    Inputs, outputs and errors' messages may hold secrets, and are in the page only with `payloads`.
    """
    page, style, script = (
        resources.files(__package__).joinpath(f"timeline.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    data = json.dumps(_describe(record, payloads), ensure_ascii=False, separators=(",", ":"))
    return Template(page).substitute(
        title=encodable(html.escape(title)),
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}",
        style=style,
        script=script,
        data=encodable(data).replace("<", "\\u003c"),  # or "</script>" in a step's id would end the element
    )


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _describe(record: RunRecord, payloads: bool) -> dict[str, Any]:
    began, ended = _summary.span(record)
    outline = list(_summary.outline(record))
    row_of = {row.step: number for number, row in enumerate(outline)}
    runs = Counter(graph.graph_id for graph in record.graphs)
    rounds: Counter[str] = Counter()

    def offset(moment: float | None) -> float | None:
        return None if moment is None else round(moment - began, 6)

    def heading(graph: GraphRecord) -> dict[str, Any]:
        rounds[graph.graph_id] += 1
        ends = (step.ended_at or step.started_at or 0 for step in graph.steps.values())
        return {
            "name": _summary.printable(graph.graph_id),
            "round": rounds[graph.graph_id] if runs[graph.graph_id] > 1 else None,
            "size": len(graph.steps),
            "start": offset(graph.started_at),
            "end": offset(max([graph.started_at, *ends])),
            "verdict": graph.stop_reason and _summary.STOPS[graph.stop_reason],
        }

    def bar(graph: GraphRecord, step: StepRecord) -> dict[str, Any]:
        return {
            "name": _summary.printable(step.id),
            "node": step.node,
            "graph": graph.graph_id,
            "status": _summary.outcome(step, _summary.stop_moment(record, graph)),
            "needs": [row_of[graph.steps[id]] for id in step.depends_on if id in graph.steps],
            "start": offset(step.started_at),
            "end": offset(step.ended_at),
            "worker": _summary.worker_label(step) or None,
            "address": to_json(step.worker),
            "attempts": step.attempts,
            "tokens": total_tokens(step.usage),
            "usage": to_json(step.usage),
            "error": None
            if step.error is None
            else vars(_summary.summarise(step.error, with_message=payloads)),
            "input": _payload(step.input) if payloads else None,
            "output": _payload(step.output) if payloads else None,
        }

    rows = []
    for depth, graph, step in outline:
        row = {"depth": depth, "run": graph.run_id, "stop": offset(_summary.stop_moment(record, graph))}
        row |= heading(graph) if step is None else bar(graph, step)
        rows.append({key: value for key, value in row.items() if value is not None})

    return {
        "verdict": _summary.verdict(record),
        "reason": record.stop_reason,
        "stop": offset(_summary.run_stop_moment(record)),
        "began": began,
        "duration": offset(ended),
        "tokens": _summary.tokens_of_run(record),
        "payloads": payloads,
        "rows": rows,
    }


def _payload(value: object) -> str | None:
    if value is None:
        return None
    text = json.dumps(payload_json(value), ensure_ascii=False, indent=2)
    cut = len(text) - _PAYLOAD_CHARACTERS
    return text if cut <= 0 else f"{text[:_PAYLOAD_CHARACTERS]}\n… and {cut:,} more characters"
