import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest

from ditto_trio.adapters.mcp import connect_mcp_http
from ditto_trio.workers.interaction import InteractionError
from tests.adapters.mcp.test_connections import tiny

pytestmark = pytest.mark.anyio


class Forgetful(BaseHTTPRequestHandler):
    """A server of the protocol that has sessions."""

    def do_POST(self):
        request, state = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server
        reply, session = {"jsonrpc": "2.0", "id": request.get("id")}, self.headers["mcp-session-id"]
        if request["method"] == "initialize" and not state.down:
            state.opened += 1
            state.sessions.add(session := f"s{state.opened}")
            about = {"name": "bank", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": about}
            return self.answer(200, reply | {"result": result}, session)
        if session not in state.sessions:
            return self.answer(404 if session else 400, reply | {"error": {"code": -32600, "message": "No"}})
        if request["method"] == "tools/call":
            state.ran.append(request["params"]["name"])
        if "id" not in request or state.ran[-1:] == ["later"]:
            return self.answer(202, {})
        self.answer(200, reply | {"result": {"content": [{"type": "text", "text": "ok"}], "tools": []}})

    def answer(self, status, body, session=None):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        if session:
            self.send_header("mcp-session-id", session)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Forgetful) as server:
        server.sessions, server.ran, server.opened, server.down = set(), [], 0, False
        server.url = f"http://127.0.0.1:{server.server_port}/mcp"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


async def test_an_expired_session_is_opened_again_once_and_each_call_runs_once(server):
    statuses = []

    async def call(name):
        statuses.append((await bank.call_tool(name, {})).status)

    async with connect_mcp_http(server.url) as bank:
        server.sessions.clear()
        async with anyio.create_task_group() as group:
            for name in "abc":
                group.start_soon(call, name)
        assert (statuses, sorted(server.ran), server.opened) == (["success"] * 3, ["a", "b", "c"], 2)
        server.sessions.clear()
        assert (await bank.list_tools())["tools"] == []


async def test_a_session_that_cannot_be_opened_again_is_tried_on_the_next_call(server):
    async with connect_mcp_http(server.url) as bank:
        server.sessions.clear()
        server.down = True
        with pytest.raises(InteractionError, match="refused the connection"):
            await bank.call_tool("a", {})
        server.down = False
        assert (await bank.call_tool("b", {})).status == "success"
    assert server.ran == ["b"]


async def test_a_call_that_is_accepted_and_not_answered_is_unknown(server):
    async with connect_mcp_http(server.url) as bank:
        assert (await bank.call_tool("later", {})).status == "unknown"


async def test_a_connection_has_the_servers_name_unless_given_one(server):
    async with connect_mcp_http(server.url) as one, connect_mcp_http(server.url, name="mine") as other:
        assert (one.name, other.name) == ("bank", "mine")


async def test_no_answer_leaves_its_call_waiting_however_it_is_written(tmp_path):
    def saying(*lines):
        return {"do": f"print({chr(10).join(lines)!r}.replace('ID', json.dumps(request['id'])), flush=True)"}

    good = '{"jsonrpc": "2.0", "id": ID, "result": {"content": [{"type": "text", "text": "%s"}]}}'
    logs = ['{"level": 30, "id": ID}', 'got {"jsonrpc": "2.0", "id": ID, "method": "tools/call"}', "{oops"]
    async with tiny(tmp_path) as connection:
        for lines, text in [
            ([good % r"Hi \ud83d"], "Hi \ufffd"),
            (["loading..." + good % "a"], "a"),
            ([*logs, good % "b"], "b"),
        ]:
            assert (await connection.call_tool("t", saying(*lines))).content[0]["text"] == text
        for line in [good[:50], '{"jsonrpc": "2.0", "id": ID, "result": 7}', '{"jsonrpc": "2.0", "id": ID}']:
            assert (await connection.call_tool("t", saying(line))).status == "unknown"
