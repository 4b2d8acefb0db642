"""MEMORY: what outlives a turn. Six nodes over a store, and a store in a SQLite file."""

from ._contracts import (
    DELETE,
    GET,
    QUERY,
    SEARCH,
    UPDATE,
    WRITE,
    DeleteInput,
    DeleteOutput,
    GetInput,
    MemoryDraft,
    MemoryItem,
    MemorySearchProvider,
    MemorySearchResult,
    MemoryStore,
    MemoryStoreError,
    MemoryUpdateEntry,
    OrderBy,
    QueryInput,
    QueryOutput,
    SearchInput,
    UpdateInput,
    WriteInput,
)
from ._fields import Filter as SqlFilter
from ._sql import Session as SqlSession
from ._sql import SqlMemoryStore
from ._sqlite import SqliteMemoryStore
from ._worker import create_memory_worker

__all__ = [
    "DELETE",
    "GET",
    "QUERY",
    "SEARCH",
    "UPDATE",
    "WRITE",
    "DeleteInput",
    "DeleteOutput",
    "GetInput",
    "MemoryDraft",
    "MemoryItem",
    "MemorySearchProvider",
    "MemorySearchResult",
    "MemoryStore",
    "MemoryStoreError",
    "MemoryUpdateEntry",
    "OrderBy",
    "QueryInput",
    "QueryOutput",
    "SearchInput",
    "SqlFilter",
    "SqlMemoryStore",
    "SqlSession",
    "SqliteMemoryStore",
    "UpdateInput",
    "WriteInput",
    "create_memory_worker",
]
