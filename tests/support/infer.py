"""Calling INFER nodes in tests, and the streams of the vendors that `model_server` does not build."""

from contextlib import asynccontextmanager
from dataclasses import replace

from ditto_trio.contracts import Message, from_json, to_json
from ditto_trio.runtime import Runtime
from ditto_trio.workers import infer
from tests.support.model_server import Reply, openai_reply, serve, sse

KINDS = ["openai-compatible", "anthropic", "gemini"]
ALL_KINDS = [*KINDS, "openai-responses"]
HELLO = [Message(role="user", content="Hello")]
WEATHER = infer.ActionDescriptor(
    name="weather",
    description="Give the weather in a city.",
    input_schema={"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)


def scripted(provider, config=None, **options):
    return Runtime(
        config=config, providers={"script": provider}, workers=[infer.create_infer_worker(**options)]
    )


@asynccontextmanager
async def served(*replies, kind="openai-compatible", provider=None, **options):
    """Give a runtime and the server behind its default provider. `provider` changes that one's settings."""
    async with serve(*replies) as server:
        config = server.config(kind)
        settings = replace(config.providers["fake"], **{"max_retries": 0, **(provider or {})})
        config = replace(config, providers={"fake": settings})
        async with Runtime(config=config, workers=[infer.create_infer_worker(**options)]) as runtime:
            yield runtime, server


async def call(runtime, node, input):
    """Invoke a node, and check that its result is the same after a trip through JSON."""
    result = await runtime.invoke(node, input)
    assert from_json(node.output, to_json(result)) == result
    return result


async def sample(runtime, messages=HELLO, **fields):
    return await call(runtime, infer.SAMPLE, infer.SampleInput(messages=messages, **fields))


async def watch(runtime, node, input):
    """Give a call's result and what it reported."""
    async with runtime.stream(runtime.invoke, node, input) as events:
        reports = [event.payload async for event in events if event.kind == "report"]
    return events.result, reports


def tool_result(call, content, **metadata):
    return Message(
        role="tool", content=content, metadata={"actionRequestId": call.id, "name": call.name, **metadata}
    )


def anthropic_event(type, **fields):
    return sse({"type": type, **fields}, type)


def anthropic_reply(*blocks, reason="end_turn"):
    """Each block is its opening value, followed by its deltas."""
    usage = {"input_tokens": 6, "cache_read_input_tokens": 4, "output_tokens": 1}
    events = [
        anthropic_event("message_start", message={"model": "fake-1", "usage": usage}),
        anthropic_event("ping"),
    ]
    for index, (start, *deltas) in enumerate(blocks):
        events.append(anthropic_event("content_block_start", index=index, content_block=start))
        events += [anthropic_event("content_block_delta", index=index, delta=delta) for delta in deltas]
        events.append(anthropic_event("content_block_stop", index=index))
    events.append(anthropic_event("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": 5}))
    return Reply([*events, anthropic_event("message_stop")])


def text_block(*pieces):
    return [{"type": "text", "text": ""}, *({"type": "text_delta", "text": piece} for piece in pieces)]


def tool_block(id, name, *pieces):
    start = {"type": "tool_use", "id": id, "name": name, "input": {}}
    return [start, *({"type": "input_json_delta", "partial_json": piece} for piece in pieces)]


def gemini_reply(*parts, reason="STOP"):
    events = [
        {
            "candidates": [{"content": {"role": "model", "parts": [part]}}],
            "usageMetadata": {"promptTokenCount": 10},
        }
        for part in parts
    ]
    usage = {
        "promptTokenCount": 10,
        "candidatesTokenCount": 3,
        "thoughtsTokenCount": 2,
        "totalTokenCount": 15,
    }
    events.append(
        {"candidates": [{"finishReason": reason}], "usageMetadata": usage, "modelVersion": "fake-1"}
    )
    return Reply([sse(event).replace("\n", "\r\n") for event in events])


def responses_reply(*output, status="completed", **fields):
    """Each piece of output is text, which is streamed, or a whole item."""
    texts = [piece for piece in output if isinstance(piece, str)]
    message = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "".join(texts)}],
    }
    items = [piece for piece in output if not isinstance(piece, str)] + [message] * bool(texts)
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    response = {"model": "fake-1", "output": items, "usage": usage, "incomplete_details": None, **fields}
    events = [{"type": "response.output_text.delta", "delta": text} for text in texts]
    events.append({"type": f"response.{status}", "response": response})
    return Reply([sse(event, event["type"]) for event in events])


def text_reply(kind, *pieces):
    """A reply that costs 10 tokens in and 5 out."""
    if kind == "openai-responses":
        return responses_reply(*pieces)
    if kind == "anthropic":
        return anthropic_reply(text_block(*pieces))
    return gemini_reply(*({"text": piece} for piece in pieces)) if kind == "gemini" else openai_reply(*pieces)


async def sent(kind, messages=HELLO, *, answer="Hi", provider=None, **fields):
    """Give the request that a server gets for a call."""
    async with served(text_reply(kind, answer), kind=kind, provider=provider) as (runtime, server):
        (await sample(runtime, messages, **fields)).unwrap()
    return server.requests[0]


async def answered(kind, reply, **fields):
    """Give the result of a call that offers WEATHER and gets `reply`."""
    async with served(reply, kind=kind) as (runtime, _):
        return await sample(runtime, actions=[WEATHER], **fields)


def unfinished(kind, text):
    """The events of a reply up to and including its first text."""
    return text_reply(kind, text).pieces[: 4 if kind == "anthropic" else 1]
