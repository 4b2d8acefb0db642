"""What applications import in their own tests."""

from ._artifact_store import check_artifact_store
from ._cache_store import check_cache_store
from ._context_store import check_context_store
from ._memory import check_memory_store
from ._provider import ScriptedProvider

__all__ = [
    "ScriptedProvider",
    "check_artifact_store",
    "check_cache_store",
    "check_context_store",
    "check_memory_store",
]
