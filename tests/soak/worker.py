"""The soak's worker. It has the same two handlers under a name for each placement."""

import logging
from collections import Counter

import anyio

from ditto_trio import DittoError, define_worker

CAPACITY = 12
NODES = {kind: [f"{kind.upper()}.WORK", f"{kind.upper()}.CENSUS"] for kind in ("ipc", "http", "nats")}

counts = Counter()


async def work(job, ctx):
    counts["working"] += 1
    try:
        await ctx.report("working")
        await anyio.sleep(job["sleep"])
        if job["fail"]:
            raise DittoError("on purpose")
    finally:
        counts["working"] -= 1


async def census(together, ctx):
    counts["asking"] += 1
    with anyio.fail_after(20):
        while counts["asking"] % together:  # noqa: ASYNC110
            await anyio.sleep(0.01)
    if together == 1:
        counts["asking"] = 0
    return {"working": counts["working"], "calls": len(ctx._step.call.engine.calls)}


logging.disable(logging.ERROR)  # the failures are on purpose

ipc, http, nats = (
    {kind: define_worker("SOAK", nodes=dict(zip(names, (work, census), strict=True)), concurrency=CAPACITY)}
    for kind, names in NODES.items()
)
