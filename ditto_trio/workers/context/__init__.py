"""CONTEXT: the working set of a turn. Load it, update it, and select or compress it to fit a budget."""

from ._contracts import (
    COMPRESS,
    LOAD,
    SELECT,
    UPDATE,
    CompressInput,
    Context,
    ContextError,
    ContextIngress,
    ContextItem,
    ContextScope,
    ContextSelection,
    LoadInput,
    SelectInput,
    SelectStrategy,
    UpdateInput,
)
from ._groups import PROTECTING_HINTS
from ._messages import to_messages
from ._policy import ContextPolicy
from ._rag import RagCandidate, create_rag_strategy
from ._select import Selector
from ._state import ContextStateStore, InMemoryContextStore, StoredContext, scope_key, state_conflict_error
from ._worker import create_context_worker

__all__ = [
    "COMPRESS",
    "LOAD",
    "PROTECTING_HINTS",
    "SELECT",
    "UPDATE",
    "CompressInput",
    "Context",
    "ContextError",
    "ContextIngress",
    "ContextItem",
    "ContextPolicy",
    "ContextScope",
    "ContextSelection",
    "ContextStateStore",
    "InMemoryContextStore",
    "LoadInput",
    "RagCandidate",
    "SelectInput",
    "SelectStrategy",
    "Selector",
    "StoredContext",
    "UpdateInput",
    "create_context_worker",
    "create_rag_strategy",
    "scope_key",
    "state_conflict_error",
    "to_messages",
]
