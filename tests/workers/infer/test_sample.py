import math
from dataclasses import dataclass
from typing import Literal

import anyio
import pytest

from ditto_trio.config import DefaultModel, RuntimeConfig, load_config
from ditto_trio.contracts import ConfigError, Message, ToolCall, Usage, from_json, to_json
from ditto_trio.runtime import Runtime
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers import infer
from tests.support.infer import HELLO, WEATHER, sample, scripted, watch

pytestmark = pytest.mark.anyio

LIMA = ToolCall(id="c1", name="weather", arguments={"city": "Lima"})


@dataclass
class Wind:
    speed_kmh: int


@dataclass
class Forecast:
    sky: Literal["sun", "rain"]
    winds: list[Wind]
    note: str | None = None


def output(finish_reason="stop", role="assistant", **fields):
    return infer.SampleOutput(message=Message(role=role, content="Hi"), finish_reason=finish_reason, **fields)


async def test_reply_is_streamed_and_says_who_answered():
    async with scripted(ScriptedProvider(["Hel", "lo", Usage(total_tokens=3)])) as runtime:
        request = {"messages": [{"role": "user", "content": "Hi"}], "model": {"model": "m"}}
        result, reports = await watch(runtime, infer.SAMPLE, request)
    assert reports == [{"type": "text_delta", "delta": "Hel"}, {"type": "text_delta", "delta": "lo"}]
    assert to_json(result.unwrap()) == {
        "message": {"role": "assistant", "content": "Hello"},
        "finishReason": "stop",
        "usage": {"totalTokens": 3},
        "provider": "script",
        "model": "m",
    }


async def test_provider_that_does_not_stream_gives_one_delta_and_length_is_a_success():
    async with scripted(ScriptedProvider(output("length"))) as runtime:
        result, reports = await watch(runtime, infer.SAMPLE, infer.SampleInput(messages=HELLO))
    assert (result.unwrap().finish_reason, reports) == ("length", [{"type": "text_delta", "delta": "Hi"}])


async def test_action_requests_are_also_in_the_message():
    async with scripted(ScriptedProvider(LIMA)) as runtime:
        reply = (await sample(runtime, actions=[WEATHER], output_schema=Forecast)).unwrap()
    assert (reply.finish_reason, reply.action_requests, reply.value) == ("action_request", (LIMA,), None)
    assert reply.message.metadata == {"actionRequests": [to_json(LIMA)]}


@pytest.mark.parametrize(
    ("reply", "status", "code"),
    [
        (ToolCall(id="c1", name="launch"), "failed", "UNDECLARED_ACTION"),
        ([LIMA, LIMA], "failed", "INVALID_MODEL_OUTPUT"),
        (output("action_request"), "failed", "INVALID_MODEL_OUTPUT"),
        (output(action_requests=(LIMA,)), "failed", "INVALID_MODEL_OUTPUT"),
        (output(role="user"), "failed", "INVALID_MODEL_OUTPUT"),
        (output("done"), "failed", "INVALID_MODEL_OUTPUT"),
        (Usage(total_tokens=-1), "failed", "INVALID_MODEL_OUTPUT"),
        (output("error"), "failed", "MODEL_ERROR"),
        (output("cancelled"), "cancelled", "CANCELLED"),
        (infer.InferError("No.", code="QUOTA"), "failed", "QUOTA"),
    ],
)
async def test_unusable_reply_is_a_result_with_a_code(reply, status, code):
    async with scripted(ScriptedProvider(reply)) as runtime:
        result = await sample(runtime, actions=[WEATHER])
    assert (result.status, result.error.code, result.output) == (status, code, None)


async def test_exception_text_goes_to_the_log_and_not_into_the_result(caplog):
    async with scripted(ScriptedProvider(RuntimeError("hunter2"))) as runtime:
        result = await sample(runtime)
    assert result.error.code == "EXECUTION_FAILED"
    assert "hunter2" not in result.error.message
    assert "hunter2" in caplog.text


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"messages": []}, "messages must not be empty"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ({"generation": {"temperature": 2.5}}, "generation.temperature must be a number from 0 to 2"),
        ({"generation": {"maxTokens": 0}}, "generation.maxTokens"),
        ({"generation": {"stop": [""]}}, "generation.stop"),
        ({"model": {"model": " "}}, "model.model"),
        ({"actions": [WEATHER, WEATHER]}, "'weather' is there twice"),
        (
            {"actions": [{"name": "a", "inputSchema": {}, "target": {"kind": "mcp"}}]},
            "needs server and tool_name",
        ),
        ({"outputSchema": {"type": "thing"}}, "Invalid JSON Schema"),
        ({"outputSchema": "Forecast"}, "outputSchema must be"),
    ],
)
async def test_bad_input_is_named_and_costs_no_call(fields, complaint):
    provider = ScriptedProvider()
    async with scripted(provider) as runtime:
        result = await runtime.invoke(infer.SAMPLE, {"messages": HELLO, **fields})
    assert (result.error.code, provider.requests) == ("INVALID_INPUT", [])
    assert complaint in result.error.message


@pytest.mark.parametrize("wrap", ["{}", "```json\n{}\n```", " ```\r\n{}```\n"])
async def test_dataclass_crosses_the_wire_as_a_schema_and_comes_back_typed(wrap):
    request = infer.SampleInput(messages=HELLO, output_schema=Forecast)
    assert from_json(infer.SampleInput, to_json(request)) == request
    async with scripted(
        ScriptedProvider(wrap.format('{"sky": "sun", "winds": [{"speed_kmh": 9}]}'))
    ) as runtime:
        wire = to_json(await runtime.invoke(infer.SAMPLE, to_json(request)))
    assert from_json(infer.SAMPLE.output, wire).unwrap().value_as(Forecast) == Forecast("sun", [Wind(9)])


@pytest.mark.parametrize(
    ("reply", "code", "complaint"),
    [
        ("It is sunny.", "INVALID_MODEL_OUTPUT", "not JSON"),
        ('{"sky": NaN}', "INVALID_MODEL_OUTPUT", "not JSON"),
        pytest.param("[" * 100_000, "INVALID_MODEL_OUTPUT", "not JSON", id="deep"),
        ({"sky": "sun", "winds": [{"speed_kmh": "9"}]}, "INVALID_MODEL_OUTPUT", "$.winds[0].speed_kmh"),
        (output("length"), "INCOMPLETE_MODEL_OUTPUT", "maxTokens"),
    ],
)
async def test_structured_answer_that_does_not_fit_is_a_clear_failure(reply, code, complaint):
    async with scripted(ScriptedProvider(reply)) as runtime:
        error = (await sample(runtime, output_schema=Forecast)).error
    assert error.code == code
    assert complaint in error.message


async def test_request_beats_worker_which_beats_file_setting_by_setting(tmp_path):
    (tmp_path / "ditto.yaml").write_text("workers: {infer: {generation: {temperature: 1, topK: 1, seed: 1}}}")
    provider, config = ScriptedProvider("Hi"), load_config(tmp_path / "ditto.yaml", env={})
    async with scripted(
        provider, config, generation=infer.GenerationConfig(top_k=2, temperature=2)
    ) as runtime:
        await sample(runtime, generation=infer.GenerationConfig(temperature=0))
    assert provider.requests[0].generation == infer.GenerationConfig(temperature=0, top_k=2, seed=1)


@pytest.mark.parametrize(
    ("asked", "worker", "configured", "expected"),
    [("a", "b", "c", ("a", None)), (None, "b", "c", ("b", None)), (None, None, "c", ("c", "big"))],
)
async def test_provider_is_chosen_by_request_then_worker_then_configuration(
    asked, worker, configured, expected
):
    async with Runtime(
        config=RuntimeConfig(model=DefaultModel(configured, "big")),
        providers={name: ScriptedProvider(name) for name in "abc"},
        workers=[infer.create_infer_worker(default_provider=worker)],
    ) as runtime:
        reply = (await sample(runtime, model=infer.ModelConfig(provider=asked))).unwrap()
    assert (reply.text, reply.model) == expected


@pytest.mark.parametrize(
    ("names", "asked", "advice"),
    [
        ("", None, "DITTO_SHARED_PROVIDERS"),
        ("ab", None, "Choose one of a, b"),
        ("a", "z", "The worker has a"),
    ],
)
async def test_missing_provider_says_what_to_do(names, asked, advice):
    providers = {name: ScriptedProvider() for name in names}
    async with Runtime(providers=providers, workers=[infer.create_infer_worker()]) as runtime:
        error = (await sample(runtime, model=infer.ModelConfig(provider=asked))).error
    assert error.code == "PROVIDER_NOT_FOUND"
    assert advice in error.message


async def test_own_deadline_is_a_result_but_the_callers_cancellation_is_not():
    async with scripted(ScriptedProvider(math.inf), timeout=0.01) as runtime:
        result = await sample(runtime)
    assert (result.status, result.error.code) == ("timeout", "TIMEOUT")

    scope = anyio.CancelScope()
    async with scripted(ScriptedProvider([lambda _: scope.cancel(), math.inf])) as runtime:
        with scope:
            await sample(runtime)
    assert scope.cancelled_caught


def test_wrong_worker_option_is_refused_at_once():
    with pytest.raises(ConfigError, match="timeout"):
        infer.create_infer_worker(timeout=0)
    with pytest.raises(ConfigError, match="budget"):
        infer.TokenBudget(0)
