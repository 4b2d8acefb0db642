import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from tests.support.chats import Client, decides, user_says
from tests.support.docs import ROOT

pytestmark = pytest.mark.anyio

PHOTO = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,iVBORw0KGgo="}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def replica(folder):
    env = {name: value for name, value in os.environ.items() if not name.startswith("DITTO_")}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "--app-dir", ROOT / "examples", "support_service:app"]
        server = subprocess.Popen([*command, f"--fd={fd}"], cwd=folder, env=env, pass_fds=[fd])  # noqa: ASYNC220
    try:
        async with Client(f"{url}/chat") as ann, Client(url) as staff:
            ann.headers["authorization"], staff.headers["authorization"] = "Bearer ann", "Bearer sam"
            yield ann, staff
    finally:
        server.kill()
        server.wait()


async def test_only_staff_of_her_shop_approve_a_refund_after_the_server_that_she_asked_is_gone(tmp_path):
    async with replica(tmp_path) as (ann, staff):
        async with replica(tmp_path) as (ann_before, _):
            (id,) = (await ann_before.say(user_says("It came broken.", PHOTO))).approvals
        assert (await ann.refusal(decides(id, True)))[0] == 403
        (asked,) = (await staff.get("/approvals")).json()
        assert (asked["id"], asked["owner"], asked["call"]["arguments"]) == (id, "acme/ann", {"order": 7})

        async def approve(who):
            query = {"owner": "acme/ann", "conversation_id": asked["conversation_id"], "approved": True}
            response = await staff.post(f"/approvals/{id}", params=query, headers={"authorization": who})
            return response.status_code

        assert (await staff.get("/approvals", headers={"authorization": "Bearer gus"})).json() == []
        assert [await approve(f"Bearer {who}") for who in ("ann", "gus", "sam", "sam")] == [
            403,
            404,
            200,
            404,
        ]
        prompt, answer = (await ann.shown())["messages"]
    assert PHOTO in prompt["parts"]
    assert answer["metadata"]["output"] == {"text": "Order 7 was refunded to acme/ann.", "refunded": True}
