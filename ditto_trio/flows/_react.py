"""ReAct: ask a model, run the calls that it asks for, and go round again until it answers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Unpack

import anyio

from ditto_trio._support.contract import Contract
from ditto_trio._support.rules import LIMIT, SECONDS, unlimited_or, whole
from ditto_trio.contracts import (
    ContractError,
    DittoError,
    ErrorInfo,
    JsonObject,
    JsonValue,
    Message,
    ToolCall,
    Usage,
    from_json,
)
from ditto_trio.runtime import Plan, RunOptions, Runtime
from ditto_trio.workers.infer import GenerationConfig, ModelConfig, SampleInput, SampleOutput
from ditto_trio.workers.infer._checks import check_generation, check_sample
from ditto_trio.workers.infer._text import text_of
from ditto_trio.workers.infer._usage import sum_usage
from ditto_trio.workers.interaction import Observation, RegisteredTool

from ._actions import Offer, describe, listed
from ._agent import Agent, Limits, StopReason
from ._conversation import Conversation, checked_messages
from ._runner import engine_of

_CALLS = unlimited_or(whole(0))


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
    prompt: str | Sequence[Message] | None = None,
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
    **options: Unpack[RunOptions],
) -> ReactResult:
    """Let a model answer `prompt`, calling `tools` on the way. With no prompt it goes on from `history`.

    `tools` are registered tools, MCP capabilities and action descriptors. `history` gets the prompt, each
    reply and each result as it comes, and is valid however this ends. `system` goes before it in each request
    and is not added to it. `model`, `generation`, `output_schema` and `metadata` are as in `SampleInput`.

    The limits are on model calls, tool calls, tokens and seconds, and `None` is the configured one. Reaching
    one gives a result, and so does a failure of the model or a tool. A stop, a pause and bad input raise.
    """
    config = engine_of(runner).services.config
    history = Conversation() if history is None else history
    if not isinstance(history, Conversation):
        raise ContractError(f"history must be a Conversation, not {type(history).__name__}.")
    limits = Limits(
        steps=config.max_turns if max_steps is None else max_steps,
        calls=config.react.max_action_calls if max_action_calls is None else max_action_calls,
        tokens=config.react.max_total_tokens if max_total_tokens is None else max_total_tokens,
        seconds=config.timeout if timeout is None else timeout,
    )
    LIMIT.check("max_steps", limits.steps)
    _CALLS.check("max_action_calls", limits.calls)
    LIMIT.check("max_total_tokens", limits.tokens)
    SECONDS.check("timeout", limits.seconds)

    if not isinstance(system, str | None):
        raise ContractError(f"system must be a string, not {type(system).__name__}.")
    news = _messages_of(prompt)
    if not news and not history.messages:
        raise ContractError("There is nothing to answer. Give a prompt, or a history that is not empty.")
    tools = listed(tools)
    given = SampleInput(
        messages=[Message(role="system", content=system)] if system else [],
        model=model,
        generation=generation,
        actions=[describe(tool) for tool in tools] or None,
        output_schema=output_schema,
        metadata=metadata,
    )
    request = from_json(SampleInput, given)
    check_sample(replace(request, messages=news or history.messages))
    if request.generation is not None:
        check_generation(request.generation)

    idempotent = {tool.name for tool in tools if isinstance(tool, RegisteredTool) and tool.idempotent}
    agent = Agent(history, limits, idempotent, options)
    # Around the plan, so that the plan depends on no clock, and a durable run that is out of time can resume.
    with anyio.move_on_after(limits.seconds):
        await runner.plan(agent.react, request, news, max_graphs=math.inf, **options)
    if agent.stop_reason is None:
        agent.stop("timeout", "TIMEOUT", f"The agent did not finish in {limits.seconds:g} s. Raise timeout=.")
    assert agent.stop_reason is not None
    return ReactResult(
        status="completed" if agent.error is None else "partial" if agent.samples else "failed",
        stop_reason=agent.stop_reason,
        result=agent.latest,
        samples=tuple(agent.samples),
        observations=tuple(action.observation for action in agent.actions.values() if action.observation),
        action_requests=tuple(action.call for action in agent.actions.values() if not action.observation),
        usage=sum_usage(agent.usages),
        error=agent.error,
    )


def _messages_of(prompt: str | Sequence[Message] | None) -> list[Message]:
    if not isinstance(prompt, str):
        return [] if prompt is None else checked_messages(prompt)
    # Some vendors refuse a blank message, and would then refuse this history for ever.
    if not prompt.strip():
        raise ContractError("The prompt is blank. To go on from the history, leave it out.")
    return [Message(role="user", content=prompt)]
