"""The SQL of conversations, which SQLite and PostgreSQL both understand.

A conversation's row names the durable run of its latest turn, and the `holder` that may write. `stop_for` is
the id of a message whose turn must stop even if it has not begun yet.
"""

import sys
from collections.abc import Mapping
from typing import NamedTuple

from ditto_trio.checkpoints import CheckpointError, Sql

FORMAT = "conversation store"
VERSIONS = [
    [
        """CREATE TABLE ditto_conversations (
            owner {key}, id {key}, title TEXT, status TEXT, run_id TEXT, holder TEXT, stop_for TEXT,
            revision BIGINT NOT NULL, updated_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (owner, id)
        )""",
        "CREATE INDEX ditto_conversations_by_age ON ditto_conversations (owner, updated_at)",
        """CREATE TABLE ditto_conversation_entries (
            owner {key}, id {key}, key {key}, value TEXT NOT NULL, PRIMARY KEY (owner, id, key)
        )""",
    ]
]
_THIS = " WHERE owner = ? AND id = ?"
_ROW = "SELECT id, title, status, run_id, holder, stop_for, revision, updated_at FROM ditto_conversations"


class Key(NamedTuple):
    """Which conversation."""

    owner: str
    id: str


class Row(NamedTuple):
    """A conversation without its entries. `title` is `None` until it has a message."""

    id: str
    title: str | None
    status: str | None
    run_id: str | None
    holder: str | None
    stop_for: str | None
    revision: int
    updated_at: float


def find(sql: Sql, key: Key) -> Row | None:
    """Give a conversation's row."""
    return next((Row(*row) for row in sql(_ROW + _THIS, *key).fetchall()), None)


def newest(sql: Sql, owner: str, before: float, limit: int) -> list[Row]:
    """Give a page of an owner's conversations."""
    page = " WHERE owner = ? AND updated_at < ? AND title IS NOT NULL ORDER BY updated_at DESC LIMIT ?"
    return [Row(*row) for row in sql(_ROW + page, owner, before, limit).fetchall()]


def paused(sql: Sql, owner_prefix: str) -> list[tuple[Key, str, float]]:
    """Give the paused conversations of some owners, oldest first, each with its run and its time."""
    # A range uses the primary key. No owner holds the last character, which is not printable.
    rows = sql(
        "SELECT owner, id, run_id, updated_at FROM ditto_conversations "
        "WHERE owner >= ? AND owner < ? AND status = 'paused' ORDER BY updated_at",
        owner_prefix,
        owner_prefix + chr(sys.maxunicode),
    )
    return [(Key(owner, id), run_id, updated_at) for owner, id, run_id, updated_at in rows.fetchall()]


def entries(sql: Sql, key: Key) -> dict[str, str]:
    """Give all that a conversation holds."""
    return dict(sql("SELECT key, value FROM ditto_conversation_entries" + _THIS, *key).fetchall())


def take(sql: Sql, key: Key, previous: str | None, holder: str, run_id: str) -> Row | None:
    """Replace the holder and give the row, unless somebody has replaced `previous` first."""
    _create(sql, key)
    swap = "UPDATE ditto_conversations SET holder = ?, run_id = ?" + _THIS + " AND coalesce(holder, '') = ?"
    return find(sql, key) if sql(swap, holder, run_id, *key, previous or "").rowcount else None


def save(
    sql: Sql, key: Key, holder: str, title: str | None, status: str | None, changes: Mapping[str, str | None]
) -> None:
    """Set entries, or remove those that are `None`."""
    touch = (
        "UPDATE ditto_conversations SET title = ?, status = ?, revision = revision + 1, updated_at = {now}"
    )
    if not sql(touch + _THIS + " AND holder = ?", title, status, *key, holder).rowcount:
        raise CheckpointError("Another turn has taken this conversation over.", code="CLAIM_LOST")
    for name, value in changes.items():
        if value is None:
            sql("DELETE FROM ditto_conversation_entries" + _THIS + " AND key = ?", *key, name)
        else:
            put = "INSERT INTO ditto_conversation_entries VALUES (?, ?, ?, ?) ON CONFLICT (owner, id, key) "
            sql(put + "DO UPDATE SET value = excluded.value", *key, name, value)


def note_stop(sql: Sql, key: Key, message_id: str) -> Row | None:
    """Have the turn of this message stop if it begins later, and give the row."""
    _create(sql, key)
    sql("UPDATE ditto_conversations SET stop_for = ?" + _THIS, message_id, *key)
    return find(sql, key)


def delete(sql: Sql, key: Key, holder: str | None) -> bool:
    """Remove a conversation, unless somebody has replaced `holder`."""
    if not sql(
        "DELETE FROM ditto_conversations" + _THIS + " AND coalesce(holder, '') = ?", *key, holder or ""
    ).rowcount:
        return False
    sql("DELETE FROM ditto_conversation_entries" + _THIS, *key)
    return True


def _create(sql: Sql, key: Key) -> None:
    columns = "INSERT INTO ditto_conversations (owner, id, revision, updated_at)"
    sql(columns + " VALUES (?, ?, 0, {now}) ON CONFLICT (owner, id) DO NOTHING", *key)
