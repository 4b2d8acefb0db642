"""A fake model server on a real loopback socket. It also serves as a plain scripted HTTP server.

    async with serve(openai_reply("Hel", "lo"), json_reply({"error": "busy"}, status=503)) as server:
        async with Runtime(config=server.config(), workers=[create_infer_worker()]) as runtime: ...
        server.requests[0].json

Each request takes the next reply, and the last one repeats. A reply is a `Reply`, or a function (async or
not) from the `Request` to one. It runs in the test's own event loop.
"""

import inspect
import json
import multiprocessing
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field

import anyio
import h11
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSStream

API_KEY = "sk-test-0123456789"
HANG = object()  # as a piece: send nothing more, until the client leaves
DROP = object()  # as a piece: close the connection without ending the body


@dataclass
class Reply:
    """`pieces` are bytes or text to send, seconds to sleep, an `anyio.Event` to wait for, HANG or DROP.

    The status line goes out with the first bytes. `pieces` may be endless.
    """

    pieces: object = ()
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "text/event-stream"})


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    abandoned: anyio.Event = field(default_factory=anyio.Event)  # the client left before the reply's end

    @property
    def json(self):
        return json.loads(self.body)


def json_reply(value, *, status=200, headers=None):
    return Reply([json.dumps(value)], status, {"content-type": "application/json", **(headers or {})})


def sse(data, event=None):
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    return (f"event: {event}\n" if event else "") + f"data: {text}\n\n"


def openai_chunk(finish=None, **delta):
    return sse({"model": "fake-1", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


def openai_reply(*pieces, calls=(), usage=(10, 5), finish=None):
    """A streamed chat completion. Text pieces become deltas; `calls` are `(id, name, arguments)`."""
    events = [openai_chunk(content=piece) if isinstance(piece, str) else piece for piece in pieces]
    for index, (id, name, arguments) in enumerate(calls):
        function = {
            "name": name,
            "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
        }
        events.append(
            openai_chunk(tool_calls=[{"index": index, "id": id, "type": "function", "function": function}])
        )
    events.append(openai_chunk(finish or ("tool_calls" if calls else "stop")))
    if usage:
        counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
        events.append(sse({"model": "fake-1", "choices": [], "usage": counts}))
    return Reply([*events, sse("[DONE]")])


class ModelServer:
    def __init__(self, replies, origin, tls):
        self.replies = list(replies)
        self.origin = origin
        self.url = f"{origin}/v1"
        self.requests = []
        self.connections = 0  # ever accepted
        self.open_connections = 0
        self._tls = tls
        self._changed = anyio.Event()

    def env(self, kind="openai-compatible"):
        """The variables that make this server the default provider, named "fake"."""
        return provider_env(self.origin, kind)

    def config(self, kind="openai-compatible", path=None):
        from ditto_trio.config import load_config

        return load_config(path, env=self.env(kind))

    async def until(self, condition):
        """Wait until `condition()` holds. It is tried whenever a request or a connection comes or goes."""
        with anyio.fail_after(60):
            while not condition():
                await self._changed.wait()

    def _note_change(self):
        self._changed.set()
        self._changed = anyio.Event()

    async def _serve_connection(self, stream):
        self.connections += 1
        self.open_connections += 1
        self._note_change()
        try:
            async with stream:
                with suppress(anyio.BrokenResourceError, anyio.EndOfStream, h11.RemoteProtocolError, OSError):
                    if self._tls:
                        stream = await TLSStream.wrap(
                            stream, server_side=True, ssl_context=self._tls, standard_compatible=False
                        )
                    while await self._answer(stream, await _read_request(stream)):
                        pass
        finally:
            self.open_connections -= 1
            self._note_change()

    async def _answer(self, stream, request):
        reply = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request)
        self._note_change()

        async def watch_for_hang_up():
            with suppress(anyio.BrokenResourceError, anyio.EndOfStream, OSError):
                await stream.receive()
            request.abandoned.set()
            group.cancel_scope.cancel()

        ending = None
        async with anyio.create_task_group() as group:
            group.start_soon(watch_for_hang_up)
            reply = reply(request) if callable(reply) else reply
            try:
                ending = await _send(stream, await reply if inspect.isawaitable(reply) else reply)
            except (anyio.BrokenResourceError, OSError):
                request.abandoned.set()
            group.cancel_scope.cancel()
        # Sent once the watcher is gone, or it could take the client's next request for a hang-up.
        if ending is not None:
            await stream.send(ending)
        return ending is not None


async def _read_request(stream):
    parser, body = h11.Connection(h11.SERVER), b""
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            parser.receive_data(await stream.receive())
        elif isinstance(event, h11.Request):
            head = event
        else:
            body += event.data
    headers = {name.decode(): value.decode() for name, value in head.headers}
    return Request(head.method.decode(), head.target.decode(), headers, body)


async def _send(stream, reply):
    """Send all but the bytes that end the reply, and give those; None if the connection is to be dropped."""
    headers = "".join(f"{name}: {value}\r\n" for name, value in reply.headers.items())
    head = f"HTTP/1.1 {reply.status} Fake\r\n{headers}transfer-encoding: chunked\r\n\r\n".encode()
    for piece in reply.pieces:
        if piece is DROP:
            return None
        if piece is HANG:
            await anyio.sleep_forever()
        elif isinstance(piece, anyio.Event):
            await piece.wait()
        elif isinstance(piece, int | float):
            await anyio.sleep(piece)
        elif data := piece.encode() if isinstance(piece, str) else piece:
            await stream.send(b"%b%x\r\n%b\r\n" % (head, len(data), data))
            head = b""
    return head + b"0\r\n\r\n"


def provider_env(origin, kind="openai-compatible"):
    return {
        "DITTO_SHARED_PROVIDERS": "fake",
        "DITTO_SHARED_PROVIDER_FAKE_KIND": kind,
        "DITTO_SHARED_PROVIDER_FAKE_BASE_URL": f"{origin}/v1",
        "DITTO_SHARED_PROVIDER_FAKE_API_KEY": API_KEY,
        "DITTO_WORKER_INFER_MODEL_PROVIDER": "fake",
        "DITTO_WORKER_INFER_MODEL": "fake-1",
        "DITTO_SHARED_SANDBOX_ALLOW_NETWORK": origin,
    }


@asynccontextmanager
async def serve(*replies, tls=None):
    """Run a `ModelServer` for the length of the block. An error from the block comes out unwrapped."""
    try:
        async with (
            await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
            anyio.create_task_group() as group,
        ):
            origin = f"{'https' if tls else 'http'}://127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
            server = ModelServer(replies, origin, tls)
            group.start_soon(listener.serve, server._serve_connection)
            yield server
            group.cancel_scope.cancel()
    except BaseExceptionGroup as errors:
        if len(errors.exceptions) == 1:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        raise


@contextmanager
def serve_in_a_process(answer):
    """Give the origin of a server that takes none of this process's CPU. `answer` is a top-level function."""
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    process = processes.Process(target=anyio.run, args=(_serve_until_closed, answer, theirs))
    process.start()
    theirs.close()
    try:
        with ours:
            yield ours.recv()
    finally:
        process.join()


async def _serve_until_closed(answer, pipe):
    async with serve(answer) as server:
        pipe.send(server.origin)
        await anyio.wait_readable(pipe.fileno())
