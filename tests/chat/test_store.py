import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from ditto_trio import ConfigError, RunStoppedError
from ditto_trio.adapters.postgres import PostgresCheckpointStore
from ditto_trio.chat import ConversationStore
from ditto_trio.checkpoints import CheckpointError, SqliteCheckpointStore
from tests.support.chats import calls_in, decides, eventually, texts_in
from tests.support.postgres import postgres_server
from tests.support.shop import effects, shop

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return SqliteCheckpointStore(tmp_path / "chats.db")
    return PostgresCheckpointStore(postgres_server().new_dsn())


async def test_conversations_are_kept_listed_and_deleted_by_owner(store, model, tmp_path):
    async with store:
        conversations = ConversationStore(store)
        for id, text in [("a", "call look_up"), ("b", "say Hi"), ("a", "history")]:
            async with conversations.open(id, owner="ann") as held:
                result = await shop(model, tmp_path).run(text, history=held.history, deps="ann")
        assert result.output == "user assistant success assistant user"
        assert await conversations.read("a", owner="ann") == held.history
        assert await conversations.read("a", owner="bob") is None

        (first,) = await conversations.list_conversations(owner="ann", limit=1)
        (second,) = await conversations.list_conversations(owner="ann", before=first.updated_at)
        assert [first.title, second.title] == ["call look_up", "say Hi"]
        assert [await conversations.delete("a", owner="ann") for _ in range(2)] == [True, False]
        assert await conversations.read("a", owner="ann") is None
        with pytest.raises(ConfigError, match="no slash"):
            await conversations.read("a/b")


async def test_a_second_holder_stops_the_first_and_gets_all_that_it_wrote(store, model, tmp_path):
    async def first():
        with pytest.raises(RunStoppedError):
            async with ConversationStore(store).open("a") as held:
                await shop(model, tmp_path).run("hang", history=held.history, signal=held.signal, deps="")

    async with store, anyio.create_task_group() as group:
        group.start_soon(first)
        await eventually(lambda: model.writing)
        async with ConversationStore(store).open("a") as held:
            assert [message.content for message in held.history.messages] == ["hang", "Once upon"]


async def test_the_app_shows_and_continues_what_was_written_without_it(replica, model, tmp_path):
    async with replica() as client:
        async with ConversationStore(client.store).open("one") as held:
            await shop(model, tmp_path).run("call look_up", history=held.history, deps="")
        shown = await client.shown()
        assert texts_in(shown) == ["call look_up", "One moment.", "Result: Order 7 has shipped."]
        assert calls_in(shown) == [("look_up", "success")]
        assert (await client.say("history")).text == "user assistant success assistant user"


def restore(folder, *changes):
    with closing(sqlite3.connect(folder / "chats.db")) as database:
        dump = Path(__file__).with_name("conversations-v1.sql").read_text("utf-8")
        database.executescript(";".join([dump, *changes]))


async def test_a_store_of_format_1_opens_whole_and_its_approval_can_be_answered(replica, tmp_path):
    restore(tmp_path)
    async with replica() as client:
        shown = await client.shown()
        endings = [message["metadata"]["status"] for message in shown["messages"][1::2]]
        assert endings == ["finished", "finished", "failed", "stopped", "paused"]
        assert shown["messages"][2]["parts"][0]["url"] == "data:image/png;base64,MTIz"
        assert calls_in(shown) == [("look_up", "success"), ("clerk", "paused"), ("refund", "paused")]
        approval = shown["messages"][-1]["parts"][-1]["approval"]["id"]
        assert (await client.say(decides(approval, True))).status == "finished"
    assert effects(tmp_path) == ["refunded by the owner"]


async def test_a_damaged_conversation_is_refused_and_left_as_it_is(replica, tmp_path):
    restore(tmp_path, "UPDATE ditto_conversation_entries SET value = '{' WHERE key = 'message:1'")
    async with replica() as client:
        with pytest.raises(CheckpointError, match="damaged"):
            await ConversationStore(client.store).read("one")
        assert (await client.get("/conversations/one")).status_code == 503
        assert (await client.say("say Hi", chat="two")).text == "Hi"
