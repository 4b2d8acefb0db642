"""A program that kills a tree of agents around each write to its store in turn, and checks the resume.

It forks for each attempt, so that it imports only once. It prints the number of kills.
"""

import itertools
import os
import signal
import sys
import traceback
from pathlib import Path

import anyio

from ditto_trio import Agent, Usage
from ditto_trio.agents import tool
from ditto_trio.checkpoints import Checkpoint, RunPausedError, UnknownOutcomeError
from ditto_trio.testing import ScriptedProvider
from tests.support.durable import QuickStore
from tests.support.flows import call

MODEL_CALLS = 7


def note(name, line):
    with Path(name).open("a") as file:
        print(line, file=file)


def notes(name):
    return Path(name).read_text().split() if Path(name).exists() else []


async def work(id: str) -> str:
    note("effects", id)
    return "Done"


def agent(name, *replies, **settings):
    def reply(request):
        note("calls", name)
        return replies[
            min(sum(message.role == "assistant" for message in request.messages), len(replies) - 1)
        ]

    return Agent(ScriptedProvider(reply, usage=Usage(total_tokens=1), repeat=True), name=name, **settings)


pay = tool(name="pay", requires_approval=True)(work)
clerk = agent("clerk", [call("p", "pay", id="p"), call("w", "work", id="w")], "Paid", tools=[pay, work])
manager = agent("manager", call("c", "clerk", task="Pay"), "Managed", tools=[clerk])
first = [call("m", "manager", task="Manage"), call("x", "work", id="x")]
top = agent(
    "top", first, call("h", "transfer_to_last"), tools=[manager, work], handoffs=[agent("last", "Bye")]
)


class DyingStore(QuickStore):
    left = -1

    async def claim(self, run_id, owner, lease):
        note("owners", owner)
        return await super().claim(run_id, owner, lease)

    async def write(self, *args):
        self.count_down()
        written = await super().write(*args)
        self.count_down()
        return written

    def count_down(self):
        self.left -= 1
        if self.left == 0:
            os.kill(os.getpid(), signal.SIGKILL)


async def finish(checkpoint):
    while True:
        try:
            return await top.run("Go", checkpoint=checkpoint)
        except RunPausedError as pause:
            await checkpoint.answer(pause.questions[0].id, True)
        except UnknownOutcomeError as doubt:
            for step in doubt.steps:
                found = {"callId": step.step_id, "source": "work", "status": "success", "content": "Done"}
                ran = step.step_id in notes("effects")
                await (checkpoint.settle(step.id, found) if ran else checkpoint.retry(step.id))


async def die(point):
    async with DyingStore("runs.db") as store:
        store.left = point
        await finish(Checkpoint(store, "run"))


async def resume():
    async with QuickStore("runs.db") as store:
        checkpoint, before = Checkpoint(store, "run"), len(notes("calls"))
        await store.release("run", notes("owners")[-1], None)  # in place of waiting for the lease
        steps = (await checkpoint.inspect()).steps
        stored = sum(step.step_id == "sample" and step.status == "succeeded" for step in steps)
        result = await finish(checkpoint)
    assert (result.output, result.usage.total_tokens) == ("Bye", MODEL_CALLS), result
    assert sorted(notes("effects")) == ["p", "w", "x"], notes("effects")
    assert len(notes("calls")) - before == MODEL_CALLS - stored, notes("calls")


def in_child(backend, fn, *args):
    if not (pid := os.fork()):
        try:
            anyio.run(fn, *args, backend=backend)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(folder, stride):
    for backend in "trio", "asyncio":
        anyio.run(top.run, "Load what is imported lazily", backend=backend)
    for kills, point in enumerate(itertools.count(1, int(stride))):
        Path(folder, str(point)).mkdir()
        os.chdir(Path(folder, str(point)))
        backend = "asyncio" if kills % 2 else "trio"
        if (status := in_child(backend, die, point)) == 0:
            return print(kills)
        assert status == -signal.SIGKILL
        assert in_child(backend, resume) == 0, f"after the kill at point {point}"


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    main(*sys.argv[1:])
