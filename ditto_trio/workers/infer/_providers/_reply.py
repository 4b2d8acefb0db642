"""A reply while it arrives. Each vendor's subclass reads its events into the same fields."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from ditto_trio.contracts import JsonObject, JsonValue, Message, ToolCall, Usage

from .._contracts import InferError, SampleOutput
from .._model import invalid_output
from .._text import parse_json

Finish = Literal["stop", "length"]


def join(pieces: list[str]) -> str:
    """Join streamed text. A server that counts in UTF-16 can split one character between two pieces."""
    text = "".join(pieces)
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def new_call_id() -> str:
    """Give an id for a call that came without one."""
    return f"call_{uuid.uuid4().hex[:24]}"


class Reply(ABC):
    """Holds no I/O. An event of the wrong shape may raise any lookup or type error."""

    kind: ClassVar[str]
    finishes: ClassVar[Mapping[str, Finish]]

    def __init__(self) -> None:
        self.deltas: list[JsonObject] = []  # not yet reported
        self.text: list[str] = []
        self.started = False  # whether the model has produced anything
        self.ended = False  # whether the stream's end marker has come
        self.reason: str | None = None  # the vendor's word for why the reply ended
        self.usage: Usage | None = None
        self.model: str | None = None

    @abstractmethod
    def take_event(self, event: dict[str, Any]) -> None:
        """Read one event of a stream."""

    @abstractmethod
    def take_whole(self, body: dict[str, Any]) -> None:
        """Read a reply that was not streamed."""

    @abstractmethod
    def conclude(self) -> tuple[list[ToolCall], JsonValue]:
        """Give the calls, and whatever must go back unchanged on the next turn."""

    def say(self, text: str | None, *, reasoning: bool = False) -> None:
        """Take a piece of the answer, or of the reasoning."""
        if not isinstance(text, str | None):
            raise TypeError("text that is not a string")
        if text:
            self.started = True
            self.deltas.append({"type": "reasoning_delta" if reasoning else "text_delta", "delta": text})
            if not reasoning:
                self.text.append(text)

    def finish(self) -> Finish | None:
        """Give our word for the vendor's reason, or None if the model failed or refused."""
        return "stop" if self.reason is None else self.finishes.get(self.reason)

    def arguments(self, name: str, given: JsonValue) -> JsonObject:
        """Give a call's arguments, from their text or their value. No text at all means no arguments."""
        if self.finish() == "length":
            raise InferError(
                "The reply reached its token limit while asking for an action. Raise generation.maxTokens.",
                code="INCOMPLETE_MODEL_OUTPUT",
            )
        try:
            value = (parse_json(given) if given.strip() else {}) if isinstance(given, str) else given
        except ValueError:
            value = None
        if not isinstance(value, dict):
            raise invalid_output(f"the arguments for {name[:100]!r} are not a JSON object.")
        return value

    def output(self) -> SampleOutput:
        """Give the finished reply."""
        if self.reason is None and not self.ended:
            raise InferError("The reply ended before the model had finished.", code="INCOMPLETE_MODEL_OUTPUT")
        if (finish := self.finish()) is None:
            raise InferError(
                f"The model gave no usable answer. The provider's reason is {str(self.reason)[:100]!r}."
            )
        calls, replay = self.conclude()
        metadata = {"replay": {self.kind: replay}} if replay else None
        return SampleOutput(
            message=Message(role="assistant", content=join(self.text), metadata=metadata),
            finish_reason="action_request" if calls else finish,
            action_requests=tuple(calls) or None,
            usage=self.usage,
            model=self.model,
        )
