"""Keeping Ctrl-C out of the runtime's bookkeeping under trio.

trio raises `KeyboardInterrupt` in whatever code is running, which could be between taking a replica's slot
and the `try` that gives it back. In marked code it saves the interrupt for the main task instead. The marks
are put on here, and not as decorators, so that asyncio programs never import trio.
"""

from collections.abc import Callable

import sniffio

from ._core import dispatch
from ._core.body import call_body
from ._core.call import Call
from ._core.fork import Fork
from ._core.lifecycle import Engine
from ._core.plan_state import PlanState
from ._events.inbox import Inbox
from ._stream import Stream
from ._workers.replica import Keeper

_BOOKKEEPING: tuple[Callable[..., object], ...] = (
    Call.supervise,
    Call.run_task,
    Fork.be_branch,
    Engine.begin_close,
    Engine.exit,
    Engine.run_job,
    Inbox.accept,
    Stream.__aenter__,
    Stream.__aexit__,
)


def protect_bookkeeping() -> None:
    if sniffio.current_async_library() != "trio":
        return
    from trio.lowlevel import disable_ki_protection, enable_ki_protection

    # A mark holds for everything that the function calls, down to the next mark.
    for fn in _BOOKKEEPING:
        enable_ki_protection(fn)
    # Ctrl-C must still get into a handler or a body that never awaits.
    disable_ki_protection(dispatch.call_replica)
    disable_ki_protection(call_body)
    disable_ki_protection(PlanState.run)
    disable_ki_protection(Keeper.create_resources)
    disable_ki_protection(Keeper.dispose)
