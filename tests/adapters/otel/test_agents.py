"""The spans of a tree of agents."""

import pytest

from ditto_trio import Graph
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers import infer
from tests.adapters.otel.test_otel import ASK, USAGE, Tracing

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
