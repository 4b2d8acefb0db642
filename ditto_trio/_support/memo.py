"""Remembering work that was done on an object, for as long as that object lives."""

import weakref
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class _Entry(weakref.ref[Any], Generic[V]):
    __slots__ = ("key", "value")
    key: int
    value: V


class Memo(Generic[V]):
    """A weak mapping by identity, for objects that cannot be hashed. A value must not refer to its key."""

    def __init__(self) -> None:
        entries: dict[int, _Entry[V]] = {}
        self._entries = entries
        self._forget = lambda entry: entries.pop(entry.key, None)

    def get(self, owner: object) -> V | None:
        """Give what was kept for this very object."""
        entry = self._entries.get(id(owner))
        return None if entry is None else entry.value

    def keep(self, owner: object, value: V) -> V:
        """Keep a value until `owner` is gone, and give it back."""
        entry: _Entry[V] = _Entry(owner, self._forget)
        entry.key, entry.value = id(owner), value
        self._entries[entry.key] = entry
        return value
