import json
import math
from contextlib import suppress

import anyio
import pytest

from ditto_trio.config import load_config
from ditto_trio.contracts import Message, Usage, to_json
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers import infer
from tests.support.infer import HELLO, call, scripted, watch

TEN = Usage(input_tokens=6, output_tokens=4)


def obliging():
    """A model that numbers its thoughts and, as a judge, prefers the last candidates."""

    def reply(request):
        properties = (request.output_schema or {}).get("properties", {})
        if selected := properties.get("selectedCandidateIds"):
            return {"selectedCandidateIds": selected["items"]["enum"][::-1][: selected["maxItems"]]}
        if "result" in properties:
            candidates = json.loads(request.messages[-1].content)["candidates"]
            return {"result": f"({'+'.join(candidate['result']['content'] for candidate in candidates)})"}
        number = next(n for n, seen in enumerate(provider.requests) if seen is request)
        return ballot("42") if properties else f"t{number}"

    provider = ScriptedProvider(reply, usage=TEN, repeat=True)
    return provider


def ballot(answer):
    return {"solutionSummary": "I counted.", "answer": answer}


async def reason(provider, name, options=None, *, worker=None, config=None, **fields):
    async with scripted(provider, config, **(worker or {})) as runtime:
        strategy = infer.Strategy(name=name, options=options)
        return await call(runtime, infer.TRAJECTORY, {"messages": HELLO, "strategy": strategy, **fields})


def texts(output):
    return [step.message.content for step in output.steps if step.type == "model"]


@pytest.mark.parametrize(
    ("name", "calls", "answer"),
    [
        ("cot", 2, "t1"),
        ("long-cot", 4, "t3"),
        ("tot", 11, "t9"),
        ("got", 8, "(t4+t5+t6+(t0+t1+t2))"),
        ("self-consistency", 3, "42"),
    ],
)
@pytest.mark.anyio
async def test_strategy_makes_its_calls_and_records_them(name, calls, answer):
    provider = obliging()
    output = (await reason(provider, name)).unwrap()
    assert (output.status, output.stop_reason, output.result.content) == ("completed", "completed", answer)
    assert len(provider.requests) == len(texts(output)) == calls
    assert (output.usage.total_tokens, output.steps[-1].type) == (10 * calls, "final")
    for index, step in enumerate(output.steps):
        assert step.index == index
        assert set(step.parent_ids or ()) <= {earlier.id for earlier in output.steps[:index]}


@pytest.mark.anyio
async def test_tree_extends_only_the_kept_thoughts_and_links_them():
    provider = obliging()
    steps = (await reason(provider, "tot")).unwrap().steps
    extended = [request.messages[-2].content for request in provider.requests[4:10]]
    assert extended == ["t2"] * 3 + ["t1"] * 3
    assert steps[3].parent_ids == tuple(step.id for step in steps[:3])
    assert [step.parent_ids for step in steps[5:11]] == [(steps[2].id,)] * 3 + [(steps[1].id,)] * 3


@pytest.mark.anyio
async def test_prompt_is_objective_then_reference_data_then_messages():
    provider = obliging()
    await reason(provider, "cot", objective="Be exact", context=[{"content": "żółw"}], memory=["likes tea"])
    objective, reference, question, _ = provider.requests[0].messages
    assert (objective.role, "Be exact" in objective.content, question) == ("system", True, HELLO[0])
    assert reference.content.endswith('{"context": [{"content": "żółw"}], "memory": ["likes tea"]}')


@pytest.mark.anyio
async def test_branches_run_together_keep_their_order_and_differ_in_seed():
    third_done = anyio.Event()
    provider = ScriptedProvider(
        [third_done, ballot("a")], [third_done, ballot("b")], [ballot("b"), lambda _: third_done.set()]
    )
    output = (await reason(provider, "self-consistency", generation={"seed": 7})).unwrap()
    assert [json.loads(text)["answer"] for text in texts(output)] == ["a", "b", "b"]
    assert [request.generation.seed for request in provider.requests] == [7, 8, 9]


@pytest.mark.parametrize(
    "same",
    [("４２ apples", " 42   apples"), ('{"a": 1, "b": 2}', '{"b":2,"a":1.0}'), ("42", 42)],  # noqa: RUF001
)
@pytest.mark.anyio
async def test_vote_counts_equal_answers_together(same):
    output = (await reason(ScriptedProvider(*map(ballot, ["other", *same])), "self-consistency")).unwrap()
    assert output.result.content == same[0]


@pytest.mark.anyio
async def test_ballot_without_a_summary_counts():
    provider = ScriptedProvider({"answer": "42"}, repeat=True)
    assert (await reason(provider, "self-consistency")).unwrap().result.content == "42"


@pytest.mark.anyio
async def test_tied_vote_fails_with_its_steps():
    result = await reason(ScriptedProvider(*map(ballot, "abc")), "self-consistency")
    assert (result.error.code, result.output.status, len(result.output.steps)) == (
        "NO_CONSENSUS",
        "partial",
        3,
    )


@pytest.mark.parametrize("max_steps", range(1, 11))
@pytest.mark.anyio
async def test_step_budget_is_used_exactly_and_a_stop_is_a_success(max_steps):
    provider = obliging()
    output = (await reason(provider, "tot", constraints={"maxSteps": max_steps})).unwrap()
    assert (output.status, output.stop_reason) == ("partial", "max_steps")
    assert len(provider.requests) == len(texts(output)) == max_steps
    assert output.result.content.startswith("t")


@pytest.mark.anyio
async def test_token_budget_caps_each_call_at_what_is_left():
    provider = obliging()
    output = (await reason(provider, "tot", constraints={"maxTotalTokens": 30})).unwrap()
    assert (output.stop_reason, output.usage.total_tokens) == ("max_tokens", 30)
    assert [request.generation.max_tokens for request in provider.requests] == [30, 20, 10]


@pytest.mark.anyio
async def test_last_call_that_overspends_is_not_a_completed_run():
    output = (await reason(obliging(), "cot", constraints={"maxTotalTokens": 15})).unwrap()
    assert (output.stop_reason, output.result.content) == ("max_tokens", "t1")


@pytest.mark.anyio
async def test_workers_budget_stops_a_trajectory_too():
    output = (await reason(obliging(), "long-cot", worker={"budget": infer.TokenBudget(20)})).unwrap()
    assert (output.stop_reason, texts(output)) == ("max_tokens", ["t0", "t1"])


@pytest.mark.anyio
async def test_reply_cut_at_its_length_stops_the_run():
    cut = infer.SampleOutput(message=Message(role="assistant", content="So"), finish_reason="length")
    output = (await reason(ScriptedProvider(cut), "cot")).unwrap()
    assert (output.stop_reason, output.result.content) == ("max_tokens", "So")


@pytest.mark.anyio
async def test_token_budget_needs_usage():
    result = await reason(ScriptedProvider("So"), "cot", constraints={"maxTotalTokens": 100})
    assert (result.error.code, texts(result.output), result.output.usage) == (
        "USAGE_UNAVAILABLE",
        ["So"],
        None,
    )


@pytest.mark.trio
async def test_timeout_keeps_the_finished_branches_and_leaves_usage_unknown(autojump_clock):
    provider = ScriptedProvider("quick", math.inf, [40, "slow"], usage=TEN)
    result = await reason(provider, "got", constraints=infer.Constraints(timeout=60))
    assert (result.status, result.error.code, result.output.stop_reason) == ("timeout", "TIMEOUT", "timeout")
    assert (texts(result.output), result.output.usage, result.output.steps[0].usage) == (
        ["quick", "slow"],
        None,
        TEN,
    )


@pytest.mark.anyio
async def test_failed_branch_cancels_the_others():
    result = await reason(ScriptedProvider(math.inf, math.inf, infer.InferError("Down.")), "got")
    assert (result.error.code, result.output.status, result.output.stop_reason) == (
        "MODEL_ERROR",
        "failed",
        "error",
    )
    assert result.output.result == Message(role="assistant", content="")


@pytest.mark.anyio
async def test_steps_and_numbered_deltas_are_streamed():
    async with scripted(obliging()) as runtime:
        result, reports = await watch(
            runtime, infer.TRAJECTORY, {"messages": HELLO, "strategy": {"name": "got"}}
        )
    assert [report["step"] for report in reports if report["type"] == "step"] == to_json(result.output.steps)
    deltas = {report["call"]: report["delta"] for report in reports if report["type"] == "text_delta"}
    assert [deltas[n] for n in range(8)] == texts(result.output)


@pytest.mark.anyio
async def test_custom_strategy_replaces_a_built_in_one():
    async def pick(trajectory):
        await trajectory.step("plan", summary=trajectory.input.strategy.options["why"])
        replies = await trajectory.sample_all([trajectory.messages] * 2)
        candidates = [infer.Candidate(id=reply.text, result=reply.message) for reply in replies]
        return (await trajectory.deliberate(candidates)).result

    output = (
        await reason(obliging(), "cot", {"why": "Two tries"}, worker={"strategies": {"cot": pick}})
    ).unwrap()
    assert [step.type for step in output.steps] == ["plan", "model", "model", "model", "decision", "final"]
    assert (output.steps[0].summary, output.result.content) == ("Two tries", "t1")


async def in_own_nursery(trajectory):
    async with anyio.create_task_group() as group:
        for _ in range(5):
            group.start_soon(trajectory.sample, trajectory.messages)


async def swallowing(trajectory):
    for _ in range(5):
        with suppress(Exception):
            await trajectory.sample(trajectory.messages)
    return Message(role="assistant", content="Done!")


@pytest.mark.parametrize("strategy", [in_own_nursery, swallowing])
@pytest.mark.anyio
async def test_custom_strategy_cannot_pass_or_hide_the_budget(strategy):
    provider = obliging()
    result = await reason(
        provider, "own", worker={"strategies": {"own": strategy}}, constraints={"maxSteps": 2}
    )
    assert result.unwrap().stop_reason == "max_steps"
    assert len(provider.requests) <= 2


@pytest.mark.anyio
async def test_custom_strategy_must_return_an_assistant_message():
    result = await reason(obliging(), "own", worker={"strategies": {"own": in_own_nursery}})
    assert (result.error.code, len(result.output.steps)) == ("INVALID_MODEL_OUTPUT", 5)


@pytest.mark.parametrize(
    ("name", "options", "fields", "code", "complaint"),
    [
        ("magic", None, {}, "UNKNOWN_STRATEGY", "cot, long-cot"),
        ("tot", {"beam_width": 1}, {}, "INVALID_INPUT", "breadth, depth, beamWidth"),
        ("cot", {"rounds": 65}, {}, "INVALID_INPUT", "from 1 to 64"),
        ("cot", None, {"constraints": {"maxSteps": 0}}, "INVALID_INPUT", "maxSteps"),
        ("cot", None, {"messages": []}, "INVALID_INPUT", "messages"),
    ],
)
@pytest.mark.anyio
async def test_bad_request_has_no_output(name, options, fields, code, complaint):
    result = await reason(ScriptedProvider(), name, options, **fields)
    assert (result.error.code, complaint in result.error.message, result.output) == (code, True, None)


@pytest.mark.anyio
async def test_options_and_constraints_default_to_the_file(tmp_path):
    (tmp_path / "ditto.yaml").write_text(
        "workers: {infer: {strategies: {cot: {rounds: 3}}, constraints: {maxSteps: 3}}}"
    )
    config = load_config(tmp_path / "ditto.yaml", env={})
    assert (await reason(obliging(), "cot", config=config)).unwrap().result.content == "t2"
    assert (await reason(obliging(), "cot", {"rounds": 4}, config=config)).unwrap().stop_reason == "max_steps"
