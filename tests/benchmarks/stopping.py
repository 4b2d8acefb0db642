"""What each runtime does to running steps when a sibling fails, the caller cancels, or it is closed.

Everything runs on asyncio, which all of them support. A cell describes the moment at which the caller
regains control.
"""

import asyncio
import json
import logging
import sys
import traceback
from collections import Counter

import anyio

from .adapters import Ditto, in_fresh_process, nothing, print_table
from .peers import PEERS

RUNTIMES = {"ditto_trio": Ditto, **PEERS}


class Probe:
    """A body that takes 200 ms, and then cleans up for 50 ms behind an anyio shield."""

    def __init__(self):
        self.counts = Counter()

    async def work(self):
        self.counts["started"] += 1
        try:
            await asyncio.sleep(0.2)
            self.counts["finished"] += 1
        finally:
            try:
                with anyio.CancelScope(shield=True):
                    await asyncio.sleep(0.05)
                self.counts["cleaned"] += 1
            finally:
                self.counts["exited"] += 1

    async def started(self, n):
        while self.counts["started"] < n:  # noqa: ASYNC110
            await asyncio.sleep(0.005)

    def verdict(self):
        started = self.counts["started"]
        if self.counts["exited"] < started:
            return "still running"
        if self.counts["cleaned"] < started:
            return "cancelled, cleanup cut short"
        return "finished" if self.counts["finished"] == started else "cancelled, cleaned up"


async def raised_by(awaitable):
    try:
        await awaitable
    except BaseException as error:
        return error


async def sibling_fails(runtime):
    probe = Probe()

    async def fail():
        await probe.started(1)
        raise ValueError

    assert await raised_by(runtime.branches([[fail], [probe.work]]).run())
    return probe.verdict()


async def both_fail(runtime):
    gate = asyncio.Event()  # lets both go in the same turn of the loop

    def failing(name):
        async def body():
            await gate.wait()
            raise ValueError(f"boom-{name}")

        return body

    plan = runtime.branches([[failing("A")], [failing("B")]])
    asyncio.get_running_loop().call_later(0.15, gate.set)
    text = "".join(traceback.format_exception(await raised_by(plan.run())))  # with groups, causes and notes
    return {1: "one error", 2: "both errors"}[("boom-A" in text) + ("boom-B" in text)]


async def caller_cancels(runtime, times=1):
    probe = Probe()
    task = asyncio.create_task(runtime.branches([[probe.work]] * 2).run())
    await probe.started(2)
    task.cancel()
    if times == 2:
        await asyncio.sleep(0.01)
        task.cancel()
    assert await raised_by(task)
    return probe.verdict()


async def closed(runtime):
    probe = Probe()
    plan = runtime.branches([[probe.work]] * 2)
    app = plan.native() if isinstance(runtime, PEERS["Burr"]) else plan.native
    close = next(
        (getattr(app, name) for name in ("close_async", "aclose", "close") if hasattr(app, name)), None
    )
    if close is None:
        return "has no close"
    task = asyncio.create_task(plan.run())
    await probe.started(2)
    await close()
    verdict = probe.verdict()
    await raised_by(task)
    return f"{verdict}; new work {'refused' if await raised_by(plan.run()) else 'accepted'}"


SCENARIOS = {
    "A sibling fails": sibling_fails,
    "Two steps fail: the caller sees": both_fail,
    "`task.cancel()`": caller_cancels,
    "`task.cancel()` twice": lambda runtime: caller_cancels(runtime, times=2),
    "It is closed": closed,
}


def one(name, scenario):
    logging.disable()
    runtime = RUNTIMES[name]()

    async def observe():
        await runtime.branches([[nothing]] * 2).run()  # lazy imports would upset the timing
        verdict = await SCENARIOS[scenario](runtime)
        await asyncio.sleep(0.5)  # for whatever was left running
        return verdict

    return runtime.main(observe)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(one(*sys.argv[1:])))
    else:
        rows = [
            [name, *(in_fresh_process(__spec__.name, name, each) for each in SCENARIOS)] for name in RUNTIMES
        ]
        print_table(["", *SCENARIOS], rows)
