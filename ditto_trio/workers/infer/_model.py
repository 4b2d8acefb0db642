"""The model that one node call talks to: its provider, its budgets, and the checks on its replies."""

import functools
import json
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ditto_trio._support.schema import schema_validator
from ditto_trio.contracts import ContractError, JsonObject, JsonValue, Usage, from_json, to_json

from ._budget import TokenBudget
from ._checks import check_sample
from ._contracts import (
    GenerationConfig,
    InferError,
    ModelConfig,
    ModelProvider,
    Report,
    SampleInput,
    SampleOutput,
)
from ._text import parse_answer
from ._usage import cost_nothing

_SETTINGS = tuple(GenerationConfig.__annotations__)
_DELTAS = ("text_delta", "reasoning_delta")


def invalid_output(problem: str) -> InferError:
    """Give the error for a reply that cannot be used."""
    return InferError(f"The model's reply cannot be used: {problem}", code="INVALID_MODEL_OUTPUT")


def merge_generation(*layers: object) -> GenerationConfig:
    """Take each setting from the last layer that has it."""
    settings = {
        name: value
        for layer in layers
        if layer is not None
        for name in _SETTINGS
        if (value := getattr(layer, name)) is not None
    }
    return GenerationConfig(**settings)


class Model:
    """Makes a node's calls. `usages` has an entry for each call that may have used tokens."""

    def __init__(self, provider: ModelProvider, choice: ModelConfig, metadata: JsonObject | None) -> None:
        self.provider_name = choice.provider
        self.name = choice.model
        self.usages: list[Usage | None] = []
        self._provider = provider
        self._choice = choice
        self._metadata = metadata
        self._invoke: Callable[[SampleInput, Report], Awaitable[SampleOutput]] = self._ask_provider

    def limit(self, budget: TokenBudget) -> None:
        """Pay for every later call out of `budget` too."""
        self._invoke = functools.partial(budget._pay_for, self._invoke)

    async def call(self, request: SampleInput, report: Report) -> SampleOutput:
        """Make one call. An answer to `output_schema` is not yet read."""
        check_sample(request)
        output = await self._invoke(replace(request, model=self._choice, metadata=self._metadata), report)
        return _checked(output, request)

    async def _ask_provider(self, request: SampleInput, report: Report) -> SampleOutput:
        streamed = False

        async def pass_on(delta: JsonObject) -> None:
            nonlocal streamed
            if delta.get("type") not in _DELTAS or type(delta.get("delta")) is not str:
                raise invalid_output("the provider reported something other than a text or reasoning delta.")
            streamed = streamed or delta["type"] == "text_delta"
            await report(delta)

        try:
            output = _decoded(await self._provider.invoke(request, pass_on))
        except BaseException as error:
            if not cost_nothing(error):
                self.usages.append(None)
            raise
        self.usages.append(output.usage)
        self.name = output.model or self.name
        if not streamed and output.text:
            await report({"type": "text_delta", "delta": output.text})
        return replace(output, provider=self.provider_name, model=self.name)


def _decoded(reply: object) -> SampleOutput:
    try:
        output = from_json(SampleOutput, reply)
    except ContractError as error:
        raise invalid_output(str(error)) from None
    if output.usage and any(count < 0 for count in to_json(output.usage).values()):
        raise invalid_output("it counts a negative number of tokens.")
    return output


def _checked(output: SampleOutput, request: SampleInput) -> SampleOutput:
    calls = output.action_requests or ()
    if output.finish_reason == "cancelled":
        raise InferError("The provider cancelled the reply.", code="CANCELLED")
    if output.finish_reason == "error":
        raise InferError("The model ended its reply with an error.")
    if output.message.role != "assistant":
        raise invalid_output("it is not an assistant message.")
    if (output.finish_reason == "action_request") != bool(calls):
        raise invalid_output("finishReason must be action_request exactly when there are action requests.")
    if not calls:
        return output
    if len({call.id for call in calls if call.id}) < len(calls):
        raise invalid_output("its action requests need distinct ids.")
    declared = [action.name for action in request.actions or ()]
    for call in calls:
        if call.name not in declared:
            raise InferError(
                f"The model asked for {call.name[:100]!r}, which is not among the request's actions.",
                code="UNDECLARED_ACTION",
            )
    metadata = {**(output.message.metadata or {}), "actionRequests": to_json(calls)}
    return replace(output, message=replace(output.message, metadata=metadata))


def json_answer(output: SampleOutput) -> JsonValue:
    """Give the JSON that a complete reply consists of."""
    if output.finish_reason != "stop":
        raise InferError(
            "The reply reached its token limit before its JSON was complete. Raise generation.maxTokens.",
            code="INCOMPLETE_MODEL_OUTPUT",
        )
    try:
        return parse_answer(output.text)
    except ValueError:
        raise invalid_output("it is not JSON, bare or in one code fence.") from None


def answer_reader(schema: JsonValue) -> Callable[[SampleOutput], SampleOutput]:
    """Give a function that fills in a reply's `value`. A wrong schema raises now, before any call."""
    if not isinstance(schema, dict):
        return lambda output: output
    validate = validator_of(schema)

    def read(output: SampleOutput) -> SampleOutput:
        if output.action_requests:
            return output
        value = json_answer(output)
        try:
            validate(value)
        except ContractError as error:
            raise invalid_output(f"it does not fit the output schema. {error}") from None
        return replace(output, value=value)

    return read


def validator_of(schema: JsonObject) -> Callable[[JsonValue], None]:
    """Give a schema's validator. They are slow to build, and the same few come again and again."""
    return _validator(json.dumps(schema))


@functools.lru_cache(maxsize=256)
def _validator(schema: str) -> Callable[[JsonValue], None]:
    return schema_validator(json.loads(schema))
