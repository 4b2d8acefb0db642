"""A record as a table, for `print(record)`."""

from collections import Counter
from unicodedata import combining, east_asian_width

from ditto_trio._support.usage import total_tokens

from . import summary
from .record import RunRecord

_HEADINGS = ("step", "node", "status", "start", "took", "worker", "attempts", "tokens", "error")
_NUMBERS = ("start", "took", "attempts", "tokens")


def table(record: RunRecord) -> str:
    began, ended = summary.span(record)
    rows: list[dict[str, str]] = []
    counts: Counter[str] = Counter()
    for depth, graph, step in summary.outline(record):
        if step is None:
            stop = f"({graph.stop_reason})" if graph.stop_reason else ""
            rows.append({"step": f"{'  ' * depth}{graph.graph_id}:", "status": stop})
            continue
        status = summary.outcome(step, summary.stop_moment(record, graph)).replace("_", " ")
        counts[status] += 1
        tokens, start, end = total_tokens(step.usage), step.started_at, step.ended_at
        rows.append(
            {
                "step": "  " * depth + step.id,
                "node": step.node,
                "status": status,
                "start": "" if start is None else _duration(start - began),
                "took": "" if start is None or end is None else _duration(end - start),
                "worker": summary.worker_label(step),
                "attempts": str(step.attempts) if step.attempts > 1 else "",
                "tokens": "" if tokens is None else f"{tokens:,}",
                "error": "" if step.error is None else str(summary.summarise(step.error)),
            }
        )

    footer = summary.verdict(record)
    if (stopped_at := summary.run_stop_moment(record)) is not None:
        footer += f" at {_duration(stopped_at - began)}"
    if not counts:
        return f"{footer}."
    footer += f". {', '.join(f'{n:,} {status}' for status, n in counts.items())}"
    footer += f" in {_duration(ended - began)}"
    if tokens := summary.tokens_of_run(record):
        footer += f", {tokens:,} tokens"
    return "\n".join([*_aligned(rows), f"{footer}."])


def _aligned(rows: list[dict[str, str]]) -> list[str]:
    columns = []
    for heading in _HEADINGS:
        cells = [summary.printable(row.get(heading, "")) for row in rows]
        if any(cells):
            width = max(map(_width, [heading, *cells]))
            pad = str.rjust if heading in _NUMBERS else str.ljust
            columns.append([pad(cell, width + len(cell) - _width(cell)) for cell in [heading, *cells]])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def _width(text: str) -> int:
    """Count a terminal's columns, of which a Chinese character takes two and a combining accent none."""
    if text.isascii():
        return len(text)
    return sum(2 if east_asian_width(c) in ("W", "F") else 1 for c in text if not combining(c))


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
