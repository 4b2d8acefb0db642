import anyio
import pytest

from ditto_trio.contracts import Usage
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers import infer
from tests.support.infer import HELLO, sample, scripted

pytestmark = pytest.mark.anyio


async def test_replies_are_played_in_order_until_the_script_runs_out():
    async def echo(request):
        return request.messages[0].content

    provider = ScriptedProvider({"a": 1}, [echo, "!", Usage(total_tokens=2)], usage=Usage(total_tokens=1))
    async with scripted(provider) as runtime:
        first, second, third = [await sample(runtime) for _ in range(3)]
    assert (first.output.text, first.output.usage.total_tokens) == ('{"a": 1}', 1)
    assert (second.output.text, second.output.usage.total_tokens) == ("Hello!", 2)
    assert (third.error.code, [request.messages for request in provider.requests]) == (
        "SCRIPT_EXHAUSTED",
        [HELLO] * 3,
    )


async def test_repeating_script_starts_again():
    async with scripted(ScriptedProvider("a", "b", repeat=True)) as runtime:
        assert [(await sample(runtime)).output.text for _ in range(3)] == ["a", "b", "a"]


async def test_reply_pauses_mid_stream_until_its_event_is_set():
    go_on = anyio.Event()
    provider = ScriptedProvider(["Hel", go_on, lambda _: "lo" if go_on.is_set() else "too soon"])
    async with (
        scripted(provider) as runtime,
        runtime.stream(runtime.invoke, infer.SAMPLE, {"messages": HELLO}) as events,
    ):
        async for event in events:
            if event.kind == "report":
                await anyio.wait_all_tasks_blocked()
                go_on.set()
    assert events.result.output.text == "Hello"
