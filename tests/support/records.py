"""Records for the tests of reports: a stored one with fixed times, and ways to make real ones."""

from contextlib import suppress
from pathlib import Path

import anyio

from ditto_trio import Graph, RunRecord, Usage
from ditto_trio.report import load_record
from tests.support.lab import DO, gives, graph_of, lab, raises, step

TRIP = Path(__file__).parents[1] / "report" / "fixtures" / "run-v1.json"
AGENTS = TRIP.with_name("agents-v1.json")
SECRETS = ("secret-input", "secret-output", "secret-message")


def trip():
    """Give a run of the timeline example, in which one branch failed, two drained and one was cancelled."""
    return load_record(TRIP.read_bytes())


async def record_of(graph, record=None, **options):
    record = record or RunRecord()
    async with lab() as runtime:
        with suppress(LookupError):
            await runtime.run(graph, None, record=record, **options)
    return record


def troubled_graph():
    """Give a graph with a step for each way to end when a sibling fails. Run it with `error_grace=0`."""
    drainer_began, hanger_began = anyio.Event(), anyio.Event()

    async def fail(ctx):
        await drainer_began.wait()
        await hanger_began.wait()
        raise LookupError("secret-message")

    async def drain(ctx):
        drainer_began.set()
        while not ctx.signal.stopped:  # noqa: ASYNC110 (a signal can only be polled)
            await anyio.sleep(0.001)
        await anyio.sleep(0.001)

    async def hang(ctx):
        hanger_began.set()
        await anyio.sleep_forever()

    return graph_of(
        first=gives("secret-output"),
        unwanted=step(gives(None), when=lambda *_: False),
        bad=step(fail, "first"),
        slow=step(drain, "first", cancel_grace=100),
        endless=step(hang, "first"),
        last=step(gives(None), "bad", "slow"),
    )


async def record_with_secrets():
    async def leak(ctx):
        raise LookupError("secret-message")

    class Input:
        def __repr__(self):
            return "secret-input"

        async def __call__(self, ctx):
            return {"key": "secret-output"}

    return await record_of(graph_of(a=Input(), b=step(leak, "a")))


def agents():
    """Give a run in which an agent asked a sub-agent, which failed, and then failed itself in a tool."""
    return load_record(AGENTS.read_bytes())


async def record_of_agents(rounds=1, **runtime_options):
    """Run plans that are named and labelled as those of agents are."""

    class Reply:
        usage = Usage(input_tokens=30, output_tokens=5)

    async def act(plan, **steps):
        graph = Graph("tools")
        for number, (label, fn) in enumerate(steps.items()):
            graph = graph.node(f"call_{number}", DO, [], lambda *_, fn=fn: fn, label=label)
        await plan.run(graph, None)

    async def researcher(plan):
        await act(plan, model=gives(Reply))
        await act(plan, search=raises(KeyError("no hits")))

    async def support(plan):
        for _ in range(rounds):
            await act(plan, model=gives(Reply))
            await act(plan, look_up=gives(1), stock=gives(2))
        with suppress(KeyError):
            await plan.plan(researcher, name="agent researcher")
        await act(plan, refund=raises(IndexError("no such order")))

    record = RunRecord()
    async with lab(**runtime_options) as runtime:
        with suppress(IndexError):
            await runtime.plan(support, name="agent support", record=record, max_graphs=10_000)
    return record
