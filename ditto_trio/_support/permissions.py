"""The kinds of permission that a sandbox gives, and the one spelling of a network origin."""

import functools
from urllib.parse import urlsplit

SWITCHES = ("read", "write", "execute")
LISTS = ("tools", "mcp", "skills", "network")
PERMISSION_PREFIX = "DITTO_SHARED_SANDBOX_ALLOW_"

_DEFAULT_PORTS = {"http": 80, "https": 443}


@functools.lru_cache(maxsize=128)  # it is asked on every model call
def origin_of(url: str) -> str | None:
    """Give the scheme, host and port of an HTTP(S) URL in one spelling. One with a password has none."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        return None
    if parts.scheme not in _DEFAULT_PORTS or not host or any(mark in parts.netloc for mark in "@\\* "):
        return None
    origin = f"{parts.scheme}://[{host}]" if ":" in host else f"{parts.scheme}://{host}"
    return origin if port in (None, _DEFAULT_PORTS[parts.scheme]) else f"{origin}:{port}"
