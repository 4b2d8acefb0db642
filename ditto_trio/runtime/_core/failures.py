"""Taking apart what a handler raised, and putting together what a caller gets."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from ditto_trio._support.waiting import first_error
from ditto_trio.contracts import DittoError, RunStoppedError

_NOTES_SHOWN = 10


class Paused(BaseException):
    """Unwinds a step that cannot go on for now. `except Exception` in a handler must not catch it."""


class Unwinding(NamedTuple):
    """The kinds of thing that one exception, or a group of them, is made of."""

    interrupt: BaseException | None
    cancelled: bool
    error: BaseException | None


def take_apart(raised: BaseException, cancelled_class: type[BaseException]) -> Unwinding:
    # asyncio's cancellation can be raised under trio too, by a library that was written for asyncio.
    cancellations = (cancelled_class, getattr(sys.modules.get("asyncio"), "CancelledError", cancelled_class))
    interrupts = (KeyboardInterrupt, SystemExit)
    if not isinstance(raised, BaseExceptionGroup):
        return Unwinding(
            raised if isinstance(raised, interrupts) else None,
            isinstance(raised, cancellations),
            None if isinstance(raised, (*interrupts, *cancellations, Paused)) else raised,
        )
    found = raised.subgroup(interrupts)
    interrupt = None if found is None else first_error(found)
    control, rest = raised.split((*interrupts, *cancellations, Paused))
    return Unwinding(interrupt, raised.subgroup(cancellations) is not None, rest if control else raised)


def unexpected_cancellation(raised: BaseException | None) -> DittoError:
    """Give an ordinary error, because the cancellation itself would look like the caller's own."""
    error = DittoError(
        "A cancellation was raised that nobody had asked for, probably by awaiting a cancelled asyncio task.",
        code="UNEXPECTED_CANCELLATION",
    )
    error.__cause__ = raised
    return error


def is_pause(error: BaseException) -> bool:
    """Say whether a durable run raised this because it waits for an answer, or for a step to be settled."""
    return isinstance(error, DittoError) and (
        error.code == "RUN_PAUSED" or type(error).code == "UNKNOWN_OUTCOME"
    )


def stop_error(reason: str, kind: str, name: str) -> RunStoppedError:
    why = "by the runtime's shutdown" if reason == "shutdown" else "on request"
    return RunStoppedError(f"The {kind} {name!r} was stopped {why}, with work left undone.", reason=reason)


def first_of(errors: Sequence[tuple[str, BaseException]]) -> BaseException:
    return note_others(errors[0][1], errors[1:])


def note_others(error: BaseException, others: Sequence[tuple[str, BaseException]]) -> BaseException:
    for where, other in others[:_NOTES_SHOWN]:
        error.add_note(f"{where} also failed: {other!r}")
    if len(others) > _NOTES_SHOWN:
        error.add_note(f"So did {len(others) - _NOTES_SHOWN} more; pass record= to see them all.")
    return error
