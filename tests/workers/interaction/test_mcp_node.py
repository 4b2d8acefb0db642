import pytest

from ditto_trio.contracts import ConfigError, ContractError, PermissionDeniedError
from ditto_trio.sandbox import SandboxPolicy
from ditto_trio.workers.interaction import MCP, InteractionError, McpInput, McpRegistry, ToolResult
from tests.support.tool_calls import call_mcp, discover, runtime_with

pytestmark = pytest.mark.anyio


class Client:
    def __init__(self, page=lambda cursor: {"tools": [{"name": "t"}]}):
        self.page = page
        self.requests = 0

    async def list_tools(self, cursor):
        self.requests += 1
        return self.page(cursor)

    async def call_tool(self, name, arguments):
        return ToolResult(structured_content=arguments)


async def test_discovery_visits_every_server_or_the_one_named():
    registry = McpRegistry({"a": Client()})
    async with runtime_with(mcp=registry) as runtime:
        remove = registry.register("b", Client())
        assert [found.server for found in await discover(runtime)] == ["a", "b"]
        assert [found.server for found in await discover(runtime, server="b")] == ["b"]
        result = await call_mcp(runtime, "b", "t", x=1)
        assert (result.call_id, result.source, result.structured_content) == ("call-1", "b:t", {"x": 1})
        remove()
        with pytest.raises(InteractionError, match="There are: a"):
            await call_mcp(runtime, "b", "t")


async def test_one_denied_server_fails_discovery_before_any_is_asked():
    client = Client()
    async with runtime_with(
        mcp={"a": client, "b": client}, sandbox=SandboxPolicy(mcp=["a"], tools=["*"])
    ) as runtime:
        with pytest.raises(PermissionDeniedError, match="mcp="):
            await discover(runtime)
        with pytest.raises(PermissionDeniedError, match="mcp="):
            await call_mcp(runtime, "b", "t")
    assert client.requests == 0


@pytest.mark.parametrize(
    ("page", "expected", "requests"),
    [
        (lambda cursor: {"tools": [], "nextCursor": "same"}, "repeats a cursor", 2),
        (lambda cursor: {"tools": [], "nextCursor": f"{cursor}+"}, "100 pages", 100),
        (lambda cursor: {"tools": [{"name": str(n)} for n in range(501)]}, "1000 tools", 2),
        (lambda cursor: {"tools": [{"name": 1}]}, "invalid list", 1),
        (lambda cursor: [], "invalid list", 1),
    ],
)
async def test_discovery_is_bounded_over_the_whole_request(page, expected, requests):
    client = Client(page)
    async with runtime_with(mcp={"a": client, "b": client}) as runtime:
        with pytest.raises(InteractionError, match=expected):
            await discover(runtime)
    assert client.requests == requests


async def test_an_invoke_needs_a_server_and_a_call():
    async with runtime_with(mcp={}) as runtime:
        with pytest.raises(ContractError, match="needs a server and a call"):
            await runtime.invoke(MCP, {"operation": "invoke", "server": "a"})


def test_only_discovery_is_idempotent():
    inputs = [McpInput(operation="discover"), {"operation": "discover"}, {"operation": "invoke"}]
    assert [MCP.idempotent(input) for input in inputs] == [True, True, False]


def test_a_server_must_be_an_open_connection():
    with pytest.raises(ConfigError, match="async with"):
        McpRegistry({"a": "http://127.0.0.1/mcp"})
