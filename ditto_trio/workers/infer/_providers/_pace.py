"""A provider's rate limit: requests start evenly spaced, in the order in which they came."""

import math
from collections.abc import Hashable

import anyio
from anyio.lowlevel import RunVar


class _Queue:
    def __init__(self) -> None:
        self.turn = anyio.Lock(fast_acquire=True)
        self.next_start = -math.inf


# One for each event loop, so that all its workers and agents share a provider's limit.
_queues: RunVar[dict[Hashable, _Queue]] = RunVar("ditto_trio.rate_limits")


async def wait_for_turn(account: Hashable, requests_per_minute: float) -> None:
    """Wait until a request may start. A wait that is cancelled uses up nothing."""
    queues = _queues.get(None)
    if queues is None or account not in queues:
        now = anyio.current_time()
        queues = {key: q for key, q in (queues or {}).items() if q.turn.locked() or q.next_start > now}
        queues[account] = _Queue()
        _queues.set(queues)
    queue = queues[account]
    async with queue.turn:
        await anyio.sleep_until(queue.next_start)
        queue.next_start = anyio.current_time() + 60 / requests_per_minute
