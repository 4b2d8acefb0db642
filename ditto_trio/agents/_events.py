"""What a stream shows of a run, as it happens. What a resume restores is not shown again."""

from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from ditto_trio.contracts import JsonValue, ToolCall


@dataclass(frozen=True, slots=True)
class _Event:
    _: KW_ONLY
    agent: tuple[str, ...]
    """The names of the agents from the top down to this one. A handoff replaces the last."""
    within: tuple[str, ...] = ()
    """The ids of the calls of sub-agents that this happens in."""


@dataclass(frozen=True, slots=True)
class TextDelta(_Event):
    """A piece of a reply. `reply` counts this agent's model calls, so it shows where a new reply begins."""

    text: str
    reply: int = 1


@dataclass(frozen=True, slots=True)
class ReasoningDelta(_Event):
    """A piece of the model's reasoning."""

    text: str
    reply: int = 1


@dataclass(frozen=True, slots=True)
class ToolStarted(_Event):
    """A call of a tool, a sub-agent or a handoff has begun. It may yet be refused, or need approval."""

    call: ToolCall


@dataclass(frozen=True, slots=True)
class ToolEnded(_Event):
    """A call has ended. `status` and `content` are what the model is told, and `code` is its error's."""

    call: ToolCall
    status: str
    content: JsonValue
    code: str | None = None


@dataclass(frozen=True, slots=True)
class HandedOff(_Event):
    """The agent named `to` has the conversation from here on."""

    to: str


@dataclass(frozen=True, slots=True)
class ApprovalNeeded(_Event):
    """A call waits for approval. `id` is for `Checkpoint.answer`, or `None` if an approver is being asked."""

    call: ToolCall
    id: str | None = None


AgentEvent: TypeAlias = TextDelta | ReasoningDelta | ToolStarted | ToolEnded | HandedOff | ApprovalNeeded
