"""Agents: a model that calls tools and other agents until it can answer."""

from ditto_trio.workers.interaction import ToolContext, ToolError, tool

from ._agent import Agent
from ._conversation import Conversation
from ._events import AgentEvent, ApprovalNeeded, HandedOff, ReasoningDelta, TextDelta, ToolEnded, ToolStarted
from ._hooks import HookContext, keep_recent, summarise_old
from ._outcomes import AgentError, AgentResult
from ._run import AgentOptions
from ._stream import AgentStream

__all__ = [
    "Agent",
    "AgentError",
    "AgentEvent",
    "AgentOptions",
    "AgentResult",
    "AgentStream",
    "ApprovalNeeded",
    "Conversation",
    "HandedOff",
    "HookContext",
    "ReasoningDelta",
    "TextDelta",
    "ToolContext",
    "ToolEnded",
    "ToolError",
    "ToolStarted",
    "keep_recent",
    "summarise_old",
    "tool",
]
