"""What one model call takes and gives, and the port that makes it."""

import functools
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias, TypeVar

from ditto_trio._support.contract import Contract, Seconds
from ditto_trio._support.messages import text_of
from ditto_trio.contracts import (
    DittoError,
    JsonObject,
    JsonValue,
    Message,
    NodeResult,
    NodeType,
    ToolCall,
    Usage,
    from_json,
    json_schema,
    to_json,
)

T = TypeVar("T")

Report: TypeAlias = Callable[[JsonObject], Awaitable[None]]

_NO_LIMIT = 1e9  # seconds; JSON has no infinity


class InferError(DittoError):
    """A model call that failed. A provider raises it, and the worker turns it into a failed `NodeResult`.

    `retryable` says that the same call may succeed later. `usage` is what a reply cost that came and was
    of no use.
    """

    code = "MODEL_ERROR"

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        retryable: bool | None = None,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(message, code=code)
        self.retryable = retryable
        self.usage = usage


@dataclass(frozen=True, slots=True, kw_only=True, weakref_slot=True)
class ModelConfig(Contract):
    """Which model answers. What is left out comes from the worker and the configuration.

    `endpoint`, if given, must be the provider's base URL. `provider_options` are extra request fields.
    """

    model: str | None = None
    provider: str | None = None
    endpoint: str | None = None
    provider_options: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True, weakref_slot=True)
class GenerationConfig(Contract):
    """Sampling settings. Each one that is set replaces the default of that name."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_tokens: int | None = None
    stop: Sequence[str] | None = None
    seed: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ActionTarget(Contract):
    """Where a flow sends an action: to a `tool_name`, to a `tool_name` on an MCP `server`, or to a `node`."""

    kind: Literal["tool", "mcp", "node"]
    tool_name: str | None = None
    server: str | None = None
    node: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True, weakref_slot=True)
class ActionDescriptor(Contract):
    """Something that the model may ask for. INFER never runs it, and the model never sees `target`."""

    name: str
    input_schema: JsonObject
    description: str | None = None
    target: ActionTarget | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SampleInput(Contract):
    """One model call.

    `output_schema` asks for a JSON answer. It takes a JSON Schema, or a type such as a dataclass, which is
    replaced by its schema at once so that the input stays plain data. `metadata` is for custom providers.

    `timeout` is this call's limit in seconds, in place of the worker's. `cache_prompt` turns on prompt
    caching where a vendor has to be asked for it. With `keep_slips`, a call of an unknown tool or with broken
    arguments is no failure but an entry of the reply's `slips`, and the caller checks the answer itself.

    A reply that does not fit `output_schema` fails with the place and the reason. Lone surrogates become
    U+FFFD, and `reference` parts are sent as text and never fetched.

    `actions` offers tools, and none of them is run. Answer each of the reply's `action_requests` with a tool
    message. These keys of a message's `metadata` are read:

    - `actionRequestId`, `name` and `isError`, on a tool message: the call that it answers, and whether that
      failed.
    - `actionRequests`, on an assistant message: its calls, as `{id, name, arguments}`.
    - `replay`, on an assistant message: reasoning and signatures that the vendor needs back, as plain JSON.
    - `interrupted`, on an assistant message that was cut short. An empty reply is sent as "(interrupted)" or
      "(no reply)", and a last one is followed by "Continue".
    """

    messages: Sequence[Message]
    model: ModelConfig | None = None
    generation: GenerationConfig | None = None
    actions: Sequence[ActionDescriptor] | None = None
    output_schema: JsonValue = None
    metadata: JsonObject | None = None
    timeout: Seconds | None = None
    cache_prompt: bool | None = None
    keep_slips: bool | None = None

    def __post_init__(self) -> None:
        if self.timeout == math.inf:
            object.__setattr__(self, "timeout", _NO_LIMIT)
        if self.output_schema is not None and not isinstance(
            self.output_schema, Mapping | Sequence | int | float
        ):
            object.__setattr__(self, "output_schema", to_json(_schema_of(self.output_schema)))


_schema_of = functools.lru_cache(maxsize=256)(json_schema)


@dataclass(frozen=True, slots=True, kw_only=True)
class SampleOutput(Contract):
    """A model's reply. Append `message` to the history as it is: its metadata is needed on the next turn.

    `value` is the validated answer to an `output_schema`. `usage` is `None` when it is not known. `slips`
    maps the ids of calls that must not run to what the model should be told of them. `model` is the name that
    the server gave, and `requested_model` the one that was asked for, if that differs.

    A reply that reaches `max_tokens`, or that Anthropic pauses, is a success whose `finish_reason` is
    `"length"`. A call whose id is empty, or is already in the history, gets a new one.
    """

    message: Message
    finish_reason: Literal["stop", "length", "action_request", "cancelled", "error"]
    action_requests: tuple[ToolCall, ...] | None = None
    value: JsonValue = None
    usage: Usage | None = None
    provider: str | None = None
    model: str | None = None
    slips: Mapping[str, str] | None = None
    vendor: str | None = None
    requested_model: str | None = None

    @property
    def text(self) -> str:
        """The reply as text."""
        return text_of(self.message.content)

    def value_as(self, type: type[T]) -> T:
        """Give `value` as the type that was the request's `output_schema`."""
        return from_json(type, self.value, lenient=True)


class ModelProvider(Protocol):
    """Makes model calls. Pass yours as `Runtime(providers={name: provider})`."""

    async def invoke(self, request: SampleInput, report: Report, /) -> SampleOutput:
        """Answer `request`, whose `model` and `generation` have their defaults, or raise `InferError`.

        To stream, await `report({"type": "text_delta", "delta": text})`, or `"reasoning_delta"`, on the way.
        """


SAMPLE: NodeType[SampleInput, NodeResult[SampleOutput]] = NodeType(
    "INFER.REASONING.SAMPLE", SampleInput, NodeResult[SampleOutput], idempotent=True, decodes_input=True
)
"""Make one model call."""
