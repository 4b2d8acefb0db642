"""What each vendor needs of a request, and the odd things that servers send back."""

import hashlib
import json
from dataclasses import dataclass, replace

import pytest

from ditto_trio._support.dialects import vendor_of
from ditto_trio.config import ProviderConfig, load_config
from ditto_trio.contracts import ConfigError, Message, ToolCall, to_json
from ditto_trio.workers import infer
from tests.support.infer import (
    ALL_KINDS,
    HELLO,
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
)
from tests.support.model_server import Reply, json_reply, openai_chunk, openai_reply, provider_env, sse

pytestmark = pytest.mark.anyio

CHAT = "openai-compatible"
LIMA = ToolCall(id="weather:0", name="weather", arguments={"city": "Lima"})
ASKED = Message(role="assistant", content="", metadata={"actionRequests": to_json([LIMA])})
CAPPED = infer.GenerationConfig(max_tokens=50)


@pytest.fixture
def anyio_backend():
    """Nothing here depends on the event loop."""
    return "trio"


@dataclass
class Tree:
    children: list["Tree"]


@pytest.mark.parametrize(
    ("name", "url", "chosen", "vendor"),
    [
        ("Ollama", "http://127.0.0.1:9/v1", None, "ollama"),
        ("local", "http://localhost:11434/v1", None, "ollama"),
        ("openai", "https://api.deepseek.com", None, "deepseek"),
        ("work", "https://acme.openai.azure.com", None, "azure"),
        ("work", "https://notopenrouter.ai/v1", None, None),
        ("groq", "https://api.groq.com/openai/v1", {"vendor": "mistral"}, "mistral"),
    ],
)
def test_vendor_is_the_chosen_one_then_the_hosts_then_the_names(name, url, chosen, vendor):
    assert vendor_of(name, url, chosen) == vendor


@pytest.mark.parametrize(
    ("provider", "field"),
    [
        ({}, "max_completion_tokens"),
        *(({"dialect": name}, "max_tokens") for name in ("ollama", "deepseek", "mistral", "openrouter")),
        ({"dialect": "ollama", "max_tokens_field": "max_completion_tokens"}, "max_completion_tokens"),
        ({"dialect": {"maxTokensField": "n_predict"}}, "n_predict"),
    ],
)
async def test_token_cap_goes_in_the_field_that_the_server_reads(provider, field):
    body = (await sent(CHAT, provider=provider, generation=CAPPED)).json
    assert [name for name, value in body.items() if value == 50] == [field]


@pytest.mark.parametrize(
    ("dialect", "complaint"),
    [("olama", "one of openai"), ({"stream": False}, "no fact 'stream'"), ({"media": "image/"}, "a list")],
)
def test_wrong_dialect_is_refused_with_its_place(tmp_path, dialect, complaint):
    (tmp_path / "ditto.yaml").write_text(
        json.dumps({"shared": {"providers": {"fake": {"dialect": dialect}}}})
    )
    with pytest.raises(ConfigError, match=f"shared.providers.fake.dialect .*{complaint}"):
        load_config(tmp_path / "ditto.yaml", env=provider_env("http://127.0.0.1:9"))


async def test_mistral_gets_only_fields_ids_and_orders_that_it_takes():
    thought = replace(ASKED, metadata={**ASKED.metadata, "replay": {CHAT: {"message": {"reasoning": "Hm"}}}})
    history = [*HELLO, thought, tool_result(LIMA, "Sun"), Message(role="user", content="And?", name="ann")]
    settings = infer.GenerationConfig(seed=7)
    body = (await sent(CHAT, history, provider={"dialect": "mistral"}, generation=settings)).json
    _, asked, result, bridge, last = body.pop("messages")
    assert body == {"model": "fake-1", "stream": True, "random_seed": 7}
    assert (asked.keys(), bridge["role"], "name" in last) == (
        {"role", "content", "tool_calls"},
        "assistant",
        False,
    )
    assert (asked["tool_calls"][0]["id"], len(result["tool_call_id"])) == (result["tool_call_id"], 9)


async def test_deepseek_gets_json_mode_and_reasoning_beside_calls():
    history, options = [*HELLO, ASKED, tool_result(LIMA, "Sun")], {"dialect": "deepseek"}
    body = (await sent(CHAT, history, answer='{"children": []}', output_schema=Tree, provider=options)).json
    assert (body["response_format"], body["messages"][2]["reasoning_content"]) == (
        {"type": "json_object"},
        "",
    )
    assert "children" in body["messages"][0]["content"]


@pytest.mark.parametrize(("model", "native"), [("gemini-2.5-flash", False), ("gemini-3-pro", True)])
async def test_gemini_2_gets_the_schema_only_in_words_beside_tools(model, native):
    fields = {"output_schema": Tree, "actions": [WEATHER], "model": infer.ModelConfig(model=model)}
    body = (await sent("gemini", answer='{"children": []}', **fields)).json
    assert ("generationConfig" in body, "children" in str(body["systemInstruction"])) == (native, True)


async def test_recursive_schema_is_words_for_anthropic_and_an_object_for_openai():
    claude, chat = [
        (await sent(k, answer='{"children": []}', output_schema=Tree)).json for k in ("anthropic", CHAT)
    ]
    assert ("output_config" in claude, chat["response_format"]["json_schema"]["schema"]["type"]) == (
        False,
        "object",
    )


@pytest.mark.parametrize(
    "answer", ['{"value": [1, 2]}', "[1, 2]", "<think>Two.</think>\n```json\n[1, 2]\n```"]
)
async def test_answer_that_is_no_object_is_asked_for_inside_one(answer):
    async with served(openai_reply(answer)) as (runtime, server):
        assert (await sample(runtime, output_schema=list[int])).unwrap().value == [1, 2]
    schema = server.requests[0].json["response_format"]["json_schema"]["schema"]
    assert (schema["type"], schema["properties"]["value"]["type"]) == ("object", "array")


async def test_tool_without_parameters_gets_empty_properties():
    actions = [infer.ActionDescriptor(name="me", input_schema={"type": "object"})]
    chat, responses = [(await sent(k, actions=actions)).json["tools"][0] for k in (CHAT, "openai-responses")]
    assert chat["function"]["parameters"] == responses["parameters"] == {"type": "object", "properties": {}}


async def test_leading_system_messages_become_one_and_only_one_choice_is_asked_for():
    history = [Message(role="system", content="One."), Message(role="system", content="Two."), *HELLO]
    body = (await sent(CHAT, history, provider={"options": {"n": 4}})).json
    assert ([message["content"] for message in body["messages"]], body["n"]) == (["One.\n\nTwo.", "Hello"], 1)
    gemini = await sent("gemini", provider={"options": {"generationConfig": {"candidateCount": 4}}})
    assert gemini.json["generationConfig"] == {"candidateCount": 1}


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_empty_reply_in_a_history_is_sent_as_words(kind):
    assert b"(no reply)" in (await sent(kind, [*HELLO, Message(role="assistant", content=" "), *HELLO])).body


async def test_gemini_history_never_opens_with_a_call():
    turns = (await sent("gemini", [ASKED, tool_result(LIMA, "Sun")])).json["contents"]
    assert [turn["role"] for turn in turns] == ["user", "model", "user"]


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_message_or_tool_that_was_changed_in_place_is_sent_as_it_is_now(kind):
    message, schema = Message(role="user", content=[{"type": "text", "text": "first"}]), {"title": "first"}
    actions = [infer.ActionDescriptor(name="a", input_schema=schema)]
    async with served(text_reply(kind, "Hi"), kind=kind) as (runtime, server):
        await sample(runtime, [message], actions=actions)
        message.content[0]["text"] = schema["title"] = "second"
        await sample(runtime, [message], actions=actions)
    assert (
        server.requests[1].body
        == server.requests[0].body.replace(b"first", b"second")
        != server.requests[0].body
    )


THINKING = {"thinking": {"type": "enabled", "budget_tokens": 10_000}}


@pytest.mark.parametrize(
    ("options", "cap", "limit", "thinking"),
    [
        ({"max_tokens": 32_000}, None, 32_000, None),
        (THINKING, None, 14_096, 10_000),
        (THINKING, 3000, 3000, 1500),
        (THINKING, 500, 500, None),
    ],
)
async def test_anthropic_limit_is_above_the_thinking_budget_and_never_above_a_cap(
    options, cap, limit, thinking
):
    budget = infer.TokenBudget(cap or 10**6)
    for paid in ({"budget": budget}, {"generation": infer.GenerationConfig(max_tokens=cap)}):
        async with served(
            text_reply("anthropic", "Hi"), kind="anthropic", provider={"options": options}, **paid
        ) as (runtime, server):
            await sample(runtime)
        body = server.requests[0].json
        assert (body["max_tokens"], body.get("thinking", {}).get("budget_tokens")) == (limit, thinking)


def claude_that_binds_thinking(request):
    body = request.json

    def signature(upto):
        return hashlib.sha256(json.dumps([body.get("tools"), body["messages"][:upto]]).encode()).hexdigest()

    for place, turn in enumerate(body["messages"]):
        if any(block.get("signature", signature(place)) != signature(place) for block in turn["content"]):
            return json_reply({"error": {"message": "Invalid `signature` in `thinking` block."}}, status=400)
    return anthropic_reply(
        [{"type": "thinking", "thinking": "", "signature": signature(None)}], text_block("Hi")
    )


async def test_thinking_that_claude_no_longer_takes_costs_one_refusal_and_later_thinking_is_kept():
    history = []
    async with served(claude_that_binds_thinking, kind="anthropic") as (runtime, server):
        for actions in (None, [WEATHER], [WEATHER], [WEATHER]):
            history += HELLO
            history.append((await sample(runtime, history, actions=actions)).unwrap().message)
    assert [request.body.count(b'"signature"') for request in server.requests] == [0, 1, 0, 1, 2]


@pytest.mark.parametrize(("options", "marks"), [({}, 2), ({"promptCache": False}, 0)])
async def test_anthropic_caches_the_instructions_and_the_history_when_asked(options, marks):
    history = [Message(role="system", content="Be kind."), *HELLO]
    request = await sent("anthropic", history, cache_prompt=True, provider={"options": options})
    marked = [each for each in (request.json, *request.json["system"]) if "cache_control" in each]
    assert (len(marked), "promptCache" in request.json) == (marks, False)


async def test_paused_turn_is_streamed_and_goes_back_as_it_came():
    search = tool_block("s1", "web_search", '{"query":', '"x"}')
    search[0]["type"] = "server_tool_use"
    replies = anthropic_reply(search, reason="pause_turn"), text_reply("anthropic", "Hi")
    async with served(*replies, kind="anthropic") as (runtime, server):
        await sample(runtime, [*HELLO, (await sample(runtime)).unwrap().message])
    assert server.requests[1].json["messages"][-1]["content"] == [search[0] | {"input": {"query": "x"}}]


async def test_tokens_that_vendors_report_apart_are_counted():
    iterations = [
        {"type": kind, "input_tokens": 100, "output_tokens": 7} for kind in ("compaction", "message")
    ]
    counts = {
        "input_tokens": 100,
        "output_tokens": 7,
        "cache_creation_input_tokens": 3,
        "iterations": iterations,
    }
    claude = json_reply({"content": [], "stop_reason": "end_turn", "usage": counts})
    usage = (await answered("anthropic", claude)).unwrap().usage
    assert (usage.input_tokens, usage.output_tokens, usage.cache_write_tokens) == (203, 14, 3)
    counts = {"promptTokenCount": 3, "toolUsePromptTokenCount": 40}
    gemini = json_reply({"candidates": [{"finishReason": "STOP"}], "usageMetadata": counts})
    assert (await answered("gemini", gemini)).unwrap().usage.input_tokens == 43


async def test_generated_image_of_some_megabytes_is_read():
    image = {"inlineData": {"mimeType": "image/png", "data": "A" * 5_000_000}}
    assert (await answered("gemini", gemini_reply(image))).unwrap().message.metadata["replay"]["gemini"] == [
        image
    ]


async def test_gemini_retry_info_is_the_wait():
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "3600s"}]
    busy = json_reply({"error": {"message": "Quota", "details": details}}, status=429)
    async with served(busy, kind="gemini", provider={"max_retries": 1}) as (runtime, server):
        assert (await sample(runtime)).error.retryable
    assert len(server.requests) == 1  # that wait is past the deadline


def piece(id=None, name=None, arguments=None, index=0):
    return openai_chunk(
        tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]
    )


A, B = '{"city": "A"}', '{"city": "B"}'


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("x", "weather", A), piece("x", "weather", B, 1)],
        [piece("x", "weather", A), piece("x", "weather", B)],
        [piece("", "weather", A), piece("", "weather", B)],
        [piece("", "weather"), piece(arguments=A), piece("", "weather", ""), piece(arguments=B)],
        [
            piece("x", "weather", A),
            piece("x", "weather", ""),
            piece("y", "weather", B),
            piece("y", "weather", ""),
        ],
        [piece("x", "weather"), piece("y", "weather"), piece("x", None, A), piece("y", None, B)],
        [piece(LIMA.id, "weather", A), piece("y", "weather", B, 1)],
    ],
    ids=["one id", "one id and index", "no id", "no id, in pieces", "names again", "by id", "an old id"],
)
async def test_calls_are_kept_apart_and_get_ids_that_the_history_lacks(pieces):
    history = [*HELLO, ASKED, tool_result(LIMA, "Sun")]
    reply = (await answered(CHAT, Reply([*pieces, openai_chunk("tool_calls")]), messages=history)).unwrap()
    assert [call.arguments["city"] for call in reply.action_requests] == ["A", "B"]
    assert len({"", LIMA.id, *(call.id for call in reply.action_requests)}) == 4


async def test_id_may_arrive_in_pieces():
    pieces = [piece("call_", "weather"), piece("abc", None, A), openai_chunk("tool_calls")]
    assert [call.id for call in (await answered(CHAT, Reply(pieces))).unwrap().action_requests] == [
        "call_abc"
    ]


async def test_content_may_be_a_list_of_parts():
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
        {"type": "text", "text": "Hi"},
    ]
    assert (await answered(CHAT, Reply([openai_chunk("stop", content=parts)]))).unwrap().text == "Hi"


async def test_reasoning_details_are_merged_by_type_and_index():
    text, hidden = (
        {"type": "reasoning.text", "index": 0},
        {"type": "reasoning.encrypted", "index": 0, "data": "ZQ"},
    )
    details = [
        text | {"text": "Let me ", "signature": ""},
        text | {"text": "see"},
        hidden,
        text | {"signature": "s"},
    ]
    chunks = [openai_chunk(reasoning_details=[detail]) for detail in details]
    message = (await answered(CHAT, Reply([*chunks, openai_chunk("stop", content="Hi")]))).unwrap().message
    went_back = (await sent(CHAT, [*HELLO, message, *HELLO])).json["messages"][1]["reasoning_details"]
    assert went_back == [text | {"text": "Let me see", "signature": "s"}, hidden]


@pytest.mark.parametrize(
    ("reason", "status"), [("network_error", "failed"), ("eos", "success"), ("STOP", "success")]
)
async def test_only_a_known_good_ending_is_a_complete_answer(reason, status):
    assert (await answered(CHAT, openai_reply("Half", finish=reason))).status == status


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (
            json_reply(
                {"message": {"detail": [{"loc": ["body", "x"], "msg": "Extra", "input": "mine"}]}}, status=422
            ),
            ": body.x: Extra",
        ),
        (
            json_reply({"error": {"message": "Failed", "metadata": {"raw": "No room"}}}, status=400),
            ": Failed; No room",
        ),
        (Reply([sse({"error": {"message": "Failed", "metadata": {"raw": "No room"}}})]), ": Failed; No room"),
    ],
)
async def test_reason_is_found_wherever_the_vendor_puts_it(reply, reason):
    assert (await answered(CHAT, reply)).error.message.endswith(reason)


def test_base_url_may_hold_an_api_version_and_no_other_query():
    assert ProviderConfig(base_url="http://127.0.0.1:9/a/?api-version=1").base_url.endswith(
        "/a?api-version=1"
    )
    with pytest.raises(ConfigError, match="query"):
        ProviderConfig(base_url="http://127.0.0.1:9/a?api-version=1&key=secret")
