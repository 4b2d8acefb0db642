"""Ready-made plans over the built-in nodes. Each takes a `Runtime`, or the `Plan` that it is part of."""

from ditto_trio.agents import Conversation

from ._context_flows import FlowResult, run_mcp_flow, run_rag_flow, run_skill_flow, run_tool_call_flow
from ._react import ReactResult, run_react_flow

__all__ = [
    "Conversation",
    "FlowResult",
    "ReactResult",
    "run_mcp_flow",
    "run_rag_flow",
    "run_react_flow",
    "run_skill_flow",
    "run_tool_call_flow",
]
