import asyncio
import itertools
import json
import math
import threading
from contextlib import suppress
from functools import partial

import anyio
import pytest

from ditto_trio import (
    RunStoppedError,
    Runtime,
    StopSignal,
    create_infer_worker,
    create_interaction_worker,
)
from ditto_trio.flows import Conversation, run_react_flow
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.interaction import tool
from tests.support.flows import agent_runtime, call, contents, statuses
from tests.support.infer import KINDS, text_reply, unfinished
from tests.support.model_server import HANG, Reply, serve

pytestmark = pytest.mark.anyio

WAYS = ["scope", "native", "signal", "graceful signal", "shutdown"]


class Scene:
    """Three turns and five calls on a worker with two slots. It notes what model and tools really do."""

    def __init__(self):
        self.history, self.signal, self.scope = Conversation(), StopSignal(), anyio.CancelScope()
        self.began, self.ended, self.said, self.running = set(), set(), [], 0

        @tool
        async def work(id: str, pauses: int) -> str:
            self.began.add(id)
            self.running += 1
            try:
                for _ in range(pauses):
                    await anyio.lowlevel.checkpoint()
            finally:
                self.running -= 1
            self.ended.add(id)
            return f"did {id}"

        def speak(text):
            return [text, lambda _: self.said.append(text)]

        def calls(**pauses):
            return [call(id, "work", id=id, pauses=count) for id, count in pauses.items()]

        model = ScriptedProvider(
            [speak("A"), speak("B"), calls(a=9, b=0, c=4)],
            [speak("C"), calls(d=2, e=5)],
            [speak("D"), speak("E")],
        )
        self.runtime = agent_runtime(model, [work], concurrency=2)
        self.flow = partial(
            run_react_flow, self.runtime, "Go", tools=[work], history=self.history, signal=self.signal
        )

    async def run(self, work):
        with self.scope, suppress(RunStoppedError, asyncio.CancelledError):
            self.task = asyncio.current_task() if is_asyncio() else None
            await work()

    async def interrupt(self, way):
        if way == "scope":
            self.scope.cancel()
        elif way == "native":
            self.task.cancel()
        elif way == "shutdown":
            await self.runtime.close(timeout=0)
        else:
            self.signal.stop(grace=0 if way == "signal" else math.inf)

    def check(self):
        """Hold the history against what happened, and give the statuses that it has."""
        assert self.running == 0
        found = statuses(self.history)
        assert self.began <= found.keys()
        for id, status in found.items():
            assert status == (
                "success" if id in self.ended else "cancelled" if id in self.began else "not_started"
            )
        assert {f"did {id}" for id in self.ended} <= set(contents(self.history))
        replies = [message for message in self.history.messages if message.role == "assistant"]
        assert "".join(reply.content for reply in replies).startswith("".join(self.said))
        for reply in replies:
            assert reply.metadata or reply.content == "DE"
        assert Conversation.from_json(json.loads(json.dumps(self.history.to_json()))) == self.history
        return {*found.values(), *(key for reply in replies for key in reply.metadata or ())}


def is_asyncio():
    return anyio.get_cancelled_exc_class() is asyncio.CancelledError


def cases(ways):
    return [
        (backend, way)
        for backend in ("trio", "asyncio")
        for way in ways
        if (backend, way) != ("trio", "native")
    ]


@pytest.mark.parametrize(("anyio_backend", "way"), cases([*WAYS, "leaving"]))
async def test_the_history_is_true_after_an_interruption_at_every_event(way):
    async def interrupt_at(point):
        scene, seen = Scene(), []

        async def watch():
            async with scene.runtime.stream(scene.flow, buffer=1) as events:
                async for event in events:
                    seen.append(event)
                    if len(seen) == point and way == "leaving":
                        break
                    if len(seen) == point:
                        await scene.interrupt(way)

        async with scene.runtime, anyio.create_task_group() as group:
            group.start_soon(scene.run, watch)
        return scene.check()

    # The starts and ends of replies, their pieces, and the starts and ends of calls.
    events = 3 * 2 + 5 + 5 * 2
    found = set().union(*[await interrupt_at(point) for point in range(1, events + 1)])
    assert found >= {"success", "not_started"}
    assert ("interrupted" in found) == (way != "graceful signal")


@pytest.mark.parametrize(("anyio_backend", "way"), cases(WAYS))
async def test_the_history_is_true_after_an_interruption_at_every_turn_of_the_event_loop(way):
    found = set()
    for point in itertools.count(2):
        scene = Scene()
        async with scene.runtime, anyio.create_task_group() as group:
            group.start_soon(scene.run, scene.flow)
            for _ in range(point):
                await anyio.lowlevel.checkpoint()
            await scene.interrupt(way)
        found |= scene.check()
        if contents(scene.history)[-1:] == ["DE"]:
            break
    abrupt = set() if way == "graceful signal" else {"cancelled", "interrupted"}
    assert found == {"success", "not_started", "actionRequests", *abrupt}


async def test_a_booking_that_finished_before_the_user_cut_in_is_shown_to_the_model():
    stop, booked = StopSignal(), anyio.Event()

    @tool
    async def book() -> str:
        booked.set()
        return "Table 4 is booked."

    @tool
    async def search() -> None:
        await booked.wait()
        stop.stop(grace=0)
        await anyio.sleep_forever()

    tools, history = [book, search], Conversation()
    model = ScriptedProvider([call("a", "search"), call("b", "book")], "It is booked already.")
    async with agent_runtime(model, tools) as runtime:
        with pytest.raises(RunStoppedError):
            await run_react_flow(runtime, "Book", tools=tools, history=history, signal=stop)
        await run_react_flow(runtime, "Make it quick", tools=tools, history=history)
    *_, searched, booking, cut_in = (message.content for message in model.requests[1].messages)
    assert searched.startswith("cancelled: ")
    assert (booking, cut_in) == ("Table 4 is booked.", "Make it quick")


async def test_the_result_of_a_thread_that_outlasts_the_cancel_is_kept():
    cancelled = threading.Event()

    def cancel():
        scope.cancel()
        cancelled.set()

    @tool
    def book() -> str:
        anyio.from_thread.run_sync(cancel)
        cancelled.wait()
        return "booked"

    history = Conversation()
    async with agent_runtime(ScriptedProvider(call("a", "book")), [book]) as runtime:
        with anyio.CancelScope() as scope:
            await run_react_flow(runtime, "Book", tools=[book], history=history)
    assert scope.cancelled_caught
    assert contents(history)[-1] == "booked"


async def test_a_grace_lets_a_running_tool_finish_after_a_cancel():
    @tool
    async def book() -> str:
        scope.cancel()
        await anyio.sleep(0.02)
        return "booked"

    history = Conversation()
    async with agent_runtime(ScriptedProvider(call("a", "book")), [book]) as runtime:
        with anyio.CancelScope() as scope:
            await run_react_flow(runtime, "Book", tools=[book], history=history, cancel_grace=60)
    assert contents(history)[-1] == "booked"


@pytest.mark.parametrize("kind", KINDS)
async def test_half_a_reply_is_kept_and_every_vendor_is_sent_it(kind):
    history = Conversation()
    async with (
        serve(Reply([*unfinished(kind, "Once upon"), HANG]), text_reply(kind, " a time")) as server,
        Runtime(
            config=server.config(kind), workers=[create_infer_worker(), create_interaction_worker()]
        ) as runtime,
    ):
        async with runtime.stream(partial(run_react_flow, runtime, "A story", history=history)) as events:
            async for event in events:
                if event.kind == "report":
                    break
        await server.requests[0].abandoned.wait()
        assert (history.messages[-1].content, history.messages[-1].metadata) == (
            "Once upon",
            {"interrupted": True},
        )
        assert (await run_react_flow(runtime, history=history)).text == " a time"
    assert b"Once upon" in server.requests[1].body
