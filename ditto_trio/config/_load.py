"""Joining the file, which holds behaviour, and the environment, which holds keys and permissions."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ditto_trio._support.permissions import LISTS, PERMISSION_PREFIX, SWITCHES
from ditto_trio._support.settings import File, Provider
from ditto_trio.contracts import ConfigError

from ._policy import SandboxPolicy
from ._settings import DefaultModel, ProviderConfig, RuntimeConfig

_PROVIDERS = "DITTO_SHARED_PROVIDERS"
_MODEL = "DITTO_WORKER_INFER_MODEL"
_MODEL_PROVIDER = "DITTO_WORKER_INFER_MODEL_PROVIDER"

# By name, never by kind: a forgotten base URL must not send one vendor's key to another.
_VENDORS = {
    "openai": ("openai-compatible", "https://api.openai.com/v1"),
    "anthropic": ("anthropic", "https://api.anthropic.com/v1"),
    "gemini": ("gemini", "https://generativelanguage.googleapis.com/v1beta"),
}
# Names that early versions of the TypeScript Ditto read, and what has taken their place.
_RENAMED = {
    r"DITTO_(PROVIDERS|PROVIDER_.+)": r"DITTO_SHARED_\1",
    r"DITTO_(MODEL|MODEL_PROVIDER)": r"DITTO_WORKER_INFER_\1",
    r"DITTO_(ALLOW_.+)": r"DITTO_SHARED_SANDBOX_\1",
    r"DITTO_(ENV|WORKSPACE)": r"DITTO_RUNTIME_\1",
    r"DITTO_WORKER_TOKEN": "DITTO_TRANSPORT_HTTP_WORKER_TOKEN",
    r"DITTO_TIMEOUT_MS": "runtime.timeoutMs in ditto.yaml",
    r"DITTO_MAX_TURNS": "runtime.maxTurns in ditto.yaml",
}
_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(
    ("false", "0", "no", "off"), False
)


def load_config(
    path: str | os.PathLike[str] | None = None, env: Mapping[str, str] = os.environ
) -> RuntimeConfig:
    """Read the `DITTO_` variables of `env` and, if a path is given, a YAML file.

    A mistake raises `ConfigError`, which names the variable, or the file, the line and the key.
    """
    file = File()
    if path is not None:
        from ._file import read_file

        file = read_file(path)
    env = {name: value.strip() for name, value in env.items() if name.startswith("DITTO_") and value.strip()}
    _warn_of_legacy_names(env)
    return RuntimeConfig(
        environment=env.get("DITTO_RUNTIME_ENV", "development"),
        workspace=Path(os.path.expanduser(env.get("DITTO_RUNTIME_WORKSPACE", "."))).absolute(),
        sandbox=_policy(env),
        providers=_providers(env, file.shared.providers),
        model=_default_model(env),
        **vars(file.runtime),
        **vars(file.workers),
    )


def _warn_of_legacy_names(env: Mapping[str, str]) -> None:
    for name in env:
        for old, new in _RENAMED.items():
            if (match := re.fullmatch(old, name)) and (today := match.expand(new)) not in env:
                warnings.warn(f"{name} is an old name, and is ignored. Set {today}.", stacklevel=3)


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(name for part in text.split(",") if (name := part.strip())))


def _policy(env: Mapping[str, str]) -> SandboxPolicy:
    kinds = {PERMISSION_PREFIX + kind.upper(): kind for kind in SWITCHES + LISTS}
    allowed: dict[str, Any] = {}
    for variable, text in env.items():
        if not variable.startswith(PERMISSION_PREFIX):
            continue
        if variable not in kinds:
            endings = ", ".join(kind.upper() for kind in kinds.values())
            raise ConfigError(f"{variable} is not a permission. The name must end in one of {endings}.")
        kind = kinds[variable]
        if kind in SWITCHES and text.lower() not in _BOOLEANS:
            raise ConfigError(f"{variable} must be true or false.")
        allowed[kind] = _BOOLEANS[text.lower()] if kind in SWITCHES else _names(text)
    try:
        return SandboxPolicy(**allowed)
    except ConfigError as error:
        raise ConfigError(f"{PERMISSION_PREFIX}NETWORK: {error}") from None


def _providers(env: Mapping[str, str], entries: Mapping[str, Provider]) -> dict[str, ProviderConfig]:
    providers: dict[str, ProviderConfig] = {}
    for name in _names(env.get(_PROVIDERS, "")):
        if not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
            raise ConfigError(f"{_PROVIDERS} takes names of letters, digits, _ and -, with commas between.")
        prefix = _prefix(name)
        if twin := next((other for other in providers if _prefix(other) == prefix), None):
            raise ConfigError(f"{_PROVIDERS}: {twin} and {name} would both read {prefix}*. Rename one.")
        kind, base_url = _VENDORS.get(name.lower(), ("openai-compatible", None))
        base_url = env.get(prefix + "BASE_URL", base_url)
        if base_url is None:
            raise ConfigError(f"{_PROVIDERS} names {name}, so set {prefix}BASE_URL, like https://host/v1.")
        entry = next((entries[other] for other in entries if _prefix(other) == prefix), Provider())
        try:
            providers[name] = ProviderConfig(
                kind=env.get(prefix + "KIND", kind).lower(),  # type: ignore[arg-type]
                base_url=base_url,
                api_key=env.get(prefix + "API_KEY"),
                model=env.get(prefix + "MODEL"),
                **vars(entry),
            )
        except ConfigError as error:
            field, complaint = str(error).split(" ", 1)
            where = f"shared.providers.{name}.dialect" if field == "dialect" else prefix + field.upper()
            raise ConfigError(f"{where} {complaint}") from None
    return providers


def _prefix(provider: str) -> str:
    return f"DITTO_SHARED_PROVIDER_{provider.upper().replace('-', '_')}_"


def _default_model(env: Mapping[str, str]) -> DefaultModel | None:
    if (_MODEL in env) != (_MODEL_PROVIDER in env):
        raise ConfigError(f"Set both {_MODEL_PROVIDER} and {_MODEL}, or neither.")
    # The provider need not be an enabled one: the application may inject it.
    return DefaultModel(env[_MODEL_PROVIDER], env[_MODEL]) if _MODEL in env else None
