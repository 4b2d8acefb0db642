"""200 concurrent SAMPLE calls to a local server that takes 100 ms for each, and the client CPU of a call.

The server runs in a process of its own. "cold" opens every connection; "warm" finds them open.
"""

import statistics
import time

import anyio

from ditto_trio.config import load_config
from ditto_trio.contracts import Message
from ditto_trio.runtime import Runtime
from ditto_trio.workers import infer
from tests.support.model_server import Reply, openai_reply, provider_env, serve_in_a_process

CALLS, DELAY, ROUNDS = 200, 0.1, 5


def answer(request):
    events = "".join(openai_reply("Hello", " there", ".").pieces)
    return Reply([DELAY, events] if b"slow" in request.body else [events])


async def measure(origin):
    async def ask(text):
        request = infer.SampleInput(messages=[Message(role="user", content=text)])
        assert (await runtime.invoke(infer.SAMPLE, request)).unwrap().text == "Hello there."

    async def burst():
        start = time.perf_counter()
        async with anyio.create_task_group() as group:
            for _ in range(CALLS):
                group.start_soon(ask, "slow")
        return time.perf_counter() - start

    async with Runtime(
        config=load_config(env=provider_env(origin)), workers=[infer.create_infer_worker()]
    ) as runtime:
        await ask("imports")
        cold, warm = await burst(), await burst()
        start = time.process_time()
        for _ in range(CALLS):
            await ask("quick")
        return cold, warm, (time.process_time() - start) / CALLS


def main():
    with serve_in_a_process(answer) as origin:
        for backend in ("trio", "asyncio"):
            rounds = [anyio.run(measure, origin, backend=backend) for _ in range(ROUNDS)]
            cold, warm, cpu = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{backend:8} {CALLS} calls of {DELAY * 1000:.0f} ms: cold {cold:.2f} s, warm {warm:.2f} s; "
                f"one by one: {cpu * 1e6:.0f} µs of client CPU a call (medians of {ROUNDS})"
            )


if __name__ == "__main__":
    main()
