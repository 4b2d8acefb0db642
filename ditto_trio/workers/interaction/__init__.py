"""INTERACTION: tools, MCP servers, what came back from them, and delivering the final output."""

from ._approval import ask_for_approval
from ._brave import create_brave_search_provider
from ._commands import create_read_only_command_tools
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
from ._functions import tool
from ._mcp import McpClient, McpRegistry
from ._results import OutputSink
from ._tools import RegisteredTool, ToolRegistry
from ._web_search import WebSearchProvider, create_web_search_tool
from ._worker import create_interaction_worker

__all__ = [
    "MCP",
    "OBSERVE",
    "OUTPUT",
    "TOOL",
    "Artifact",
    "ExternalResult",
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
    "ToolError",
    "ToolInput",
    "ToolRegistry",
    "ToolResult",
    "WebSearchProvider",
    "ask_for_approval",
    "create_brave_search_provider",
    "create_interaction_worker",
    "create_read_only_command_tools",
    "create_web_search_tool",
    "tool",
]
