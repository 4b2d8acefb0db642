"""One call of an INFER node: defaults, the choice of provider, the deadline, and failures as results."""

import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import anyio

from ditto_trio._support.failures import Failures
from ditto_trio._support.usage import sum_usage
from ditto_trio.contracts import ErrorInfo, NodeResult, NodeType, from_json
from ditto_trio.runtime import RuntimeServices, WorkerContext

from . import _judging, _strategies
from ._budget import TokenBudget
from ._checks import check_generation, checked_request, decoded, require
from ._contracts import SAMPLE, GenerationConfig, InferError, ModelConfig, SampleInput, SampleOutput
from ._fallback import Choice
from ._model import Model, answer_reader, merge_generation
from ._reasoning_contracts import (
    Constraints,
    DeliberateInput,
    DeliberateOutput,
    ReflectInput,
    ReflectOutput,
    TrajectoryInput,
    TrajectoryOutput,
)
from ._trajectory import OutOfBudget, Trajectory, finish, output_of

T = TypeVar("T")

_FAILURES = Failures(
    log=logging.getLogger("ditto_trio.infer"),
    unexpected=ErrorInfo(
        code="EXECUTION_FAILED", message="A provider, strategy or store raised. The worker's log has more."
    ),
    timeout=ErrorInfo(code="TIMEOUT", message="A provider, strategy or store raised TimeoutError."),
)
_TIMEOUT_ADVICE = (
    "Raise the call's or the worker's timeout=, runtime.timeoutMs or a trajectory's constraints.timeout."
)


class Setup(NamedTuple):
    """What a call gets from whoever serves it. `choose` gives the provider of a name, or the default one."""

    choose: Callable[[str | None, RuntimeServices], Choice]
    generation: GenerationConfig | None = None
    timeout: float | None = None
    budget: TokenBudget | None = None
    strategies: Mapping[str, _strategies.StrategyFunction] = {}


class NodeCall:
    """It keeps its model and its trajectory, since what was spent and the steps so far outlive a failure."""

    def __init__(self, ctx: WorkerContext, setup: Setup) -> None:
        self._ctx = ctx
        self._config = ctx.services.config
        self._setup = setup
        self._asked: Model | None = None
        self._trajectory: Trajectory | None = None

    async def answer(
        self, node: NodeType[Any, NodeResult[T]], run: Callable[["NodeCall", Any], Awaitable[T]], raw: object
    ) -> NodeResult[T]:
        """Read the input, and give what `run` makes of it within the time limit."""
        try:
            input = _read(node, raw)
            timeout = self._timeout(input)
            with anyio.move_on_after(timeout):
                return NodeResult(node=node.name, status="success", output=await run(self, input))
            raise InferError(f"It did not finish in {timeout:g} s. {_TIMEOUT_ADVICE}", code="TIMEOUT")
        except Exception as failure:
            result = _FAILURES.result(node.name, failure)
        assert result.error is not None
        status: Any = "cancelled" if result.error.code == "CANCELLED" else result.status
        partial = self._trajectory and output_of(self._trajectory, "error" if status == "failed" else status)
        usage = sum_usage(self._asked.usages) if self._asked and not partial else None
        return replace(result, status=status, output=partial, error=replace(result.error, usage=usage))

    def _timeout(self, input: object) -> float:
        if isinstance(input, SampleInput) and input.timeout:
            return input.timeout
        if isinstance(input, TrajectoryInput):
            if input.constraints and input.constraints.timeout is not None:
                require(input.constraints.timeout > 0, "constraints.timeout must be above 0")
                return input.constraints.timeout
            if self._setup.timeout is None and self._config.infer.constraints.timeout < math.inf:
                return self._config.infer.constraints.timeout
        return self._setup.timeout or self._config.timeout

    async def sample(self, input: SampleInput) -> SampleOutput:
        """Run SAMPLE."""
        read = answer_reader(None if input.keep_slips else input.output_schema)
        request = replace(input, generation=self._generation(input.generation))
        return read(await self._model(input).call(request, self._ctx.report))

    async def reflect(self, input: ReflectInput) -> ReflectOutput:
        """Run REFLECT."""
        request = _judging.reflect_request(input, self._generation(input.generation))
        return _judging.read_reflection(input, await self._model(input).call(request, self._ctx.report))

    async def deliberate(self, input: DeliberateInput) -> DeliberateOutput:
        """Run DELIBERATE."""
        defaults = self._config.infer.deliberate
        input = replace(input, mode=input.mode or defaults.mode)
        if input.mode == "select" and input.select_count is None:
            input = replace(input, select_count=min(defaults.select_count, len(input.candidates)))
        request = _judging.deliberate_request(input, self._generation(input.generation, defaults.generation))
        return _judging.read_decision(input, await self._model(input).call(request, self._ctx.report))

    async def reason(self, input: TrajectoryInput) -> TrajectoryOutput:
        """Run TRAJECTORY."""
        defaults, asked = self._config.infer, input.constraints or Constraints()
        limits = defaults.constraints
        max_steps = limits.max_steps if asked.max_steps is None else asked.max_steps
        tokens = limits.max_total_tokens if asked.max_total_tokens is None else asked.max_total_tokens
        require(input.messages, "messages must not be empty")
        require(max_steps >= 1 and tokens >= 1, "constraints.maxSteps and .maxTotalTokens must be at least 1")
        strategy = self._strategy(input)
        trajectory = self._trajectory = Trajectory(
            input,
            self._model(input),
            self._ctx.report,
            generation=self._generation(input.generation),
            judging=self._generation(input.generation, defaults.deliberate.generation),
            max_steps=max_steps,
            budget=None if tokens == math.inf else TokenBudget(int(tokens)),
        )
        try:
            await finish(trajectory, await strategy(trajectory))
        except* OutOfBudget:
            pass
        return output_of(trajectory)

    def _strategy(self, input: TrajectoryInput) -> _strategies.StrategyFunction:
        name = input.strategy.name
        if name in self._setup.strategies:
            return self._setup.strategies[name]
        if name in _strategies.BUILT_IN:
            return _strategies.built_in(input.strategy, self._config.infer.strategies)
        known = ", ".join({**_strategies.BUILT_IN, **self._setup.strategies})
        raise InferError(f"There is no strategy {name!r}. The worker has {known}.", code="UNKNOWN_STRATEGY")

    def _generation(self, asked: GenerationConfig | None, for_node: object = None) -> GenerationConfig:
        if asked is not None:
            check_generation(asked)
        return merge_generation(self._config.infer.generation, for_node, self._setup.generation, asked)

    def _model(self, input: SampleInput | TrajectoryInput | ReflectInput | DeliberateInput) -> Model:
        asked = input.model or ModelConfig()
        require(asked.model is None or asked.model.strip(), "model.model must not be blank")
        provider, name, default = self._setup.choose(asked.provider, self._ctx.services)
        choice = replace(asked, provider=name, model=asked.model or default)
        model = self._asked = Model(provider, choice, input.metadata)
        if self._setup.budget is not None:
            model.limit(self._setup.budget)
        return model


def _read(node: NodeType[Any, Any], raw: object) -> Any:
    if node is SAMPLE:
        return checked_request(raw)
    # Text for a model is mended. A cache gives back exactly what it was given, or refuses it.
    return from_json(node.input, raw) if node.name.startswith("INFER.CACHE.") else decoded(node.input, raw)
