"""The history of an agent, as its user holds it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Self, TypeAlias

from ditto_trio._support.messages import checked_message, content_of, text_of
from ditto_trio._support.text import well_formed
from ditto_trio.contracts import ContractError, JsonValue, Media, Message, ToolCall, from_json, to_json

from ._log import Log, Summary, starts_turn

_VERSION = 1

Prompt: TypeAlias = str | Media | Message | Sequence[str | Media] | Sequence[Message] | None


class Conversation:
    """The history of an agent. Pass it as `history=` to one run after another.

    A run keeps it up to date, so it may be read or saved at any time, however the run ends. `messages` to
    start from are refused unless every tool call in them has its result.
    """

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self._log = Log(checked_messages(messages))

    @property
    def messages(self) -> tuple[Message, ...]:
        """The messages so far, oldest first."""
        return tuple(self._log.messages)

    @property
    def agent(self) -> str | None:
        """The name of the agent that the conversation was last handed to, which answers the next prompt."""
        return self._log.agent

    def cut_last_reply(self, heard: str) -> None:
        """Keep only the part of the last reply that the user heard, and mark that reply as interrupted.

        `heard` is the start of that reply, or of all that was said since the user last spoke. Tool calls and
        their results stay, since they happened.
        """
        if not isinstance(heard, str):
            raise ContractError(f"heard must be a string, not {type(heard).__name__}.")
        log = self._log
        log.require_free()
        replies = []
        for place in reversed(range(len(log.messages))):
            message = log.messages[place]
            if starts_turn(message):
                break
            if message.role == "assistant" and (text := text_of(message.content)).strip():
                replies.append((place, text))
        kept = _share_out(heard, replies[:1])
        if kept is None and (kept := _share_out(heard, replies[::-1])) is None:
            raise ContractError("heard is not how the last reply begins. Pass the text that was played.")
        for place in sorted(kept, reverse=True):
            log.splice(place, place + 1, _cut(log.messages[place], kept[place]))

    def to_json(self) -> dict[str, JsonValue]:
        """Give a copy as plain data for `json.dumps`, with the version of its format."""
        log = self._log
        optional = {"durableRuns": log.runs, "agent": log.agent, "summary": log.summary}
        saved = {"version": _VERSION, "messages": to_json(log.messages)}
        return saved | {key: to_json(value) for key, value in optional.items() if value}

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
        log = log_of(conversation)
        log.restore_runs(from_json(dict[str, tuple[int, int]], data.get("durableRuns", {})))
        log.agent = from_json(str | None, data.get("agent"))
        log.summary = from_json(Summary | None, data.get("summary"))
        return conversation

    def __eq__(self, other: object) -> bool:
        return self.messages == other.messages if isinstance(other, Conversation) else NotImplemented

    def __repr__(self) -> str:
        return f"<Conversation of {len(self._log.messages)} messages>"


def log_of(history: Conversation) -> Log:
    """Give the side of a conversation that only the loop may write to."""
    if not isinstance(history, Conversation):
        raise ContractError(f"history must be a Conversation, not {type(history).__name__}.")
    return history._log  # noqa: SLF001 (the one door to it, kept out of the public names)


def _share_out(heard: str, replies: Sequence[tuple[int, str]]) -> dict[int, str] | None:
    """Give what is left of each reply that was not heard out, or None if they do not begin with `heard`."""
    unmatched = "".join(heard.split())  # speech keeps no spaces or line breaks
    kept = {}
    for place, text in replies:
        ends = [at + 1 for at, character in enumerate(text) if not character.isspace()]
        count = min(len(ends), len(unmatched))
        if "".join(text.split())[:count] != unmatched[:count]:
            return None
        if count < len(ends):
            kept[place] = text[: ends[count - 1]] if count else ""
        unmatched = unmatched[count:]
    return None if unmatched else kept


def _cut(reply: Message, text: str) -> list[Message]:
    # The rest of the metadata is the vendor's own copy of the whole reply, which would be sent instead.
    calls = (reply.metadata or {}).get("actionRequests")
    metadata = {"interrupted": True} | ({"actionRequests": calls} if calls else {})
    return [replace(reply, content=text, metadata=metadata)] if text or calls else []


def messages_of(prompt: Prompt, history: Conversation) -> list[Message]:
    """Give a prompt as messages, unless it is blank or there would be nothing to answer."""
    earlier = log_of(history).messages
    messages = [] if prompt is None else _as_messages(prompt)
    if not messages and not earlier:
        raise ContractError("There is nothing to answer. Give a prompt, or a history that is not empty.")
    return messages


def _as_messages(prompt: JsonValue) -> list[Message]:
    if isinstance(prompt, str):
        # Some vendors refuse a blank message, and would then refuse this history for ever.
        if not prompt.strip():
            raise ContractError("The prompt is blank. To go on from the history, leave it out.")
        return [checked_message(Message(role="user", content=prompt))]
    if isinstance(prompt, Media) or (isinstance(prompt, list | tuple) and any(map(_is_part, prompt))):
        return [checked_message(Message(role="user", content=content_of(prompt) or prompt))]
    return checked_messages(prompt)


def _is_part(item: object) -> bool:
    return isinstance(item, Mapping) and "type" in item


def _decoded(given: list[Message]) -> list[Message]:
    if all(isinstance(message, Message) for message in given):
        with suppress(ContractError):  # below, the error also says which message is wrong
            return [checked_message(message) for message in given]  # the same objects, whose JSON is kept
    return from_json(list[Message], well_formed(to_json(given)))


def checked_messages(given: Iterable[Message]) -> list[Message]:
    """Give a copy of some messages, unless a call in them lacks its result or a result its call."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise ContractError(
            f"Expected a list of Message, not {type(given).__name__}. To restore a saved conversation, use "
            "Conversation.from_json."
        )
    messages = _decoded(list(given))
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
