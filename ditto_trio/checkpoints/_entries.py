"""The format of a run. Each entry is JSON, under one of these keys:

    run           the call that the run belongs to, its random `seed`, and whether it has finished
    step:<id>     a step by its idempotency key: `state` is started, succeeded, failed or paused
    graph:<key>   a graph that was started, other than a loop's round, and its `outcome` once that is final
    answer:<id>   the answer to a question, which stands in the entry of a paused step

"started" is the intent. Found in a run that nobody drives, it means that the outcome is unknown.
"""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from ditto_trio.contracts import ABSENT

from ._contracts import CheckpointError, Question, StoredStep

FORMAT = 1

Entry: TypeAlias = dict[str, Any]

_FIELDS = {
    "run": {"call", "version", "shape", "input", "seed", "finished"},
    "step": {"state", "graph", "step", "node", "idempotent", "at"},
    "graph": {"graph", "sequence", "began", "lead"},
}


class Entries:
    """The entries of one run as they were read, by kind."""

    def __init__(self, run_id: str, texts: Mapping[str, str]) -> None:
        self.steps: dict[str, Entry] = {}
        self.graphs: dict[str, Entry] = {}
        self.answers: dict[str, Any] = {}
        kinds = {"step": self.steps, "graph": self.graphs, "answer": self.answers}
        try:
            self.header: Entry | None = json.loads(texts["run"]) if texts else None
            if self.header is not None and self.header["format"] > FORMAT:
                raise CheckpointError(
                    f"Run {run_id!r} is of format {self.header['format']}, and this release reads up to "
                    f"format {FORMAT}. Upgrade ditto-trio.",
                    code="UNSUPPORTED_FORMAT",
                )
            for key, text in texts.items():
                kind, _, id = key.partition(":")
                entry = json.loads(text)
                if kind != "answer" and not entry.keys() >= _FIELDS[kind]:
                    raise KeyError(key)
                if key != "run":
                    kinds[kind][id] = entry
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            message = f"Run {run_id!r} is damaged. Restore its store from a backup, or delete the run."
            raise CheckpointError(message, code="UNSUPPORTED_FORMAT") from error

    def open_questions(self, step: Entry) -> list[Question]:
        return [
            Question(id=id, graph_id=step["graph"], step_id=step["step"], content=content)
            for id, content in step.get("questions", {}).items()
            if id not in self.answers
        ]


def stored_step(id: str, entry: Entry, *, driven: bool = False) -> StoredStep:
    return StoredStep(
        id=id,
        graph_id=entry["graph"],
        step_id=entry["step"],
        node=entry["node"],
        round=entry.get("round"),
        status=entry["state"] if entry["state"] != "started" else "running" if driven else "unknown",
        idempotent=entry["idempotent"],
        output=entry.get("output", ABSENT),
    )
