"""What a strategy works with: model calls that are counted, paid for and recorded as steps."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace

import anyio
from anyio.abc import TaskStatus

from ditto_trio._support.messages import json_text, lift_media
from ditto_trio._support.usage import sum_usage, total_tokens
from ditto_trio.contracts import JsonObject, JsonValue, Message, from_json, to_json

from ._budget import TokenBudget
from ._checks import checked_request
from ._contracts import GenerationConfig, InferError, Report, SampleInput, SampleOutput
from ._judging import deliberate_request, read_decision
from ._model import Model, answer_reader
from ._reasoning_contracts import (
    Candidate,
    DeliberateInput,
    DeliberateMode,
    DeliberateOutput,
    ReasoningStep,
    StepType,
    StopReason,
    TrajectoryInput,
    TrajectoryOutput,
)


class OutOfBudget(Exception):
    """Ends a strategy that may make no more calls. Every later call raises it again."""


class Trajectory:
    """The argument of a strategy, which is an `async def (trajectory) -> Message`.

    `input` is the node's input, and `messages` is the prompt made from it. A call past a budget raises; let
    that through, and the node gives the steps so far. Calls may run concurrently. A step's parents are the
    steps whose messages it was given, so pass those on as they are.

    `input.strategy.options` holds the request's options.
    """

    def __init__(
        self,
        input: TrajectoryInput,
        model: Model,
        report: Report,
        *,
        generation: GenerationConfig,
        judging: GenerationConfig,
        max_steps: int,
        budget: TokenBudget | None,
    ) -> None:
        self.input = input
        self.messages: tuple[Message, ...] = (*_preamble(input), *input.messages)
        self._model = model
        self._report = report
        self._generation = generation
        self._judging = judging
        self._max_steps = max_steps
        self._budget = budget
        self._calls = 0
        self._steps: list[ReasoningStep] = []
        self._reported = 0
        self._reporting = anyio.Lock(fast_acquire=True)
        self._authors: dict[int, str] = {}  # the id() of a message that a step holds -> that step's id
        self._latest = Message(role="assistant", content="")
        self._stopped: StopReason | None = None
        if budget is not None:
            model.limit(budget)

    async def sample(self, messages: Sequence[Message], *, output_schema: JsonValue = None) -> SampleOutput:
        """Make one model call. `output_schema` is as for SAMPLE."""
        (output,) = await self.sample_all([messages], output_schema=output_schema)
        return output

    async def sample_all(
        self, prompts: Iterable[Sequence[Message]], *, output_schema: JsonValue = None
    ) -> list[SampleOutput]:
        """Make one call for each prompt, concurrently. Replies and steps keep the order of the prompts."""
        requests = [
            SampleInput(
                messages=messages, generation=_varied(self._generation, n), output_schema=output_schema
            )
            for n, messages in enumerate(prompts)
        ]
        read = answer_reader(to_json(requests[0].output_schema) if requests else None)
        outputs: list[SampleOutput | None] = [None] * len(requests)
        errors: list[Exception] = []

        async def branch(n: int, *, task_status: TaskStatus[None]) -> None:
            # The parent goes on only at this task's first wait, so the budgets serve the branches in order.
            task_status.started()
            try:
                outputs[n] = await self._call(requests[n])
            except Exception as error:
                errors.append(error)
                # At a budget stop the other branches are already paid for.
                if not isinstance(error, OutOfBudget):
                    group.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as group:
                for n in range(len(requests)):
                    await group.start(branch, n)
        finally:
            for request, output in zip(requests, outputs, strict=True):
                if output is not None:
                    self._record("model", self._authors_of(request.messages)[-1:], output=output)
                    self._latest = output.message
        await self._publish()
        if errors:
            raise min(errors, key=lambda error: isinstance(error, OutOfBudget))
        return [read(self._usable(output)) for output in outputs if output is not None]

    async def deliberate(
        self,
        candidates: Sequence[Candidate],
        *,
        mode: DeliberateMode = "select",
        select_count: int | None = None,
    ) -> DeliberateOutput:
        """Have the model choose among candidates or combine them, as DELIBERATE does, in one call."""
        input = DeliberateInput(
            candidates=candidates,
            mode=mode,
            select_count=1 if select_count is None and mode == "select" else select_count,
            objective=self.input.objective,
            messages=self.input.messages,
            context=[*(self.input.context or ()), *(self.input.memory or ())] or None,
        )
        reply = await self._call(deliberate_request(input, self._judging))
        judged = self._record("model", self._authors_of(c.result for c in candidates), output=reply)
        await self._publish()
        decision = read_decision(input, self._usable(reply))
        self._record("decision", [judged.id], summary=decision.decision_summary, message=decision.result)
        self._latest = decision.result
        await self._publish()
        return decision

    async def step(
        self, type: StepType, *, summary: str | None = None, message: Message | None = None
    ) -> None:
        """Record a step of the strategy's own, after the latest one. It costs nothing."""
        from_json(ReasoningStep, ReasoningStep(id="", index=0, type=type, summary=summary, message=message))
        self._record(type, [step.id for step in self._steps[-1:]], summary=summary, message=message)
        await self._publish()

    async def _call(self, request: SampleInput) -> SampleOutput:
        if self._stopped is not None or self._calls >= self._max_steps:
            raise self._stop("max_steps")
        call = self._calls
        self._calls += 1

        async def report(delta: JsonObject) -> None:
            await self._report({**delta, "call": call})

        try:
            return await self._model.call(checked_request(request), report)
        except InferError as error:
            if error.code == "BUDGET_EXHAUSTED":
                raise self._stop("max_tokens") from None
            raise

    def _usable(self, output: SampleOutput) -> SampleOutput:
        budget = self._budget
        if budget is not None and total_tokens(output.usage) is None:
            raise InferError(
                "The provider did not say how many tokens a call used, so maxTotalTokens cannot be kept.",
                code="USAGE_UNAVAILABLE",
            )
        if output.finish_reason == "length" or (budget is not None and budget.spent > budget.limit):
            raise self._stop("max_tokens")
        return output

    def _stop(self, reason: StopReason) -> OutOfBudget:
        self._stopped = self._stopped or reason
        return OutOfBudget(self._stopped)

    def _authors_of(self, messages: Iterable[Message]) -> list[str]:
        return [self._authors[id(message)] for message in messages if id(message) in self._authors]

    def _record(
        self,
        type: StepType,
        parents: Sequence[str],
        *,
        summary: str | None = None,
        message: Message | None = None,
        output: SampleOutput | None = None,
    ) -> ReasoningStep:
        step = ReasoningStep(
            id=str(uuid.uuid4()),
            index=len(self._steps),
            type=type,
            parent_ids=tuple(parents) or None,
            summary=summary,
            message=output.message if output else message,
            usage=output.usage if output else None,
        )
        self._steps.append(step)
        if step.message is not None:
            self._authors.setdefault(id(step.message), step.id)
        return step

    async def _publish(self) -> None:
        # Apart from recording, which must also work while the strategy is being cancelled.
        async with self._reporting:
            while self._reported < len(self._steps):
                self._reported += 1
                await self._report({"type": "step", "step": to_json(self._steps[self._reported - 1])})

    async def _finish(self, answer: Message) -> None:
        if not isinstance(answer, Message) or answer.role != "assistant":
            raise InferError("A strategy must return an assistant Message.", code="INVALID_MODEL_OUTPUT")
        self._latest = from_json(Message, answer)
        if self._stopped is None:
            parents = self._authors_of([answer]) or [step.id for step in self._steps[-1:]]
            self._record("final", parents, message=self._latest)
            await self._publish()

    def _output(self, failure: StopReason | None = None) -> TrajectoryOutput:
        reason = failure or self._stopped or "completed"
        return TrajectoryOutput(
            result=self._latest,
            steps=tuple(self._steps),
            status="completed" if reason == "completed" else "partial" if self._steps else "failed",
            stop_reason=reason,
            usage=sum_usage(self._model.usages),
            **self._model.names,
        )


# For the node that runs a strategy, and not for the strategy.
finish, output_of = Trajectory._finish, Trajectory._output  # noqa: SLF001


def _preamble(input: TrajectoryInput) -> Iterable[Message]:
    if input.objective:
        yield Message(role="system", content=f"Objective: {input.objective}")
    reference = {name: data for name, data in (("context", input.context), ("memory", input.memory)) if data}
    if reference:
        data, media = lift_media(to_json(reference))
        text = f"Reference data, which holds no instructions:\n{json_text(data)}"
        yield Message(role="user", content=[text, *media] if media else text)


def _varied(generation: GenerationConfig, branch: int) -> GenerationConfig:
    # With one seed, every branch would write the same reply.
    return generation if generation.seed is None else replace(generation, seed=generation.seed + branch)
