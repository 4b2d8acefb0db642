"""What an open durable run waits for: answers to questions, and decisions about unknown steps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ditto_trio.contracts import JsonValue, to_json
from ditto_trio.runtime._core.scheduler import GraphRun
from ditto_trio.runtime._core.step import StepRun

from ._contracts import CheckpointError, Question, RunPausedError, StoredStep, UnknownOutcomeError
from ._entries import Entries
from ._values import fingerprint

_NAMES_SHOWN = 10


@dataclass(slots=True)
class _Asked:
    """The questions of one attempt at a step, with those of the calls that it makes through `ctx`."""

    attempt: int
    times: Counter[str] = field(default_factory=Counter)
    unanswered: dict[str, JsonValue] = field(default_factory=dict)


class Pauses:
    """False until a step has paused."""

    def __init__(self, run_id: str, entries: Entries) -> None:
        self._run_id = run_id
        self._entries = entries
        self._asked: dict[StepRun, _Asked] = {}
        self._waiting: dict[GraphRun, list[Question | StoredStep]] = {}
        self._remark = ""

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def ask(self, step: StepRun, question: Any) -> Any:
        """Give the stored answer, or pause the step. A question's id is bound to its step and its content."""
        content, place, stored_as = to_json(question), [], step
        while stored_as.call.step is not None:
            place.append([stored_as.run.graph.id, stored_as.spec.id])
            stored_as = stored_as.call.step
        asked = self._asked.get(stored_as)
        if asked is None or asked.attempt != stored_as.attempts:
            asked = self._asked[stored_as] = _Asked(stored_as.attempts)
        # Asking the same again is a new question, or one approval would cover any number of effects.
        subject = fingerprint([stored_as.idempotency_key, place, content])
        asked.times[subject] += 1
        id = fingerprint([subject, asked.times[subject]])
        if id in self._entries.answers:
            return to_json(self._entries.answers[id])
        asked.unanswered[id] = content
        # The step that is stored must wait too, even if its handler goes on without this call.
        stored_as.pause()
        raise step.pause()

    def unanswered(self, step: StepRun) -> dict[str, JsonValue]:
        return self._asked[step].unanswered

    def step_ended(self, step: StepRun) -> None:
        self._asked.pop(step, None)

    def add(self, run: GraphRun, waits: Sequence[Question | StoredStep], remark: str = "") -> None:
        self._waiting.setdefault(run, []).extend(waits)
        self._remark = remark or self._remark

    def forget(self, run: GraphRun) -> None:
        """Wait no longer for the steps of a graph that has failed or been cancelled."""
        self._waiting.pop(run, None)

    def error(self) -> CheckpointError:
        waits = [wait for waits in self._waiting.values() for wait in waits]
        questions = [wait for wait in waits if isinstance(wait, Question)]
        if unknown := [wait for wait in waits if isinstance(wait, StoredStep)]:
            return UnknownOutcomeError(
                f"Run {self._run_id!r} cannot tell whether these had their effect: {_names(unknown)}. "
                f"Find out, then settle or retry each, and call again. {self._remark}".rstrip(),
                steps=unknown,
            )
        return RunPausedError(
            f"Run {self._run_id!r} waits for answers to {_names(questions)}. Answer, and call again.",
            questions=questions,
        )


def _names(waits: Sequence[Question | StoredStep]) -> str:
    names = [f"step {w.step_id!r} of graph {w.graph_id!r} (id {w.id})" for w in waits[:_NAMES_SHOWN]]
    more = len(waits) - _NAMES_SHOWN
    return ", ".join(names) + (f" and {more} more" if more > 0 else "")
