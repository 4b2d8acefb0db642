import json
import math
from contextlib import suppress
from dataclasses import replace

import anyio
import pytest

from ditto_trio import Agent, ContractError, Message, RunStoppedError, Runtime, StopSignal, ToolContext, Usage
from ditto_trio.agents import (
    AgentError,
    ApprovalNeeded,
    Conversation,
    TextDelta,
    ToolEnded,
    ToolStarted,
    summarise_old,
    tool,
)
from ditto_trio.checkpoints import Checkpoint, CheckpointError, RunPausedError, UnknownOutcomeError
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.infer import InferError, SampleInput, SampleOutput
from tests.support.flows import EVERYTHING, call, contents, statuses

pytestmark = pytest.mark.anyio


def script(*replies, **options):
    return ScriptedProvider(*replies, usage=Usage(total_tokens=10), **options)


def saved(history):
    return Conversation.from_json(json.loads(json.dumps(history.to_json())))


async def pause_of(run):
    with pytest.raises(RunPausedError) as raised:
        await run
    return raised.value.questions


def refund_then_say(request):
    last = request.messages[-1]
    return (
        str(last.content) if (last.metadata or {}).get("name") == "refund" else call("r", "refund", amount=5)
    )


class Bank:
    def __init__(self):
        self.paid = []

    async def refund(self, amount: int, ctx: ToolContext) -> str:
        self.paid.append(amount if ctx.deps is None else ctx.deps)
        if amount == 13:
            raise TimeoutError
        return "Refunded"

    def agent(self, *, approval=True, **settings):
        self.model = script(refund_then_say, repeat=True)
        return Agent(self.model, **{"tools": [tool(requires_approval=approval)(self.refund)], **settings})

    def tree(self, *, instructions="Old", leaf=True):
        """Three agents deep."""
        agent = self.agent(name="clerk", instructions=instructions)
        for name, below in ("manager", [agent] if leaf else []), ("desk", None):
            asked = call("s", agent.name, task="Refund")
            model = script(
                lambda it, asked=asked: (
                    str(it.messages[-1].content) if it.messages[-1].role == "tool" else asked
                ),
                repeat=True,
            )
            agent = Agent(
                model, name=name, instructions=instructions, tools=[agent] if below is None else below
            )
        return agent


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def checkpoint(store):
    return Checkpoint(store, "run")


async def test_an_approval_three_agents_deep_pauses_the_top_and_resumes_after_a_deploy(bank, checkpoint):
    history, events = Conversation(), []
    with pytest.raises(RunPausedError) as raised:
        async with bank.tree().stream("Go", history=history, checkpoint=checkpoint) as run:
            async for event in run:
                events.append(event)
    (question,) = raised.value.questions
    where = {"agent": ("desk", "manager", "clerk"), "within": ("s", "s")}
    assert events[-1] == ApprovalNeeded(call("r", "refund", amount=5), question.id, **where)
    assert statuses(history) == {"s": "paused"}
    with pytest.raises((ContractError, CheckpointError)):
        await checkpoint.answer(question.id, {"approved": True, "argument": {"amount": 1}})
    await checkpoint.answer(question.id, {"approved": True, "arguments": {"amount": 4}})

    async with bank.tree(instructions="New").stream(
        "Go", history=saved(history), checkpoint=checkpoint
    ) as run:
        kinds = [type(event) async for event in run]
    assert kinds == [ToolStarted] * 3 + [ToolEnded, TextDelta] * 3
    assert (bank.paid, len(bank.model.requests), run.usage.total_tokens) == ([4], 1, 60)
    assert ('"amount": 4' in run.result.output, len(run.history.messages)) == (True, 4)

    again = await bank.tree().run("Go", history=run.history, checkpoint=checkpoint)
    assert (again.output, again.usage, len(again.history.messages)) == (run.result.output, run.usage, 4)
    assert (bank.paid, bank.model.requests) == ([4], [])


@pytest.mark.parametrize("changed", [{"approval": False}, {"tools": []}, {"approver": lambda *_: 1 / 0}])
async def test_an_open_question_and_a_denial_stand_whatever_becomes_of_the_tool(bank, checkpoint, changed):
    (question,) = await pause_of(bank.agent().run("Go", checkpoint=checkpoint))
    assert await pause_of(bank.agent(**changed).run("Go", checkpoint=checkpoint)) == (question,)
    await checkpoint.answer(question.id, {"approved": False, "reason": "Fraud."})
    result = await bank.agent(**changed).run("Go", checkpoint=checkpoint)
    assert (bank.paid, "Fraud." in result.output, result.history.messages[2].metadata["denied"]) == (
        [],
        True,
        True,
    )


@pytest.mark.parametrize(("tools", "told"), [([], "no longer exists"), (None, "reason")])
async def test_an_approved_call_does_not_run_if_its_tool_is_gone_or_takes_other_arguments(
    bank, checkpoint, tools, told
):
    async def refund(amount: int, reason: str) -> None:
        bank.paid.append(amount)

    (question,) = await pause_of(bank.agent().run("Go", checkpoint=checkpoint))
    await checkpoint.answer(question.id, True)
    result = await bank.agent(tools=[refund] if tools is None else tools).run("Go", checkpoint=checkpoint)
    assert (bank.paid, told in result.output) == ([], True)


async def test_the_question_of_a_sub_agent_that_is_gone_still_holds_the_run(bank, checkpoint):
    (question,) = await pause_of(bank.tree().run("Go", checkpoint=checkpoint))
    assert await pause_of(bank.tree(leaf=False).run("Go", checkpoint=checkpoint)) == (question,)
    await checkpoint.answer(question.id, True)
    result = await bank.tree(leaf=False).run("Go", checkpoint=checkpoint)
    assert (bank.paid, "may have done part" in result.output) == ([], True)


async def test_an_approved_call_that_raised_is_unknown_even_once_its_tool_is_gone(bank, checkpoint):
    (question,) = await pause_of(bank.agent().run("Go", checkpoint=checkpoint))
    await checkpoint.answer(question.id, {"approved": True, "arguments": {"amount": 13}})
    with pytest.raises(AgentError) as raised:
        await bank.agent().run("Go", checkpoint=checkpoint)
    assert statuses(raised.value.history) == {"r": "unknown"}
    assert '"amount": 13' in raised.value.history.messages[-1].content
    for changed in {}, {"approval": False}, {"tools": []}:
        with pytest.raises(UnknownOutcomeError):
            await bank.agent(**changed).run("Go", checkpoint=checkpoint)
    assert bank.paid == [13]


async def test_a_resume_compares_the_name_and_the_prompt(bank, checkpoint):
    await pause_of(bank.agent().run("Go", deps="secret", checkpoint=checkpoint))
    for agent, prompt in (bank.agent(name="other"), "Go"), (bank.agent(), "Stop"):
        with pytest.raises(CheckpointError, match="cannot be resumed"):
            await agent.run(prompt, checkpoint=checkpoint)
    await pause_of(bank.agent().run(Message(role="user", content="Go"), deps=object(), checkpoint=checkpoint))


async def test_deps_are_never_stored(bank, store, checkpoint):
    await pause_of(bank.tree().run("Go", deps={"key": "hunter2"}, checkpoint=checkpoint))
    assert "hunter2" not in str(await store.read("run"))


async def test_limits_and_usage_add_up_across_resumes_with_the_calls_that_were_cut_short(checkpoint):
    async def work() -> None: ...

    async def attempt(*replies, **options):
        return await Agent(script(*replies), tools=[work]).run("Go", checkpoint=checkpoint, **options)

    stop = StopSignal()
    with pytest.raises(RunStoppedError) as stopped:
        await attempt(call("a", "work"), ["Half", lambda _: stop.stop(0), math.inf], signal=stop)
    spent = stopped.value.usage.total_tokens
    with pytest.raises(AgentError, match="after 2 steps"):
        await attempt(call("b", "work"), max_steps=2)
    with pytest.raises(AgentError, match="tokens"):
        await attempt(max_total_tokens=spent + 10)
    result = await attempt("Done", max_steps=3)
    assert (spent > 10, result.usage.total_tokens, result.usage.estimated) == (True, spent + 20, True)
    assert statuses(result.history) == {"a": "success", "b": "success"}


async def test_a_reply_that_was_cut_off_is_asked_for_again_on_a_resume(checkpoint):
    cut = SampleOutput(message=Message(role="assistant", content="Once"), finish_reason="length")
    with pytest.raises(AgentError, match="token limit"):
        await Agent(script(cut)).run("Go", checkpoint=checkpoint)
    assert (await Agent(script("Once upon")).run("Go", checkpoint=checkpoint)).output == "Once upon"


async def test_hooks_and_checks_do_not_run_again_for_what_is_stored(checkpoint):
    seen = []

    async def hook(request, ctx):
        aside = await ctx.sample(SampleInput(messages=[Message(role="user", content="Aside")]))
        seen.append((ctx.step, aside.text))
        return replace(request, actions=None)

    async def erase() -> None:
        seen.append("erased")

    first = script("A", call("a", "erase"), "B", "Bad", "C", InferError("Down.", code="PROVIDER_UNREACHABLE"))
    agent = Agent(first, tools=[erase], before_model=[hook], check_output=lambda text: text != "Bad")
    with pytest.raises(AgentError, match="Down"):
        await agent.run("Go", checkpoint=checkpoint)
    result = await agent.replace(model=script("Good"), check_output=None).run("Go", checkpoint=checkpoint)
    assert seen == [(1, "A"), (2, "B"), (3, "C"), (3, "C")]
    assert (result.output, result.usage.total_tokens) == ("Good", 60)


async def test_a_summary_reaches_a_conversation_that_was_not_saved_at_the_pause(bank, checkpoint):
    def reply(request):
        return "Summary" if request.messages[0].role == "system" else refund_then_say(request)

    before = [Message(role=role, content="x" * 200) for role in ["user", "assistant"] * 3]
    agent = bank.agent(before_model=[summarise_old(max_tokens=300, keep_tokens=10)])
    (question,) = await pause_of(
        agent.replace(model=script(reply, repeat=True)).run(
            "Go", history=Conversation(before), checkpoint=checkpoint
        )
    )
    await checkpoint.answer(question.id, True)
    result = await agent.run("Go", history=Conversation(before), checkpoint=checkpoint)
    assert (len(bank.model.requests), result.history.to_json()["summary"]["text"]) == (1, "Summary")


async def test_steering_is_stored_both_when_it_was_read_and_when_it_was_not(bank, checkpoint):
    model = script([lambda _: run.steer("One"), "Well"], [lambda _: run.steer("Two"), refund_then_say])
    with pytest.raises(RunPausedError) as raised:
        async with bank.agent().replace(model=model).stream("Go", checkpoint=checkpoint) as run:
            async for _ in run:
                pass
    await checkpoint.answer(raised.value.questions[0].id, True)
    for history in run.history, Conversation():
        await bank.agent().replace(model=script("Done")).run("Go", history=history, checkpoint=checkpoint)
        assert contents(history) == ["Go", "Well", "One", "", "Refunded", "Two", "Done"]


@pytest.mark.parametrize("gone", [False, True])
async def test_a_run_resumes_after_its_handoff(bank, checkpoint, gone):
    history, billing = Conversation(), bank.agent(name="billing")
    desk = Agent(script(call("h", "transfer_to_billing")), handoffs=[billing])
    (question,) = await pause_of(desk.run("Go", history=history, checkpoint=checkpoint))
    await checkpoint.answer(question.id, True)
    result = await (bank.agent() if gone else desk).run("Go", history=saved(history), checkpoint=checkpoint)
    assert (result.output, bank.paid, statuses(result.history)) == (
        "Refunded",
        [5],
        {"h": "success", "r": "success"},
    )


@pytest.mark.parametrize("dropped", [1, 2, 4, 5])
async def test_a_paused_turn_resumes_in_a_history_that_was_trimmed_and_is_there_once(
    bank, checkpoint, dropped
):
    before = [Message(role=role, content="Go") for role in ["user", "assistant"] * 2]
    history = Conversation(before)
    (question,) = await pause_of(bank.agent().run("Go", history=history, checkpoint=checkpoint))
    await checkpoint.answer(question.id, True)
    result = await bank.agent().run(
        "Go", history=Conversation(history.messages[dropped:]), checkpoint=checkpoint
    )
    assert contents(result.history) == ["Go"] * len(before[dropped:]) + ["Go", "", "Refunded", "Refunded"]


async def test_the_older_of_two_paused_turns_may_resume_first(bank, store):
    history, turns = Conversation(), {name: Checkpoint(store, name) for name in ("Old", "New")}
    for prompt, checkpoint in turns.items():
        (question,) = await pause_of(bank.agent().run(prompt, history=history, checkpoint=checkpoint))
        await checkpoint.answer(question.id, True)
    for prompt, checkpoint in turns.items():
        history = (await bank.agent().run(prompt, history=saved(history), checkpoint=checkpoint)).history
    assert contents(history) == ["Old", "", "Refunded", "Refunded", "New", "", "Refunded", "Refunded"]


async def test_durable_runs_do_not_pile_up_and_a_plan_of_many_turns_still_replays_each_once(bank, checkpoint):
    async def chat(plan):
        for _ in range(5):
            await Agent(script("Yes")).run("Again", history=history, on=plan)
        await bank.agent().run("Go", history=history, on=plan)

    history = Conversation()
    async with Runtime(sandbox=EVERYTHING) as runtime:
        (question,) = await pause_of(runtime.plan(chat, checkpoint=checkpoint))
        await checkpoint.answer(question.id, True)
        kept = saved(history)
        for history in kept, Conversation():
            await runtime.plan(chat, checkpoint=checkpoint)
            assert contents(history) == ["Again", "Yes"] * 5 + ["Go", "", "Refunded", "Refunded"]
            assert len(history.to_json()["durableRuns"]) <= 2


@pytest.mark.parametrize("by", ["history", "deps"])
async def test_look_alike_agents_in_a_plans_own_task_group_keep_their_own_approvals(bank, checkpoint, by):
    async def serve(plan, name):
        with suppress(RunPausedError):
            agent = bank.agent() if name == "Alice" else bank.agent().replace(model=bobs)
            answers[name] = (
                await agent.run("Go", history=histories[name], deps=name if by == "deps" else None, on=plan)
            ).output

    async def both(plan):
        async with anyio.create_task_group() as group:
            for name in order:
                group.start_soon(serve, plan, name)
                for _ in range(5):  # enough turns for it to come first, and too few for it to pause the run
                    await anyio.lowlevel.checkpoint()

    bobs, answers, order = script(call("r", "refund", amount=9), "Bob's"), {}, ["Alice", "Bob"]
    histories = {
        name: Conversation([Message(role="user", content=name)] if by == "history" else []) for name in order
    }
    async with Runtime(sandbox=EVERYTHING) as runtime:
        for question in await pause_of(runtime.plan(both, checkpoint=checkpoint)):
            await checkpoint.answer(question.id, question.content["call"]["arguments"]["amount"] == 5)
        order.reverse()
        await runtime.plan(both, checkpoint=checkpoint)
    assert (answers, bank.paid) == ({"Alice": "Refunded", "Bob": "Bob's"}, ["Alice" if by == "deps" else 5])
    assert statuses(histories["Bob"]) == {"r": "failed"}


async def test_an_agent_inside_a_tool_does_not_pause_since_a_resume_would_begin_it_afresh(bank, checkpoint):
    async def consult(ctx: ToolContext) -> str:
        return (await bank.agent().run("Refund", on=ctx)).output

    agent = Agent(script(call("a", "consult"), "Done"), tools=[consult])
    async with Runtime(sandbox=EVERYTHING) as runtime:
        result = await agent.run("Go", on=runtime, checkpoint=checkpoint)
    assert (bank.paid, "cannot pause" in contents(result.history)[2]) == ([], True)


async def test_a_finished_sub_agent_and_a_stored_slip_stand_under_stricter_settings(bank, checkpoint):
    def desk(*replies, output_type=str, **settings):
        below = Agent(script(*replies[:1]), name="below", output_type=output_type)
        tools = [below, tool(requires_approval=True)(bank.refund)]
        return Agent(script(*replies[1:]), tools=tools, **settings)

    first = desk("Words", call("s", "below", task="Go"), call("x", "typo"), call("r", "refund", amount=5))
    (question,) = await pause_of(first.run("Go", checkpoint=checkpoint))
    await checkpoint.answer(question.id, True)
    result = await desk("[1]", "Done", output_type=list[int], retries=0).run("Go", checkpoint=checkpoint)
    assert (contents(result.history)[2], bank.paid) == ("Words", [5])


async def test_each_stream_on_one_durable_plan_is_shown_only_its_own_approval(bank, checkpoint):
    async def serve(plan, name):
        agent = bank.agent().replace(model=script(call(name, "refund", amount=5)))
        async with agent.stream(name, on=plan) as run:
            async for event in run:
                if isinstance(event, ApprovalNeeded):
                    shown.append((name, event.call.id))

    shown = []
    async with Runtime(sandbox=EVERYTHING) as runtime:
        await pause_of(runtime.plan(lambda plan: plan.map(serve, ["a", "b"]), checkpoint=checkpoint))
    assert all(name == id for name, id in shown)
    assert shown


async def test_an_answer_past_the_token_limit_needs_a_higher_limit_and_no_new_call(checkpoint):
    agent = Agent(script("Done"))
    for _ in range(2):
        with pytest.raises(AgentError, match="its 9 tokens"):
            await agent.run("Go", max_total_tokens=9, checkpoint=checkpoint)
    assert (await agent.run("Go", checkpoint=checkpoint)).output == "Done"


async def test_a_result_that_only_the_saved_conversation_knows_is_not_forgotten(checkpoint):
    async def book() -> None:
        scope.cancel()
        await anyio.sleep_forever()

    agent, history = Agent(script(call("a", "book")), tools=[book]), Conversation()
    with anyio.CancelScope() as scope:
        await agent.run("Go", history=history, checkpoint=checkpoint)
    data = history.to_json()
    data["messages"][2]["metadata"]["status"] = "success"
    with pytest.raises(UnknownOutcomeError):
        await agent.run("Go", history=(history := Conversation.from_json(data)), checkpoint=checkpoint)
    assert statuses(history) == {"a": "success"}


async def test_a_stream_inside_a_durable_plan_pauses_and_resumes_with_it(bank, checkpoint):
    async def watch(plan):
        async with bank.agent().stream("Go", on=plan) as run:
            async for event in run:
                seen.append(type(event))
        return run.result.output

    seen = []
    async with Runtime(sandbox=EVERYTHING) as runtime:
        (question,) = await pause_of(runtime.plan(watch, checkpoint=checkpoint))
        await checkpoint.answer(question.id, True)
        assert await runtime.plan(watch, checkpoint=checkpoint) == "Refunded"
    assert seen == [ToolStarted, ApprovalNeeded, ToolStarted, ToolEnded, TextDelta]


async def test_a_plan_that_caught_a_tools_failure_catches_the_same_on_a_resume(bank, checkpoint):
    async def broken() -> None:
        raise KeyError

    async def careful(plan):
        with pytest.raises(AgentError) as raised:
            await Agent(script(call("a", "broken")), name="first", tools=[broken]).run("Go", on=plan)
        caught.append((raised.value.code, statuses(raised.value.history)))
        await bank.agent().run("Go", on=plan)

    caught = []
    async with Runtime(sandbox=EVERYTHING) as runtime:
        for _ in range(2):
            await pause_of(runtime.plan(careful, checkpoint=checkpoint))
    assert caught == [("TOOL_FAILED", {"a": "failed"})] * 2
