"""Random graphs under random trouble: the promise holds, and the record matches what handlers did."""

import math
from dataclasses import dataclass

import anyio
from hypothesis import given, settings
from hypothesis import strategies as st

from ditto_trio import Graph, Loop, Retry, RunRecord, RunStoppedError, RuntimeClosedError, StopSignal
from tests.support.lab import DO, background, graph_of, lab, lab_worker

ENOUGH = math.inf


@dataclass
class Shape:
    needs: list
    turns: int
    behaviour: str
    grace: float | None


@st.composite
def shapes(draw):
    return [
        Shape(
            needs=draw(st.lists(st.integers(0, index - 1), max_size=3, unique=True)) if index else [],
            turns=draw(st.integers(0, 4)),
            behaviour=draw(st.sampled_from(["ok"] * 5 + ["fail", "flaky", "skip", "nest", "messy"])),
            grace=draw(st.sampled_from([None, None, 0, ENOUGH])),
        )
        for index in range(draw(st.integers(1, 10)))
    ]


troubles = st.lists(
    st.tuples(st.integers(0, 12), st.sampled_from(["cancel", "stop", "stop now", "close", "close now"])),
    max_size=3,
)
options = st.fixed_dictionaries(
    {
        "concurrency": st.sampled_from([None, 1, 2]),
        "cancel_grace": st.sampled_from([0, ENOUGH]),
        "error_grace": st.sampled_from([0, ENOUGH]),
    }
)


class Boom(Exception):
    pass


class Witness:
    """Builds the graph, and notes what its handlers really do."""

    def __init__(self, shapes):
        self.shapes = shapes
        self.outcomes = {}
        self.attempts = {}
        self.violations = []
        self.forbidden = False
        self.called = False
        self.graph = Graph("random")
        for index, shape in enumerate(shapes):
            self.graph = self.graph.node(
                str(index),
                DO,
                [str(need) for need in shape.needs],
                lambda *_: self.handle,
                when=lambda *_, shape=shape: shape.behaviour != "skip",
                cancel_grace=shape.grace,
                retry=Retry(attempts=2) if shape.behaviour == "flaky" else None,
            )

    async def handle(self, ctx):
        run, id = key = ctx.execution.run_id, ctx.execution.node_id
        shape = self.shapes[int(id)]
        attempt = self.attempts[key] = self.attempts.get(key, 0) + 1
        if self.forbidden:
            self.violations.append(f"{id} started after the run was told to stop")
        if attempt > (2 if shape.behaviour == "flaky" else 1):
            self.violations.append(f"{id} ran twice")
        if any(self.outcomes.get((run, str(need))) != "succeeded" for need in shape.needs):
            self.violations.append(f"{id} ran before its dependencies")

        async def take_turns(ctx):
            for _ in range(shape.turns):
                await anyio.lowlevel.checkpoint()

        self.outcomes[key] = "running"
        try:
            if shape.behaviour == "nest":
                await ctx.run(graph_of("inner", x=take_turns, y=take_turns), None)
            await take_turns(ctx)
        except anyio.get_cancelled_exc_class():
            self.outcomes[key] = "failed" if shape.behaviour == "messy" else "cancelled"
            if shape.behaviour == "messy":
                raise Boom from None
            raise
        if shape.behaviour == "fail" or (shape.behaviour == "flaky" and attempt == 1):
            self.outcomes[key] = "failed"
            self.forbidden |= shape.behaviour == "fail"
            raise Boom
        self.outcomes[key] = "succeeded"
        return id


async def scenario(shapes, troubles, options, kind, capacity, native):
    witness, record, signal, disposed = Witness(shapes), RunRecord(), StopSignal(), []
    graph, tasks_before = witness.graph, len(anyio.get_running_tasks())

    async def twice(plan):
        return [await plan.run(graph, None) for _ in range(2)]

    async def call():
        witness.called = True
        try:
            return await {
                "run": lambda **given: runtime.run(graph, None, **given),
                "plan": lambda **given: runtime.plan(twice, **given),
                "loop": lambda **given: runtime.loop(
                    Loop(graph=graph, bind=str, update=lambda n, _: n + 1, done=lambda n, _: n == 2),
                    0,
                    **given,
                ),
            }[kind](record=record, signal=signal, wait_for_worker=ENOUGH, **options)
        finally:
            assert "running" not in witness.outcomes.values()

    async def streamed():
        async with runtime.stream(call, buffer=2) as events:
            [event async for event in events]
        return events.result

    worker = lab_worker(concurrency=capacity, dispose=lambda _: disposed.append({*witness.outcomes.values()}))
    async with lab(concurrency=capacity) as runtime:
        await runtime.register(worker)
        replicas = list(runtime._engine.router.replicas.values())
        is_streamed = len(shapes) % 3 == 0
        async with (
            anyio.create_task_group() as group,
            background(streamed if is_streamed else call, native=native) as job,
        ):
            await anyio.lowlevel.checkpoint()
            for turns, trouble in troubles:
                for _ in range(turns):
                    await anyio.lowlevel.checkpoint()
                if trouble == "cancel":
                    job.cancel()
                    witness.forbidden |= not is_streamed  # a stream's work hears of it when the reader leaves
                elif trouble.startswith("stop"):
                    signal.stop(0 if trouble == "stop now" else ENOUGH)
                    witness.forbidden = True
                else:
                    group.start_soon(runtime.close, 0 if trouble == "close now" else ENOUGH)

    assert witness.violations == []
    assert [replica.active for replica in replicas] == [0, 0]
    assert len(anyio.get_running_tasks()) == tasks_before
    assert len(disposed) == 1 and "running" not in disposed[0]
    for run in (run for run in record.graphs if run.parent is None):
        for id, step in run.steps.items():
            really = witness.outcomes.get((run.run_id, id))
            assert step.status == really or (really is None and step.status in ("not_started", "skipped"))
            assert step.attempts == witness.attempts.get((run.run_id, id), 0)
    every_status = {step.status for run in record.graphs for step in run.steps.values()}
    assert "running" not in every_status
    if not witness.called:
        assert witness.outcomes == {} and job.result is None
    elif job.error is not None:
        expected = {Boom: ["error"], RunStoppedError: ["stopped", "shutdown"], RuntimeClosedError: [None]}
        assert record.stop_reason in expected[type(job.error)], repr(job.error)
    elif not job.cancelled:
        assert every_status <= {"succeeded", "skipped"} and record.stop_reason is None
        assert sum(run.parent is None for run in record.graphs) == (1 if kind == "run" else 2)


@settings(max_examples=600)
@given(
    st.random_module(),
    st.sampled_from([("trio", False), ("asyncio", False), ("asyncio", True)]),
    shapes(),
    troubles,
    options,
    st.sampled_from(["run", "loop", "plan"]),
    st.sampled_from([None, 1]),
)
def test_nothing_leaks_and_the_record_is_true(_, flavour, shapes, troubles, options, kind, capacity):
    backend, native = flavour
    anyio.run(scenario, shapes, troubles, options, kind, capacity, native, backend=backend)
