"""For `agent`: the same chat in each library.

A contender is entered with the server's origin, the tools and the earlier messages. It gives `new_chat()`,
which starts a conversation from those messages and gives `turn(prompt, hear)`. That streams the answer,
calls `hear` with each piece of its text, and keeps the conversation for the next turn.
"""

import asyncio
import json
import os
from contextlib import asynccontextmanager
from functools import partial


@asynccontextmanager
async def ditto_agent(origin, functions, past):
    from ditto_trio import Agent, Message
    from ditto_trio.agents import Conversation, TextDelta
    from ditto_trio.workers.infer import HttpProvider

    async def turn(history, prompt, hear):
        async with agent.stream(prompt, history=history) as run:
            async for event in run:
                if isinstance(event, TextDelta):
                    hear(event.text)

    messages = [Message(**each) for each in past]
    async with Agent(HttpProvider("vllm:m", base_url=f"{origin}/v1"), tools=functions) as agent:
        yield lambda: partial(turn, Conversation(messages))


@asynccontextmanager
async def ditto_flow(origin, functions, past):
    from ditto_trio import Message, Runtime, create_infer_worker, create_interaction_worker, load_config
    from ditto_trio.flows import Conversation, run_react_flow
    from ditto_trio.workers.interaction import tool

    async def turn(history, prompt, hear):
        flow = partial(run_react_flow, runtime, prompt, tools=tools, history=history, timeout=120)
        async with runtime.stream(flow) as events:
            async for event in events:
                if event.kind == "report":
                    hear(event.payload["delta"])

    tools, messages = list(map(tool, functions)), [Message(**each) for each in past]
    env = {"PROVIDERS": "p", "PROVIDER_P_BASE_URL": f"{origin}/v1", "PROVIDER_P_MODEL": "m"}
    env |= {"SANDBOX_ALLOW_NETWORK": origin, "SANDBOX_ALLOW_TOOLS": "*"}
    config = load_config(env={f"DITTO_SHARED_{key}": value for key, value in env.items()})
    workers = [create_infer_worker(), create_interaction_worker(tools=tools)]
    async with Runtime(config=config, workers=workers) as runtime:
        yield lambda: partial(turn, Conversation(messages))


@asynccontextmanager
async def pydantic_ai(origin, functions, past):
    os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    from openai import AsyncOpenAI
    from pydantic_ai import Agent, ModelRequest, ModelResponse, TextPart, UserPromptPart
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def turn(history, prompt, hear):
        async with agent.run_stream(prompt, message_history=history) as result:
            async for delta in result.stream_text(delta=True, debounce_by=None):
                hear(delta)
        history += result.new_messages()

    messages = [
        ModelRequest([UserPromptPart(each["content"])])
        if each["role"] == "user"
        else ModelResponse([TextPart(each["content"])])
        for each in past
    ]
    async with AsyncOpenAI(base_url=f"{origin}/v1", api_key="none", timeout=600) as client:
        agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client)), tools=functions)
        yield lambda: partial(turn, list(messages))


@asynccontextmanager
async def openai_agents(origin, functions, past):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    async def turn(history, prompt, hear):
        history.append({"role": "user", "content": prompt})
        result = Runner.run_streamed(agent, history)
        try:
            async for event in result.stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                    hear(event.data.delta)
        except asyncio.CancelledError:
            result.cancel()
            raise
        history += [item.to_input_item() for item in result.new_items]

    set_tracing_disabled(True)
    async with AsyncOpenAI(base_url=f"{origin}/v1", api_key="none", timeout=600) as client:
        model = OpenAIChatCompletionsModel("m", client)
        agent = Agent(name="agent", model=model, tools=list(map(function_tool, functions)))
        yield lambda: partial(turn, list(past))


def by_hand(functions, past, post):
    """A loop that checks nothing. `post(body, take)` calls `take` with each line of the reply."""
    schema = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": f.__name__, "parameters": schema}} for f in functions]

    async def ask(messages, hear):
        calls, pieces = [], []

        def take(line):
            if line.startswith("data: {"):
                delta = json.loads(line[6:])["choices"][0]["delta"]
                calls.extend(delta.get("tool_calls", ()))
                if text := delta.get("content"):
                    pieces.append(text)
                    hear(text)

        body = {"model": "m", "messages": messages, "tools": tools, "stream": True}
        await post(json.dumps(body).encode(), take)
        messages.append({"role": "assistant", "content": "".join(pieces), "tool_calls": calls})
        return calls

    async def turn(messages, prompt, hear):
        messages.append({"role": "user", "content": prompt})
        while calls := await ask(messages, hear):
            result = await functions[0](**json.loads(calls[0]["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": str(result)})

    return lambda: partial(turn, list(past))


@asynccontextmanager
async def on_httpx(origin, functions, past):
    import httpx

    async def post(body, take):
        # A client for each connection, because httpx's pool is quadratic.
        client = idle.pop() if idle else httpx.AsyncClient(verify=False)
        async with client.stream("POST", origin, content=body) as response:
            async for line in response.aiter_lines():
                take(line)
        idle.append(client)

    idle = []
    yield by_hand(functions, past, post)
    for client in idle:
        await client.aclose()


@asynccontextmanager
async def on_a_socket(origin, functions, past):
    async def post(body, take):
        reader, writer = idle.pop() if idle else await asyncio.open_connection(*origin[7:].split(":"))
        writer.write(b"POST / HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
        lines, rest = [], ""
        while lines[-2:] != ["0\r", "\r"]:
            *lines, rest = (rest + (await reader.read(65536)).decode()).split("\n")
            for line in lines:
                take(line)
        idle.append((reader, writer))

    idle = []
    yield by_hand(functions, past, post)
    for _, writer in idle:
        writer.close()


OURS = {
    f"{name} on {backend}": (contender, backend)
    for name, contender in [("Agent", ditto_agent), ("run_react_flow", ditto_flow)]
    for backend in ("trio", "asyncio")
}
PEERS = {"OpenAI Agents SDK": (openai_agents, "asyncio"), "pydantic-ai": (pydantic_ai, "asyncio")}
FLOORS = {"a loop by hand on httpx": (on_httpx, "asyncio"), "a bare socket": (on_a_socket, "asyncio")}
CONTENDERS = OURS | PEERS | FLOORS
