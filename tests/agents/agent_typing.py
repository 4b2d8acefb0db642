"""Never run. mypy and pyright must complain of the lines that end in "wrong", and of no others."""

from dataclasses import dataclass
from typing import assert_type

from ditto_trio import Agent, ToolContext
from ditto_trio.agents import HookContext, TextDelta, ToolEnded, keep_recent, tool
from ditto_trio.workers.infer import SampleInput


class Shop:
    name = "shop"


class Bank: ...


@dataclass
class Answer:
    text: str


@tool
async def look_up(order: int, ctx: ToolContext[Shop]) -> str:
    return ctx.deps.name


async def bare(order: int, ctx: ToolContext[Shop]) -> str:
    return ctx.deps.name


def plain(text: str) -> str:
    return text


async def hook(request: SampleInput, ctx: HookContext[Shop]) -> SampleInput:
    return request


def instructions(shop: Shop) -> str:
    return shop.name


helper = Agent("openai:x", name="helper", tools=[plain])
support = Agent(
    "openai:x",
    instructions=instructions,
    tools=[look_up, bare, plain, helper],
    deps_type=Shop,
    output_type=Answer,
    check_output=lambda answer: bool(answer.text),
    before_model=[keep_recent(max_tokens=100), hook],
)
assert_type(support, Agent[Shop, Answer])
again: Agent[Shop] = Agent(tools=[look_up, lambda: again], handoffs=[lambda: helper], max_depth=1)

Agent(tools=[look_up], deps_type=Bank)  # wrong
Agent(tools=[support], deps_type=Bank)  # wrong
Agent(handoffs=[support], deps_type=Bank)  # wrong
Agent(before_model=[hook], deps_type=Bank)  # wrong
Agent(instructions=instructions, deps_type=Bank)  # wrong


async def main() -> None:
    assert_type((await helper.run("Hi")).output, str)
    assert_type((await support.run("Hi", deps=Shop())).output, Answer)
    assert_type((await Agent(output_type=list[int]).run("Hi")).output, list[int])
    await support.run("Hi", deps=Bank())  # wrong
    await support.run("Hi", deps=Shop(), max_turns=3)  # wrong
    async with support.stream("Hi", deps=Shop()) as run:
        async for event in run:
            match event:
                case TextDelta(text):
                    assert_type(text, str)
                case ToolEnded(call, status):
                    assert_type(call.name + status, str)
                case _:
                    assert_type(event.agent, tuple[str, ...])
    assert_type(run.result.output, Answer)
