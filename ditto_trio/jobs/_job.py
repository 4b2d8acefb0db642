"""What a worker runs under a name, and how a stored input becomes its arguments."""

import functools
import inspect
import json
import typing
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from types import GenericAlias, SimpleNamespace
from typing import Any, TypeAlias

from ditto_trio._support.rules import DELAY, LIMIT, Rule
from ditto_trio.agents import Agent
from ditto_trio.checkpoints import Checkpoint, CheckpointError, StoredStep
from ditto_trio.contracts import ConfigError, ContractError, JsonValue, Media, Message, from_json, to_json
from ditto_trio.runtime import Plan, Runtime

Target: TypeAlias = Callable[..., Awaitable[Any]] | Agent[Any, Any]

NAME = Rule(
    "a non-blank string of at most 150 printable characters",
    lambda value: (
        isinstance(value, str) and bool(value.strip()) and value.isprintable() and len(value) <= 150
    ),
)

_LARGEST_TEXT = 64 * 2**20


@dataclass(frozen=True, slots=True)
class Job:
    """A plan function or an agent, with what a worker should know of it.

    A run stays with the `version` that first took it up. `deps(context)` is entered on each attempt, and what
    it gives goes to the agent, or to the function's parameter named `deps`. A failed run gets `attempts` in
    all, `backoff` seconds apart at first and then twice as long each time. `on_unknown(checkpoint, step)` may
    settle or retry a step that is in doubt, before a person has to. `max_graphs` is as for `Runtime.plan`.

    An agent runs on the worker's runtime, whose sandbox must allow its tools and its model. With
    `own_runtime` it opens one of its own, as `Agent.run` does by default.
    """

    target: Target
    _: KW_ONLY
    version: str | None = None
    deps: Callable[[Any], AbstractAsyncContextManager[Any]] | None = None
    attempts: float = 5
    backoff: float = 1.0
    on_unknown: Callable[[Checkpoint, StoredStep], Awaitable[object]] | None = None
    max_graphs: float | None = None
    own_runtime: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.target, Agent) and not callable(self.target):
            raise ConfigError(f"A job is a plan function or an Agent, not a {type(self.target).__name__}.")
        for name, function in (("deps", self.deps), ("on_unknown", self.on_unknown)):
            if function is not None and not callable(function):
                raise ConfigError(f"{name}= must be a function, not a {type(function).__name__}.")
        if self.version is not None:
            NAME.check("version", self.version)
        if self.max_graphs is not None:
            LIMIT.check("max_graphs", self.max_graphs)
        LIMIT.check("attempts", self.attempts)
        DELAY.check("backoff", self.backoff)


class NamedJob:
    """A job as one worker has it."""

    def __init__(self, name: str, job: Job | Target) -> None:
        self.name = NAME.check("A job's name", name)
        self.job = job if isinstance(job, Job) else Job(job)
        target = self.job.target
        self._function = _prompted if isinstance(target, Agent) else target
        self._signature = inspect.signature(self._function)
        if not self._signature.parameters:
            raise ConfigError(f"The job {name!r} must take a plan as its first argument.")
        plan, *others = self._signature.parameters.values()
        self._plan = plan.name
        self._takes_deps = self.job.deps is not None and "deps" in self._signature.parameters
        stored = [each for each in others if not (self._takes_deps and each.name == "deps")]
        self._stored = self._signature.replace(parameters=stored)
        self._types = {
            each.name: self._type_of(each)
            for each in stored
            if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)
        }

    def decode(self, args: Sequence[JsonValue]) -> dict[str, Any]:
        """Give the stored arguments by name, with the types that are declared, or raise `ContractError`."""
        try:
            given = self._stored.bind(*args).arguments
        except TypeError as error:
            raise ContractError(f"The input does not fit the job {self.name!r}: {error}.") from None
        for name, value in given.items():
            try:
                given[name] = from_json(self._types[name], value)
            except ContractError as error:
                raise ContractError(
                    f"The input {name!r} does not fit the job {self.name!r}. {error}"
                ) from None
        return given

    async def call(self, runtime: Runtime, arguments: dict[str, Any], deps: Any, **options: Any) -> Any:
        target = self.job.target
        if isinstance(target, Agent):
            on = None if self.job.own_runtime else runtime
            return (await target.run(arguments["prompt"], deps=deps, on=on, **options)).output

        async def run(plan: Plan) -> Any:
            call = self._signature.bind_partial()
            call.arguments.update(
                {self._plan: plan, **arguments}, **({"deps": deps} if self._takes_deps else {})
            )
            return await target(*call.args, **call.kwargs)

        # The queue keeps the input itself, so the checkpoint need not compare it.
        return await runtime.plan(run, name=self.name, max_graphs=self.job.max_graphs, **options)

    def _type_of(self, parameter: inspect.Parameter) -> Any:
        """Resolve one annotation alone, since those of the plan and the deps need not be importable."""
        function: Any = self._function
        while isinstance(function, functools.partial):
            function = function.func
        declared = Any if parameter.annotation is parameter.empty else parameter.annotation
        names = getattr(inspect.unwrap(function), "__globals__", {})
        alone = SimpleNamespace(__annotations__={"input": declared})
        try:
            hint = typing.get_type_hints(alone, names, include_extras=True)["input"]
        except NameError as error:
            raise ConfigError(f"The job {self.name!r} has an input whose type is unknown: {error}.") from None
        return GenericAlias(tuple, (hint, ...)) if parameter.kind is parameter.VAR_POSITIONAL else hint


async def _prompted(plan: Plan, prompt: str | list[str | Media] | Message | list[Message]) -> None:
    """Stands for an agent, to say what input it takes."""


def stored_text(what: str, value: object) -> str:
    """Give a value's JSON, or raise an error that begins with `what`."""
    try:
        text = json.dumps(to_json(value), separators=(",", ":"))
    except ContractError as error:
        why = str(error)
    except ValueError:
        why = "It holds an integer that is too long for JSON."
    else:
        if len(text) <= _LARGEST_TEXT:
            return text
        why = f"Its JSON is over {_LARGEST_TEXT >> 20} MiB. Store it elsewhere, by reference."
    raise CheckpointError(f"{what} cannot be stored. {why}", code="NOT_STORABLE")
