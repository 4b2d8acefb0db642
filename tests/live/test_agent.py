from dataclasses import dataclass, replace

import pytest

from ditto_trio import Agent, Runtime
from ditto_trio.agents import Conversation, TextDelta
from ditto_trio.workers.infer import GenerationConfig

pytestmark = [pytest.mark.live, pytest.mark.anyio]

BRIEF = GenerationConfig(temperature=0, max_tokens=80)


@dataclass
class Forecast:
    city: str
    degrees: int


async def test_an_agent_calls_its_tool_and_gives_a_typed_answer(live_config):
    cities = []

    async def weather(city: str) -> str:
        """Give the weather in a city."""
        cities.append(city)
        return f"{city} has 17 degrees and sun"

    async def one_thing_at_a_time(request, ctx):
        # Given a schema beside its tools, this small model on llama.cpp makes an answer up and calls none.
        return replace(request, actions=None) if cities else replace(request, output_schema=None)

    agent = Agent(tools=[weather], output_type=Forecast, generation=BRIEF, before_model=[one_thing_at_a_time])
    async with Runtime(config=live_config) as runtime:
        result = await agent.run("What is the weather in Oslo?", on=runtime)
    assert (cities, result.output) == (["Oslo"], Forecast("Oslo", 17))
    assert (result.usage.total_tokens > 100, result.usage.estimated) == (True, None)


async def test_a_model_named_by_its_vendor_goes_on_after_a_barge_in(llama, monkeypatch):
    monkeypatch.setenv("VLLM_BASE_URL", f"{llama}/v1")
    agent, history = Agent("vllm:smol", generation=BRIEF), Conversation()
    async with agent.stream("Tell me a long story.", history=history) as run:
        heard = await anext(run)
    assert (type(heard), run.usage.estimated) == (TextDelta, True)
    history.cut_last_reply(heard.text)
    assert "Paris" in (await agent.run("Never mind. What is the capital of France?", history=history)).output
