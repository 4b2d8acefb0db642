"""A conversation as JSON entries, one for each message and part, so that a save writes only what is new.

    history     what `Conversation.to_json` gives, without its messages
    message:N   the Nth message of the history
    turn:N      the header of the Nth turn
    part:N:M    its Mth part

The version of this format is that of the tables in `_tables.py`.
"""

import json
from collections.abc import Mapping
from dataclasses import replace

from ditto_trio._support.messages import text_of
from ditto_trio.agents import Conversation
from ditto_trio.checkpoints import CheckpointError
from ditto_trio.contracts import ContractError, JsonValue, Message, from_json, to_json

from ._turns import Header, Part, Turn, with_outcomes

_LEFT_OUT = "[The attachments are left out, since a request with them failed.]"


class Record:
    """The history and the turns of one conversation, and which of them the store already has."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self.history = Conversation()
        self.turns: list[Turn] = []
        self.size = sum(map(len, entries.values()))
        self._stored: dict[str, object] = {}
        if entries:
            try:
                self._read(entries)
            except (ValueError, LookupError, TypeError, ContractError) as error:
                problem = "This conversation is damaged, or from a newer release. It was left as it is."
                raise CheckpointError(problem, code="UNSUPPORTED_FORMAT") from error
            self._stored = self._values()

    def _read(self, entries: Mapping[str, str]) -> None:
        def numbered(prefix: str) -> list[JsonValue]:
            values: list[JsonValue] = []
            while (key := f"{prefix}:{len(values)}") in entries:
                values.append(json.loads(entries[key]))
            return values

        notes = json.loads(entries["history"])
        self.history = Conversation.from_json(notes | {"messages": numbered("message")})
        for number, header in enumerate(numbered("turn")):
            parts = from_json(list[Part], numbered(f"part:{number}"))
            self.turns.append(Turn(from_json(Header, header), {part.id: part for part in parts}))

    def changes(self) -> tuple[dict[str, str | None], dict[str, object]]:
        """Give the entries to write, and what to pass to `mark_stored` once they are written."""
        if (
            self.turns
            and (header := self.turns[-1].header).prompt
            and len(self.history.messages) > header.start
        ):
            self.turns[-1].header = replace(header, prompt=None)
        values = self._values()
        changed = {key: value for key, value in values.items() if self._stored.get(key) is not value}
        texts: dict[str, str | None] = {key: json.dumps(to_json(value)) for key, value in changed.items()}
        texts |= dict.fromkeys(self._stored.keys() - values.keys())
        if any(not key.startswith("part:") for key in texts):
            notes = {key: value for key, value in self.history.to_json().items() if key != "messages"}
            texts["history"] = json.dumps(notes)
        return texts, values

    def mark_stored(self, values: dict[str, object]) -> None:
        """Leave these out of the next `changes`."""
        self._stored = values

    def _values(self) -> dict[str, object]:
        values: dict[str, object] = {f"message:{n}": each for n, each in enumerate(self.history.messages)}
        for number, turn in enumerate(self.turns):
            values[f"turn:{number}"] = turn.header
            values |= {f"part:{number}:{n}": part for n, part in enumerate(turn.parts.values())}
        return values

    def catch_up(self, run_status: str | None) -> None:
        """End the last turn if its run has ended without it, or is gone, which `None` stands for."""
        if not self.turns or run_status == "running":
            return
        turn = self.turns[-1]
        if turn.header.status == "running":
            turn.follow(self.history.messages[turn.header.start :])
            for part in list(turn.parts.values()):
                # The last save may have come just before the call began.
                if part.status in ("not_started", "paused"):
                    turn.update(part.id, status="running")
            turn.end("interrupted")
        elif turn.header.status == "paused" and run_status in ("stopped", None):
            turn.end("stopped")

    def prepare_to_resume(self) -> None:
        """Remove from the last turn what its run may not have stored, and would then add a second time."""
        turn, messages = self.turns[-1], self.history.messages
        if turn.header.status == "paused":
            return
        turn.take_back()
        if len(messages) == (start := turn.header.start) + 1:
            # A run that was killed before its first write does not know this prompt for its own.
            saved = self.history.to_json()
            places = saved.get("durableRuns", {})
            places = {run: [min(at, start) for at in place] for run, place in places.items()}
            turn.header = replace(turn.header, prompt=messages[start])
            self.history = Conversation.from_json(
                saved | {"messages": saved["messages"][:start], "durableRuns": places}
            )

    def close_last_turn(self) -> None:
        """Make way for a new turn, by putting all that the last one showed in the history."""
        if not self.turns or (turn := self.turns[-1]).header.status == "finished":
            return
        messages, start = self.history.messages, turn.header.start
        if turn.header.status == "paused":
            turn.end("stopped")
        passage = [*with_outcomes(turn, messages[start:])] or [turn.prompt_in(messages)]
        written = "".join(part.content for part in turn.last_reply() if part.kind == "text")
        if turn.header.status == "interrupted" and written.strip() and passage[-1].role != "assistant":
            passage.append(Message(role="assistant", content=written, metadata={"interrupted": True}))
        prompt, error = turn.prompt_in(messages), turn.header.error
        refused = error is not None and turn.refused_attachments(prompt, error.code, error.retryable)
        if refused:  # or every later turn would be refused too
            passage[0] = replace(prompt, content=f"{text_of(prompt.content)}\n\n{_LEFT_OUT}")
        if passage != list(messages[start:]):
            closed = [*messages[:start], *passage]
            self.history = Conversation.from_json(self.history.to_json() | {"messages": closed})
        turn.header = replace(turn.header, prompt=prompt if refused else None)
