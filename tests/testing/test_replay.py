import json
from pathlib import Path

import pytest

from ditto_trio.contracts import ConfigError, Media, Message, ToolCall, to_json
from ditto_trio.testing import ReplayProvider, ScriptedProvider
from ditto_trio.workers import infer
from tests.support.infer import HELLO, WEATHER, sample, scripted, tool_result, watch
from tests.support.model_server import API_KEY, openai_reply, serve

pytestmark = pytest.mark.anyio

FIXTURE = Path(__file__).with_name("fixtures") / "recording-v1.json"


async def talk(provider, *messages):
    async with scripted(provider) as runtime:
        request = infer.SampleInput(messages=messages or HELLO, actions=[WEATHER])
        result, reports = await watch(runtime, infer.SAMPLE, request)
    return result.output or result.error, [report["delta"] for report in reports]


async def test_real_calls_are_played_again_with_no_server_and_no_key(tmp_path, monkeypatch):
    path = tmp_path / "new" / "calls.json"
    async with serve(openai_reply("Hel", "lo", calls=[("c1", "weather", {"city": "Lima"})])) as server:
        monkeypatch.setenv("GROQ_BASE_URL", server.origin)
        monkeypatch.setenv("GROQ_API_KEY", API_KEY)
        real = await talk(ReplayProvider(path, record="groq:m"))
    monkeypatch.delenv("GROQ_API_KEY")
    assert await talk(ReplayProvider(path)) == await talk(ReplayProvider(path, record="groq:m")) == real
    assert (real[1], len(server.requests)) == (["Hel", "lo"], 1)


async def test_no_secret_and_no_image_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "tok-12345678")
    picture = Media(data=b"picture", media_type="image/png")
    content = ["Use tok-12345678 and hunter2", picture, Media(url="https://pictures.invalid/a?sig=signed")]
    script = ScriptedProvider(["It is tok-1234", "5678"])
    provider = ReplayProvider(tmp_path / "calls.json", record=script, secrets=["hunter2"])
    async with scripted(provider) as runtime:
        model = infer.ModelConfig(provider_options={"user": "option"})
        await sample(runtime, [Message(role="user", content=content)], model=model, metadata={"a": "private"})
    text = (tmp_path / "calls.json").read_text()
    assert [
        word for word in ("1234", "hunter2", "signed", "option", "private", picture["data"]) if word in text
    ] == []


async def test_requests_match_in_any_order_whatever_their_call_ids_and_repeats_play_in_turn(tmp_path):
    def after(id):
        call = ToolCall(id=id, name="weather")
        return Message(
            role="assistant", content="", metadata={"actionRequests": [to_json(call)]}
        ), tool_result(call, "Sun")

    recorder = ReplayProvider(tmp_path / "calls.json", record=ScriptedProvider("one", "two", "sunny"))
    for messages in (HELLO, HELLO, after("a")):
        await talk(recorder, *messages)
    player = ReplayProvider(tmp_path / "calls.json")
    assert [(await talk(player, *m))[0].text for m in (after("b"), HELLO, HELLO, HELLO)] == [
        "sunny",
        "one",
        "two",
        "two",
    ]


async def test_format_1_plays_and_a_miss_shows_the_difference():
    assert (await talk(ReplayProvider(FIXTURE)))[0].text == "Hi there"
    error, _ = await talk(ReplayProvider(FIXTURE), Message(role="user", content="Help"))
    assert (error.code, "Hello" in error.message, "Help" in error.message) == ("NOT_RECORDED", True, True)


async def test_file_with_a_byte_order_mark_and_crlf_plays_the_same(tmp_path):
    (tmp_path / "calls.json").write_bytes(b"\xef\xbb\xbf" + FIXTURE.read_bytes().replace(b"\n", b"\r\n"))
    assert await talk(ReplayProvider(tmp_path / "calls.json")) == await talk(ReplayProvider(FIXTURE))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "Pass record="),
        ("{", "not JSON"),
        ("[]", "not a recording"),
        ('{"version": 2}', "Upgrade"),
        (json.dumps({"version": 1, "calls": [{"request": {}, "deltas": []}]}), "lacks 'reply'"),
    ],
)
def test_unusable_file_is_refused_with_the_cause(tmp_path, text, complaint):
    if text is not None:
        (tmp_path / "calls.json").write_text(text)
    with pytest.raises(ConfigError, match=complaint):
        ReplayProvider(tmp_path / "calls.json")
