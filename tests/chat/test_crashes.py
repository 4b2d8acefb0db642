import signal
import sqlite3
import uuid
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace

import anyio
import httpx
import pytest

from ditto_trio.chat import ConversationStore, create_chat_app
from ditto_trio.chat._play import IN_DOUBT
from ditto_trio.checkpoints import SqliteCheckpointStore
from tests.support.chats import (
    Client,
    calls_in,
    decides,
    eventually,
    serving,
    shop_server,
    texts_in,
    user_says,
)
from tests.support.postgres import postgres_server
from tests.support.shop import Model, effects, shop

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"  # that of the test's client; each server has its own


async def test_a_replica_that_is_frozen_and_then_killed_loses_and_overwrites_nothing(tmp_path):
    dsn = postgres_server().new_dsn()
    with (
        shop_server("hypercorn", tmp_path, store=dsn, lease=3) as doomed,
        shop_server("uvicorn", tmp_path, store=dsn) as survivor,
    ):
        async with Client(doomed.url) as one, Client(survivor.url) as other:
            async with one.turn("hang", chat="frozen") as stream:
                while texts_in(await other.shown("frozen")) != ["hang", "Once upon"]:
                    pass
                doomed.send_signal(signal.SIGSTOP)
                assert (await other.say("history", chat="frozen")).text == "user assistant user"
                doomed.send_signal(signal.SIGCONT)
                assert (await stream.until()).status != "finished"
            assert texts_in(await one.shown("frozen")) == [
                "hang",
                "Once upon",
                "history",
                "user assistant user",
            ]

            await one.say("say Hello \x00")
            (approval,) = (await one.say("call refund", chat="paused")).approvals
            with suppress(httpx.TransportError):
                async with one.turn(message := user_says("call look_up wait")) as stream:
                    await stream.until(type="tool-output-available")
                    await eventually(lambda: effects(tmp_path))
                    doomed.kill()
                    await stream.until()

            shown = await other.when("interrupted")
            assert texts_in(shown) == ["say Hello \x00", "Hello \x00", "call look_up wait", "One moment."]
            assert calls_in(shown) == [("look_up", "success"), ("wait", "unknown")]
            assert "not run again" in (await other.refusal(message))[1]
            assert (await other.say("history")).text == "user assistant user assistant success unknown user"
            assert (await other.say(decides(approval, True), chat="paused")).status == "finished"
    assert effects(tmp_path) == ["waiting", "refunded by the owner"]


async def test_sigterm_under_uvicorn_ends_the_tool_and_frees_the_chat_at_once(replica, tmp_path):
    with shop_server("fastapi", tmp_path) as server:
        async with Client(server.url) as client, client.turn("call wait"):
            await eventually(lambda: effects(tmp_path))
            server.terminate()
            server.wait()
    async with replica() as client:
        shown = await client.shown()
    assert (shown["status"], calls_in(shown)) == ("interrupted", [("wait", "cancelled")])


@pytest.mark.parametrize("text", ["call look_up", "ask call look_up"])
async def test_a_kill_after_any_write_shows_nothing_twice_once_the_turn_is_resumed(tmp_path, text):
    kills = []

    class Copied(SqliteCheckpointStore):
        """Keeps the file as a kill after each write would leave it, once the lease has lapsed."""

        async def _write(self, *arguments, **options):
            async with one_at_a_time:
                result = await super()._write(*arguments, **options)
                kills.append(tmp_path / f"{len(kills)}.db")
                with closing(sqlite3.connect(live)) as source, closing(sqlite3.connect(kills[-1])) as copy:
                    source.backup(copy)
                    copy.executescript("UPDATE ditto_runs SET lapses_at = 0")
                return result

    class Forgetful(Model):
        """Like a real model, it gives a call another id when it is asked again."""

        async def invoke(self, request, report):
            reply = await super().invoke(request, report)
            calls = tuple(replace(call, id=uuid.uuid4().hex) for call in reply.action_requests or ())
            return replace(reply, action_requests=calls or None)

    async def outcome(store):
        async with store, serving(create_chat_app(agent, store=store, deps="ann")) as client:
            if (await client.refusal(message))[1] == IN_DOUBT:
                return None
            shown, history = await client.shown(), await ConversationStore(store).read("one")
        parts = [part for each in shown["messages"] for part in each["parts"] if part["type"] != "reasoning"]
        return (
            [(part["type"], part.get("text"), part.get("state")) for part in parts if "data" not in part],
            max(Counter(str(part["data"]) for part in parts if "data" in part).values(), default=1),
            [(each.role, each.content) for each in history.messages],
        )

    live, one_at_a_time = tmp_path / "live.db", anyio.Lock()
    agent, message = shop(Forgetful(), tmp_path), user_says(text)
    expected = await outcome(Copied(live))
    resumed = [await outcome(SqliteCheckpointStore(path)) for path in kills]
    assert [each for each in resumed if each not in (expected, None)] == [], expected
    assert resumed.count(expected) > 5
