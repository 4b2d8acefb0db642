from contextlib import asynccontextmanager

import anyio
import pytest

from ditto_trio import ConfigError
from ditto_trio.chat import Caller, create_chat_app
from ditto_trio.cli._runs import store_at
from tests.support.chats import calls_in, serving, texts_in
from tests.support.postgres import postgres_server
from tests.support.shop import authenticate, effects, shop

pytestmark = pytest.mark.anyio

ANN = Caller("acme/ann", deps="ann")


@pytest.fixture
def service(model, tmp_path):
    @asynccontextmanager
    async def start(place=tmp_path / "chats.db"):
        store = store_at(str(place), create=True)
        chat = create_chat_app(shop(model, tmp_path), store=store, authenticate=authenticate)
        async with chat.lifespan(), serving(chat) as client:
            client.headers["x-user"] = ANN.id
            yield chat, client

    return start


async def test_staff_list_the_approvals_of_their_own_customers_oldest_first(service):
    async with service(postgres_server().new_dsn()) as (chat, client):
        for user in ("acme/zoe", "acme2/bob", "Acme/cy", "acme/ann"):
            client.headers["x-user"] = user
            await client.say("call refund")
        owners = [each.owner for each in await chat.list_approvals(owner_prefix="acme/")]
        assert owners == ["acme/zoe", "acme/ann"]
        assert [len(await chat.list_approvals(limit=limit)) for limit in (3, 9)] == [3, 4]
        assert await chat.list_approvals(owner_prefix="%") == []


async def test_each_decision_takes_effect_while_the_customer_is_away(service, tmp_path):
    async with service() as (chat, client):
        first, second = (await client.say("call refund refund")).approvals
        assert await chat.decide(Caller("acme/bob"), "one", first, approved=True) is None
        with pytest.raises(ConfigError, match="True or False"):
            await chat.decide(ANN, "one", first, approved="no")
        assert await chat.decide(ANN, "one", first, approved=True) == "paused"
        assert [each.id for each in await chat.list_approvals()] == [second]
        assert await chat.decide(ANN, "one", second, approved=False, reason="once is enough") == "finished"
        shown = await client.shown()
    assert calls_in(shown) == [("refund", "success"), ("refund", "denied")]
    assert "once is enough" in texts_in(shown)[-1]
    assert effects(tmp_path) == ["refunded by ann"]


async def test_two_who_approve_at_once_cause_one_refund(service, tmp_path):
    async def approve():
        endings.append(await chat.decide(ANN, "one", id, approved=True))

    endings = []
    async with service() as (chat, client):
        (id,) = (await client.say("call refund")).approvals
        async with anyio.create_task_group() as group:
            group.start_soon(approve)
            group.start_soon(approve)
        assert (await client.shown())["status"] == "finished"
    assert set(endings) == {None, "finished"}
    assert effects(tmp_path) == ["refunded by ann"]


async def test_two_calls_of_one_turn_that_are_approved_at_once_both_run(service, tmp_path):
    async def approve(id):
        endings.append(await chat.decide(ANN, "one", id, approved=True))

    endings = []
    async with service() as (chat, client):
        ids = (await client.say("call refund refund")).approvals
        async with anyio.create_task_group() as group:
            for id in ids:
                group.start_soon(approve, id)
    assert endings == ["paused", "finished"]
    assert effects(tmp_path) == ["refunded by ann"] * 2


async def test_an_approval_that_a_new_message_withdrew_cannot_be_given(service, tmp_path):
    async with service() as (chat, client):
        (id,) = (await client.say("call refund")).approvals
        await client.say("say Never mind")
        assert await chat.list_approvals() == []
        assert await chat.decide(ANN, "one", id, approved=True) is None
    assert effects(tmp_path) == []
