"""What a sandbox allows."""

from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from ditto_trio._support.permissions import LISTS, SWITCHES, origin_of
from ditto_trio.contracts import ConfigError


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
