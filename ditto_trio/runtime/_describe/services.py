"""The environment that handlers run in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from ditto_trio.config import RuntimeConfig
from ditto_trio.contracts import ConfigError
from ditto_trio.sandbox import Sandbox, SandboxExecutor, SandboxPolicy


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class RuntimeServices:
    """What a handler finds at `ctx.services`. Made by `create_runtime_services`."""

    config: RuntimeConfig
    sandbox: Sandbox
    providers: Mapping[str, Any] = field(repr=False)


def create_runtime_services(
    *,
    config: RuntimeConfig | None = None,
    providers: Mapping[str, Any] | None = None,
    sandbox: SandboxPolicy | None = None,
    sandbox_executor: SandboxExecutor | None = None,
) -> RuntimeServices:
    """Give a worker its own configuration, permissions and providers: `runtime.register(services=...)`.

    `sandbox` replaces the permissions in `config`. `providers` are `ModelProvider`s by name, and are
    added to those that `config` names.
    """
    if not isinstance(config, RuntimeConfig | None):
        raise ConfigError("config must be a RuntimeConfig. To read one from a file, use load_config(path).")
    if not isinstance(providers, Mapping | None):
        raise ConfigError('providers must be a mapping from names: write {"name": provider}.')
    config = config or RuntimeConfig()
    return RuntimeServices(
        config=config,
        sandbox=Sandbox(config.workspace, sandbox or config.sandbox, sandbox_executor),
        providers=MappingProxyType(dict(providers or {})),
    )
