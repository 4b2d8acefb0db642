"""What a run of an agent gives or raises."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ditto_trio.contracts import DittoError, RunStoppedError, Usage

from ._conversation import Conversation

Output_co = TypeVar("Output_co", covariant=True)


@dataclass(frozen=True, kw_only=True)
class AgentResult(Generic[Output_co]):
    """An answer. `text` is the reply that `output` was read from, and `agent` the name of who gave it.

    `usage` counts sub-agents, hooks and the earlier attempts at a durable run.
    """

    output: Output_co
    text: str = field(repr=False)
    usage: Usage
    history: Conversation
    agent: str


class AgentError(DittoError):
    """A run ended without an answer. `history` is valid and true, and `usage` is what had been spent.

    The code is MAX_STEPS, MAX_TOKENS, MAX_COST, COST_UNAVAILABLE, TIMEOUT, TOO_MANY_RETRIES, RUN_STOPPED,
    TOOL_FAILED (with the tool's own exception as the cause), or that of the model's or the tool's failure.
    `retryable` is true if a model call failed for a reason that may pass, such as an outage.
    """

    code = "AGENT_FAILED"
    retryable = False

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.usage = Usage()
        self.history = Conversation()


class AgentStoppedError(AgentError, RunStoppedError):
    """A stop, which the handlers of either kind of error catch."""

    code = "RUN_STOPPED"
