"""Random durable plans that crash at each of their writes, checked against a log of what really happened.

`python -m tests.support.random_plans 20000` runs that many cases.
"""

import itertools
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from unittest import mock

import trio
import trio.testing

from ditto_trio import Graph, NodeResult, NodeType, Runtime, StepTimeoutError, define_worker
from ditto_trio.checkpoints import Checkpoint, CheckpointError, RunInfo, RunPausedError, UnknownOutcomeError

WORK = NodeType("FUZZ.WORK")
TRY = NodeType("FUZZ.TRY", object, NodeResult[str])
LEAVES = ["do", "do", "do", "graph", "soft", "step asks", "plan asks", "receive", "sleep"]
PARENTS = ["then", "gather", "map", "race", "first", "timeout", "catch", "plan", "undo", "finally"]


class Boom(Exception):
    pass


def make_program(rng, names, depth):
    kind = rng.choice(LEAVES if depth == 0 or rng.random() < 0.2 else PARENTS)
    width = (
        0 if kind in LEAVES else 1 if kind in ("timeout", "plan", "undo", "finally") else rng.randint(2, 3)
    )
    return {
        "kind": kind,
        "name": f"n{next(names)}",
        "children": [make_program(rng, names, depth - 1) for _ in range(width)],
        "failures": rng.choice([0, 0, 0, 1, 2]),
        "seconds": rng.choice([0, 0, 1, 2, 5]),
        "count": rng.randint(1, max(width, 1)),
    }


class DyingStore:
    """Keeps one run in memory. At the chosen write the process dies, and nothing it does later counts."""

    def __init__(self, rng):
        self.entries, self.status, self.writes = {}, "interrupted", 0
        self.die_at, self.dead, self.scope, self._rng = set(), False, trio.CancelScope(), rng

    async def read(self, run_id):
        await trio.lowlevel.checkpoint()
        return RunInfo(id=run_id, status=self.status, created_at=0, updated_at=0), dict(self.entries)

    async def claim(self, run_id, owner, lease):
        return dict(self.entries)

    async def write(self, run_id, owner, lease, entries):
        await trio.sleep(self._rng.choice([0, 0, 0.01]))
        self.writes += bool(entries)
        dies = entries and self.writes in self.die_at
        if not self.dead and not (dies and self._rng.random() < 0.5):
            self.entries = {key: text for key, text in (self.entries | entries).items() if text is not None}
        if dies:
            self.dead = True
            self.scope.cancel()

    async def release(self, run_id, owner, status):
        self.status = "interrupted" if self.dead else status or self.status

    async def add(self, run_id, key, value):
        return self.entries.setdefault(key, value)


class World:
    def __init__(self, program, seed):
        self.program, self.rng = program, random.Random(seed)
        self.store = DyingStore(self.rng)
        self.checkpoint = Checkpoint(self.store, "run", lease=1e6, sleep_in_process=seed % 2 == 0)
        self.effects, self.tries, self.names_by_key = Counter(), Counter(), {}
        self.sent = itertools.count()

    async def work(self, step, ctx):
        name = step["name"]
        if step["kind"] == "step asks":
            await ctx.ask(name, type=int)
        self.tries[name] += not self.store.dead and step["kind"] != "finally"
        await trio.sleep(step["seconds"])
        if step["failures"] and self.tries[name] <= step["failures"]:
            if step["kind"] == "soft":
                return NodeResult(node=TRY.name, status="failed")
            raise Boom(name)
        if not self.store.dead and step["kind"] != "finally":
            self.effects[name] += 1
            self.names_by_key[ctx.idempotency_key] = name
        await trio.sleep(self.rng.choice([0, 0, 1]))
        return NodeResult(node=TRY.name, status="success", output=name) if step["kind"] == "soft" else name

    async def main(self, plan):
        # What branches leave in the plan's variables, losers too, must be the same on every resume.
        seen = set()
        result = await self.run(seen, self.program, plan)
        last = {"kind": "do", "name": "last", "seconds": 0, "failures": 1, "seen": sorted(seen)}
        return result, await plan.invoke(WORK, last), sorted(seen)

    async def run(self, seen, node, plan):
        result = await self.call(seen, node, plan)
        if not node["children"]:
            seen.add(node["name"])
        return result

    async def call(self, seen, node, plan):
        branches = [partial(self.run, seen, child) for child in node["children"]]
        step = node | {"children": []}
        one = Graph("one").node("a", WORK, [], lambda step, _: step)
        match node["kind"]:
            case "do" | "step asks":
                return await plan.invoke(WORK, step)
            case "soft":
                return (await plan.invoke(TRY, step)).status
            case "graph":
                other = step | {"name": step["name"] + "b", "kind": "step asks", "failures": 0}
                return dict(await plan.run(one.node("b", WORK, [], lambda *_: other), step))
            case "plan asks":
                return await plan.ask(node["name"], type=int, timeout=node["seconds"] * 10 or None)
            case "receive":
                return ["message", await plan.receive("news", int, timeout=node["seconds"] * 10 or None)]
            case "sleep":
                return await plan.sleep(node["seconds"])
            case "then":
                return [await branch(plan) for branch in branches]
            case "gather":
                return list(await plan.gather(*branches))
            case "map":
                return await plan.map(lambda plan, n: branches[n](plan), range(len(branches)), node["count"])
            case "race":
                return await plan.race(*branches)
            case "first":
                return await plan.first(node["count"], *branches)
            case "timeout":
                with suppress(StepTimeoutError):
                    return await plan.timeout(node["seconds"] * 3 + 0.5, branches[0])
                return "too late"
            case "plan":
                return await plan.plan(branches[0])
            case "catch":
                try:
                    return await branches[0](plan)
                except (Boom, StepTimeoutError) as error:
                    return [str(error), await branches[1](plan)]
            case "undo":
                try:
                    return await branches[0](plan)
                except Boom:
                    await plan.cleanup(one, step | {"failures": 0}, timeout=100)
                    raise
            case "finally":
                try:
                    return await branches[0](plan)
                finally:
                    await plan.cleanup(tidy, step | {"failures": 0}, timeout=100)

    async def attempt(self):
        store = self.store
        store.dead, store.scope = False, trio.CancelScope()
        worker = define_worker("FUZZ", nodes={WORK: self.work, TRY: self.work})
        async with Runtime(workers=[worker]) as runtime:
            with trio.fail_after(10_000), store.scope:
                try:
                    return await runtime.plan(self.main, checkpoint=self.checkpoint)
                except (Boom, StepTimeoutError, RunPausedError, UnknownOutcomeError) as error:
                    return error
                except CheckpointError:
                    if not store.dead:
                        raise

    async def resolve(self, outcome):
        if isinstance(outcome, UnknownOutcomeError):
            for step in outcome.steps:
                if (name := self.names_by_key.get(step.id)) is None:
                    await self.checkpoint.retry(step.id)
                else:
                    soft = NodeResult(node=TRY.name, status="success", output=name)
                    await self.checkpoint.settle(step.id, soft if step.node == TRY.name else name)
        elif isinstance(outcome, RunPausedError):
            listed = {question.id for question in (await self.checkpoint.inspect()).questions}
            assert listed >= {question.id for question in outcome.questions}
            if outcome.wake_at is not None and self.rng.random() < 0.5:
                return await trio.sleep(max(outcome.wake_at - time.time(), 0) + 0.01)
            for question in outcome.questions[:2]:
                with suppress(CheckpointError):  # its time has just run out
                    await self.checkpoint.answer(question.id, self.rng.randrange(100))
            for topic in outcome.topics:
                await self.checkpoint.send(topic, next(self.sent))

    async def check(self):
        last = None
        for _ in range(200):
            tries = self.tries.total()
            outcome = await self.attempt()
            died, self.store.dead = self.store.dead, False
            assert max(self.effects.values(), default=0) <= 1, self.effects
            stored = {step.id: step.status for step in (await self.checkpoint.inspect()).steps}
            assert {stored[key] for key in self.names_by_key} <= {"succeeded", "unknown"}
            if died:
                continue
            if self.store.status == "finished":
                return await self.check_finished(outcome)
            final = isinstance(outcome, Boom | StepTimeoutError) and tries == self.tries.total()
            if final and str(outcome) == last:
                return None
            last = str(outcome) if final else None
            dying, self.store.die_at = self.store.die_at, set()
            await self.resolve(outcome)
            self.store.die_at = dying
        raise AssertionError("The run never came to an end.")

    async def check_finished(self, result):
        tries, self.store.die_at = self.tries.total(), set()
        assert await self.attempt() == result
        assert self.tries.total() == tries
        received = Counter(messages_in(result[0]))
        assert max(received.values(), default=0) <= 1, received


tidy = Graph("tidy").node("a", WORK, [], lambda step, _: step, idempotent=True)


def messages_in(value):
    if isinstance(value, list) and value[:1] == ["message"]:
        yield value[1]
    elif isinstance(value, list):
        for item in value:
            yield from messages_in(item)


def run_case(program, seed, die_at):
    """Give the number of writes. `seed` also picks the order in which trio runs its tasks."""
    world, clock = World(program, seed), trio.testing.MockClock(autojump_threshold=0)
    world.store.die_at = die_at
    with (
        mock.patch("time.time", lambda: 1e6 + clock.current_time()),
        mock.patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True),
        mock.patch("trio._core._run._r", random.Random(seed)),
    ):
        try:
            trio.run(world.check, clock=clock)
        except BaseException as error:
            error.add_note(f"seed {seed}, dying at {die_at}")
            raise
    return world.store.writes


def program_of(seed):
    return make_program(random.Random(seed), itertools.count(), 3 if seed % 3 == 0 else 2)


def check_program(seed):
    """Run one program undisturbed, then once for each of its writes. Give the number of cases."""
    program, rng = program_of(seed), random.Random(seed)
    writes = run_case(program, seed, set())
    for write in range(1, writes + 1):
        run_case(program, seed, {write, write + rng.randint(1, 20)})
    return writes + 1


if __name__ == "__main__":
    cases, first = 0, int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for seed in itertools.count(first):
        cases += check_program(seed)
        if cases >= int(sys.argv[1]):
            break
    print(f"{cases} cases of {seed + 1 - first} programs passed")
