from dataclasses import dataclass, replace

import pytest

from ditto_trio.contracts import Message, ToolCall, Usage, from_json, to_json
from ditto_trio.workers import infer
from tests.support.infer import HELLO, WEATHER, answered, responses_reply, sample, sent, served, tool_result
from tests.support.model_server import Reply, json_reply, sse

pytestmark = pytest.mark.anyio

KIND = "openai-responses"
LIMA = ToolCall(id="c1", name="weather", arguments={"city": "Lima"})
CALL = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"city": "Lima"}'}
THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2VjcmV0"}


@dataclass
class Score:
    points: int


async def test_request_stores_nothing_and_asks_for_encrypted_reasoning():
    history = [
        Message(role="system", content="Be kind."),
        *HELLO,
        Message(role="assistant", content="", metadata={"actionRequests": to_json([LIMA])}),
        tool_result(LIMA, "Sun"),
    ]
    settings = infer.GenerationConfig(max_tokens=99)
    options = {"options": {"store": True, "include": ["other"]}}
    request = await sent(KIND, history, generation=settings, actions=[WEATHER], provider=options)
    tool = {"name": "weather", "description": WEATHER.description, "parameters": WEATHER.input_schema}
    assert request.target == "/v1/responses"
    assert request.json == {
        "model": "fake-1",
        "input": [
            {"role": "system", "content": "Be kind."},
            {"role": "user", "content": "Hello"},
            CALL,
            {"type": "function_call_output", "call_id": "c1", "output": "Sun"},
        ],
        "tools": [{"type": "function", **tool, "strict": False}],
        "stream": True,
        "store": False,
        "include": ["other", "reasoning.encrypted_content"],
        "max_output_tokens": 99,
    }


async def test_schema_goes_in_the_text_format_beside_the_users_options():
    options = {"options": {"text": {"verbosity": "low"}}}
    text = (await sent(KIND, answer='{"points": 1}', output_schema=Score, provider=options)).json["text"]
    assert (text["verbosity"], text["format"]["type"], text["format"]["strict"]) == (
        "low",
        "json_schema",
        True,
    )


async def next_input(*output, **edits):
    async with served(responses_reply(*output), responses_reply("Sunny"), kind=KIND) as (runtime, server):
        first = (await sample(runtime, actions=[WEATHER])).unwrap()
        stored = replace(from_json(Message, to_json(first.message)), **edits)
        await sample(runtime, [*HELLO, stored, tool_result(first.action_requests[0], "Sun")])
    return server.requests[1].json["input"][1:-1]


async def test_encrypted_reasoning_goes_back_unchanged_before_its_call():
    assert await next_input(THOUGHT, CALL | {"id": "fc_1"}) == [THOUGHT, CALL | {"id": "fc_1"}]


async def test_reasoning_stays_out_when_the_message_was_edited_or_it_is_only_an_id():
    edited = await next_input(THOUGHT, CALL | {"id": "fc_1"}, content="Edited")
    assert [(item["type"], item.get("id")) for item in edited] == [("message", None), ("function_call", None)]
    assert await next_input(THOUGHT | {"encrypted_content": None}, CALL | {"id": "fc_1"}) == [CALL]


async def test_whole_response_is_read_with_its_cached_and_reasoning_tokens():
    usage = {"input_tokens": 9, "output_tokens": 4, "total_tokens": 13}
    usage |= {"input_tokens_details": {"cached_tokens": 5}, "output_tokens_details": {"reasoning_tokens": 3}}
    body = {"status": "completed", "error": None, "output": [CALL], "usage": usage}
    reply = (await answered(KIND, json_reply(body))).unwrap()
    assert reply.action_requests == (LIMA,)
    assert reply.usage == Usage(
        input_tokens=9, output_tokens=4, total_tokens=13, cached_input_tokens=5, reasoning_tokens=3
    )


def incomplete(reason, *output):
    return responses_reply(*output, status="incomplete", incomplete_details={"reason": reason})


async def test_reply_at_its_limit_is_a_success_unless_a_call_was_cut():
    assert (await answered(KIND, incomplete("max_output_tokens", "Once"))).unwrap().finish_reason == "length"
    error = (await answered(KIND, incomplete("max_output_tokens", CALL))).error
    assert (error.code, error.usage.total_tokens) == ("INCOMPLETE_MODEL_OUTPUT", 15)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (incomplete("content_filter"), "content_filter"),
        (
            responses_reply({"type": "message", "content": [{"type": "refusal", "refusal": "I won't."}]}),
            "I won't.",
        ),
        (responses_reply(status="failed", error={"code": "invalid_prompt", "message": "No."}), "No."),
        (Reply([sse({"type": "error", "code": "x", "message": "Gone."})]), "Gone."),
    ],
)
async def test_failure_gives_the_vendors_reason(reply, reason):
    error = (await answered(KIND, reply)).error
    assert (error.code, reason in error.message) == ("MODEL_ERROR", True)


async def test_chat_completions_that_refuses_tools_points_to_this_kind():
    refusal = json_reply(
        {"error": {"message": "Tools are not supported here. Use /v1/responses."}}, status=400
    )
    assert "kind openai-responses" in (await answered("openai-compatible", refusal)).error.message


async def test_setting_that_the_api_lacks_is_refused_before_sending():
    result = await answered(KIND, Reply(), generation=infer.GenerationConfig(stop=["END"]))
    assert (result.error.code, ".stop" in result.error.message) == ("INVALID_INPUT", True)
