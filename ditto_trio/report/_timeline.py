"""A record as one HTML page. This works out what to say, and `timeline.js` draws it."""

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template
from typing import Any

from ditto_trio._support.errors import summarise
from ditto_trio._support.terminal import printable
from ditto_trio.contracts import to_json
from ditto_trio.runtime import GraphRecord, PlanRecord, RunRecord, SummaryRow

from ._json import encodable, payload_json

_PAYLOAD_CHARACTERS = 20_000


def render_timeline(record: RunRecord, *, title: str = "Run", payloads: bool = False) -> str:
    """Give a self-contained HTML page with a bar for each step. Save it as UTF-8.

    Inputs, outputs and errors' messages may hold secrets, and are in the page only with `payloads`.

    Each payload is cut at 20,000 characters.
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
    run = record.summary()
    number_of = {row.record: number for number, row in enumerate(run.rows)}
    graph_of = {step: graph for graph in record.graphs for step in graph.steps.values()}

    def offset(moment: float | None) -> float | None:
        return None if moment is None else round(moment - run.started_at, 6)

    def error_of(error: BaseException | None) -> dict[str, Any] | None:
        return None if error is None else vars(summarise(error, with_message=payloads))

    def particulars(row: SummaryRow) -> dict[str, Any]:
        part = row.record
        if isinstance(part, PlanRecord):
            return {"ending": row.status, "error": error_of(part.error)}
        graph = part if isinstance(part, GraphRecord) else graph_of[part]
        shared = {"run": graph.run_id, "graphStop": offset(graph.stopped_at)}
        if isinstance(part, GraphRecord):
            return shared | {"ending": row.status, "size": len(part.steps)}
        return shared | {
            "id": part.id if part.label else None,
            "node": part.node,
            "graph": graph.graph_id,
            "status": row.status,
            "needs": [number_of[graph.steps[id]] for id in part.depends_on if id in graph.steps],
            "worker": row.worker,
            "address": to_json(part.worker),
            "attempts": part.attempts,
            "unknownAttempts": part.unknown_attempts or None,
            "usage": to_json(part.usage),
            "error": error_of(part.error),
            "input": _payload(part.input) if payloads else None,
            "output": _payload(part.output) if payloads else None,
        }

    def describe(row: SummaryRow) -> dict[str, Any]:
        times = {"start": offset(row.started_at), "end": offset(row.ended_at), "stop": offset(row.stopped_at)}
        facts = {"depth": row.depth, "name": printable(row.name), "tokens": row.tokens, **times}
        return {key: value for key, value in (facts | particulars(row)).items() if value is not None}

    return {
        "verdict": run.verdict,
        "reason": record.stop_reason or (None if run.error is None else "error"),
        "error": error_of(run.error),
        "failedStep": number_of[run.failed_step] if run.failed_step else None,
        "stop": offset(run.stopped_at),
        "began": run.started_at,
        "duration": offset(run.ended_at),
        "tokens": run.tokens,
        "payloads": payloads,
        "rows": [describe(row) for row in run.rows],
    }


def _payload(value: object) -> str | None:
    if value is None:
        return None
    text = json.dumps(payload_json(value), ensure_ascii=False, indent=2)
    cut = len(text) - _PAYLOAD_CHARACTERS
    return text if cut <= 0 else f"{text[:_PAYLOAD_CHARACTERS]}\n… and {cut:,} more characters"
