"""The format of a run. Each entry is JSON, under one of these keys:

    run             the call that the run belongs to, its random `seed`, and whether it has finished
    step:<id>       a step by its idempotency key: `state` is started, succeeded, failed or paused
    graph:<key>     a call that a plan has made, of a graph or of another `kind`, and its `outcome` once final
    answer:<id>     the answer to a question, which stands in the entry of a paused step or of a call
    answer:at:<id>  when that answer was given
    message:<n>     a value that was sent to the run
    note:<id>       what a plan has remembered, or that a question's time ran out

"started" is the intent. Found in a run that nobody drives, it means that the outcome is unknown.

A call's `track` is the key of the function that made it: the seed, a nested plan's own key, or for a branch
its fork's key, a slash and its index. `sequence` is the same, unless a task group of the plan's own made the
call. `began` and `ended` count all starts and ends in the run. `lead` is how many seconds the plan took to
come to the call, and `late` says that its task had been cancelled when it got the outcome.

Format 1 had only graphs among its calls, with no `track`. Its entries stay as they are, and the header of
such a run says `"beganAs": 1` from its next write on.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from ditto_trio.contracts import ABSENT

from ._contracts import CheckpointError, Question, StoredStep

FORMAT = 2

Entry: TypeAlias = dict[str, Any]

_FIELDS = {
    "run": {"call", "version", "shape", "input", "seed", "finished"},
    "step": {"state", "graph", "step", "node", "idempotent", "at"},
    "graph": {"graph", "sequence", "began", "lead"},
    "message": {"topic", "value", "at"},
}


class Entries:
    """The entries of one run as they were read, by kind."""

    def __init__(self, run_id: str, texts: Mapping[str, str]) -> None:
        self.steps: dict[str, Entry] = {}
        self.calls: dict[str, Entry] = {}
        self.answers: dict[str, Any] = {}
        self.messages: dict[str, Entry] = {}
        self.notes: dict[str, Any] = {}
        kinds = {
            "step": self.steps,
            "graph": self.calls,
            "answer": self.answers,
            "message": self.messages,
            "note": self.notes,
        }
        try:
            begun = any(not key.startswith("message:") for key in texts)
            self.header: Entry | None = json.loads(texts["run"]) if begun else None
            if self.header is not None and self.header["format"] > FORMAT:
                raise CheckpointError(
                    f"Run {run_id!r} is of format {self.header['format']}, and this release reads up to "
                    f"format {FORMAT}. Upgrade ditto-trio.",
                    code="UNSUPPORTED_FORMAT",
                )
            for key, text in texts.items():
                kind, _, id = key.partition(":")
                entry = json.loads(text)
                if kind in _FIELDS and not entry.keys() >= _FIELDS[kind]:
                    raise KeyError(key)
                if key != "run":
                    kinds[kind][id] = entry
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            message = (
                f"Run {run_id!r} is damaged, or from a newer release. Upgrade ditto-trio, restore the store "
                "from a backup, or delete the run."
            )
            raise CheckpointError(message, code="UNSUPPORTED_FORMAT") from error

    def forks_around(self, call: Entry) -> Iterator[tuple[Entry, int]]:
        """Give each fork that a call was made inside, innermost first, with the index of its branch."""
        while True:
            key, _, index = call.get("track", "").partition("/")
            if (outer := self.calls.get(key)) is None:
                return
            if index:
                yield outer, int(index)
            call = outer

    def is_given_up(self, call: Entry) -> bool:
        """Say whether a call belongs to a branch that will never go on."""
        return any(
            is_loser(fork, index) or index in fork.get("cut", ()) for fork, index in self.forks_around(call)
        )

    def is_abandoned(self, entry: Entry) -> bool:
        """Say whether the plan has gone on without this step, or this call, so that it waits for nothing."""
        call = self.call_of(entry)
        return "outcome" in call or self.is_given_up(call)

    def call_of(self, entry: Entry) -> Entry:
        """Give a call, or the call that a step belongs to. It is empty for a step of a loop."""
        return self.calls.get(entry.get("call", ""), {}) if "step" in entry else entry

    def askers(self) -> list[Entry]:
        """Give the steps and the calls that are held up by a question, oldest first."""
        steps = sorted((step for step in self.steps.values() if "questions" in step), key=lambda s: s["at"])
        calls = sorted(
            (call for call in self.calls.values() if "questions" in call), key=lambda c: c["began"]
        )
        return [entry for entry in (*steps, *calls) if not self.is_abandoned(entry)]

    def open_questions(self, asker: Entry) -> list[Question]:
        return [
            Question(id=id, graph_id=asker["graph"], step_id=asker.get("step", "ask"), content=content)
            for id, content in asker.get("questions", {}).items()
            if id not in self.answers
        ]


def is_loser(fork: Entry, index: int) -> bool:
    """Say whether a race, or a timeout, has been decided against this branch."""
    winners = fork.get("winners", ())
    return index not in winners and (fork.get("timedOut", False) or len(winners) == fork.get("needs"))


def stored_step(id: str, entry: Entry, *, driven: bool = False, abandoned: bool = False) -> StoredStep:
    return StoredStep(
        id=id,
        graph_id=entry["graph"],
        step_id=entry["step"],
        node=entry["node"],
        round=entry.get("round"),
        status=entry["state"] if entry["state"] != "started" else "running" if driven else "unknown",
        idempotent=entry["idempotent"],
        abandoned=abandoned,
        output=entry.get("output", ABSENT),
    )
