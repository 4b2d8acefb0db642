"""Servers of the chat app, in this process or in their own, and a client for them."""

import json
import socket
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager, contextmanager

import anyio
import httpx

from ditto_trio._support.kept import kept
from ditto_trio.cli._asgi import serve_asgi
from tests.support.docs import ROOT


def user_says(text, *parts, id=None):
    return {"id": id or uuid.uuid4().hex, "role": "user", "parts": [*parts, {"type": "text", "text": text}]}


def decides(approval_id, approved, **more):
    approval = {"id": approval_id, "approved": approved, **more}
    return {
        "role": "assistant",
        "parts": [{"type": "tool-refund", "state": "approval-responded", "approval": approval}],
    }


class Stream:
    """A response in the UI message stream, read as far as a test wants."""

    def __init__(self, lines):
        self._lines, self.chunks = lines, []

    async def until(self, **wanted):
        async for line in self._lines:
            if line.startswith("data: {"):
                self.chunks.append(chunk := json.loads(line.removeprefix("data: ")))
                if wanted and wanted.items() <= chunk.items():
                    return chunk
        assert not wanted, f"The stream ended without {wanted}: {self.chunks}"
        return self

    def of(self, type, key):
        return [chunk[key] for chunk in self.chunks if chunk["type"] == type]

    @property
    def text(self):
        return "".join(self.of("text-delta", "delta"))

    @property
    def approvals(self):
        return self.of("tool-approval-request", "approvalId")

    @property
    def status(self):
        return [chunk["messageMetadata"]["status"] for chunk in self.chunks if "messageMetadata" in chunk][-1]


class Client(httpx.AsyncClient):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=60, verify=False, trust_env=False)

    @asynccontextmanager
    async def turn(self, message, *, chat="one", **body):
        messages = [user_says(message) if isinstance(message, str) else message]
        async with self.stream(
            "POST", "/ai-sdk", json={"id": chat, "messages": messages, **body}
        ) as response:
            assert response.status_code == 200, await response.aread()
            try:
                yield Stream(lines := response.aiter_lines())
            finally:
                # httpx leaves its inner generators open unless the loop over them is what ends.
                with anyio.CancelScope() as scope:
                    scope.cancel()
                    async for _ in lines:
                        pass

    async def say(self, message, **options):
        async with self.turn(message, **options) as stream:
            return await stream.until()

    async def refusal(self, message, *, chat="one"):
        response = await self.post("/ai-sdk", json={"id": chat, "messages": [message]})
        return response.status_code, response.text

    async def shown(self, chat="one"):
        response = await self.get(f"/conversations/{chat}")
        assert response.status_code == 200, response.text
        return response.json()

    async def when(self, status, chat="one"):
        """Give the conversation once its last turn has this status."""
        with anyio.fail_after(60):
            while (shown := await self.shown(chat))["status"] != status:  # noqa: ASYNC110
                await anyio.sleep(0.02)
        return shown


def calls_in(shown):
    parts = [part for message in shown["messages"] for part in message["parts"]]
    return [(part["type"][5:], part["toolMetadata"]["status"]) for part in parts if "toolCallId" in part]


def texts_in(shown):
    return [
        part["text"] for message in shown["messages"] for part in message["parts"] if part["type"] == "text"
    ]


async def eventually(condition):
    with anyio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.01)


@asynccontextmanager
async def serving(app):
    """Give a client for an app that is served in this event loop."""

    @asynccontextmanager
    async def server():
        listener, done = socket.create_server(("127.0.0.1", 0)), anyio.Event()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: serve_asgi(app, listener, None, until=done.wait, grace=0))
            yield url
            done.set()

    async with kept(server()) as url, Client(url) as client:
        yield client


@contextmanager
def program(*arguments, **options):
    """Give a Python program that serves, with the `url` that ends its first line."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **{"cwd": ROOT} | options) as process:
        try:
            process.url = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.kill()


def shop_server(kind, folder, *, store=None, lease=10):
    return program("-m", "tests.support.shop", kind, store or folder / "chats.db", folder, lease)
