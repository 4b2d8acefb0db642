"""One attempt at a run, and what follows from the way it ends.

    returned                              finished
    waits for an answer, message or timer paused or sleeping, until that comes
    came to a step in doubt               unknown, unless the job's hook decides
    was handed over or cancelled          queued at once, for another worker
    spent a limit, or no longer fits      failed
    raised anything else                  queued after a backoff, and failed once it has had its attempts

Trying again is always safe, because the checkpoint repeats only steps that are idempotent or never started.
At any other, the next attempt ends as unknown. A stop overrides all but "finished"; see `give_back`.
"""

import json
import random
import time
from contextlib import nullcontext
from typing import Any

import anyio

from ditto_trio._support.kept import without_groups
from ditto_trio._support.terminal import printable
from ditto_trio.checkpoints import CheckpointError, RunPausedError, UnknownOutcomeError
from ditto_trio.contracts import ContractError, DittoError, RunStoppedError, RuntimeClosedError
from ditto_trio.runtime import RunRecord, Runtime

from ._claims import Ending
from ._held import HeldRun, logger
from ._job import NamedJob, stored_text
from ._table import OWNER_DIED

_MOST_CRASHES = 3
_LONGEST_BACKOFF = 600.0
_LONGEST_ERROR = 2000
_NEVER_RETRIED = {"RUN_CHANGED", "LOOP_LIMIT", "MAX_STEPS", "MAX_TOKENS", "MAX_COST", "TOO_MANY_RETRIES"}


class Attempt:
    def __init__(self, runtime: Runtime, named: NamedJob, run: HeldRun) -> None:
        self._runtime = runtime
        self._named = named
        self._job = named.job
        self._run = run
        self._claim = run.claimed
        self._checkpoint = run.checkpoint(
            version=named.job.version, sleep_in_process=False, retry_failed=False
        )
        self._record = RunRecord()

    async def make(self) -> None:
        """Run the job, and give its run back. An exit or an interrupt does not, and counts as a crash."""
        try:
            ending = await self._ending()
        except anyio.get_cancelled_exc_class():
            await self._run.give_back(self._handed_over())
            raise
        await self._run.give_back(with_doubt(ending, self._record) if self._run.signal.stopped else ending)

    async def _ending(self) -> Ending:
        claim = self._claim
        if claim.stop_requested:
            return Ending("stopped", error=OWNER_DIED, code="STOP_UNCONFIRMED")
        if claim.crashes >= _MOST_CRASHES:
            message = (
                f"Its worker died or froze {claim.crashes} times at the same place, so it may be the cause."
            )
            return self._failed(CheckpointError(message, code="WORKER_KILLED"))
        input = json.loads(claim.input)
        try:
            arguments = self._named.decode(input["args"])
        except ContractError as error:
            return self._failed(error)
        try:
            result = await self._call(arguments, input["context"])
        except Exception as error:
            return await self._after(without_groups(error))
        try:
            return Ending("finished", result=stored_text("Its result", result))
        except CheckpointError as error:
            return self._failed(error)

    async def _call(self, arguments: dict[str, Any], context: Any) -> Any:
        options = {"checkpoint": self._checkpoint, "signal": self._run.signal, "record": self._record}
        async with nullcontext() if self._job.deps is None else self._job.deps(context) as deps:
            try:
                return await self._named.call(self._runtime, arguments, deps, **options)
            except BaseException as error:
                raised = error
                raise
        raise raised  # the deps have swallowed it, but the run has not finished

    async def _after(self, error: BaseException) -> Ending:
        if isinstance(error, RunPausedError):
            delay = None if error.wake_at is None else max(error.wake_at - time.time(), 0)
            return Ending("paused" if error.questions or delay is None else "sleeping", delay)
        if isinstance(error, UnknownOutcomeError):
            if self._claim.failures < self._job.attempts and await self._hook_decides(error):
                return Ending("queued", 0, self._claim.failures + 1)  # counted, or a hook could loop for ever
            return Ending("unknown", error=self._claim.error or _describe(error))
        leaving = self._run.signal.stopped or self._runtime.state != "open"
        if leaving and isinstance(error, RunStoppedError | RuntimeClosedError):
            return self._handed_over()
        failures, doubt = self._claim.failures + 1, await self._may_be_in_doubt()
        # Only a replay can tell whether such a step still matters, so that is not put off or left out.
        if _is_final(error) or failures >= self._job.attempts + doubt:
            return self._failed(error)
        delay = 0 if doubt and failures == 1 else self._backoff(failures)
        logger.warning("Run %r raised, and goes on in %.1f s", self._claim.run_id, delay, exc_info=error)
        return Ending("queued", delay, failures, error=_describe(error))

    async def _hook_decides(self, error: UnknownOutcomeError) -> bool:
        if self._job.on_unknown is None or self._run.signal.stopped:
            return self._job.on_unknown is not None  # the next worker's hook can decide
        writes = self._run.changes
        for step in error.steps:
            try:
                await self._job.on_unknown(self._checkpoint, step)
            except Exception:
                logger.exception("on_unknown raised for step %r of run %r", step.step_id, self._claim.run_id)
        return self._run.changes > writes

    async def _may_be_in_doubt(self) -> bool:
        try:
            steps = (await self._checkpoint.inspect()).steps
        except CheckpointError:
            return True
        return any(
            step.status in ("running", "failed") and not (step.idempotent or step.abandoned) for step in steps
        )

    def _backoff(self, failures: int) -> float:
        longest = min(
            self._job.backoff * 2.0 ** min(failures - 1, 60), max(self._job.backoff, _LONGEST_BACKOFF)
        )
        return longest * random.uniform(1, 1.25)  # so that runs which failed together do not return together

    def _handed_over(self) -> Ending:
        return Ending("queued", 0, self._claim.failures, error=self._claim.error)

    def _failed(self, error: BaseException) -> Ending:
        logger.error("Run %r of %r has failed", self._claim.run_id, self._named.name, exc_info=error)
        code = error.code if isinstance(error, DittoError) else None
        return Ending("failed", failures=self._claim.failures + 1, error=_describe(error), code=code)


def with_doubt(ending: Ending, record: RunRecord) -> Ending:
    """Note a remote step that never confirmed its cancellation, so that a stop does not claim too much."""
    for graph in record.graphs:
        for step in graph.steps.values():
            if step.status == "unknown" and step.attempts and ending.status == "queued":
                message = f"Step {step.id!r} ran on another worker, which did not confirm that it had ended."
                return ending._replace(error=message, code="STOP_UNCONFIRMED")
    return ending


def _is_final(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_final, error.exceptions))
    return isinstance(error, DittoError) and error.code in _NEVER_RETRIED


def _describe(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error}"[:_LONGEST_ERROR])
