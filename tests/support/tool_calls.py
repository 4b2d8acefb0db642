"""Calling tools through a real runtime."""

from ditto_trio.contracts import ToolCall
from ditto_trio.runtime import Runtime
from ditto_trio.sandbox import SandboxPolicy
from ditto_trio.workers import interaction

ALLOW_ALL = SandboxPolicy(tools=["*"], mcp=["*"])


def runtime_with(*, sandbox=ALLOW_ALL, **options):
    return Runtime(workers=[interaction.create_interaction_worker(**options)], sandbox=sandbox)


def tool_input(name, /, **arguments):
    return interaction.ToolInput(call=ToolCall(id="call-1", name=name, arguments=arguments))


async def call(runtime, name, /, **arguments):
    return await runtime.invoke(interaction.TOOL, tool_input(name, **arguments))


async def call_mcp(runtime, server, name, /, **arguments):
    input = interaction.McpInput(operation="invoke", server=server, call=tool_input(name, **arguments).call)
    return (await runtime.invoke(interaction.MCP, input)).result


async def discover(runtime, **options):
    return (await runtime.invoke(interaction.MCP, {"operation": "discover", **options})).capabilities
