"""What applications import in their own tests."""

from ._memory import check_memory_store

__all__ = ["check_memory_store"]
