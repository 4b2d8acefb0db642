"""ReAct: ask a model, run the calls that it asks for, and go round again until it answers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, Unpack

import anyio

from ditto_trio._support.contract import Contract
from ditto_trio._support.messages import text_of
from ditto_trio._support.rules import LIMIT, SECONDS, unlimited_or, whole
from ditto_trio._support.schema import schema_validator
from ditto_trio._support.text import well_formed
from ditto_trio._support.usage import sum_usage
from ditto_trio.agents import AgentError, Conversation
from ditto_trio.agents.lowlevel import describe_tool, messages_of, open_transcript, starting_messages
from ditto_trio.contracts import (
    ContractError,
    DittoError,
    ErrorInfo,
    JsonObject,
    JsonValue,
    Media,
    Message,
    NodeType,
    ToolCall,
    Usage,
    from_json,
)
from ditto_trio.runtime import Plan, RunOptions, Runtime
from ditto_trio.workers.infer import (
    ActionDescriptor,
    ActionTarget,
    GenerationConfig,
    ModelConfig,
    SampleInput,
    SampleOutput,
    check_request,
)
from ditto_trio.workers.interaction import McpCapability, Observation, RegisteredTool, name_mcp_tools

from ._context_flows import check_runner
from ._react_loop import Limits, ReactLoop

Offer: TypeAlias = RegisteredTool | McpCapability | ActionDescriptor
StopReason: TypeAlias = Literal[
    "completed",
    "max_steps",
    "max_action_calls",
    "max_tokens",
    "timeout",
    "cancelled",
    "dependency_failed",
    "error",
]

_LIMIT_REASONS: dict[str, StopReason] = {
    "MAX_STEPS": "max_steps",
    "MAX_ACTION_CALLS": "max_action_calls",
    "MAX_TOKENS": "max_tokens",
}
_COUNT = unlimited_or(whole(0))


@dataclass(frozen=True, slots=True, kw_only=True)
class ReactResult(Contract):
    """How a ReAct flow ended. Unless `status` is `"completed"`, `error` says why and what to do.

    `result` is the model's latest reply, whole or not. `samples` are its finished replies, `observations` the
    answers to their calls, and `action_requests` the calls that got none. `usage` is `None` if unknown.
    """

    status: Literal["completed", "partial", "failed"]
    stop_reason: StopReason
    result: Message
    samples: tuple[SampleOutput, ...]
    observations: tuple[Observation, ...]
    action_requests: tuple[ToolCall, ...]
    usage: Usage | None = None
    error: ErrorInfo | None = None

    @property
    def text(self) -> str:
        """`result` as text."""
        return text_of(self.result.content)

    def unwrap(self) -> SampleOutput:
        """Give the model's final answer, or raise a `DittoError` with the code and message of `error`."""
        if self.error is not None:
            raise DittoError(self.error.message, code=self.error.code)
        return self.samples[-1]


async def run_react_flow(
    runner: Runtime | Plan,
    prompt: str | Sequence[str | Media] | Sequence[Message] | None = None,
    *,
    tools: Iterable[Offer] = (),
    history: Conversation | None = None,
    system: str | None = None,
    model: ModelConfig | None = None,
    generation: GenerationConfig | None = None,
    output_schema: JsonValue = None,
    metadata: JsonObject | None = None,
    max_steps: float | None = None,
    max_action_calls: float | None = None,
    max_total_tokens: float | None = None,
    timeout: float | None = None,
    retries: int = 0,
    **options: Unpack[RunOptions],
) -> ReactResult:
    """Let a model answer `prompt`, calling `tools` on the way. With no prompt it goes on from `history`.

    `tools` are registered tools, MCP capabilities and action descriptors. `history` gets the prompt, each
    reply and each result as it comes, and is valid however this ends. `system` goes before it in each request
    and is not added to it. `model`, `generation`, `output_schema` and `metadata` are as in `SampleInput`.

    The limits are on model calls, tool calls, tokens and seconds, and `None` is the configured one. Reaching
    one gives a result, and so does a failure of the model or a tool. A stop, a pause and bad input raise.
    The model may correct `retries` slips in a row: an unknown tool, broken JSON, a wrong or empty answer.
    """
    config = check_runner(runner).services.config
    history = Conversation() if history is None else history
    limits = Limits(
        steps=config.max_turns if max_steps is None else max_steps,
        calls=config.react.max_action_calls if max_action_calls is None else max_action_calls,
        tokens=config.react.max_total_tokens if max_total_tokens is None else max_total_tokens,
        retries=retries,
    )
    LIMIT.check("max_steps", limits.steps)
    _COUNT.check("max_action_calls", limits.calls)
    LIMIT.check("max_total_tokens", limits.tokens)
    _COUNT.check("retries", retries)
    seconds = SECONDS.check("timeout", config.timeout if timeout is None else timeout)

    if not isinstance(system, str | None):
        raise ContractError(f"system must be a string, not {type(system).__name__}.")
    if not isinstance(tools, Iterable):
        raise ContractError("tools must be a list, as in tools=[my_tool].")
    news, tools = messages_of(prompt, history), list(tools)
    given = SampleInput(
        messages=[Message(role="system", content=well_formed(system))] if system else [],
        model=model,
        generation=generation,
        output_schema=output_schema,
        metadata=metadata,
    )
    asked = replace(from_json(SampleInput, given), actions=_describe(tools) or None)
    request = replace(
        asked, keep_slips=True if retries else None, timeout=seconds if seconds > config.timeout else None
    )
    check_request(replace(request, messages=news or history.messages[-1:]))

    idempotent = {tool.name for tool in tools if isinstance(tool, RegisteredTool) and tool.idempotent}
    waiting: RunOptions = {} if "wait_for_worker" in options else {"wait_while_busy": seconds}
    loop = ReactLoop(request, limits, idempotent, waiting)

    async def react(plan: Plan, prompt: list[Message]) -> None:
        with open_transcript(history, plan, prompt) as transcript:
            await loop.run(plan, transcript)

    # Tells this flow from others with its prompt, and is what the first release knew a flow by.
    durable = options.get("checkpoint") or (isinstance(runner, Plan) and runner.key)
    hint = (starting_messages(history, news), (asked, news)) if durable else None
    try:
        # Around the plan, so that a durable run that is out of time can resume.
        with anyio.move_on_after(seconds):
            await runner.plan(react, news, max_graphs=math.inf, strict=False, hint=hint, **options)
            return _result(loop, "completed", None)
    except AgentError as error:
        return _result(loop, _reason_for(error, loop), ErrorInfo(code=error.code, message=str(error)))
    problem = f"The agent did not finish in {seconds:g} s. Raise timeout=."
    return _result(loop, "timeout", ErrorInfo(code="TIMEOUT", message=problem))


def _reason_for(error: AgentError, loop: ReactLoop) -> StopReason:
    if loop.failed_call is not None and loop.failed_call.status in ("timeout", "cancelled"):
        return "timeout" if loop.failed_call.status == "timeout" else "cancelled"
    blamed = loop.acting and error.code != "TOO_MANY_RETRIES"
    return _LIMIT_REASONS.get(error.code, "dependency_failed" if blamed else "error")


def _result(loop: ReactLoop, reason: StopReason, error: ErrorInfo | None) -> ReactResult:
    return ReactResult(
        status="completed" if error is None else "partial" if loop.samples else "failed",
        stop_reason=reason,
        result=loop.latest,
        samples=tuple(loop.samples),
        observations=tuple(action.observation for action in loop.all_actions if action.observation),
        action_requests=tuple(action.call for action in loop.all_actions if not action.observation),
        usage=sum_usage(loop.usages),
        error=error,
    )


def _describe(tools: Sequence[Offer]) -> tuple[ActionDescriptor, ...]:
    """Give what a model is told that it may ask for."""
    taken = [tool.name for tool in tools if isinstance(tool, RegisteredTool | ActionDescriptor)]
    mcp_names = iter(name_mcp_tools([tool for tool in tools if isinstance(tool, McpCapability)], taken))
    return tuple(
        ActionDescriptor(
            name=next(mcp_names),
            description=tool.description,
            input_schema=from_json(JsonObject, tool.input_schema or {"type": "object"}),
            target=ActionTarget(kind="mcp", server=tool.server, tool_name=tool.name),
        )
        if isinstance(tool, McpCapability)
        else _descriptor_of(tool)
        for tool in tools
    )


def _descriptor_of(tool: object) -> ActionDescriptor:
    if isinstance(tool, RegisteredTool):
        return describe_tool(tool)
    if not isinstance(tool, ActionDescriptor):
        raise ContractError(
            "tools takes registered tools, MCP capabilities and action descriptors, not "
            f"{type(tool).__name__}. Put @interaction.tool above a function."
        )
    tool = from_json(ActionDescriptor, tool)
    if tool.target and tool.target.node:
        # Raises now for a wrong name or schema, which is the caller's mistake and not the model's.
        NodeType(tool.target.node)
        schema_validator(tool.input_schema)
    return tool
