"""Stores in PostgreSQL, which workers on several machines can share. Needs the extra `postgres`."""

from ditto_trio._support.extras import needs_extra

with needs_extra("postgres"):
    from ._checkpoints import PostgresCheckpointStore
    from ._memory import PostgresMemoryStore

__all__ = ["PostgresCheckpointStore", "PostgresMemoryStore"]
