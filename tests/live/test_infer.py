from dataclasses import dataclass
from typing import Literal

import anyio
import httpx
import pytest

from ditto_trio.contracts import Message
from ditto_trio.runtime import Runtime
from ditto_trio.workers import infer
from tests.support.infer import WEATHER, call, sample, tool_result, watch

pytestmark = [pytest.mark.live, pytest.mark.anyio]

QUESTION = [Message(role="user", content="What is the capital of France?")]
PARIS = Message(role="assistant", content="Paris.")

# These are slow, and ask nothing of an endpoint that the tests above them do not.
on_two_endpoints = pytest.mark.parametrize("live_config", ["openai-compatible", "anthropic"], indirect=True)


@dataclass
class Capital:
    city: Literal["Paris", "Rome"]
    in_europe: bool


@pytest.fixture
async def runtime(live_config):
    worker = infer.create_infer_worker(generation=infer.GenerationConfig(temperature=0, max_tokens=200))
    async with Runtime(config=live_config, workers=[worker]) as runtime:
        yield runtime


async def test_text_arrives_in_pieces_with_its_usage(runtime):
    result, reports = await watch(runtime, infer.SAMPLE, infer.SampleInput(messages=QUESTION))
    reply = result.unwrap()
    assert "Paris" in reply.text
    assert len(reports) > 1
    assert "".join(report["delta"] for report in reports) == reply.text
    assert reply.usage.total_tokens == reply.usage.input_tokens + reply.usage.output_tokens > 10


async def test_reply_that_is_cut_at_its_limit_says_so(runtime):
    story = [Message(role="user", content="Write a long story about a dragon.")]
    reply = (await sample(runtime, story, generation=infer.GenerationConfig(max_tokens=16))).unwrap()
    assert (reply.finish_reason, reply.usage.output_tokens) == ("length", 16)


async def test_earlier_reply_goes_back_in_the_history(runtime):
    history = [*QUESTION, PARIS, Message(role="user", content="Which city did you just name?")]
    assert "Paris" in (await sample(runtime, history)).unwrap().text


async def test_tool_call_and_its_follow_up_turn(runtime):
    question = Message(role="user", content="What is the weather in Oslo?")
    first = (await sample(runtime, [question], actions=[WEATHER])).unwrap()
    (request,) = first.action_requests
    assert (request.name, type(request.arguments["city"])) == ("weather", str)
    history = [question, first.message, tool_result(request, "Oslo has 17 degrees and sun")]
    second = await sample(runtime, history, generation=infer.GenerationConfig(max_tokens=30))
    assert "17" in second.unwrap().text


async def test_structured_output(runtime):
    capital = (await sample(runtime, QUESTION, output_schema=Capital)).unwrap().value_as(Capital)
    assert (capital.city in ("Paris", "Rome"), type(capital.in_europe)) == (True, bool)


@pytest.mark.parametrize(
    ("name", "options", "calls"),
    [
        ("cot", {}, 2),
        ("long-cot", {"rounds": 3}, 3),
        ("tot", {"breadth": 2, "depth": 1}, 3),
        ("got", {"breadth": 2, "depth": 1}, 3),
        ("self-consistency", {}, 3),
    ],
)
@on_two_endpoints
async def test_strategy_runs_to_its_end(runtime, name, options, calls):
    request = infer.TrajectoryInput(messages=QUESTION, strategy=infer.Strategy(name=name, options=options))
    output = (await call(runtime, infer.TRAJECTORY, request)).unwrap()
    assert (output.status, bool(output.result.content)) == ("completed", True)
    spent = [step.usage.total_tokens for step in output.steps if step.type == "model"]
    assert (len(spent), sum(spent)) == (calls, output.usage.total_tokens)


def modes(first, *others):
    """Modes differ only in their prompts, and the model is slow, so one of them stands for all on asyncio."""
    cases = [("asyncio", first), *(("trio", mode) for mode in (first, *others))]
    return pytest.mark.parametrize(("anyio_backend", "mode"), cases)


@modes("verify", "critique", "revise")
@on_two_endpoints
async def test_reflect(runtime, mode):
    request = infer.ReflectInput(mode=mode, target=infer.ReflectTarget(result=PARIS), messages=QUESTION)
    review = (await call(runtime, infer.REFLECT, request)).unwrap()
    assert review.assessment.summary
    assert isinstance(review.assessment.passed, bool) == (mode == "verify")
    assert isinstance(review.revised_result, Message) == (mode == "revise")


@modes("select", "merge", "consensus", "debate")
@on_two_endpoints
async def test_deliberate(runtime, mode):
    answers = {"a": PARIS, "b": Message(role="assistant", content="Rome.")}
    candidates = [infer.Candidate(id=id, result=answer) for id, answer in answers.items()]
    request = infer.DeliberateInput(mode=mode, candidates=candidates, messages=QUESTION)
    decision = (await call(runtime, infer.DELIBERATE, request)).unwrap()
    assert (decision.result.role, bool(decision.result.content)) == ("assistant", True)
    assert (decision.assessments is not None) == (mode == "debate")
    if mode == "select":
        assert [decision.result] == [answers[id] for id in decision.selected_candidate_ids]


async def test_cancel_frees_the_servers_slot(runtime, llama):
    # A prompt that the model goes on with for ever, so that only the cancel can end the reply.
    counting = Message(role="assistant", content=", ".join(map(str, range(1, 20))) + ",")
    request = infer.SampleInput(
        messages=[Message(role="user", content="Count to 5000."), counting],
        generation=infer.GenerationConfig(max_tokens=2000),
    )
    async with httpx.AsyncClient(verify=False, trust_env=False, timeout=60) as client:

        async def busy_slots():
            return [slot for slot in (await client.get(f"{llama}/slots")).json() if slot["is_processing"]]

        async with runtime.stream(runtime.invoke, infer.SAMPLE, request) as events:
            async for event in events:
                if event.kind == "report":
                    break
            (slot,) = await busy_slots()
        with anyio.fail_after(20):
            while await busy_slots():  # noqa: ASYNC110
                await anyio.sleep(0.02)
        ended = (await client.get(f"{llama}/slots")).json()[slot["id"]]
    assert ended["next_token"][0]["has_next_token"], "the reply ended by itself"
