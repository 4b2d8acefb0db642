"""The spans of a tree of agents."""

import pytest

from ditto_trio import Agent, Graph, RunRecord
from ditto_trio.agents import AgentError
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers import infer
from tests.adapters.otel.test_otel import ASK, USAGE, Tracing
from tests.support.flows import call

pytestmark = pytest.mark.anyio

THINK = Graph("think").node("sample", infer.SAMPLE, [], lambda *_: ASK, label="model")


async def test_agents_have_spans_of_their_own_with_the_tokens_of_all_inside_them():
    async def researcher(plan):
        await plan.run(THINK, None)

    async def support(plan):
        await plan.run(THINK, None)
        await plan.plan(researcher, name="agent researcher")

    tracing = Tracing()
    async with tracing.runtime(ScriptedProvider(["Yes", USAGE], repeat=True)) as runtime:
        await runtime.plan(support, name="agent support")

    assert "invoke_agent support > invoke_agent researcher > run think > sample" in tracing.paths()
    totals = {
        span.attributes["gen_ai.agent.name"]: span.attributes["ditto.agent.total_tokens"]
        for span in tracing.having("ditto.agent.total_tokens")
    }
    assert totals == {"support": 30, "researcher": 15}
    paid = [span.attributes for span in tracing.having("gen_ai.usage.input_tokens")]
    assert [(each["gen_ai.agent.name"], each["ditto.step.label"]) for each in paid] == [
        ("support", "model"),
        ("researcher", "model"),
    ]


async def test_record_and_spans_of_a_real_agent_name_its_sub_agent_and_its_tools():
    async def search() -> str:
        """Search."""
        raise KeyError

    model = ScriptedProvider([call("b", "search"), USAGE])
    researcher = Agent(model, name="researcher", description="Finds out.", tools=[search])
    model = ScriptedProvider([call("a", "researcher", task="Look"), USAGE])
    tracing, record = Tracing(), RunRecord()
    async with tracing.runtime() as runtime:
        with pytest.raises(AgentError):
            await Agent(model, name="support", tools=[researcher]).run("Hi", on=runtime, record=record)

    assert [(row.depth, row.name, row.status, row.tokens) for row in record.summary().rows] == [
        (0, "agent support", "failed", 30),
        (1, "model", "succeeded", 15),
        (1, "agent researcher", "failed", 15),
        (2, "model", "succeeded", 15),
        (2, "search", "failed", None),
    ]
    assert tracing.named("execute_tool search").attributes["gen_ai.agent.name"] == "researcher"
    assert tracing.named("invoke_agent support").attributes["ditto.agent.total_tokens"] == 30
