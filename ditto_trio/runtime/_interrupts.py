"""Keeping Ctrl-C out of the runtime's bookkeeping under trio.

trio raises `KeyboardInterrupt` in whatever code is running, which could be between taking a replica's slot
and the `try` that gives it back. In marked code it saves the interrupt for the main task instead. The marks
are put on here, and not as decorators, so that asyncio programs never import trio.
"""

import sniffio

from . import _dispatch
from ._call import Call, call_body
from ._engine import Engine


def protect_bookkeeping() -> None:
    if sniffio.current_async_library() != "trio":
        return
    from trio.lowlevel import disable_ki_protection, enable_ki_protection

    # A mark holds for everything that the function calls, down to the next mark.
    enable_ki_protection(Call.supervise)
    enable_ki_protection(Call._run_branch)
    enable_ki_protection(Engine.exit)
    enable_ki_protection(Engine._shut_down)
    # Ctrl-C must still get into a handler or a body that never awaits.
    disable_ki_protection(_dispatch._call)
    disable_ki_protection(call_body)
