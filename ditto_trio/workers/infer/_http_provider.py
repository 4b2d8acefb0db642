"""A vendor's HTTP API as a provider object, and the reading of `"vendor:model"`."""

import os
import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from ditto_trio._support.dialects import VENDORS, Vendor
from ditto_trio._support.http import HttpClient
from ditto_trio._support.permissions import origin_of
from ditto_trio.config import ProviderConfig
from ditto_trio.contracts import ConfigError

from ._contracts import Report, SampleInput, SampleOutput

if TYPE_CHECKING:
    import httpx

# A model may think for minutes before its first word. Half of an agent's 600 s leaves time for a fallback.
_LONGEST_SILENCE = 300.0


class Connections(threading.local):
    """An `HttpClient` that is open while anyone is inside. Each thread's event loop has its own."""

    def __init__(self, client: "httpx.AsyncClient | None" = None) -> None:
        self._client = client
        self._users = 0

    async def __aenter__(self) -> HttpClient:
        if not self._users:
            self._http = HttpClient(client=self._client)
        self._users += 1
        return self._http

    async def __aexit__(self, *exc_info: object) -> None:
        self._users -= 1
        if not self._users:
            await self._http.aclose()


class HttpProvider:
    """A model behind one of the HTTP APIs that we speak. It is a `ModelProvider`, which yours may wrap.

    `model` is `"vendor:model"`, which reads the vendor's usual variables from `env`, or a `ProviderConfig`.
    `settings` replace fields of that, as in `HttpProvider("groq:MODEL", requests_per_minute=30)`.

    Inside `async with provider:` its connections are kept between calls. Outside, none outlives a call.

    Statuses 408, 429 and 5xx and failed connections are retried before any output. The wait is the server's
    `Retry-After` or `RetryInfo`, or else up to 0.5 s, doubling each time. If the wait would pass the
    deadline, the call fails at once. Redirects are refused. Up to 1,000 requests run at once, and further
    calls wait.
    """

    def __init__(
        self,
        model: str | ProviderConfig,
        /,
        *,
        name: str | None = None,
        env: Mapping[str, str] = os.environ,
        http_client: "httpx.AsyncClient | None" = None,
        **settings: Any,
    ) -> None:
        from ._providers import Endpoint

        if isinstance(model, str):
            vendor, model_name = split_model(model)
            name, config = name or vendor.lower(), _vendor_config(vendor.lower(), model_name, env, settings)
        else:
            config = replace(model, **settings) if settings else model
        self._endpoint = Endpoint(name or config.kind, config)
        self._connections = Connections(http_client)

    @property
    def name(self) -> str:
        """What errors and records call it."""
        return self._endpoint.name

    @property
    def config(self) -> ProviderConfig:
        """Its settings."""
        return self._endpoint.config

    @property
    def origin(self) -> str:
        """What a sandbox must allow for it."""
        return str(origin_of(self.config.base_url))

    @property
    def max_tokens(self) -> int:
        """The longest reply that its options ask for, or else 4096. A token budget starts from this."""
        return self._endpoint.max_tokens

    async def invoke(self, request: SampleInput, report: Report, /) -> SampleOutput:
        """Answer a request, or raise `InferError`."""
        async with self._connections as http:
            return await self._endpoint.invoke(request, report, http)

    async def __aenter__(self) -> Self:
        await self._connections.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._connections.__aexit__()

    def __repr__(self) -> str:
        return f"<HttpProvider {self.name}:{self.config.model} at {self.origin}>"


def split_model(text: str) -> tuple[str, str]:
    """Give the two halves of `"vendor:model"`. The second may hold colons, as Ollama's names do."""
    vendor, _, model = text.partition(":")
    if not (vendor.strip() and model.strip()):
        raise ConfigError(f'A model is named as "vendor:model", and the vendors are {", ".join(VENDORS)}.')
    return vendor.strip(), model.strip()


def _vendor_config(name: str, model: str, env: Mapping[str, str], settings: dict[str, Any]) -> ProviderConfig:
    if name not in VENDORS:
        raise ConfigError(
            f"There is no vendor or configured provider {name!r}. The vendors are {', '.join(VENDORS)}."
        )
    vendor = VENDORS[name]
    key = next(filter(None, (env.get(variable, "").strip() for variable in vendor.key_variables)), None)
    if vendor.needs_key and key is None and "api_key" not in settings:
        raise ConfigError(f"{name}:{model} needs a key. Set {' or '.join(vendor.key_variables)}.")
    fields = {
        "kind": vendor.kind,
        "api_key": key,
        "model": model,
        "idle_timeout": _LONGEST_SILENCE,
        **settings,
    }
    try:
        return ProviderConfig(
            **{"base_url": settings.get("base_url") or _base_url(name, vendor, env), **fields}
        )
    except ConfigError as error:
        field, complaint = str(error).split(" ", 1)
        variable = {"base_url": vendor.url_variable, "api_key": vendor.key_variables[0]}.get(field)
        if variable is None or field in settings:
            raise
        raise ConfigError(f"{variable} {complaint}") from None


def _base_url(name: str, vendor: Vendor, env: Mapping[str, str]) -> str:
    url = env.get(vendor.url_variable, "").strip().rstrip("/")
    if name == "ollama" and not url and (host := env.get("OLLAMA_HOST", "").strip().rstrip("/")):
        url = host if "://" in host else f"http://{host}" + ("" if re.search(r":\d+$", host) else ":11434")
    if not url:
        return vendor.base_url or ""
    if name == "azure" and not url.endswith("/v1") and "?" not in url:
        version = env.get("OPENAI_API_VERSION", "").strip()
        return f"{url}?api-version={version}" if version else url
    # Most SDKs add the version to the URL themselves, so people have set the variable without it.
    if vendor.base_url and not vendor.url_has_version and not re.search(r"/v\d\w*$", url):
        return url + urlsplit(vendor.base_url).path
    return url
