"""The handle of a durable run: driving it, looking at it, and giving it what it waits for."""

import logging
import math
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

from ditto_trio._support.waiting import run_despite_cancel
from ditto_trio.contracts import ConfigError, JsonValue, RunStoppedError, to_json
from ditto_trio.runtime import Graph
from ditto_trio.runtime._core.call import Call
from ditto_trio.runtime._durable import Journal

from ._contracts import (
    CheckpointError,
    CheckpointStore,
    RunPausedError,
    RunState,
    RunStatus,
    UnknownOutcomeError,
    check_run_id,
)
from ._entries import FORMAT, Entries, Entry, stored_step
from ._journal import RunJournal
from ._replay import Replay
from ._steps import Steps
from ._values import entry_text, recognise, shape_of
from ._writer import Writer

T = TypeVar("T")

logger = logging.getLogger("ditto_trio.checkpoints")


class Checkpoint:
    """Pass one as `checkpoint=` to make a call durable. Making the same call again resumes it.

    A run that was begun with another `version` is refused. If the process that drives a run dies, others are
    kept out for at most `lease` seconds.
    """

    def __init__(
        self, store: CheckpointStore, run_id: str, *, version: str | None = None, lease: float = 10.0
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
        self._version = version
        self._lease = float(lease)

    def __repr__(self) -> str:
        return f"<Checkpoint of run {self._run_id!r}>"

    async def inspect(self) -> RunState:
        """Give what is stored of the run, even while it is being driven."""
        info, texts = await self._store.read(self._run_id)
        entries = Entries(self._run_id, texts)
        steps = sorted(entries.steps.items(), key=lambda item: item[1]["at"])
        questions = [question for _, step in steps for question in entries.open_questions(step)]
        return RunState(
            info=info,
            steps=tuple(stored_step(id, step, driven=info.status == "running") for id, step in steps),
            questions=() if info.status == "finished" else tuple(questions),
        )

    async def answer(self, question_id: str, answer: JsonValue) -> None:
        """Store what `ctx.ask` will return when the run is next called. The first answer stands."""
        text = entry_text(to_json(answer))
        entries = Entries(self._run_id, (await self._store.read(self._run_id))[1])
        if question_id not in entries.answers and not any(
            question_id in step.get("questions", ()) for step in entries.steps.values()
        ):
            message = f"Run {self._run_id!r} has no question {question_id!r:.80}. Inspect it for the ids."
            raise CheckpointError(message, code="QUESTION_NOT_FOUND")
        if await self._store.add(self._run_id, f"answer:{question_id}", text) != text:
            message = f"Question {question_id} of run {self._run_id!r} keeps the answer it already has."
            raise CheckpointError(message, code="ALREADY_ANSWERED")

    async def settle(self, id: str, output: object) -> None:
        """Say that the unknown step with this `id` had its effect, and what it would have returned."""
        plain = to_json(output)
        await self._decide(id, lambda step: step | {"state": "succeeded", "settled": True, "output": plain})

    async def retry(self, id: str) -> None:
        """Let the unknown step with this `id` run again, with the same idempotency key."""
        await self._decide(id, lambda step: step | {"state": "failed"})

    async def _decide(self, id: str, decision: Callable[[Entry], Entry]) -> None:
        store, run_id, owner = self._store, self._run_id, uuid.uuid4().hex
        await store.read(run_id)  # a claim would create a run that does not exist
        # Claimed, because a step that is running looks just like one whose outcome is unknown.
        texts = await store.claim(run_id, owner, self._lease)
        try:
            step = Entries(run_id, texts).steps.get(id, {})
            if step.get("state") != "started":
                message = f"Run {run_id!r} has no unknown step {id!r:.80}. Inspect it for the ids."
                raise CheckpointError(message, code="STEP_NOT_UNKNOWN")
            await store.write(run_id, owner, self._lease, {f"step:{id}": entry_text(decision(step))})
        finally:
            await run_despite_cancel(lambda: store.release(run_id, owner, None))

    # Driving

    async def _drive(
        self, holder: Call, kind: str, args: tuple[Any, ...], work: Callable[[Journal], Awaitable[T]]
    ) -> T:
        wanted = self._header(kind, holder.name, args)
        writer = Writer(self._store, self._run_id, self._lease)
        texts = await writer.claim()
        try:
            entries = Entries(self._run_id, texts)
            header = self._match(entries.header, wanted)
            steps = Steps(self._run_id, holder, header, entries, writer)
        except BaseException:
            writer.close(None)
            await writer.run(lambda error: None)
            raise
        if entries.header is None:
            writer.put("run", entry_text(header))

        outcome: list[T] = []
        raised: BaseException | None = None
        with anyio.CancelScope() as scope:
            async with anyio.create_task_group() as group:
                group.start_soon(writer.run, steps.abort, name=f"checkpoint of {self._run_id}")
                try:
                    outcome.append(await _run(steps, header, work))
                except BaseException as error:  # or the task group would wrap it
                    raised = error
                scope.shield = True

        if steps.error is not None and steps.error is not raised:
            if isinstance(raised, Exception | None):
                raise steps.error
            if steps.error.code != "CLAIM_LOST":  # which is what has cancelled this
                logger.error("Run %r failed while it was being cancelled", self._run_id, exc_info=steps.error)
        if raised is not None:
            raise raised
        return outcome[0]

    def _header(self, kind: str, name: str, args: tuple[Any, ...]) -> Entry:
        if kind == "plan":
            shape, input = None, recognise(f"An argument of the plan {name!r}", args, opaque=True)
        else:
            graph = args[0].graph if kind == "loop" else args[0]
            shape = shape_of(graph) if isinstance(graph, Graph) else None
            input = recognise(f"The input of the {kind} {name!r}", args[1])
        return {"call": f"the {kind} {name!r}", "version": self._version, "shape": shape, "input": input}

    def _match(self, stored: Entry | None, wanted: Entry) -> Entry:
        if stored is None:
            return wanted | {"format": FORMAT, "seed": uuid.uuid4().hex, "finished": False}
        differences = {
            "call": f"it belongs to {stored['call']}, not to {wanted['call']}",
            "version": f"it was begun with version={stored['version']!r}, not {wanted['version']!r}",
            "shape": "its graph had other steps, nodes or dependencies",
            "input": "it was begun with another input",
        }
        for name, difference in differences.items():
            if stored[name] != wanted[name]:
                raise CheckpointError(
                    f"Run {self._run_id!r} cannot be resumed: {difference}. Make the same call as before, "
                    "use a new run id, or delete the run.",
                    code="RUN_CHANGED",
                )
        return stored


async def _run(steps: Steps, header: Entry, work: Callable[[Journal], Awaitable[T]]) -> T:
    """Do the work, and tell the writer how the run stands, however that ends."""
    status: RunStatus | None = "failed"
    try:
        replay = Replay(steps)
        journal = RunJournal(replay, steps.seed)
        try:
            result = await work(journal)
        except Exception as error:
            replay.fail(error)
            raise
        if steps.error is not None or journal.paused:  # a plan has swallowed it
            raise steps.error or journal.pause_error()
        if replay.has_gaps:
            status = "interrupted"
        elif steps.end() and replay.end(left_open=journal.left_open):
            status = "finished"
            if not steps.finished:
                steps.writer.put("run", entry_text(header | {"finished": True}))
        return result
    except BaseException as error:
        status = _status_after(steps, steps.error or error)
        raise
    finally:
        steps.writer.close("finished" if steps.finished else status)


def _status_after(steps: Steps, error: BaseException) -> RunStatus | None:
    if isinstance(error, RunStoppedError):
        return "stopped" if error.reason == "stopped" else "interrupted"
    if isinstance(error, RunPausedError | UnknownOutcomeError) and steps.pauses:
        return "paused" if isinstance(error, RunPausedError) else "unknown"
    if steps.error is not None and steps.error.code == "RUN_CHANGED":
        return None
    return "failed" if isinstance(error, Exception) else "interrupted"
