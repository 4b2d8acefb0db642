"""The client's CPU for one ReAct turn with one tool, beside pydantic-ai and the OpenAI Agents SDK.

A turn is a request, a tool call, a second request and an answer. The server answers at once, from a
process of its own. ditto_trio always streams; the peers are measured both ways, and the faster counts.
"""

import json
import os
import statistics
import time
from contextlib import asynccontextmanager
from functools import partial

import anyio

from ditto_trio import Runtime, create_infer_worker, create_interaction_worker, load_config
from ditto_trio.flows import run_react_flow
from ditto_trio.workers.interaction import tool
from tests.support.model_server import API_KEY, Reply, json_reply, provider_env, serve_in_a_process, sse

TURNS, ROUNDS = 50, 7
QUESTION, WORDS = "What is 2 + 3?", ["The", " sum", " is", " 5", "."]


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def answer(request):
    asked = request.json
    if (last := asked["messages"][-1])["role"] == "tool":
        assert last["content"] == "5"
        finish, whole, deltas = "stop", {"content": "".join(WORDS)}, [{"content": word} for word in WORDS]
    else:
        function = {"name": "add", "arguments": json.dumps({"a": 2, "b": 3})}
        whole = {"tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": function}]}
        finish, deltas = "tool_calls", [whole]
    head = {"id": "1", "object": "chat.completion", "created": 1, "model": "fake-1"}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    if not asked.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", **whole}, "finish_reason": finish}
        return json_reply({**head, "choices": [choice], "usage": usage})
    head["object"] = "chat.completion.chunk"
    choices = [{"delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"delta": {}, "finish_reason": finish})
    events = [sse({**head, "choices": [{"index": 0, **choice}]}) for choice in choices]
    return Reply(["".join([*events, sse({**head, "choices": [], "usage": usage}), sse("[DONE]")])])


@asynccontextmanager
async def ditto(origin):
    async def turn():
        return (await run_react_flow(runtime, QUESTION, tools=tools)).unwrap().text

    tools = [tool(add)]
    config = load_config(env=provider_env(origin) | {"DITTO_SHARED_SANDBOX_ALLOW_TOOLS": "add"})
    workers = [create_infer_worker(), create_interaction_worker(tools=tools)]
    async with Runtime(config=config, workers=workers) as runtime:
        yield turn


@asynccontextmanager
async def pydantic_ai(origin, *, stream):
    from openai import AsyncOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def turn():
        if not stream:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()

    async with AsyncOpenAI(base_url=f"{origin}/v1", api_key=API_KEY) as client:
        agent = Agent(OpenAIChatModel("fake-1", provider=OpenAIProvider(openai_client=client)), tools=[add])
        yield turn


@asynccontextmanager
async def openai_agents(origin, *, stream):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    async def turn():
        if not stream:
            return (await Runner.run(agent, QUESTION)).final_output
        result = Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    set_tracing_disabled(True)
    async with AsyncOpenAI(base_url=f"{origin}/v1", api_key=API_KEY) as client:
        model = OpenAIChatCompletionsModel("fake-1", client)
        agent = Agent(name="adder", model=model, tools=[function_tool(add)])
        yield turn


OURS = {f"ditto_trio, {backend}": (ditto, backend) for backend in ("trio", "asyncio")}
PEERS = {
    f"{name}, {'streamed' if stream else 'whole'}": (partial(open_agent, stream=stream), "asyncio")
    for name, open_agent in [("pydantic-ai", pydantic_ai), ("OpenAI Agents SDK", openai_agents)]
    for stream in (False, True)
}


async def measure(open_agent, origin):
    async with open_agent(origin) as turn:
        await turn()
        start = time.process_time()
        for _ in range(TURNS):
            assert await turn() == "".join(WORDS)
        return (time.process_time() - start) / TURNS


def main():
    os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    contenders = OURS | PEERS
    rounds = {name: [] for name in contenders}
    with serve_in_a_process(answer) as origin:
        for _ in range(ROUNDS):
            for name, (open_agent, backend) in contenders.items():
                rounds[name].append(anyio.run(measure, open_agent, origin, backend=backend))
    cpu = {name: statistics.median(times) for name, times in rounds.items()}
    best = min(cpu[name] for name in PEERS)
    print(
        f"Client CPU for a turn, and its share of the fastest peer's (medians of {ROUNDS} rounds of {TURNS})"
    )
    for name, seconds in cpu.items():
        print(f"{name:28} {seconds * 1000:6.2f} ms {seconds / best:5.2f}")


if __name__ == "__main__":
    main()
