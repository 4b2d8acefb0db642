"""What a cancel and a failure do to a running tool, here and in three peers with their default settings.

python -m tests.benchmarks.stopping_peers     # needs the dependency group "bench"
"""

import asyncio
import threading
import time
from typing import TypedDict

events = []
began = threading.Event()


def blocking() -> str:
    """Work in a thread."""
    began.set()
    time.sleep(0.7)
    events.append("the tool had its effect")
    return "done"


async def sibling() -> str:
    """Work beside a tool that fails."""
    try:
        await asyncio.sleep(0.7)
    except asyncio.CancelledError:
        events.append("the other tool was cancelled")
        raise
    events.append("the other tool finished")
    return "done"


async def failing() -> str:
    """Fail."""
    await asyncio.sleep(0.1)
    raise ValueError("failed")


async def ditto_trio(tools):
    from ditto_trio import Agent, ToolCall
    from ditto_trio.testing import ScriptedProvider

    calls = [ToolCall(id=tool.__name__, name=tool.__name__) for tool in tools]
    await Agent(ScriptedProvider(calls, "Done."), tools=tools).run("Go.")


async def pydantic_ai(tools):
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel

    await Agent(TestModel(), tools=tools).run("Go.")


async def langgraph(tools):
    from langgraph.graph import START, StateGraph

    class State(TypedDict):
        prompt: str

    def node_of(tool):
        async def awaiting(state):
            await tool()

        def calling(state):
            tool()

        return calling if tool is blocking else awaiting

    graph = StateGraph(State)
    for tool in tools:
        graph.add_node(tool.__name__, node_of(tool)).add_edge(START, tool.__name__)
    await graph.compile().ainvoke({"prompt": "Go."})


async def openai_agents(tools):
    from agents import Agent, Model, ModelResponse, RunConfig, Runner, Usage, function_tool
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

    names = [tool.__name__ for tool in tools]
    calls = [ResponseFunctionToolCall(type="function_call", name=n, arguments="{}", call_id=n) for n in names]
    text = ResponseOutputText(type="output_text", text="Done.", annotations=[])
    done = ResponseOutputMessage(id="1", type="message", role="assistant", status="completed", content=[text])
    replies = iter([calls, [done]])

    class Script(Model):
        async def get_response(self, *args, **kwargs):
            return ModelResponse(output=next(replies), usage=Usage(), response_id=None)

        def stream_response(self, *args, **kwargs):
            raise NotImplementedError

    agent = Agent(name="agent", model=Script(), tools=[function_tool(tool) for tool in tools])
    await Runner.run(agent, "Go.", run_config=RunConfig(tracing_disabled=True))


async def observe(run, tools):
    events.clear()
    began.clear()
    task = asyncio.create_task(run(tools))
    if blocking in tools:
        await asyncio.to_thread(began.wait, 60)
        task.cancel()
    (error,) = await asyncio.gather(task, return_exceptions=True)
    events.append(f"the call raised {type(error).__name__}" if error else "the call returned")
    await asyncio.sleep(1)
    return ", then ".join(events)


async def main():
    for run in (ditto_trio, pydantic_ai, langgraph, openai_agents):
        print(f"{run.__name__:14} cancel:  {await observe(run, [blocking])}")
        print(f"{run.__name__:14} failure: {await observe(run, [sibling, failing])}")


if __name__ == "__main__":
    asyncio.run(main())
