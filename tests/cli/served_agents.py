"""Agents for the commands to import. A prompt names a tool for the model to call, or is said back."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import anyio

from ditto_trio import Agent, ToolCall, ToolContext
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.interaction import tool

print("noise from the import")


def note(event):
    with Path(event).open("a") as file:
        print(os.getpid(), file=file)


def look() -> str:
    print("noise from a tool", flush=True)
    return "Snow\x1b[2J"


@tool(requires_approval=True)
def pay() -> str:
    note("paid")
    return "Paid"


async def wait() -> None:
    note("started")
    try:
        await anyio.sleep_forever()
    finally:
        note("ended")


def block(ctx: ToolContext) -> str:
    note("blocking")
    while not Path("go").exists():
        if ctx.cancelled:
            note("told")
        time.sleep(0.01)
    return "Unblocked"


def crash() -> None:
    raise OSError("SECRET")


def reply(request):
    last = request.messages[-1]
    if last.role == "user" and last.content in [action.name for action in request.actions]:
        return ToolCall(id=f"call{len(request.messages)}", name=last.content)
    return f"Heard {last.content} after {len(request.messages) - 1}."


@dataclass
class Sky:
    snow: bool


tools = [look, pay, wait, block, crash]
helper = Agent(ScriptedProvider(*[reply] * 50), name="helper", description="Helps.", tools=tools)
needy = Agent(ScriptedProvider(), deps_type=Sky)
