import email.utils
import itertools
import time

import anyio
import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ditto_trio._support import retrying
from ditto_trio.config import ProviderConfig, RuntimeConfig, SandboxPolicy
from ditto_trio.runtime import Runtime
from ditto_trio.workers import infer
from ditto_trio.workers.infer._providers import _endpoint, _sse
from ditto_trio.workers.infer._providers._sse import EventParser
from tests.support.infer import (
    ALL_KINDS,
    HELLO,
    KINDS,
    anthropic_event,
    sample,
    served,
    text_reply,
    unfinished,
    watch,
)
from tests.support.model_server import (
    API_KEY,
    DROP,
    HANG,
    Reply,
    json_reply,
    openai_chunk,
    openai_reply,
    serve,
    sse,
)
from tests.support.programs import free_port

pytestmark = pytest.mark.anyio

AWKWARD = "a\u2028b\x85 😀é"


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(retrying, "FIRST_BACKOFF", 0.001)


def busy(retry_after=None, status=429):
    headers = {"retry-after": retry_after} if retry_after else None
    return json_reply({"error": {"message": "Slow down"}}, status=status, headers=headers)


async def outcome(*replies, **options):
    async with served(*replies, **options) as (runtime, server):
        result = await sample(runtime)
    return result, server


@given(cuts=st.sets(st.integers(1, 90)), newline=st.sampled_from(["\n", "\r\n", "\r"]))
def test_every_chunking_gives_the_same_events(cuts, newline):
    text = f"\ufeffdata: {AWKWARD}\n\n: comment\n\nevent: x\ndata:one\ndata:  two\n\n\ndata: cut off\n"
    data, parser = text.replace("\n", newline).encode(), EventParser()
    chunks = [data[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    assert [event for chunk in chunks if chunk for event in parser.feed(chunk)] == [AWKWARD, "one\n two"]


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_reply_sent_byte_by_byte_is_the_same_reply(kind):
    data = "".join(text_reply(kind, AWKWARD).pieces).replace("\r\n", "\n").replace("\n", "\r\n").encode()
    result, _ = await outcome(Reply(data[n : n + 1] for n in range(len(data))), kind=kind)
    assert result.unwrap().text == AWKWARD


async def test_character_split_between_two_events_is_whole_in_the_reply():
    halves = [sse('{"choices": [{"delta": {"content": "\\%s"}}]}' % half) for half in ("ud83d", "ude00")]  # noqa: UP031
    assert (await outcome(Reply([*halves, sse("[DONE]")])))[0].unwrap().text == "😀"


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("ending", [[], [DROP], ['data: {"half']])
async def test_stream_that_ends_early_is_incomplete_and_is_not_repeated(kind, ending):
    result, server = await outcome(
        Reply(unfinished(kind, "Hel") + ending), kind=kind, provider={"max_retries": 2}
    )
    assert (result.error.code, result.output, len(server.requests)) == ("INCOMPLETE_MODEL_OUTPUT", None, 1)


async def test_server_that_lingers_after_the_end_marker_does_not_hold_the_call():
    assert (await outcome(Reply([*openai_reply("Hi").pieces, HANG])))[0].unwrap().text == "Hi"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "reply",
    [
        Reply([sse("not json")]),
        Reply([sse([1])]),
        Reply([sse("[" * 100_000)]),
        Reply([sse({"type": "content_block_delta", "choices": [7], "candidates": "x"})]),
        Reply(["<h1>Welcome</h1>"], headers={"content-type": "text/html"}),
    ],
)
async def test_malformed_reply_is_a_failed_result(kind, reply):
    assert (await outcome(reply, kind=kind))[0].error.code == "INVALID_MODEL_OUTPUT"


@pytest.mark.parametrize("event", [openai_chunk("stop", content=5), sse({"usage": {"total_tokens": "many"}})])
async def test_value_of_the_wrong_type_is_a_failed_result(event):
    assert (await outcome(Reply([event, sse("[DONE]")])))[0].error.code == "INVALID_MODEL_OUTPUT"


@pytest.mark.parametrize(
    ("piece", "media_type"),
    [
        ("x" * 60_000, "text/event-stream"),
        (openai_chunk(content="x" * 60_000), "text/event-stream"),
        (" " * 60_000, "application/json"),
    ],
    ids=["one line", "events", "body"],
)
async def test_endless_reply_is_cut_off(piece, media_type, monkeypatch):
    monkeypatch.setattr(_endpoint, "MAX_STREAM_BYTES", 2_000_000)
    monkeypatch.setattr(_endpoint, "MAX_BODY_BYTES", 2_000_000)
    monkeypatch.setattr(_sse, "MAX_EVENT_BYTES", 1_000_000)
    async with served(Reply(itertools.repeat(piece), headers={"content-type": media_type})) as (
        runtime,
        server,
    ):
        assert (await sample(runtime)).error.code == "RESPONSE_TOO_LARGE"
        await server.requests[0].abandoned.wait()


async def test_silence_and_total_time_have_separate_limits():
    silent, _ = await outcome(Reply([": hello\n\n", HANG]), provider={"idle_timeout": 0.05})
    assert (silent.error.code, "idleTimeoutMs" in silent.error.message) == ("PROVIDER_IDLE_TIMEOUT", True)
    chatty, _ = await outcome(Reply(itertools.cycle([": hello\n\n", 0.01])), timeout=0.2)
    assert (chatty.status, chatty.error.code) == ("timeout", "TIMEOUT")


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_leaving_mid_token_closes_the_connection_and_usage_is_not_zero(kind):
    budget = infer.TokenBudget(100_000)
    async with served(Reply([*unfinished(kind, "Hel"), HANG]), kind=kind, budget=budget) as (runtime, server):
        async with runtime.stream(runtime.invoke, infer.SAMPLE, infer.SampleInput(messages=HELLO)) as events:
            async for event in events:
                if event.kind == "report":
                    break
        await server.requests[0].abandoned.wait()
    assert budget.spent > 4096


async def test_calls_work_after_hundreds_were_cancelled():
    async with served(Reply([HANG])) as (runtime, server):
        async with anyio.create_task_group() as group:
            for _ in range(200):
                group.start_soon(sample, runtime)
            await server.until(lambda: len(server.requests) >= 20)
            group.cancel_scope.cancel()
        server.replies = [openai_reply("Hi")]
        assert (await sample(runtime)).unwrap().text == "Hi"


async def test_closing_the_runtime_closes_its_connections():
    async with serve(openai_reply("Hi")) as server:
        async with Runtime(config=server.config(), workers=[infer.create_infer_worker()]) as runtime:
            await sample(runtime)
        await server.until(lambda: server.open_connections == 0)


@pytest.mark.parametrize(
    "trouble",
    [
        busy(),
        busy("soon", 503),
        Reply([DROP]),
        Reply([anthropic_event("error", error={"type": "overloaded_error"})]),
    ],
)
async def test_trouble_before_any_output_is_retried_and_streamed_once(trouble):
    replies = [trouble, trouble, text_reply("anthropic", "Hi")]
    async with served(*replies, kind="anthropic", provider={"max_retries": 2}) as (runtime, _):
        result, reports = await watch(runtime, infer.SAMPLE, infer.SampleInput(messages=HELLO))
    assert (result.unwrap().text, len(reports)) == ("Hi", 1)


@pytest.mark.parametrize(("status", "requests"), [(429, 3), (500, 3), (400, 1), (401, 1)])
async def test_retries_are_bounded_and_only_for_passing_trouble(status, requests):
    result, server = await outcome(busy(status=status), provider={"max_retries": 2})
    assert (result.error.code, result.error.retryable) == ("PROVIDER_HTTP_ERROR", requests > 1)
    assert (result.error.message, len(server.requests)) == (
        f"Provider fake answered HTTP {status}: Slow down",
        requests,
    )


async def test_retry_after_is_waited_for():
    times = []

    def reply(_):
        times.append(anyio.current_time())
        return busy("0.2") if len(times) == 1 else openai_reply("Hi")

    result, _ = await outcome(reply, provider={"max_retries": 1})
    assert (result.status, times[1] - times[0] >= 0.2) == ("success", True)


@pytest.mark.parametrize(("ahead", "requests"), [(3600, 1), (-3600, 2)])
async def test_retry_after_past_the_deadline_fails_at_once_as_seconds_or_a_date(ahead, requests):
    for header in (str(max(ahead, 0)), email.utils.formatdate(time.time() + ahead, usegmt=True)):
        result, server = await outcome(busy(header), provider={"max_retries": 1})
        assert (result.error.code, len(server.requests)) == ("PROVIDER_HTTP_ERROR", requests)


async def test_wait_for_a_retry_can_be_cancelled(caplog):
    caplog.set_level("INFO", "ditto_trio.infer")
    async with (
        served(busy("600"), provider={"max_retries": 1}, timeout=3600) as (runtime, server),
        anyio.create_task_group() as group,
    ):
        group.start_soon(sample, runtime)
        while "Trying again in 600.0 s" not in caplog.text:  # noqa: ASYNC110
            await anyio.sleep(0.01)
        group.cancel_scope.cancel()
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        json_reply({"error": {"message": f"Bad key {API_KEY}"}}, status=401),
        json_reply([{"error": {"code": 400, "message": f"Bad key {API_KEY}"}}], status=400),
        Reply([f"Bad key\n{API_KEY}"], 403, {"content-type": "text/plain"}),
        Reply([sse({"error": f"Bad key {API_KEY}"})]),
    ],
)
async def test_error_gives_the_vendors_reason_but_never_the_key(reply):
    assert (await outcome(reply))[0].error.message.endswith(": Bad key [key]")


async def test_endless_error_body_still_gives_the_status():
    assert "HTTP 502." in (await outcome(Reply(itertools.repeat("x" * 9999), 502)))[0].error.message


async def test_redirect_is_refused():
    result, server = await outcome(
        Reply(status=307, headers={"location": "/v2"}), provider={"max_retries": 2}
    )
    assert ("redirect" in result.error.message, len(server.requests)) == (True, 1)


async def test_server_that_is_not_running_is_named(caplog):
    caplog.set_level("INFO", "ditto_trio.infer")
    origin = f"http://127.0.0.1:{free_port()}"
    config = RuntimeConfig(
        providers={"local": ProviderConfig(base_url=origin, model="m")},
        sandbox=SandboxPolicy(network=[origin]),
    )
    async with Runtime(config=config, workers=[infer.create_infer_worker()]) as runtime:
        error = (await sample(runtime)).error
    assert (error.code, origin in error.message, caplog.text.count("Trying again")) == (
        "PROVIDER_UNREACHABLE",
        True,
        2,
    )


async def test_origin_must_be_allowed_and_a_request_cannot_name_another():
    async with serve(openai_reply("Hi")) as server:
        workers = [infer.create_infer_worker()]
        async with Runtime(config=server.config(), sandbox=SandboxPolicy(), workers=workers) as runtime:
            denied = await sample(runtime)
            moved = await sample(runtime, model=infer.ModelConfig(endpoint=f"{server.origin}/v2"))
    assert (denied.error.code, moved.error.code, server.requests) == (
        "PERMISSION_DENIED",
        "ENDPOINT_MISMATCH",
        [],
    )
    assert "DITTO_SHARED_SANDBOX_ALLOW_NETWORK" in denied.error.message


async def test_own_httpx_client_is_used_and_left_open():
    async with httpx.AsyncClient(headers={"x-team": "blue"}, verify=False, trust_env=False) as client:
        result, server = await outcome(openai_reply("Hi"), http_client=client)
        assert (result.unwrap().text, server.requests[0].headers["x-team"], client.is_closed) == (
            "Hi",
            "blue",
            False,
        )
