import json
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import anyio
import pytest
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream

from ditto_trio.contracts import PermissionDeniedError, Reference
from ditto_trio.sandbox import SandboxPolicy
from ditto_trio.workers.interaction import create_brave_search_provider, create_web_search_tool
from tests.support.docs import ROOT, run_page
from tests.support.interaction import cancel_when
from tests.support.tool_calls import call, runtime_with

pytestmark = pytest.mark.anyio


def reply(body, status="200 OK"):
    return f"HTTP/1.1 {status}\r\nlocation: /moved\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


def found(*rows):
    return reply(json.dumps({"type": "search", "web": {"results": rows}}))


@asynccontextmanager
async def brave(answer):
    """Answer every request on a loopback port with these bytes, and wait for the client to hang up."""
    server = SimpleNamespace(requests=[], asked=anyio.Event(), hung_up=anyio.Event())

    async def serve(stream):
        async with stream:
            head = await BufferedByteReceiveStream(stream).receive_until(b"\r\n\r\n", 65536)
            server.requests.append(head.decode())
            server.asked.set()
            with suppress(anyio.EndOfStream, anyio.BrokenResourceError):
                await stream.send(answer)
                await stream.receive()
            server.hung_up.set()

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        server.origin = f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
        async with anyio.create_task_group() as group:
            group.start_soon(listener.serve, serve)
            yield server
            group.cancel_scope.cancel()


def searching(server, *, timeout=None, allowed=True):
    provider = create_brave_search_provider(api_key="SECRET", base_url=server.origin, max_response_bytes=9000)
    policy = SandboxPolicy(tools=["web_search"], network=[server.origin] if allowed else [])
    return runtime_with(tools=[create_web_search_tool(provider, timeout=timeout)], sandbox=policy)


async def test_a_search_sends_the_query_as_text_and_tidies_the_rows():
    rows = [
        {"title": "Tom &amp;\n Jerry", "url": "https://a.test/", "description": "é" * 3},
        {"title": "t" * 300, "url": "https://b.test/"},
        {"title": "One too many", "url": "https://c.test/"},
    ]
    async with brave(found(*rows)) as server, searching(server) as runtime:
        result = await call(runtime, "web_search", query="é  &count=9#", limit=2)
    url = urlsplit(server.requests[0].split()[1])
    assert url.path == "/web/search"
    assert parse_qs(url.query) == {"q": ["é &count=9#"], "count": ["2"], "text_decorations": ["false"]}
    assert "x-subscription-token: SECRET" in server.requests[0]
    assert result.structured_content == {
        "query": "é &count=9#",
        "results": [
            {"title": "Tom & Jerry", "url": "https://a.test/", "snippet": "ééé"},
            {"title": "t" * 256, "url": "https://b.test/", "snippet": ""},
        ],
        "truncated": True,
    }
    assert result.references == (Reference(uri="https://a.test/"), Reference(uri="https://b.test/"))


async def test_finding_nothing_is_a_success():
    async with brave(reply('{"type": "search"}')) as server, searching(server) as runtime:
        result = await call(runtime, "web_search", query="q")
    assert result.structured_content == {"query": "q", "results": [], "truncated": False}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (reply("SECRET", "429 Too Many Requests"), "status 429"),
        (reply("", "302 Found"), "status 302"),
        (reply("<html>SECRET"), "The search failed."),
        (reply("x" * 9001), "larger than 9000"),
        (found({"title": "t", "url": "javascript:alert(1)"}), "not a plain http(s) URL"),
        (found({"title": "t", "url": "https://me:SECRET@a.test"}), "not a plain http(s) URL"),
    ],
    ids=["refused", "redirect", "not json", "oversized", "script", "password"],
)
async def test_a_bad_answer_is_a_failed_result_that_quotes_nothing(answer, expected):
    async with brave(answer) as server, searching(server) as runtime:
        result = await call(runtime, "web_search", query="q")
    assert (result.error.code, result.error.retryable, len(server.requests)) == (
        "WEB_SEARCH_FAILED",
        False,
        1,
    )
    assert expected in result.error.message
    assert "SECRET" not in repr(result)


async def test_a_silent_service_fails_at_the_timeout_and_a_cancel_hangs_up():
    async with brave(b"HTTP/1.1 ") as server:
        async with searching(server) as runtime:
            await cancel_when(server.asked.wait, lambda: call(runtime, "web_search", query="q"))
            await server.hung_up.wait()
        async with searching(server, timeout=0.1) as runtime:
            assert "too long" in (await call(runtime, "web_search", query="q")).error.message


async def test_a_bad_query_or_a_denied_origin_sends_nothing():
    async with brave(found()) as server, searching(server, allowed=False) as runtime:
        for query in (" ", "a\nb", "a " * 76, "a" * 601):
            assert (await call(runtime, "web_search", query=query)).error.code == "INVALID_ARGUMENTS"
        with pytest.raises(PermissionDeniedError, match="network"):
            await call(runtime, "web_search", query="q")
    assert server.requests == []


async def test_the_manuals_search_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DITTO_WORKER_INTERACTION_BRAVE_SEARCH_API_KEY", "key")
    async with brave(found({"title": "Trio", "url": "https://a.test/"})) as server:
        local = {"provider(api_key=key)": f"provider(api_key=key, base_url={server.origin!r})"}
        # Without the replacement, the page would ask the real service.
        assert "provider(api_key=key)" in (ROOT / "docs/tools.md").read_text(encoding="utf-8")
        await run_page("docs/tools.md", needs={"brave"}, replace=local)
    assert len(server.requests) == 1
