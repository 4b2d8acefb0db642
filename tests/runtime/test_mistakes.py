"""Common slips get an error that says what to write instead."""

import inspect

import pytest

from ditto_trio import DittoError, Runtime, define_worker
from tests.support.lab import DO, gives, graph_of, lab, lab_worker

pytestmark = pytest.mark.anyio

GRAPH = graph_of(a=gives(1))


async def yields(input, ctx):
    yield input


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        (lambda runtime: runtime.stream(runtime.run(GRAPH, None)), r"stream\(fn, x\), not a coroutine"),
        (lambda runtime: runtime.plan(GRAPH, None), r"plan\(fn, x\), not a Graph"),
        (lambda runtime: runtime.loop(GRAPH, None), "takes a Loop"),
        (lambda runtime: runtime.invoke({"text": "hi"}, DO), "a node and then its input"),
        (lambda runtime: runtime.run(GRAPH, None, workers=[lab_worker()]), "pins steps"),
        (lambda runtime: runtime.plan(print, workers=["lab"]), "pins steps"),
        (lambda runtime: runtime.plan(lambda plan: plan.run(GRAPH, None, concurrency=0)), "from 1 up"),
        (lambda runtime: runtime.subscribe(print, "ping"), "and then a function"),
        (lambda runtime: runtime.register(lab_worker(), services={}), "create_runtime_services"),
        (lambda _: Runtime(workers=lab_worker()), "must be a list"),
        (lambda _: Runtime(config="ditto.yaml"), "load_config"),
        (lambda _: Runtime(providers=[object()]), "must be a mapping"),
        (lambda _: define_worker("A", nodes=[print]), "must be a mapping"),
        (lambda _: define_worker("A", nodes={"A.X": yields}), "ctx.report"),
    ],
)
async def test_slip_is_refused_with_advice(slip, advice):
    async with lab() as runtime:
        with pytest.raises(DittoError, match=advice):
            if inspect.isawaitable(pending := slip(runtime)):
                await pending


@pytest.mark.parametrize("bind", [lambda input: input, lambda _, outputs: outputs["a"]])
async def test_slip_in_a_bind_names_the_step_and_what_it_is_given(bind):
    async with lab() as runtime:
        with pytest.raises((TypeError, KeyError), match=r"Step 'b'.*dependencies only: \[\]"):
            await runtime.run(GRAPH.node("b", DO, [], bind), None)
