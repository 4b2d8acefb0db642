"""A history that a model accepts at every moment, and that says what really happened.

Invariants:

1. A message that asks for calls is followed at once by one result for each, in the order of the calls. They
   are added together, as not started, and each is replaced in place. So no ending needs a repair.
2. Each flow writes a passage of its own. A durable flow that resumes finds its passage by its key, reads only
   what is before it, and keeps what the earlier attempt learned until it knows better.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

from ditto_trio.contracts import ContractError, GraphError, JsonValue, Message, ToolCall, from_json, to_json

_VERSION = 1


@dataclass(slots=True)
class _Passage:
    key: str | None = None  # that of the durable flow that wrote it
    messages: list[Message] = field(default_factory=list)


class Conversation:
    """The history of an agent. Pass it as `history=` to one ReAct flow after another.

    The flow keeps it up to date as it runs, so it may be read or saved at any time, however the flow ends.
    `messages` to start from are refused unless every tool call in them has its result.
    """

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self._passages = [_Passage(None, checked_messages(messages))]
        self._in_use = False

    @property
    def messages(self) -> tuple[Message, ...]:
        """The messages so far, oldest first."""
        return tuple(chain.from_iterable(passage.messages for passage in self._passages))

    def to_json(self) -> dict[str, JsonValue]:
        """Give a copy as plain data for `json.dumps`, with the version of its format."""
        runs, start = {}, 0
        for passage in self._passages:
            if passage.key is not None:
                runs[passage.key] = [start, start + len(passage.messages)]
            start += len(passage.messages)
        saved = {"version": _VERSION, "messages": to_json(self.messages)}
        return saved | {"durableRuns": runs} if runs else saved

    @classmethod
    def from_json(cls, data: JsonValue) -> Self:
        """Restore what `to_json` gave, or raise a `ContractError` that says what is wrong with it."""
        version = data.get("version") if isinstance(data, Mapping) else None
        if type(version) is int and version > _VERSION:
            raise ContractError(
                f"This conversation was saved in format {version}, and this ditto_trio reads format "
                f"{_VERSION}. Upgrade ditto_trio.",
                code="UNSUPPORTED_VERSION",
            )
        if version != _VERSION or not isinstance(data.get("messages"), list):
            raise ContractError(
                "A saved conversation is an object with a version and a list of messages. "
                "Pass what to_json() gave, after json.loads if it was stored as text."
            )
        conversation = cls(data["messages"])
        conversation._divide(from_json(dict[str, tuple[int, int]], data.get("durableRuns", {})))
        return conversation

    def __eq__(self, other: object) -> bool:
        return self.messages == other.messages if isinstance(other, Conversation) else NotImplemented

    def __repr__(self) -> str:
        return f"<Conversation of {len(self.messages)} messages>"

    def _divide(self, runs: Mapping[str, tuple[int, int]]) -> None:
        messages, passages, done = self._passages[0].messages, [], 0
        for key, (start, stop) in sorted(runs.items(), key=lambda run: run[1]):
            edges = [messages[at] for at in (start, stop) if 0 <= at < len(messages)]
            if not done <= start <= stop <= len(messages) or any(edge.role == "tool" for edge in edges):
                raise ContractError(
                    "A saved conversation's durableRuns do not fit its messages. If you have edited the "
                    "messages, remove durableRuns."
                )
            passages += [_Passage(None, messages[done:start]), _Passage(key, messages[start:stop])]
            done = stop
        self._passages = [*passages, _Passage(None, messages[done:])]

    @contextmanager
    def _write(self, key: str | None) -> Iterator["Transcript"]:
        if self._in_use:
            raise GraphError(
                "Another flow is using this Conversation. Stop it and wait for it to end first.",
                code="CONVERSATION_BUSY",
            )
        keys = [passage.key for passage in self._passages]
        at = keys.index(key) if key is not None and key in keys else len(keys)
        if at == len(keys):
            self._passages.append(_Passage(key))
        before = [message for passage in self._passages[:at] for message in passage.messages]
        self._in_use = True
        try:
            yield Transcript(before, self._passages[at].messages)
        finally:
            self._in_use = False


class Transcript:
    """The history as one attempt at a flow knows it. What it adds goes through to the flow's passage."""

    def __init__(self, before: list[Message], passage: list[Message]) -> None:
        self.messages = before
        self._start = len(before)
        self._passage = passage

    def add(self, messages: Sequence[Message], results: Sequence[Message] = ()) -> None:
        """Add messages, with the first `results` of the calls that the last of them asks for."""
        at = len(self.messages) - self._start
        self.messages += [*messages, *results]
        if self._passage[at : at + len(messages)] != list(messages):
            self._passage[at:] = [*messages, *results]

    def replace(self, place: int, message: Message) -> None:
        """Put a newer result in the place of an older one."""
        self.messages[place] = self._passage[place - self._start] = message


def tool_message(call: ToolCall, status: str, content: JsonValue) -> Message:
    """Give the message that answers a call."""
    metadata: dict[str, JsonValue] = {"actionRequestId": call.id, "name": call.name, "status": status}
    if status != "success":
        metadata["isError"] = True
    return Message(role="tool", content=content, metadata=metadata)


def checked_messages(given: Iterable[Message]) -> list[Message]:
    """Give a copy of some messages, unless a call in them lacks its result or a result its call."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise ContractError(
            f"Expected a list of Message, not {type(given).__name__}. To restore a saved conversation, use "
            "Conversation.from_json."
        )
    messages = from_json(list[Message], list(given))
    unanswered: list[str] = []
    for place, message in enumerate(messages):
        metadata = message.metadata or {}
        if message.role == "tool":
            if metadata.get("actionRequestId") not in unanswered:
                raise ContractError(
                    f"Message {place} is a tool's result, but its metadata.actionRequestId names no open "
                    "call of the assistant message before it."
                )
            unanswered.remove(metadata["actionRequestId"])
        elif unanswered:
            break
        elif "actionRequests" in metadata:
            unanswered = [call.id for call in from_json(list[ToolCall], metadata["actionRequests"])]
    if unanswered:
        raise ContractError(
            f"The call {unanswered[0]!r} has no result, so a model would refuse these messages. Follow it "
            "with a tool message whose metadata.actionRequestId is that id."
        )
    return messages
