from contextlib import suppress

import anyio
import pytest

from ditto_trio import GraphError, RunRecord
from ditto_trio.checkpoints import Checkpoint, CheckpointError, RunPausedError, UnknownOutcomeError
from tests.support.durable import WORK, QuickStore, asks, steps
from tests.support.lab import raises

pytestmark = pytest.mark.anyio


async def questions_of(call):
    with pytest.raises(RunPausedError) as raised:
        await call
    return {question.content: question.id for question in raised.value.questions}


async def test_a_run_pauses_once_independent_branches_have_drained(job, tmp_path):
    graph, record = steps("ask", "after:ask", "x", "y:x"), RunRecord()
    job.script("ask", asks("May I?"), asks("May I?"))
    asked = await questions_of(job.run(graph, record=record))
    assert [step.status for step in record.steps.values()] == ["paused", "not_started", *["succeeded"] * 2]
    assert record.stop_reason == await job.status() == "paused"
    assert await questions_of(job.run(graph)) == asked

    async with QuickStore(tmp_path / "runs.db") as elsewhere:
        checkpoint = Checkpoint(elsewhere, "job")
        (question,) = (await checkpoint.inspect()).questions
        assert (question.id, question.graph_id, question.step_id) == (asked["May I?"], "g", "ask")
        await checkpoint.answer(question.id, {"ok": None})
        assert (await checkpoint.inspect()).questions == ()
    assert (await job.run(graph))["ask"] == [{"ok": None}]
    assert (job.ran, len(job.keys["ask"])) == ({"ask": 2, "after": 1, "x": 1, "y": 1}, 1)


async def test_each_question_has_its_own_id_and_may_be_answered_alone(job):
    graph = steps("a", "b")
    for name in "ab":
        job.script(name, asks("May I?"), asks("May I?"))
    with pytest.raises(RunPausedError) as raised:
        await job.run(graph)
    ids = {question.step_id: question.id for question in raised.value.questions}
    await job.checkpoint.answer(ids["a"], False)
    assert await questions_of(job.run(graph)) == {"May I?": ids["b"]}
    await job.checkpoint.answer(ids["b"], None)
    assert await job.run(graph) == {"a": [False], "b": [None]}


async def test_a_handler_that_asks_the_same_twice_needs_two_answers(job):
    job.script("a", *[asks("May I?", "May I?")] * 3)
    for answer in (1, 2):
        await job.checkpoint.answer((await questions_of(job.run(steps("a"))))["May I?"], answer)
    assert await job.run(steps("a")) == {"a": [1, 2]}


async def test_an_answer_does_not_cover_a_question_that_has_changed(job):
    job.script("a", asks("Pay 5?"), asks("Pay 500?"))
    await job.checkpoint.answer((await questions_of(job.run(steps("a"))))["Pay 5?"], True)
    assert list(await questions_of(job.run(steps("a")))) == ["Pay 500?"]


async def test_the_first_answer_stands_and_only_a_real_question_takes_one(job):
    job.script("a", asks("May I?"))
    id = (await questions_of(job.run(steps("a"))))["May I?"]
    await job.checkpoint.answer(id, True)
    await job.checkpoint.answer(id, True)
    for wrong, code in ((id, "ALREADY_ANSWERED"), ("nothing", "QUESTION_NOT_FOUND")):
        with pytest.raises(CheckpointError) as raised:
            await job.checkpoint.answer(wrong, False)
        assert raised.value.code == code


@pytest.mark.parametrize("caught", [Exception, BaseException])
async def test_a_handler_cannot_swallow_its_pause(job, caught):
    async def careless(ctx):
        with suppress(caught):
            await ctx.ask("May I?")

    job.script("a", careless)
    assert list(await questions_of(job.run(steps("a", "b:a")))) == ["May I?"]
    assert job.ran == {"a": 1}


async def test_a_question_from_a_nested_call_or_a_task_pauses_the_step(job):
    async def delegates(ctx):
        async with anyio.create_task_group() as group:
            group.start_soon(ctx.ask, "From a task?")
        return await ctx.invoke(WORK, "inner")

    job.script("a", *[delegates] * 3)
    job.script("inner", *[asks("Nested?")] * 2)
    for content in ("From a task?", "Nested?"):
        await job.checkpoint.answer((await questions_of(job.run(steps("a"))))[content], "yes")
    assert await job.run(steps("a")) == {"a": ["yes"]}
    assert len(job.keys["inner"]) == 1


async def test_an_error_beside_a_question_is_raised_and_the_question_is_kept(job):
    asked = anyio.Event()

    async def ask(ctx):
        asked.set()
        return await ctx.ask("May I?")

    job.script("a", ask, ask)
    job.script("b", raises(OSError(), after=asked))
    with pytest.raises(OSError):
        await job.run(steps("a", "b"))
    await job.checkpoint.answer((await job.checkpoint.inspect()).questions[0].id, "yes")
    assert await job.run(steps("a", "b")) == {"a": "yes", "b": "B"}


async def test_a_step_that_is_lost_after_its_answer_is_unknown_and_a_retry_keeps_the_answer(job):
    job.script("a", asks("May I?"))
    await job.checkpoint.answer((await questions_of(job.run(steps("a"))))["May I?"], "yes")
    await job.cancelled_in("a", "run", steps("a"), None)
    with pytest.raises(UnknownOutcomeError) as raised:
        await job.run(steps("a"))
    await job.checkpoint.retry(raised.value.steps[0].id)
    job.script("a", asks("May I?"))
    assert await job.run(steps("a")) == {"a": ["yes"]}


async def test_asking_needs_a_durable_run(job):
    job.script("a", asks("May I?"))
    with pytest.raises(GraphError, match="Pass checkpoint="):
        await job.run(steps("a"), checkpoint=None)
