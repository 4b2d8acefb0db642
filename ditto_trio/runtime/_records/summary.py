"""What the table and the reports say about a record. None of it comes from a payload or an error's text."""

import re
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from ditto_trio._support.usage import total_tokens
from ditto_trio._support.waiting import first_error
from ditto_trio.contracts import DittoError

from .record import GraphRecord, RunRecord, StepRecord

_GENERATED_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

STOPS = {
    None: "Ran to its end",
    "error": "Stopped by an error",
    "cancelled": "Cancelled by its caller",
    "stopped": "Stopped on request",
    "shutdown": "Stopped by a shutdown",
    "paused": "Paused",
}


class Row(NamedTuple):
    """A step, or the heading of a graph run if `step` is None."""

    depth: int
    graph: GraphRecord
    step: StepRecord | None


class ErrorSummary(Exception):
    """Stands for an error where the error itself cannot go: in a report, and in a record that was loaded."""

    def __init__(self, type: str, code: str | None, raised_at: str | None, message: str | None) -> None:
        super().__init__(type, code, raised_at, message)
        self.type, self.code, self.raised_at, self.message = type, code, raised_at, message

    def __str__(self) -> str:
        return f"{self.type} {self.code}" if self.code else self.type


def summarise(error: BaseException, *, with_message: bool = False) -> ErrorSummary:
    """Give an error's type, code and place. A group is known by its first member."""
    if isinstance(error, ErrorSummary):
        return ErrorSummary(error.type, error.code, error.raised_at, error.message if with_message else None)
    error = first_error(error)
    raised_at = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith("ditto_trio.runtime."):
            raised_at = f"{PurePath(frame.f_code.co_filename).name}:{line} in {frame.f_code.co_name}"
    code = error.code if isinstance(error, DittoError) else None
    return ErrorSummary(type(error).__name__, code, raised_at, text_of(error, str) if with_message else None)


def text_of(value: object, convert: Callable[[object], str]) -> str:
    """Call `str` or `repr`. A run that went wrong is when an object is likely to be too broken for them."""
    try:
        return convert(value)
    except Exception:
        return f"<{type(value).__name__}>"


def steps_of(record: RunRecord) -> list[StepRecord]:
    return [step for graph in record.graphs for step in graph.steps.values()]


def outline(record: RunRecord) -> Iterator[Row]:
    """Give the graph runs in order, each under the step that started it. A single call has no heading."""
    known = set(steps_of(record))
    started_by: dict[StepRecord | None, list[GraphRecord]] = defaultdict(list)
    for graph in record.graphs:
        started_by[graph.parent if graph.parent in known else None].append(graph)

    pending = [Row(0, graph, None) for graph in reversed(started_by[None])]
    while pending:
        depth, graph, step = row = pending.pop()
        if step is not None:
            yield row
            pending += [Row(depth + 1, nested, None) for nested in reversed(started_by.get(step, ()))]
            continue
        steps = list(graph.steps.values())
        if len(steps) != 1 or not graph.graph_id == steps[0].id == steps[0].node:
            yield row
            depth += 1
        pending += [Row(depth, graph, step) for step in reversed(steps)]


def span(record: RunRecord) -> tuple[float, float]:
    """Give the first and the last moment that the record knows of."""
    moments = [record.stopped_at, *(at for g in record.graphs for at in (g.started_at, g.stopped_at))]
    moments += [at for step in steps_of(record) for at in (step.started_at, step.ended_at)]
    known = [at for at in moments if at is not None] or [0.0]
    return min(known), max(known)


def stop_moment(record: RunRecord, graph: GraphRecord) -> float | None:
    """Give when a graph was first told to stop, by itself or with the whole call."""
    return min((at for at in (graph.stopped_at, record.stopped_at) if at is not None), default=None)


def run_stop_moment(record: RunRecord) -> float | None:
    """Give when the call began to stop. A plan learns of a graph's error only once that graph has drained."""
    last = next((graph for graph in reversed(record.graphs) if graph.steps is record.steps), None)
    if last is not None and record.stop_reason is not None and last.stop_reason == record.stop_reason:
        return stop_moment(record, last)
    return record.stopped_at


def outcome(step: StepRecord, stop: float | None) -> str:
    """Give a step's status, or "drained" if it was running at the stop and went on to succeed."""
    if step.status != "succeeded" or stop is None or step.started_at is None or step.ended_at is None:
        return step.status
    return "drained" if step.started_at <= stop < step.ended_at else step.status


def tokens_of_run(record: RunRecord) -> int:
    """Add up the tokens. A step may pass on the usage of calls that it made, which then counts once."""
    below: Counter[StepRecord | None] = Counter()
    known = set(steps_of(record))
    for graph in reversed(record.graphs):  # a nested graph begins after the one around it
        used = sum(max(total_tokens(step.usage) or 0, below[step]) for step in graph.steps.values())
        below[graph.parent if graph.parent in known else None] += used
    return below[None]


def worker_label(step: StepRecord) -> str:
    """Give a worker's id if somebody chose it, and otherwise its type and enough to tell replicas apart."""
    if step.worker is None:
        return ""
    id = step.worker.worker_id
    return f"{step.worker.worker_type}-{id[:4]}" if _GENERATED_ID.fullmatch(id) else id


def verdict(record: RunRecord) -> str:
    steps = steps_of(record)
    if record.stop_reason is None and any(step.status == "running" for step in steps):
        return "Still running"
    return STOPS[record.stop_reason] if record.graphs or record.stop_reason else "Nothing has run"


def printable(text: str) -> str:
    """Spell out line breaks and control characters, which would otherwise act on a terminal or a diagram."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
