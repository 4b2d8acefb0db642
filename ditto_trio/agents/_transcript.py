"""Writing a history that a model accepts at every moment, and that says what really happened.

Invariants:

1. A message that asks for calls is followed at once by one result for each, in the order of the calls. They
   are added together, as not started, and each is replaced in place. So no ending needs a repair.
2. Each run writes a passage of its own. A durable run that resumes finds its passage, reads only what is
   before it, and keeps what the earlier attempt learned until it knows better.
3. A conversation keeps the places of its latest run and of those that wait, and no others. Each run also
   stores its own place, so that a finished one can be replayed without saying everything twice.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ditto_trio.contracts import JsonValue, Message
from ditto_trio.runtime import Plan

from ._conversation import Conversation, log_of
from ._log import Log, digest, starts_turn, status_of


class Transcript:
    """The history as one attempt at a run knows it. What it adds goes through to the run's passage."""

    def __init__(self, log: Log, key: str | None, start: int, stop: int) -> None:
        self.messages = log.messages[:start]
        self.log = log
        self._key = key
        self._stop = stop

    def add(self, messages: Sequence[Message], results: Sequence[Message] = ()) -> None:
        """Add messages, with the first `results` of the calls that the last of them asks for."""
        at = len(self.messages)
        self.messages += [*messages, *results]
        if len(self.messages) > self._stop or self.log.messages[at : at + len(messages)] != list(messages):
            self.log.splice(at, self._stop, self.messages[at:], self._key)
            self._stop = len(self.messages)

    def replace(self, place: int, message: Message) -> None:
        """Put a newer result in the place of an older one."""
        self.messages[place] = message
        # A conversation may have been saved with a result that the run had no time to store.
        if (status_of(self.log.messages[place]), status_of(message)) != ("success", "unknown"):
            self.log.messages[place] = message


@contextmanager
def open_transcript(history: Conversation, plan: Plan, prompt: Sequence[Message]) -> Iterator[Transcript]:
    """Give a plan the use of a conversation, with its prompt added."""
    log, key = log_of(history), plan.key
    log.require_free()
    start = stop = len(log.messages)
    if key is not None:
        start, stop = log.runs.get(key) or _find(log, list(prompt), plan.recall("place")) or (start, stop)
        log.add_run(key, start, stop)
        plan.remember("place", _place(log, start))
    transcript = Transcript(log, key, start, stop)
    transcript.add(prompt)
    log.in_use = True
    try:
        yield transcript
    finally:
        log.in_use = False


def starting_messages(history: Conversation, prompt: Sequence[Message]) -> list[Message]:
    """Give the history that a run of this prompt began with, and the prompt: a `hint=` for its plan."""
    log = log_of(history)
    starts = [at for at, _ in log.runs.values() if log.messages[at : at + len(prompt)] == list(prompt)]
    return [*log.messages[: max(starts, default=len(log.messages))], *prompt]


def _place(log: Log, start: int) -> JsonValue:
    return [start, digest(log.messages[max(start - 1, 0) : start])]


def _find(log: Log, prompt: list[Message], stored: JsonValue) -> tuple[int, int] | None:
    """Find a resumed run's passage where it was, or, if the history was trimmed, by its waiting calls."""
    if stored is None:
        # An attempt that could not even store its start had another key, and left only the prompt.
        end = len(log.messages) - len(prompt), len(log.messages)
        return end if prompt and end in log.runs.values() and log.messages[end[0] :] == prompt else None
    messages, taken = log.messages, {start for start, _ in log.runs.values()}

    def passage(start: int, prompt_length: int) -> tuple[int, int]:
        later = range(start + prompt_length, len(messages))
        return start, next((at for at in later if at in taken or starts_turn(messages[at])), len(messages))

    def has_prompt(start: int) -> bool:
        return start not in taken and messages[start : start + len(prompt)] == prompt

    if stored[0] <= len(messages) and has_prompt(stored[0]) and _place(log, stored[0]) == stored:
        return passage(stored[0], len(prompt))
    for start in reversed(range(len(messages))):
        if prompt and has_prompt(start) and log.waits(*(found := passage(start, len(prompt)))):
            return found
    beheaded = passage(0, 0)  # the trimming took the prompt too
    return beheaded if log.waits(*beheaded) else None
