"""The steps of one run of a graph: restoring outputs, keeping back doubtful steps, storing outcomes.

Invariants:

1. Before a step runs, an entry is stored that says it is about to: its *intent*. That is replaced only by
   what is certain: an output, a failure, a question, or the knowledge that it never ran. An intent that a
   resume finds means that the outcome is unknown.
2. There is no await between a handler's end and handing its outcome to the writer, so no cancellation can
   lose it.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ditto_trio._support.nodes import result_in
from ditto_trio.contracts import ContractError, JsonValue, from_json, to_json
from ditto_trio.runtime import Graph
from ditto_trio.runtime._durable import Asking, DurableStep, step_key

from ._caught import rebuild_error
from ._contracts import CheckpointError, Question, StoredStep
from ._entries import Entry, stored_step
from ._inbox import terms_of
from ._open_run import USE_OLD_CODE, OpenRun
from ._values import fingerprint, given_to, round_trip
from ._waiting import Activity, Waiter


@dataclass(slots=True)
class _Asked:
    """The questions of a running step, with those of the calls that it makes through `ctx`."""

    ever: dict[str, Entry]  # by id, with their terms
    attempt: int = 0
    times: Counter[str] = field(default_factory=Counter)
    unanswered: dict[str, JsonValue] = field(default_factory=dict)


class StoredGraph:
    """The runtime's `GraphJournal`. `marks` go into the entry of each step."""

    final: Entry | None = None  # its call, if the outcome is final and is only being shown again
    built_on = False  # a later round of its loop is stored
    can_wait = True
    notes_inputs = False  # so that a resume can tell it from look-alikes
    is_withdrawn: Callable[[], bool] = bool

    def __init__(self, run: OpenRun, graph: Graph[Any], key: str, activity: Activity, marks: Entry) -> None:
        self.key = key
        self._run = run
        self._graph = graph
        self._activity = activity
        self._marks = marks
        self._asked: dict[str, _Asked] = {}
        self._held: dict[str, Entry] = {}  # by step id
        self._failed: set[str] = set()  # steps whose output is a failed result
        self._succeeded: set[str] = set()

    @property
    def withdrawn(self) -> bool:
        return self.is_withdrawn()

    async def step(self, step: DurableStep) -> Any:
        run = self._run
        if run.error is not None:
            raise run.error
        id = step_key(self.key, step.id)
        stored = self._held.pop(step.id, None) or run.entries.steps.get(id)
        if stored and "output" in stored and (stored["state"] == "succeeded" or self._was_used(step.id)):
            return self._restore(step, id, stored)
        if self.final is not None and self.final["outcome"] == "raised":
            # Its siblings are still restored, so that the record shows them.
            raise step.hold("not_started" if stored is None else stored_step(id, stored).status)
        if self.final is not None or run.finished:
            raise run.changed(
                f"graph {self._graph.id!r} had ended without running step {step.id!r}", USE_OLD_CODE
            )
        if stored is not None:
            self._hold_back(step, id, stored)
        return await self._perform(step, id, stored)

    # Steps that have been dispatched before

    def _restore(self, step: DurableStep, id: str, stored: Entry) -> Any:
        try:
            output = from_json(step.node.output, stored["output"])
        except ContractError as error:
            problem = f"of step {step.id!r} is not what {step.node} declares. {error}"
        else:
            if stored.get("inDoubt"):
                step.mark_unknown()
            (self._succeeded if stored["state"] == "succeeded" else self._failed).add(step.id)
            return output
        if stored.get("settled"):
            self._run.waiting.remark = f"The settled output {problem}."
            raise self._unknown(step, id, stored)
        raise self._run.changed(f"the stored output {problem}", USE_OLD_CODE)

    def _was_used(self, step_id: str) -> bool:
        """Say whether anything that will not simply run again was built on a failed result."""

        def stands(step_id: str) -> bool:
            stored = self._run.entries.steps.get(step_key(self.key, step_id))
            return stored is not None and stored["state"] != "failed"

        return self.final is not None or self.built_on or self._leads_to(step_id, stands)

    def has_loose_ends(self) -> bool:
        """Say whether the graph has returned with a failed result that nothing was built on."""
        return any(not self._leads_to(id, self._succeeded.__contains__) for id in self._failed)

    @cached_property
    def _dependants(self) -> Mapping[str, list[str]]:
        dependants: dict[str, list[str]] = {spec.id: [] for spec in self._graph.steps}
        for spec in self._graph.steps:
            for id in spec.needs:
                dependants[id].append(spec.id)
        return dependants

    def _leads_to(self, step_id: str, wanted: Callable[[str], bool]) -> bool:
        """Say whether a step that depends on this one, however indirectly, is `wanted`."""
        seen, queue = set(), [step_id]
        while queue:
            for dependant in self._dependants[queue.pop()]:
                if dependant not in seen:
                    if wanted(dependant):
                        return True
                    seen.add(dependant)
                    queue.append(dependant)
        return False

    def _hold_back(self, step: DurableStep, id: str, stored: Entry) -> None:
        """Pause a step, unless it may run again."""
        if stored["state"] == "paused":
            if not self._can_go_on(stored):
                self._held[step.id] = stored
                raise step.hold("paused")
        elif not step.idempotent:
            needs_leave = not self._run.retry_failed and not stored.get("mayRetry")
            if stored["state"] == "started" or stored.get("cutShort") or needs_leave:
                raise self._unknown(step, id, stored)

    def _unknown(self, step: DurableStep, id: str, stored: Entry) -> BaseException:
        intent = self._held[step.id] = self._intent(step, _ever_asked(stored)) | {"at": stored["at"]}
        if intent != stored:
            self._run.put(f"step:{id}", intent)
        return step.hold("unknown")

    # Dispatching

    def _intent(self, step: DurableStep, asked: Mapping[str, Entry]) -> Entry:
        intent = {
            "state": "started",
            "graph": self._graph.id,
            "step": step.id,
            "node": step.node.name,
            "idempotent": bool(step.idempotent),
            "at": time.time(),
            **self._marks,
        }
        if self.notes_inputs:
            intent["given"] = given_to(step.input)
        return intent | {"asked": asked} if asked else intent

    async def _perform(self, step: DurableStep, id: str, stored: Entry | None) -> Any:
        run, key = self._run, f"step:{id}"
        asked = self._asked[step.id] = _Asked(_ever_asked(stored))
        intent = self._intent(step, asked.ever)
        self._put(step, key, intent)
        try:
            await run.writer.written()
            if run.error is not None:
                raise run.error
            output = await step.perform()
        except BaseException as raised:
            intent |= {"asked": asked.ever} if asked.ever else {}
            if not step.attempts:
                run.put(key, stored)
            elif (ending := step.ending(raised)) == "paused":
                self._held[step.id] = intent | {"state": "paused", "questions": asked.unanswered}
                self._put(step, key, self._held[step.id])
            elif ending == "failed":
                self._put(step, key, intent | {"state": "failed"})
            raise
        finally:
            del self._asked[step.id]

        try:
            plain, output = round_trip(output, step.node.output)
        except ContractError as error:
            raise self._unstorable(step, error) from error.__cause__
        ended = intent | {"state": "succeeded", "output": plain}
        if step.marked_unknown:
            ended["inDoubt"] = True
        if (result := result_in(output)) is not None and result.status != "success":
            lost = (failure := result.exception()) is not None and failure.outcome_unknown
            ended |= {"state": "failed", "cutShort": result.status != "failed" or lost or step.marked_unknown}
        self._put(step, key, ended)
        (self._succeeded if ended["state"] == "succeeded" else self._failed).add(step.id)
        return output

    def _put(self, step: DurableStep, key: str, entry: Entry) -> None:
        try:
            self._run.put(key, entry, step.describe)
        except ContractError as error:
            raise self._unstorable(step, error) from None

    def _unstorable(self, step: DurableStep, why: ContractError) -> CheckpointError:
        message = f"{step.describe()} has run, but what it gave cannot be stored, so it is unknown. {why}"
        step.mark_unknown()
        self._run.abort(error := CheckpointError(message, code="NOT_STORABLE"))
        return error

    # Questions

    def ask(self, step: DurableStep, place: list[list[str]], asking: Asking) -> tuple[Any] | None:
        """A question's id is bound to its step and its content."""
        asked = self._asked[step.id]
        if asked.attempt != step.attempts:
            asked.attempt, asked.times, asked.unanswered = step.attempts, Counter(), {}
        # Asking the same again is a new question, or one approval would cover any number of effects.
        subject = fingerprint([step_key(self.key, step.id), place, asking.content])
        asked.times[subject] += 1
        id = fingerprint([subject, asked.times[subject]])
        terms = terms_of(asking.type, asking.timeout) | {"content": asking.content}
        if "deadline" in terms and "deadline" in asked.ever.get(id, ()):
            terms["deadline"] = asked.ever[id]["deadline"]
        asked.ever[id] = terms
        if (answer := self._run.inbox.answer(id, asking, terms)) is None:
            asked.unanswered[id] = asking.content
        return answer

    def earlier_answers(self, step: DurableStep) -> list[tuple[JsonValue, JsonValue]]:
        answers, asked = self._run.entries.answers, self._asked[step.id].ever
        return [(terms["content"], to_json(answers[id])) for id, terms in asked.items() if id in answers]

    def _can_go_on(self, held: Entry) -> bool:
        if held["state"] != "paused":
            return False
        terms, questions = held.get("asked", {}), held["questions"]
        return not questions or any(self._run.inbox.is_resolved(id, terms.get(id, {})) for id in questions)

    def _answered(self) -> set[str]:
        return {step_id for step_id, held in self._held.items() if self._can_go_on(held)}

    async def wait(self) -> Collection[str]:
        run = self._run
        while self.final is None and not (run.waiting.paused or run.error):
            if answered := self._answered():
                return answered
            reasons: list[Question | StoredStep] = []
            deadline = math.inf
            for step_id, held in self._held.items():
                if held["state"] != "paused":
                    reasons.append(stored_step(step_key(self.key, step_id), held))
                for question in run.entries.open_questions(held):
                    reasons.append(question)
                    deadline = min(
                        deadline, held.get("asked", {}).get(question.id, {}).get("deadline", math.inf)
                    )
            waiter = Waiter(self._activity, self._answered, reasons, deadline=deadline)
            if not self.can_wait:
                run.waiting.insist(waiter)
                break
            run.waiting.executing -= 1
            try:
                await run.waiting.wait(waiter)
            finally:
                run.waiting.executing += 1
        return ()

    def unfinished_error(self) -> Exception:
        if self._run.error is None and self.final is not None:
            return rebuild_error(self.final["error"])
        return self._run.error or self._run.waiting.error()


def _ever_asked(stored: Entry | None) -> dict[str, Entry]:
    if stored is None:
        return {}
    return {id: {"content": content} for id, content in stored.get("questions", {}).items()} | dict(
        stored.get("asked", {})
    )
