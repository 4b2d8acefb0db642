"""The handle of a durable run: driving it, looking at it, and giving it what it waits for."""

import itertools
import math
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from ditto_trio._support.rules import TEXT
from ditto_trio._support.schema import schema_validator
from ditto_trio._support.waiting import run_despite_cancel
from ditto_trio.contracts import ConfigError, ContractError, JsonValue, to_json
from ditto_trio.runtime._durable import Driver

from ._contracts import CheckpointError, CheckpointStore, RunState, check_run_id
from ._driving import Terms, drive
from ._entries import Entries, Entry, stored_step
from ._values import entry_text


class Checkpoint:
    """Pass one as `checkpoint=` to make a call durable. Making the same call again resumes it.

    A run that was begun with another `version` is refused. If the process that drives a run dies, others are
    kept out for at most `lease` seconds. With `create=False`, a run that is not stored gives RUN_NOT_FOUND.

    The last two are for runs that nobody watches. With `retry_failed=False`, a step that failed and is not
    idempotent waits as an unknown one does. With `sleep_in_process=False`, `plan.sleep` pauses the run.
    """

    def __init__(
        self,
        store: CheckpointStore,
        run_id: str,
        *,
        version: str | None = None,
        lease: float = 10.0,
        create: bool = True,
        retry_failed: bool = True,
        sleep_in_process: bool = True,
    ) -> None:
        if not hasattr(store, "claim"):
            raise ConfigError(
                f"Checkpoint takes a store, such as a SqliteCheckpointStore, not {type(store)}."
            )
        if not isinstance(version, str | None):
            raise ConfigError(f"version= must be a string, not {version!r}.")
        if isinstance(lease, bool) or not isinstance(lease, int | float) or not 0 < lease < math.inf:
            raise ConfigError(f"lease= must be a finite number of seconds above 0, not {lease!r}.")
        self._store = store
        self._run_id = check_run_id(run_id)
        self._terms = Terms(version, float(lease), create, retry_failed, sleep_in_process)

    def __repr__(self) -> str:
        return f"<Checkpoint of run {self._run_id!r}>"

    async def inspect(self) -> RunState:
        """Give what is stored of the run, even while it is being driven."""
        info, texts = await self._store.read(self._run_id)
        entries = Entries(self._run_id, texts)
        steps = sorted(entries.steps.items(), key=lambda item: item[1]["at"])
        questions = [question for asker in entries.askers() for question in entries.open_questions(asker)]
        driven = info.status == "running"
        return RunState(
            info=info,
            steps=tuple(
                stored_step(
                    id,
                    step,
                    driven=driven,
                    abandoned=step["state"] != "succeeded" and entries.is_abandoned(step),
                )
                for id, step in steps
            ),
            questions=() if info.status == "finished" else tuple(questions),
        )

    async def answer(self, question_id: str, answer: JsonValue) -> None:
        """Store what `ask` will return. A wrong type is refused, and the first answer taken stands."""
        plain = to_json(answer)
        entries = Entries(self._run_id, (await self._store.read(self._run_id))[1])
        if question_id not in entries.answers:
            asker = self._asker(entries, question_id)
            terms = asker.get("asked", {}).get(question_id, {})
            timeouts = [terms, *(fork for fork, _ in entries.forks_around(entries.call_of(asker)))]
            if min(each.get("deadline", math.inf) for each in timeouts) <= time.time():
                message = f"The time to answer question {question_id} of run {self._run_id!r} has run out."
                raise CheckpointError(message, code="QUESTION_EXPIRED")
            _check_fit(plain, terms, f"The answer does not fit question {question_id}", "INVALID_ANSWER")
            if any("needs" in fork for fork in timeouts):  # it may have to be compared with a timer
                await self._store.add(self._run_id, f"answer:at:{question_id}", entry_text(time.time()))
        if await self._store.add(self._run_id, f"answer:{question_id}", text := entry_text(plain)) != text:
            message = f"Question {question_id} of run {self._run_id!r} keeps the answer it already has."
            raise CheckpointError(message, code="ALREADY_ANSWERED")

    async def withdraw(self, question_id: str) -> None:
        """Take back an answer that the run has not used, so that the question is open again."""

        def change(entries: Entries) -> Mapping[str, Entry | None]:
            unused = any(question_id in asker["questions"] for asker in entries.askers())
            if question_id in entries.answers and not unused:
                message = f"Run {self._run_id!r} has already used the answer to question {question_id}."
                raise CheckpointError(message, code="ANSWER_USED")
            self._asker(entries, question_id)
            return {f"answer:{question_id}": None, f"answer:at:{question_id}": None}

        await self._edit(change)

    def _asker(self, entries: Entries, question_id: str) -> Entry:
        for asker in entries.askers():
            if question_id in asker["questions"]:
                return asker
        message = f"Run {self._run_id!r} has no question {question_id!r:.80}. Inspect it for the ids."
        raise CheckpointError(message, code="QUESTION_NOT_FOUND")

    async def send(self, topic: str, value: JsonValue) -> None:
        """Store a message for `plan.receive`. Each is received once, in the order they were stored."""
        plain = to_json(value)
        TEXT.check("topic", topic)
        info, texts = await self._store.read(self._run_id)
        if info.status == "finished":
            raise CheckpointError(
                f"Run {self._run_id!r} has finished, and takes no message.", code="RUN_FINISHED"
            )
        entries = Entries(self._run_id, texts)
        waiting = [
            c for c in entries.calls.values() if c.get("topic") == topic and not entries.is_abandoned(c)
        ]
        if len(waiting) == 1:
            _check_fit(
                plain,
                waiting[0],
                f"The message does not fit what the run awaits on {topic!r}",
                "INVALID_MESSAGE",
            )
        # The id shows whether a number went to this message, or to an equal one from another sender.
        text = entry_text({"topic": topic, "value": plain, "at": time.time(), "id": uuid.uuid4().hex})
        for number in itertools.count(len(entries.messages) + 1):
            if await self._store.add(self._run_id, f"message:{number:012}", text) == text:
                return

    async def settle(self, id: str, output: object) -> None:
        """Say that the unknown step with this `id` had its effect, and what it would have returned."""
        plain = to_json(output)
        await self._decide(id, lambda step: step | {"state": "succeeded", "settled": True, "output": plain})

    async def retry(self, id: str) -> None:
        """Let the unknown step with this `id` run again, with the same idempotency key."""
        await self._decide(id, lambda step: step | {"state": "failed", "mayRetry": True})

    async def _decide(self, id: str, decision: Callable[[Entry], Entry]) -> None:
        def change(entries: Entries) -> Mapping[str, Entry | None]:
            step = entries.steps.get(id, {})
            if step.get("state") != "started":
                message = f"Run {self._run_id!r} has no unknown step {id!r:.80}. Inspect it for the ids."
                raise CheckpointError(message, code="STEP_NOT_UNKNOWN")
            return {f"step:{id}": decision(step)}

        await self._edit(change)

    async def _edit(self, change: Callable[[Entries], Mapping[str, Entry | None]]) -> None:
        store, run_id, owner, lease = self._store, self._run_id, uuid.uuid4().hex, self._terms.lease
        await store.read(run_id)  # a claim would create a run that does not exist
        # Claimed, because a step that is running looks just like one whose outcome is unknown.
        texts = await store.claim(run_id, owner, lease)
        try:
            changes = change(Entries(run_id, texts)).items()
            await store.write(
                run_id, owner, lease, {k: None if v is None else entry_text(v) for k, v in changes}
            )
        finally:
            await run_despite_cancel(lambda: store.release(run_id, owner, None))

    async def __ditto_drive__(self, driver: Driver) -> Any:
        return await drive(driver, self._store, self._run_id, self._terms)


def _check_fit(value: JsonValue, terms: Entry, complaint: str, code: str) -> None:
    try:
        if "schema" in terms:
            schema_validator(terms["schema"])(value)
    except ContractError as error:
        raise CheckpointError(f"{complaint}: {error}", code=code) from None
