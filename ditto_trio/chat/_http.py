"""The little of HTTP that the app needs, over ASGI: a request, its answers, and whose page it comes from."""

import ipaddress
import json
from collections.abc import Awaitable, Callable, Collection, Mapping, MutableMapping
from typing import Any, TypeAlias
from urllib.parse import parse_qsl, urlsplit

import anyio
import httpx

from ditto_trio.contracts import JsonValue

Event: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Event]]
Send: TypeAlias = Callable[[Event], Awaitable[None]]

_PATIENCE = 60.0  # for a whole body to arrive, and for a client to take one write
_EVERY_ANSWER = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


class Refusal(Exception):
    """A request that is answered with this status and this text, which front ends show as it is."""

    def __init__(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status, self.headers = status, headers or {}


class ClientGone(Exception):
    """The client has left, or has stopped reading."""


class Exchange:
    """One request and its response."""

    def __init__(self, scope: Event, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.headers = httpx.Headers(list(scope["headers"]), encoding="latin-1")
        self.query = dict(parse_qsl(scope.get("query_string", b"").decode("latin-1")))
        # Under a mount, the path still begins with the mount's own.
        path, root = scope["path"], scope.get("root_path", "").rstrip("/")
        self.path: str = path[len(root) :] if f"{path}/".startswith(f"{root}/") else path
        self.started = False
        self._receive, self._send = receive, send

    @property
    def is_json(self) -> bool:
        """Whether the body is declared as JSON, which another site's page cannot do without our consent."""
        return bool(self.headers.get("content-type", "").split(";")[0].strip().lower() == "application/json")

    async def read_object(self, limit: float) -> dict[str, JsonValue]:
        """Give the body's JSON object. No body counts as an empty one."""
        too_large = Refusal(413, f"The request is too large. It may have {limit:,} bytes.")
        declared = self.headers.get("content-length", "")
        if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
            raise too_large
        body, more = bytearray(), True
        with anyio.move_on_after(_PATIENCE):
            while more:
                event = await self._receive()
                if event["type"] == "http.disconnect":
                    raise ClientGone
                body += event.get("body", b"")
                if len(body) > limit:
                    raise too_large
                more = event.get("more_body", False)
        if more:
            raise Refusal(408, f"The request took more than {_PATIENCE:.0f} s to arrive.")
        try:
            value = json.loads(body or b"{}")
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"The request is not valid JSON: {error}.") from None
        if not isinstance(value, dict):
            raise Refusal(400, "The request must be a JSON object.")
        return value

    async def wait_for_disconnect(self) -> None:
        """Return once the client has gone. Call it after the body was read."""
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        """Send the head of the response."""
        self.started = True
        pairs = [(name.encode(), value.encode()) for name, value in {**_EVERY_ANSWER, **headers}.items()]
        await self._write({"type": "http.response.start", "status": status, "headers": pairs})

    async def write(self, text: str, *, more: bool = True) -> None:
        """Send a piece of the body."""
        await self._write(
            {"type": "http.response.body", "body": text.encode(errors="replace"), "more_body": more}
        )

    async def answer(
        self, status: int, text: str, kind: str, headers: Mapping[str, str] | None = None
    ) -> None:
        """Send a whole response."""
        await self.start(status, {"content-type": f"{kind}; charset=utf-8", **(headers or {})})
        await self.write("" if self.method == "HEAD" else text, more=False)

    async def answer_json(
        self, value: JsonValue, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        """Send a whole response of JSON."""
        await self.answer(status, json.dumps(value), "application/json", headers)

    async def _write(self, event: Event) -> None:
        try:
            with anyio.fail_after(_PATIENCE):
                await self._send(event)
        except OSError as error:  # TimeoutError is one
            raise ClientGone from error


def check_host(exchange: Exchange, allowed: Collection[str]) -> None:
    """Refuse a name that a stranger may have pointed at this machine, to make their page look like ours."""
    try:
        host = urlsplit(f"//{exchange.headers.get('host', '')}").hostname or ""
    except ValueError:
        host = ""
    if host not in allowed and not is_loopback(host):
        raise Refusal(403, "This chat has no login, so it answers only as localhost. See allowed_hosts=.")


def check_origin(exchange: Exchange, allowed: Collection[str]) -> None:
    """Refuse a request that a browser makes for another site's page."""
    origin = exchange.headers.get("origin", "").lower()
    if origin:
        ours = origin in allowed or origin.partition("://")[2] == exchange.headers.get("host", "").lower()
    else:
        ours = exchange.headers.get("sec-fetch-site", "none") in ("none", "same-origin")
    if not ours:
        raise Refusal(403, "Pages of other origins may not use this chat. See allowed_origins=.")


def is_loopback(host: str) -> bool:
    """Say whether a host's name can only mean this machine."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
