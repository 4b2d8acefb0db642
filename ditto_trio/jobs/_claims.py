"""Taking runs, and giving them back.

Invariants:

1. A worker's claim only ever changes rows that exist, so it cannot bring a deleted run back.
2. A run is given back in one transaction, which also looks for a stop or a wake-up that came during the
   attempt. Both lock the same rows, so they come either before that look or after the run is at rest.
3. A run whose owners keep dying is a suspect. A worker takes one suspect at a time, so that the runs that
   merely shared a process with it are not blamed for long.
"""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ditto_trio.checkpoints import CheckpointError, Sql
from ditto_trio.contracts import RunStoppedError

from ._contracts import JobStatus
from ._schema import OWNER_PREFIX
from ._table import FREE, JOINED, Table, marks, one

# How often in a row a run's owner has died. If the run has got further since, the count begins again.
_CRASHES = """(
    CASE WHEN job.status = 'running' THEN 1 ELSE 0 END +
    CASE WHEN job.crashes = 0 THEN 0
        WHEN job.progress = (SELECT count(*) FROM ditto_run_entries WHERE run_id = run.id) THEN job.crashes
        ELSE 0 END)"""
_SUSPECT_FROM = 2

_COLUMNS = f"""
    job.due_at, run.id, job.name, job.input, job.status, job.wakes, job.failures, {_CRASHES} AS crashes,
    job.stop_grace, job.error"""
_DUE = f"""
    SELECT {_COLUMNS} FROM {JOINED}
    WHERE job.driver = ? AND job.name = ? AND coalesce(job.version, ?) = ? AND job.due_at <= {{now}}
        AND {FREE}"""
_NEWS = f"SELECT run.id, run.owner, job.wakes, job.stop_grace FROM {JOINED} WHERE run.id"
_REST = """
    WITH given (id, status, delay, failures, result, error, code, crashes) AS ({given})
    UPDATE ditto_jobs SET status = given.status, due_at = {now} + CAST(given.delay AS DOUBLE PRECISION),
        failures = given.failures, result = given.result, error = given.error, code = given.code,
        crashes = given.crashes, changed_at = {now}
    FROM given WHERE run_id = given.id"""
_RELEASE = """
    UPDATE ditto_runs SET owner = NULL, updated_at = {now},
        status = (SELECT replace(status, 'sleeping', 'paused') FROM ditto_jobs WHERE run_id = id)"""
_OWN = "UPDATE ditto_runs SET owner = ?, lapses_at = {now} + ?, updated_at = {now}"
_WAITING = ("paused", "sleeping", "unknown")


@dataclass(slots=True, kw_only=True)
class Claim:
    """A run as it stood when it was claimed. If that is "running", its last owner never gave it back."""

    run_id: str
    owner: str
    name: str
    input: str
    status: JobStatus
    wakes: int
    failures: int
    error: str | None
    crashes: int
    stop_requested: bool
    suspect: bool
    entries: dict[str, str] = field(default_factory=dict)


class Ending(NamedTuple):
    """How an attempt leaves its run. It is due again after `delay` seconds, if there is one."""

    status: JobStatus
    delay: float | None = None
    failures: int = 0
    result: str | None = None
    error: str | None = None
    code: str | None = None


class Wanted(NamedTuple):
    """Up to `limit` due runs of the jobs in `versions`, or only the one with `run_id`."""

    versions: Mapping[str, str]
    limit: int
    suspects: bool
    run_id: str | None = None


async def any_due(table: Table, wanted: Wanted) -> bool:
    """Look without writing, which an idle worker does many times a second."""
    return bool(await table.query(lambda sql: _due(sql, table.driver, wanted._replace(limit=1), "")))


async def claim_due(table: Table, wanted: Wanted, lease: float) -> list[Claim]:
    def claim(sql: Sql) -> list[Claim]:
        rows = _due(sql, table.driver, wanted, "{skip_locked}")
        return _take(sql, rows, wanted.versions, lease) if rows else []

    return await table.transact(claim)


async def claim_for_caller(table: Table, run_id: str, name: str, lease: float, create: bool) -> Claim:
    def claim(sql: Sql) -> Claim:
        if create:
            table.insert(sql, run_id, name, "{}")
        found = f"SELECT job.driver, {FREE}, {_COLUMNS} FROM {JOINED} WHERE run.id = ? {{for_update}}"
        driver, free, *row = one(sql(found, run_id), run_id)
        if driver != table.driver:
            raise CheckpointError(f"Run {run_id!r} belongs to the queue's workers.", code="RUN_CHANGED")
        if not free:
            raise CheckpointError(f"Run {run_id!r} is being driven by another call.", code="RUN_IN_USE")
        (claim,) = _take(sql, [row], {}, lease)
        if claim.stop_requested or claim.status == "stopped":
            raise RunStoppedError(f"Run {run_id!r} was stopped, and stays so. Use a new run id.")
        return claim

    return await table.transact(claim)


async def give_back(table: Table, endings: Sequence[tuple[Claim, Ending]], *, wait: bool = False) -> set[str]:
    """Release the runs that are still ours, and give their ids. Doing so twice is harmless.

    Unless told to `wait`, this leaves out those that another is changing.
    """

    def give_back(sql: Sql) -> set[str]:
        by_id = {claim.run_id: (claim, ending) for claim, ending in endings}
        lock, rows = "{for_update}" if wait else "{skip_locked}", []
        for run_id, owner, wakes, stop_grace in sql(f"{_NEWS} IN ({marks(endings)}) {lock}", *by_id):
            claim, ending = by_id[run_id]
            crashes = claim.crashes if ending.status == "queued" else 0
            if stop_grace is not None and ending.status != "finished":
                ending = ending._replace(status="stopped", delay=None)
            elif wakes != claim.wakes and ending.status in _WAITING:
                ending = ending._replace(status="queued", delay=0)
            if owner == claim.owner:
                rows.append((run_id, ending, crashes))
        if rows:
            given = "VALUES " + ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?)"] * len(rows))
            ids = [run_id for run_id, _, _ in rows]
            values = [value for run_id, ending, crashes in rows for value in (run_id, *ending, crashes)]
            sql(_REST.replace("{given}", given) + f" AND run_id IN ({marks(ids)})", *values, *ids)
            sql(f"{_RELEASE} WHERE id IN ({marks(ids)})", *ids)
        if any(ending.delay == 0 for _, ending, _ in rows):
            table.notify(sql, "work")
        return {run_id for run_id, _, _ in rows}

    return await table.transact(give_back)


async def stops_for(table: Table, run_ids: Sequence[str]) -> dict[str, float]:
    """Give the grace of each of these runs that somebody has asked to stop."""
    statement = f"SELECT run_id, stop_grace FROM ditto_jobs WHERE run_id IN ({marks(run_ids)})"
    rows = await table.query(lambda sql: sql(statement, *run_ids).fetchall())
    return {run_id: grace for run_id, grace in rows if grace is not None}


def _due(sql: Sql, driver: str, wanted: Wanted, lock: str) -> list[Any]:
    only = "" if wanted.suspects else f" AND {_CRASHES} < {_SUSPECT_FROM}"
    only += " AND run.id = ?" if wanted.run_id else ""
    # A search for each name goes straight to its oldest runs, however many others sleep or wait.
    search = f"SELECT * FROM ({_DUE}{only} ORDER BY job.due_at LIMIT {wanted.limit} {lock}) AS due"
    parameters: list[str] = []
    for name, version in wanted.versions.items():
        parameters += (driver, name, version, version, *filter(None, [wanted.run_id]))
    searches = " UNION ALL ".join([search] * len(wanted.versions))
    return list(sql(f"{searches} ORDER BY due_at LIMIT {wanted.limit}", *parameters))


def _take(sql: Sql, rows: Sequence[Sequence[Any]], versions: Mapping[str, str], lease: float) -> list[Claim]:
    owner = OWNER_PREFIX + uuid.uuid4().hex
    claims: dict[str, Claim] = {}
    for _, run_id, name, input, status, wakes, failures, crashes, stop_grace, error in rows:
        suspect = crashes >= _SUSPECT_FROM
        if not (suspect and any(claim.suspect for claim in claims.values())):
            claims[run_id] = Claim(
                run_id=run_id,
                owner=owner,
                name=name,
                input=input,
                status=status,
                wakes=wakes,
                failures=failures,
                error=error,
                crashes=crashes,
                stop_requested=stop_grace is not None,
                suspect=suspect,
            )

    ids = [*claims]
    sql(f"{_OWN} WHERE id IN ({marks(ids)})", owner, lease, *ids)
    for name in {claim.name for claim in claims.values()}:
        named = [claim.run_id for claim in claims.values() if claim.name == name]
        start = f"UPDATE ditto_jobs SET status = 'running', version = ? WHERE run_id IN ({marks(named)})"
        sql(start, versions.get(name), *named)
    stored = f"SELECT run_id, key, value FROM ditto_run_entries WHERE run_id IN ({marks(ids)})"
    for run_id, key, value in sql(stored, *ids):
        claims[run_id].entries[key] = value

    for claim in claims.values():
        if claim.status == "running":
            count = "UPDATE ditto_jobs SET crashes = ?, progress = ? WHERE run_id = ?"
            sql(count, claim.crashes, len(claim.entries), claim.run_id)
    return [*claims.values()]
