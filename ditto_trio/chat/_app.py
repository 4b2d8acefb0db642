"""The chat app: its routes, and who may use them."""

import inspect
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeAlias, TypeVar

from ditto_trio._support.rules import SECONDS, TEXTS, Rule, whole
from ditto_trio._support.wakeup import Wakeup
from ditto_trio.agents import Agent
from ditto_trio.checkpoints import CheckpointError, SqlCheckpointStore
from ditto_trio.contracts import ConfigError, RunStoppedError, ToolCall
from ditto_trio.runtime import Runtime

from . import _tables as tables
from ._ag_ui import AgUi, interrupts_of
from ._ai_sdk import AiSdk
from ._approvals import PendingApproval, decide, pending
from ._asks import ChatLimits, Decision, name_in
from ._hold import Storage
from ._http import ClientGone, Event, Exchange, Receive, Refusal, Send, check_host, check_origin
from ._page import build_page
from ._serve import TurnRequest
from ._store import LEASE, NAME, OWNER, ConversationStore
from ._tables import Key

T = TypeVar("T")

logger = logging.getLogger("ditto_trio.chat")

_PROTOCOLS: dict[str, type[AiSdk] | type[AgUi]] = {"ai-sdk": AiSdk, "ag-ui": AgUi}
_CONFLICTS = {"CONVERSATION_BUSY", "RUN_IN_USE", "RUN_STOPPED", "RUN_NOT_FOUND", "CLAIM_LOST"}
_SMALL_BODY = 4096
_CALLER = Rule("the Caller who owns the conversation", lambda value: isinstance(value, Caller))
_YES_OR_NO = Rule("True or False", lambda value: isinstance(value, bool))


@dataclass(frozen=True, slots=True)
class Caller:
    """Who made a request. `id` owns their conversations, and `deps` goes to the agent and is never stored."""

    id: str
    deps: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not OWNER.check("A caller's id", self.id):
            raise ConfigError("A caller's id must not be empty. To refuse a request, return None.")


Authenticate: TypeAlias = Callable[[Mapping[str, str]], "Caller | Awaitable[Caller | None] | None"]
MayApprove: TypeAlias = Callable[[Caller, ToolCall], bool | Awaitable[bool]]


class ChatApp(Protocol):
    """An ASGI application."""

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        """Answer one request."""

    async def wait_for_turns(self) -> None:
        """Return once no turn is running.

        Call it before closing the store: at shutdown, uvicorn cancels requests but does not wait for them.
        """

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        """Open the store and the agent, and close them once the turns have ended: `FastAPI(lifespan=...)`."""

    async def list_approvals(self, *, owner_prefix: str = "", limit: int = 100) -> list[PendingApproval]:
        """Give the calls that wait for a decision, oldest first, of owners whose ids begin like this."""

    async def decide(
        self,
        caller: Caller,
        conversation_id: str,
        approval_id: str,
        *,
        approved: bool,
        reason: str | None = None,
    ) -> str | None:
        """Decide on a call in the conversation of `caller`, and go on with that turn, with their deps.

        It is for your own staff routes, so `may_approve` is not asked. The model hears a denial's `reason`.
        Gives the turn's status once it has ended or paused again, or `None` if that approval is not open.
        Decisions on one turn are taken one after another.
        """


def create_chat_app(
    agent: Agent[Any, Any],
    *,
    store: SqlCheckpointStore,
    authenticate: Authenticate | None = None,
    may_approve: MayApprove | None = None,
    deps: Any = None,
    on: Runtime | None = None,
    limits: ChatLimits | None = None,
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
    lease: float = LEASE,
) -> ChatApp:
    """Give an ASGI app that serves `agent`. Keep `store` open while it serves, as its `lifespan` does.

    `authenticate(headers)` gives a `Caller`, or `None` to refuse. With it, a call is approved only if
    `may_approve(caller, call)` is true. Either may be async. Without it the app has one user, and answers
    only under loopback names and `allowed_hosts`, to its own pages and those of `allowed_origins`.

    `deps` is for callers who have none of their own, and `on` is the runtime to run turns on.
    """
    if not isinstance(agent, Agent):
        raise ConfigError(f"create_chat_app takes an Agent, not {type(agent).__name__}.")
    if may_approve is not None and authenticate is None:
        raise ConfigError("may_approve= needs authenticate=, which says who the caller is.")
    return _ChatApp(
        agent=agent,
        storage=Storage(store, SECONDS.check("lease", lease)),
        conversations=ConversationStore(store, lease=lease),
        authenticate=authenticate,
        may_approve=may_approve,
        deps=deps,
        on=on,
        limits=limits or ChatLimits(),
        hosts=_names("allowed_hosts", allowed_hosts),
        origins=_names("allowed_origins", allowed_origins),
    )


def _names(option: str, given: Collection[str]) -> set[str]:
    TEXTS._replace(expects_in_code="a list of strings").check(
        option, given if isinstance(given, str) else [*given]
    )
    return {name.lower().rstrip("/") for name in given}


@dataclass(kw_only=True, eq=False, repr=False)
class _ChatApp:
    agent: Agent[Any, Any]
    storage: Storage
    conversations: ConversationStore
    authenticate: Authenticate | None
    may_approve: MayApprove | None
    deps: Any
    on: Runtime | None
    limits: ChatLimits
    hosts: set[str]
    origins: set[str]
    turns: Counter[str] = field(default_factory=Counter)  # at this moment, by owner
    turn_ended: Wakeup = field(default_factory=Wakeup)

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await self.wait_for_turns()
            await send({"type": "lifespan.shutdown.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            with suppress(ClientGone):
                await self._answer(Exchange(scope, receive, send))

    async def wait_for_turns(self) -> None:
        while self.turns:
            await self.turn_ended.wait()

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        async with self.storage.store, self.agent if self.on is None else nullcontext():
            yield
            await self.wait_for_turns()

    async def list_approvals(self, *, owner_prefix: str = "", limit: int = 100) -> list[PendingApproval]:
        prefix = OWNER.check("owner_prefix", owner_prefix)
        return await pending(self.storage, prefix, whole(1, 1000).check("limit", limit))

    async def decide(
        self,
        caller: Caller,
        conversation_id: str,
        approval_id: str,
        *,
        approved: bool,
        reason: str | None = None,
    ) -> str | None:
        _CALLER.check("caller", caller)
        decision = Decision(approval_id, _YES_OR_NO.check("approved", approved), reason)
        if not NAME.accepts(conversation_id):
            return None
        key = Key(caller.id if self.authenticate else "", conversation_id)
        with self._counted(key.owner):
            return await decide(self.agent, self.storage, key, decision, **self._options(caller))

    def _options(self, caller: Caller | None) -> dict[str, Any]:
        return {"deps": self.deps if caller is None or caller.deps is None else caller.deps, "on": self.on}

    async def _answer(self, exchange: Exchange) -> None:
        try:
            return await self._route(exchange)
        except Refusal as error:
            refusal = error
        except (CheckpointError, RunStoppedError) as error:
            if error.code in _CONFLICTS:
                refusal = Refusal(
                    409, "Another request is using this chat, or has just changed it. Try again."
                )
            else:
                logger.error("The chat's store failed", exc_info=error)
                refusal = Refusal(503, f"The chat's store failed ({error.code}). The server's log says why.")
        if not exchange.started:
            await exchange.answer(refusal.status, str(refusal), "text/plain", refusal.headers)

    async def _route(self, exchange: Exchange) -> None:
        if self.authenticate is None:
            check_host(exchange, self.hosts)
        method = "GET" if exchange.method == "HEAD" else exchange.method
        path = exchange.path.strip("/").split("/")
        if (method, path) == ("GET", [""]):
            page, headers = self._page
            return await exchange.answer(200, page, "text/html", headers)
        # A browser adds a login's cookie to a form that a stranger's page posts.
        if self.authenticate is None or (method == "POST" and not exchange.is_json):
            check_origin(exchange, self.origins)
        caller = await self._caller(exchange)
        owner = "" if caller is None else caller.id
        match method, path:
            case "POST", ["ai-sdk" | "ag-ui" as protocol]:
                self._check_room(owner)
                with self._counted(owner):
                    await self._take_turn(exchange, protocol, caller)
            case "GET", ["conversations"]:
                await self._list(exchange, owner)
            case "GET", ["conversations", id] if NAME.accepts(id):
                await self._show(exchange, Key(owner, id))
            case "DELETE", ["conversations", id] if NAME.accepts(id):
                if not await self.conversations.delete(id, owner=owner):
                    raise _not_found()
                await exchange.answer_json({"deleted": True})
            case "POST", ["conversations", id, "stop"] if NAME.accepts(id):
                await self._stop(exchange, Key(owner, id))
            case _, ["ai-sdk" | "ag-ui"] | ["conversations", _, "stop"] if method != "POST":
                raise Refusal(405, "This route takes POST.", {"allow": "POST"})
            case _:
                raise Refusal(404, "There is no such route.")

    @cached_property
    def _page(self) -> tuple[str, dict[str, str]]:
        can_approve = self.authenticate is None or self.may_approve is not None
        return build_page(self.agent.name, self.limits, can_approve)

    async def _caller(self, exchange: Exchange) -> Caller | None:
        if self.authenticate is None:
            return None
        caller = await _awaited(self.authenticate(exchange.headers))
        if caller is None:
            raise Refusal(401, "You are not signed in.")
        if not isinstance(caller, Caller):
            raise ConfigError(f"authenticate must give a Caller or None, not {type(caller).__name__}.")
        return caller

    def _check_room(self, owner: str) -> None:
        soon = {"retry-after": "1"}
        if owner and self.turns[owner] >= self.limits.turns_per_caller:
            raise Refusal(
                429, f"You may have {self.limits.turns_per_caller} turns at once. Wait for one.", soon
            )
        if self.turns.total() >= self.limits.turns:
            raise Refusal(503, f"The server is full, at {self.limits.turns} turns at once. Try again.", soon)

    @contextmanager
    def _counted(self, owner: str) -> Iterator[None]:
        self.turns[owner] += 1
        try:
            yield
        finally:
            self.turns -= Counter([owner])
            self.turn_ended.notify()

    async def _take_turn(self, exchange: Exchange, protocol: str, caller: Caller | None) -> None:
        async def may_approve(call: ToolCall) -> bool:
            if caller is None or self.may_approve is None:
                return caller is None
            return bool(await _awaited(self.may_approve(caller, call)))

        if not exchange.is_json:
            raise Refusal(415, "Send the request as application/json.")
        encoder = _PROTOCOLS[protocol](await exchange.read_object(self.limits.body_bytes), self.limits)
        key = Key("" if caller is None else caller.id, encoder.ask.conversation_id)
        request = TurnRequest(exchange, encoder, self.storage, key)
        await request.prepare(self.limits, may_approve)
        await request.respond(self.agent, self._options(caller))

    async def _list(self, exchange: Exchange, owner: str) -> None:
        try:
            before, limit = float(exchange.query.get("before", 0)), int(exchange.query.get("limit", 100))
            found = await self.conversations.list_conversations(owner=owner, before=before, limit=limit)
        except (ValueError, ConfigError):
            raise Refusal(400, "before must be a number, and limit a whole number from 1 to 1000.") from None
        rows = [{"id": each.id, "title": each.title, "updatedAt": each.updated_at} for each in found]
        await exchange.answer_json({"conversations": rows})

    async def _show(self, exchange: Exchange, key: Key) -> None:
        if (protocol := _PROTOCOLS.get(exchange.query.get("format", "ai-sdk"))) is None:
            raise Refusal(400, "format must be ai-sdk or ag-ui.")
        # The tag is made first, so it is never newer than what is sent under it.
        if (row := await self.storage.find(key)) is None:
            raise _not_found()
        headers = {"etag": f'"{row.holder}-{row.revision}-{await self.storage.run_status(row)}"'}
        if exchange.headers.get("if-none-match") == headers["etag"]:
            await exchange.start(304, headers)
            return await exchange.write("", more=False)
        if (found := await self.storage.read(key)) is None:
            raise _not_found()
        turns, history = found[1].turns, found[1].history.messages
        shown = {
            "id": key.id,
            "title": found[0].title,
            "status": turns[-1].header.status if turns else "finished",
            "messages": [message for turn in turns for message in protocol.messages(turn, history)],
        }
        extra = {"interrupts": interrupts_of(turns[-1])} if turns and protocol is AgUi else {}
        await exchange.answer_json(shown | extra, headers=headers)

    async def _stop(self, exchange: Exchange, key: Key) -> None:
        body = await exchange.read_object(_SMALL_BODY)
        if body.get("messageId") is None:
            row = await self.storage.find(key)
        else:
            message_id = name_in(body, "messageId")
            row = await self.storage.transact(lambda sql: tables.note_stop(sql, key, message_id))
        if row is None:
            raise _not_found()
        stopped = await self.storage.stop(row)
        await exchange.answer_json({"stopped": stopped}, 200 if stopped else 202)


def _not_found() -> Refusal:
    return Refusal(404, "You have no conversation with this id.")


async def _awaited(value: T | Awaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value
