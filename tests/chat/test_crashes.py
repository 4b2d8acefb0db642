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


@pytest.fixture
def postgres_dsn():
    return postgres_server().new_dsn()


async def test_after_sigkill_the_other_replica_has_every_finished_message(tmp_path, postgres_dsn):
    with (
        shop_server("hypercorn", tmp_path, store=postgres_dsn) as doomed,
        shop_server("uvicorn", tmp_path, store=postgres_dsn) as survivor,
    ):
        async with Client(doomed.url) as one, Client(survivor.url) as other:
            await one.say("say Hello \x00")
            (approval,) = (await one.say("call refund", chat="paused")).approvals
            async with one.turn("hang", chat="stopped") as stream:
                await stream.until(delta="Once upon")
                assert (await other.post("/conversations/stopped/stop")).json() == {"stopped": True}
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


async def test_a_replica_that_was_frozen_past_its_lease_cannot_overwrite_the_next_turn(
    tmp_path, postgres_dsn
):
    with (
        shop_server("uvicorn", tmp_path, store=postgres_dsn) as frozen,
        shop_server("hypercorn", tmp_path, store=postgres_dsn) as awake,
    ):
        async with Client(frozen.url) as one, Client(awake.url) as other, one.turn("hang") as stream:
            await stream.until(delta="Once upon")
            while texts_in(await other.shown()) != ["hang", "Once upon"]:
                pass
            frozen.send_signal(signal.SIGSTOP)
            assert (await other.say("history")).text == "user assistant user"
            frozen.send_signal(signal.SIGCONT)
            assert (await stream.until()).status != "finished"
            assert texts_in(await one.shown()) == ["hang", "Once upon", "history", "user assistant user"]
