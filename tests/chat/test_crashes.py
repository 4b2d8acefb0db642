import signal
from contextlib import suppress

import httpx
import pytest

from tests.support.chats import Client, calls_in, decides, eventually, shop_server, texts_in, user_says
from tests.support.postgres import postgres_server
from tests.support.shop import effects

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
