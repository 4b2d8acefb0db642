import json
import uuid

import anyio
import httpx
import pytest

from ditto_trio.chat import create_chat_app
from ditto_trio.checkpoints import SqliteCheckpointStore
from ditto_trio.testing import check_cancellation
from tests.support.chats import calls_in, user_says
from tests.support.shop import shop

pytestmark = pytest.mark.anyio


async def test_a_request_that_is_cancelled_anywhere_leaves_nothing_running_and_says_so(model, tmp_path):
    chats = []

    async def scenario():
        chats.append(uuid.uuid4().hex)
        body = [json.dumps({"id": chats[-1], "messages": [user_says("call look_up")]}).encode()]

        async def receive():
            return {"type": "http.request", "body": body.pop()} if body else await anyio.sleep_forever()

        async def send(event):
            await anyio.lowlevel.checkpoint()

        headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
        await app({"type": "http", "method": "POST", "path": "/ai-sdk", "headers": headers}, receive, send)

    async with SqliteCheckpointStore(tmp_path / "chats.db") as store:
        app = create_chat_app(shop(model, tmp_path), store=store, deps="")
        await check_cancellation(scenario)
        assert "running" not in [run.status for run in await store.list_runs()]
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://localhost"
        ) as client:
            shown = [(await client.get(f"/conversations/{chat}")).json() for chat in chats]
    assert {each["status"] for each in shown} == {"interrupted", "finished"}
    assert "running" not in {status for each in shown for _, status in calls_in(each)}
