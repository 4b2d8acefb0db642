"""Why an HTTP exchange failed, in our own words: a library's may quote a header that holds a key."""

import re
from typing import Literal

Failure = Literal["invalid", "connect", "silent", "broken", "too_large"]


class HttpError(Exception):
    """An exchange that failed. The message is a clause that is safe to show to anyone.

    `kind` is `"invalid"` (the URL or a header), `"connect"`, `"silent"` (`idle_timeout` passed), `"broken"`
    (cut off, or not HTTP) or `"too_large"`.
    """

    def __init__(self, kind: Failure, message: str) -> None:
        super().__init__(message)
        self.kind = kind

    @property
    def sent(self) -> bool:
        """Whether the server may have received the request."""
        return self.kind not in ("invalid", "connect")


def bad_header() -> HttpError:
    """Give the error for a request that cannot be written."""
    return HttpError("invalid", "a header, such as the key, holds a character that HTTP does not allow")


def silent() -> HttpError:
    """Give the error for a wait that passed `idle_timeout`."""
    return HttpError("silent", "the server went silent")


def cut_off() -> HttpError:
    """Give the error for a reply that cannot be read to its end."""
    return HttpError("broken", "the connection ended before the reply did, or the reply is not HTTP")


def not_connected(error: BaseException, *, by_proxy: bool = False) -> HttpError:
    """Give the error for a connection that could not be made."""
    import socket
    import ssl

    import httpx

    if isinstance(error, TimeoutError | httpx.ConnectTimeout):
        return HttpError("connect", "the connection was not accepted in time")
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ssl.SSLError | socket.gaierror):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLError):
        return HttpError("connect", f"TLS failed ({cause.reason})")
    if by_proxy:
        return HttpError("connect", "the proxy that the environment names cannot be reached")
    return HttpError("connect", "the host's name was not found" if cause else "the connection was refused")


def translate(error: Exception) -> Exception:
    """Give our error for one of httpx's, and any other as it is."""
    import httpx

    if isinstance(error, httpx.LocalProtocolError | UnicodeError):
        return bad_header()
    if isinstance(error, httpx.ProxyError):
        # Only the status is quoted: the words beside it are the proxy's own.
        status = re.match(r"\d{3}\b", str(error))
        return HttpError(
            "connect", "the proxy refused to connect" + (f" (HTTP {status[0]})" if status else "")
        )
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return not_connected(error)
    if isinstance(error, httpx.TimeoutException):
        return silent()
    return cut_off() if isinstance(error, httpx.TransportError | OSError) else error
