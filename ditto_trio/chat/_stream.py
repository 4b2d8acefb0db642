"""Telling a client of a turn, by comparing the turn with what that client has been told.

Nothing is queued, so a slow client neither holds the agent up nor fills memory: it gets larger deltas.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, TypeAlias

from ditto_trio._support.messages import is_media, text_of
from ditto_trio.contracts import JsonValue, Message, ToolCall

from ._asks import Ask
from ._turns import Part, Turn, in_steps

Chunk: TypeAlias = dict[str, JsonValue]


class Encoder(ABC):
    """One request and its response, in one protocol. It does no I/O."""

    headers: ClassVar[Mapping[str, str]] = {}
    end_marker: ClassVar[str] = ""

    def __init__(self, ask: Ask) -> None:
        self.ask = ask
        self.told: dict[str, Part] = {}

    def news(self, turn: Turn) -> Iterator[Chunk]:
        """Give the chunks that bring the client up to date."""
        for number, step in enumerate(in_steps(turn.parts.values())):
            if step[0].id not in self.told:
                yield from self.begin_step(number == 0)
            parents = {part.within for part in step}
            results = []  # of sub-agents, which must come after all that those did
            for part in step:
                old, self.told[part.id] = self.told.get(part.id), part
                if part.call is None:
                    yield from () if old is part else self.text(part, old)
                    continue
                if old is None:
                    yield from self.call(part, part.call)
                if part.is_open or (old is not None and old.status == part.status):
                    continue
                if part.id in parents:
                    results.append(part)
                else:
                    yield from self.result(part)
            for part in reversed(results):
                yield from self.result(part)

    @abstractmethod
    def begin(self, turn: Turn) -> Iterator[Chunk]:
        """Open the response."""

    @abstractmethod
    def begin_step(self, is_first: bool) -> Iterator[Chunk]:
        """Mark the start of a reply of the top agent."""

    @abstractmethod
    def text(self, part: Part, old: Part | None) -> Iterator[Chunk]:
        """Send what is new of a text or of reasoning."""

    @abstractmethod
    def call(self, part: Part, call: ToolCall) -> Iterator[Chunk]:
        """Send a new call."""

    @abstractmethod
    def result(self, part: Part) -> Iterator[Chunk]:
        """Send what became of a call."""

    @abstractmethod
    def end(self, turn: Turn) -> Iterator[Chunk]:
        """Close the response."""

    @staticmethod
    @abstractmethod
    def messages(turn: Turn, history: Sequence[Message]) -> Iterator[Chunk]:
        """Give a turn as the client would hold it."""


def split_prompt(prompt: Message) -> tuple[str, list[Chunk]]:
    """Give the text of a prompt, and the media parts that were attached to it."""
    parts = prompt.content if isinstance(prompt.content, list) else []
    files = [part for part in parts if is_media(part) and part.get("type") == "media"]
    rest = [part for part in parts if not is_media(part)] if files else prompt.content
    return text_of(rest) if rest else "", files
