"""Cron schedules.

Starting a run and moving the schedule on are one transaction, so each time fires once, whoever tries.
Times that pass while no worker is running fire as one run, when a worker is back.
"""

import datetime
import zoneinfo
from collections.abc import Sequence

from ditto_trio._support.extras import needs_extra
from ditto_trio.checkpoints import Sql
from ditto_trio.contracts import ConfigError

from ._contracts import Schedule
from ._table import Table, marks

_WHICH = "WHERE driver = ? AND id = ?"
_FIND = f"SELECT name, input, cron, timezone, next_at, {{now}} FROM ditto_schedules {_WHICH} {{for_update}}"


def next_time(cron: str, timezone: str, after: float) -> float | None:
    """Give the first time after `after` that a cron line names, or raise `ConfigError`."""
    with needs_extra("cron"):
        from cronsim import CronSim, CronSimError

    try:
        zone = datetime.UTC if timezone == "UTC" else zoneinfo.ZoneInfo(timezone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise ConfigError(f"There is no time zone {timezone!r}. Give one like 'Europe/Paris'.") from None
    try:
        # When clocks go back, the hour that repeats can give a time that is already past.
        times = (time.timestamp() for time in CronSim(cron, datetime.datetime.fromtimestamp(after, zone)))
        return next((time for time in times if time > after), None)
    except CronSimError as error:
        raise ConfigError(
            f"{cron!r} is not a cron line ({error}). Give the minute, hour, day of month, month and day of "
            "week, like '0 9 * * mon-fri'."
        ) from None


async def put(table: Table, id: str, name: str, input: str, cron: str, timezone: str) -> None:
    def put(sql: Sql) -> None:
        if (next_at := next_time(cron, timezone, sql("SELECT {now}").fetchall()[0][0])) is None:
            raise ConfigError(f"The cron line {cron!r} names no time that will ever come.")
        # The same line keeps its next time, or a restart could skip one that is due.
        statement = """
            INSERT INTO ditto_schedules AS old VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (driver, id) DO UPDATE
            SET name = excluded.name, input = excluded.input, cron = excluded.cron,
                timezone = excluded.timezone,
                next_at = CASE WHEN old.cron = excluded.cron AND old.timezone = excluded.timezone
                    THEN old.next_at ELSE excluded.next_at END"""
        sql(statement, table.driver, id, name, input, cron, timezone, next_at)

    await table.transact(put)


async def remove(table: Table, id: str) -> bool:
    statement = f"DELETE FROM ditto_schedules {_WHICH}"
    return await table.transact(lambda sql: bool(sql(statement, table.driver, id).rowcount))


async def list_all(table: Table) -> list[Schedule]:
    statement = "SELECT id, name, cron, timezone, next_at FROM ditto_schedules WHERE driver = ? ORDER BY id"
    return [
        Schedule(id=id, name=name, cron=cron, timezone=timezone, next_at=next_at)
        for id, name, cron, timezone, next_at in await table.query(
            lambda sql: [*sql(statement, table.driver)]
        )
    ]


async def due(table: Table, names: Sequence[str]) -> list[str]:
    statement = f"""
        SELECT id FROM ditto_schedules WHERE driver = ? AND next_at <= {{now}} AND name IN ({marks(names)})"""
    return await table.query(lambda sql: [id for (id,) in sql(statement, table.driver, *names)])


async def fire(table: Table, id: str) -> tuple[str, float] | None:
    """Start a schedule's run if it is due. Give its job's name and the seconds until it is next due."""

    def fire(sql: Sql) -> tuple[str, float] | None:
        for name, input, cron, timezone, next_at, now in sql(_FIND, table.driver, id).fetchall():
            if next_at <= now:
                moment = datetime.datetime.fromtimestamp(next_at, datetime.UTC)
                table.insert(sql, f"{id}@{moment:%Y-%m-%dT%H:%M:%SZ}", name, input)
                table.notify(sql, "work")
                next_at = next_time(cron, timezone, now) or float("inf")
                sql(f"UPDATE ditto_schedules SET next_at = ? {_WHICH}", next_at, table.driver, id)
            return name, next_at - now
        return None

    return await table.transact(fire)
