import math

import anyio
import pytest

from ditto_trio import RunRecord, RuntimeConfig, Usage
from ditto_trio.flows import Conversation, run_react_flow
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.interaction import tool
from tests.support.flows import agent_runtime, call, statuses

pytestmark = pytest.mark.trio


@tool
async def nap(seconds: int) -> None:
    await anyio.sleep(seconds)


async def test_a_timeout_during_a_reply_gives_its_text_so_far_and_unknown_usage(autojump_clock):
    model = ScriptedProvider(
        call("a", "nap", seconds=1), ["Once ", "upon", math.inf], usage=Usage(total_tokens=5)
    )
    history, record = Conversation(), RunRecord()
    async with agent_runtime(model, [nap]) as runtime:
        result = await run_react_flow(runtime, "Go", tools=[nap], history=history, timeout=5, record=record)
    assert (result.status, result.stop_reason, result.text) == ("partial", "timeout", "Once upon")
    assert (result.usage, result.samples[0].usage) == (None, Usage(total_tokens=5))
    assert history.messages[-1].metadata == {"interrupted": True}
    assert (record.stop_reason, record.steps["sample"].status) == ("cancelled", "cancelled")


async def test_the_configured_timeout_covers_the_whole_flow(autojump_clock):
    model = ScriptedProvider([call(id, "nap", seconds=4) for id in "abc"])
    history, began = Conversation(), anyio.current_time()
    async with agent_runtime(model, [nap], config=RuntimeConfig(timeout=6), concurrency=1) as runtime:
        result = await run_react_flow(runtime, "Go", tools=[nap], history=history)
    assert (result.stop_reason, anyio.current_time() - began) == ("timeout", 6)
    assert sorted(statuses(history).values()) == ["cancelled", "not_started", "success"]
    assert len(result.action_requests) == 2


async def test_the_callers_own_deadline_is_raised_and_not_returned(autojump_clock):
    history = Conversation()
    async with agent_runtime(ScriptedProvider(call("a", "nap", seconds=99)), [nap]) as runtime:
        with pytest.raises(TimeoutError), anyio.fail_after(5):
            await run_react_flow(runtime, "Go", tools=[nap], history=history)
    assert statuses(history) == {"a": "cancelled"}


async def test_a_timeout_inside_a_plan_leaves_the_plan_free_to_go_on(autojump_clock):
    async def patient(plan):
        first = await run_react_flow(plan, "Go", timeout=1)
        return first.stop_reason, (await run_react_flow(plan, "Go")).text

    async with agent_runtime(ScriptedProvider(math.inf, "Done")) as runtime:
        assert await runtime.plan(patient) == ("timeout", "Done")


@pytest.mark.parametrize("timeout", [100, math.inf])
async def test_an_explicit_timeout_lifts_the_limit_on_model_calls_too(autojump_clock, timeout):
    async with agent_runtime(ScriptedProvider([60, "Done"])) as runtime:
        assert (await run_react_flow(runtime, "Go", timeout=timeout)).text == "Done"
