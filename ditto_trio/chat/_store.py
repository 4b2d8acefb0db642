"""Stored conversations, for applications."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ditto_trio._support.rules import SECONDS, Rule, whole
from ditto_trio.agents import Conversation
from ditto_trio.checkpoints import SqlCheckpointStore
from ditto_trio.runtime import StopSignal

from . import _tables as tables
from ._hold import Storage, busy
from ._tables import Key
from ._turns import turns_of

LEASE = 10.0

NAME = Rule(
    "printable text of 1 to 200 characters, with no slash",
    lambda value: (
        isinstance(value, str) and 0 < len(value) <= 200 and value.isprintable() and "/" not in value
    ),
)
OWNER = Rule(
    "printable text of at most 500 characters",
    lambda value: isinstance(value, str) and len(value) <= 500 and value.isprintable(),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class ConversationInfo:
    """A conversation as it is listed. `run_id` is the durable run of its latest turn."""

    id: str
    title: str
    updated_at: float
    run_id: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenConversation:
    """A conversation that you hold. Pass both to the agent: `signal` stops it when somebody cuts in."""

    history: Conversation
    signal: StopSignal


class ConversationStore:
    """The conversations in an open SQLite or PostgreSQL checkpoint store, each known by its owner and its id.

    If a process dies while it holds a conversation, others are kept out for at most `lease` seconds.
    """

    def __init__(self, store: SqlCheckpointStore, *, lease: float = LEASE) -> None:
        self._storage = Storage(store, SECONDS.check("lease", lease))

    @asynccontextmanager
    async def open(self, id: str, *, owner: str = "") -> AsyncIterator[OpenConversation]:
        """Hold a conversation, and save its history as it changes. An earlier holder is stopped."""
        async with self._storage.hold(key_of(owner, id)) as hold:
            record = hold.record
            record.close_last_turn()
            turns, start = len(record.turns), len(record.history.messages)

            def show_new_messages() -> None:
                shown = turns_of(record.history.messages, start)
                if shown != record.turns[turns:]:
                    record.turns[turns:] = shown

            hold.before_save = show_new_messages
            yield OpenConversation(history=record.history, signal=hold.run.signal)

    async def read(self, id: str, *, owner: str = "") -> Conversation | None:
        """Give a copy of a history as it was last saved."""
        found = await self._storage.read(key_of(owner, id))
        return None if found is None else found[1].history

    async def list_conversations(
        self, *, owner: str = "", before: float | None = None, limit: int = 100
    ) -> list[ConversationInfo]:
        """Give an owner's conversations, newest first. For the next page, pass the last `updated_at`."""
        page = OWNER.check("owner", owner), before or sys.float_info.max, whole(1, 1000).check("limit", limit)
        return [
            ConversationInfo(id=row.id, title=row.title or "", updated_at=row.updated_at, run_id=row.run_id)
            for row in await self._storage.query(lambda sql: tables.newest(sql, *page))
        ]

    async def stop(self, id: str, *, owner: str = "") -> bool:
        """Stop a conversation's turn, in whichever process, and say whether it has ended."""
        return await self._storage.stop(await self._storage.find(key_of(owner, id)))

    async def delete(self, id: str, *, owner: str = "") -> bool:
        """Stop a conversation's turn and remove it all. Say whether there was such a conversation."""
        row = await self._storage.make_way(key := key_of(owner, id))
        if row is None:
            return False
        if not await self._storage.transact(lambda sql: tables.delete(sql, key, row.holder)):
            raise busy()
        await self._storage.forget_run(row)
        return True


def key_of(owner: str, id: str) -> Key:
    """Check the names of a conversation."""
    return Key(OWNER.check("owner", owner), NAME.check("A conversation's id", id))
