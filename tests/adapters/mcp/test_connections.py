import asyncio
import shlex
import socket
import subprocess
import sys
import traceback

import anyio
import pytest

from ditto_trio.adapters.mcp import connect_mcp_http, connect_mcp_stdio
from ditto_trio.contracts import ConfigError, Reference
from ditto_trio.workers.interaction import InteractionError
from tests.support.docs import ROOT, run_page
from tests.support.interaction import cancel_when, is_running, line_in
from tests.support.programs import require_program
from tests.support.tool_calls import call_mcp, discover, runtime_with

pytestmark = pytest.mark.anyio

SERVER = [sys.executable, "-P", str(ROOT / "tests/support/mcp_server.py")]
TOKEN = {"Authorization": "Bearer SECRET"}

# The least that passes for a server of the older protocol. It starts at once, and can be made to misbehave.
TINY = """
import json, os, sys
print("a banner, which is not JSON", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    answer = {"error": {"code": -32601, "message": "No such method"}}
    if request["method"] == "initialize":
        about = {"name": "tiny", "version": "1"}
        answer = {"result": {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": about}}
    elif request["method"] == "tools/call":
        exec(request["params"]["arguments"]["do"])
        continue
    elif request["method"] == "notifications/cancelled":
        print(file=open("cancelled", "w"), flush=True)
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


def tiny(folder, before=""):
    """Start it from a shell, which runs `before` first."""
    script = f"{before} echo $$ > pid; exec {shlex.join([sys.executable, '-ISc', TINY])}"
    return connect_mcp_stdio("sh", ["-c", script], cwd=folder)


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        with subprocess.Popen([*SERVER, str(fd)], pass_fds=[fd]) as server:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            server.kill()


async def use_every_tool(connection, folder):
    async with runtime_with(mcp={"sdk": connection}) as runtime:
        assert [found.name for found in await discover(runtime)] == ["echo", "fail", "mixed", "wait", "exit"]

        failed = await call_mcp(runtime, "sdk", "fail")
        assert (failed.status, failed.error.code) == ("failed", "MCP_TOOL_ERROR")
        assert failed.content == [{"type": "text", "text": "No such city."}]
        absent = await call_mcp(runtime, "sdk", "absent")
        assert (absent.status, absent.error.message) == ("failed", "The server refused: Unknown tool absent")

        mixed = await call_mcp(runtime, "sdk", "mixed")
        assert mixed.content[0]["data"] == {"type": "image", "data": "AA==", "mimeType": "image/png"}
        assert mixed.references == (Reference(uri="file:///a", media_type="text/plain"),)

        await cancel_when(
            lambda: line_in(folder / "started"), lambda: call_mcp(runtime, "sdk", "wait", folder=str(folder))
        )
        await line_in(folder / "ended")

        text = "é\u2028\n" * 300_000
        echoed = await call_mcp(runtime, "sdk", "echo", text=text)
        assert (echoed.source, echoed.content) == ("sdk:echo", [{"type": "text", "text": text}])
        return echoed.structured_content


async def test_an_sdk_server_over_stdio(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_INHERITED", "secret")
    async with connect_mcp_stdio(
        SERVER[0], SERVER[1:], env={"TEST_GIVEN": "1"}, connect_timeout=90
    ) as connection:
        facts = await use_every_tool(connection, tmp_path)
    assert facts["env"] == ["TEST_GIVEN"]
    assert not is_running(facts["pid"])


# A server that is slow to answer switches to a stream, whose iterators the SDK's client leaves unclosed.
@pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning")
async def test_an_sdk_server_over_http(url, tmp_path):
    async with connect_mcp_http(url, headers=TOKEN, connect_timeout=90) as connection:
        await use_every_tool(connection, tmp_path)
    with pytest.raises(InteractionError, match="no longer connected"):
        await connection.list_tools()


async def test_the_filesystem_server_from_npm(tmp_path):
    async with (
        connect_mcp_stdio(
            require_program("mcp-server-filesystem"), [str(tmp_path)], connect_timeout=90
        ) as files,
        runtime_with(mcp={"files": files}) as runtime,
    ):
        tools = {found.name: found for found in await discover(runtime)}
        assert "path" in tools["read_text_file"].input_schema["properties"]
        await call_mcp(runtime, "files", "write_file", path=str(tmp_path / "a"), content="héllo")
        read = await call_mcp(runtime, "files", "read_text_file", path=str(tmp_path / "a"))
        absent = await call_mcp(runtime, "files", "read_text_file", path=str(tmp_path / "b"))
    assert read.content == [{"type": "text", "text": "héllo"}]
    assert absent.status == "failed"


async def test_another_task_closes_a_connection_and_a_call_in_flight_is_unknown(tmp_path):
    results = []

    async def call():
        results.append(await connection.call_tool("t", {"do": "print(1, file=open('started', 'w'))"}))

    async with tiny(tmp_path) as connection, anyio.create_task_group() as group:
        group.start_soon(call)
        await line_in(tmp_path / "started")
        group.start_soon(connection.aclose)
        await connection.aclose()
        assert not is_running(await line_in(tmp_path / "pid"))
    assert [(result.status, result.error.code) for result in results] == [("unknown", "MCP_NO_ANSWER")]


async def test_closing_over_http_ends_a_call_in_flight_on_the_server(url, tmp_path):
    async with connect_mcp_http(url, headers=TOKEN) as connection, anyio.create_task_group() as group:
        group.start_soon(connection.call_tool, "wait", {"folder": str(tmp_path)})
        await line_in(tmp_path / "started")
        await connection.aclose()
    assert await line_in(tmp_path / "ended")


@pytest.mark.parametrize("do", ["os._exit(1)", "while True: sys.stdout.write('x' * 65536)"])
async def test_a_server_that_dies_or_floods_gives_unknown_and_then_is_unavailable(tmp_path, do):
    async with tiny(tmp_path) as connection:
        assert (await connection.call_tool("t", {"do": do})).status == "unknown"
        with pytest.raises(InteractionError) as raised:
            await connection.call_tool("t", {"do": ""})
    assert raised.value.code == "MCP_UNAVAILABLE"
    assert not is_running(await line_in(tmp_path / "pid"))


async def test_cancelling_the_block_still_tells_the_server_to_cancel_its_call(tmp_path):
    async def use():
        async with tiny(tmp_path) as connection, runtime_with(mcp={"tiny": connection}) as runtime:
            await call_mcp(runtime, "tiny", "t", do="print(1, file=open('started', 'w'))")

    await cancel_when(lambda: line_in(tmp_path / "started"), use)
    assert (tmp_path / "cancelled").exists()


async def test_a_helper_that_holds_the_pipes_hides_no_crash_and_ends_with_the_block(tmp_path):
    with pytest.raises(KeyError):
        async with tiny(tmp_path, before="trap '' TERM; sleep 300 & echo $! > helper;") as connection:
            assert (await connection.call_tool("t", {"do": "os._exit(1)"})).status == "unknown"
            raise KeyError
    assert not is_running(await line_in(tmp_path / "helper"))


@pytest.mark.parametrize("before", ["", "echo $$ > pid; echo > entered; exec sleep 300;"])
@pytest.mark.parametrize(
    ("anyio_backend", "native"), [("trio", False), ("asyncio", False), ("asyncio", True)]
)
async def test_a_cancel_in_the_block_or_while_connecting_ends_the_server(tmp_path, before, native):
    async def hold():
        async with tiny(tmp_path, before):
            (tmp_path / "entered").write_text("\n")
            await anyio.sleep_forever()

    if native:
        task = asyncio.create_task(hold())
        await line_in(tmp_path / "entered")
        while task.cancel():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        assert task.cancelled()
    else:
        await cancel_when(lambda: line_in(tmp_path / "entered"), hold)
    assert not is_running(await line_in(tmp_path / "pid"))


async def test_a_connection_that_fails_says_why_and_quotes_no_secret(url):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        for connecting, expected in [
            (connect_mcp_stdio("no-such-program"), "could not be started: No such file"),
            (connect_mcp_stdio("true"), "ended before it answered"),
            (connect_mcp_stdio("sleep", ["300"], connect_timeout=0.1), "raise connect_timeout"),
            (connect_mcp_http(f"{url}?key=SECRET"), "credentials"),
            (connect_mcp_http(f"http://127.0.0.1:{refusing.getsockname()[1]}"), "could not be reached"),
        ]:
            with pytest.raises(InteractionError, match=expected) as raised:
                async with connecting:
                    pass
            assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_wrong_options_are_refused_before_connecting():
    with pytest.raises(ConfigError, match="headers="):
        connect_mcp_http("http://me:password@127.0.0.1/mcp")
    with pytest.raises(ConfigError, match="line break"):
        connect_mcp_http("http://127.0.0.1/mcp", headers={"Authorization": "token\n"})
    with pytest.raises(ConfigError, match="list of strings"):
        connect_mcp_stdio("node", "server.js")


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_the_manuals_examples_run(url, tmp_path, monkeypatch):
    require_program("mcp-server-filesystem")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("hello")
    assert "http://localhost:8000/mcp" in (ROOT / "docs/tools.md").read_text(encoding="utf-8")
    ours = {"http://localhost:8000/mcp": url, "Bearer TOKEN": "Bearer SECRET"}
    page = await run_page("docs/tools.md", needs={"mcp"}, replace=ours)
    assert "hello" in str(page["result"].history.messages[2].content)
