import hashlib
from functools import partial

import anyio
import pytest

from ditto_trio import (
    ContractError,
    LoopLimitError,
    Message,
    PermissionDeniedError,
    Reference,
    RunRecord,
    Runtime,
    create_context_worker,
    create_interaction_worker,
    to_json,
)
from ditto_trio.flows import run_mcp_flow, run_rag_flow, run_skill_flow, run_tool_call_flow
from ditto_trio.sandbox import SandboxPolicy
from ditto_trio.workers import context
from ditto_trio.workers.context import Context, ContextItem, ContextScope
from ditto_trio.workers.interaction import ToolResult, tool
from tests.support.flows import EVERYTHING, call

pytestmark = pytest.mark.anyio

NOTE = ContextItem(id="note", content="Be kind")
BEFORE = Context(items=(NOTE,))
SCOPE = ContextScope(session_id="s")
SHOUT = call("a", "shout", text="hi")


class Server:
    async def list_tools(self, cursor):
        return {"tools": [{"name": "shout", "inputSchema": {"type": "object"}}]}

    async def call_tool(self, name, arguments):
        return ToolResult(content=arguments["text"].upper(), metadata={"took": 3, "callId": "forged"})


@tool
async def shout(text: str) -> str:
    return text.upper()


async def resolve(reference, ctx):
    return f"The text of {reference.uri}"


async def retrieve(input, ctx):
    await anyio.lowlevel.checkpoint()
    asked = [input.query, input.strategy.corpus, input.strategy.options]
    return [ContextItem(id="best", content=asked), *input.context.items]


def flows_runtime(sandbox=EVERYTHING):
    workers = [
        create_context_worker(rag=retrieve, resolver=resolve, store=context.InMemoryContextStore()),
        create_interaction_worker(tools=[shout], mcp={"one": Server(), "two": Server()}),
    ]
    return Runtime(sandbox=sandbox, workers=workers)


def contents(result):
    return [item.content for item in result.context.items]


async def test_rag_selects_with_the_workers_strategy():
    async with flows_runtime() as runtime:
        found = await run_rag_flow(runtime, "why", context=BEFORE, corpus="docs", strategy_options={"k": 1})
        best = await run_rag_flow(runtime, "why", context=BEFORE, limit=1)
    assert contents(found) == [["why", "docs", {"k": 1}], "Be kind"]
    assert (best.output.selected_item_ids, best.context) == (("best",), best.output.context)


async def test_a_skill_is_loaded_and_merged_only_if_there_is_a_context():
    skill, record = [Reference(uri="skill://tea")], RunRecord()
    async with flows_runtime() as runtime:
        alone = await run_skill_flow(runtime, skill, resolve_references=True, record=record)
        merged = await run_skill_flow(runtime, skill, resolve_references=True, context=BEFORE)
    assert (contents(alone), record.steps["update"].status) == (["The text of skill://tea"], "skipped")
    assert contents(merged) == ["Be kind", "The text of skill://tea"]
    assert merged.output == alone.context


async def test_a_tools_observation_joins_the_context_under_the_id_that_typescript_gives_it():
    async with flows_runtime() as runtime:
        done = await run_tool_call_flow(runtime, SHOUT, context=BEFORE)
    assert (done.output.content, done.observation.message.content) == ("HI", "HI")
    hashed = (
        b'["a",{"callId":"a","source":"shout","status":"success",'
        b'"message":{"role":"tool","name":"shout","content":"HI"}}]'
    )
    assert [item.id for item in done.context.items] == [
        "note",
        f"observation:{hashlib.sha256(hashed).hexdigest()}",
    ]


async def test_a_failed_call_is_observed_and_answers_the_models_request():
    bad = call("a", "shout", text=1)
    asked = Message(role="assistant", content="", metadata={"actionRequests": [to_json(bad)]})
    async with flows_runtime() as runtime:
        loaded = await run_skill_flow(runtime, [asked])
        done = await run_tool_call_flow(runtime, bad, context=loaded.context)
    assert done.context.items[1].metadata["errorCode"] == "INVALID_ARGUMENTS"
    answer = context.to_messages(done.context)[1]
    assert (answer.role, answer.metadata["actionRequestId"]) == ("tool", "a")


async def test_mcp_discovery_leaves_the_context_alone_and_a_call_adds_to_it():
    async with flows_runtime() as runtime:
        everywhere = await run_mcp_flow(runtime, context=BEFORE)
        second = await run_mcp_flow(runtime, "two")
        done = await run_mcp_flow(runtime, "two", SHOUT, context=BEFORE)
    assert [capability.server for capability in everywhere.output] == ["one", "two"]
    assert (everywhere.context, everywhere.observation, second.output) == (
        BEFORE,
        None,
        everywhere.output[1:],
    )
    assert (done.output.source, contents(done)) == ("two:shout", ["Be kind", "HI"])
    assert done.context.items[1].metadata.items() >= {("took", 3), ("callId", "a")}


async def test_every_flow_works_on_a_stored_context():
    async with flows_runtime() as runtime:
        await runtime.invoke(context.LOAD, context.LoadInput(sources=[], scope=SCOPE))
        await run_skill_flow(runtime, [NOTE], context=SCOPE)
        await run_tool_call_flow(runtime, SHOUT, context=SCOPE)
        await run_mcp_flow(runtime, "one", call("b", "shout", text="ho"), context=SCOPE)
        assert contents(await run_rag_flow(runtime, "why", context=SCOPE))[1:] == ["Be kind", "HI", "HO"]
        assert contents(await run_mcp_flow(runtime, context=SCOPE)) == ["Be kind", "HI", "HO"]


async def test_a_wrong_context_is_refused_before_the_tool_runs_and_a_denial_raises():
    record = RunRecord()
    async with flows_runtime(SandboxPolicy()) as runtime:
        with pytest.raises(ContractError, match="Context or a ContextScope"):
            await run_tool_call_flow(runtime, SHOUT, context=[NOTE], record=record)
        with pytest.raises(PermissionDeniedError):
            await run_tool_call_flow(runtime, SHOUT)
    assert record.graphs == []


FLOWS = {
    "rag": (partial(run_rag_flow, query="why"), ["select"]),
    "skill": (partial(run_skill_flow, sources=[NOTE], context=BEFORE), ["load", "update"]),
    "tool": (partial(run_tool_call_flow, call=SHOUT), ["act", "observe", "update"]),
    "mcp": (partial(run_mcp_flow, server="one", call=SHOUT), ["act", "observe", "update"]),
}


@pytest.mark.parametrize(("flow", "steps"), FLOWS.values(), ids=FLOWS)
async def test_a_flow_counts_once_in_a_plan_and_can_be_streamed_through_a_drain(flow, steps):
    async def twice(plan):
        runtime.request_close()
        await flow(plan)
        await flow(plan)

    ended = []
    async with flows_runtime() as runtime:
        with pytest.raises(LoopLimitError):
            async with runtime.stream(partial(runtime.plan, twice, max_graphs=1)) as events:
                async for event in events:
                    ended += [event.step_id] if event.status == "succeeded" else []
    assert ended == steps
