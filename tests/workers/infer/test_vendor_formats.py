import json
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import Field

from ditto_trio.contracts import Message, ToolCall, Usage, from_json, to_json
from ditto_trio.runtime import Runtime
from ditto_trio.workers import context, infer
from tests.support.infer import (
    ALL_KINDS,
    HELLO,
    KINDS,
    WEATHER,
    answered,
    anthropic_reply,
    gemini_reply,
    sample,
    sent,
    served,
    text_block,
    text_reply,
    tool_block,
    tool_result,
    watch,
)
from tests.support.model_server import API_KEY, Reply, json_reply, openai_chunk, openai_reply, sse

pytestmark = pytest.mark.anyio

LIMA = ToolCall(id="c1", name="weather", arguments={"city": "Lima"})
OSLO = ToolCall(id="c2", name="weather", arguments={"city": "Oslo"})
HISTORY = [
    Message(role="system", content="Be kind."),
    Message(role="user", content=[{"type": "text", "text": "Compare"}, {"type": "json", "data": [1]}]),
    Message(role="assistant", content="", metadata={"actionRequests": to_json([LIMA, OSLO])}),
    tool_result(LIMA, [{"type": "file", "name": "a"}]),
    tool_result(OSLO, "Down", isError=True),
]
SETTINGS = infer.GenerationConfig(temperature=0, top_p=0.5, top_k=3, max_tokens=9, stop=["END"])
FILES = '[{"type": "file", "name": "a"}]'


@dataclass
class Score:
    points: Annotated[int, Field(ge=0)]
    note: str | None = None


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_text_is_streamed_with_its_usage(kind):
    async with served(text_reply(kind, "Hel", "lo"), kind=kind) as (runtime, _):
        result, reports = await watch(runtime, infer.SAMPLE, infer.SampleInput(messages=HELLO))
    reply = result.unwrap()
    assert [report["delta"] for report in reports] == ["Hel", "lo"]
    assert reply.message == Message(role="assistant", content="Hello")
    assert (reply.usage.input_tokens, reply.usage.output_tokens, reply.usage.total_tokens) == (10, 5, 15)
    assert (reply.provider, reply.model, reply.finish_reason) == ("fake", "fake-1", "stop")


async def test_openai_request():
    request = await sent("openai-compatible", HISTORY, generation=SETTINGS, actions=[WEATHER])
    assert (request.target, request.headers["authorization"]) == ("/v1/chat/completions", f"Bearer {API_KEY}")
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": "weather", "arguments": json.dumps(call.arguments)},
        }
        for call in (LIMA, OSLO)
    ]
    function = {"name": "weather", "description": WEATHER.description, "parameters": WEATHER.input_schema}
    assert request.json == {
        "model": "fake-1",
        "messages": [
            {"role": "system", "content": "Be kind."},
            {"role": "user", "content": "Compare\n[1]"},
            {"role": "assistant", "content": None, "tool_calls": calls},
            {"role": "tool", "tool_call_id": "c1", "content": FILES},
            {"role": "tool", "tool_call_id": "c2", "content": "Down"},
        ],
        "tools": [{"type": "function", "function": function}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": 0,
        "top_p": 0.5,
        "top_k": 3,
        "max_completion_tokens": 9,
        "stop": ["END"],
    }


async def test_anthropic_request():
    request = await sent("anthropic", HISTORY, generation=SETTINGS, actions=[WEATHER])
    assert (request.target, request.headers["x-api-key"]) == ("/v1/messages", API_KEY)
    assert request.headers["anthropic-version"] == "2023-06-01"
    uses = [
        {"type": "tool_use", "id": call.id, "name": "weather", "input": call.arguments}
        for call in (LIMA, OSLO)
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": FILES}]},
        {
            "type": "tool_result",
            "tool_use_id": "c2",
            "content": [{"type": "text", "text": "Down"}],
            "is_error": True,
        },
    ]
    assert request.json == {
        "model": "fake-1",
        "system": [{"type": "text", "text": "Be kind."}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Compare\n[1]"}]},
            {"role": "assistant", "content": uses},
            {"role": "user", "content": results},
        ],
        "tools": [
            {"name": "weather", "description": WEATHER.description, "input_schema": WEATHER.input_schema}
        ],
        "stream": True,
        "temperature": 0,
        "top_p": 0.5,
        "top_k": 3,
        "max_tokens": 9,
        "stop_sequences": ["END"],
    }


async def test_gemini_request():
    model = infer.ModelConfig(model="models/a/b?c")
    request = await sent("gemini", HISTORY, generation=SETTINGS, actions=[WEATHER], model=model)
    assert request.target == "/v1/models/a%2Fb%3Fc:streamGenerateContent?alt=sse"
    assert request.headers["x-goog-api-key"] == API_KEY
    first, second = [{"functionCall": {"name": "weather", "args": call.arguments}} for call in (LIMA, OSLO)]
    results = [
        {"functionResponse": {"name": "weather", "response": r}}
        for r in ({"output": FILES}, {"error": "Down"})
    ]
    function = {
        "name": "weather",
        "description": WEATHER.description,
        "parametersJsonSchema": WEATHER.input_schema,
    }
    assert request.json == {
        "systemInstruction": {"parts": [{"text": "Be kind."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Compare\n[1]"}]},
            {
                "role": "model",
                "parts": [first | {"thoughtSignature": "skip_thought_signature_validator"}, second],
            },
            {"role": "user", "parts": results},
        ],
        "tools": [{"functionDeclarations": [function]}],
        "generationConfig": {
            "temperature": 0,
            "topP": 0.5,
            "topK": 3,
            "maxOutputTokens": 9,
            "stopSequences": ["END"],
        },
    }


@pytest.mark.parametrize(
    ("kind", "image"),
    [
        ("openai-compatible", {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}),
        (
            "anthropic",
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}},
        ),
        ("gemini", {"inlineData": {"mimeType": "image/png", "data": "AA=="}}),
    ],
)
async def test_vendors_own_parts_pass_through(kind, image):
    body = (await sent(kind, [Message(role="user", content=[{"type": "text", "text": "See"}, image])])).json
    text, part = body["contents"][0]["parts"] if kind == "gemini" else body["messages"][0]["content"]
    assert (text["text"], part) == ("See", image)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("partial", ["", " ", "It is "])
async def test_interrupted_reply_is_neither_empty_nor_last(kind, partial):
    body = (
        await sent(kind, [*HELLO, Message(role="assistant", content=partial, metadata={"interrupted": True})])
    ).json
    _, reply, last = body.get("messages") or body["contents"]
    assert (partial.strip() or "(interrupted)") in json.dumps(reply)
    assert last["role"] == "user"


async def test_options_add_and_remove_fields_but_never_lift_the_calls_own_limit():
    provider = {
        "max_tokens_field": "max_tokens",
        "options": {"a": {"b": 1}, "stream_options": None, "max_tokens": 999},
    }
    model = infer.ModelConfig(provider_options={"a": {"c": 2}})
    body = (await sent("openai-compatible", provider=provider, model=model, generation=SETTINGS)).json
    assert (body["a"], body["max_tokens"], "stream_options" in body) == ({"b": 1, "c": 2}, 9, False)


async def test_schema_is_given_in_each_vendors_dialect():
    openai, anthropic, gemini = [
        (await sent(kind, answer='{"points": 1}', output_schema=Score)).json for kind in KINDS
    ]
    strict = openai["response_format"]["json_schema"]
    assert (strict["strict"], strict["schema"]["required"]) == (True, ["points", "note"])
    assert (
        strict["schema"]["additionalProperties"],
        strict["schema"]["properties"]["points"]["minimum"],
    ) == (False, 0)
    closed = anthropic["output_config"]["format"]["schema"]
    assert (closed["additionalProperties"], closed["required"]) == (False, ["points"])
    assert ("minimum" in closed["properties"]["points"], "minimum" in anthropic["system"][0]["text"]) == (
        False,
        True,
    )
    assert gemini["generationConfig"]["responseJsonSchema"]["properties"]["points"]["minimum"] == 0


async def test_open_mapping_is_not_closed_into_an_empty_one():
    openai, anthropic = [
        (await sent(kind, answer='{"a": 1}', output_schema=dict[str, int])).json for kind in KINDS[:2]
    ]
    assert (openai["response_format"]["json_schema"]["strict"], "output_config" in anthropic) == (
        False,
        False,
    )


async def test_schema_can_be_asked_for_in_words_only():
    provider = {"options": {"structuredOutput": "prompt"}}
    body = (
        await sent("openai-compatible", answer='{"points": 1}', output_schema=Score, provider=provider)
    ).json
    assert "points" in body["messages"][0]["content"]
    assert not body.keys() & {"response_format", "structuredOutput"}


async def test_schema_can_be_asked_for_as_a_tool():
    reply = anthropic_reply(tool_block("t1", "give_answer", '{"points": 1}'), reason="tool_use")
    async with served(reply, kind="anthropic", provider={"options": {"structuredOutput": "tool"}}) as (
        runtime,
        server,
    ):
        output = (await sample(runtime, output_schema=Score)).unwrap()
    assert (output.value_as(Score), output.finish_reason, output.action_requests) == (Score(1), "stop", None)
    assert server.requests[0].json["tool_choice"] == {"type": "any"}


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (
            "openai-compatible",
            {
                "choices": [
                    {
                        "message": {
                            "content": "Hm",
                            "tool_calls": [
                                {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Lima"}'}}
                            ],
                        },
                        "finish_reason": "tool_calls",
                    }
                ]
            },
        ),
        (
            "anthropic",
            {
                "content": [
                    {"type": "text", "text": "Hm"},
                    {"type": "tool_use", "id": "c1", "name": "weather", "input": LIMA.arguments},
                ],
                "stop_reason": "tool_use",
            },
        ),
        (
            "gemini",
            {
                "candidates": [
                    {
                        "content": {
                            "parts": [
                                {"text": "Hm"},
                                {"functionCall": {"id": "c1", "name": "weather", "args": LIMA.arguments}},
                            ]
                        },
                        "finishReason": "STOP",
                    }
                ]
            },
        ),
    ],
)
async def test_streaming_can_be_turned_off(kind, body):
    async with served(json_reply(body), kind=kind, provider={"options": {"stream": False}}) as (
        runtime,
        server,
    ):
        reply = (await sample(runtime, actions=[WEATHER])).unwrap()
    assert (reply.text, reply.action_requests, reply.usage) == ("Hm", (LIMA,), None)
    assert not server.requests[0].json.get("stream")
    assert "stream" not in server.requests[0].target


def call_piece(arguments, index=0, id=None, **extra):
    function = {"arguments": arguments} | ({"name": "weather"} if id else {})
    return openai_chunk(tool_calls=[{"index": index, "id": id, "function": function, **extra}])


ENDING = [openai_chunk("tool_calls"), sse("[DONE]")]


@pytest.mark.parametrize(
    "pieces",
    [
        [
            call_piece('{"city":', 0, "c1"),
            call_piece('"Lima"}'),
            call_piece("", 0, "c2"),
            call_piece('{"city":"Oslo"}'),
        ],
        [
            call_piece("", 0, "c1"),
            call_piece("", 1, "c2"),
            call_piece('{"city":"Oslo"}', 1),
            call_piece('{"city":"Lima"}'),
        ],
        [
            call_piece('{"city":', 0, "c1"),
            call_piece('"Lima"}', 0, "c1"),
            call_piece({"city": "Oslo"}, 1, "c2"),
        ],
    ],
    ids=["both at index 0", "interleaved", "id repeated"],
)
async def test_streamed_calls_are_told_apart(pieces):
    assert (await answered("openai-compatible", Reply(pieces + ENDING))).unwrap().action_requests == (
        LIMA,
        OSLO,
    )


@pytest.mark.parametrize("arguments", ['{"city": "Li', "[]", "null", '{"a": NaN}', '{"a": 1e999}', "{}{}"])
async def test_arguments_that_are_not_a_json_object_never_become_a_call(arguments):
    for kind, reply in [
        ("openai-compatible", openai_reply(calls=[("c1", "weather", arguments)])),
        ("anthropic", anthropic_reply(tool_block("c1", "weather", arguments), reason="tool_use")),
    ]:
        result = await answered(kind, reply)
        assert (result.error.code, result.output) == ("INVALID_MODEL_OUTPUT", None)


@pytest.mark.parametrize(("reason", "finish"), [("tool_use", "tool_calls"), ("max_tokens", "length")])
async def test_no_argument_text_is_an_empty_object_only_if_the_reply_was_complete(reason, finish):
    for kind, reply in [
        ("openai-compatible", openai_reply(calls=[("c1", "weather", "")], finish=finish)),
        ("anthropic", anthropic_reply(tool_block("c1", "weather", ""), reason=reason)),
    ]:
        result = await answered(kind, reply)
        if finish == "length":
            assert result.error.code == "INCOMPLETE_MODEL_OUTPUT"
        else:
            assert result.unwrap().action_requests == (ToolCall(id="c1", name="weather"),)


@pytest.mark.parametrize(
    ("kind", "reply", "reason"),
    [
        ("openai-compatible", openai_reply(finish="content_filter"), "content_filter"),
        ("openai-compatible", Reply([openai_chunk("stop", refusal="I cannot.")]), "I cannot."),
        ("anthropic", anthropic_reply(reason="refusal"), "refusal"),
        ("gemini", gemini_reply(reason="MALFORMED_FUNCTION_CALL"), "MALFORMED_FUNCTION_CALL"),
        ("gemini", Reply([sse({"promptFeedback": {"blockReason": "SAFETY"}})]), "SAFETY"),
    ],
)
async def test_refusal_is_a_failure_with_the_vendors_reason(kind, reply, reason):
    error = (await answered(kind, reply)).error
    assert (error.code, reason in error.message) == ("MODEL_ERROR", True)


async def next_turn(kind, reply, edit=lambda message: message):
    """Give the reply's reports, and the request that follows it after a trip through CONTEXT and JSON."""
    async with served(reply, text_reply(kind, "Sunny"), kind=kind) as (runtime, server):
        result, reports = await watch(
            runtime, infer.SAMPLE, infer.SampleInput(messages=HELLO, actions=[WEATHER])
        )
        first = result.unwrap()
        history = [*HELLO, edit(first.message), *(tool_result(call, "Sun") for call in first.action_requests)]
        async with Runtime(workers=[context.create_context_worker()]) as other:
            loaded = await other.invoke(context.LOAD, context.LoadInput(sources=history))
        stored = json.dumps(to_json(loaded), sort_keys=True)
        (await sample(runtime, context.to_messages(from_json(context.Context, json.loads(stored))))).unwrap()
    return reports, server.requests[1].json


async def test_openai_reasoning_and_call_signature_go_back_unchanged():
    signature, details = (
        {"google": {"thought_signature": "c2ln"}},
        [{"type": "reasoning.encrypted", "data": "ZQ=="}],
    )
    thinking = [
        openai_chunk(reasoning_content="Let me "),
        openai_chunk(reasoning_content="see", reasoning_details=details),
    ]
    reports, body = await next_turn(
        "openai-compatible", Reply([*thinking, call_piece("{}", 0, "c1", extra_content=signature), *ENDING])
    )
    assert reports == [{"type": "reasoning_delta", "delta": delta} for delta in ("Let me ", "see")]
    message = body["messages"][1]
    assert (message["reasoning_content"], message["reasoning_details"]) == ("Let me see", details)
    assert message["tool_calls"][0]["extra_content"] == signature


THINKING = anthropic_reply(
    [
        {"type": "thinking", "thinking": "", "signature": ""},
        {"type": "thinking_delta", "thinking": "Let me "},
        {"type": "thinking_delta", "thinking": "see"},
        {"type": "signature_delta", "signature": "c2ln"},
    ],
    text_block("One moment."),
    [{"type": "redacted_thinking", "data": "ZQ=="}],
    tool_block("c1", "weather", '{"city":', ' "Lima"}'),
    reason="tool_use",
)


async def test_anthropic_thinking_blocks_go_back_unchanged_and_in_order():
    reports, body = await next_turn("anthropic", THINKING)
    assert [report["type"] for report in reports] == ["reasoning_delta", "reasoning_delta", "text_delta"]
    assert body["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "Let me see", "signature": "c2ln"},
        {"type": "text", "text": "One moment."},
        {"type": "redacted_thinking", "data": "ZQ=="},
        {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Lima"}},
    ]


async def test_edited_text_is_not_brought_back_by_the_replay():
    _, body = await next_turn(
        "anthropic", THINKING, lambda m: Message(role=m.role, content="Edited", metadata=m.metadata)
    )
    blocks = body["messages"][1]["content"]
    assert [block["type"] for block in blocks] == ["thinking", "redacted_thinking", "text", "tool_use"]
    assert blocks[2]["text"] == "Edited"


async def test_gemini_parts_and_signatures_go_back_unchanged_and_in_order():
    parts = [
        {"text": "Let me see", "thought": True},
        {"functionCall": {"name": "weather", "args": LIMA.arguments}, "thoughtSignature": "c2ln"},
        {"functionCall": {"id": "g2", "name": "weather", "args": OSLO.arguments}},
    ]
    reports, body = await next_turn("gemini", gemini_reply(*parts, {"text": ""}))
    assert reports == [{"type": "reasoning_delta", "delta": "Let me see"}]
    assert body["contents"][1] == {"role": "model", "parts": parts}
    assert [part["functionResponse"].get("id") for part in body["contents"][2]["parts"]] == [None, "g2"]


async def test_usage_that_never_arrived_is_unknown():
    assert (await answered("openai-compatible", openai_reply("Hi", usage=None))).unwrap().usage is None
    reply = anthropic_reply(text_block("Hi"))
    reply.pieces[-2] = sse({"type": "message_delta", "delta": {"stop_reason": "end_turn"}})
    assert (await answered("anthropic", reply)).unwrap().usage == Usage(
        input_tokens=10, cached_input_tokens=4
    )


@pytest.mark.parametrize(
    ("kind", "fields", "complaint"),
    [
        ("anthropic", {"generation": infer.GenerationConfig(seed=1)}, "seed"),
        ("openai-compatible", {"messages": [Message(role="tool", content="Sun")]}, "actionRequestId"),
        ("gemini", {"messages": [tool_result(LIMA, "Sun")]}, "must follow"),
        (
            "anthropic",
            {"messages": [Message(role="assistant", content="", metadata={"replay": {"anthropic": 1}})]},
            "replay",
        ),
    ],
)
async def test_request_that_the_vendor_cannot_take_is_not_sent(kind, fields, complaint):
    async with served(Reply(), kind=kind) as (runtime, server):
        error = (await sample(runtime, **fields)).error
    assert (error.code, complaint in error.message, server.requests) == ("INVALID_INPUT", True, [])
