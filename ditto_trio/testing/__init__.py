"""What applications import in their own tests."""

from ._memory import check_memory_store
from ._provider import ScriptedProvider

__all__ = ["ScriptedProvider", "check_memory_store"]
