"""Workers for `ditto-trio serve`. They tell the test what they do through files."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import anyio
import sniffio

from ditto_trio import (
    DittoError,
    ErrorInfo,
    NodeResult,
    NodeType,
    PermissionDeniedError,
    create_context_worker,
    define_worker,
)

SECRET = "sk-secret-in-an-error"


@dataclass(frozen=True)
class Order:
    name: str
    sizes: tuple[int, ...]


ORDER = NodeType("LAB.ORDER", Order, NodeResult[Order])


class Trail:
    """Marks in a folder, which one process leaves and another waits for."""

    def __init__(self, folder):
        self.folder = str(folder)

    def mark(self, name):
        Path(self.folder, name).touch()

    def has(self, name):
        return Path(self.folder, name).exists()

    async def wait(self, name):
        with anyio.fail_after(60):
            while not self.has(name):  # noqa: ASYNC110
                await anyio.sleep(0.005)


async def echo(value, ctx):
    return value


async def order(value, ctx):
    if not value.sizes:
        return NodeResult(node=ORDER.name, status="failed", error=ErrorInfo(code="EMPTY", message="no sizes"))
    return NodeResult(node=ORDER.name, status="success", output=Order(value.name.upper(), value.sizes[::-1]))


async def fail(kind, ctx):
    raise {
        "denied": PermissionDeniedError(SECRET),
        "coded": DittoError(SECRET, code="OUT_OF_STOCK"),
        "plain": ValueError(SECRET),
    }[kind]


async def about(_, ctx):
    print('{"a print": "is no packet"}', flush=True)
    return {
        "pid": os.getpid(),
        "backend": sniffio.current_async_library(),
        "key": ctx.idempotency_key,
        "step": ctx.execution and [ctx.execution.graph_id, ctx.execution.node_id],
        "seconds_left": min(ctx.deadline - anyio.current_time(), 1e9),
    }


async def hold(folder, ctx):
    """Wait for the mark "go". When cancelled, clean up slowly."""
    trail = Trail(folder)
    trail.mark("started")
    try:
        await trail.wait("go")
    except anyio.get_cancelled_exc_class():
        with anyio.CancelScope(shield=True):
            await anyio.sleep(0.05)
            for _ in range(200):  # more than any buffer holds
                await ctx.report("cleaning")
            trail.mark("cleaned")
        raise
    trail.mark("finished")
    return "held"


async def insist(folder, ctx):
    """Finish even when cancelled, once the mark "go" is there."""
    Trail(folder).mark("started")
    with anyio.CancelScope(shield=True):
        await Trail(folder).wait("go")
    return "insisted"


async def block(folder, ctx):
    Trail(folder).mark("started")
    while not Trail(folder).has("go"):
        time.sleep(0.01)  # noqa: ASYNC251
    return "blocked"


async def count(job, ctx):
    for number in range(job["to"]):
        await ctx.report({"n": number, "text": "é\u2028\n"} | job.get("padding", {}))
        if "progress" in job:
            Trail(job["progress"]).mark(f"report {number}")
    if "folder" in job:
        Trail(job["folder"]).mark("reported")
        await Trail(job["folder"]).wait("go")
    return job["to"]


async def effect(job, ctx):
    await anyio.sleep(0.005)
    descriptor = os.open(job["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, b"%d\n" % job["n"])
    os.close(descriptor)
    return os.getpid()


async def inflate(size, ctx):
    return "x" * size if size else object()


async def relay(call, ctx):
    return await ctx.invoke(*call)


NODES = {
    ORDER: order,
    **{
        f"LAB.{fn.__name__.upper()}": fn
        for fn in (echo, fail, about, hold, insist, block, count, inflate, relay)
    },
}
PUBLIC = [*NODES, "ONE.HOLD", "ONE.ECHO", "TWO.EFFECT", "CONTEXT.LOAD"]

workers = {
    "lab": define_worker("LAB", nodes={**NODES, "LAB.PRIVATE": echo}, expose=list(NODES)),
    "one": define_worker("ONE", nodes={"ONE.HOLD": hold, "ONE.ECHO": echo}, concurrency=1),
    "two": define_worker("TWO", nodes={"TWO.EFFECT": effect}, concurrency=2),
    "context": create_context_worker(),
}
