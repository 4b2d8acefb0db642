"""Plans with task groups of their own, as the first release stored them. Never make the fixture again."""

import json
from functools import partial
from pathlib import Path

import anyio
import pytest

from ditto_trio import Graph, Message, Runtime, SandboxPolicy, ToolCall, define_worker
from ditto_trio.checkpoints import Checkpoint, CheckpointError
from ditto_trio.flows import Conversation, run_react_flow
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers import infer, interaction

pytestmark = pytest.mark.anyio

FIXTURE = Path(__file__).parent / "fixtures" / "tasks-v1.json"


def open_runtime(paid):
    @interaction.tool(requires_approval=True)
    async def refund(who: str) -> str:
        """Pay back."""
        paid.append(who)
        return who

    def model(request):
        if request.messages[-1].role == "tool":
            return request.messages[-1].content
        return ToolCall(id="call", name="refund", arguments={"who": request.messages[0].content})

    async def pay(who, ctx):
        if who == "bob":
            await ctx.ask("Pay?")
        paid.append(who)

    workers = [
        define_worker("BANK", nodes={"BANK.PAY": pay}),
        infer.create_infer_worker(),
        interaction.create_interaction_worker(tools=[refund], approver=interaction.ask_for_approval),
    ]
    provider = ScriptedProvider(model, repeat=True)
    return Runtime(
        workers=workers, providers={"script": provider}, sandbox=SandboxPolicy(tools=["*"])
    ), refund


async def in_tasks(one, names, plan):
    results = {}

    async def task(name, turn):
        await anyio.sleep(turn / 1000)
        results[name] = await one(plan, name)

    async with anyio.create_task_group() as group:
        for turn, name in enumerate(names):
            group.start_soon(task, name, turn)
    return results


def plans(refund, names):
    async def by_history(plan, name):
        history = Conversation(
            [Message(role="user", content=name), Message(role="assistant", content="Yes?")]
        )
        return (await run_react_flow(plan, "Refund me.", tools=[refund], history=history)).text

    async def by_system(plan, name):
        return (await run_react_flow(plan, "Refund me.", tools=[refund], system=name)).text

    async def by_bind(plan, name):
        graph = (
            Graph().node("a", "BANK.PAY", [], lambda *_: "fee").node("b", "BANK.PAY", ["a"], lambda *_: name)
        )
        await plan.run(graph, 100)

    return {one.__name__: partial(in_tasks, one, names) for one in (by_history, by_system, by_bind)}


async def resume(store, name, paid):
    await store.claim(name, "loader", 600)
    await store.write(name, "loader", 600, json.loads(FIXTURE.read_text("utf-8"))[name])
    await store.release(name, "loader", "paused")
    checkpoint = Checkpoint(store, name)
    for question in (await checkpoint.inspect()).questions:
        await checkpoint.answer(question.id, True)
    runtime, refund = open_runtime(paid)
    async with runtime:
        return await runtime.plan(plans(refund, ["bob", "alice"])[name], checkpoint=checkpoint)


@pytest.mark.parametrize("name", ["by_history", "by_system"])
async def test_flows_with_one_prompt_keep_their_own_replies_when_they_start_in_another_order(store, name):
    paid = []
    assert await resume(store, name, paid) == {"alice": "alice", "bob": "bob"}
    assert sorted(paid) == ["alice", "bob"]


async def test_graphs_that_only_their_binds_tell_apart_are_refused_before_any_effect(store):
    paid = []
    with pytest.raises(CheckpointError, match=r"plan\.gather"):
        await resume(store, "by_bind", paid)
    assert paid == []
