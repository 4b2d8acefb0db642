"""The configuration that a runtime and its workers read."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from ditto_trio._support import settings as sections
from ditto_trio._support.permissions import origin_of
from ditto_trio._support.rules import LIMIT, SECONDS, Rule, whole
from ditto_trio.contracts import ConfigError

from ._policy import SandboxPolicy

PROVIDER_KINDS = ("openai-compatible", "openai-responses", "anthropic", "gemini")

_RUNTIME = sections.Runtime()
_WORKERS = sections.Workers()
_PROVIDER = sections.Provider()
_COUNT = whole(1)


class DefaultModel(NamedTuple):
    """The provider and model of a request that names none."""

    provider: str
    model: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ProviderConfig:
    """How to reach one model provider. `base_url` includes the version, as in `https://host/v1`.

    `options` are extra fields for every request. A request that fails before any output has arrived is tried
    `max_retries` more times, and a reply that stays silent for `idle_timeout` seconds fails. Requests start
    evenly spaced, at most `requests_per_minute` of them. `dialect` names the vendor whose ways the server
    has, or gives single facts, where the provider's host or name does not tell.
    """

    kind: Literal["openai-compatible", "openai-responses", "anthropic", "gemini"] = "openai-compatible"
    base_url: str
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None
    max_tokens_field: Literal["max_completion_tokens", "max_tokens"] = _PROVIDER.max_tokens_field
    options: Mapping[str, Any] = field(default_factory=dict)
    max_retries: int = _PROVIDER.max_retries
    idle_timeout: float = _PROVIDER.idle_timeout
    requests_per_minute: float = _PROVIDER.requests_per_minute
    dialect: str | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        # These messages quote no value, since a key pasted into the wrong place is still a key.
        if self.kind not in PROVIDER_KINDS:
            raise ConfigError(f"kind must be one of {', '.join(PROVIDER_KINDS)}.")
        url, _, query = self.base_url.partition("?")
        if origin_of(url) is None or "#" in url or not re.fullmatch(r"(api-version=[\w.-]+)?", query):
            raise ConfigError(
                "base_url must be a URL like https://host/v1, with no password or query (but api-version)."
            )
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise ConfigError("api_key holds a character that no HTTP header can carry. Copy the key again.")
        whole(0, 10).check("max_retries", self.max_retries)
        SECONDS.check("idle_timeout", self.idle_timeout)
        sections.RATE.check("requests_per_minute", self.requests_per_minute)
        if self.dialect is not None:
            from ditto_trio._support.dialects import own_facts

            own_facts(self.dialect)
        object.__setattr__(self, "base_url", url.rstrip("/") + (f"?{query}" if query else ""))
        object.__setattr__(self, "options", MappingProxyType(dict(self.options)))


@dataclass(frozen=True, slots=True, kw_only=True)
class RuntimeConfig:
    """Everything that `load_config` reads. With no arguments, the built-in defaults.

    Durations are seconds, and no limit is `math.inf`. The sections (`react`, `sandbox_execution` and one for
    each worker) have the keys of `ditto.yaml` in snake_case, as in `config.context.policy.max_items`.
    """

    environment: str = "development"
    workspace: Path = Path()
    timeout: float = _RUNTIME.timeout
    max_turns: int = _RUNTIME.max_turns
    graph_concurrency: float = math.inf
    loop_max_iterations: int = _RUNTIME.loop_max_iterations
    react: sections.React = _RUNTIME.react
    sandbox_execution: sections.SandboxExecution = _RUNTIME.sandbox_execution
    sandbox: SandboxPolicy = SandboxPolicy()  # noqa: RUF009 (it is frozen)
    providers: Mapping[str, ProviderConfig] = field(default_factory=dict)
    model: DefaultModel | None = None
    infer: sections.Infer = _WORKERS.infer
    context: sections.Context = _WORKERS.context
    memory: sections.Memory = _WORKERS.memory
    interaction: sections.Interaction = _WORKERS.interaction
    retrieval: sections.Retrieval = _WORKERS.retrieval

    def __post_init__(self) -> None:
        for name, rule in _CHECKED_IN_CODE.items():
            rule.check(name, getattr(self, name))
        object.__setattr__(self, "workspace", Path(self.workspace))
        object.__setattr__(self, "providers", MappingProxyType(dict(self.providers)))


_CHECKED_IN_CODE = {
    "timeout": SECONDS,
    "max_turns": _COUNT,
    "graph_concurrency": LIMIT._replace(expects="a whole number of at least 1, or math.inf"),
    "loop_max_iterations": _COUNT,
    "sandbox": Rule("a SandboxPolicy", lambda value: isinstance(value, SandboxPolicy)),
}
