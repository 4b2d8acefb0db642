"""A connection to NATS, for either backend.

nats-py needs asyncio, so it has a thread and a loop of its own. Invariants:

1. The owner and the thread share only the outbox and the inbox, and each is handled in order.
2. What was queued for one connection is never sent on the next, so a request cannot arrive after its caller
   was told that the connection is lost. Subscriptions are made again.
3. The thread keeps time and sends heartbeats, so both go on while a handler blocks the owner's loop.
4. No job in the outbox waits for the owner to read, as the owner may be waiting for room in the outbox.
5. A request has heartbeats from the moment it arrives. It never waits for room: without room it is refused.
"""

import asyncio
import logging
import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Literal

import anyio
from anyio.abc import TaskStatus

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.extras import needs_extra
from ditto_trio._support.threads import thread_safe_access
from ditto_trio._support.waiting import in_thread
from ditto_trio._support.wakeup import Wakeup
from ditto_trio.contracts import ConfigError, NoWorkerAvailableError, TransportError

with needs_extra("nats"):
    import nats.errors
    from nats.aio.client import Client
    from nats.aio.msg import Msg as Msg
    from nats.aio.subscription import Subscription

logger = logging.getLogger("ditto_trio.nats")

TICK = 0.25
TICKS_PER_HEARTBEAT = 4
HEARTBEAT = b"{}"

_BACKLOG = 1024  # messages in either box, past which their source waits
_REQUEST_BACKLOG = 128 * 2**20  # bytes of requests in the inbox
_REQUEST_OVERHEAD = 2048  # bytes that each counts for besides its text
_NO_ROOM = {"error": "Worker invocation failed", "outcome": "refused", "code": NoWorkerAvailableError.code}
_HEARTBEATS_PER_WRITE = 512
_TIMEOUT = 5

# We reconnect by ourselves (invariant 2). With a `pending_size` of 1 every command is written at once:
# otherwise the PING that ends a drain overtakes its UNSUB, and a request in between is lost.
_FIXED_OPTIONS = {
    "allow_reconnect": False,
    "max_reconnect_attempts": 1,
    "reconnect_time_wait": 0,
    "pending_size": 1,
}
_DEFAULT_OPTIONS = {"ping_interval": 10, "connect_timeout": _TIMEOUT}

News = Msg | anyio.Event | Literal["connected", "disconnected", "tick"]


@asynccontextmanager
async def open_link(url: str, options: Mapping[str, Any] | None) -> "AsyncIterator[Link]":
    """Connect, or raise `TransportError`. Leaving sends what is queued."""
    if not isinstance(url, str) or not url.strip():
        raise ConfigError("The NATS url must be like nats://127.0.0.1:4222, or several joined by commas.")
    link = Link([each.strip() for each in url.split(",")], {**_DEFAULT_OPTIONS, **(options or {})})
    async with link.connection():
        yield link


def is_bounce(message: Msg) -> bool:
    """Say whether this is the server's word that nobody listens where a message was sent."""
    return bool(message.headers and message.headers.get("Status") == "503")


class _Tally:
    """What has gone into the inbox so far, or come out of it."""

    request_bytes = 0
    others = 0

    def add(self, request_size: int) -> None:
        self.request_bytes += request_size
        self.others += not request_size


class Link:
    def __init__(self, servers: list[str], options: Mapping[str, Any]) -> None:
        # Without passwords, even one that has a comma in it.
        self.where = re.sub(r"(^|://)((?!://).)*@", r"\1", ", ".join(servers))
        self.bounces = ""  # a heartbeat that nobody hears bounces to this subject, plus its own last token
        self.max_payload = 0
        prefix = options.get("inbox_prefix", "_INBOX")
        self.inbox_prefix: str = prefix.decode() if isinstance(prefix, bytes) else prefix
        self.connected = False  # as of the news that the owner has had
        self._servers, self._options = servers, options
        self._failure: str | None = None
        self._call_owner, _ = thread_safe_access()
        self._inbox: deque[tuple[News, int]] = deque()  # with the size of a request, or 0
        self._put, self._taken = _Tally(), _Tally()  # one for each thread to write
        self._received = 0
        self._readable = Wakeup()
        self._outbox: deque[Callable[[], Awaitable[object]]] = deque()
        self._loop = asyncio.new_event_loop()
        # From here on, only the thread touches these.
        self._writable, self._stopping = asyncio.Event(), asyncio.Event()
        self._client = Client()
        self._subscriptions: dict[str, Subscription] = {}
        self._draining: set[Subscription] = set()
        self._held = 0  # messages that wait for room in the inbox
        self._unanswered: set[str] = set()
        # The owner's, which the thread only copies.
        self._joined: dict[str, tuple[str, bool]] = {}

    # For the owner

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[None]:
        async with anyio.create_task_group() as group:
            group.start_soon(self._host_thread)
            try:
                while await self.receive() != "connected":
                    if self._failure is not None:
                        message = f"Cannot connect to NATS at {self.where}: {self._failure}."
                        raise TransportError(message, status="not_sent")
                yield
            finally:
                self.connected = False
                with suppress(RuntimeError):  # the thread has ended
                    self._loop.call_soon_threadsafe(self._stopping.set)

    async def receive(self) -> Msg | Literal["connected", "disconnected", "tick"]:
        """Give the next piece of news. One task must keep calling this, or `flush` cannot end."""
        while True:
            self._received += 1
            if self._received % 64 == 0:  # a flood must not keep the loop to itself
                await anyio.lowlevel.checkpoint()
            while not self._inbox:
                await self._readable.wait()
            news, size = self._inbox.popleft()
            self._taken.add(size)
            if isinstance(news, anyio.Event):
                news.set()
                continue
            if isinstance(news, str) and news != "tick":
                self.connected = news == "connected"
            return news

    def publish(self, subject: str, data: bytes, reply: str = "") -> None:
        self._post(partial(self._publish, subject, data, reply))

    def answer(self, request: Msg, data: bytes) -> None:
        """Send the last word about a request, which ends its heartbeats."""
        self._post(partial(self._answer, request.reply, data))

    def join(self, subject: str, queue: str = "", *, requests: bool = False) -> None:
        """Subscribe. The senders of `requests` get heartbeats until `answer` is called."""
        if subject not in self._joined:
            self._joined[subject] = queue, requests
            self._post(partial(self._subscribe, subject, queue, requests))

    def leave(self, subject: str) -> None:
        """Unsubscribe. What the server has sent already still arrives."""
        if self._joined.pop(subject, None):
            self._post(partial(self._unsubscribe, subject))

    async def room(self) -> None:
        while len(self._outbox) > _BACKLOG:  # noqa: ASYNC110 (rare, and spares the thread a signal)
            await anyio.sleep(0.005)

    async def flush(self) -> None:
        """Wait until the server has all that was sent, and `receive` has given all that it sent before."""
        done = anyio.Event()
        self._post(partial(self._flush, done))
        await done.wait()

    def _post(self, job: Callable[[], Awaitable[object]]) -> None:
        self._outbox.append(job)
        if len(self._outbox) == 1:
            with suppress(RuntimeError):  # the thread has ended
                self._loop.call_soon_threadsafe(self._writable.set)

    async def _host_thread(self) -> None:
        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._main())

        with anyio.CancelScope(shield=True):
            await in_thread(run, anyio.CapacityLimiter(1))

    # In the thread

    def _tell(self, news: News, size: int = 0) -> None:
        self._put.add(size)
        self._inbox.append((news, size))
        if len(self._inbox) == 1:
            self._call_owner(self._readable.notify)

    def _inbox_is_full(self) -> bool:
        return self._put.others - self._taken.others >= _BACKLOG

    async def _main(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            for job in (self._stay_connected, self._write, self._tick, self._beat):
                self._tasks.start_soon(job)
            await self._stopping.wait()
            if self._client.is_connected:
                with anyio.move_on_after(_TIMEOUT):
                    while self._outbox:  # noqa: ASYNC110
                        await anyio.sleep(0.001)
            self._tasks.cancel_scope.cancel()

    async def _stay_connected(self) -> None:
        first = True
        while True:
            client, closed, errors = Client(), asyncio.Event(), deque[Exception](maxlen=1)
            try:
                try:
                    await self._connect(client, closed, errors)
                except Exception as error:
                    if first:
                        self._failure = _reason(errors[0] if errors else error)
                        return self._tell("disconnected")
                else:
                    first = False
                    await closed.wait()
                    logger.warning("The connection to NATS at %s is lost. Reconnecting.", self.where)
                    self._unanswered.clear()
                    self._tell("disconnected")
            finally:
                with anyio.move_on_after(_TIMEOUT, shield=True), suppress(Exception):
                    await client.close()
            await anyio.sleep(TICK)

    async def _connect(self, client: Client, closed: asyncio.Event, errors: deque[Exception]) -> None:
        async def on_close() -> None:
            closed.set()

        async def on_error(error: Exception) -> None:
            errors.append(error)
            if client.is_connected:
                logger.warning("NATS at %s reports: %s", self.where, error)

        options: Any = {**self._options, **_FIXED_OPTIONS, "flush_timeout": _TIMEOUT}
        await client.connect(self._servers, closed_cb=on_close, error_cb=on_error, **options)
        while self._outbox:  # noqa: ASYNC110 (the old client refuses them, which is invariant 2)
            await anyio.sleep(0.001)
        self._client, self._subscriptions, self.max_payload = client, {}, client.max_payload
        self._draining.clear()
        self._outbox.append(self._rejoin)
        self._writable.set()

    async def _rejoin(self) -> None:
        for subject, (queue, requests) in self._joined.copy().items():
            await self._subscribe(subject, queue, requests)
        await self._client.flush(_TIMEOUT)
        self._tell("connected")

    async def _write(self) -> None:
        while True:
            await self._writable.wait()
            self._writable.clear()
            while self._outbox:
                try:
                    await self._outbox[0]()
                except (nats.errors.Error, OSError) as error:
                    logger.log(
                        logging.WARNING if self._client.is_connected else logging.DEBUG, "NATS: %s", error
                    )
                self._outbox.popleft()

    async def _tick(self) -> None:
        while True:
            await anyio.sleep(TICK)
            if not self._held and not self._inbox_is_full():  # or it would overtake heartbeats
                self._tell("tick")

    async def _beat(self) -> None:
        async def beat(subject: str) -> None:
            with suppress(nats.errors.Error, OSError):
                await self._publish(subject, HEARTBEAT, f"{self.bounces}.{subject.rpartition('.')[2][:256]}")

        # Past the outbox, and many in one write: a handler that computes makes each write wait for the GIL.
        while True:
            await anyio.sleep(TICK * TICKS_PER_HEARTBEAT)
            subjects = list(self._unanswered)
            for start in range(0, len(subjects), _HEARTBEATS_PER_WRITE):
                await asyncio.gather(*map(beat, subjects[start : start + _HEARTBEATS_PER_WRITE]))

    async def _publish(self, subject: str, data: bytes, reply: str) -> None:
        if not self._client.is_connected:
            raise nats.errors.ConnectionClosedError
        await self._client.publish(subject, data, reply)

    async def _answer(self, subject: str, data: bytes) -> None:
        self._unanswered.discard(subject)
        await self._publish(subject, data, "")

    async def _subscribe(self, subject: str, queue: str, requests: bool) -> None:
        if subject not in self._subscriptions:
            hear = self._hear_request if requests else self._hear
            self._subscriptions[subject] = await self._client.subscribe(subject, queue, cb=hear)

    async def _hear(self, message: Msg) -> None:
        self._held += 1
        try:
            while self._inbox_is_full():  # noqa: ASYNC110 (nats-py bounds its own queue)
                await asyncio.sleep(0.005)
        finally:
            self._held -= 1
        self._tell(message)

    async def _hear_request(self, message: Msg) -> None:
        if not message.reply:  # nobody waits for an answer
            await self._hear(message)
        elif self._put.request_bytes - self._taken.request_bytes >= _REQUEST_BACKLOG:
            await self._publish(message.reply, dump_json(_NO_ROOM), "")
        else:
            self._unanswered.add(message.reply)
            self._tell(message, len(message.data) + _REQUEST_OVERHEAD)

    async def _unsubscribe(self, subject: str) -> None:
        if subscription := self._subscriptions.pop(subject, None):
            await self._tasks.start(self._drain, subscription)

    async def _drain(self, subscription: Subscription, *, task_status: TaskStatus[None]) -> None:
        self._draining.add(subscription)
        task_status.started()  # the UNSUB is queued before the next job gets its turn
        with suppress(nats.errors.Error, OSError):
            await subscription.drain()  # type: ignore[no-untyped-call]
        self._draining.discard(subscription)

    async def _flush(self, done: anyio.Event) -> None:
        try:
            await self._client.flush(_TIMEOUT)
        finally:
            self._tasks.start_soon(self._tell_when_heard, self._client, done)

    async def _tell_when_heard(self, client: Client, done: anyio.Event) -> None:
        def unheard() -> bool:
            subscriptions = [*self._subscriptions.values(), *self._draining]
            return self._held > 0 or any(each.pending_msgs for each in subscriptions)

        while client.is_connected and unheard():  # noqa: ASYNC110
            await anyio.sleep(0.001)
        self._tell(done)


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    return str(error).removeprefix("nats: ").strip("'") or type(error).__name__
