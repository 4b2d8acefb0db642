"""The steps of one open durable run.

Invariants:

1. No step is dispatched until its intent is stored. The intent is replaced only by what is certain: an
   output, a failure, a question, or the knowledge that the step never ran. Otherwise it stays, as "unknown".
2. Between a handler's end and the putting of its entry there is no await, so no cancellation can lose it.
3. After `abort`, no step starts, and the call raises that error even if a plan swallows it.
"""

import time
from collections.abc import Callable
from typing import Any

from ditto_trio.contracts import ContractError, NodeResult, StepTimeoutError, from_json
from ditto_trio.runtime._core.call import Call
from ditto_trio.runtime._core.failures import take_apart
from ditto_trio.runtime._core.scheduler import GraphRun
from ditto_trio.runtime._core.step import StepRun
from ditto_trio.runtime._describe.step_spec import StepSpec
from ditto_trio.runtime._durable import step_key

from ._contracts import CheckpointError
from ._entries import Entries, Entry, stored_step
from ._pauses import Pauses
from ._values import entry_text, is_failure, round_trip, shape_of
from ._writer import Writer


class Steps:
    """Restores, holds back or dispatches each step, and stores what becomes of it."""

    def __init__(self, run_id: str, holder: Call, header: Entry, entries: Entries, writer: Writer) -> None:
        self.run_id = run_id
        self.holder = holder
        self.entries = entries
        self.writer = writer
        self.pauses = Pauses(run_id, entries)
        self.seed: str = header["seed"]
        self.finished: bool = header["finished"]
        self.error: CheckpointError | None = None
        self.repeats: dict[GraphRun, Entry] = {}  # graphs whose outcome is final, and is being shown again
        self._shapes = {step["round"]: step["shape"] for step in entries.steps.values() if "round" in step}
        self._last_round = max(self._shapes, default=0)
        self._round: GraphRun | None = None
        self._shape = ""

    def abort(self, error: CheckpointError) -> CheckpointError:
        """Start no more steps. If another process has taken over, cancel the running ones too."""
        self.error = self.error or error
        if error.code == "CLAIM_LOST" and self.holder.reason is None:
            self.holder.fail(f"Run {self.run_id!r}", error)
            self.holder.halt("error", 0)
        return self.error

    def changed(self, how: str) -> CheckpointError:
        return self.abort(
            CheckpointError(f"Run {self.run_id!r} cannot be resumed: {how}", code="RUN_CHANGED")
        )

    # Loops

    def _enter_round(self, run: GraphRun) -> None:
        if self._round is None or self._round.graph is not run.graph:
            self._shape = shape_of(run.graph)
        self._round, run.key = run, f"{self.seed}/{run.round}"
        if self._shapes.get(run.round, self._shape) != self._shape:
            raise self.changed(
                f"round {run.round} ran a graph of another shape than {run.graph.id!r} has now. "
                "Use the code that began it, or a new run id."
            )

    def end(self) -> bool:
        """The call has returned. Say whether its loop, if it has one, leaves nothing to try again."""
        if self._last_round > (self._round.round if self._round else 0):
            raise self.changed(
                f"its loop has ended before round {self._last_round}, which is stored. "
                "Use the code that began it, or a new run id."
            )
        return self._round is None or not has_loose_ends(self._round)

    # Steps that have been dispatched before

    async def step(self, step: StepRun) -> Any:
        if self.error is not None:
            raise self.error
        run = step.run
        if run.round and run is not self._round:
            self._enter_round(run)
        id = step.idempotency_key
        stored = self.entries.steps.get(id)
        if stored and "output" in stored and (stored["state"] == "succeeded" or self._was_used(step)):
            return self._restore(step, id, stored)
        if run in self.repeats and self.repeats[run]["outcome"] == "raised":
            raise _as_it_was(step, id, stored)
        if run in self.repeats or self.finished:
            raise self.changed(
                f"graph {run.graph.id!r} had ended without running step {step.spec.id!r}. "
                "Use the code that began it, or a new run id."
            )
        if stored is not None:
            self._hold_back(step, id, stored)
        return await self._perform(step, id, stored)

    def _restore(self, step: StepRun, id: str, stored: Entry) -> Any:
        try:
            return from_json(step.node.output, stored["output"])
        except ContractError as error:
            problem = f"of step {step.spec.id!r} is not what {step.node} declares. {error}."
        if stored.get("settled"):
            raise self._unknown(step, id, stored, f"The settled output {problem}")
        raise self.changed(f"the stored output {problem} Use the code that began it, or a new run id.")

    def _was_used(self, step: StepRun) -> bool:
        """Say whether anything that will not simply run again was built on a failed result."""
        run = step.run

        def stands(step_id: str) -> bool:
            stored = self.entries.steps.get(step_key(run.key, step_id))
            return stored is not None and stored["state"] != "failed"

        return run in self.repeats or 0 < run.round < self._last_round or _leads_to(run, step.spec, stands)

    def _hold_back(self, step: StepRun, id: str, stored: Entry) -> None:
        """Pause a step, unless it may run again."""
        if stored["state"] == "paused":
            questions = self.entries.open_questions(stored)
            if questions and len(questions) == len(stored["questions"]):
                self.pauses.add(step.run, questions)
                step.status = "paused"
                raise step.pause()
        elif (stored["state"] == "started" or stored.get("cutShort")) and not step.idempotent:
            raise self._unknown(step, id, stored)

    def _unknown(self, step: StepRun, id: str, stored: Entry, remark: str = "") -> BaseException:
        intent = self._intent(step) | {"at": stored["at"]}
        if intent != stored:
            self.writer.put(f"step:{id}", entry_text(intent))
        self.pauses.add(step.run, [stored_step(id, intent)], remark)
        step.status = "unknown"
        return step.pause()

    # Dispatching

    def _intent(self, step: StepRun) -> Entry:
        intent = {
            "state": "started",
            "graph": step.run.graph.id,
            "step": step.spec.id,
            "node": step.spec.node.name,
            "idempotent": bool(step.idempotent),
            "at": time.time(),
        }
        return intent | {"round": step.run.round, "shape": self._shape} if step.run.round else intent

    async def _perform(self, step: StepRun, id: str, stored: Entry | None) -> Any:
        key, intent = f"step:{id}", self._intent(step)
        self._put(step, key, intent)
        try:
            await self.writer.written()
            if self.error is not None:
                raise self.error
            await step.unless_stopping()
            output = await step.perform()
        except BaseException as raised:
            if not step.attempts:
                self.writer.put(key, None if stored is None else entry_text(stored))
            elif step.paused and not any(take_apart(raised, step.call.engine.cancelled_class)):
                paused = intent | {"state": "paused", "questions": self.pauses.unanswered(step)}
                self._put(step, key, paused)
                self.pauses.add(step.run, self.entries.open_questions(paused))
            elif _surely_failed(step, raised):
                self._put(step, key, intent | {"state": "failed"})
            raise
        finally:
            self.pauses.step_ended(step)

        try:
            plain, output = round_trip(output, step.node.output)
        except ContractError as error:
            raise self._unstorable(step, error) from error.__cause__
        ended = intent | {"state": "succeeded", "output": plain}
        if is_failure(output):
            ended |= {"state": "failed", "cutShort": _was_cut_short(output)}
        self._put(step, key, ended)
        return output

    def _put(self, step: StepRun, key: str, entry: Entry) -> None:
        try:
            self.writer.put(key, entry_text(entry), step.describe)
        except ContractError as error:
            raise self._unstorable(step, error) from None

    def _unstorable(self, step: StepRun, why: ContractError) -> CheckpointError:
        message = f"{step.describe()} has run, but what it gave cannot be stored, so it is unknown. {why}"
        step.unconfirmed = True  # or its record would say that it failed
        self.abort(error := CheckpointError(message, code="NOT_STORABLE"))
        return error


def has_loose_ends(run: GraphRun) -> bool:
    """Say whether a graph has returned with a failed result that nothing was built on."""

    def stands(step_id: str) -> bool:
        return step_id in run.outputs and not is_failure(run.outputs[step_id])

    failed = (spec for spec in run.index.steps if is_failure(run.outputs.get(spec.id)))
    return any(not _leads_to(run, spec, stands) for spec in failed)


def _leads_to(run: GraphRun, spec: StepSpec, wanted: Callable[[str], bool]) -> bool:
    """Say whether a step that depends on this one, however indirectly, is `wanted`."""
    seen, queue = set(), [spec]
    while queue:
        for dependant in run.index.dependants[queue.pop().position]:
            if dependant.id not in seen:
                if wanted(dependant.id):
                    return True
                seen.add(dependant.id)
                queue.append(dependant)
    return False


def _as_it_was(step: StepRun, id: str, stored: Entry | None) -> BaseException:
    """End a step that gave no output in a graph whose error is final, and let its siblings be restored."""
    if stored is not None:
        if step.record is not None:
            step.status = "running"
            step.announce_start(step.record)
        step.status = stored_step(id, stored).status
    return step.pause()


def _surely_failed(step: StepRun, raised: BaseException) -> bool:
    if not isinstance(raised, Exception):
        return step.status == "failed"  # it was cancelled between two attempts
    step.call.stopping()  # brings the branch's scope up to date with the caller's
    cut_short = isinstance(raised, StepTimeoutError) or step.branch.scope.cancel_called
    return not cut_short and step._failure_status(raised) == "failed"


def _was_cut_short(result: NodeResult[Any]) -> bool:
    return result.status != "failed" or (result.error is not None and result.error.code == "OUTCOME_UNKNOWN")
