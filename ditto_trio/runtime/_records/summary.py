"""What the table and the reports say about a record. None of it comes from a payload or an error's text."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ditto_trio._support.errors import summarise
from ditto_trio._support.usage import total_tokens

from .parts import GraphRecord, PlanRecord, StepRecord, StopReason

_Part: TypeAlias = PlanRecord | GraphRecord | StepRecord

_GENERATED_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_VERDICTS = {
    "error": "Stopped by an error",
    "cancelled": "Cancelled by its caller",
    "stopped": "Stopped on request",
    "shutdown": "Stopped by a shutdown",
    "paused": "Paused",
}


class SummaryRow(NamedTuple):
    """A step, or the heading of a plan or a graph run. The deeper rows that follow it are inside it.

    A step's `status` is that of its record, or "drained" if it was running at the stop and went on to
    succeed. A graph's is its stop reason. A plan's is "running", or says what its error means: "failed",
    "cancelled", "stopped" or "paused". `stopped_at` is when it was told to stop, if it was running then.
    A heading's `tokens` are those of all that is inside it.
    """

    record: PlanRecord | GraphRecord | StepRecord
    depth: int
    name: str
    status: str | None
    started_at: float | None
    ended_at: float | None
    stopped_at: float | None = None
    tokens: int | None = None
    worker: str | None = None


class RunSummary(NamedTuple):
    """A record, laid out for people. Times are seconds since the epoch.

    `verdict` says in words how the call ended. If an error ended it, that is `error`, and `failed_step` is
    the step that raised it, if one did. Errors that a plan caught are only in their own rows.
    """

    verdict: str
    rows: Sequence[SummaryRow]
    started_at: float
    ended_at: float
    stopped_at: float | None
    tokens: int
    error: BaseException | None
    failed_step: StepRecord | None


def summarise_run(
    graphs: Sequence[GraphRecord],
    reason: StopReason | None,
    stopped_at: float | None,
    error: BaseException | None,
) -> RunSummary:
    tree = _Tree(graphs)
    rows = list(_rows(tree, stopped_at))
    moments = [stopped_at, *(at for graph in graphs for at in (graph.started_at, graph.stopped_at))]
    moments += [at for row in rows for at in (row.started_at, row.ended_at)]
    known = [at for at in moments if at is not None] or [0.0]
    error = error if reason in (None, "error") else None
    failed_step = None

    # A plan learns of a graph's stop only once that graph has drained, so the graph knows better when it was.
    if reason is not None and (last := _graph_that_ended_it(tree, graphs, reason, error)):
        stopped_at = _earliest(last.stopped_at, stopped_at)
        failed_step = _first_failure(last) if reason == "error" else None

    verdict = _verdict(rows, reason, error)
    return RunSummary(
        verdict, rows, min(known), max(known), stopped_at, tree.tokens[None], error, failed_step
    )


class _Tree:
    """Which plans, graph runs and steps are inside which. `None` stands for the call itself."""

    def __init__(self, graphs: Sequence[GraphRecord]) -> None:
        self.graph_of = {step: graph for graph in graphs for step in graph.steps.values()}
        self.inside: dict[_Part | None, list[_Part]] = defaultdict(list)
        self._caller_of: dict[PlanRecord, StepRecord | None] = {}
        for graph in graphs:
            self._place(graph)
        # The call's own plan would head everything and say nothing, unless it is an agent.
        while len(top := self.inside[None]) == 1 and isinstance(plan := top[0], PlanRecord):
            if plan.name.startswith("agent "):
                break
            self.inside[None] = self.inside.pop(plan)

        # A step may pass on the usage of calls that it made, which then counts once.
        self.tokens: Counter[_Part | None] = Counter()
        for part in [*reversed(list(self._all_parts())), None]:
            own = total_tokens(part.usage) if isinstance(part, StepRecord) else None
            self.tokens[part] = max(own or 0, sum(self.tokens[each] for each in self.inside.get(part, ())))

    def _place(self, graph: GraphRecord) -> None:
        """Put a graph under its plan, each plan under its parent, and the outermost under its caller."""
        self.inside[graph] = list(graph.steps.values())
        caller = graph.parent if graph.parent in self.graph_of else None
        part: _Part = graph
        plan = graph.plan
        while plan is not None and plan not in self._caller_of:
            self._caller_of[plan] = caller
            self.inside[plan].append(part)
            part, plan = plan, plan.parent
        # A plan with another caller is around the calling step, and so is further out than it.
        self.inside[plan if plan is not None and self._caller_of[plan] is caller else caller].append(part)

    def _all_parts(self) -> Iterator[_Part]:
        pending = list(self.inside[None])
        while pending:
            yield (part := pending.pop())
            pending += self.inside.get(part, ())


def _rows(tree: _Tree, run_stopped_at: float | None) -> Iterator[SummaryRow]:
    # The step whose error stopped a graph was not itself told to stop.
    stopped = {graph for graph in tree.graph_of.values() if graph.stop_reason == "error"}
    culprits = {graph: _first_failure(graph) for graph in stopped}
    pending = [(0, part) for part in reversed(tree.inside[None])]
    while pending:
        depth, part = pending.pop()
        if isinstance(part, StepRecord):
            graph = tree.graph_of[part]
            stop = None if part is culprits.get(graph) else _earliest(graph.stopped_at, run_stopped_at)
            row = _step_row(part, depth, stop)
        else:
            row = _plan_row(part, depth) if isinstance(part, PlanRecord) else _graph_row(part, depth)
            row = row._replace(tokens=tree.tokens[part] or None)
        if not _is_single_call(part):
            yield row
            depth += 1
        pending += [(depth, each) for each in reversed(tree.inside.get(part, ()))]


def _is_single_call(part: _Part) -> bool:
    """Say whether this is a graph whose one step says all that its heading would."""
    if not isinstance(part, GraphRecord) or len(part.steps) != 1:
        return False
    (step,) = part.steps.values()
    return step.label is not None or part.graph_id == step.id == step.node


def _plan_row(plan: PlanRecord, depth: int) -> SummaryRow:
    status = None if plan.error is None else summarise(plan.error).status
    status = status or ("running" if plan.ended_at is None else None)
    return SummaryRow(plan, depth, plan.name, status, plan.started_at, plan.ended_at)


def _graph_row(graph: GraphRecord, depth: int) -> SummaryRow:
    ends = (step.ended_at or step.started_at or 0 for step in graph.steps.values())
    ended_at = max([graph.started_at, *ends])
    return SummaryRow(
        graph, depth, graph.graph_id, graph.stop_reason, graph.started_at, ended_at, graph.stopped_at
    )


def _step_row(step: StepRecord, depth: int, stop: float | None) -> SummaryRow:
    start, end = step.started_at, step.ended_at
    if stop is None or start is None or stop < start or (end is not None and end <= stop):
        stop = None
    status = "drained" if step.status == "succeeded" and stop is not None else step.status
    name = step.label or step.id
    return SummaryRow(step, depth, name, status, start, end, stop, total_tokens(step.usage), _worker(step))


def _worker(step: StepRecord) -> str | None:
    """Give a worker's id if somebody chose it, and otherwise its type and enough to tell replicas apart."""
    if step.worker is None:
        return None
    id = step.worker.worker_id
    return f"{step.worker.worker_type}-{id[:4]}" if _GENERATED_ID.fullmatch(id) else id


def _earliest(*moments: float | None) -> float | None:
    return min((at for at in moments if at is not None), default=None)


def _graph_that_ended_it(
    tree: _Tree, graphs: Sequence[GraphRecord], reason: StopReason, error: BaseException | None
) -> GraphRecord | None:
    top = [graph for graph in graphs if graph.parent not in tree.graph_of]
    if error is None:
        return top[-1] if top and top[-1].stop_reason == reason else None
    # Errors are compared by what is saved of them, so that a loaded record reads like the live one.
    wanted = summarise(error).args
    for graph in reversed(top):
        step = _first_failure(graph) if graph.stop_reason == "error" else None
        if step is not None and step.error is not None and summarise(step.error).args == wanted:
            return graph
    return None


def _first_failure(graph: GraphRecord) -> StepRecord | None:
    """Give the step that stopped a graph. Failures that were only results ended before the stop."""
    stop = graph.stopped_at or 0
    failed = (step for step in graph.steps.values() if step.status in ("failed", "unknown"))
    late = (step for step in failed if (step.ended_at or 0) >= stop)
    return min(late, key=lambda step: step.ended_at or 0, default=None)


def _verdict(rows: Sequence[SummaryRow], reason: StopReason | None, error: BaseException | None) -> str:
    if reason is not None:
        return _VERDICTS[reason]
    if error is not None:
        return "Ended with an error"
    if any(row.status == "running" for row in rows):
        return "Still running"
    return "Ran to its end" if rows else "Nothing has run"
