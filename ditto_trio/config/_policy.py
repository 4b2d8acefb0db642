"""What a sandbox allows."""

from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from ditto_trio.contracts import ConfigError

SWITCHES = ("read", "write", "execute")
LISTS = ("tools", "mcp", "skills", "network")
PERMISSION_PREFIX = "DITTO_SHARED_SANDBOX_ALLOW_"

_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxPolicy:
    """The permissions of a sandbox. Whatever is not given is denied.

    `tools`, `mcp` and `skills` list names, and `network` lists origins such as `"https://api.example.com"`.
    `["*"]` allows all of a kind.
    """

    read: bool = False
    write: bool = False
    execute: bool = False
    tools: Collection[str] = ()
    mcp: Collection[str] = ()
    skills: Collection[str] = ()
    network: Collection[str] = ()

    def __post_init__(self) -> None:
        for kind in SWITCHES:
            if not isinstance(getattr(self, kind), bool):
                raise ConfigError(f"SandboxPolicy's {kind} must be True or False.")
        for kind in LISTS:
            names = getattr(self, kind)
            listed = isinstance(names, Collection) and not isinstance(names, str)
            if not listed or not all(isinstance(name, str) and name.strip() for name in names):
                raise ConfigError(f"SandboxPolicy's {kind} must be a list of names, or ['*'] for all.")
            object.__setattr__(self, kind, tuple(map(_allowed_origin, names) if kind == "network" else names))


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


def _allowed_origin(entry: str) -> str:
    if entry == "*":
        return entry
    origin = origin_of(entry)
    # Cutting a path off would allow more than was written. The entry is not quoted: it may hold a password.
    if origin is None or urlsplit(entry)[2:] not in (("", "", ""), ("/", "", "")):
        raise ConfigError(
            f"A network permission is * or an origin like {origin or 'https://api.example.com'}: "
            "a scheme, a host and perhaps a port, with no path, password or wildcard."
        )
    return origin
