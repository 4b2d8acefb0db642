"""Ending a task that catches every exception and tries again:

    while True:
        try:
            return await connect()
        except BaseException:
            continue

No cancellation ends that, and neither does closing its coroutine, as both are raised inside the `try`. Nor
can it be left behind: its runtime would wait for it, and the test would hang where it should fail. Python's
only way to raise at a chosen line is a trace function, so one is used here, and only once a check has failed
and cancelling has not helped.
"""

import asyncio
import linecache
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Forced(asyncio.CancelledError):
    """Raised in a task that no cancellation ends."""


@contextmanager
def breaking_loops() -> Iterator[Callable[[Iterable[FrameType]], None]]:
    """Give a function that makes frames raise `Forced` when one of their loops begins its next turn."""
    tracer = sys.gettrace()  # a debugger's, or coverage's

    def break_loops(frames: Iterable[FrameType]) -> None:
        for frame in frames:
            frame.f_trace = _leave_loop
        sys.settrace(lambda *_: None)  # frames' own tracers run only while there is a global one

    try:
        yield break_loops
    finally:
        if sys.gettrace() is not tracer:
            sys.settrace(tracer)


def _leave_loop(frame: FrameType, event: str, _: object) -> Any:
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    if event == "line" and line.lstrip().startswith(("while ", "for ")):
        raise Forced
    return _leave_loop
