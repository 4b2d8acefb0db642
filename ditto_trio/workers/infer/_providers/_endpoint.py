"""One model call over HTTP: the request, retries, and a reply read in bounded time and memory.

This is the only layer that retries, and it does so only while the model has produced nothing.
"""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import anyio
import pydantic_core

from ditto_trio._support.dialects import VENDORS, dialect_of, vendor_of
from ditto_trio._support.http import HttpClient, HttpError, HttpResponse
from ditto_trio._support.messages import parse_json
from ditto_trio._support.retrying import is_passing, retry_after, with_retries
from ditto_trio._support.settings import BY_DIALECT
from ditto_trio._support.usage import DEFAULT_MAX_TOKENS
from ditto_trio.config import ProviderConfig
from ditto_trio.contracts import JsonValue, Message, to_json
from ditto_trio.sandbox import Sandbox

from .. import _cost
from .._checks import require
from .._contracts import GenerationConfig, InferError, ModelConfig, Report, SampleInput, SampleOutput
from .._slips import invalid_output
from . import _anthropic, _gemini, _openai, _responses
from ._answers import answer_from_tool, ask_for, unwrapped
from ._pace import wait_for_turn
from ._reply import Reply
from ._request import Call, Request, body_text, is_empty_reply, note
from ._sse import EventParser
from ._trouble import error_in, is_passing_error, reason_in, retry_delay

logger = logging.getLogger("ditto_trio.infer")

# A stream spends some 250 bytes on each token.
MAX_STREAM_BYTES = 64 * 1024 * 1024
MAX_BODY_BYTES = 32 * 1024 * 1024


class _Kind(NamedTuple):
    build: Callable[[Call], Request]
    reply: Callable[[SampleInput], Reply]
    key_header: str = ""
    headers: Mapping[str, str] = {}


_KINDS = {
    "openai-compatible": _Kind(_openai.build, _openai.OpenAiReply),
    "openai-responses": _Kind(_responses.build, _responses.ResponsesReply),
    "anthropic": _Kind(
        _anthropic.build, _anthropic.AnthropicReply, "x-api-key", {"anthropic-version": "2023-06-01"}
    ),
    "gemini": _Kind(_gemini.build, _gemini.GeminiReply, "x-goog-api-key"),
}
_FAILURE_CODES = {
    "invalid": "PROVIDER_UNREACHABLE",
    "connect": "PROVIDER_UNREACHABLE",
    "silent": "PROVIDER_IDLE_TIMEOUT",
    "broken": "INCOMPLETE_MODEL_OUTPUT",
    "too_large": "RESPONSE_TOO_LARGE",
}
_LIMIT_OPTIONS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_WRONG_SHAPE = (ValueError, TypeError, LookupError, AttributeError)
_REDIRECT = ": a redirect, which is never followed. Correct the base URL."
_USE_RESPONSES = ' Use the provider kind openai-responses for this model, as "openai:MODEL" does.'
_CONTINUE = Message(role="user", content="Continue.")


class _Refusal(InferError):
    """An error that the server reported, with its status and the seconds that it asks us to wait."""

    status: int | None = None
    retry_after: float | None = None


class Endpoint:
    """A provider's settings, with all that follows from them worked out once. It holds no connection."""

    def __init__(self, name: str, config: ProviderConfig) -> None:
        self.name = name
        self.config = config
        self._kind = _KINDS[config.kind]
        self._vendor = vendor_of(name, config.base_url, config.dialect)
        self._price_id = VENDORS[self._vendor].price_id if self._vendor else None
        self._dialect = dialect_of(config.kind, self._vendor, config.dialect)
        if config.max_tokens_field is not BY_DIALECT:
            self._dialect = self._dialect._replace(max_tokens_field=config.max_tokens_field)
        self._options = to_json(config.options)
        self._headers = {"content-type": "application/json", **self._kind.headers}
        if key := config.api_key:
            header = self._dialect.key_header or self._kind.key_header
            self._headers |= {header: key} if header else {"authorization": f"Bearer {key}"}

    @property
    def max_tokens(self) -> int:
        """The limit of a reply that the options ask for, or else the usual one. A budget starts from it."""
        with suppress(*_WRONG_SHAPE):
            if self.config.kind == "anthropic":
                return _anthropic.usual_max_tokens(self._options)
            limits = [self._options.get(name) for name in _LIMIT_OPTIONS]
            limits.append(self._options.get("generationConfig", {}).get("maxOutputTokens"))
            return int(next(filter(None, limits), DEFAULT_MAX_TOKENS))
        return DEFAULT_MAX_TOKENS

    async def invoke(
        self, request: SampleInput, report: Report, http: HttpClient, sandbox: Sandbox | None = None
    ) -> SampleOutput:
        """Answer a request."""
        call, wraps = self._plan(request)
        if sandbox is not None:
            sandbox.require("network", self.config.base_url)
        if self._price_id:
            await _cost.load_prices()
        try:
            output = await self._send(call, request, report, http)
        except _Refusal as refusal:
            stale = refusal.status == 400 and _anthropic.is_stale_thinking(str(refusal))
            if not (stale and self.config.kind == "anthropic"):
                raise
            output = await self._send(call._replace(forget_thinking=True), request, report, http)
            replay = {**(note(output.message, "replay") or {}), _anthropic.FORGOT_THINKING: True}
            output = replace(output, message=replace(output.message, metadata={"replay": replay}))
        if call.must_act:
            output = answer_from_tool(output)
        return unwrapped(output) if wraps else output

    def _plan(self, request: SampleInput) -> tuple[Call, bool]:
        config, choice = self.config, request.model or ModelConfig()
        if choice.endpoint is not None and choice.endpoint.rstrip("/") != config.base_url:
            raise InferError(
                f"model.endpoint is not the base URL of provider {self.name}.", code="ENDPOINT_MISMATCH"
            )
        if not (model := choice.model or config.model):
            variable = f"DITTO_SHARED_PROVIDER_{self.name.upper().replace('-', '_')}_MODEL"
            require(False, f"no model is named for provider {self.name}; set model.model or {variable}")
        options = _merged(self._options, to_json(choice.provider_options) if choice.provider_options else {})
        stream, mode = options.pop("stream", True), options.pop("structuredOutput", "native")
        require(
            mode in ("native", "tool", "prompt"), "the option structuredOutput must be native, tool or prompt"
        )
        messages = request.messages
        require(messages, "messages must not be empty")
        # Left last, a reply would be a prefill, which many models refuse. A paused turn has to be last.
        if (last := messages[-1]).role == "assistant":
            unfinished = note(last, "interrupted") or (is_empty_reply(last) and not note(last, "replay"))
            messages = [*messages, _CONTINUE] if unfinished else messages
        call = Call(
            model=str(model),
            messages=messages,
            actions=request.actions or (),
            generation=request.generation or GenerationConfig(),
            dialect=self._dialect,
            options=options,
            stream=bool(stream),
            cache_prompt=bool(options.pop("promptCache", request.cache_prompt)),
        )
        if request.output_schema is None:
            return call, False
        return ask_for(call, to_json(request.output_schema), mode, config.kind)

    def _encode(self, call: Call) -> tuple[str, bytes]:
        try:
            path, body = self._kind.build(call)
        except _WRONG_SHAPE:
            problem = "A message's parts or metadata.replay, or the provider's options, are damaged."
            raise InferError(problem, code="INVALID_INPUT") from None
        if options := call.options:
            # What the call itself sets wins, so that no option lifts a budget's cap. Null takes a field out.
            body = _merged(options, body) | {name: None for name in options if options[name] is None}
        base, _, query = self.config.base_url.partition("?")
        if (version := self._dialect.api_version) and not base.endswith("/v1"):
            query = query or f"api-version={quote(version)}"
            if not urlsplit(base).path:  # Azure's endpoint by itself
                deployment = f"/deployments/{quote(call.model, safe='')}" if path != "/responses" else ""
                base = f"{base}/openai{deployment}"
        return base + path + (f"{'&' if '?' in path else '?'}{query}" if query else ""), body_text(body)

    async def _send(self, call: Call, request: SampleInput, report: Report, http: HttpClient) -> SampleOutput:
        config = self.config
        idle_timeout = None if config.idle_timeout == math.inf else config.idle_timeout
        reply: Reply

        async def attempt() -> SampleOutput:
            nonlocal reply
            reply, (url, content) = self._kind.reply(request), self._encode(call)
            if config.requests_per_minute < math.inf:
                await wait_for_turn((self.name, config.base_url, config.api_key), config.requests_per_minute)
            try:
                async with http.stream(
                    "POST", url, headers=self._headers, content=content, idle_timeout=idle_timeout
                ) as response:
                    del content  # or every open chat would hold a second copy of its history
                    await self._read(response, reply, call.stream, report)
            except HttpError as failure:
                raise self._describe(failure) from None
            return self._conclude(reply, call.model)

        def may_retry(error: Exception) -> bool:
            return isinstance(error, InferError) and bool(error.retryable) and not reply.started

        return await with_retries(attempt, max_retries=config.max_retries, may_retry=may_retry, log=logger)

    def _conclude(self, reply: Reply, model: str) -> SampleOutput:
        if self._price_id and reply.usage:
            reply.usage = _cost.with_cost(reply.usage, [reply.model, model], self._price_id)
        try:
            return replace(reply.output(), vendor=self._vendor)
        except InferError as error:
            error.usage = reply.usage if reply.reason or reply.ended else None
            raise
        except _WRONG_SHAPE:
            raise self._wrong_format() from None

    async def _read(self, response: HttpResponse, reply: Reply, stream: bool, report: Report) -> None:
        if not 200 <= response.status < 300:
            raise await self._refusal(response)
        media_type = response.headers.get("content-type", "").lower()
        if stream and "json" not in media_type and "html" not in media_type:
            return await self._read_events(response, reply, report)
        body = await response.read(MAX_BODY_BYTES)
        self._take(reply.take_whole, body.decode("utf-8-sig", "replace"))
        for delta in reply.deltas:
            await report(delta)

    async def _read_events(self, response: HttpResponse, reply: Reply, report: Report) -> None:
        parser, size, deltas = EventParser(), 0, reply.deltas
        while chunk := await response.receive():
            if (size := size + len(chunk)) > MAX_STREAM_BYTES:
                raise HttpError("too_large", f"the reply is larger than {MAX_STREAM_BYTES} bytes")
            for data in parser.feed(chunk):
                if data.strip() == "[DONE]":
                    reply.ended = True
                elif data:
                    self._take(reply.take_event, data)
                    for delta in deltas:
                        await report(delta)
                    deltas.clear()
                if reply.ended:
                    # The body's end normally follows at once. Reading it keeps the connection usable.
                    with anyio.move_on_after(0.25), suppress(HttpError):
                        await response.receive()
                    return

    def _take(self, take: Callable[[dict[str, Any]], None], text: str) -> None:
        try:
            try:
                event = pydantic_core.from_json(text, allow_inf_nan=False, cache_strings="keys")
            except ValueError:  # the faster parser refuses half a character, which a delta may end in
                event = parse_json(text)
            if error := error_in(event):
                reason = reason_in(error, self.config.api_key)
                refusal = _Refusal(
                    f"Provider {self.name} reported an error{reason}", retryable=is_passing_error(error)
                )
                refusal.retry_after = retry_delay(error)
                raise refusal
            take(event)
        except _WRONG_SHAPE:
            raise self._wrong_format() from None

    def _wrong_format(self) -> InferError:
        return invalid_output(
            f"it is not in the {self.config.kind} format. Check the kind and base URL of {self.name}."
        )

    async def _refusal(self, response: HttpResponse) -> InferError:
        status, body = response.status, None
        with anyio.move_on_after(2), suppress(HttpError, ValueError):
            text = (await response.read(65536)).decode("utf-8-sig", "replace")
            if response.headers.get("content-type", "").startswith("text/plain"):
                body = text
            body = parse_json(text)
        reason = _REDIRECT if status < 400 else reason_in(body, self.config.api_key)
        wants_responses = "v1/responses" in reason or "responses api" in reason.lower()
        if wants_responses and self.config.kind == "openai-compatible":
            reason += _USE_RESPONSES
        error = _Refusal(
            f"Provider {self.name} answered HTTP {status}{reason}",
            code="PROVIDER_HTTP_ERROR",
            retryable=is_passing(status),
        )
        asked = retry_after(response.headers)
        error.status, error.retry_after = status, retry_delay(body) if asked is None else asked
        return error

    def _describe(self, failure: HttpError) -> InferError:
        setting = f"shared.providers.{self.name}.idleTimeoutMs"
        advice = {
            "connect": f" Is it running at {self.config.base_url}?",
            "silent": f" The limit is {self.config.idle_timeout:g} s ({setting}).",
        }
        return InferError(
            f"The call to provider {self.name} failed: {failure}.{advice.get(failure.kind, '')}",
            code=_FAILURE_CODES[failure.kind],
            retryable=failure.kind in ("connect", "broken"),
        )


def _merged(under: Mapping[str, JsonValue], over: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
    merged = dict(under)
    for name, value in over.items():
        both = isinstance(value, dict) and isinstance(under.get(name), dict)
        merged[name] = _merged(under[name], value) if both else value
    return merged
