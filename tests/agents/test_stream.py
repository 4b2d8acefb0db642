import gc
import math
import weakref
from contextlib import AsyncExitStack

import anyio
import pytest

from ditto_trio import Agent, ContractError, GraphError, Message, RunStoppedError, Runtime, StopSignal
from ditto_trio.agents import (
    AgentError,
    ApprovalNeeded,
    Conversation,
    ReasoningDelta,
    TextDelta,
    ToolEnded,
    ToolStarted,
    tool,
)
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.infer import InferError, SampleOutput
from tests.support.flows import call, contents, statuses
from tests.support.infer import KINDS, text_reply, unfinished
from tests.support.model_server import HANG, Reply, serve

pytestmark = pytest.mark.anyio

TOP = {"agent": ("agent",)}


@tool(requires_approval=True)
async def pay() -> str:
    return "Paid"


async def allow(call, ctx):
    return True


async def test_events_come_in_order_and_suit_match():
    asked = call("a", "pay")
    agent = Agent(ScriptedProvider(["Hm", asked], ["Do", "ne"]), tools=[pay], approver=allow)
    async with agent.stream("Go") as run:
        events = [event async for event in run]
    assert events == [
        TextDelta("Hm", 1, **TOP),
        ToolStarted(asked, **TOP),
        ApprovalNeeded(asked, None, **TOP),
        ToolEnded(asked, "success", "Paid", **TOP),
        TextDelta("Do", 2, **TOP),
        TextDelta("ne", 2, **TOP),
    ]
    match events[0]:
        case TextDelta(text):
            assert (text, run.result.output) == ("Hm", "Done")


async def test_reasoning_is_shown_apart_and_stays_out_of_the_answer():
    class Thinker:
        async def invoke(self, request, report):
            await report({"type": "reasoning_delta", "delta": "Well"})
            return SampleOutput(message=Message(role="assistant", content="Yes"), finish_reason="stop")

    async with Agent(Thinker()).stream("Go") as run:
        assert [event async for event in run] == [ReasoningDelta("Well", **TOP), TextDelta("Yes", **TOP)]


@pytest.mark.parametrize("kept", [False, True])
async def test_an_error_comes_bare_after_the_last_event_and_so_does_the_readers_own(kept):
    agent, seen = Agent(ScriptedProvider(["So", InferError("Down.")], ["So", math.inf])), []
    async with AsyncExitStack() as stack:
        if kept:
            await stack.enter_async_context(agent)
        with pytest.raises(AgentError, match="Down"):
            async with agent.stream("Go") as run:
                async for event in run:
                    seen.append(event.text)
        with pytest.raises(KeyError):
            async with agent.stream("Go") as run:
                raise KeyError(await anext(run))
    assert (seen, contents(run.history), run.usage.estimated) == (["So"], ["Go", "So"], True)
    with pytest.raises(RunStoppedError):
        _ = run.result


async def test_the_reader_of_an_open_agent_may_be_a_generator_that_another_task_closes():
    async def words():
        async with agent.stream("Go", history=history) as run:
            async for event in run:
                yield event.text

    history = Conversation()
    async with Agent(ScriptedProvider(["So", math.inf])) as agent, anyio.create_task_group() as group:
        generator = words()
        assert await anext(generator) == "So"
        group.start_soon(generator.aclose)
    assert history.messages[-1].metadata == {"interrupted": True}


async def test_a_reader_that_falls_behind_gets_joined_deltas_and_holds_up_no_stop():
    stop, ended = StopSignal(), anyio.Event()

    class Talker:
        async def invoke(self, request, report):
            for n in range(3000):
                await report({"type": "text_delta", "delta": f"{n} "})
            stop.stop(0)
            ended.set()
            await anyio.sleep_forever()

    pieces = []
    with pytest.raises(RunStoppedError):
        async with Agent(Talker()).stream("Go", signal=stop) as run:
            await ended.wait()
            async for event in run:
                pieces.append(event.text)
    assert ("".join(pieces).split(), len(pieces)) == ([str(n) for n in range(3000)], 1025)


async def test_steering_joins_the_next_request_and_during_the_answer_causes_another_turn():
    async def work() -> str:
        run.steer("In French")
        return "Worked"

    model = ScriptedProvider(call("a", "work"), ["Oui", lambda _: run.steer("Louder")], "OUI")
    async with Agent(model, tools=[work]).stream("Go") as run:
        async for _ in run:
            pass
        with pytest.raises(GraphError, match="has ended"):
            run.steer("Too late")
    assert contents(run.history) == ["Go", "", "Worked", "In French", "Oui", "Louder", "OUI"]
    assert (model.requests[1].messages[-1].content, run.result.output) == ("In French", "OUI")


async def test_steering_that_no_model_read_is_kept_in_the_history():
    async with Agent(ScriptedProvider(["So", math.inf])).stream("Go") as run:
        await anext(run)
        run.steer("Wait")
    assert contents(run.history) == ["Go", "So", "Wait"]


@pytest.mark.parametrize("kind", KINDS)
async def test_after_a_barge_in_every_vendor_is_sent_only_what_was_heard(kind):
    replies = (
        Reply([*unfinished(kind, "Once upon a time"), HANG]),
        text_reply(kind, "Hello there"),
        text_reply(kind, "Bye"),
    )
    agent, history = Agent(), Conversation()
    async with serve(*replies) as server, Runtime(config=server.config(kind)) as runtime:
        async with agent.stream("A story", history=history, on=runtime) as run:
            await anext(run)
        await server.requests[0].abandoned.wait()
        history.cut_last_reply("Once upon")
        await agent.run("Greet me", history=history, on=runtime)
        history.cut_last_reply("Hello")
        await agent.run("Enough", history=history, on=runtime)
    sent = server.requests[2].body
    assert [words in sent for words in (b"Once upon", b"a time", b"Hello", b"there")] == [
        True,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("heard", "left", "cut"),
    [
        ("It is", ["Let me see.", "Paid", "It is"], [False, False, True]),
        ("It  is\npaid.", ["Let me see.", "Paid", "It is paid."], [False, False, False]),
        ("", ["Let me see.", "Paid"], [False, False]),
        ("Let me see. It", ["Let me see.", "Paid", "It"], [False, False, True]),
        ("Let me", ["Let me", "Paid"], [True, False]),
    ],
)
async def test_cutting_a_reply_keeps_the_calls_that_were_made(heard, left, cut):
    model = ScriptedProvider(["Let me see.", call("a", "pay")], "It is paid.")
    history = (await Agent(model, tools=[pay], approver=allow).run("Go")).history
    with pytest.raises(ContractError, match="not how the last reply begins"):
        history.cut_last_reply("Words that were never said")
    history.cut_last_reply(heard)
    assert (contents(history)[1:], statuses(history)) == (left, {"a": "success"})
    assert ["interrupted" in (message.metadata or {}) for message in history.messages[1:]] == cut


@pytest.mark.parametrize("ending", ["answered", "left"])
async def test_a_turn_lets_go_of_its_deps_without_the_garbage_collector(ending):
    """With hundreds of chats open, a collection is a pause that every Stop has to sit out."""

    class Deps:
        pass

    async def turn():
        deps = Deps()
        async with agent.stream("Go", deps=deps) as run:
            async for event in run:
                if ending == "left" and isinstance(event, TextDelta):
                    break
        return weakref.ref(deps)

    model = ScriptedProvider(call("a", "pay"), ["Do", "ne" if ending == "answered" else math.inf])
    async with Agent(model, tools=[pay], approver=allow) as agent:
        gc.disable()
        try:
            deps = await turn()
            await anyio.wait_all_tasks_blocked()
            assert deps() is None
        finally:
            gc.enable()
