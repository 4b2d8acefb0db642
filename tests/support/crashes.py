"""A program that kills a durable run at each of its store writes, resumes it, and prints what happened.

    python -m tests.support.crashes SCENARIO BACKEND FOLDER [DSN]

Each process that dies is forked from this one, so that nothing is imported twice. An effect is a line in the
run's ledger, which stands for the outside world.
"""

import gc
import itertools
import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

import anyio

from ditto_trio import Graph, Loop, NodeType, WorkerContext, define_worker
from ditto_trio.checkpoints import Checkpoint, CheckpointError, SqliteCheckpointStore, UnknownOutcomeError
from ditto_trio.flows import run_react_flow
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.interaction import tool
from tests.support.flows import agent_runtime, call

EFFECT = NodeType("WORLD.EFFECT", str, str)


async def branching(runtime, tools, **options):
    graph = Graph("order")
    for name, needs in {"a": "", "b": "a", "c": "a", "d": "b", "e": "cd"}.items():
        graph = graph.node(name, EFFECT, list(needs), lambda _, out, name=name: "".join(out.values()) + name)
    return dict(await runtime.run(graph, None, **options))


async def looping(runtime, tools, **options):
    loop = Loop(
        graph=Graph("round").node("step", EFFECT, [], lambda state, _: state + "x"),
        bind=lambda state: state,
        update=lambda _, results: results["step"],
        done=lambda state, _: len(state) == 4,
    )
    return await runtime.loop(loop, "", **options)


async def planning(runtime, tools, **options):
    async def plan(plan):
        outputs = {}

        async def twice(name):
            outputs[name] = await plan.invoke(EFFECT, await plan.invoke(EFFECT, name) + "x")

        async with anyio.create_task_group() as group:
            for name in "ab":
                group.start_soon(twice, name)
        return await plan.invoke(EFFECT, outputs["a"] + outputs["b"])

    return await runtime.plan(plan, **options)


async def reacting(runtime, tools, **options):
    return (await run_react_flow(runtime, "Go", tools=tools, **options)).text


def reply_to(request):
    results = [message.content for message in request.messages if message.role == "tool"]
    names = {0: "ab", 2: "c"}.get(len(results))
    return [call(name, "act", name=name) for name in names] if names else " ".join(results)


SCENARIOS = {"graph": branching, "loop": looping, "plan": planning, "react": reacting}


class Trial:
    """One run, whose first process dies at `point`: even points are before a commit, and odd ones after."""

    def __init__(self, point):
        self.point = point
        self.folder = Path(FOLDER, str(point))
        self.folder.mkdir()
        self.ledger = self.folder / "ledger"
        self.ledger.touch()

    def note(self, key, name):
        with self.ledger.open("a") as ledger:
            print(key, name, file=ledger)

    def effects(self):
        return [line.split() for line in self.ledger.read_text().splitlines()]

    def store(self):
        if DSN is None:
            return SqliteCheckpointStore(self.folder / "runs.db")
        from ditto_trio.adapters.postgres import PostgresCheckpointStore

        return PostgresCheckpointStore(DSN)

    async def call(self, checkpoint):
        async def effect(name, ctx):
            await anyio.lowlevel.checkpoint()
            self.note(ctx.idempotency_key, name)
            return name.upper()

        @tool
        async def act(name: str, ctx: WorkerContext) -> str:
            return await effect(name, ctx)

        model, world = ScriptedProvider(reply_to, repeat=True), define_worker("WORLD", nodes={EFFECT: effect})
        async with agent_runtime(model, [act], workers=[world]) as runtime:
            return await SCENARIOS[SCENARIO](runtime, [act], checkpoint=checkpoint)

    async def crash(self):
        store, points = self.store(), itertools.count()
        write = store._write

        def pass_point():
            if next(points) == self.point:
                os.kill(os.getpid(), signal.SIGKILL)

        async def deadly_write(body):
            result = await write(lambda db: (body(db), pass_point())[0])
            pass_point()
            return result

        store._write = deadly_write
        async with store:
            await self.call(Checkpoint(store, str(self.point), lease=0.2))

    async def resume(self):
        async with self.store() as store:
            checkpoint, decisions = Checkpoint(store, str(self.point)), []
            while True:
                try:
                    result = await self.call(checkpoint)
                    effects = sorted(name for _, name in self.effects())
                    return {"result": result, "effects": effects, "decisions": decisions}
                except UnknownOutcomeError as error:
                    decisions += [await self.decide(checkpoint, step) for step in error.steps]
                except CheckpointError as error:
                    if error.code != "RUN_IN_USE":
                        raise
                    await anyio.sleep(0.05)

    async def decide(self, checkpoint, step):
        """Do what an operator would: look the step's key up in the outside world."""
        name = dict(self.effects()).get(step.id)
        if name is None:
            await checkpoint.retry(step.id)
        elif step.node == EFFECT.name:
            await checkpoint.settle(step.id, name.upper())
        else:
            found = {"callId": name, "source": "act", "status": "success", "content": name.upper()}
            await checkpoint.settle(step.id, found)
        return "retry" if name is None else "settle"


def in_new_process(main):
    """Give the exit status, which is minus the signal's number after a kill."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        signal.alarm(60)  # so that a child that hangs cannot outlive the test
        anyio.run(main, backend=BACKEND)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main():
    # A call with no checkpoint loads all that is lazy, and starts no thread that a fork would lose.
    warm_up = Trial("warm-up")
    warm_up.store()
    anyio.run(warm_up.call, None, backend=BACKEND)
    gc.freeze()  # or each child's collector would copy every page
    assert threading.active_count() == 1
    trials = [Trial(0)]
    while (status := in_new_process(trials[-1].crash)) == -signal.SIGKILL:
        trials.append(Trial(len(trials)))
    assert status == 0
    # Only now, so that the claims have lapsed meanwhile.
    other = "trio" if BACKEND == "asyncio" else "asyncio"
    print(json.dumps([anyio.run(trial.resume, backend=other) for trial in trials]))


if __name__ == "__main__":
    SCENARIO, BACKEND, FOLDER, DSN = [*sys.argv[1:], None][:4]
    main()
