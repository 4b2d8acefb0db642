"""A tree of agents made ready on one runtime: its models connected, and its tools listed and permitted."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import TypeAlias

from ditto_trio.config import RuntimeConfig, SandboxPolicy, load_config
from ditto_trio.runtime import Plan, Runtime, WorkerContext
from ditto_trio.sandbox import Sandbox
from ditto_trio.workers.infer import SAMPLE, ActionDescriptor, ModelConfig, ModelProvider, Models
from ditto_trio.workers.interaction import TOOL, McpCapability, discover_mcp_tools, name_mcp_tools

from ._action import describe_tool
from ._profile import Kit, Profile, Tree

Runner: TypeAlias = Runtime | Plan | WorkerContext

_NO_CONFIG = RuntimeConfig()
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_TASK = {
    "type": "object",
    "properties": {
        "task": {"type": "string", "description": "All that it needs to know. It sees nothing else."}
    },
    "required": ["task"],
}


@dataclass(slots=True)
class Role:
    """One agent, ready to run. Without `models`, its model calls go to the runtime's workers."""

    kit: Kit
    models: Models | None
    model: ModelConfig | None
    mcp: Mapping[str, McpCapability]  # by the name that the model sees
    offers: tuple[ActionDescriptor, ...]  # all but its sub-agents
    below: tuple[ActionDescriptor, ...]


@dataclass(slots=True)
class Stage:
    runner: Runner
    roles: Mapping[Profile, Role]
    remote_tools: bool = False


@asynccontextmanager
async def own_stage(tree: Tree) -> AsyncIterator[Stage]:
    """Open a runtime whose sandbox allows what these agents use, and nothing else."""
    named = any(isinstance(each, str | None) for agent in tree.kits for each in _listed(agent.model))
    config = load_config() if named else _NO_CONFIG
    models = {agent: Models(agent.model, config=config) for agent in tree.kits}
    sandbox = SandboxPolicy(
        tools=[name for kit in tree.kits.values() for name in kit.tools],
        mcp=[name for kit in tree.kits.values() for name in kit.servers],
        network=[origin for each in models.values() for origin in each.origins],
    )
    async with AsyncExitStack() as stack:
        roles = {agent: await _role(kit, models[agent], stack) for agent, kit in tree.kits.items()}
        yield Stage(await stack.enter_async_context(Runtime(config=config, sandbox=sandbox)), roles)


@asynccontextmanager
async def stage_on(runner: Runner, tree: Tree) -> AsyncIterator[Stage]:
    """Use another's runtime, unless its sandbox denies something that these agents would use."""
    services = runner.services
    workers = [] if isinstance(runner, WorkerContext) else runner.workers()
    samplers = [worker for worker in workers if SAMPLE.name in worker.capabilities]
    only_remote = all(worker.remote for worker in samplers)
    known = {*services.providers, *services.config.providers}

    def models_of(agent: Profile) -> Models | None:
        model = agent.model
        theirs = isinstance(model, str) and (only_remote or model.partition(":")[0] in known)
        if samplers and (model is None or theirs):
            return None
        return Models(model, config=services.config, providers=services.providers)

    models = {agent: models_of(agent) for agent in tree.kits}
    for agent, kit in tree.kits.items():
        _require(services.sandbox, kit, models[agent])
    async with AsyncExitStack() as stack:
        roles = {agent: await _role(kit, models[agent], stack) for agent, kit in tree.kits.items()}
        yield Stage(runner, roles, any(each.remote and TOOL.name in each.capabilities for each in workers))


def _require(sandbox: Sandbox, kit: Kit, models: Models | None) -> None:
    for name in kit.tools:
        sandbox.require("tools", name)
    for name in kit.servers:
        sandbox.require("mcp", name)
    for origin in models.origins if models else ():
        sandbox.require("network", origin)


def _listed(model: object) -> list[str | ModelProvider | object]:
    return list(model) if isinstance(model, list | tuple) else [model]


async def _role(kit: Kit, models: Models | None, stack: AsyncExitStack) -> Role:
    model = None
    if models is not None:
        model = (await stack.enter_async_context(models)).choice
    elif kit.agent.model is not None:
        provider, _, name = kit.agent.model.partition(":")
        model = ModelConfig(provider=provider, model=name or None)
    found = await discover_mcp_tools(kit.servers) if kit.servers else ()
    mcp = dict(zip(name_mcp_tools(found, [*kit.tools, *kit.below, *kit.handoffs]), found, strict=True))
    offers = [describe_tool(tool) for tool in kit.tools.values()]
    offers += [
        ActionDescriptor(
            name=name, description=tool.description, input_schema=tool.input_schema or _NO_ARGUMENTS
        )
        for name, tool in mcp.items()
    ]
    offers += [
        ActionDescriptor(
            name=name,
            description=f"Hand the conversation over to {agent.name}. {agent.description or ''}".strip(),
            input_schema=_NO_ARGUMENTS,
        )
        for name, agent in kit.handoffs.items()
    ]
    below = [
        ActionDescriptor(name=name, description=agent.description, input_schema=_TASK)
        for name, agent in kit.below.items()
    ]
    return Role(kit, models, model, mcp, tuple(offers), tuple(below))
