"""A stop reaches everything: a tree of agents is cancelled and stopped at each of its points."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace

import anyio
import pytest

from ditto_trio import Agent, Message, RunStoppedError, StopSignal, Usage
from ditto_trio.agents import Conversation, tool
from ditto_trio.checkpoints import Checkpoint, RunPausedError, UnknownOutcomeError
from ditto_trio.testing import ScriptedProvider, check_cancellation
from ditto_trio.workers.infer import SampleInput
from tests.support.flows import call, contents, statuses
from tests.support.infer import unfinished
from tests.support.model_server import HANG, Reply, serve

pytestmark = pytest.mark.anyio

CALL = 1_000_000  # the tokens of a whole reply, so that estimates can be told from them


class Team:
    """Two sub-agents beside a tool, a hook with a model call, steering, an approval and a handoff."""

    def __init__(self):
        self.begun, self.done, self.histories = [], [], {}
        self.calls_begun = self.calls_done = self.running = 0
        self.run = None
        tools = [self.work, tool(name="pay", requires_approval=True)(self.work)]
        scout = self.agent("scout", call("w", "work", id="w"), "Found", tools=tools)
        sleuth = self.agent("sleuth", call("p", "pay", id="p"), "Paid", tools=tools)
        closer = self.agent("closer", ["All ", "done"])
        first = [call("a", "scout", task="A"), call("b", "sleuth", task="B"), call("c", "work", id="c")]
        steer = lambda _: self.run.steer("Hurry")  # noqa: E731
        self.top = self.agent(
            "top",
            ["Hm", steer, first],
            call("h", "transfer_to_closer"),
            tools=[*tools, scout, sleuth],
            handoffs=[closer],
        )

    def agent(self, name, *replies, **settings):
        team = self

        class Model:
            async def invoke(self, request, report):
                turn = sum(message.role == "assistant" for message in request.messages)
                reply = replies[min(turn, len(replies) - 1)] if request.cache_prompt else "Aside"
                team.calls_begun += 1
                output = await team.busy(ScriptedProvider(reply).invoke(request, report))
                team.calls_done += 1
                return replace(output, usage=Usage(total_tokens=CALL))

        return Agent(Model(), name=name, before_model=[self.hook], **settings)

    async def busy(self, work):
        self.running += 1
        try:
            return await work
        finally:
            self.running -= 1

    async def hook(self, request, ctx):
        self.histories[ctx.agent] = ctx.history
        await self.busy(anyio.lowlevel.checkpoint())
        if (ctx.agent, ctx.step) == (("top",), 1):
            await ctx.sample(SampleInput(messages=[Message(role="user", content="Well?")]))
        return request

    async def work(self, id: str) -> str:
        self.begun.append(id)
        await self.busy(anyio.lowlevel.checkpoint())
        self.done.append(id)
        return f"did {id}"

    async def approve(self, call, ctx):
        await self.busy(anyio.lowlevel.checkpoint())
        return True

    async def go(self, **options):
        async with self.top.stream("Go", **options) as self.run:
            async for _ in self.run:
                pass

    def check(self):
        assert self.running == 0
        told = {}
        for history in self.histories.values():
            assert Conversation.from_json(history.to_json()) == history
            told |= statuses(history)
        for id in "wpc":
            assert (told.get(id) == "success") == (id in self.done)
            assert id not in self.begun or told[id] != "not_started"
        for id, name, answer in ("a", "scout", "Found"), ("b", "sleuth", "Paid"):
            if told.get(id) == "success":
                assert contents(self.histories["top", name])[-1] == answer
            elif ("top", name) in self.histories:
                assert told[id] in ("cancelled", "paused")
        if self.run is not None:
            whole, estimate = divmod(self.run.usage.total_tokens, CALL)
            assert whole <= self.calls_done <= self.calls_begun
            assert whole == self.calls_begun or (estimate and self.run.usage.estimated)


async def test_a_team_is_safe_to_cancel_at_its_points():
    teams = []

    async def scenario():
        teams.append(team := Team())
        await team.go(approver=team.approve)

    made = await check_cancellation(scenario, invariant=lambda: teams[-1].check(), max_points=16)
    assert contents(teams[0].run.history)[-4:] == [
        "Hurry",
        "",
        "closer has the conversation from here on.",
        "All done",
    ]
    assert any(name.startswith("plan agent s") for name in made)


@pytest.mark.parametrize("grace", [0, math.inf])
async def test_a_team_is_safe_to_stop_at_any_turn_of_the_event_loop(grace):
    for turns in itertools.count(0, 5):
        team, stop = Team(), StopSignal()

        async def go(team=team, stop=stop):
            with suppress(RunStoppedError):
                await team.go(approver=team.approve, signal=stop)

        async with anyio.create_task_group() as group:
            group.start_soon(go)
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            stop.stop(grace)
        team.check()
        assert not grace or (team.begun, team.calls_begun) == (
            sorted(team.done, key=team.begun.index),
            team.calls_done,
        )
        if contents(team.run.history)[-1:] == ["All done"]:
            break
    assert turns > 20


async def test_a_durable_team_that_is_cancelled_at_its_points_goes_on_to_the_same_end(store):
    teams = []

    async def finish(team):
        while True:
            try:
                return await team.go(checkpoint=team.checkpoint)
            except RunPausedError as pause:
                await team.checkpoint.answer(pause.questions[0].id, True)
            except UnknownOutcomeError as doubt:
                for step in doubt.steps:
                    assert step.step_id not in team.done
                    await team.checkpoint.retry(step.id)

    async def scenario():
        teams.append(team := Team())
        team.checkpoint = Checkpoint(store, str(len(teams)))
        await finish(team)

    async def resumes():
        await finish(team := teams[-1])
        assert (team.run.result.output, sorted(team.done), team.calls_done) == (
            "All done",
            ["c", "p", "w"],
            8,
        )
        assert team.run.usage.total_tokens // CALL == 8

    assert await check_cancellation(scenario, invariant=resumes, max_points=4)


async def test_a_stop_closes_the_connection_of_every_sub_agent(monkeypatch):
    stop, hanging = StopSignal(), Reply([*unfinished("openai-compatible", "So"), HANG])
    async with serve(hanging, hanging) as server:
        monkeypatch.setenv("VLLM_BASE_URL", f"{server.origin}/v1")
        calls = [call(id, "below", task="Go") for id in "ab"]
        agent, speaking = Agent(ScriptedProvider(calls), tools=[Agent("vllm:small", name="below")]), set()
        with pytest.raises(RunStoppedError):
            async with agent.stream("Go", signal=stop) as run:
                async for event in run:
                    speaking.add(event.within)
                    if speaking >= {("a",), ("b",)}:
                        stop.stop(0)
        for request in server.requests:
            await request.abandoned.wait()
    assert (len(server.requests), statuses(run.history)) == (2, {"a": "cancelled", "b": "cancelled"})
