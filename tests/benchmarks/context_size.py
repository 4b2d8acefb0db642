"""CPU per item of each CONTEXT node at 1,000 and at 10,000 items. Linear cost gives a ratio near 1."""

import time

import anyio

from ditto_trio.contracts import Message
from ditto_trio.runtime import Runtime
from ditto_trio.workers.context import COMPRESS, LOAD, SELECT, UPDATE, ContextPolicy, create_context_worker
from tests.support.contexts import answering, calling

SIZES = (1_000, 10_000)
ROUNDS = 5


def history(size):
    return [
        message
        for turn in range(size // 5)
        for message in (
            Message(role="user", content=f"What does the manual say about topic {turn}? 请告诉我"),
            calling(f"a{turn}", f"b{turn}"),
            answering(f"a{turn}", "The manual says a good deal about it. " * 4),
            answering(f"b{turn}"),
            Message(role="assistant", content="Done."),  # every one of these gets a numbered id
        )
    ]


async def measure(runtime, size):
    sources = history(size)
    loaded = await runtime.invoke(LOAD, {"sources": sources})
    budget = {"context": loaded, "maxTokens": size * 8}
    inputs = {
        LOAD: {"sources": sources},
        UPDATE: {"context": loaded, "removeIds": [loaded.items[0].id], "add": sources[-5:]},
        SELECT: {**budget, "purpose": "infer", "query": "manual topic 7"},
        COMPRESS: budget,
    }
    costs = {}
    for node, input in inputs.items():
        rounds = []
        for _ in range(ROUNDS):
            start = time.process_time()
            await runtime.invoke(node, input)
            rounds.append(time.process_time() - start)
        costs[node] = min(rounds) / size * 1e6
    return costs


async def main():
    async with Runtime(workers=[create_context_worker(policy=ContextPolicy(max_items=20_000))]) as runtime:
        small, large = [await measure(runtime, size) for size in SIZES]
    print(f"{'µs of CPU per item':<20}{SIZES[0]:>8}{SIZES[1]:>8}{'ratio':>8}")
    for node in small:
        print(f"{node!s:<20}{small[node]:8.1f}{large[node]:8.1f}{large[node] / small[node]:8.2f}")


if __name__ == "__main__":
    anyio.run(main, backend="trio")
