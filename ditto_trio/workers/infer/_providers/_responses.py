"""OpenAI's Responses API. Nothing is stored at the vendor, so reasoning travels in the history, encrypted."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from ditto_trio._support.dialects import Dialect
from ditto_trio._support.messages import json_text, parse_json, text_of
from ditto_trio.contracts import JsonValue, Message, ToolCall, Usage

from .._checks import require
from .._contracts import ActionDescriptor, GenerationConfig, InferError, SampleInput
from ._parts import File, Format, parts_of, text_parts
from ._reply import Finish, Reply
from ._request import (
    Call,
    Request,
    answered_id,
    array,
    calls_of,
    encode_actions,
    encode_messages,
    items,
    present,
    replay_of,
    reply_text,
    with_one_system_message,
)
from ._schemas import openai_format, tool_parameters

_SMALLEST_LIMIT = 16  # the API refuses a lower max_output_tokens
_ENCRYPTED = "reasoning.encrypted_content"


def build(call: Call) -> Request:
    """Give the HTTP request for a call."""
    generation = call.generation
    require(
        generation.seed is None and generation.top_k is None and not generation.stop,
        "the Responses API takes no generation.seed, .topK or .stop; leave them out, or use the provider "
        "kind openai-compatible",
    )
    reasons = not call.model.startswith(call.dialect.no_encrypted_reasoning)
    body = present(
        model=call.model,
        input=array(encode_messages(with_one_system_message(call.messages), _encoder(call.dialect))),
        stream=call.stream,
        store=False,
        include=list(dict.fromkeys([*(call.options.get("include") or ()), _ENCRYPTED])) if reasons else None,
        tools=encode_actions(call.actions, _tool),
        tool_choice="required" if call.must_act else None,
        text=call.schema and {"format": {"type": "json_schema", **openai_format(call.schema)}},
        temperature=generation.temperature,
        top_p=generation.top_p,
        max_output_tokens=_limit(generation),
    )
    return Request("/responses", body)


def _limit(generation: GenerationConfig | None) -> int | None:
    return max(generation.max_tokens, _SMALLEST_LIMIT) if generation and generation.max_tokens else None


def _tool(action: ActionDescriptor, schema: JsonValue) -> JsonValue:
    # Left out, `strict` would make the model fill in every optional parameter.
    return present(
        type="function",
        name=action.name,
        description=action.description,
        parameters=tool_parameters(schema),
        strict=False,
    )


def _file(file: File, _: Dialect) -> JsonValue:
    if file.is_image:
        return {"type": "input_image", "image_url": file.address, "detail": "auto"}
    if file.url:
        return {"type": "input_file", "file_url": file.url}
    return {"type": "input_file", "filename": file.name or "document.pdf", "file_data": file.address}


_FORMAT = Format(
    lambda part: part.get("type") in ("input_text", "input_image", "input_file"),
    lambda text: {"type": "input_text", "text": text},
    _file,
)


@functools.lru_cache(maxsize=64)
def _encoder(dialect: Dialect) -> Callable[[Message], bytes]:
    def encode(message: Message) -> bytes:
        if message.role == "assistant":
            return items(_assistant_items(message))
        content = parts_of(message, _FORMAT, dialect) or text_of(message.content)
        if message.role == "tool":
            return items(
                [{"type": "function_call_output", "call_id": answered_id(message), "output": content}]
            )
        return items([{"role": message.role, "content": content}])

    return encode


def _assistant_items(message: Message) -> list[JsonValue]:
    calls = [(call["id"], call["name"], call.get("arguments", {})) for call in calls_of(message)]
    replay: list[JsonValue] = replay_of(message, ResponsesReply.kind) or []
    called = [
        (item["call_id"], item["name"], parse_json(item["arguments"]))
        for item in replay
        if item["type"] == "function_call"
    ]
    said = "".join(_texts(replay, "output_text", "text"))
    # The original items stand for the message only as long as nobody has edited it. Reasoning is refused
    # without the very item that followed it, so none of it goes with an edited message.
    if (said.strip() or called) and said == message.content and called == calls:
        return replay
    text = "\n".join(part["text"] for part in text_parts(message) or ()) or reply_text(message)
    spoken = {"type": "message", "role": "assistant", "content": text}
    return [spoken] * bool(text) + [
        {"type": "function_call", "call_id": id, "name": name, "arguments": json_text(arguments)}
        for id, name, arguments in calls
    ]


def _texts(output: list[JsonValue], kind: str, field: str) -> list[str]:
    messages = [item for item in output if item["type"] == "message"]
    return [part[field] or "" for item in messages for part in item["content"] if part["type"] == kind]


class ResponsesReply(Reply):
    """Reads response events. The last one repeats the whole response, and the calls are taken from that."""

    kind = "openai-responses"
    finishes: ClassVar[dict[str, Finish]] = {"completed": "stop", "max_output_tokens": "length"}

    def __init__(self, request: SampleInput) -> None:
        super().__init__(request)
        self._output: list[dict[str, Any]] = []

    def take_event(self, event: dict[str, Any]) -> None:
        """Read one event. Kinds that are not known are passed over."""
        match event["type"]:
            case "response.output_text.delta":
                self.say(event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self.say(event["delta"], reasoning=True)
            case "response.output_item.added":
                self.started = True
            case "response.output_item.done":
                self._output.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self._end({"status": event["type"].removeprefix("response."), **event["response"]})

    def take_whole(self, body: dict[str, Any]) -> None:
        """Read a whole response."""
        for item in body["output"]:
            if item["type"] == "reasoning":
                for part in item.get("summary") or item.get("content") or ():
                    self.say(part.get("text"), reasoning=True)
        self._end(body)

    def conclude(self) -> tuple[list[ToolCall], JsonValue]:
        """Give the calls, and the items if they hold more than text and calls."""
        if refusal := "".join(_texts(self._output, "refusal", "refusal")):
            raise InferError(f"The model refused: {refusal[:500]}")
        calls, kept = [], []
        for item in self._output:
            if item["type"] == "function_call":
                calls.append(
                    call := self.call(item.get("call_id"), item["name"], item.get("arguments") or "")
                )
                item.update(call_id=call.id, arguments=json_text(call.arguments))
            # Reasoning that is only an id refers to a stored response, and there is none.
            if item["type"] != "reasoning" or item.get("encrypted_content") or item.get("content"):
                kept.append(present(**item))
        if len(kept) < len(self._output):  # an item's id would tie it to the reasoning that was left out
            kept = [{key: value for key, value in item.items() if key != "id"} for item in kept]
        while kept and kept[-1]["type"] == "reasoning":
            kept.pop()
        plain = all(item["type"] in ("message", "function_call") and "phase" not in item for item in kept)
        return calls, None if plain else kept

    def _end(self, response: dict[str, Any]) -> None:
        self._output = response.get("output") or self._output
        if not self.text:
            for text in _texts(self._output, "output_text", "text"):
                self.say(text)
        self.reason = (response.get("incomplete_details") or {}).get("reason") or response.get("status")
        self.model, self.ended = response.get("model"), True
        if usage := response.get("usage"):
            read = usage.get("input_tokens_details") or {}
            self.usage = Usage(
                input_tokens=usage.get("input_tokens"),
                output_tokens=usage.get("output_tokens"),
                total_tokens=usage.get("total_tokens"),
                reasoning_tokens=(usage.get("output_tokens_details") or {}).get("reasoning_tokens"),
                cached_input_tokens=read.get("cached_tokens"),
                cache_write_tokens=read.get("cache_write_tokens") or None,
            )
            # llama.cpp has no incomplete_details, and calls a reply that it cut short completed.
            limit = _limit(self._request.generation)
            if "incomplete_details" not in response and limit and (self.usage.output_tokens or 0) >= limit:
                self.reason = "max_output_tokens"
