"""Remote calls beside bare round trips and `ProcessPoolExecutor`, and CPU-bound work in one process and two.

A bare round trip echoes the same envelope as JSON, with no runtime at either end, through the same client and
server: a socket pair, our HTTP client and server, or our NATS link. Rounds are interleaved.
"""

import asyncio
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

import anyio

from ditto_trio import Runtime, define_worker
from ditto_trio._support.http import HttpClient
from ditto_trio.adapters.nats._link import Msg, open_link
from ditto_trio.cli._asgi import serve_asgi
from ditto_trio.transports import open_worker_process
from ditto_trio.transports._channel import LINE_LIMIT, open_channel, packet
from tests.support.nats import NatsServer
from tests.support.placements import Server, calling
from tests.support.programs import free_port

from .adapters import print_table

ROUNDS = 5
VALUE = {"text": "x" * 100}
TARGET = {"workerId": "lab", "workerType": "LAB", "hostId": "far", "processId": "p"}


def envelope():
    payload = {"kind": "inline", "value": VALUE}
    return {"id": str(uuid.uuid4()), "node": "LAB.ECHO", "target": TARGET, "payload": payload}


async def echo_app(scope, receive, send):
    body, message = b"", {"more_body": True}
    while message.get("more_body"):
        body += (message := await receive()).get("body", b"")
    body = json.dumps(json.loads(body)).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def serve_bare(kind, where, backend):
    if kind == "http":
        listener = socket.create_server(("127.0.0.1", int(where)), backlog=4096)
        await serve_asgi(echo_app, listener, None, until=anyio.sleep_forever, grace=0)
    elif kind == "ipc":
        async with open_channel(socket.socket(fileno=int(where))) as channel:
            await channel.read(LINE_LIMIT, lambda kind, id, data: channel.send(json.dumps(data).encode()))
    else:
        async with open_link(where, None) as link:
            link.join("bare", "queue")
            while True:
                if isinstance(news := await link.receive(), Msg):
                    link.publish(news.reply, json.dumps(json.loads(news.data)).encode())


@asynccontextmanager
async def bare(kind, backend, broker):
    """Give a function that makes one round trip."""
    waiting = {}

    async def exchange(send):
        request = envelope()
        answered = waiting[request["id"]] = anyio.Event()
        send(request)
        await answered.wait()

    async def over_http():
        async with client.stream(
            "POST", f"http://127.0.0.1:{where}", content=json.dumps(envelope()).encode()
        ) as got:
            json.loads(await got.read(2**20))

    async def listen():
        while True:
            if isinstance(news := await link.receive(), Msg):
                waiting.pop(json.loads(news.data)["id"]).set()

    async with AsyncExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair())
        where = {"http": free_port(), "ipc": theirs.fileno(), "nats": broker.url}[kind]
        command = [sys.executable, "-m", __spec__.name, kind, str(where), backend]
        stack.callback(stack.enter_context(subprocess.Popen(command, pass_fds=[theirs.fileno()])).kill)  # noqa: ASYNC220
        await anyio.sleep(3)
        client = await stack.enter_async_context(HttpClient())
        channel = await stack.enter_async_context(open_channel(ours))
        link = await stack.enter_async_context(open_link(broker.url, None))
        link.join("answers")
        group = await stack.enter_async_context(anyio.create_task_group())
        group.start_soon(channel.read, LINE_LIMIT, lambda kind, id, data: waiting.pop(id).set())
        group.start_soon(listen)
        yield {
            "http": over_http,
            "ipc": partial(
                exchange, lambda e: channel.send(json.dumps(packet("request", e["id"], envelope=e)).encode())
            ),
            "nats": partial(exchange, lambda e: link.publish("bare", json.dumps(e).encode(), "answers")),
        }[kind]
        group.cancel_scope.cancel()


async def seconds_per_call(call, in_flight, seconds=1.0):
    calls, start = 0, time.perf_counter()

    async def keep_calling():
        nonlocal calls
        while time.perf_counter() < start + seconds:
            await call()
            calls += 1

    async with anyio.create_task_group() as group:
        for _ in range(in_flight):
            group.start_soon(keep_calling)
    return (time.perf_counter() - start) / calls


async def compare(kind, backend, broker):
    cells = []
    with Server(kind, f"--backend={backend}", nats=broker) as server:
        async with calling(server) as runtime, bare(kind, backend, broker) as round_trip:
            calls = [partial(runtime.invoke, "LAB.ECHO", VALUE), round_trip]
            for in_flight in (1, 200):
                rounds = [
                    [await seconds_per_call(call, in_flight) for call in calls] for _ in range(ROUNDS + 1)
                ]
                ours, floor = (median(each) * 1e6 for each in zip(*rounds[1:], strict=True))
                cells.append(f"{ours:,.0f} / {floor:,.0f} ({ours / floor:.1f}x)")
    return [f"{kind.upper()} on {backend}", *cells]


async def burn(rounds, ctx):
    return sum(n * n for n in range(rounds))


async def echo(value, ctx):
    return value


def plain_echo(value):
    return value


workers = {"cpu": define_worker("CPU", nodes={"CPU.BURN": burn, "CPU.ECHO": echo})}


def cpu_seconds(pid):
    """Give the time that all threads of a process have spent on a core, which load disturbs little."""
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


async def beside_a_process_pool(backend, calls=1000):
    """Time one call at a time to one child. Only asyncio has a way of its own to await the pool."""

    async def measure(call, child):
        before = time.perf_counter(), time.process_time(), cpu_seconds(child)
        for _ in range(calls):
            await call()
        after = time.perf_counter(), time.process_time(), cpu_seconds(child)
        return [(end - start) / calls * 1e6 for start, end in zip(before, after, strict=True)]

    async with AsyncExitStack() as stack:
        runtime = await stack.enter_async_context(Runtime())
        worker = await stack.enter_async_context(open_worker_process(runtime, f"{__spec__.name}:workers"))
        rivals = {f"worker process on {backend}": (partial(runtime.invoke, "CPU.ECHO", VALUE), worker.pid)}
        if backend == "asyncio":
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            call = partial(asyncio.get_running_loop().run_in_executor, pool)
            rivals["ProcessPoolExecutor on asyncio"] = partial(call, plain_echo, VALUE), await call(os.getpid)
        rounds = [[await measure(*rival) for rival in rivals.values()] for _ in range(ROUNDS + 1)]
    return [
        [name, *(f"{median(column):,.0f}" for column in zip(*its_rounds, strict=True))]
        for name, *its_rounds in zip(rivals, *rounds[1:], strict=True)
    ]


def compare_with_a_process_pool():
    rows = [
        row for each in ("trio", "asyncio") for row in anyio.run(beside_a_process_pool, each, backend=each)
    ]
    print_table(["µs per call, one at a time", "elapsed", "caller's CPU", "child's CPU"], rows)


async def calls_per_second(processes):
    async with Runtime() as runtime, AsyncExitStack() as stack:
        for _ in range(processes):
            await stack.enter_async_context(open_worker_process(runtime, f"{__spec__.name}:workers"))
        return 1 / await seconds_per_call(partial(runtime.invoke, "CPU.BURN", 400_000), 8, seconds=3)


def main():
    with NatsServer() as broker:
        cases = [(kind, backend) for kind in ("ipc", "http", "nats") for backend in ("trio", "asyncio")]
        rows = [anyio.run(compare, kind, backend, broker, backend=backend) for kind, backend in cases]
    print_table(["µs per call, ours / bare", "1 in flight", "200 in flight"], rows)
    compare_with_a_process_pool()
    rounds = [[anyio.run(calls_per_second, count, backend="trio") for count in (1, 2)] for _ in range(3)]
    one, two = map(median, zip(*rounds, strict=True))
    print(f"A CPU-bound node: {one:.1f} calls a second in one process, {two:.1f} in two ({two / one:.2f}x)")


if __name__ == "__main__":
    if sys.argv[1:] == ["pool"]:
        compare_with_a_process_pool()
    elif sys.argv[1:]:
        anyio.run(serve_bare, *sys.argv[1:], backend=sys.argv[3])
    else:
        main()
