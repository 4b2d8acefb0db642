"""The four flows that end in a context: RAG, skill, tool call and MCP. Each is a plan of one graph."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar, Unpack, overload

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.contract import Contract
from ditto_trio.contracts import (
    ContractError,
    JsonObject,
    JsonValue,
    Message,
    MisuseError,
    Reference,
    ToolCall,
    to_json,
)
from ditto_trio.runtime import Graph, Plan, Results, RunOptions, Runtime
from ditto_trio.workers.context import (
    LOAD,
    SELECT,
    UPDATE,
    Context,
    ContextIngress,
    ContextItem,
    ContextScope,
    ContextSelection,
    LoadInput,
    SelectInput,
    SelectStrategy,
    UpdateInput,
)
from ditto_trio.workers.interaction import (
    MCP,
    OBSERVE,
    TOOL,
    ExternalResult,
    McpCapability,
    McpInput,
    Observation,
    ObserveInput,
    ToolInput,
)

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class FlowResult(Contract, Generic[T]):
    """What a flow's main node gave, and the context after it. A call to a tool also has an `observation`."""

    output: T
    context: Context
    observation: Observation | None = None


async def run_rag_flow(
    runner: Runtime | Plan,
    query: JsonValue,
    *,
    context: Context | ContextScope | None = None,
    corpus: str | Reference | None = None,
    limit: int | None = None,
    max_tokens: int | None = None,
    purpose: Literal["infer", "memory"] = "infer",
    strategy_options: JsonObject | None = None,
    **options: Unpack[RunOptions],
) -> FlowResult[ContextSelection]:
    """Select what answers `query`, with the CONTEXT worker's `rag` strategy. No stored context changes.

    The selection holds the protected items of `context`, and then the best passages that fit. `corpus` and
    `strategy_options` go to the strategy, and `purpose` is SELECT's.
    """
    request = SelectInput(
        purpose=purpose,
        query=query,
        limit=limit,
        max_tokens=max_tokens,
        strategy=SelectStrategy(kind="rag", corpus=corpus, options=strategy_options),
        **_place(context),
    )
    selection = (await _run(runner, _RAG, request, options))["select"]
    return FlowResult(output=selection, context=selection.context)


async def run_skill_flow(
    runner: Runtime | Plan,
    sources: Sequence[ContextItem | Message | Reference],
    *,
    context: Context | ContextScope | None = None,
    resolve_references: bool = False,
    **options: Unpack[RunOptions],
) -> FlowResult[Context]:
    """Load a skill's `sources`, and add them to `context` if one is given. The output is the skill alone.

    The flow does not know a skill's name, so the `skills` permission is yours to check, with
    `runtime.services.sandbox.require("skills", name)`.
    """
    load = LoadInput(sources=sources, resolve_references=resolve_references)
    results = await _run(runner, _SKILL, (load, None if context is None else _update(context)), options)
    return FlowResult(output=results["load"], context=results.get("update", results["load"]))


async def run_tool_call_flow(
    runner: Runtime | Plan,
    call: ToolCall,
    *,
    context: Context | ContextScope | None = None,
    **options: Unpack[RunOptions],
) -> FlowResult[ExternalResult]:
    """Call a registered tool, and add what came of it, success or not, to `context`.

    The new item's id is `observation:` and a hash. Its metadata is the observation's, with `callId`,
    `source`, `status`, `messageRole`, `messageName`, and any `errorCode` and `references`. If the context
    holds the model's request for that call, the two stay or go together.

    Adding it can fail after the tool has had its effect: the context may be full, or its scope may have
    expired. With a `record`, the tool's result is then still in `record.steps["act"].output`.
    """
    results = await _run(runner, _TOOL_CALL, (ToolInput(call=call), _update(context)), options)
    return FlowResult(output=results["act"], context=results["update"], observation=results["observe"])


@overload
async def run_mcp_flow(
    runner: Runtime | Plan,
    server: str | None = None,
    *,
    context: Context | ContextScope | None = None,
    **options: Unpack[RunOptions],
) -> FlowResult[tuple[McpCapability, ...]]: ...
@overload
async def run_mcp_flow(
    runner: Runtime | Plan,
    server: str,
    call: ToolCall,
    *,
    context: Context | ContextScope | None = None,
    **options: Unpack[RunOptions],
) -> FlowResult[ExternalResult]: ...
async def run_mcp_flow(
    runner: Runtime | Plan,
    server: str | None = None,
    call: ToolCall | None = None,
    *,
    context: Context | ContextScope | None = None,
    **options: Unpack[RunOptions],
) -> FlowResult[Any]:
    """Make a `call` on an MCP server, and add what came of it to `context`.

    With no call, list the tools of `server`, or of every server, and leave the context as it is.
    """
    update = _update(context)
    if call is None:
        discover = McpInput(operation="discover", server=server)
        results = await _run(runner, _MCP_DISCOVERY, (discover, update), options)
        return FlowResult(output=results["act"].capabilities, context=results.get("load", update.context))
    invoke = McpInput(operation="invoke", server=server, call=call)
    results = await _run(runner, _MCP_CALL, (invoke, update), options)
    return FlowResult(output=results["act"].result, context=results["update"], observation=results["observe"])


async def _run(runner: Runtime | Plan, graph: Graph[T], input: T, options: RunOptions) -> Results:
    async def flow(plan: Plan, input: T) -> Results:
        return await plan.run(graph, input)

    check_runner(runner)
    flow.__name__ = graph.id  # what errors, traces and checkpoints call the plan
    return await runner.plan(flow, input, **options)


def _place(context: Context | ContextScope | None) -> dict[str, Any]:
    if isinstance(context, ContextScope):
        return {"scope": context}
    # Checked here, because the node that would refuse it runs after the tool has had its effect.
    if not isinstance(context, Context | None):
        raise ContractError(f"context must be a Context or a ContextScope, not {type(context).__name__}.")
    return {"context": context or Context(items=())}


def _update(context: Context | ContextScope | None) -> UpdateInput:
    return UpdateInput(**_place(context))


def _with_observation(update: UpdateInput, observation: Observation) -> UpdateInput:
    plain = to_json(observation)
    # The id is a hash of unsorted JSON, so the keys are in the TypeScript runtime's order.
    message = plain["message"] = {"role": None, "name": None} | plain["message"]
    hints = {
        "callId": observation.call_id,
        "source": observation.source,
        "status": observation.status,
        "messageRole": message["role"],
        "messageName": message["name"],
        "errorCode": observation.error and observation.error.code,
        "references": plain.get("references"),
    }
    ingress = ContextIngress(
        id=f"observation:{hashlib.sha256(dump_json([observation.call_id, plain])).hexdigest()}",
        source_node=OBSERVE.name,
        content=message["content"],
        metadata=plain.get("metadata", {}) | {key: hint for key, hint in hints.items() if hint is not None},
    )
    return replace(update, ingress=[ingress])


_RAG = Graph[SelectInput]("rag").node("select", SELECT, [], lambda request, _: request)

_SKILL = (
    Graph[tuple[LoadInput, Any]]("skill")
    .node("load", LOAD, [], lambda input, _: input[0])
    .node(
        "update",
        UPDATE,
        ["load"],
        lambda input, out: replace(input[1], add=out["load"].items),
        when=lambda input, _: input[1] is not None,
    )
)

_TOOL_CALL = (
    Graph[tuple[ToolInput, UpdateInput]]("tool_call")
    .node("act", TOOL, [], lambda input, _: input[0])
    .node("observe", OBSERVE, ["act"], lambda _, out: ObserveInput(result=out["act"]))
    .node("update", UPDATE, ["observe"], lambda input, out: _with_observation(input[1], out["observe"]))
)

_MCP_CALL = (
    Graph[tuple[McpInput, UpdateInput]]("mcp_call")
    .node("act", MCP, [], lambda input, _: input[0])
    .node("observe", OBSERVE, ["act"], lambda _, out: ObserveInput(result=out["act"].result))
    .node("update", UPDATE, ["observe"], lambda input, out: _with_observation(input[1], out["observe"]))
)

_MCP_DISCOVERY = (
    Graph[tuple[McpInput, UpdateInput]]("mcp_discovery")
    .node("act", MCP, [], lambda input, _: input[0])
    .node("load", LOAD, [], lambda input, _: LoadInput(scope=input[1].scope), when=lambda i, _: i[1].scope)
)


def check_runner(runner: Runtime | Plan) -> Runtime | Plan:
    """Refuse a first argument that cannot run a flow."""
    if not isinstance(runner, Runtime | Plan):
        raise MisuseError(f"A flow's first argument is a Runtime or a Plan, not {type(runner).__name__}.")
    return runner
