"""What reaches an open run from outside: answers and messages. Anyone may store them at any time."""

import functools
import heapq
import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import anyio

from ditto_trio.contracts import ContractError, StepTimeoutError, from_json, json_schema
from ditto_trio.runtime._durable import Asking

from ._contracts import CheckpointStore
from ._entries import Entries, Entry, is_loser

logger = logging.getLogger("ditto_trio.checkpoints")

_READ_TIMEOUT = 5.0
_schema_of = functools.lru_cache(maxsize=256)(json_schema)


async def read_added(store: CheckpointStore, run_id: str) -> dict[str, str]:
    """Give a run's answers and messages. A store may have a quicker way than to read the whole run."""
    quick = getattr(store, "read_added", None)
    texts = await quick(run_id) if quick else (await store.read(run_id))[1]
    return {key: text for key, text in texts.items() if key.startswith(("answer:", "message:"))}


def terms_of(type: Any, timeout: float | None) -> Entry:
    """Give what another process needs to know to refuse a wrong answer, or a late one."""
    terms: Entry = {} if type in (Any, object) else {"schema": _schema_of(type)}
    return terms if timeout in (None, math.inf) else terms | {"deadline": time.time() + (timeout or 0)}


def too_late(what: str) -> StepTimeoutError:
    return StepTimeoutError(f"No {what} came before the timeout.", code="WAIT_TIMEOUT")


class Inbox:
    def __init__(
        self, store: CheckpointStore, run_id: str, entries: Entries, put: Callable[[str, Any], None]
    ) -> None:
        self.remark = ""  # why an answer was thrown away
        self._store = store
        self._run_id = run_id
        self._entries = entries
        self._put = put
        self._refused: dict[str, Any] = {}  # answers that the store may still show
        used = set()
        for call in entries.calls.values():
            used.update(call.get("refused", ()))
            if "message" in call and not any(is_loser(*fork) for fork in entries.forks_around(call)):
                used.add(call["message"])
        self._unused: dict[str, list[str]] = defaultdict(list)  # a heap for each topic
        self.give_back([id for id in entries.messages if id not in used])

    async def refresh(self) -> bool:
        """Read what has been added, and say whether there is news. If the store fails, there is none."""
        try:
            with anyio.fail_after(_READ_TIMEOUT):
                texts = await read_added(self._store, self._run_id)
        except Exception as error:
            logger.warning("Run %r could not look for answers", self._run_id, exc_info=error)
            return False
        news = False
        for key, text in texts.items():
            kind, _, id = key.partition(":")
            if kind == "message" and id not in self._entries.messages:
                self._entries.messages[id], news = json.loads(text), True
                self.give_back([id])
            elif kind == "answer" and id not in self._entries.answers:
                answer = json.loads(text)
                if id not in self._refused or self._refused[id] != answer:
                    self._entries.answers[id], news = answer, True
        return news

    # Answers

    def is_resolved(self, id: str, terms: Entry) -> bool:
        return id in self._entries.answers or terms.get("deadline", math.inf) <= time.time()

    def answer(self, id: str, asking: Asking, terms: Entry) -> tuple[Any] | None:
        """Give the answer, or `None` if the question is open. Raises if its time has run out."""
        if f"expired:{id}" in self._entries.notes:
            raise too_late("answer")
        if id in self._entries.answers:
            try:
                return (from_json(asking.type, self._entries.answers[id]),)
            except ContractError as error:
                # The schema allowed it and a validator does not. Kept, it would fail the run for ever.
                self._refused[id] = self._entries.answers.pop(id)
                self._put(f"answer:{id}", None)
                self._put(f"answer:at:{id}", None)
                self.remark = f"The answer to {id} was not used. {error}."
        if self.is_resolved(id, terms):
            self._entries.notes[f"expired:{id}"] = True
            self._put(f"note:expired:{id}", True)
            raise too_late("answer")
        return None

    # Messages

    def next_message(self, topic: str, deadline: float) -> str | None:
        id = next(iter(self._unused[topic]), None)
        return id if id is not None and self._entries.messages[id]["at"] <= deadline else None

    def use(self, id: str) -> None:
        """Take the message that `next_message` has just given."""
        heapq.heappop(self._unused[self._entries.messages[id]["topic"]])

    def give_back(self, ids: list[str]) -> None:
        for id in ids:
            heapq.heappush(self._unused[self._entries.messages[id]["topic"]], id)
