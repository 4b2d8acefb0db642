"""The built-in workers behave the same wherever they are placed, and under their own replica's services."""

import re
import socket
from contextlib import asynccontextmanager

import anyio
import pytest

from ditto_trio import (
    DittoError,
    Graph,
    Runtime,
    SandboxPolicy,
    create_runtime_services,
    define_worker,
)
from ditto_trio.flows import (
    Conversation,
    run_mcp_flow,
    run_rag_flow,
    run_react_flow,
    run_skill_flow,
    run_tool_call_flow,
)
from ditto_trio.sandbox import CommandResult
from ditto_trio.testing import ScriptedProvider
from ditto_trio.transports import create_ipc_transport, serve_worker_ipc
from ditto_trio.workers import context, infer, interaction, memory, retrieval
from tests.support.flows import EVERYTHING, call
from tests.support.infer import HELLO
from tests.support.lab import Gate, background
from tests.support.model_server import openai_reply, serve

pytestmark = pytest.mark.anyio

ANSWER = {"role": "assistant", "content": "Hi"}
KEY = {"scope": "sample", "key": "k"}
SCOPE = {"sessionId": "s"}


@interaction.tool
async def double(n: int) -> int:
    """Double a number."""
    return 2 * n


class Outside:
    """An MCP server and an output sink."""

    async def list_tools(self, cursor):
        return {"tools": [{"name": "echo"}]}

    async def call_tool(self, name, arguments):
        return interaction.ToolResult(structured_content=arguments)

    async def deliver(self, input, ctx):
        return interaction.OutputReceipt(delivery_id=input.delivery_id, status="accepted")


@asynccontextmanager
async def reaching(far, workers=()):
    """Give a runtime that has `workers`, and reaches those of `far` over a socket."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with anyio.create_task_group() as group:
            await group.start(serve_worker_ipc, far, theirs)
            async with (
                create_ipc_transport(id="far", channel=ours) as transport,
                Runtime(workers=workers) as near,
            ):
                await transport.register_workers(near)
                yield near
            group.cancel_scope.cancel()


def bridged_workers(store):
    return [
        context.create_context_worker(rag=retrieval.create_context_bridge(target="notes")),
        memory.create_memory_worker(store=store, search=retrieval.create_memory_bridge(target="notes")),
    ]


def searcher(store):
    providers = {"words": retrieval.create_memory_provider(store.search)}
    notes = retrieval.TargetProviders(default_strategy="words", providers=providers)
    return retrieval.create_retrieval_worker(targets={"notes": notes})


async def use_every_node(runtime):
    results = {}

    async def use(node, **input):
        result = results[node.name] = await runtime.invoke(node, input)
        return result.unwrap() if hasattr(result, "unwrap") else result

    await use(infer.SAMPLE, messages=HELLO)
    await use(infer.TRAJECTORY, messages=HELLO, strategy={"name": "cot"})
    await use(
        infer.REFLECT,
        mode="critique",
        target={"result": ANSWER},
        criteria=[{"id": "a", "description": "Kind"}],
    )
    await use(infer.DELIBERATE, candidates=[{"id": "a", "result": ANSWER}])
    await use(infer.CACHE_WRITE, key=KEY, value=None, ttlMs=600_000, tags=["t"])
    await use(infer.CACHE_LOOKUP, key=KEY)
    await use(infer.CACHE_INVALIDATE, selector={"type": "tag", "tag": "t"})
    await use(context.LOAD, scope=SCOPE, sources=[*HELLO, {"uri": "urn:a"}])
    await use(context.UPDATE, scope=SCOPE, add=[{"id": "a", "content": None}])
    await use(context.SELECT, scope=SCOPE, purpose="infer", query="hello", limit=1)
    await use(context.COMPRESS, scope=SCOPE, maxItems=2)
    _, gone = await use(memory.WRITE, memories=[{"key": "k", "content": "otters"}, {"content": "herons"}])
    await use(memory.UPDATE, memories=[{"id": gone.id, "content": None}])
    await use(memory.GET, keys=["k"])
    await use(memory.QUERY)
    await use(memory.SEARCH, query="otters")
    await use(memory.DELETE, ids=[gone.id])
    await use(retrieval.SEARCH, query={"content": "otters"}, target={"name": "notes"})
    await use(interaction.OBSERVE, result=await use(interaction.TOOL, call=call("1", "double", n=2)))
    await use(interaction.MCP, operation="discover")
    await use(interaction.OUTPUT, deliveryId="d", message=ANSWER)
    assert results.keys() == {node for worker in runtime.workers() for node in worker.capabilities}
    return list(results.values())


async def use_every_flow(runtime):
    history, offered = Conversation(), await run_mcp_flow(runtime)
    return [
        offered,
        await run_rag_flow(runtime, "otters"),
        await run_skill_flow(runtime, HELLO, context=context.ContextScope(session_id="s")),
        await run_tool_call_flow(runtime, call("2", "double", n="x")),
        await run_mcp_flow(runtime, "m", call("3", "echo", a=1)),
        await run_react_flow(runtime, "Go", tools=[double, *offered.output], history=history),
        history.messages,
    ]


async def test_every_node_and_flow_gives_the_same_typed_results_from_another_runtime():
    async def results(remote):
        review, choice = {"assessment": {"summary": "Good"}, "issues": []}, {"selectedCandidateIds": ["a"]}
        calls = [call("4", "double", n=4), call("5", "m_echo", b=2)]
        model = ScriptedProvider("Hi", "Think", "Hi", review, choice, calls, "Done")
        async with memory.SqliteMemoryStore(":memory:") as store:
            tools = interaction.create_interaction_worker(
                tools=[double], mcp={"m": Outside()}, output=Outside()
            )
            workers = [infer.create_infer_worker(), tools, searcher(store), *bridged_workers(store)]
            async with (
                Runtime(workers=workers, providers={"script": model}, sandbox=EVERYTHING) as far,
                reaching(far) as near,
            ):
                runtime = near if remote else far
                found = await use_every_node(runtime) + await use_every_flow(runtime)
        assert found[-2].unwrap().text == "Done"
        return [re.sub(r"\w{8}(-\w{4}){3}-\w{12}", "<id>", repr(result)) for result in found]

    assert await results(remote=True) == await results(remote=False)


async def test_bridges_reach_a_retrieval_worker_in_another_runtime():
    async with memory.SqliteMemoryStore(":memory:") as store:
        (note,) = await store.write(memory.WriteInput(memories=[memory.MemoryDraft(content="otters float")]))
        async with Runtime(workers=[searcher(store)]) as far, reaching(far, bridged_workers(store)) as near:
            (result,) = (await near.invoke(memory.SEARCH, {"query": "otters"})).unwrap()
            (passage,) = (await run_rag_flow(near, "otters")).context.items
            with pytest.raises(DittoError) as unknown:
                await run_rag_flow(near, "otters", corpus="nope")
    assert (result.memory, passage.content) == (note, note.content)
    assert unknown.value.code == "RETRIEVAL_TARGET_NOT_FOUND"


async def test_one_worker_may_hold_the_nodes_of_two_kinds():
    thinker, actor = infer.create_infer_worker(), interaction.create_interaction_worker(tools=[double])
    nodes = {each.node: each.handler for each in [*thinker.nodes.values(), *actor.nodes.values()]}
    turn = (
        Graph("turn")
        .node("ask", infer.SAMPLE, [], lambda *_: {"messages": HELLO})
        .node(
            "act",
            interaction.TOOL,
            ["ask"],
            lambda _, out: {"call": call("1", "double", n=int(out["ask"].output.text))},
        )
    )

    async def take_turn(_, ctx):
        return (await ctx.run(turn, None))["act"].structured_content

    agent = define_worker(
        "AGENT", nodes={**nodes, "AGENT.TURN": take_turn}, expose=["AGENT.TURN"], resources=thinker.resources
    )
    async with Runtime(
        workers=[agent], providers={"script": ScriptedProvider("21")}, sandbox=EVERYTHING
    ) as runtime:
        assert await runtime.invoke("AGENT.TURN", None) == 42


async def test_a_configured_provider_is_held_to_the_sandbox_of_each_replica():
    worker, request = infer.create_infer_worker(), {"messages": HELLO}
    async with (
        serve(openai_reply("Hi")) as server,
        Runtime(config=server.config(), workers={"open": worker}) as runtime,
    ):
        offline = create_runtime_services(config=server.config(), sandbox=SandboxPolicy())
        await runtime.register(worker, id="offline", services=offline)
        assert (await runtime.invoke(infer.SAMPLE, request, worker_id="open")).unwrap().text == "Hi"
        assert (
            await runtime.invoke(infer.SAMPLE, request, worker_id="offline")
        ).error.code == "PERMISSION_DENIED"
    assert len(server.requests) == 1


async def test_a_replica_runs_commands_through_its_own_executor():
    class Container:
        async def run(self, command, args, *, workspace):
            return CommandResult(stdout=f"{command} {args} in {workspace}", stderr="", exit_code=0)

    worker = interaction.create_interaction_worker(tools=interaction.create_read_only_command_tools())
    services = create_runtime_services(
        sandbox=SandboxPolicy(tools=["pwd"], execute=True), sandbox_executor=Container()
    )
    async with Runtime() as runtime:
        await runtime.register(worker, services=services)
        result = await runtime.invoke(interaction.TOOL, {"call": call("1", "pwd")})
    assert result.content == f"pwd () in {services.sandbox.workspace}"


@pytest.mark.parametrize(
    ("option", "node", "input"),
    [
        ("resolver", context.LOAD, {"sources": [{"uri": "urn:a"}], "resolveReferences": True}),
        ("rag", context.SELECT, {"context": {"items": []}, "purpose": "infer", "strategy": {"kind": "rag"}}),
        ("compressor", context.COMPRESS, {"context": {"items": []}}),
    ],
)
async def test_a_cancel_reaches_the_services_of_context(option, node, input):
    gate = Gate()
    worker = context.create_context_worker(**{option: lambda _, ctx: gate(ctx)})
    async with Runtime(workers=[worker]) as runtime, background(runtime.invoke, node, input) as job:
        await gate.started.wait()
        job.cancel()
    assert (gate.outcome, job.cancelled) == ("cancelled", True)
