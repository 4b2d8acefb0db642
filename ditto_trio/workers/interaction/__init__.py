"""INTERACTION: tools, MCP servers, what came back from them, and delivering the final output."""

from ._approval import Approval, Approver, approval_question, ask_for_approval, read_approval
from ._brave import create_brave_search_provider
from ._calls import run_tool, tool_handler
from ._commands import create_read_only_command_tools
from ._context import ToolContext
from ._contracts import (
    MCP,
    OBSERVE,
    OUTPUT,
    TOOL,
    Artifact,
    ExternalResult,
    InteractionError,
    McpCapability,
    McpInput,
    McpOutput,
    Observation,
    ObserveInput,
    OutputInput,
    OutputReceipt,
    ToolError,
    ToolInput,
    ToolResult,
)
from ._functions import FunctionTool, ToolLike, as_tool, tool
from ._mcp import McpClient, McpRegistry, discover_mcp_tools, mcp_handler, name_mcp_tools
from ._rendering import MAX_RESULT_CHARS
from ._results import OutputSink, observation_of
from ._tools import RegisteredTool, ToolRegistry
from ._web_search import WebSearchProvider, create_web_search_tool
from ._worker import create_interaction_worker

__all__ = [
    "MAX_RESULT_CHARS",
    "MCP",
    "OBSERVE",
    "OUTPUT",
    "TOOL",
    "Approval",
    "Approver",
    "Artifact",
    "ExternalResult",
    "FunctionTool",
    "InteractionError",
    "McpCapability",
    "McpClient",
    "McpInput",
    "McpOutput",
    "McpRegistry",
    "Observation",
    "ObserveInput",
    "OutputInput",
    "OutputReceipt",
    "OutputSink",
    "RegisteredTool",
    "ToolContext",
    "ToolError",
    "ToolInput",
    "ToolLike",
    "ToolRegistry",
    "ToolResult",
    "WebSearchProvider",
    "approval_question",
    "as_tool",
    "ask_for_approval",
    "create_brave_search_provider",
    "create_interaction_worker",
    "create_read_only_command_tools",
    "create_web_search_tool",
    "discover_mcp_tools",
    "mcp_handler",
    "name_mcp_tools",
    "observation_of",
    "read_approval",
    "run_tool",
    "tool",
    "tool_handler",
]
