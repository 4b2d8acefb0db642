"""What applications import in their own tests.

`check_cancellation` cancels a pipeline at each of its points, `ScriptedProvider` stands in for a model, and
each `check_..._store` holds a store of your own to the rules that the built-in ones follow. They work with
any test runner, on trio and on asyncio.
"""

from ._artifact_store import check_artifact_store
from ._cache_store import check_cache_store
from ._cancellation import check_cancellation
from ._checkpoint_store import check_checkpoint_store
from ._context_store import check_context_store
from ._memory_store import check_memory_store
from ._provider import ScriptedProvider
from ._replay import ReplayProvider

__all__ = [
    "ReplayProvider",
    "ScriptedProvider",
    "check_artifact_store",
    "check_cache_store",
    "check_cancellation",
    "check_checkpoint_store",
    "check_context_store",
    "check_memory_store",
]
