import json
from dataclasses import replace

import anyio
import pytest

from ditto_trio import Message, ToolCall, create_context_worker
from ditto_trio.checkpoints import Checkpoint, CheckpointError, RunPausedError, UnknownOutcomeError
from ditto_trio.flows import (
    Conversation,
    run_mcp_flow,
    run_rag_flow,
    run_react_flow,
    run_skill_flow,
    run_tool_call_flow,
)
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.context import ContextItem
from ditto_trio.workers.infer import InferError
from ditto_trio.workers.interaction import ToolResult, ask_for_approval, tool
from tests.support.flows import agent_runtime, call, contents, statuses

pytestmark = pytest.mark.anyio


class Shop:
    """Tools, an MCP server and a retriever that note their effects, and flows that share one checkpoint."""

    def __init__(self, store):
        self.checkpoint = Checkpoint(store, "chat")
        self.effects = []
        self.scope = anyio.CancelScope()

        @tool
        async def note(text: str) -> str:
            self.effects.append(text)
            if text == "crash":
                self.scope.cancel()
                await anyio.sleep_forever()
            return "Noted."

        @tool(requires_approval=True)
        async def refund(amount: int) -> str:
            self.effects.append(amount)
            return "Refunded."

        self.tools = [note, refund]

    async def list_tools(self, cursor):
        self.effects.append("listed")
        return {"tools": [{"name": "ping", "inputSchema": {"type": "object"}}]}

    async def call_tool(self, name, arguments):
        self.effects.append(name)
        return ToolResult(content="pong")

    async def retrieve(self, input, ctx):
        self.effects.append("retrieved")
        return [ContextItem(id="best", content="Tea")]

    async def flow(self, flow, *args, model=None, **options):
        workers = [create_context_worker(rag=self.retrieve)]
        async with agent_runtime(
            model or ScriptedProvider(),
            self.tools,
            workers=workers,
            mcp={"s": self},
            approver=ask_for_approval,
        ) as runtime:
            return await flow(runtime, *args, checkpoint=self.checkpoint, **options)

    async def react(self, *replies, prompt="Help", **options):
        self.model = ScriptedProvider(*replies)
        return await self.flow(run_react_flow, prompt, model=self.model, tools=self.tools, **options)


@pytest.fixture
async def shop(store):
    return Shop(store)


@pytest.mark.parametrize(
    ("flow", "args"),
    [
        (run_rag_flow, ["why"]),
        (run_skill_flow, [[ContextItem(id="skill", content="Be kind")]]),
        (run_tool_call_flow, [call("1", "note", text="hi")]),
        (run_mcp_flow, ["s"]),
        (run_mcp_flow, ["s", call("1", "ping")]),
    ],
)
async def test_a_finished_flow_gives_an_equal_result_with_no_new_effect(shop, flow, args):
    first = await shop.flow(flow, *args)
    shop.effects.clear()
    assert (await shop.flow(flow, *args), shop.effects) == (first, [])
    assert (await shop.checkpoint.inspect()).info.status == "finished"


async def test_a_finished_agent_gives_its_result_and_history_without_the_model(shop):
    histories = Conversation(), Conversation()
    first = await shop.react(call("1", "note", text="hi"), "Done.", history=histories[0])
    assert await shop.react(history=histories[1]) == first
    assert (histories[0], shop.effects, shop.model.requests) == (histories[1], ["hi"], [])
    with pytest.raises(CheckpointError, match="another input"):
        await shop.react(prompt="Something else")


async def test_several_approvals_get_an_id_each_and_finished_siblings_do_not_run_again(shop):
    history = Conversation()
    calls = [call("1", "refund", amount=5), call("2", "note", text="hi"), call("3", "refund", amount=500)]
    with pytest.raises(RunPausedError) as raised:
        await shop.react(calls, history=history)
    assert (shop.effects, statuses(history)) == (["hi"], {"1": "paused", "2": "success", "3": "paused"})
    for question in raised.value.questions:
        await shop.checkpoint.answer(question.id, question.content["call"]["arguments"]["amount"] < 100)

    history = Conversation.from_json(json.loads(json.dumps(history.to_json())))
    assert (await shop.react("Done.", history=history)).text == "Done."
    assert (shop.effects, statuses(history)) == (["hi", 5], {"1": "success", "2": "success", "3": "failed"})
    assert [message.role for message in history.messages] == ["user", "assistant", *["tool"] * 3, "assistant"]
    assert list(shop.model.requests[0].messages) == list(history.messages[:-1])


@pytest.mark.parametrize(("answer", "effects"), [(True, [5]), ("yes", []), (1, [])])
async def test_only_true_approves_a_call(shop, answer, effects):
    refund = ToolCall(id="1", name="refund", arguments={"amount": 5})
    with pytest.raises(RunPausedError) as raised:
        await shop.flow(run_tool_call_flow, refund)
    await shop.checkpoint.answer(raised.value.questions[0].id, answer)
    await shop.flow(run_tool_call_flow, refund)
    assert shop.effects == effects


async def test_an_agent_whose_model_failed_goes_on_from_that_call(shop):
    failed = await shop.react(call("1", "note", text="hi"), InferError("Down.", code="PROVIDER_UNAVAILABLE"))
    assert (failed.status, (await shop.checkpoint.inspect()).info.status) == ("partial", "failed")
    assert ((await shop.react("Done.")).status, shop.effects) == ("completed", ["hi"])


async def test_an_agent_that_reached_its_limit_goes_on_under_a_higher_one(shop):
    assert (await shop.react(call("1", "note", text="hi"), max_steps=1)).stop_reason == "max_steps"
    assert ((await shop.react("Done.", max_steps=2)).text, shop.effects) == ("Done.", ["hi"])


async def test_a_tool_that_was_cut_short_is_settled_with_a_result(shop):
    with shop.scope:
        await shop.react(call("1", "note", text="crash"))
    with pytest.raises(UnknownOutcomeError) as raised:
        await shop.react()
    found = {"callId": "1", "source": "note", "status": "success", "content": "It was noted."}
    await shop.checkpoint.settle(raised.value.steps[0].id, found)
    assert ((await shop.react("Done.")).text, shop.effects) == ("Done.", ["crash"])
    assert shop.model.requests[0].messages[-1].content == "It was noted."


async def test_a_flow_inside_a_durable_plan_pauses_and_resumes_with_it(shop):
    async def plan(plan):
        await run_tool_call_flow(plan, call("0", "note", text="first"))
        return (await run_react_flow(plan, "Help", tools=shop.tools)).text

    async def attempt(*replies):
        return await shop.flow(
            lambda runtime, **kw: runtime.plan(plan, **kw), model=ScriptedProvider(*replies)
        )

    with pytest.raises(RunPausedError) as raised:
        await attempt(call("1", "refund", amount=5))
    await shop.checkpoint.answer(raised.value.questions[0].id, True)
    assert (await attempt("Done."), shop.effects) == ("Done.", ["first", 5])


async def approve(shop, answer, *replies, **options):
    with pytest.raises(RunPausedError) as raised:
        await shop.react(*replies, call("1", "refund", amount=5), **options)
    await shop.checkpoint.answer(raised.value.questions[0].id, answer)


async def test_a_paused_flow_resumes_with_other_instructions_tools_and_history(shop):
    history = Conversation([Message(role="user", content="Hi"), Message(role="assistant", content="Hello")])
    await approve(shop, True, call("0", "note", text="hi"), system="It is Monday.", history=history)
    shop.tools = [replace(shop.tools[1], description="Pay back.")]
    history = Conversation(history.messages[2:])
    assert (await shop.react("Done.", system="It is Tuesday.", history=history)).text == "Done."
    assert (shop.effects, contents(history)) == (["hi", 5], ["Help", "", "Noted.", "", "Refunded.", "Done."])


async def test_a_denial_stands_when_the_tool_no_longer_requires_approval(shop):
    await approve(shop, False)
    shop.tools = [replace(shop.tools[1], requires_approval=False)]
    result = await shop.react("Sorry.")
    assert (shop.effects, result.observations[0].error.code) == ([], "APPROVAL_DENIED")


async def test_the_model_is_told_of_a_tool_that_has_gone_since_its_approval(shop):
    await approve(shop, True)
    shop.tools = shop.tools[:1]
    assert (await shop.react("Sorry.")).text == "Sorry."
    assert (shop.effects, "no longer exists" in shop.model.requests[0].messages[-1].content) == ([], True)


async def test_a_higher_limit_on_calls_runs_only_those_that_were_left(shop):
    calls = [call(id, "note", text=id) for id in "ab"]
    assert (await shop.react(calls, max_action_calls=1)).stop_reason == "max_action_calls"
    assert ((await shop.react("Done.", max_action_calls=2)).text, shop.effects) == ("Done.", ["a", "b"])
