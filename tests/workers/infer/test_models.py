"""Model strings, fallback, rate limits, cost, and SAMPLE without a worker."""

import math
import sys
from datetime import date

import anyio
import pytest
import trio.testing
from pydantic import BaseModel, field_validator

from ditto_trio.adapters.otel._genai import operation_of
from ditto_trio.config import SandboxPolicy
from ditto_trio.contracts import ConfigError, Message, MissingExtraError, ToolCall, Usage, to_json
from ditto_trio.runtime import Graph, RunRecord, Runtime
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers import infer
from ditto_trio.workers.infer import _cost
from ditto_trio.workers.infer._providers._pace import wait_for_turn
from tests.support.infer import HELLO, WEATHER, answered, sample, scripted, text_reply, tool_result
from tests.support.model_server import API_KEY, HANG, Reply, json_reply, openai_reply, serve

pytestmark = pytest.mark.anyio

DOWN = infer.InferError("Down.", code="PROVIDER_UNREACHABLE", retryable=True)
BEARER = ("authorization", f"Bearer {API_KEY}")


async def ask(models, network=None, record=None, **fields):
    """Run SAMPLE as a step with no worker."""
    request = infer.SampleInput(**{"messages": HELLO, "model": models.choice, **fields})
    graph = Graph("ask").node("sample", infer.SAMPLE, [], lambda *_: request, handler=models.sample)
    sandbox = SandboxPolicy(network=models.origins if network is None else network)
    async with Runtime(sandbox=sandbox) as runtime:
        return (await runtime.run(graph, None, record=record))["sample"]


async def ignore(delta):
    pass


def groq(server, **settings):
    return infer.HttpProvider(
        "groq:m", env={"GROQ_BASE_URL": server.origin, "GROQ_API_KEY": API_KEY}, **settings
    )


@pytest.mark.parametrize(
    ("vendor", "variable", "path", "target", "header"),
    [
        ("openai", "OPENAI_BASE_URL", "/v1", "/v1/responses", BEARER),
        ("anthropic", "ANTHROPIC_BASE_URL", "", "/v1/messages", ("x-api-key", API_KEY)),
        ("anthropic", "ANTHROPIC_BASE_URL", "/v1/", "/v1/messages", ("x-api-key", API_KEY)),
        (
            "gemini",
            "GOOGLE_GEMINI_BASE_URL",
            "",
            "/v1beta/models/m%3A1:streamGenerateContent?alt=sse",
            ("x-goog-api-key", API_KEY),
        ),
        (
            "azure",
            "AZURE_OPENAI_ENDPOINT",
            "/",
            "/openai/deployments/m%3A1/chat/completions?api-version=7",
            ("api-key", API_KEY),
        ),
        (
            "azure",
            "AZURE_OPENAI_ENDPOINT",
            "/openai/v1/",
            "/openai/v1/chat/completions",
            ("api-key", API_KEY),
        ),
        ("ollama", "OLLAMA_HOST", "", "/v1/chat/completions", BEARER),
        ("vllm", "VLLM_BASE_URL", "/v1", "/v1/chat/completions", BEARER),
        ("deepseek", "DEEPSEEK_BASE_URL", "", "/chat/completions", BEARER),
        ("openrouter", "OPENROUTER_BASE_URL", "/api/v1", "/api/v1/chat/completions", BEARER),
        ("mistral", "MISTRAL_BASE_URL", "", "/v1/chat/completions", BEARER),
        ("groq", "GROQ_BASE_URL", "", "/openai/v1/chat/completions", BEARER),
    ],
)
async def test_model_string_reads_the_vendors_usual_variables(vendor, variable, path, target, header):
    key = "AZURE_OPENAI_API_KEY" if vendor == "azure" else f"{vendor.upper()}_API_KEY"
    async with serve(text_reply({"openai": "openai-responses"}.get(vendor, vendor), "Hi")) as server:
        env = {variable: server.origin + path, key: f"{API_KEY}\n", "OPENAI_API_VERSION": "7"}
        models = infer.Models(f"{vendor}:m:1", env=env)
        assert models.origins == (server.origin,)
        reply = (await ask(models)).unwrap()
    assert (reply.text, reply.vendor, reply.requested_model, reply.model) == ("Hi", vendor, "m:1", "fake-1")
    assert (server.requests[0].target, server.requests[0].headers[header[0]]) == (target, header[1])


@pytest.mark.parametrize(
    ("model", "env", "complaint"),
    [
        ("openai:m", {"OPENAI_API_KEY": " "}, "Set OPENAI_API_KEY"),
        (["ollama:m", "gemini:m"], {}, "GOOGLE_API_KEY or GEMINI_API_KEY"),
        ("azure:m", {"AZURE_OPENAI_API_KEY": "k"}, "AZURE_OPENAI_ENDPOINT must be a URL"),
        ("gpt-5", {}, "vendor:model"),
        ("opnai:m", {}, "no vendor or configured provider 'opnai'"),
        ([], {}, "empty"),
        (ScriptedProvider, {}, "provider object"),
        (None, {}, "No model provider is set up"),
    ],
)
def test_model_that_cannot_work_is_refused_at_once(model, env, complaint):
    with pytest.raises(ConfigError, match=complaint):
        infer.Models(model, env=env)


@pytest.mark.parametrize(("model", "asked"), [(None, "fake-1"), ("fake", "fake-1"), ("fake:other", "other")])
async def test_configured_provider_can_be_named_and_the_sandbox_rules_it(model, asked):
    async with serve(openai_reply("Hi")) as server:
        models = infer.Models(model, config=server.config(), env={})
        assert (await ask(models, network=[])).error.code == "PERMISSION_DENIED"
        assert (await ask(models)).unwrap().provider == "fake"
    assert [request.json["model"] for request in server.requests] == [asked]


async def test_connection_is_kept_only_inside_the_block():
    async with serve(openai_reply("Hi")) as server:
        models = infer.Models(groq(server))
        await ask(models)
        await server.until(lambda: server.open_connections == 0)
        async with models:
            await ask(models)
            await ask(models)
        await server.until(lambda: server.open_connections == 0)
    assert server.connections == 2


async def test_next_model_answers_when_one_fails_before_any_output():
    async with serve(json_reply({}, status=503)) as broken, serve(openai_reply("Hi")) as working:
        refusing = ScriptedProvider(infer.InferError("No.", usage=Usage(input_tokens=3, output_tokens=0)))
        models = infer.Models(
            [groq(broken, max_retries=0), refusing, groq(working, name="spare", model="small")]
        )
        model = infer.ModelConfig(provider="groq", model="m", provider_options={"only_first": 1})
        reply = (await ask(models, model=model)).unwrap()
    assert (reply.provider, reply.requested_model, reply.usage.total_tokens) == ("spare", "small", 18)
    assert ("only_first" in broken.requests[0].json, "only_first" in working.requests[0].json) == (
        True,
        False,
    )


async def test_busy_vendor_is_waited_for_only_when_it_is_last_in_the_list():
    busy = json_reply({}, status=429, headers={"retry-after": "0"})
    async with serve(busy, busy, openai_reply("Hi")) as server:
        (await ask(infer.Models(["vllm:a", "vllm:b"], env={"VLLM_BASE_URL": server.url}))).unwrap()
    assert [request.json["model"] for request in server.requests] == ["a", "b", "b"]


async def test_no_other_model_is_asked_after_output_or_a_cancel():
    spare, scope = ScriptedProvider("Spare"), anyio.CancelScope()
    assert (await ask(infer.Models([ScriptedProvider(["Half", DOWN]), spare]))).error.message == "Down."
    with scope:
        await ask(infer.Models([ScriptedProvider([lambda _: scope.cancel(), math.inf]), spare]))
    assert spare.requests == []


async def test_when_every_model_fails_each_reason_is_given():
    error = (await ask(infer.Models([ScriptedProvider(DOWN), ScriptedProvider(KeyError("hunter2"))]))).error
    assert ("Down." in error.message, "KeyError" in error.message, "hunter2" in error.message) == (
        True,
        True,
        False,
    )


async def test_rate_limit_is_shared_by_all_who_call_a_provider():
    async with serve(openai_reply("Hi")) as server:
        await ask(infer.Models(groq(server)))  # so that loading the prices is not timed
        began = anyio.current_time()
        for _ in range(3):
            await groq(server, requests_per_minute=1200).invoke(infer.SampleInput(messages=HELLO), ignore)
    assert anyio.current_time() - began >= 0.099


def test_waiting_requests_go_first_come_first_served_and_a_cancelled_one_uses_no_turn():
    turns = []

    async def wait(name, patience):
        with trio.move_on_after(patience):
            await wait_for_turn("account", 6)
            turns.append((name, trio.current_time()))

    async def main():
        async with trio.open_nursery() as nursery:
            for name, patience in [("a", 99), ("impatient", 5), ("b", 99), ("queued", 5), ("c", 99)]:
                nursery.start_soon(wait, name, patience)
                await trio.testing.wait_all_tasks_blocked()

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert turns == [("a", 0), ("b", 10), ("c", 20)]


async def test_cost_comes_from_the_price_list_or_from_the_vendor():
    usage = {
        "prompt_tokens": 2000,
        "completion_tokens": 1000,
        "prompt_tokens_details": {"cached_tokens": 1000},
    }

    def whole(**more):
        return json_reply({"choices": [{"message": {"content": "Hi"}}], "usage": usage | more})

    async with serve(whole(), whole(), whole(cost=0.5)) as server:
        listed, unlisted, billed = [
            (await ask(infer.Models(groq(server, dialect="openai", model=model)))).unwrap()
            for model in ("gpt-4o-2024-08-06", "no-such-model", "gpt-4o")
        ]
    assert listed.usage.cost == pytest.approx((1000 * 2.5 + 1000 * 1.25 + 1000 * 10) / 1e6)
    assert (await infer.cost_of(unlisted), await infer.cost_of(billed)) == (None, 0.5)


async def test_cost_of_any_reply_is_looked_up_by_name_and_needs_the_extra(monkeypatch):
    provider = ScriptedProvider("Hi", usage=Usage(input_tokens=10**6, output_tokens=0))
    reply = (await ask(infer.Models("own:gpt-4o-2024-08-06", providers={"own": provider}))).unwrap()
    assert await infer.cost_of(reply) == 2.5
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    _cost._load.cache_clear()
    try:
        with pytest.raises(MissingExtraError, match=r"ditto-trio\[cost\]"):
            await infer.cost_of(reply)
    finally:
        _cost._load.cache_clear()


async def test_calls_own_timeout_goes_over_the_workers_either_way():
    async with scripted(ScriptedProvider([0.05, "Late"], math.inf), timeout=0.01) as runtime:
        request = to_json(infer.SampleInput(messages=HELLO, timeout=math.inf))
        assert (await runtime.invoke(infer.SAMPLE, request)).unwrap().text == "Late"
    async with serve(Reply([HANG])) as server:
        assert (await ask(infer.Models(groq(server)), timeout=0.05)).status == "timeout"


async def test_providers_timeout_error_is_a_timeout():
    assert (await ask(infer.Models(ScriptedProvider(TimeoutError())))).status == "timeout"


async def test_kept_slips_are_calls_with_words_for_the_model():
    calls = [("a", "multi.use", {}), ("a", "weather", '{"city": '), ("b", "weather", {"city": "Lima"})]
    reply = (await answered("openai-compatible", openai_reply(calls=calls), keep_slips=True)).unwrap()
    assert reply.action_requests[0].name == "multi_use"  # or the history would be refused
    unknown, broken, right = [reply.slips.get(call.id) for call in reply.action_requests]
    assert ("The tools are: weather" in unknown, "not a valid JSON object" in broken, right) == (
        True,
        True,
        None,
    )


async def test_with_kept_slips_any_providers_ids_are_made_unique():
    call = ToolCall(id="1", name="weather", arguments="{")
    history = [*HELLO, tool_result(call, "Sun")]
    reply = (
        await ask(infer.Models(ScriptedProvider(call)), messages=history, actions=[WEATHER], keep_slips=True)
    ).unwrap()
    assert list(reply.slips) == [reply.action_requests[0].id] != ["1"]


@pytest.mark.parametrize(
    ("reply", "fields"),
    [
        (openai_reply("Not JSON"), {"output_schema": int}),
        (openai_reply(calls=[("a", "launch", {})]), {}),
        (openai_reply(calls=[("a", "weather", "{")]), {}),
        (openai_reply(finish="content_filter"), {}),
    ],
)
async def test_rejected_reply_keeps_its_usage(reply, fields):
    assert (await answered("openai-compatible", reply, **fields)).error.usage.total_tokens == 15


async def test_typed_answer_takes_whatever_is_valid():
    class Trip(BaseModel):
        day: date
        nights: int

        @field_validator("day", mode="before")
        @classmethod
        def trimmed(cls, value):
            return value.strip() if isinstance(value, str) else value

    wanted = Trip(day=date(2030, 1, 2), nights=5)
    async with scripted(ScriptedProvider('{"day": " 2030-01-02", "nights": 5.0}', wanted)) as runtime:
        for _ in range(2):
            assert (await sample(runtime, output_schema=Trip)).unwrap().value_as(Trip) == wanted


async def test_half_a_character_in_a_prompt_or_a_reply_is_replaced():
    provider = ScriptedProvider("cut \ud83d", repeat=True)
    async with scripted(provider) as runtime:
        typed = await sample(runtime, [Message(role="user", content="cut \ud83d")])
        await runtime.invoke(infer.SAMPLE, {"messages": [{"role": "user", "content": "cut \ud83d"}]})
    assert {typed.unwrap().text, *(request.messages[0].content for request in provider.requests)} == {
        "cut \ufffd"
    }


async def test_failed_assert_in_a_script_reaches_the_test():
    def check(request):
        assert request.messages[0].content == "Goodbye"

    with pytest.raises(AssertionError, match="Goodbye"):
        await ask(infer.Models([ScriptedProvider(check), ScriptedProvider("Spare")]))


async def test_span_names_the_conventions_provider_and_the_model_that_was_asked_for():
    record = RunRecord()
    async with serve(text_reply("gemini", "Hi")) as server:
        models = infer.Models(
            "gemini:latest", env={"GOOGLE_GEMINI_BASE_URL": server.origin, "GEMINI_API_KEY": "k"}
        )
        await ask(models, record=record, model=None)
    attributes = operation_of(record.graphs[0].steps["sample"]).attributes
    names = [attributes[f"gen_ai.{name}"] for name in ("provider.name", "request.model", "response.model")]
    assert names == ["gcp.gemini", "latest", "fake-1"]
