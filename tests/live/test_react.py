from functools import partial

import anyio
import pytest

from ditto_trio import Runtime, create_infer_worker, create_interaction_worker
from ditto_trio.flows import Conversation, run_react_flow
from ditto_trio.workers import infer
from ditto_trio.workers.interaction import tool

pytestmark = [pytest.mark.live, pytest.mark.anyio]

QUESTION = "What is the weather in Oslo?"


def agent(config, weather):
    generation = infer.GenerationConfig(temperature=0, max_tokens=60)
    workers = [create_infer_worker(generation=generation), create_interaction_worker(tools=[weather])]
    return Runtime(config=config, workers=workers)


async def test_agent_calls_its_tool_and_answers_from_the_result(live_config):
    cities = []

    @tool
    async def weather(city: str) -> str:
        """Give the weather in a city."""
        cities.append(city)
        return f"{city} has 17 degrees and sun"

    async with agent(live_config, weather) as runtime:
        result = await run_react_flow(runtime, QUESTION, tools=[weather])
    assert "17" in result.unwrap().text
    assert cities == ["Oslo"]
    assert result.usage.total_tokens == sum(sample.usage.total_tokens for sample in result.samples)


async def test_server_accepts_the_history_of_an_interrupted_turn(live_config):
    @tool
    async def weather(city: str) -> str:
        """Give the weather in a city."""
        await anyio.sleep_forever()

    history = Conversation()
    async with agent(live_config, weather) as runtime:
        turn = partial(run_react_flow, runtime, QUESTION, tools=[weather], history=history)
        async with runtime.stream(turn) as events:
            async for event in events:
                if event.graph_id == "react.actions":
                    break
        assert history.messages[-1].metadata["status"] == "cancelled"
        result = await run_react_flow(runtime, "Never mind. What is the capital of France?", history=history)
    assert result.unwrap().text
    assert [message.role for message in history.messages] == [
        "user",
        "assistant",
        "tool",
        "user",
        "assistant",
    ]
