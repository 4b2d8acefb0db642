"""Asking one model after another, until one answers."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ditto_trio._support.failures import ScriptAssertionError
from ditto_trio._support.usage import DEFAULT_MAX_TOKENS, cost_nothing, sum_usage
from ditto_trio.contracts import DittoError, JsonObject, PermissionDeniedError, Usage

from ._contracts import InferError, ModelConfig, ModelProvider, Report, SampleInput, SampleOutput

logger = logging.getLogger("ditto_trio.infer")


class Choice(NamedTuple):
    """A provider, under a name, with the model to ask it for."""

    provider: ModelProvider
    name: str
    model: str | None


class Fallback:
    """A provider made of several. It goes on to the next only if one fails before any output."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self._choices = choices

    @property
    def max_tokens(self) -> int:
        """The longest reply that the first model's options ask for, or else 4096."""
        return max_tokens_of(self._choices[0].provider)

    async def invoke(self, request: SampleInput, report: Report, /) -> SampleOutput:
        """Answer a request. If it names one of the providers, those before that one are passed over."""
        asked = request.model or ModelConfig()
        first, *others = self._from(asked)
        choices = [first._replace(model=asked.model or first.model), *others]
        failures: list[tuple[Choice, Exception]] = []
        spoke = False

        async def watch(delta: JsonObject) -> None:
            nonlocal spoke
            spoke = True
            await report(delta)

        for choice in choices:
            # Options and an endpoint are meant for one vendor.
            own = asked if choice.name == first.name else ModelConfig()
            turn = request
            if (asked.provider, asked.model) != (choice.name, choice.model):
                turn = replace(request, model=replace(own, provider=choice.name, model=choice.model))
            try:
                output = await choice.provider.invoke(turn, watch if others else report)
            except Exception as error:
                if spoke or not others or isinstance(error, PermissionDeniedError | ScriptAssertionError):
                    raise
                logger.warning("%s", _line(choice, error), exc_info=not isinstance(error, DittoError))
                failures.append((choice, error))
                continue
            if not isinstance(output, SampleOutput):
                return output
            usage = sum_usage([*_spent(failures), output.usage]) if _spent(failures) else output.usage
            model = output.model or choice.model
            return replace(
                output, provider=choice.name, model=model, requested_model=choice.model, usage=usage
            )
        raise _all_failed(failures) from failures[-1][1]

    def _from(self, asked: ModelConfig) -> Sequence[Choice]:
        named = [n for n, choice in enumerate(self._choices) if choice.name == asked.provider]
        exact = [n for n in named if self._choices[n].model == asked.model]
        return self._choices[(exact or named or [0])[0] :]


def max_tokens_of(provider: object) -> int:
    """Give the limit of a reply for a call that names none and has to have one."""
    limit = getattr(provider, "max_tokens", None)
    return limit if type(limit) is int else DEFAULT_MAX_TOKENS


def _spent(failures: Sequence[tuple[Choice, Exception]]) -> list[Usage]:
    return [error.usage for _, error in failures if isinstance(error, InferError) and error.usage]


def _line(choice: Choice, error: Exception) -> str:
    # Another exception's text may hold a secret.
    words = str(error) if isinstance(error, DittoError) else f"it raised {type(error).__name__}."
    return f"{':'.join(filter(None, [choice.name, choice.model]))} failed: {words}"


def _all_failed(failures: Sequence[tuple[Choice, Exception]]) -> InferError:
    errors = [error for _, error in failures]
    # The code says whether tokens may have been used, so one that says they were not needs all to agree.
    telling = next((error for error in reversed(errors) if not cost_nothing(error)), errors[-1])
    code = "TIMEOUT" if isinstance(telling, TimeoutError) else "EXECUTION_FAILED"
    return InferError(
        "Every model failed. " + " ".join(_line(*failure) for failure in failures),
        code=telling.code if isinstance(telling, DittoError) else code,
        retryable=any(getattr(error, "retryable", False) for error in errors),
        usage=sum_usage(_spent(failures)),
    )
