"""How an HTTP origin is reached, with the environment's proxy and certificates, and why it could not be."""

import functools
import os
import re
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import ssl

    import httpx

# Under the five seconds after which common servers hang up, so that a request does not race with that.
KEEP_ALIVE = 4.0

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


class Origin:
    """How to reach one scheme, host and port, and the idle transports that lead there, oldest first."""

    def __init__(self, url: "httpx.URL", tls: "ssl.SSLContext | None") -> None:
        self.proxy = _proxy_for(url)
        self.idle: deque[tuple[float, httpx.AsyncHTTPTransport]] = deque()
        self._tls = tls or _default_tls(url.scheme)

    def new_transport(self) -> "httpx.AsyncHTTPTransport":
        """Give a transport that holds one connection."""
        import httpx

        limits = httpx.Limits(max_connections=1, keepalive_expiry=KEEP_ALIVE)
        try:
            return httpx.AsyncHTTPTransport(verify=self._tls, proxy=self.proxy, limits=limits)
        # Neither is chained, since a proxy's URL may hold a password.
        except ImportError:
            problem = 'names a SOCKS proxy, which needs: pip install "httpx[socks]"'
        except (ValueError, httpx.InvalidURL):
            problem = "names a proxy that is not an http://, https:// or socks5:// URL"
        raise HttpError("invalid", f"HTTPS_PROXY, HTTP_PROXY or ALL_PROXY {problem}")


_loaded: set[str] = set()


def is_loaded(url: str) -> bool:
    """Say whether `load` has been called for a URL of this scheme."""
    return url.partition(":")[0] in _loaded


def load(url: str) -> None:
    """Do the imports and read the certificates that a URL needs. This blocks for some tenths of a second."""
    import urllib.request  # noqa: F401

    import httpcore  # noqa: F401  (httpx would import it on the event loop)

    scheme = parse_url(url).scheme
    with suppress(HttpError):  # raised again for whoever needs the default certificates
        _default_tls(scheme)
    _loaded.add(scheme)


def _proxy_for(url: "httpx.URL") -> str | None:
    import urllib.request

    if url.host in ("localhost", "127.0.0.1", "::1"):
        return None
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass_environment(url.netloc.decode(), proxies):  # type: ignore[attr-defined]
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _default_tls(scheme: str) -> "ssl.SSLContext":
    return _tls(scheme, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.lru_cache(maxsize=8)
def _tls(scheme: str, file: str | None, folder: str | None) -> "ssl.SSLContext":
    import ssl

    import httpx

    try:
        return httpx.create_ssl_context() if scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    except OSError as error:
        source = f"SSL_CERT_FILE ({file})" if file else f"SSL_CERT_DIR ({folder})" if folder else "certifi"
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise HttpError("invalid", f"the certificates in {source} cannot be read: {reason}") from None


def parse_url(url: str) -> "httpx.URL":
    """Give a URL that can be requested, or raise `HttpError`."""
    import httpx

    with suppress(httpx.InvalidURL, UnicodeError):
        target = httpx.URL(url)
        if target.scheme in ("http", "https") and target.host and 0 <= (target.port or 0) < 65536:
            return target
    raise HttpError("invalid", "the address is not an http:// or https:// URL")


def translate(error: Exception, *, by_proxy: bool = False) -> Exception:
    """Put a failure in our own words: httpx's may quote a header that holds a key."""
    import socket
    import ssl

    import httpx

    if isinstance(error, httpx.LocalProtocolError | UnicodeError):
        return HttpError("invalid", "a header, such as the key, holds a character that HTTP does not allow")
    if isinstance(error, httpx.ConnectTimeout):
        return HttpError("connect", "the connection was not accepted in time")
    if isinstance(error, httpx.ProxyError):
        # Only the status is quoted: the words beside it are the proxy's own.
        status = re.match(r"\d{3}\b", str(error))
        return HttpError(
            "connect", "the proxy refused to connect" + (f" (HTTP {status[0]})" if status else "")
        )
    if isinstance(error, httpx.ConnectError):
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, ssl.SSLError | socket.gaierror):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLError):
            return HttpError("connect", f"TLS failed ({cause.reason})")
        if by_proxy:
            return HttpError("connect", "the proxy that the environment names cannot be reached")
        return HttpError(
            "connect", "the host's name was not found" if cause else "the connection was refused"
        )
    if isinstance(error, httpx.TimeoutException):
        return HttpError("silent", "the server went silent")
    if isinstance(error, httpx.TransportError | OSError):
        return HttpError("broken", "the connection ended before the reply did, or the reply is not HTTP")
    return error
