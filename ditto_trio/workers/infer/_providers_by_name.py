"""Finding the provider that a request means, among the configured and the injected ones."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ditto_trio._support.http import HttpClient
from ditto_trio.config import RuntimeConfig
from ditto_trio.runtime import RuntimeServices
from ditto_trio.sandbox import Sandbox

from ._contracts import InferError, ModelProvider, Report, SampleInput, SampleOutput
from ._fallback import Choice

if TYPE_CHECKING:
    from ._providers import Endpoint


class Guarded:
    """An endpoint, on someone's connections, and held to a sandbox."""

    def __init__(self, endpoint: "Endpoint", http: HttpClient, sandbox: Sandbox) -> None:
        self._endpoint = endpoint
        self._http = http
        self._sandbox = sandbox

    @property
    def max_tokens(self) -> int:
        """The longest reply that its options ask for."""
        return self._endpoint.max_tokens

    async def invoke(self, request: SampleInput, report: Report, /) -> SampleOutput:
        """Answer a request that has been checked."""
        return await self._endpoint.invoke(request, report, self._http, self._sandbox)


class ProvidersByName:
    """Gives the providers of whichever services a call has."""

    def __init__(self) -> None:
        self._endpoints: dict[str, Endpoint] = {}

    def choose(self, name: str | None, services: RuntimeServices, http: HttpClient) -> Choice:
        """Give the provider of this name, or the default one, with its default model."""
        name, model = default_choice(name, services.config, services.providers)
        if (provider := services.providers.get(name)) is not None:
            return Choice(provider, name, model)
        config, endpoint = services.config.providers[name], self._endpoints.get(name)
        if endpoint is None or endpoint.config is not config:
            from ._providers import Endpoint

            endpoint = self._endpoints[name] = Endpoint(name, config)
        return Choice(Guarded(endpoint, http, services.sandbox), name, model)


def default_choice(
    name: str | None, config: RuntimeConfig, injected: Mapping[str, ModelProvider]
) -> tuple[str, str | None]:
    """Give the name of the provider that is meant, and its default model."""
    default, known = config.model, list({**config.providers, **injected})
    name = name or (default and default.provider) or (known[0] if len(known) == 1 else None)
    if name is not None and name in known:
        # The default model belongs to the default provider.
        owner = default if default and default.provider == name else config.providers.get(name)
        return name, owner.model if owner else None
    if not known:
        problem = (
            "No model provider is set up. Name one in DITTO_SHARED_PROVIDERS and pass "
            "config=load_config(), or pass Runtime(providers=...)"
        )
    elif name is None:
        problem = f"Choose one of {', '.join(known)} with model.provider or DITTO_WORKER_INFER_MODEL_PROVIDER"
    else:
        problem = f"There is no provider {name!r}. The worker has {', '.join(known)}"
    raise InferError(f"{problem}.", code="PROVIDER_NOT_FOUND")
