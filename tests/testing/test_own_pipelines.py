"""The project's examples and flows pass the check that it offers to others."""

import os
import runpy
import signal
from functools import partial

import anyio
import pytest

from ditto_trio import Reference, Runtime, create_context_worker, create_interaction_worker
from ditto_trio.flows import (
    Conversation,
    run_mcp_flow,
    run_rag_flow,
    run_react_flow,
    run_skill_flow,
    run_tool_call_flow,
)
from ditto_trio.testing import ScriptedProvider, check_cancellation
from ditto_trio.workers import context
from ditto_trio.workers.interaction import ToolResult, tool
from tests.support.docs import ROOT
from tests.support.flows import EVERYTHING, agent_runtime, call, statuses

pytestmark = pytest.mark.anyio


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def steps_in(names):
    return {name.split(" as it ends")[0] for name in names if " as it ends" in name}


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("barge_in", "turn/book"),
        ("branching", "refund/reply"),
        ("custom_worker", "SITE.VISIT > inside/count"),
        ("partial_failure", "quotes/south"),
        ("race", "MIRROR.FETCH"),
        ("sequence_and_batch", "measure/count #4"),
    ],
)
async def test_small_example_is_safe_to_cancel(name, step):
    assert step in steps_in(await check_cancellation(example(name)["main"]))


async def test_compensation_example_leaves_no_charge_wherever_it_is_cancelled():
    shop, books = example("compensation"), {}
    worker = shop["define_worker"]("SHOP", nodes=shop["nodes"], resources=lambda: books)

    async def scenario():
        async with Runtime(workers=[worker]) as runtime:
            try:
                await runtime.plan(shop["place"], "order 17")
            except LookupError:
                return

    names = await check_cancellation(scenario, invariant=lambda: not books)
    assert {"fulfil/charge", "fulfil/charge #2", "fulfil/ship", "undo/refund"} == steps_in(names)


@pytest.mark.parametrize(("name", "anyio_backend"), [("embed_trio", "trio"), ("embed_asyncio", "asyncio")])
async def test_embedding_example_is_safe_to_cancel(name, anyio_backend):
    before = signal.getsignal(signal.SIGTERM)
    try:
        assert await check_cancellation(example(name)["main"], max_points=6)
    finally:
        signal.signal(signal.SIGTERM, before)


async def test_ask_docs_is_safe_to_cancel(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # Ctrl-C stays pytest's
    for name in [name for name in os.environ if name.startswith("DITTO_")]:
        monkeypatch.delenv(name)
    (tmp_path / "guide.md").write_text("# Failure\n\nRunning steps finish.\n")
    names = await check_cancellation(partial(example("ask_docs")["main"], tmp_path, "Do steps finish?"))
    assert steps_in(names) == {"DOCS.LIST", "index/read", "index/write", "find/search", "find/select"}


class Server:
    async def list_tools(self, cursor):
        await anyio.lowlevel.checkpoint()
        return {"tools": [{"name": "shout", "inputSchema": {"type": "object"}}]}

    async def call_tool(self, name, arguments):
        return ToolResult(content=await shout_slowly(**arguments))


async def shout_slowly(text):
    await anyio.lowlevel.checkpoint()
    return text.upper()


@tool
async def shout(text: str) -> str:
    return await shout_slowly(text)


async def retrieve(input, ctx):
    return [context.ContextItem(id="best", content=await shout_slowly(input.query))]


async def resolve(reference, ctx):
    return await shout_slowly(reference.uri)


SCOPE = context.ContextScope(session_id="s")
SHOUT = call("a", "shout", text="hi")


@pytest.mark.parametrize(
    ("flow", "last_step", "added"),
    [
        (partial(run_rag_flow, query="why"), "rag/select", []),
        (
            partial(run_skill_flow, sources=[Reference(uri="skill://tea")], resolve_references=True),
            "skill/update",
            ["SKILL://TEA"],
        ),
        (partial(run_tool_call_flow, call=SHOUT), "tool_call/update", ["HI"]),
        (partial(run_mcp_flow, server="one", call=SHOUT), "mcp_call/update", ["HI"]),
        (run_mcp_flow, "mcp_discovery/act", []),
    ],
)
async def test_cancelled_flow_changes_a_stored_context_wholly_or_not_at_all(flow, last_step, added):
    store, seen = None, set()

    def runtime():
        workers = [
            create_context_worker(rag=retrieve, resolver=resolve, store=store),
            create_interaction_worker(tools=[shout], mcp={"one": Server()}),
        ]
        return Runtime(sandbox=EVERYTHING, workers=workers)

    async def scenario():
        async with runtime() as opened:
            await flow(opened, context=SCOPE)

    async def start_afresh():
        nonlocal store
        store = context.InMemoryContextStore()
        async with runtime() as opened:
            note = context.ContextItem(id="note", content="Be kind")
            await opened.invoke(context.LOAD, context.LoadInput(scope=SCOPE, sources=[note]))

    async def look():
        async with runtime() as opened:
            stored = await opened.invoke(context.LOAD, context.LoadInput(scope=SCOPE))
        seen.add(tuple(item.content for item in stored.items))
        await start_afresh()

    await start_afresh()
    assert last_step in steps_in(await check_cancellation(scenario, invariant=look))
    assert seen == {("Be kind",), ("Be kind", *added)}


async def test_cancelled_agent_keeps_a_history_that_is_true():
    history, booked = None, set()

    @tool
    async def book(id: str) -> str:
        await anyio.lowlevel.checkpoint()
        booked.add(id)
        return "booked"

    async def scenario():
        nonlocal history
        history = Conversation()
        booked.clear()
        model = ScriptedProvider(["Well", *(call(id, "book", id=id) for id in "ab")], ["All ", "done."])
        async with agent_runtime(model, [book]) as runtime:
            await run_react_flow(runtime, "Book two", tools=[book], history=history)

    def history_is_true():
        assert {id for id, status in statuses(history).items() if status == "success"} == booked

    names = await check_cancellation(scenario, invariant=history_is_true)
    assert {"react.sample/sample #2", "react.actions/a", "react.actions/b"} <= steps_in(names)
