"""Sub-agents and handoffs."""

import json
import math
from dataclasses import dataclass

import anyio
import pytest

from ditto_trio import Agent, RunRecord, ToolContext, Usage
from ditto_trio.agents import AgentError, Conversation, HandedOff, TextDelta, ToolEnded, ToolStarted
from ditto_trio.checkpoints import Checkpoint
from ditto_trio.testing import ScriptedProvider
from tests.support.flows import call, contents, statuses

pytestmark = pytest.mark.anyio


def script(*replies, **options):
    return ScriptedProvider(*replies, usage=Usage(total_tokens=10), **options)


async def whoami(ctx: ToolContext[str]) -> str:
    return ctx.deps


async def test_a_sub_agent_sees_only_its_task_and_shares_the_deps_the_usage_and_the_record():
    @dataclass
    class Found:
        who: str

    inner, outer = (
        script(call("a", "whoami"), {"who": "Zoe"}),
        script(call("a", "finder", task="Who?"), "Zoe"),
    )
    finder = Agent(inner, name="finder", description="Finds.", tools=[whoami], output_type=Found)
    record = RunRecord()
    result = await Agent(outer, name="boss", tools=[finder]).run("Go", deps="Zoe", record=record)
    offered = outer.requests[0].actions[0]
    assert (offered.name, offered.description, offered.input_schema["required"]) == (
        "finder",
        "Finds.",
        ["task"],
    )
    assert [message.content for message in inner.requests[1].messages] == ["Who?", "", "Zoe"]
    assert (contents(result.history)[2], result.usage.total_tokens) == ('{"who": "Zoe"}', 40)
    assert [(graph.plan.name, step.label) for graph in record.graphs for step in graph.steps.values()] == [
        ("agent boss", "model"),
        ("agent finder", "model"),
        ("agent finder", "whoami"),
        ("agent finder", "model"),
        ("agent boss", "model"),
    ]
    assert record.graphs[1].plan.parent.name == "agent boss"


async def test_sub_agents_and_tools_of_one_turn_run_side_by_side_and_their_events_can_be_told_apart():
    arrived, all_here = [], anyio.Event()

    async def meet() -> None:
        arrived.append(1)
        if len(arrived) == 3:
            all_here.set()
        await all_here.wait()

    inner = script(lambda request: "Met" if len(request.messages) > 1 else call("m", "meet"), repeat=True)
    outer = script([call("a", "guest", task="A"), call("b", "meet"), call("c", "guest", task="C")], "Done")
    agent = Agent(outer, name="host", tools=[meet, Agent(inner, name="guest", tools=[meet])])
    async with agent.stream("Go") as run:
        events = [event async for event in run]
    assert contents(run.result.history)[2:] == ["Met", "Done.", "Met", "Done"]
    assert {(event.agent, event.within, event.text) for event in events if isinstance(event, TextDelta)} == {
        (("host", "guest"), ("a",), "Met"),
        (("host", "guest"), ("c",), "Met"),
        (("host",), (), "Done"),
    }


async def test_a_sub_agent_called_without_a_task_is_a_slip():
    outer = script(call("a", "below"), repeat=True)
    with pytest.raises(AgentError, match="needs a task"):
        await Agent(outer, tools=[Agent(script(), name="below")]).run("Go")
    assert len(outer.requests) == 3


@pytest.mark.parametrize(("top", "below", "calls"), [(6, None, 5), (None, 2, 2)])
async def test_parallel_sub_agents_keep_to_the_limit_of_the_top_and_each_to_its_own(top, below, calls):
    inner = script(call("a", "whoami"), repeat=True)
    tasks = [call(id, "below", task="Go") for id in ("abc" if top else "a")]
    agent = Agent(
        script(tasks), tools=[Agent(inner, name="below", tools=[whoami], max_steps=below)], max_steps=top
    )
    with pytest.raises(AgentError) as raised:
        await agent.run("Go", deps="x")
    assert (raised.value.code, len(inner.requests)) == ("MAX_STEPS", calls)
    assert raised.value.usage.total_tokens == 10 + 10 * calls
    assert set(statuses(raised.value.history).values()) == {"failed"}


async def test_an_agent_that_is_its_own_tool_is_not_offered_itself_past_its_depth():
    def reply(request):
        if request.actions and len(request.messages) == 1:
            return call("a", "deep", task="Deeper")
        return f"({request.messages[-1].content})"

    agent = Agent(script(reply, repeat=True), name="deep", tools=[lambda: agent], max_depth=2)
    assert (await agent.run("Go")).output == "(((Deeper)))"


async def test_a_handoff_waits_for_the_other_calls_and_the_conversation_stays_with_the_last_agent():
    async def slow() -> str:
        for _ in range(20):
            await anyio.lowlevel.checkpoint()
        return "Found"

    first = script(
        [call("a", "transfer_to_billing"), call("b", "slow"), call("c", "transfer_to_billing")], "Back"
    )
    second = script("Billed", "Again", call("d", "transfer_to_support"))
    billing = Agent(second, name="billing", instructions="Bill.", handoffs=[lambda: support])
    support = Agent(first, name="support", instructions="Help.", tools=[slow], handoffs=[billing])
    async with support.stream("Go") as run:
        events = [event async for event in run]
    assert [(type(event), event.call.id) for event in events[:2]] == [(ToolStarted, "b"), (ToolEnded, "b")]
    assert events[-2:] == [HandedOff("billing", agent=("support",)), TextDelta("Billed", agent=("billing",))]
    assert (run.result.agent, run.result.usage.total_tokens) == ("billing", 20)
    assert statuses(run.history) == {"a": "success", "b": "success", "c": "failed"}
    assert [message.content for message in second.requests[0].messages] == [
        "Bill.",
        *contents(run.history)[:-1],
    ]

    history = Conversation.from_json(json.loads(json.dumps(run.history.to_json())))
    assert (await support.run("More", history=history)).output == "Again"
    assert ((await support.run("Other", history=history)).agent, history.agent) == ("support", "support")


async def test_handing_to_and_fro_ends_at_the_step_limit_and_not_at_a_depth():
    ping = Agent(script(call("a", "transfer_to_pong"), repeat=True), name="ping", handoffs=[lambda: pong])
    pong = Agent(script(call("a", "transfer_to_ping"), repeat=True), name="pong", handoffs=[ping])
    with pytest.raises(AgentError, match="after 120 steps"):
        await ping.run("Go", max_steps=120)


async def test_an_agent_that_is_handed_to_keeps_to_its_own_limits_too():
    billing = Agent(script(call("b", "whoami"), repeat=True), name="billing", tools=[whoami], max_steps=2)
    with pytest.raises(AgentError, match="billing has no answer after 2") as raised:
        await Agent(script(call("a", "transfer_to_billing")), handoffs=[billing]).run("Go", deps="x")
    assert raised.value.usage.total_tokens == 30


async def test_once_a_tool_has_raised_no_sub_agent_starts_anything_new():
    async def broken() -> None:
        raise KeyError

    inner = script([0.01, call("w", "whoami")], repeat=True)
    below = Agent(inner, name="below", tools=[whoami])
    agent = Agent(script([call("a", "below", task="Go"), call("b", "broken")]), tools=[below, broken])
    with pytest.raises(AgentError, match="broken raised KeyError"):
        await agent.run("Go", deps="x")
    assert len(inner.requests) < 5


async def test_an_agent_that_was_handed_to_keeps_to_its_own_timeout_and_a_resume_may_give_it_longer(store):
    top, checkpoint = script(call("a", "transfer_to_next")), Checkpoint(store, "run")
    stuck = Agent(script(math.inf), name="next", timeout=0.05)
    with pytest.raises(AgentError, match="next did not finish") as raised:
        await Agent(top, handoffs=[stuck]).run("Go", checkpoint=checkpoint)
    assert raised.value.code == "TIMEOUT"

    result = await Agent(top, handoffs=[Agent(script("Found"), name="next")]).run("Go", checkpoint=checkpoint)
    assert (result.agent, result.output) == ("next", "Found")


async def test_a_sub_agent_keeps_to_its_own_timeout_and_a_resume_may_give_it_longer(store):
    top, checkpoint = script(call("a", "below", task="Go"), "Done"), Checkpoint(store, "run")
    stuck = Agent(script(math.inf), name="below", timeout=0.05)
    with pytest.raises(AgentError, match="below did not finish") as raised:
        await Agent(top, tools=[stuck]).run("Go", checkpoint=checkpoint)
    assert raised.value.code == "TIMEOUT"
    assert raised.value.history.messages[-1].metadata["status"] == "failed"

    patient = Agent(script("Found"), name="below")
    result = await Agent(top, tools=[patient]).run("Go", checkpoint=checkpoint)
    assert [message.content for message in result.history.messages[2:]] == ["Found", "Done"]
