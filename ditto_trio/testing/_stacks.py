"""Where a suspended coroutine is waiting."""

import inspect
import itertools
import sys
import traceback
from pathlib import PurePath
from types import FrameType
from typing import Any

_PLUMBING_PACKAGES = sys.stdlib_module_names | {"anyio", "trio"}
_PLUMBING_MODULES = ("ditto_trio.runtime.", "ditto_trio.testing._trial", "ditto_trio.testing._leftovers")


def waiting_frames(coroutine: Any) -> list[FrameType]:
    """Give the chain of awaits, outermost first, without the event loop's frames or the runtime's."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        if not _is_plumbing(frame):
            frames.append(frame)
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
    return frames


def calling_frames() -> list[FrameType]:
    """Give the same for the handler that is running now."""
    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    next(stack)  # this function
    awaits = itertools.takewhile(lambda frame: frame.f_code.co_flags & inspect.CO_COROUTINE, stack)
    return [frame for frame in awaits if not _is_plumbing(frame)][::-1]


def _is_plumbing(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] in _PLUMBING_PACKAGES or module.startswith(_PLUMBING_MODULES)


def place(frames: list[FrameType]) -> str:
    """Name the innermost line, in a way that is the same on every machine."""
    return f"{PurePath(frames[-1].f_code.co_filename).name}:{frames[-1].f_lineno}" if frames else "a library"


def show(frames: list[FrameType]) -> str:
    """Give the lines as a traceback would, each after a line break."""
    lines = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames).format()
    return "".join(f"\n{line.rstrip()}" for line in lines)
