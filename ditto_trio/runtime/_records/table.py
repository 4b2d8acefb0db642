"""A record as a table, for `print(record)`."""

from collections import Counter

from ditto_trio._support.errors import summarise
from ditto_trio._support.terminal import table

from .parts import GraphRecord, StepRecord
from .summary import RunSummary, SummaryRow

_HEADINGS = ("step", "node", "status", "start", "took", "worker", "attempts", "tokens", "error")
_NUMBERS = ("start", "took", "attempts", "tokens")


def table_of(run: RunSummary) -> str:
    rows = [_cells(row, run.started_at) for row in run.rows]
    counts = Counter(
        cells["status"]
        for cells, row in zip(rows, run.rows, strict=True)
        if isinstance(row.record, StepRecord)
    )
    footer = run.verdict
    if run.stopped_at is not None:
        footer += f" at {_duration(run.stopped_at - run.started_at)}"
    if run.error is not None and run.failed_step is None:  # no step's row says what ended the run
        footer += f" ({summarise(run.error)})"
    if not counts:
        return f"{footer}."
    footer += f". {', '.join(f'{n:,} {status}' for status, n in counts.items())}"
    footer += f" in {_duration(run.ended_at - run.started_at)}"
    if run.tokens:
        footer += f", {run.tokens:,} tokens"
    used = [heading for heading in _HEADINGS if any(cells.get(heading) for cells in rows)]
    lines = table(used, ([cells.get(heading, "") for heading in used] for cells in rows), numbers=_NUMBERS)
    return f"{lines}\n{footer}."


def _cells(row: SummaryRow, began: float) -> dict[str, str]:
    part, start, end = row.record, row.started_at, row.ended_at
    name = "  " * row.depth + row.name
    cells = {"step": f"{name}:", "status": f"({row.status})" if row.status else ""}
    if isinstance(part, GraphRecord):
        return cells
    cells |= {
        "start": "" if start is None else _duration(start - began),
        "took": "" if start is None or end is None else _duration(end - start),
        "tokens": "" if row.tokens is None else f"{row.tokens:,}",
        "error": "" if part.error is None else str(summarise(part.error)),
    }
    if isinstance(part, StepRecord):
        cells |= {
            "step": name,
            "node": part.node,
            "status": str(row.status).replace("_", " "),
            "worker": row.worker or "",
            "attempts": _attempts(part),
        }
    return cells


def _attempts(step: StepRecord) -> str:
    if step.unknown_attempts:
        return f"{step.attempts} ({step.unknown_attempts} unknown)"
    return str(step.attempts) if step.attempts > 1 else ""


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
