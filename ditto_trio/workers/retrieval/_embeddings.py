"""Embedders: any function in checked batches, and an OpenAI-compatible endpoint."""

import json
from collections.abc import Sequence
from typing import Any, Self

import anyio

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.embedding import embed_in_batches, invalid_embedding
from ditto_trio._support.http import HttpClient, HttpError
from ditto_trio._support.retrying import is_passing, retry_after, with_retries
from ditto_trio._support.rules import SECONDS, TEXT, whole
from ditto_trio.config import RuntimeConfig, SandboxPolicy
from ditto_trio.contracts import ContractError, Embedder
from ditto_trio.sandbox import Sandbox

from ._contracts import LIMIT_RULE, RetrievalError

_REPLY_BYTES_PER_TEXT = 512 * 1024  # room for 16,000 numbers, each on an indented line of its own
_ADVICE = {401: "Check api_key.", 403: "Check api_key.", 404: "Check model, and that base_url ends in /v1."}


def create_batched_embedder(embed: Embedder, *, batch_size: int = 64) -> Embedder:
    """Give an embedder that passes `embed` at most `batch_size` texts at a time, and checks its vectors."""
    LIMIT_RULE.check("batch_size", batch_size)

    async def batched(texts: Sequence[str]) -> list[list[float]]:
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise ContractError("An embedder takes a list of strings. For one text, pass [text].")
        return await embed_in_batches(embed, texts, batch_size, list)

    return batched


class OpenAIEmbedder:
    """An embedder that posts to `base_url` + `/embeddings`. Use it as an async context manager.

    `sandbox`, or else `config`'s, must allow the origin. `batch_size` and `timeout`, which bounds each
    batch, also default to `config`'s. A batch is sent up to `max_retries` more times if the service is busy
    or the connection fails. `dimensions` asks a model that can for shorter vectors.

    It honours `Retry-After`, and follows no redirect. Its errors give the HTTP status, and never the reply's
    body.
    """

    def __init__(
        self,
        *,
        base_url: str,
        model: str,
        api_key: str | None = None,
        dimensions: int | None = None,
        batch_size: int | None = None,
        timeout: float | None = None,
        max_retries: int = 2,
        sandbox: SandboxPolicy | None = None,
        config: RuntimeConfig | None = None,
    ) -> None:
        config = config or RuntimeConfig()
        TEXT.check("base_url", base_url)
        TEXT.check("model", model)
        self._timeout = config.timeout if timeout is None else timeout
        SECONDS.check("timeout", self._timeout)
        self._max_retries = whole(0).check("max_retries", max_retries)
        path, mark, query = base_url.partition("?")
        self._url = f"{path.rstrip('/')}/embeddings{mark}{query}"
        self._sandbox = Sandbox(config.workspace, sandbox or config.sandbox)
        self._fields: dict[str, object] = {"model": model, "encoding_format": "float"}
        if dimensions is not None:
            whole(1).check("dimensions", dimensions)
            self._fields["dimensions"] = dimensions
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        size = config.retrieval.embedding.batch_size if batch_size is None else batch_size
        self._embed = create_batched_embedder(self._embed_batch, batch_size=size)
        self._http: HttpClient | None = None

    async def __aenter__(self) -> Self:
        self._http = self._http or HttpClient()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        http, self._http = self._http, None
        if http is not None:
            await http.aclose()

    async def __call__(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """Give one vector for each text, in order."""
        return await self._embed(texts)

    async def _embed_batch(self, texts: Sequence[str]) -> Any:
        self._sandbox.require("network", self._url)
        with anyio.move_on_after(self._timeout):
            return _vectors_in(await with_retries(lambda: self._post(texts), max_retries=self._max_retries))
        message = f"The embedding service did not answer within {self._timeout} s."
        raise RetrievalError(message, code="RETRIEVAL_TIMEOUT")

    async def _post(self, texts: Sequence[str]) -> bytes:
        if self._http is None:
            raise _Unavailable("The embedder is not open. Use it inside `async with OpenAIEmbedder(...)`.")
        body = dump_json({**self._fields, "input": texts})
        try:
            async with self._http.stream("POST", self._url, headers=self._headers, content=body) as response:
                if response.status == 200:
                    return await response.read(len(texts) * _REPLY_BYTES_PER_TEXT)
        except HttpError as error:
            message = f"The embedding request failed: {error}."
            raise _Unavailable(message, retryable=error.kind in ("connect", "broken")) from None
        # The body is not quoted: services echo the key and the texts in it.
        advice = _ADVICE.get(response.status, "An empty or overlong text is a common cause.")
        if is_passing(response.status):
            message = f"The embedding service answered HTTP {response.status}. Try again later."
            raise _Unavailable(message, retryable=True, retry_after=retry_after(response.headers))
        raise RetrievalError(f"The embedding service answered HTTP {response.status}. {advice}")


def _vectors_in(reply: bytes) -> list[Any]:
    try:
        entries = json.loads(reply)["data"]
        vectors = {entry.get("index", place): entry["embedding"] for place, entry in enumerate(entries)}
        return [vectors[index] for index in range(len(entries))]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise invalid_embedding("a reply that is not a numbered list of embeddings") from None


class _Unavailable(RetrievalError):
    code = "RETRIEVAL_PROVIDER_UNAVAILABLE"

    def __init__(self, message: str, *, retryable: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after
