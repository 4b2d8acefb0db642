import json

import pytest

from ditto_trio.config import load_config
from ditto_trio.contracts import Message, Usage
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers import infer
from tests.support.infer import call, scripted

pytestmark = pytest.mark.anyio

DRAFT = Message(role="assistant", content="2 + 2 = 5", metadata={"replay": {"anthropic": ["SIGNED"]}})
CANDIDATES = [infer.Candidate(id=id, result=Message(role="assistant", content=f"plan {id}")) for id in "abc"]
ISSUE = {"severity": "error", "description": "Wrong sum", "suggestedFix": "4"}
REVIEW = {"assessment": {"summary": "Wrong."}, "issues": [ISSUE]}


async def reflect(reply, mode="critique", **fields):
    provider = ScriptedProvider(reply, usage=Usage(total_tokens=9))
    async with scripted(provider) as runtime:
        return await call(
            runtime, infer.REFLECT, {"mode": mode, "target": {"result": DRAFT}, **fields}
        ), provider


async def deliberate(reply, config=None, **fields):
    provider = ScriptedProvider(reply)
    async with scripted(provider, config) as runtime:
        return await call(runtime, infer.DELIBERATE, {"candidates": CANDIDATES, **fields}), provider


async def test_critique_sends_the_material_as_data_and_reads_the_issues():
    criteria = [{"id": "math", "description": "The sum is right"}]
    result, provider = await reflect(
        REVIEW | {"usage": {"totalTokens": 0}, "mood": "grim"}, criteria=criteria
    )
    assert result.unwrap() == infer.ReflectOutput(
        assessment=infer.Assessment(summary="Wrong."),
        issues=(infer.Issue(severity="error", description="Wrong sum", suggested_fix="4"),),
        usage=Usage(total_tokens=9),
        provider="script",
    )
    ((system, user),) = [request.messages for request in provider.requests]
    assert json.loads(user.content)["criteria"] == criteria
    assert ("2 + 2" in user.content, "2 + 2" in system.content, "SIGNED" in user.content) == (
        True,
        False,
        False,
    )
    assert provider.requests[0].output_schema["required"] == ["issues", "assessment"]


async def test_verify_gives_a_verdict():
    result, _ = await reflect(REVIEW | {"assessment": {"summary": "No.", "passed": False}}, "verify")
    assert result.unwrap().assessment.passed is False


@pytest.mark.parametrize(
    "revised", ["4", {"role": "system", "content": "4", "metadata": {"actionRequests": []}}]
)
async def test_revision_is_always_a_plain_assistant_message(revised):
    result, _ = await reflect(REVIEW | {"revisedResult": revised}, "revise")
    assert result.unwrap().revised_result == Message(role="assistant", content="4")


@pytest.mark.parametrize(
    ("mode", "reply"),
    [
        ("verify", REVIEW),
        ("revise", REVIEW),
        ("critique", "Looks fine."),
        ("critique", "[]"),
        ("critique", REVIEW | {"issues": [ISSUE | {"severity": "dire"}]}),
    ],
)
async def test_review_that_lacks_what_its_mode_needs_fails_without_a_retry(mode, reply):
    result, provider = await reflect(reply, mode)
    assert (result.error.code, len(provider.requests)) == ("INVALID_MODEL_OUTPUT", 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"target": {}},
        {"criteria": [{"id": "a", "description": ""}] * 2},
        {"criteria": [{"id": "a", "description": "", "weight": -1}]},
    ],
)
async def test_bad_review_request_costs_no_call(fields):
    result, provider = await reflect(REVIEW, **fields)
    assert (result.error.code, provider.requests) == ("INVALID_INPUT", [])


async def test_select_gives_the_winners_own_message():
    result, _ = await deliberate({"selectedCandidateIds": ["c", "a"], "result": "reworded"}, selectCount=2)
    assert (result.unwrap().result, result.unwrap().selected_candidate_ids) == (
        CANDIDATES[2].result,
        ("c", "a"),
    )


@pytest.mark.parametrize("ids", [None, ["a"], ["a", "a"], ["a", "z"], ["a", "b", "c"]])
async def test_selection_must_be_exactly_that_many_known_ids(ids):
    result, _ = await deliberate({"selectedCandidateIds": ids}, selectCount=2)
    assert result.error.code == "INVALID_MODEL_OUTPUT"


async def test_other_modes_each_have_their_own_instruction_and_give_a_new_answer():
    instructions = set()
    for mode in ("merge", "consensus", "debate"):
        reply = {"result": "all", "assessments": [{"candidateId": "a", "accepted": True}]}
        result, provider = await deliberate(reply, mode=mode)
        assert result.unwrap().result == Message(role="assistant", content="all")
        assert result.unwrap().assessments == (infer.CandidateAssessment(candidate_id="a", accepted=True),)
        instructions.add(provider.requests[0].messages[0].content)
        assert (await deliberate({"decisionSummary": "Hm."}, mode=mode))[
            0
        ].error.code == "INVALID_MODEL_OUTPUT"
    assert len(instructions) == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"candidates": []},
        {"candidates": CANDIDATES * 2},
        {"selectCount": 4},
        {"selectCount": 0},
        {"mode": "merge", "selectCount": 1},
    ],
)
async def test_bad_decision_request_costs_no_call(fields):
    result, provider = await deliberate({}, **fields)
    assert (result.error.code, provider.requests) == ("INVALID_INPUT", [])


async def test_deliberate_takes_its_defaults_from_the_file(tmp_path):
    (tmp_path / "ditto.yaml").write_text(
        "workers: {infer: {generation: {temperature: 1, topK: 5}, "
        "deliberate: {selectCount: 2, generation: {temperature: 0}}}}"
    )
    result, provider = await deliberate(
        {"selectedCandidateIds": ["b", "a"]}, load_config(tmp_path / "ditto.yaml", env={})
    )
    assert result.status == "success"
    assert provider.requests[0].generation == infer.GenerationConfig(temperature=0, top_k=5)
