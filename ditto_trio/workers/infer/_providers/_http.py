"""One model call over HTTP: permission, the request, retries, and a reply read in bounded time and memory.

This is the only layer that retries, and it does so only while the model has produced nothing.
"""

import email.utils
import logging
import math
import random
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.http import HttpClient, HttpError, HttpResponse
from ditto_trio.config import ProviderConfig
from ditto_trio.contracts import JsonValue, Message, to_json
from ditto_trio.sandbox import Sandbox

from .._checks import require
from .._contracts import ActionDescriptor, InferError, ModelConfig, Report, SampleInput, SampleOutput
from .._model import invalid_output
from .._text import json_text, parse_json
from . import _anthropic, _gemini, _openai
from ._reply import Reply
from ._request import Request, acceptable
from ._sse import EventParser

logger = logging.getLogger("ditto_trio.infer")

# A stream spends some 250 bytes on each token.
MAX_STREAM_BYTES = 64 * 1024 * 1024
MAX_BODY_BYTES = 8 * 1024 * 1024
FIRST_BACKOFF = 0.5

_VENDORS: dict[str, tuple[Callable[..., Request], Callable[[], Reply]]] = {
    "openai-compatible": (_openai.build, _openai.OpenAiReply),
    "anthropic": (_anthropic.build, _anthropic.AnthropicReply),
    "gemini": (_gemini.build, _gemini.GeminiReply),
}
_FAILURE_CODES = {
    "invalid": "PROVIDER_UNREACHABLE",
    "connect": "PROVIDER_UNREACHABLE",
    "silent": "PROVIDER_IDLE_TIMEOUT",
    "broken": "INCOMPLETE_MODEL_OUTPUT",
    "too_large": "RESPONSE_TOO_LARGE",
}
_PASSING_ERRORS = ("overloaded_error", "api_error", "rate_limit_error", "timeout_error", "server_error")
_WRONG_SHAPE = (ValueError, TypeError, LookupError, AttributeError)
_ANSWER_TOOL = "give_answer"
_REDIRECT = ": a redirect, which is never followed. Correct the base URL."


class _Refusal(InferError):
    """An error status, with the seconds that the server asks us to wait."""

    retry_after: float | None = None


class HttpProvider:
    """A configured provider, held to one worker's sandbox."""

    def __init__(self, name: str, config: ProviderConfig, sandbox: Sandbox, http: HttpClient) -> None:
        self._name = name
        self._config = config
        self._sandbox = sandbox
        self._http = http
        self._build, self._new_reply = _VENDORS[config.kind]

    async def invoke(self, request: SampleInput, report: Report, /) -> SampleOutput:
        """Answer a request."""
        config, choice = self._config, request.model or ModelConfig()
        if choice.endpoint is not None and choice.endpoint.rstrip("/") != config.base_url:
            raise InferError(
                f"model.endpoint is not the base URL of provider {self._name}.", code="ENDPOINT_MISMATCH"
            )
        variable = f"DITTO_SHARED_PROVIDER_{self._name.upper().replace('-', '_')}_MODEL"
        require(choice.model, f"no model is named for provider {self._name}; set model.model or {variable}")
        self._sandbox.require("network", config.base_url)

        options = _merged(to_json(config.options), choice.provider_options or {})
        stream, mode = options.pop("stream", True), options.pop("structuredOutput", "native")
        require(
            mode in ("native", "tool", "prompt"), "the option structuredOutput must be native, tool or prompt"
        )
        by_tool = mode == "tool" and request.output_schema is not None
        try:
            path, headers, body = self._build(
                _prepared(request, mode), choice.model, config, stream=bool(stream), must_act=by_tool
            )
        except _WRONG_SHAPE:
            raise InferError(
                "A message's parts or metadata.replay are damaged.", code="INVALID_INPUT"
            ) from None
        # What the call itself sets wins, so that no option lifts a budget's cap. Null takes a field out.
        body = _merged(_merged(options, body), {name: None for name in options if options[name] is None})
        content = dump_json({name: value for name, value in body.items() if value is not None})
        output = await self._send(config.base_url + path, headers, content, bool(stream), report)
        return _answer_from_tool(output) if by_tool else output

    async def _send(
        self, url: str, headers: dict[str, str], content: bytes, stream: bool, report: Report
    ) -> SampleOutput:
        headers["content-type"] = "application/json"
        idle_timeout = None if self._config.idle_timeout == math.inf else self._config.idle_timeout
        retries = 0
        while True:
            reply = self._new_reply()
            try:
                async with self._http.stream(
                    "POST", url, headers=headers, content=content, idle_timeout=idle_timeout
                ) as response:
                    return await self._read(response, reply, stream, report)
            except HttpError as failure:
                error = self._describe(failure)
            except InferError as failure:
                error = failure
            if not error.retryable or reply.started or retries == self._config.max_retries:
                raise error
            wait = getattr(error, "retry_after", None)
            if wait is None:
                wait = min(FIRST_BACKOFF * 2**retries, 8) * random.uniform(0.5, 1)
            if anyio.current_time() + wait >= anyio.current_effective_deadline():
                raise error
            logger.info("Trying again in %.1f s: %s", wait, error)
            retries += 1
            await anyio.sleep(wait)

    async def _read(self, response: HttpResponse, reply: Reply, stream: bool, report: Report) -> SampleOutput:
        if not 200 <= response.status < 300:
            raise await self._refusal(response)
        media_type = response.headers.get("content-type", "").lower()
        if not stream or "json" in media_type or "html" in media_type:
            body = await response.read(MAX_BODY_BYTES)
            self._take(reply.take_whole, body.decode("utf-8-sig", "replace"))
            await _pass_on(reply, report)
        else:
            await self._read_events(response, reply, report)
        try:
            return reply.output()
        except _WRONG_SHAPE:
            raise self._wrong_format() from None

    async def _read_events(self, response: HttpResponse, reply: Reply, report: Report) -> None:
        parser, size = EventParser(), 0
        while chunk := await response.receive():
            if (size := size + len(chunk)) > MAX_STREAM_BYTES:
                raise HttpError("too_large", f"the reply is larger than {MAX_STREAM_BYTES} bytes")
            for data in parser.feed(chunk):
                if data.strip() == "[DONE]":
                    reply.ended = True
                elif data:
                    self._take(reply.take_event, data)
                    await _pass_on(reply, report)
                if reply.ended:
                    # The body's end normally follows at once. Reading it keeps the connection usable.
                    with anyio.move_on_after(0.25), suppress(HttpError):
                        await response.receive()
                    return

    def _take(self, take: Callable[[dict[str, Any]], None], text: str) -> None:
        try:
            event = parse_json(text)
            if error := event.get("error"):
                passing = isinstance(error, dict) and (
                    error.get("type") in _PASSING_ERRORS or error.get("code") in (429, 500, 502, 503, 504)
                )
                raise InferError(
                    f"Provider {self._name} reported an error{self._reason(event)}", retryable=passing
                )
            take(event)
        except _WRONG_SHAPE:
            raise self._wrong_format() from None

    def _wrong_format(self) -> InferError:
        return invalid_output(
            f"it is not in the {self._config.kind} format. Check the kind and base URL of {self._name}."
        )

    async def _refusal(self, response: HttpResponse) -> InferError:
        status, body = response.status, None
        with anyio.move_on_after(2), suppress(HttpError, ValueError):
            text = (await response.read(65536)).decode("utf-8-sig", "replace")
            plain = response.headers.get("content-type", "").startswith("text/plain")
            body = text if plain else parse_json(text)
        reason = _REDIRECT if status < 400 else self._reason(body)
        error = _Refusal(
            f"Provider {self._name} answered HTTP {status}{reason}",
            code="PROVIDER_HTTP_ERROR",
            retryable=status in (408, 429) or status >= 500,
        )
        error.retry_after = _retry_after(response.headers.get("retry-after", ""))
        return error

    def _reason(self, body: JsonValue) -> str:
        """Give the vendor's own words from an error body, without the key, as the end of a sentence."""
        while body and isinstance(body, dict | list):
            if isinstance(body, list):
                body = body[0]
            else:
                body = body.get("error") or body.get("message") or body.get("detail")
        if not isinstance(body, str) or not body.strip():
            return "."
        if self._config.api_key:
            body = body.replace(self._config.api_key, "[key]")
        return ": " + " ".join(body.split())[:500]

    def _describe(self, failure: HttpError) -> InferError:
        setting = f"shared.providers.{self._name}.idleTimeoutMs"
        advice = {
            "connect": f" Is it running at {self._config.base_url}?",
            "silent": f" The limit is {self._config.idle_timeout:g} s ({setting}).",
        }
        return InferError(
            f"The call to provider {self._name} failed: {failure}.{advice.get(failure.kind, '')}",
            code=_FAILURE_CODES[failure.kind],
            retryable=failure.kind in ("connect", "broken"),
        )


async def _pass_on(reply: Reply, report: Report) -> None:
    for delta in reply.deltas:
        await report(delta)
    reply.deltas.clear()


def _merged(under: Mapping[str, JsonValue], over: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
    merged = dict(under)
    for name, value in over.items():
        both = isinstance(value, dict) and isinstance(under.get(name), dict)
        merged[name] = _merged(under[name], value) if both else value
    return merged


def _retry_after(header: str) -> float | None:
    with suppress(ValueError):
        return seconds if (seconds := float(header)) >= 0 else None
    with suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(header):
            return max(email.utils.mktime_tz(date) - time.time(), 0)
    return None


def _prepared(request: SampleInput, mode: str) -> SampleInput:
    """Give the request with a history that vendors accept, and with its schema asked for as `mode` says."""
    messages, schema = list(acceptable(request.messages)), request.output_schema
    if schema is None:
        return replace(request, messages=messages)
    if mode == "tool":
        require(schema.get("type") == "object", "structuredOutput: tool needs the schema of an object")
        tool = ActionDescriptor(name=_ANSWER_TOOL, description="Give the final answer.", input_schema=schema)
        return replace(
            request, messages=messages, actions=[*(request.actions or ()), tool], output_schema=None
        )
    # Also said in words, since many servers enforce a schema without showing it to the model.
    instruction = f"Answer with JSON only, following this JSON Schema: {json_text(schema)}"
    if messages[0].role == "system" and isinstance(messages[0].content, str):
        messages[0] = replace(messages[0], content=f"{messages[0].content}\n\n{instruction}")
    else:
        messages.insert(0, Message(role="system", content=instruction))
    return replace(request, messages=messages, output_schema=schema if mode == "native" else None)


def _answer_from_tool(output: SampleOutput) -> SampleOutput:
    calls = output.action_requests or ()
    # An answer that comes with other calls was written without their results.
    if others := tuple(call for call in calls if call.name != _ANSWER_TOOL):
        return replace(output, action_requests=others)
    if not calls:
        return output
    message = Message(role="assistant", content=json_text(calls[0].arguments))
    return replace(output, message=message, finish_reason="stop", action_requests=None)
