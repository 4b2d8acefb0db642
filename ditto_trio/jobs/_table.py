"""Runs as their users see and change them: starting, listing, stopping and deleting."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from ditto_trio.checkpoints import CheckpointError, Sql, SqlCheckpointStore

from ._contracts import JobInfo, JobStatus, Ticket
from ._schema import CHANNEL, MIGRATIONS

T = TypeVar("T")

ENDED = ("finished", "failed", "stopped")
JOINED = "ditto_runs AS run JOIN ditto_jobs AS job ON job.run_id = run.id"
FREE = "(run.owner IS NULL OR run.lapses_at <= {now})"

OWNER_DIED = "Its owner died or froze before it could confirm that its steps had ended."

_STATUS = f"""CASE
    WHEN job.status = 'running' AND {FREE} THEN 'queued'
    WHEN job.status = 'sleeping' AND job.due_at <= {{now}} THEN 'queued'
    ELSE job.status END"""
_INFO = f"""
    run.id, job.name, job.version, {_STATUS}, run.created_at, run.updated_at, job.due_at, job.failures,
    job.error"""
_ANNOUNCE = "announce_at = CASE WHEN driver NOT IN ('sql', 'caller') THEN {now} END"
_FORMAT = "job queue"
_BATCH = 500  # rows in one transaction, so that other writers get their turn


class Standing(NamedTuple):
    info: JobInfo
    result: str | None
    code: str | None


class Table:
    """The jobs of one store. New ones belong to `driver`."""

    def __init__(self, store: SqlCheckpointStore, driver: str) -> None:
        self.store = store
        self.driver = driver

    async def prepare(self) -> None:
        await self.store.create_tables(_FORMAT, MIGRATIONS[self.store.dialect])

    async def require(self, run_id: str) -> None:
        """Refuse to look for a run in a store that has never had a job, so that looking changes nothing."""
        if not await self.store.has_tables(_FORMAT):
            raise _not_found(run_id)

    async def query(self, body: Callable[[Sql], T]) -> T:
        await self.prepare()
        return await self.store.query(body)

    async def transact(self, body: Callable[[Sql], T]) -> T:
        await self.prepare()
        return await self.store.transact(body)

    def notify(self, sql: Sql, topic: Literal["work", "stop"]) -> None:
        """Have listening workers look, once this transaction has committed."""
        if self.store.dialect == "postgres":
            sql("SELECT pg_notify(?, ?)", CHANNEL, topic)

    def insert(
        self,
        sql: Sql,
        run_id: str,
        name: str,
        input: str,
        version: str | None = None,
        at: float | None = None,
    ) -> bool:
        """Queue a run unless one has its id, and say whether this one is new."""
        new_run = "INSERT INTO ditto_runs VALUES (?, 'queued', NULL, 0, {now}, {now}) ON CONFLICT DO NOTHING"
        if not sql(new_run, run_id).rowcount:
            return False
        sql(
            "INSERT INTO ditto_jobs (run_id, driver, name, version, input, status, due_at, changed_at, "
            "announce_at) VALUES (?, ?, ?, ?, ?, 'queued', coalesce(?, {now}), {now}, ?)",
            *(run_id, self.driver, name, version, input, at, None if self.driver in ("sql", "caller") else 0),
        )
        return True

    async def start(self, run_id: str, name: str, input: str, version: str | None, at: float | None) -> None:
        def start(sql: Sql) -> None:
            if self.insert(sql, run_id, name, input, version, at):
                return self.notify(sql, "work")
            rows = sql("SELECT driver, name, input FROM ditto_jobs WHERE run_id = ?", run_id).fetchall()
            if not rows or rows[0][0] != self.driver:
                difference = "it is not a job of this queue"
            elif rows[0][1] != name:
                difference = f"it is a run of {rows[0][1]!r}, not of {name!r}"
            elif _in_key_order(rows[0][2]) != _in_key_order(input):
                difference = "it was started with another input or context"
            else:
                return
            message = f"Run {run_id!r} exists already, and {difference}. Use a new run id, or delete the run."
            raise CheckpointError(message, code="RUN_CHANGED")

        await self.transact(start)

    async def standing(self, run_id: str) -> Standing:
        await self.require(run_id)
        statement = f"SELECT job.result, job.code, {_INFO} FROM {JOINED} WHERE run.id = ?"
        result, code, *info = await self.query(lambda sql: one(sql(statement, run_id), run_id))
        return Standing(_info(info), result, code)

    async def list_runs(
        self,
        name: str | None,
        status: JobStatus | None,
        older_than: float | None,
        newer_than: float | None,
        after: str,
        limit: int,
    ) -> list[JobInfo]:
        if not await self.store.has_tables(_FORMAT):
            return []
        filters = {
            "run.id > ?": after,
            "job.name = ?": name,
            f"{_STATUS} = ?": status,
            "job.status = ?": None if status == "queued" else status,  # says the same, but has an index
            "run.created_at <= {now} - ?": older_than,
            "run.created_at > {now} - ?": newer_than,
        }
        given = {condition: value for condition, value in filters.items() if value is not None}
        statement = f"SELECT {_INFO} FROM {JOINED} WHERE {' AND '.join(given)} ORDER BY run.id LIMIT ?"
        return await self.query(lambda sql: [*map(_info, sql(statement, *given.values(), limit))])

    async def ask_to_stop(self, run_id: str, grace: float) -> None:
        """Stop a run that has no live owner. Otherwise leave word for its owner."""

        def stop(sql: Sql) -> None:
            found = f"SELECT job.status, job.stop_grace, {FREE} FROM {JOINED} WHERE run.id = ? {{for_update}}"
            status, earlier, free = one(sql(found, run_id), run_id)
            if status in ENDED:
                return
            shortest = min(grace, math.inf if earlier is None else earlier)
            sql(f"UPDATE ditto_jobs SET stop_grace = ?, {_ANNOUNCE} WHERE run_id = ?", shortest, run_id)
            if status == "running" and not free:
                return self.notify(sql, "stop")
            sql(
                "UPDATE ditto_jobs SET status = 'stopped', due_at = NULL, changed_at = {now}, error = ?, "
                "code = ? WHERE run_id = ?",
                *((OWNER_DIED, "STOP_UNCONFIRMED") if status == "running" else (None, None)),
                run_id,
            )
            # Taking the claim away keeps an owner that was only frozen from writing again.
            sql(
                "UPDATE ditto_runs SET status = 'stopped', owner = NULL, updated_at = {now} WHERE id = ?",
                run_id,
            )

        await self.require(run_id)
        await self.transact(stop)

    async def requeue(self, run_id: str) -> None:
        def requeue(sql: Sql) -> None:
            (status,) = one(
                sql(f"SELECT job.status FROM {JOINED} WHERE run.id = ? {{for_update}}", run_id), run_id
            )
            if status != "failed":
                message = f"Run {run_id!r} is {status}. Only a failed run can be put back in the queue."
                raise CheckpointError(message, code="RUN_NOT_FAILED")
            sql("UPDATE ditto_runs SET status = 'queued', updated_at = {now} WHERE id = ?", run_id)
            sql(
                "UPDATE ditto_jobs SET status = 'queued', due_at = {now}, changed_at = {now}, failures = 0, "
                f"crashes = 0, {_ANNOUNCE} WHERE run_id = ?",
                run_id,
            )
            self.notify(sql, "work")

        await self.require(run_id)
        await self.transact(requeue)

    async def delete_old(self, status: JobStatus, older_than: float, names: Sequence[str] = ()) -> int:
        """Delete one batch of the runs that ended so long ago, and say how many that was."""
        named = f"AND job.name IN ({marks(names)})" if names else ""
        old = f"""
            SELECT run.id FROM {JOINED} WHERE job.status = ? AND job.changed_at <= {{now}} - ? AND {FREE}
            {named} LIMIT {_BATCH} {{skip_locked}}"""
        statement = f"DELETE FROM ditto_runs WHERE id IN ({old})"
        return await self.transact(lambda sql: int(sql(statement, status, older_than, *names).rowcount))

    # For a dispatcher

    async def next_ticket(self, run_id: str) -> Ticket | None:
        """Say when a run next needs a worker, and which."""
        statement = f"""
            SELECT job.name, job.version, job.status, job.due_at - {{now}},
                CASE WHEN {FREE} THEN 0 ELSE run.lapses_at - {{now}} END
            FROM {JOINED} WHERE run.id = ? AND job.driver = ?"""
        for name, version, status, due, held in await self.query(
            lambda sql: sql(statement, run_id, self.driver).fetchall()
        ):
            if status not in ENDED:
                wait = math.inf if due is None else max(due, held)
                return Ticket(kind="run", id=run_id, name=name, version=version, wait=wait)
        return None

    async def take_news(self, patience: float, run_id: str | None = None) -> list[tuple[Ticket, float]]:
        """Give runs that the dispatcher has not been told of, each with the receipt that `announced` wants.

        Others leave them alone for `patience` seconds, and then take it that this process has died.
        """
        due = f"""
            SELECT run_id FROM ditto_jobs WHERE driver = ? AND announce_at <= {{now}}
            {"AND run_id = ?" if run_id else ""} LIMIT 50"""
        take = f"""
            UPDATE ditto_jobs SET announce_at = {{now}} + ? WHERE run_id IN ({due} {{skip_locked}})
            RETURNING run_id, name, version, announce_at"""
        which = (self.driver, run_id) if run_id else (self.driver,)
        if not run_id and not await self.query(lambda sql: sql(due, *which).fetchall()):
            return []
        rows = await self.transact(lambda sql: sql(take, patience, *which).fetchall())
        return [(Ticket(kind="run", id=id, name=name, version=version), at) for id, name, version, at in rows]

    async def announced(self, run_id: str, receipt: float) -> None:
        statement = "UPDATE ditto_jobs SET announce_at = NULL WHERE run_id = ? AND announce_at = ?"
        await self.transact(lambda sql: sql(statement, run_id, receipt).rowcount)


def marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))


def one(cursor: Any, run_id: str) -> tuple[Any, ...]:
    if not (rows := cursor.fetchall()):
        raise _not_found(run_id)
    return tuple(rows[0])


def _not_found(run_id: str) -> CheckpointError:
    message = f"This store has no job with the run id {run_id!r}. List its runs to see which."
    return CheckpointError(message, code="RUN_NOT_FOUND")


def _info(row: Sequence[Any]) -> JobInfo:
    id, name, version, status, created_at, updated_at, due_at, failures, error = row
    return JobInfo(
        id=id,
        name=name,
        version=version or None,
        status=status,
        created_at=created_at,
        updated_at=updated_at,
        due_at=None if status == "running" else due_at,
        failures=failures,
        error=error,
    )


def _in_key_order(text: str) -> str:
    return json.dumps(json.loads(text), sort_keys=True)
