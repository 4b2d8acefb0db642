"""The messages of a conversation, and the places of the durable runs that wrote them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.contract import Contract
from ditto_trio.contracts import ContractError, Message, MisuseError, to_json

_MOST_RUNS = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary(Contract):
    """Text that stands for the first `covers` messages. `last` is a digest of the last of them."""

    text: str
    covers: int
    last: str


@dataclass(slots=True)
class Log:
    """`runs` has the start and the end of a run's messages, by the run's key."""

    messages: list[Message]
    runs: dict[str, tuple[int, int]] = field(default_factory=dict)
    agent: str | None = None
    summary: Summary | None = None
    in_use: bool = False

    def require_free(self) -> None:
        if self.in_use:
            raise MisuseError(
                "Another flow or agent is using this Conversation. Stop it and wait for it to end first.",
                code="CONVERSATION_BUSY",
            )

    def splice(self, start: int, stop: int, new: Sequence[Message], key: str | None = None) -> None:
        """Replace some messages, or add some to the run with that `key`, and keep every place right."""
        self.messages[start:stop] = new
        growth = len(new) - (stop - start)
        for run, (first, end) in self.runs.items():
            if run == key or first <= start < stop <= end:
                self.runs[run] = first, end + growth
            elif first >= stop:
                self.runs[run] = first + growth, end + growth

    def add_run(self, key: str, start: int, stop: int) -> None:
        """Note a run's place, and forget those of the runs that wait for nothing."""
        if key not in self.runs:
            waiting = [(run, place) for run, place in self.runs.items() if self.waits(*place)]
            self.runs = dict(sorted(waiting, key=lambda run: run[1])[1 - _MOST_RUNS :])
        self.runs[key] = start, stop

    def waits(self, start: int, stop: int) -> bool:
        """Say whether a call among these messages waits for an answer, or to be settled."""
        return any(status_of(message) in ("paused", "unknown") for message in self.messages[start:stop])

    def restore_runs(self, runs: Mapping[str, tuple[int, int]]) -> None:
        done = 0
        for start, stop in sorted(runs.values()):
            edges = [self.messages[at] for at in (start, stop) if 0 <= at < len(self.messages)]
            if not done <= start <= stop <= len(self.messages) or any(edge.role == "tool" for edge in edges):
                raise ContractError(
                    "A saved conversation's durableRuns do not fit its messages. If you have edited the "
                    "messages, remove durableRuns."
                )
            done = stop
        self.runs = dict(runs)


def starts_turn(message: Message) -> bool:
    """Say whether this is a user's prompt, and not something that was added while an agent worked on one."""
    metadata = message.metadata or {}
    return message.role == "user" and not (metadata.get("retry") or metadata.get("steering"))


def status_of(message: Message) -> object:
    """Give what became of a call, if this message is its result."""
    return (message.metadata or {}).get("status") if message.role == "tool" else None


def digest(messages: Sequence[Message]) -> str:
    """Give a short name for some messages, which is the same in every process."""
    return hashlib.sha256(dump_json(to_json([[m.role, m.content] for m in messages]))).hexdigest()[:16]
