"""Holding a conversation for one turn, and saving it meanwhile.

Invariants:

1. A turn is a durable run, and its lease, its Stop and its approvals are that run's.
2. A turn drives its run before the conversation names it, and a new turn first stops the run that is named.
   So at most one turn of a conversation is running, and a Stop can always find it.
3. Taking a conversation replaces its holder's token, and every save checks that token. A turn that stalled
   past its lease can write nothing more.
4. Saves are made one at a time, and each is one transaction. The last comes before the run is released, and
   cannot be cancelled.
5. A save comes before every write of the run. So no tool starts until the history says that it was called.
"""

import logging
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

import anyio

from ditto_trio._support.kept import kept
from ditto_trio._support.messages import text_of
from ditto_trio.checkpoints import CheckpointError, Sql, SqlCheckpointStore
from ditto_trio.contracts import ConfigError, DittoError
from ditto_trio.jobs import DrivenRun, JobQueue, JobState
from ditto_trio.runtime import StopSignal

from . import _tables as tables
from ._record import Record
from ._tables import Key, Row

T = TypeVar("T")

logger = logging.getLogger("ditto_trio.chat")

_SAVE_EVERY = 0.5
_LAST_SAVE_TIMEOUT = 30.0
_STOP_TIMEOUT = 5.0  # on top of the lease, which a dead holder keeps until it lapses
_TITLE_LENGTH = 80


class Storage:
    """The conversations of one store, and the runs of their turns."""

    def __init__(self, store: SqlCheckpointStore, lease: float) -> None:
        if not isinstance(store, SqlCheckpointStore):
            raise ConfigError(
                "Conversations are kept in a SqliteCheckpointStore or a PostgresCheckpointStore, "
                f"not in a {type(store).__name__}."
            )
        self.store, self.lease, self.jobs = store, lease, JobQueue(store)
        self._signals: dict[str, StopSignal] = {}  # of the runs that are held here

    async def query(self, body: Callable[[Sql], T]) -> T:
        """Read one snapshot."""
        await self.store.create_tables(tables.FORMAT, tables.VERSIONS)
        return await self.store.query(body)

    async def transact(self, body: Callable[[Sql], T]) -> T:
        """Make one write."""
        await self.store.create_tables(tables.FORMAT, tables.VERSIONS)
        return await self.store.transact(body)

    async def find(self, key: Key) -> Row | None:
        """Give a conversation's row."""
        return await self.query(lambda sql: tables.find(sql, key))

    async def inspect(self, run_id: str | None) -> JobState | None:
        """Give a turn's run, unless it has been deleted."""
        try:
            return None if run_id is None else await self.jobs.inspect(run_id)
        except CheckpointError as error:
            if error.code != "RUN_NOT_FOUND":
                raise
            return None

    async def run_status(self, row: Row) -> str | None:
        """Give the status of a conversation's run, if its last turn's own status may be out of date."""
        state = await self.inspect(row.run_id) if row.status in ("running", "paused") else None
        return None if state is None else state.info.status

    async def read(self, key: Key) -> tuple[Row, Record] | None:
        """Give a conversation as it stands, without holding it."""

        def read_all(sql: Sql) -> tuple[Row | None, Record]:
            return tables.find(sql, key), Record(tables.entries(sql, key))

        while (row := await self.find(key)) is not None and row.title is not None:
            # In this order, because a turn saves its ending before it releases its run.
            status = await self.run_status(row)
            now, record = await self.query(read_all)
            if now is not None and (now.holder, now.status) == (row.holder, row.status):
                record.catch_up(
                    status if record.turns and record.turns[-1].header.run_id == row.run_id else None
                )
                return now, record
        return None

    async def stop(self, row: Row | None) -> bool:
        """Stop a conversation's run for good, and say whether nothing of it is running any more."""
        if row is None or row.run_id is None:
            return True
        if row.run_id in self._signals:  # sooner than its next look at the store
            self._signals[row.run_id].stop(0)
        try:
            await self.jobs.stop(row.run_id, grace=0, timeout=self.lease + _STOP_TIMEOUT)
        except DittoError as error:
            if error.code == "STOP_UNCONFIRMED":
                state = await self.inspect(row.run_id)
                return state is None or state.info.status != "running"
            if error.code != "RUN_NOT_FOUND":
                raise
        return True

    async def make_way(self, key: Key) -> Row | None:
        """Stop the turn that holds a conversation, and give the row that named it."""
        if not await self.stop(row := await self.find(key)):
            raise busy()
        return row

    async def forget_run(self, row: Row | None) -> None:
        """Delete a run that no conversation names any more."""
        if row is not None and row.run_id is not None:
            with suppress(CheckpointError):  # it is only left over
                await self.store.delete(row.run_id)

    @asynccontextmanager
    async def hold(self, key: Key, resume: Row | None = None) -> AsyncIterator["Hold"]:
        """Hold a conversation with a new run, or with the run that `resume` names."""
        run_id = resume.run_id if resume and resume.run_id else f"chat-{uuid.uuid4().hex}"
        holder = uuid.uuid4().hex
        hold: Hold | None = None

        async def save_first() -> None:
            if hold is not None:
                await hold.save()

        async with self.jobs.drive(
            "chat", run_id, lease=self.lease, create=resume is None, before_write=save_first
        ) as run:
            row, previous = None, resume
            while row is None:
                previous = resume or await self.make_way(key)
                token = previous and previous.holder
                row = await self.transact(
                    partial(tables.take, key=key, previous=token, holder=holder, run_id=run_id)
                )
                if row is None and resume:
                    raise busy()
            record = await self.query(lambda sql: Record(tables.entries(sql, key)))
            record.catch_up("paused" if resume else None)
            if resume is None:
                await self.forget_run(previous)
            hold = Hold(self, key, row, record, run)
            self._signals[run_id] = run.signal
            try:
                async with kept(hold.saving()):
                    yield hold
            finally:
                self._signals.pop(run_id, None)


class Hold:
    """One turn's time with a conversation."""

    def __init__(self, storage: Storage, key: Key, row: Row, record: Record, run: DrivenRun) -> None:
        self.row, self.record, self.run = row, record, run
        self.jobs = storage.jobs
        self.before_save: Callable[[], object] = lambda: None
        self._storage, self._key = storage, key
        self._saving = anyio.Lock()
        self._held = True

    @asynccontextmanager
    async def saving(self) -> AsyncIterator[None]:
        """Save now and then, and once more at the end."""
        async with anyio.create_task_group() as group:
            group.start_soon(self._keep_saving, name="saving a conversation")
            yield
            group.cancel_scope.cancel()
        try:
            with anyio.fail_after(_LAST_SAVE_TIMEOUT):
                await self.save()
        finally:
            self._held = False

    async def _keep_saving(self) -> None:
        while True:
            await anyio.sleep(_SAVE_EVERY)
            await self.try_to_save()

    async def try_to_save(self) -> None:
        """Save, or leave it to the next save. A holder that has been replaced is stopped."""
        try:
            await self.save()
        except CheckpointError as error:
            if error.code == "CLAIM_LOST":
                self.run.signal.stop(0)
            else:
                logger.warning("A conversation could not be saved, which will be tried again: %s", error)

    async def save(self) -> None:
        """Write what has changed. Once the hold has ended, this does nothing."""
        async with self._saving:
            if not self._held:
                return
            self.before_save()
            changes, values = self.record.changes()
            if changes:
                turns, holder = self.record.turns, str(self.row.holder)
                title, status = self._title(), turns[-1].header.status if turns else None
                await self._storage.transact(
                    lambda sql: tables.save(sql, self._key, holder, title, status, changes)
                )
                self.record.mark_stored(values)

    def _title(self) -> str:
        if not self.record.turns:
            return ""
        text = text_of(self.record.turns[0].prompt_in(self.record.history.messages).content)
        printable = "".join(each if each.isprintable() else " " for each in text.strip()[:_TITLE_LENGTH])
        return " ".join(printable.split())


def busy() -> CheckpointError:
    """Give the error for a conversation that could not be taken."""
    return CheckpointError(
        "Another turn holds this conversation. Try again in a moment.", code="CONVERSATION_BUSY"
    )
