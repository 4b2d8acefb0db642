"""Giving an agent file a runtime of its own, with the workers that its `deployment` asks for."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NotRequired, TypedDict, Unpack

from ditto_trio._support.waiting import in_thread
from ditto_trio.config import RuntimeConfig, load_config
from ditto_trio.contracts import ConfigError, JsonValue
from ditto_trio.runtime import RunOptions, Runtime, RuntimeServices, WorkerDefinition

from ._agent import AgentFile, load_agent_file
from ._faults import Diagnostic, error_of, show

_CONFIG_FILE = "ditto.yaml"


class WorkerWithServices(TypedDict):
    """A worker definition, with the services that it gets unless the file names a profile."""

    definition: WorkerDefinition
    services: NotRequired[RuntimeServices | None]


class OpenAgentFile:
    """What `open_agent_file` gives: the `file`, and the open `runtime` that holds its workers."""

    def __init__(self, file: AgentFile, runtime: Runtime) -> None:
        self.file = file
        self.runtime = runtime

    async def run(
        self,
        input: object = None,
        *,
        graph: str | None = None,
        concurrency: float | None = None,
        **options: Unpack[RunOptions],
    ) -> JsonValue:
        """Run the agent, or only one `graph` of it, and give its output as JSON values."""
        return await self.runtime.plan(self.file.plan, input, graph, concurrency=concurrency, **options)


@asynccontextmanager
async def open_agent_file(
    path: str | os.PathLike[str] | AgentFile,
    *,
    workers: Mapping[str, WorkerDefinition | WorkerWithServices] | None = None,
    service_profiles: Mapping[str, RuntimeServices] | None = None,
    **runtime_options: Any,
) -> AsyncIterator[OpenAgentFile]:
    """Read a file, and start a runtime for it that closes with the block.

    The file's `deployment.workers` picks from `workers` by `use`, and from `service_profiles` by `services`.
    Without that list, each of `workers` is registered under its key. Without `config=`, the configuration
    is that of the environment and, if there is one, of `./ditto.yaml`.
    """
    file = path if isinstance(path, AgentFile) else await in_thread(partial(load_agent_file, path))
    replicas = _replicas(file, {} if workers is None else workers, service_profiles or {})
    if runtime_options.get("config") is None:
        runtime_options["config"] = await in_thread(_local_config)
    async with Runtime(**runtime_options) as runtime:
        for id, worker in replicas.items():
            await runtime.register(worker["definition"], id, worker.get("services"))
        yield OpenAgentFile(file, runtime)


def _local_config() -> RuntimeConfig:
    return load_config(_CONFIG_FILE if os.path.exists(_CONFIG_FILE) else None)


def _replicas(
    file: AgentFile,
    workers: Mapping[str, WorkerDefinition | WorkerWithServices],
    profiles: Mapping[str, RuntimeServices],
) -> dict[str, WorkerWithServices]:
    """Give what to register under each id. All of it is checked before any worker starts."""
    if not isinstance(workers, Mapping):
        raise ConfigError('workers must map the names that the file uses to definitions: {"name": worker}.')
    offered = {name: _with_services(name, worker) for name, worker in workers.items()}
    for name, services in profiles.items():
        if not isinstance(services, RuntimeServices):
            raise ConfigError(f"The service profile {name!r} must be what create_runtime_services gives.")
    placements = file.workers
    if placements is None:
        return offered
    replicas, faults = {}, []
    for index, (id, use, profile) in enumerate(placements):
        at = f"/deployment/workers/{index}"
        if use not in offered:
            problem = (
                f"No worker was given under the name {show(use)}. There are: {', '.join(offered) or 'none'}."
            )
            faults.append(Diagnostic(code="WORKER_BINDING", path=f"{at}/use", message=problem))
        if profile and profile not in profiles:
            problem = f"No service profile was given under the name {show(profile)}."
            faults.append(Diagnostic(code="WORKER_BINDING", path=f"{at}/services", message=problem))
        if not faults:
            replicas[id] = offered[use] | {"services": profiles[profile]} if profile else offered[use]
    if faults:
        raise error_of(faults)
    return replicas


def _with_services(name: str, worker: WorkerDefinition | WorkerWithServices) -> WorkerWithServices:
    if isinstance(worker, WorkerDefinition):
        return {"definition": worker}
    if (
        isinstance(worker, dict)
        and worker.keys() <= {"definition", "services"}
        and isinstance(worker.get("definition"), WorkerDefinition)
        and isinstance(worker.get("services"), RuntimeServices | None)
    ):
        return worker
    raise ConfigError(
        f'The worker {name!r} must be a definition, or {{"definition": ..., "services": ...}}, '
        f"not a {type(worker).__name__}."
    )
