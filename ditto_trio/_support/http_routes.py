"""How an HTTP origin is reached, with the environment's proxy and certificates."""

import functools
import os
from collections import deque
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from .http_errors import HttpError

if TYPE_CHECKING:
    import ssl

    import httpx


class Origin:
    """How to reach one scheme, host and port, and the idle connections that lead there, oldest first."""

    def __init__(self, url: "httpx.URL", tls: "ssl.SSLContext | None") -> None:
        from .http_connection import Connection

        proxy = _proxy_for(url)
        own_tls, proxy_tls = tls or _default_tls(url.scheme), _default_tls(proxy.scheme if proxy else "http")
        self.new_connection = functools.partial(Connection, own_tls, proxy, proxy_tls)
        self.idle: deque[tuple[float, Connection]] = deque()


_loaded: set[str] = set()


def is_loaded(url: str) -> bool:
    """Say whether `load` has been called for a URL of this scheme."""
    return url.partition(":")[0] in _loaded


def load(url: str) -> None:
    """Do the imports and read the certificates that a URL needs. This blocks for some tenths of a second."""
    import urllib.request  # noqa: F401

    from . import http_connection  # noqa: F401

    scheme = parse_url(url).scheme
    with suppress(HttpError):  # raised again for whoever needs the default certificates
        _default_tls(scheme)
    _loaded.add(scheme)


def _proxy_for(url: "httpx.URL") -> "httpx.URL | None":
    import urllib.request

    import httpx

    if url.host in ("localhost", "127.0.0.1", "::1"):
        return None
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass_environment(url.netloc.decode(), proxies):  # type: ignore[attr-defined]
        return None
    # Nothing is chained, since a proxy's URL may hold a password.
    problem = "names a proxy that is not an http://, https:// or socks5:// URL"
    with suppress(ValueError, httpx.InvalidURL):
        address = httpx.URL(proxy if "://" in proxy else f"http://{proxy}")
        if address.scheme in ("http", "https", "socks5", "socks5h") and _has_address(address):
            if address.scheme.startswith("http") or find_spec("socksio"):
                return address
            problem = 'names a SOCKS proxy, which needs: pip install "httpx[socks]"'
    raise HttpError("invalid", f"HTTPS_PROXY, HTTP_PROXY or ALL_PROXY {problem}")


def _has_address(url: "httpx.URL") -> bool:
    return bool(url.host) and 0 <= (url.port or 0) < 65536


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
        if target.scheme in ("http", "https") and _has_address(target):
            return target
    raise HttpError("invalid", "the address is not an http:// or https:// URL")
