import os

import pytest

from tests.support.chats import Client, decides, program, user_says

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"  # that of the test's client


async def test_only_the_manager_who_has_logged_in_gets_a_refund(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("DITTO_")}
    with program("examples/chat_server.py", "--port", 0, "--store", tmp_path / "chats.db", env=env) as server:
        customer, manager = (
            tuple(word.split(":")) for word in server.stdout.readline().split() if ":" in word
        )
        async with Client(f"{server.url}/chat") as client:
            assert (await client.get(server.url)).status_code == 401
            assert (await client.refusal(user_says("Hi")))[0] == 401
            client.auth = customer
            assert "<title>support" in (await client.get(server.url, follow_redirects=True)).text
            (approval,) = (await client.say("My money, please")).approvals
            assert (await client.refusal(decides(approval, True)))[0] == 403
            client.auth = manager
            (approval,) = (await client.say("My money, please")).approvals
            assert "refunded to manager" in (await client.say(decides(approval, True))).text
