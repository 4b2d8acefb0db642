"""Jobs for workers in other processes. Each effect is a line in the file that EFFECTS names."""

import os
import signal
import sys

import anyio
import sniffio

from ditto_trio import NodeType, Runtime, define_worker

PAY = NodeType("APP.PAY")
LOOK = NodeType("APP.LOOK", idempotent=True)
ASK = NodeType("APP.ASK")
CRASH = NodeType("APP.CRASH", idempotent=True)
WAIT = NodeType("APP.WAIT")


def note(effect):
    with open(os.environ["EFFECTS"], "a") as effects:
        effects.write(f"{effect}\n")


async def pay(effect, ctx):
    await anyio.sleep(0.02)
    note(f"{effect} {ctx.idempotency_key}")
    await anyio.sleep(0.02)
    return effect


async def look(input, ctx):
    await anyio.sleep(0.02)


async def ask(question, ctx):
    return await ctx.ask(question)


async def crash(input, ctx):
    note("crash")
    if sniffio.current_async_library() == "trio":  # so that both ways are tried
        sys.exit(3)
    os.kill(os.getpid(), signal.SIGKILL)


async def wait(effect, ctx):
    """Last until the run is told to stop."""
    note(effect)
    while not ctx.signal.stopped:  # noqa: ASYNC110
        await anyio.sleep(0.01)


async def order(plan, number: int):
    await plan.invoke(PAY, f"{number}/a")
    await plan.invoke(LOOK, number)
    if number % 3 == 0:
        await plan.invoke(ASK, "Go on?")
    if number % 4 == 0:
        await plan.sleep(0.2)
    await plan.gather(*(lambda plan, part=part: plan.invoke(PAY, f"{number}/{part}") for part in "bc"))
    return number


async def poison(plan):
    await plan.invoke(CRASH, None)


async def slow(plan):
    await plan.invoke(WAIT, "waiting")
    return await plan.invoke(PAY, await plan.receive("payee"))


def runtime():
    return Runtime(
        workers=[define_worker("APP", nodes={PAY: pay, LOOK: look, ASK: ask, CRASH: crash, WAIT: wait})]
    )


JOBS = {"order": order, "poison": poison, "slow": slow}
