import os
import subprocess
import sys
from contextlib import suppress

import anyio
import httpx
import pytest

from ditto_trio.cli import main
from tests.support.chats import Client, program, texts_in, user_says
from tests.support.model_server import HANG, Reply, openai_chunk, openai_reply, serve

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"  # that of the test's client


async def test_a_chat_begun_in_the_terminal_goes_on_in_the_web_app_and_survives_sigterm(tmp_path):
    replies = [
        openai_reply("Hello"),
        Reply([openai_chunk(content="Once upon"), HANG]),
        openai_reply("The end"),
    ]
    async with serve(*replies) as model:
        command = ["-m", "ditto_trio.cli", "chat", "--model", "fake:fake-1", "--store", tmp_path / "chats.db"]
        env = os.environ | model.env()
        talk = await anyio.run_process(
            [sys.executable, *command, "--conversation", "one"], input=b"Hi\n", env=env
        )
        assert b"Hello" in talk.stdout

        with program(*command, "--web", "127.0.0.1:0", env=env, stderr=subprocess.PIPE) as server:
            with suppress(httpx.TransportError):
                async with (
                    Client(server.url) as client,
                    client.turn(message := user_says("A story")) as stream,
                ):
                    await stream.until(delta="Once upon")
                    server.terminate()
                    await stream.until()
            assert (server.wait(), server.stderr.read()) == (0, "")

        with program(*command, "--web", "localhost:0", env=env) as server:
            async with Client(server.url) as client:
                shown = await client.shown()
                assert (shown["status"], texts_in(shown)) == (
                    "interrupted",
                    ["Hi", "Hello", "A story", "Once upon"],
                )
                await client.say(message)
                assert texts_in(await client.shown()) == ["Hi", "Hello", "A story", "The end"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--web 0.0.0.0:0", "only on loopback"),
        ("--web 8000", "HOST:PORT"),
        ("--conversation a", "needs --store"),
    ],
)
def test_bad_arguments_are_explained(arguments, words, capsys):
    assert main(["chat", "--model", "ollama:x", *arguments.split()]) == 1
    assert words in capsys.readouterr().err
