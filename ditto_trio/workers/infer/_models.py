"""The models of one agent: named in any of the ways that users name them, and called without a worker."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Self

from ditto_trio.config import RuntimeConfig
from ditto_trio.contracts import ConfigError, NodeResult
from ditto_trio.runtime import RuntimeServices, WorkerContext

from ._contracts import SAMPLE, InferError, ModelConfig, ModelProvider, SampleInput, SampleOutput
from ._fallback import Choice, Fallback
from ._http_provider import Connections, HttpProvider, split_model
from ._node_call import NodeCall, Setup
from ._providers_by_name import ProvidersByName, default_choice

_NO_CONFIG = RuntimeConfig()


class Models(Fallback):
    """One model, or several that are tried in order. It is a `ModelProvider`.

    Each is `"vendor:model"` or a provider object; `None` is the configured one. A name in `providers` or in
    `config` goes before a vendor's, whose usual variables are read from `env`. The next model is asked only
    if one fails before any output.

    Inside `async with models:` connections are kept between calls. Outside, none outlives a call.
    """

    def __init__(
        self,
        model: str | ModelProvider | Sequence[str | ModelProvider] | None,
        *,
        config: RuntimeConfig | None = None,
        providers: Mapping[str, ModelProvider] | None = None,
        env: Mapping[str, str] = os.environ,
    ) -> None:
        listed = list(model) if isinstance(model, list | tuple) else [model]
        if not listed:
            raise ConfigError("The list of models is empty.")
        choices: list[Choice] = []
        for place, each in enumerate(listed, 1):
            if isinstance(each, Models):
                choices += each._choices  # noqa: SLF001 (our own class)
            else:
                choices.append(
                    _choice(each, config or _NO_CONFIG, providers or {}, env, last=place == len(listed))
                )
        super().__init__(choices)
        self._over_http = [c.provider for c in choices if isinstance(c.provider, HttpProvider)]
        self._connections = Connections()  # for a configured provider that only a request names
        self._by_name = ProvidersByName()

    @property
    def origins(self) -> tuple[str, ...]:
        """What a sandbox must allow for these models."""
        return tuple(dict.fromkeys(provider.origin for provider in self._over_http))

    @property
    def choice(self) -> ModelConfig:
        """The first provider and its model."""
        return ModelConfig(provider=self._choices[0].name, model=self._choices[0].model)

    async def sample(
        self, input: SampleInput | Mapping[str, Any], ctx: WorkerContext
    ) -> NodeResult[SampleOutput]:
        """Be the handler of a SAMPLE step, given as `handler=`. The step's sandbox must allow `origins`."""
        async with self._connections as http:

            def choose(name: str | None, services: RuntimeServices) -> Choice:
                if name is not None and all(choice.name != name for choice in self._choices):
                    return self._by_name.choose(name, services, http)
                for origin in self.origins:
                    services.sandbox.require("network", origin)
                first = self._from(ModelConfig(provider=name))[0]
                return first._replace(provider=self)

            return await NodeCall(ctx, Setup(choose)).answer(SAMPLE, NodeCall.sample, input)

    async def __aenter__(self) -> Self:
        await self._connections.__aenter__()
        for provider in self._over_http:
            await provider.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_exit(self._connections)
            for provider in self._over_http:
                stack.push_async_exit(provider)


def _choice(
    given: object,
    config: RuntimeConfig,
    injected: Mapping[str, ModelProvider],
    env: Mapping[str, str],
    *,
    last: bool,
) -> Choice:
    if isinstance(given, HttpProvider):
        return Choice(given, given.name, given.config.model)
    if not isinstance(given, str | None):
        if isinstance(given, type) or not callable(getattr(given, "invoke", None)):
            raise ConfigError(f'A model is "vendor:model" or a provider object, not {type(given).__name__}.')
        return Choice(given, type(given).__name__, None)  # type: ignore[arg-type]
    if given is None or given in injected or given in config.providers:
        try:
            name, model = default_choice(given, config, injected)
        except InferError as error:
            raise ConfigError(f'{error} Or name a model, as in "openai:MODEL".', code=error.code) from None
    else:
        name, model = split_model(given)
    if name in injected:
        return Choice(injected[name], name, model)
    if name in config.providers:
        return Choice(HttpProvider(config.providers[name], name=name), name, model)
    # Waiting for a busy vendor is no use while another could answer.
    settings: dict[str, Any] = {} if last else {"max_retries": 0}
    return Choice(HttpProvider(str(given), env=env, **settings), name.lower(), model)
