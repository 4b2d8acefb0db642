"""The public face of jobs. Each method checks its arguments, and hands over to the module for its job."""

import datetime
import json
import math
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal, Self, TypeVar, get_args, overload
from weakref import WeakValueDictionary

import anyio

from ditto_trio._support.kept import kept
from ditto_trio._support.rules import DELAY, SECONDS, Rule, whole
from ditto_trio._support.waiting import run_despite_cancel
from ditto_trio.checkpoints import Checkpoint, CheckpointError, SqlCheckpointStore
from ditto_trio.contracts import ConfigError, DittoError, JsonValue, RunStoppedError, from_json
from ditto_trio.runtime import Runtime

from . import _schedules
from ._claims import Ending, claim_for_caller
from ._contracts import Dispatcher, DrivenRun, JobError, JobInfo, JobState, JobStatus, Schedule, Ticket
from ._held import HeldRuns, is_outage, logger
from ._job import NAME, Job, NamedJob, Target, stored_text
from ._table import ENDED, Standing, Table
from ._worker import Worker, announce

T = TypeVar("T")

_LEASE = Rule(
    "a finite number of seconds from 0.25 up", lambda v: SECONDS.accepts(v) and 0.25 <= v < math.inf
)
_MOMENT = Rule(
    "a datetime with a time zone, or seconds since the epoch",
    lambda v: DELAY.accepts(v) and v < 253_402_300_800,
)
_FIRST_POLL, _LONGEST_POLL = 0.005, 0.2
_DECISION_PATIENCE = 10.0


class JobQueue:
    """Jobs in a SQLite or PostgreSQL checkpoint store. Any number of processes may use the same ones.

    The first run or worker adds its tables to the store. `dispatcher` is for adapters, such as Temporal's.
    """

    def __init__(self, store: SqlCheckpointStore, *, dispatcher: Dispatcher | None = None) -> None:
        if not isinstance(store, SqlCheckpointStore):
            raise ConfigError(
                f"JobQueue takes a SqliteCheckpointStore or a PostgresCheckpointStore, not {type(store)}."
            )
        self._store = store
        self._dispatcher = dispatcher
        self._table = Table(store, "sql" if dispatcher is None else dispatcher.name)
        self._driven: WeakValueDictionary[float, HeldRuns] = WeakValueDictionary()  # by their lease

    async def __aenter__(self) -> Self:
        """Create the tables now. This queue needs no `async with`, but those of other back ends do."""
        await self._table.prepare()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    # Starting

    async def start(
        self,
        name: str,
        *args: object,
        run_id: str | None = None,
        at: datetime.datetime | float | None = None,
        context: object = None,
        version: str | None = None,
    ) -> str:
        """Queue a run of the job `name`, not to begin before `at`, and give its id.

        Starting the same `run_id` again does nothing, and with another input it raises RUN_CHANGED. `context`
        is for the job's `deps`. With `version`, only a worker that has that version takes the run.
        """
        input = _input(name, args, context)
        # Ids begin with the time, so that runs are listed in the order they were started.
        run_id = f"{time.time_ns() // 1000:014x}{uuid.uuid4().hex[-18:]}" if run_id is None else run_id
        self._checkpoint(run_id)
        if isinstance(at, datetime.datetime) and at.utcoffset() is not None:
            at = at.timestamp()
        moment: Any = at if at is None else _MOMENT.check("at", at)
        version = version if version is None else NAME.check("version", version)
        await self._table.start(run_id, name, input, version, moment)
        await self._announce(run_id)
        return run_id

    async def schedule(
        self,
        name: str,
        *args: object,
        cron: str,
        timezone: str = "UTC",
        schedule_id: str | None = None,
        context: object = None,
    ) -> str:
        """Start a run of `name` at each time that `cron` names, and give the schedule's id.

        That id is the job's name by default, and a schedule that has it is replaced. Needs the extra `cron`.
        """
        input = _input(name, args, context)
        id = name if schedule_id is None else NAME.check("schedule_id", schedule_id)
        line = NAME.check("cron", " ".join(cron.split()) if isinstance(cron, str) else cron)
        await _schedules.put(self._table, id, name, input, line, NAME.check("timezone", timezone))
        if self._dispatcher is not None:
            await self._dispatcher.wake(Ticket(kind="schedule", id=id, name=name))
        return id

    async def unschedule(self, schedule_id: str) -> bool:
        """Remove a schedule, and say whether there was one. Runs that it has started go on."""
        return await _schedules.remove(self._table, NAME.check("schedule_id", schedule_id))

    async def list_schedules(self) -> Sequence[Schedule]:
        """Give the schedules, in the order of their ids."""
        return await _schedules.list_all(self._table)

    # Running

    async def work(
        self,
        runtime: Runtime,
        jobs: Mapping[str, Job | Target],
        *,
        concurrency: int = 10,
        lease: float = 10.0,
        retention: float = math.inf,
    ) -> None:
        """Run these jobs on an open runtime, `concurrency` at a time, until that runtime begins to close.

        Then running steps end, their runs go back to the queue, and this returns. A cancellation does the
        same, but cancels the steps. If the process dies, its runs are taken up after `lease` seconds. Runs of
        these jobs are deleted `retention` seconds after they have finished.
        """
        if not isinstance(runtime, Runtime) or runtime.state == "new":
            raise ConfigError(
                "work needs an open runtime: call it inside `async with Runtime(...) as runtime`."
            )
        if not isinstance(jobs, Mapping) or not 1 <= len(jobs) <= 500:
            raise ConfigError("work needs a mapping from 1 to 500 names to jobs, like {'refund': refund}.")
        named = {name: NamedJob(name, job) for name, job in jobs.items()}
        whole(1, 10_000).check("concurrency", concurrency)
        worker = Worker(self._table, runtime, named, concurrency, _LEASE.check("lease", lease))
        await worker.work(self._dispatcher, DELAY.check("retention", retention))

    @asynccontextmanager
    async def drive(
        self,
        name: str,
        run_id: str,
        *,
        lease: float = 10.0,
        create: bool = True,
        before_write: Callable[[], Awaitable[object]] | None = None,
    ) -> AsyncIterator[DrivenRun]:
        """Claim a run for the length of a block, for a server that drives it itself. No worker takes it up.

        It can be listed, answered and stopped like any job, and `stop` waits for the end of the block.
        Raises RUN_IN_USE while another has the run, and `RunStoppedError` once it has been stopped.
        `before_write()` is awaited before the checkpoint stores anything, and so before any step starts.
        """
        self._checkpoint(run_id)
        held = self._driven.get(_LEASE.check("lease", lease)) or HeldRuns(Table(self._store, "caller"), lease)
        self._driven[lease] = held
        run = held.add(await claim_for_caller(held.table, run_id, NAME.check("name", name), lease, create))
        run.before_write = before_write
        try:
            async with kept(held.watched()):
                yield DrivenRun(run.checkpoint(), run.signal)
        finally:
            held.runs.remove(run)
            status = run.released_as or run.claimed.status
            ending = Ending("queued" if status == "interrupted" or status == "running" else status)
            await run_despite_cancel(lambda: run.give_back(ending))

    @overload
    async def result(self, run_id: str, *, type: type[T]) -> T: ...
    @overload
    async def result(self, run_id: str, *, type: object = Any) -> Any: ...
    async def result(self, run_id: str, *, type: Any = Any) -> Any:
        """Wait for a run to end, and give what it returned, or an agent's output, as JSON or as a `type`.

        Raises `JobError` if it has failed, and `RunStoppedError` if it was stopped.
        """
        info, result, code = await self._wait(run_id, lambda info: info.status in ENDED)
        if info.status == "stopped":
            raise RunStoppedError(f"Run {run_id!r} was stopped.")
        if info.status == "failed":
            raise JobError(f"Run {run_id!r} of {info.name!r} has failed. {info.error}", code=code)
        return from_json(type, json.loads(result or "null"))

    async def stop(self, run_id: str, grace: float = math.inf, *, timeout: float = math.inf) -> None:
        """Stop a run for good, and wait until its steps have ended. After `grace` they are cancelled.

        Raises STOP_UNCONFIRMED if its owner has died, or has not confirmed after `timeout` seconds. The run
        is stopped all the same. One that has already ended is left as it is.
        """
        self._checkpoint(run_id)
        DELAY.check("timeout", timeout)
        await self._table.ask_to_stop(run_id, float(DELAY.check("grace", grace)))
        standing = await self._table.standing(run_id)
        with anyio.move_on_after(timeout):
            while standing.info.status not in ENDED:
                if standing.info.status != "running":  # its owner's claim has lapsed
                    await self._table.ask_to_stop(run_id, grace)
                standing = await self._wait(run_id, lambda info: info.status != "running")
        if standing.info.status not in ENDED:
            why = f"Its owner has not confirmed within {timeout:g} s."
        elif standing.code == "STOP_UNCONFIRMED":
            why = str(standing.info.error)
        else:
            return
        message = f"Run {run_id!r} is marked as stopped, but a step of it may still be running. {why}"
        raise JobError(message, code="STOP_UNCONFIRMED")

    # Waking

    async def answer(self, run_id: str, question_id: str, value: JsonValue) -> None:
        """Answer a question, and wake its run. The first answer stands."""
        await self._checkpoint(run_id).answer(question_id, value)
        await self._announce(run_id)

    async def send(self, run_id: str, topic: str, value: object) -> None:
        """Store a value for the run's `plan.receive(topic)`, and wake the run."""
        await self._checkpoint(run_id).send(topic, value)
        await self._announce(run_id)

    async def settle(self, run_id: str, step_id: str, output: object) -> None:
        """Say that the unknown step with this `id` had its effect, and what it would have returned."""
        await self._decide(run_id, lambda checkpoint: checkpoint.settle(step_id, output))

    async def retry(self, run_id: str, step_id: str) -> None:
        """Let the unknown step with this `id` run again, with the same idempotency key."""
        await self._decide(run_id, lambda checkpoint: checkpoint.retry(step_id))

    async def requeue(self, run_id: str) -> None:
        """Give a failed run its attempts again, once the cause is mended. Finished steps are not repeated."""
        self._checkpoint(run_id)
        await self._table.requeue(run_id)
        await self._announce(run_id)

    # Looking

    async def inspect(self, run_id: str) -> JobState:
        """Give a run's status, steps and open questions."""
        checkpoint = self._checkpoint(run_id)
        info = (await self._table.standing(run_id)).info
        state = await checkpoint.inspect()
        return JobState(
            info=info, steps=state.steps, questions=() if info.status in ENDED else state.questions
        )

    async def list_runs(
        self,
        *,
        name: str | None = None,
        status: JobStatus | None = None,
        older_than: float | None = None,
        newer_than: float | None = None,
        after: str = "",
        limit: int = 100,
    ) -> Sequence[JobInfo]:
        """Give up to `limit` runs whose ids come after `after`. Ages are in seconds since a run's start."""
        if name is not None:
            NAME.check("name", name)
        if status is not None:
            Rule(f"one of {', '.join(get_args(JobStatus))}", get_args(JobStatus).__contains__).check(
                "status", status
            )
        for option, age in (("older_than", older_than), ("newer_than", newer_than)):
            DELAY.check(option, age or 0)
        if after != "":
            self._checkpoint(after)
        whole(1, 10_000).check("limit", limit)
        return await self._table.list_runs(name, status, older_than, newer_than, after, limit)

    async def delete_ended(
        self, older_than: float, *, status: Literal["finished", "failed", "stopped"] = "finished"
    ) -> int:
        """Delete the runs that ended with `status` at least `older_than` seconds ago, and say how many."""
        DELAY.check("older_than", older_than)
        Rule(f"one of {', '.join(ENDED)}", ENDED.__contains__).check("status", status)
        total = 0
        while count := await self._table.delete_old(status, older_than):
            total += count
        return total

    def _checkpoint(self, run_id: str) -> Checkpoint:
        """Give a run's checkpoint, which also refuses an id that is not valid."""
        return Checkpoint(self._store, run_id)

    async def _announce(self, run_id: str) -> None:
        if self._dispatcher is not None:
            try:
                await announce(self._table, self._dispatcher, run_id)
            except DittoError as error:
                if not is_outage(error):
                    raise
                logger.warning("Run %r is stored, and a worker will pass that on later. %s", run_id, error)

    async def _decide(self, run_id: str, decide: Callable[[Checkpoint], Awaitable[None]]) -> None:
        # The decision before this one has woken the run, so a worker may have it for a moment.
        give_up = anyio.current_time() + _DECISION_PATIENCE
        while True:
            try:
                await decide(self._checkpoint(run_id))
                return await self._announce(run_id)
            except CheckpointError as error:
                if error.code != "RUN_IN_USE" or anyio.current_time() > give_up:
                    raise
            await anyio.sleep(_LONGEST_POLL / 4)

    async def _wait(self, run_id: str, done: Callable[[JobInfo], bool]) -> Standing:
        self._checkpoint(run_id)
        standing, interval = await self._table.standing(run_id), _FIRST_POLL
        while not done(standing.info):
            await anyio.sleep(interval)
            interval = min(interval * 1.5, _LONGEST_POLL)
            try:
                standing = await self._table.standing(run_id)
            except CheckpointError as error:
                if not is_outage(error):
                    raise
        return standing


def _input(name: str, args: tuple[object, ...], context: object) -> str:
    NAME.check("A job's name", name)
    return stored_text(f"The input of the job {name!r}", {"args": args, "context": context})
