import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import aclosing, asynccontextmanager

import anyio
import httpx
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

from ditto_trio import Runtime, create_infer_worker
from ditto_trio.testing import ScriptedProvider
from examples import chat_server
from tests.support.model_server import HANG, Reply, json_reply, openai_chunk, openai_reply, serve

pytestmark = pytest.mark.anyio

CHAT = f"/chats/{uuid.UUID(int=1)}"
both_servers = pytest.mark.parametrize("backend", ["trio", "asyncio"], ids=["hypercorn", "uvicorn"])


@pytest.fixture
def anyio_backend():
    return "asyncio"  # that of the test's client; the server has its own


def half_a_reply():
    return Reply([openai_chunk(content="Once upon"), HANG])


def two_calls(turn):
    return openai_reply(calls=[(f"{turn}a", "clock", {}), (f"{turn}b", "timer", {"seconds": 999})])


def command(*options):
    return [sys.executable, chat_server.__file__, "--port", "0", *map(str, options)]


def environment(env):
    return {name: value for name, value in os.environ.items() if not name.startswith("DITTO_")} | env


@asynccontextmanager
async def running(env, *options):
    """Give a client for a server in its own process, which must end with status 0 and no traceback."""
    async with await anyio.open_process(command(*options), env=environment(env)) as process:
        try:
            line = await BufferedByteReceiveStream(process.stdout).receive_until(b"\n", 200)
            url = line.split()[-1].decode()
            async with httpx.AsyncClient(base_url=url, timeout=60, verify=False, trust_env=False) as client:
                client.process = process
                yield client
            if process.returncode is None:
                process.terminate()
            assert await process.wait() == 0
            assert b"Traceback" not in b"".join([chunk async for chunk in process.stderr])
        finally:
            if process.returncode is None:
                process.kill()


@asynccontextmanager
async def turn(client, text):
    async with client.stream("POST", CHAT, json={"text": text}) as response:
        assert response.headers["content-type"] == "text/event-stream"
        async with aclosing(response.aiter_lines()) as lines:
            yield lines


async def until(lines, **wanted):
    async for line in lines:
        if line and wanted.items() <= (update := json.loads(line.removeprefix("data: "))).items():
            return update
    raise AssertionError(f"The stream ended without {wanted}")


async def say(client, text):
    async with turn(client, text) as lines:
        return await until(lines, type="end")


async def until_only_the_timer_runs(lines):
    for _ in range(3):  # both start, and the clock ends
        await until(lines, type="status")


def statuses(rows):
    return [row["status"] for row in rows if row["role"] == "tool"]


@both_servers
async def test_stop_a_closed_tab_and_a_new_message_end_the_model_and_the_tools(backend):
    replies = [half_a_reply(), two_calls(1), half_a_reply(), two_calls(2), half_a_reply(), openai_reply("Hi")]
    async with serve(*replies) as model, running(model.env(), "--backend", backend) as client:
        async with turn(client, "A story") as lines:
            await until(lines, text="Once upon")
            await client.post(f"{CHAT}/stop")
            end = await until(lines, type="end")
        assert end["note"] == "Stopped."
        assert end["rows"][-1] == {"role": "assistant", "text": "Once upon", "interrupted": True}
        await model.requests[0].abandoned.wait()

        async with turn(client, "A timer") as lines:
            await until_only_the_timer_runs(lines)
            await client.post(f"{CHAT}/stop")
            assert statuses((await until(lines, type="end"))["rows"]) == ["success", "cancelled"]

        async with turn(client, "Another story") as lines:
            await until(lines, text="Once upon")
        await model.requests[2].abandoned.wait()

        async with turn(client, "Another timer") as lines:
            await until_only_the_timer_runs(lines)
        with anyio.fail_after(60):
            while statuses((await client.get(CHAT)).json()["rows"]) != ["success", "cancelled"] * 2:  # noqa: ASYNC110
                await anyio.sleep(0.02)

        async with turn(client, "A third story") as lines:
            await until(lines, text="Once upon")
            end = await say(client, "<b>Hello</b>\n\ndata: \u2028")
            assert (await until(lines, type="end"))["note"] == "Stopped."
        await model.requests[4].abandoned.wait()

    assert end["note"] is None
    assert [row["text"] for row in end["rows"][-2:]] == ["<b>Hello</b>\n\ndata: \u2028", "Hi"]
    story, timer = ["user", "assistant"], ["user", "assistant", "tool", "tool"]
    sent = model.requests[-1].json["messages"]
    assert [message["role"] for message in sent] == [*story, *timer, *story, *timer, *story, "user"]


@both_servers
async def test_sigterm_ends_every_turn_and_the_chat_goes_on_after_a_restart(backend, tmp_path):
    options = ["--backend", backend, "--save", tmp_path / "chats.json"]
    async with serve(two_calls(1), half_a_reply(), openai_reply("Back")) as model:
        async with running(model.env(), *options) as client, turn(client, "A timer") as lines:
            await until_only_the_timer_runs(lines)
            async with client.stream("POST", f"/chats/{uuid.UUID(int=2)}", json={"text": "A story"}):
                await model.until(lambda: len(model.requests) == 2)
                client.process.send_signal(signal.SIGTERM)
                await model.requests[1].abandoned.wait()
                end = await until(lines, type="end")
                await client.process.wait()
        assert (end["note"], statuses(end["rows"])) == (
            "The server is shutting down.",
            ["success", "cancelled"],
        )

        async with running(model.env(), *options) as client:
            rows = (await say(client, "Hello again"))["rows"]
    assert rows[: len(end["rows"])] == end["rows"]
    assert rows[-1]["text"] == "Back"


async def test_it_works_with_no_model_and_refuses_bad_requests():
    async with running({}) as client:
        assert client.base_url.host == "127.0.0.1"
        assert ">Stop</button>" in (await client.get("/")).text
        as_json = {"content-type": "application/json"}
        for body in ["", "[]", '{"text": 1}', '{"text": " "}', '{"text": "\\ud800"}', "[" * 10_000]:
            assert (await client.post(CHAT, content=body, headers=as_json)).status_code == 400
        assert (await client.post(CHAT, json={"text": "x" * 20_000})).status_code == 413
        assert (await client.post(CHAT, content='{"text": "hi"}')).status_code == 415
        assert (await client.post("/chats/1", json={"text": "hi"})).status_code == 404
        assert (await client.get("/", headers={"host": "example.com"})).status_code == 400

        rows = (await say(client, "Wait 0 seconds"))["rows"]
    assert statuses(rows) == ["success", "success"]
    assert "0 seconds have passed" in rows[-1]["text"]


async def test_a_failure_of_the_model_reaches_the_page_only_as_its_code():
    async with (
        serve(json_reply({"error": {"message": "account 42"}}, status=400)) as model,
        Runtime(config=model.config(), workers=[create_infer_worker()]) as runtime,
    ):
        transport = httpx.ASGITransport(chat_server.create_app(runtime, {}, ["*"]))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            reply = (await client.post(CHAT, json={"text": "hi"})).text
    assert "PROVIDER_HTTP_ERROR" in reply
    assert "account 42" not in reply


async def test_chats_and_their_messages_are_bounded(monkeypatch):
    monkeypatch.setattr(chat_server, "MAX_CHATS", 2)
    monkeypatch.setattr(chat_server, "MAX_MESSAGES", 4)
    chats, (a, b, c) = {}, (str(uuid.UUID(int=n)) for n in range(3))
    model = ScriptedProvider("Hi", repeat=True)
    async with Runtime(providers={"script": model}, workers=[create_infer_worker()]) as runtime:
        transport = httpx.ASGITransport(chat_server.create_app(runtime, chats, ["*"]))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:

            async def post(id):
                return (await client.post(f"/chats/{id}", json={"text": "hi"})).status_code

            assert [await post(id) for id in (a, b, a, c, a)] == [200, 200, 200, 200, 409]
            assert chats.keys() == {a, c}
            async with chats[a].busy, chats[c].busy:
                assert await post(b) == 503


def test_a_file_that_holds_something_else_is_refused_and_kept(tmp_path):
    (path := tmp_path / "notes.txt").write_text("milk, eggs")
    done = subprocess.run(command("--save", path), capture_output=True, text=True, env=environment({}))
    assert (done.returncode, path.read_text()) == (1, "milk, eggs")
    assert "notes.txt does not hold saved chats" in done.stderr
