"""A reply while it arrives. Each vendor's subclass reads its events into the same fields."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from ditto_trio._support.messages import parse_json
from ditto_trio._support.text import well_formed
from ditto_trio.contracts import JsonObject, JsonValue, Message, ToolCall, Usage

from .._contracts import InferError, SampleInput, SampleOutput
from .._slips import CallIds, broken_arguments

Finish = Literal["stop", "length"]


def join(pieces: list[str]) -> str:
    """Join streamed text. A server that counts in UTF-16 can split one character between two pieces."""
    text: str = well_formed("".join(pieces))
    return text


class Reply(ABC):
    """Holds no I/O. An event of the wrong shape may raise any lookup or type error."""

    kind: ClassVar[str]
    finishes: ClassVar[Mapping[str, Finish]]

    def __init__(self, request: SampleInput) -> None:
        self._request = request
        self._ids = CallIds(request.messages)
        self._slips: dict[str, str] = {}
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
        if type(text) is not str and text is not None:
            raise TypeError("text that is not a string")
        if text:
            self.started = True
            self.deltas.append({"type": "reasoning_delta" if reasoning else "text_delta", "delta": text})
            if not reasoning:
                self.text.append(text)

    def finish(self) -> Finish | None:
        """Give our word for the vendor's reason, or None if the model failed or refused."""
        return "stop" if self.reason is None else self.finishes.get(self.reason)

    def call(self, id: str | None, name: str, given: JsonValue) -> ToolCall:
        """Give a call with an id of its own, from its arguments' text or value. No text means none."""
        if self.finish() == "length" and self.reason != "pause_turn":
            raise InferError(
                "The reply reached its token limit while asking for an action. Raise generation.maxTokens.",
                code="INCOMPLETE_MODEL_OUTPUT",
            )
        id = self._ids.unique(id)
        try:
            value = (parse_json(given) if given.strip() else {}) if isinstance(given, str) else given
        except ValueError:
            value = None
        if not isinstance(value, dict):
            self._slips[id], value = broken_arguments(name, self._request), {}
        return ToolCall(id=id, name=name, arguments=value)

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
            slips=self._slips or None,
            usage=self.usage,
            model=self.model,
        )
