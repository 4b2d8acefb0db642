"""Stores in Redis, for replicas to share: scoped contexts, the INFER cache and artifacts. Extra `redis`."""

from ._artifacts import RedisArtifactStore
from ._cache import RedisCacheStore
from ._context import RedisContextStore

__all__ = ["RedisArtifactStore", "RedisCacheStore", "RedisContextStore"]
