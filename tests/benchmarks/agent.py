"""What an agent's user pays for, beside the OpenAI Agents SDK, pydantic-ai and two loops that check nothing.

python -m tests.benchmarks.agent [turns] [growth] [stop]

Each measurement is a new process, and so is the model. Every reply is streamed, and every piece is read.
"""

import asyncio
import gc
import json
import math
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import anyio
import httpx
import sniffio

from tests.support.streaming_model import TOKEN, model_server

from .agent_contenders import CONTENDERS, OURS, PEERS

FILLER = "The parcel left the depot on Monday and is expected soon. " * 8
CHATS, STOPS = 500, 200
TOKEN_GAP, STOP_GAP = 1.0, 0.02  # seconds


class Workload(NamedTuple):
    script: dict
    turns: int
    messages: int = 0
    tools: int = 1
    together: int = 1


WORKLOADS = {
    "short": Workload({"rounds": 1, "tokens": 5}, turns=200),
    "1,000-token answer": Workload({"tokens": 1000}, turns=6),
    "300 tokens, one at a time": Workload({"tokens": 300, "gap": 0.001}, turns=2),
    "200 messages, 30 tools": Workload({"rounds": 5, "tokens": 20}, turns=6, messages=200, tools=30),
    "100 at once": Workload({"rounds": 1, "tokens": 50}, turns=1, messages=10, tools=5, together=100),
}


def adders(count):
    for number in range(count):

        async def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        add.__name__ = add.__qualname__ = f"add{number}"
        yield add


def earlier(count):
    return [{"role": ("user", "assistant")[n % 2], "content": f"{n}. {FILLER}"} for n in range(count)]


async def checked(turn, script):
    pieces = []
    await turn(json.dumps(script), pieces.append)
    assert "".join(pieces) == TOKEN * script["tokens"]


async def cost_of_a_turn(contender, origin, work):
    async def batch():
        async with anyio.create_task_group() as group:
            for _ in range(work.together):
                group.start_soon(checked, new_chat(), work.script)

    async with contender(origin, list(adders(work.tools)), earlier(work.messages)) as new_chat:
        await batch()  # opens the connections
        gc.collect()
        start = time.process_time()
        for _ in range(work.turns):
            await batch()
        return (time.process_time() - start) / work.turns / work.together * 1000


async def turns(contender, origin):
    return [await cost_of_a_turn(contender, origin, work) for work in WORKLOADS.values()]


async def growth(contender, origin):
    """Give the median cost of going on with a conversation of 1, of 100 and of 1,000 turns."""

    async def after(count):
        async with contender(origin, list(adders(1)), earlier(2 * count)) as new_chat:
            turn, costs = new_chat(), []
            for _ in range(11):
                start = time.process_time()
                await checked(turn, {"tokens": 5})
                costs.append((time.process_time() - start) * 1000)
            return statistics.median(costs)

    return [await after(count) for count in (1, 100, 1000)]


class Chat:
    """A turn that goes on until it is stopped: its model streams for ever, or its tool waits for ever."""

    def __init__(self, number, in_tool):
        self.number, self.in_tool = number, in_tool
        self.under_way, self.scope = anyio.Event(), anyio.CancelScope()
        self.task, self.tool_ended = None, math.inf

    async def run(self, turn):
        script = {"id": self.number, "tokens": 10**6, "gap": TOKEN_GAP}
        if self.in_tool:
            script |= {"rounds": 1, "arguments": {"chat": self.number}}
        work = turn(json.dumps(script), lambda _: self.under_way.set())
        if sniffio.current_async_library() == "trio":
            with self.scope:
                await work
        else:
            self.task = asyncio.create_task(work)
            await asyncio.wait([self.task])
            assert self.task.cancelled() or self.task.result() is None

    def stop(self, since):
        self.stopped = since
        self.task.cancel() if self.task else self.scope.cancel()


async def stop(contender, origin):
    """Give the kB of an open chat, then p50 and p99 in ms of stopping one chat, and of stopping all."""
    chats = []

    async def wait(chat: int) -> str:
        """Wait for ever."""
        chats[chat].under_way.set()
        try:
            await anyio.sleep_forever()
        finally:
            chats[chat].tool_ended = time.monotonic()

    async def start(count, *, in_tool=False):
        for number in range(1, count + 1):
            chats.append(Chat(len(chats), in_tool))
            group.start_soon(chats[-1].run, new_chat())
            # A few at a time, which spreads their tokens out, and spares the peers' pool of connections.
            if number % 10 == 0 or number == count:
                for chat in chats[-10:]:
                    await chat.under_way.wait()
        return chats[-count:]

    def ask_server():
        return anyio.to_thread.run_sync(lambda: httpx.get(origin, trust_env=False, timeout=60).json())

    async def stop_one_by_one(some):
        began = anyio.current_time()
        for number, chat in enumerate(some):
            # By the clock, so that a library that falls behind does not make this last for ever.
            if (early := began + number * STOP_GAP - anyio.current_time()) > 0:
                await anyio.sleep(early)
            chat.stop(time.monotonic())
        await anyio.sleep(0.5)

    async with contender(origin, [wait, *adders(4)], earlier(10)) as new_chat:
        async with anyio.create_task_group() as group:
            await stop_one_by_one(await start(2) + await start(2, in_tool=True))  # for the imports
            before = resident_kb()
            crowd = await start(CHATS)
            memory = (resident_kb() - before) / CHATS
            pairs = zip(await start(STOPS // 2), await start(STOPS // 2, in_tool=True), strict=True)
            singles = [chat for pair in pairs for chat in pair]
            await ask_server()  # which lets the tokens flow
            await anyio.sleep(TOKEN_GAP)
            await stop_one_by_one(singles)
            now = time.monotonic()
            for chat in crowd:
                chat.stop(now)
        await anyio.sleep(1)  # a socket that is open after this counts as never closed
        hung_up = await ask_server()

    def percentiles(some):
        ends = [chat.tool_ended if chat.in_tool else hung_up.get(str(chat.number), math.inf) for chat in some]
        waits = sorted((end - chat.stopped) * 1000 for end, chat in zip(ends, some, strict=True))
        return [waits[math.ceil(len(waits) * share) - 1] for share in (0.5, 0.99)]

    return [memory, *percentiles(singles), *percentiles(crowd)]


def resident_kb():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1000


def measure(section, name):
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    contender, backend = CONTENDERS[name]
    with model_server() as origin:
        return anyio.run(section, contender, origin, backend=backend)


def table(title, columns, section, names, rounds):
    """Print the medians of interleaved rounds, and how many times less ours are than the better peer's."""
    results = {name: [] for name in names}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in list(names) * rounds:
            results[name].append(pool.submit(measure, section, name).result())
    rows = {name: list(map(statistics.median, zip(*each, strict=True))) for name, each in results.items()}
    best = list(map(min, *(rows[name] for name in PEERS)))
    print(f"| {title} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name, row in rows.items():
        cells = [f"{value:,.2f}" if value < 10 else f"{value:,.0f}" for value in row]
        if name in OURS:
            cells = [
                f"{cell} ({peer / ours:.1f}x)" for cell, ours, peer in zip(cells, row, best, strict=True)
            ]
        print(f"| {name} | {' | '.join(cells)} |")
    print(flush=True)


SECTIONS = {
    "turns": ("ms of CPU for a turn", WORKLOADS, turns, CONTENDERS, 5),
    "growth": ("ms of CPU for a turn", ["after 1 turn", "after 100", "after 1,000"], growth, CONTENDERS, 3),
    "stop": (
        f"{CHATS} chats streaming",
        ["kB for a chat", "ms to stop one, p50", "p99", "ms to stop all, p50", "p99"],
        stop,
        OURS | PEERS,
        3,
    ),
}

if __name__ == "__main__":
    for chosen in sys.argv[1:] or SECTIONS:
        table(*SECTIONS[chosen])
    print(
        "Versions:", ", ".join(f"{n} {version(n)}" for n in ("openai-agents", "pydantic-ai-slim", "openai"))
    )
