"""A quick model for benchmarks and the soak. It streams chat completions, from a process of its own.

The prompt is the script: `{"rounds": 2, "tokens": 5, "gap": 0.1}` asks for two calls of the first tool, one
after the other, and then five tokens, a tenth of a second apart. With no gap, a reply is sent in one piece.
`GET /` gives the time at which each reply that was cut short lost its socket, by the script's `"id"`. Replies
that have an id send only their first token until the first such `GET`, so that opening many is quick.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from pydantic_core import from_json

TOKEN = "word "
USAGE = {"prompt_tokens": 9, "completion_tokens": 5, "total_tokens": 14}
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"

hung_up, released = {}, asyncio.Event()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(delta, finish=None, **more):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    body = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices}
    return chunk(f"data: {json.dumps(body | more)}\n\n".encode())


WORD, END = event({"content": TOKEN}), chunk(b"data: [DONE]\n\n") + chunk(b"")


async def answer(request, reader, writer):
    messages = request["messages"]
    asked = next(n for n in reversed(range(len(messages))) if messages[n]["role"] == "user")
    script = json.loads(messages[asked]["content"])
    if sum(message["role"] == "tool" for message in messages[asked:]) < script.get("rounds", 0):
        arguments = json.dumps(script.get("arguments", {"a": 2, "b": 3}))
        function = {"name": request["tools"][0]["function"]["name"], "arguments": arguments}
        call = {"index": 0, "id": f"c{len(messages)}", "type": "function", "function": function}
        calls = event({"role": "assistant", "tool_calls": [call]})
        return writer.write(HEAD + calls + event({}, "tool_calls", usage=USAGE) + END)
    ending = event({}, "stop", usage=USAGE) + END
    if "gap" not in script:
        return writer.write(HEAD + WORD * script["tokens"] + ending)
    writer.write(HEAD)
    for number in range(script["tokens"]):
        if number == 0 or "id" not in script or released.is_set():
            writer.write(WORD)
        with suppress(TimeoutError):
            async with asyncio.timeout(script["gap"]):
                with suppress(ConnectionError):
                    await reader.read()
            hung_up[script.get("id")] = time.monotonic()
            raise ConnectionResetError
    writer.write(ending)


async def converse(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"POST"):
            size = int(head.lower().split(b"content-length:")[1].split(b"\r")[0])
            await answer(from_json(await reader.readexactly(size)), reader, writer)
        released.set()
        writer.write(HEAD + chunk(json.dumps(hung_up).encode()) + chunk(b""))
    writer.close()


async def serve():
    server = await asyncio.start_server(converse, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # which ends when the parent does, however that ends
    os._exit(0)


@contextmanager
def model_server():
    """Give the origin of a new server."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


if __name__ == "__main__":
    asyncio.run(serve())
