"""The model that one node call talks to: its provider, its budgets, and the checks on its replies."""

import functools
import json
from collections.abc import Awaitable, Callable
from dataclasses import fields, replace
from operator import attrgetter

from ditto_trio._support.messages import parse_answer
from ditto_trio._support.schema import schema_validator
from ditto_trio._support.usage import cost_nothing
from ditto_trio.contracts import ContractError, JsonObject, JsonValue, Usage

from ._budget import TokenBudget, pay_for
from ._checks import check_sample, decoded
from ._contracts import (
    GenerationConfig,
    InferError,
    ModelConfig,
    ModelProvider,
    Report,
    SampleInput,
    SampleOutput,
)
from ._fallback import Fallback, max_tokens_of
from ._slips import checked_reply, invalid_output

_SETTINGS = tuple(GenerationConfig.__annotations__)
_COUNTS = attrgetter(*(field.name for field in fields(Usage)))
_DELTAS = ("text_delta", "reasoning_delta")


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
    """Makes a node's calls.

    `usages` has an entry for each call that may have used tokens. `names` are the fields of an output that
    say who answered.
    """

    def __init__(self, provider: ModelProvider, choice: ModelConfig, metadata: JsonObject | None) -> None:
        self.names: dict[str, JsonValue] = {"provider": choice.provider, "model": choice.model}
        self.usages: list[Usage | None] = []
        self._provider = provider
        self._choice = choice
        self._metadata = metadata
        self._budgets: list[TokenBudget] = []

    def limit(self, budget: TokenBudget) -> None:
        """Pay for every later call out of `budget` too."""
        self._budgets.append(budget)

    async def call(self, request: SampleInput, report: Report) -> SampleOutput:
        """Make one call. An answer to `output_schema` is not yet read."""
        check_sample(request)
        if request.model != self._choice or request.metadata is not self._metadata:
            request = replace(request, model=self._choice, metadata=self._metadata)
        invoke: Callable[[SampleInput, Report], Awaitable[SampleOutput]] = self._ask_provider
        for budget in self._budgets:
            invoke = functools.partial(pay_for, budget, max_tokens_of(self._provider), invoke)
        return checked_reply(await invoke(request, report), request)

    async def _ask_provider(self, request: SampleInput, report: Report) -> SampleOutput:
        streamed = False

        async def pass_on(delta: JsonObject) -> None:
            nonlocal streamed
            if (kind := delta.get("type")) not in _DELTAS or type(delta.get("delta")) is not str:
                raise invalid_output("the provider reported something other than a text or reasoning delta.")
            streamed = streamed or kind == "text_delta"
            await report(delta)

        try:
            output = _decoded(await self._provider.invoke(request, pass_on))
        except BaseException as error:
            spent = error.usage if isinstance(error, InferError) else None
            if spent or not cost_nothing(error):
                self.usages.append(spent)
            raise
        self.usages.append(output.usage)
        self._note_names(output)
        if not streamed and output.text:
            await report({"type": "text_delta", "delta": output.text})
        return replace(output, **self.names)

    def _note_names(self, output: SampleOutput) -> None:
        several = isinstance(self._provider, Fallback)
        asked = output.requested_model if several else self._choice.model
        model = output.model or asked
        self.names = {
            "provider": output.provider if several else self._choice.provider,
            "model": model,
            "vendor": output.vendor,
            "requested_model": None if asked == model else asked,
        }


def _decoded(reply: object) -> SampleOutput:
    try:
        output = decoded(SampleOutput, reply)
    except ContractError as error:
        raise invalid_output(str(error)) from None
    if output.usage and any(count and count < 0 for count in _COUNTS(output.usage)):
        raise invalid_output("it counts a negative number of tokens.")
    return output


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
