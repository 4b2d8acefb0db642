"""An agent's settings, and the checks that a whole tree of agents must pass before any model call."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import UnionType
from typing import Any, TypeAlias, TypeVar, Union, get_args, get_origin

from ditto_trio._support.rules import LIMIT, SECONDS, Rule, number, unlimited_or, whole
from ditto_trio.contracts import ConfigError, ContractError, JsonValue, Message, from_json, json_schema
from ditto_trio.workers.infer import GenerationConfig, SampleInput, check_request
from ditto_trio.workers.interaction import Approver, McpClient, RegisteredTool, as_tool

_NAME = Rule(
    "1 to 52 letters, digits, '_' or '-'",  # with "transfer_to_" before it, the 64 that vendors allow
    lambda value: isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,52}", value) is not None,
)
_COUNT = unlimited_or(whole(0))
_DOLLARS = unlimited_or(number(0, 1e12))
_LIMITS = {"max_steps": LIMIT, "max_total_tokens": LIMIT, "max_cost": _DOLLARS, "timeout": SECONDS}

Entry: TypeAlias = "Profile | Callable[[], Profile]"


def check_limits(given: Mapping[str, object]) -> None:
    """Refuse a limit that is out of range. `None` is the default."""
    for name, rule in _LIMITS.items():
        if given.get(name) is not None:
            rule.check(name, given[name])


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Profile:
    """What an `Agent` was given. It is the base of that class, and all that the rest of the package needs."""

    name: str
    model: Any = None
    description: str | None = None
    instructions: Any = None
    tools: Sequence[Any] = ()
    handoffs: Sequence[Any] = ()
    deps_type: Any = None
    output_type: Any = str
    check_output: Callable[..., object] | None = None
    before_model: Sequence[Any] = ()
    approver: Approver | None = None
    generation: GenerationConfig | None = None
    retries: float = 2
    max_steps: float | None = None
    max_total_tokens: float | None = None
    max_cost: float | None = None
    max_depth: float | None = None
    timeout: float = math.inf

    def __post_init__(self) -> None:
        _NAME.check("An agent's name", self.name)
        _COUNT.check("retries", self.retries)
        if self.max_depth is not None:
            whole(0).check("max_depth", self.max_depth)
        check_limits(vars(self))
        for name in ("tools", "handoffs", "before_model"):
            given = getattr(self, name)
            if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
                raise ConfigError(f"{name} must be a list, not {type(given).__name__}.")
            object.__setattr__(self, name, tuple(given))
        if not (isinstance(self.instructions, str | None) or callable(self.instructions)):
            raise ConfigError("instructions must be a string, or a function of deps that gives one.")
        for given in (*self.before_model, self.check_output, self.approver):
            if given is not None and not callable(given):
                kind = type(given).__name__
                raise ConfigError(f"before_model, check_output and approver take functions, not a {kind}.")
        if self.generation is not None:
            generation = from_json(GenerationConfig, self.generation)
            check_request(SampleInput(messages=[Message(role="user", content="")], generation=generation))
            object.__setattr__(self, "generation", generation)


@dataclass(eq=False)
class Kit:
    """An agent's tools, sorted by kind. `lambda: agent` entries are looked at only when it first runs."""

    agent: Profile
    tools: dict[str, RegisteredTool] = field(default_factory=dict)
    servers: dict[str, McpClient] = field(default_factory=dict)
    output_schema: JsonValue = None
    _below: list[Entry] = field(default_factory=list)

    def __post_init__(self) -> None:
        agent = self.agent
        for entry in agent.tools:
            if isinstance(entry, Profile) or _is_lazy(entry):
                self._below.append(entry)
            elif isinstance(entry, McpClient):
                self._add(self.servers, "MCP servers", getattr(entry, "name", None) or "mcp", entry)
            elif hasattr(entry, "__aenter__"):
                raise ConfigError(
                    f"A tool of {agent.name} is not open yet. Use `async with connect_mcp_stdio(...) as "
                    "connection`, and pass that."
                )
            else:
                tool = as_tool(entry)
                self._add(self.tools, "tools", tool.name, tool)
        if agent.output_type is not str:
            try:
                self.output_schema = json_schema(agent.output_type)
            except (ContractError, TypeError) as error:
                raise ConfigError(f"The output_type of {agent.name} is wrong. {error}") from error
        self._check_names(
            [entry for entry in self._below if isinstance(entry, Profile)],
            [self._resolve(entry) for entry in agent.handoffs if not _is_lazy(entry)],
        )

    @cached_property
    def below(self) -> dict[str, Profile]:
        """Its sub-agents, by name."""
        agents = [self._resolve(entry) for entry in self._below]
        self._check_names(agents, list(self.handoffs.values()))
        return {agent.name: agent for agent in agents}

    @cached_property
    def handoffs(self) -> dict[str, Profile]:
        """The agents that it may hand off to, by the name of the tool that does it."""
        agents = [self._resolve(entry) for entry in self.agent.handoffs]
        self._check_names([], agents)
        return {f"transfer_to_{agent.name}": agent for agent in agents}

    def _check_names(self, below: Sequence[Profile], handoffs: Sequence[Profile]) -> None:
        names: dict[str, object] = dict(self.tools)
        for name in [agent.name for agent in below] + [f"transfer_to_{agent.name}" for agent in handoffs]:
            self._add(names, "tools", name, None)

    def _add(self, named: dict[str, Any], what: str, name: str, value: object) -> None:
        if name in named:
            raise ConfigError(f"Two {what} of {self.agent.name} are called {name!r}. Give one another name=.")
        named[name] = value

    def _resolve(self, entry: Any) -> Profile:
        agent = entry() if _is_lazy(entry) else entry
        if not isinstance(agent, Profile):
            raise ConfigError(
                f"A handoff of {self.agent.name}, or a lambda among its tools, must be an Agent or give one, "
                f"not {type(agent).__name__}. To make a tool of a lambda, use tool(fn, name=...)."
            )
        return agent


def _is_lazy(entry: object) -> bool:
    return inspect.isfunction(entry) and entry.__name__ == "<lambda>" and not entry.__code__.co_argcount


class Tree:
    """Every agent that a run of `top` can reach."""

    def __init__(self, top: Kit) -> None:
        self.top = top.agent
        self.kits = {top.agent: top}
        waiting = [top]
        while waiting:
            kit = waiting.pop()
            for agent in (*kit.below.values(), *kit.handoffs.values()):
                if agent not in self.kits:
                    self.kits[agent] = Kit(agent)
                    waiting.append(self.kits[agent])
        below = [agent for kit in self.kits.values() for agent in kit.below.values()]
        self.peers = {agent: self._peers_of(agent) for agent in (self.top, *below)}
        for agent in self.kits:
            self._check_deps_types(agent)
        self._check_depth()

    def check_deps(self, deps: object) -> None:
        """Refuse a run that lacks the deps which an agent or a tool needs."""
        for agent, kit in self.kits.items():
            if deps is None and agent.deps_type is not None and not _fits(type(None), agent.deps_type):
                needed = _name(agent.deps_type)
                raise ConfigError(f"The agent {agent.name} needs deps of type {needed}. Pass deps=.")
            for tool in kit.tools.values():
                tool.check_deps(deps)

    def _peers_of(self, first: Profile) -> dict[str, Profile]:
        """Give the agents that may answer in place of `first`, by name."""
        peers, waiting = {first.name: first}, [first]
        while waiting:
            for agent in self.kits[waiting.pop()].handoffs.values():
                if agent.name not in peers:
                    waiting.append(peers.setdefault(agent.name, agent))
                elif peers[agent.name] is not agent and agent.name != first.name:
                    raise ConfigError(f"Two agents that {first.name} hands off to are called {agent.name!r}.")
                if not _fits(agent.output_type, first.output_type):
                    raise ConfigError(
                        f"{first.name} cannot hand off to {agent.name}, whose output_type "
                        f"{_name(agent.output_type)} does not fit its own {_name(first.output_type)}."
                    )
        return peers

    def _check_deps_types(self, agent: Profile) -> None:
        kit = self.kits[agent]
        others: list[RegisteredTool | Profile] = [
            *kit.tools.values(),
            *kit.below.values(),
            *kit.handoffs.values(),
        ]
        for other in others:
            if None not in (agent.deps_type, other.deps_type) and not _fits(agent.deps_type, other.deps_type):
                # An agent that hands back asks for less than the run is known to have.
                if isinstance(other, Profile) and _fits(self.top.deps_type or object, other.deps_type):
                    continue
                raise ConfigError(
                    f"{other.name} needs deps of type {_name(other.deps_type)}, but the deps_type of "
                    f"{agent.name} is {_name(agent.deps_type)}."
                )

    def _check_depth(self) -> None:
        for agent in self._unlimited_from([self.top]):
            if agent in self._unlimited_from(self.kits[agent].below.values()):
                raise ConfigError(
                    f"The agent {agent.name} is its own tool, so it could call itself without end. Give it "
                    "max_depth=."
                )

    def _unlimited_from(self, agents: Iterable[Profile]) -> list[Profile]:
        """Give the agents that these lead to without passing a `max_depth`."""
        found, waiting = [], list(agents)
        while waiting:
            if (agent := waiting.pop()) not in found and agent.max_depth is None:
                found.append(agent)
                waiting += [*self.kits[agent].below.values(), *self.kits[agent].handoffs.values()]
        return found


def _fits(have: Any, want: Any) -> bool:
    """Say whether every value of one type is of the other, as far as that shows at run time."""
    if have == want or Any in (have, want) or want is object or isinstance(want, TypeVar):
        return True
    if get_origin(have) in (Union, UnionType):
        return all(_fits(arm, want) for arm in get_args(have))
    if get_origin(want) in (Union, UnionType):
        return any(_fits(have, arm) for arm in get_args(want))
    if getattr(want, "_is_protocol", False):  # only a type checker can judge
        return have is not type(None)
    try:
        same_kind = issubclass(get_origin(have) or have, get_origin(want) or want)
    except TypeError:
        return False
    return same_kind and all(map(_fits, get_args(have), get_args(want)))


def _name(type: Any) -> str:
    return str(type) if get_origin(type) else getattr(type, "__name__", str(type))
