"""Runs that any format has stored must resume in every later release. Never make the fixtures again."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from ditto_trio import Graph, Loop
from ditto_trio.adapters.postgres import PostgresCheckpointStore
from ditto_trio.checkpoints import Checkpoint, CheckpointError, SqliteCheckpointStore
from tests.support.durable import WORK, Job, asks, steps
from tests.support.postgres import postgres_server

pytestmark = pytest.mark.anyio

FIXTURES = Path(__file__).parent / "fixtures"

GRAPH = steps("done", "ask:done", "lost:done", "tried", tries=["tried"])
LOOP = Loop(
    graph=Graph("round").node("work", WORK, [], lambda name, _: name),
    bind=lambda state: f"r{len(state)}",
    update=lambda state, results: [*state, results["work"]],
    done=lambda state, _: len(state) == 3,
)


async def inner(plan, name):
    return await plan.invoke(WORK, name)


async def outer(plan):
    try:
        return await plan.invoke(WORK, "refused")
    except KeyError as error:
        return [str(error), await plan.plan(inner, "first"), await plan.invoke(WORK, "last")]


async def check_fixture(store):
    listed = {run.id: run.status for run in await store.list_runs()}
    assert listed == {"graph": "interrupted", "loop": "failed", "plan": "failed", "single": "finished"}
    job, graph = Job(store), Checkpoint(store, "graph", version="1")
    state = await graph.inspect()
    found = {step.step_id: step.status for step in state.steps}
    assert found == {"done": "succeeded", "ask": "paused", "lost": "unknown", "tried": "succeeded"}
    assert [question.content for question in state.questions] == ["Second?"]
    await graph.answer(state.questions[0].id, 2)
    (lost,) = [step.id for step in state.steps if step.status == "unknown"]
    await graph.retry(lost)
    job.script("ask", asks("First?", "Second?"))
    results = await job.run(GRAPH, {"order": 17}, checkpoint=graph)
    assert (results["ask"], results["tried"].output, job.keys["lost"]) == ([1, 2], "fine", {lost})

    assert await job.call("loop", LOOP, [], checkpoint=Checkpoint(store, "loop")) == ["R0", "R1", "R2"]
    assert await job.call("plan", outer, checkpoint=Checkpoint(store, "plan")) == ["'card'", "FIRST", "LAST"]
    assert await job.call("invoke", WORK, "é", checkpoint=Checkpoint(store, "single")) == "É"
    assert job.ran == {"ask": 1, "lost": 1, "r2": 1, "last": 1}


async def test_a_version_1_file_resumes(tmp_path):
    async with SqliteCheckpointStore(shutil.copy(FIXTURES / "runs-v1.sqlite", tmp_path)) as store:
        await check_fixture(store)


async def test_version_1_tables_resume(postgres_dsn):
    postgres_server().execute((FIXTURES / "runs-v1.sql").read_text(encoding="utf-8"), dsn=postgres_dsn)
    async with PostgresCheckpointStore(postgres_dsn) as store:
        await check_fixture(store)


async def every_kind_of_call(plan):
    plan.remember("note", plan.recall("note", "first"))
    won = await plan.race(lambda plan: plan.invoke(WORK, "loser"), lambda plan: plan.receive("go"))
    mapped = await plan.map(inner, "ab")
    await plan.sleep(0)
    asked = await plan.gather(lambda plan: plan.ask("How many?", type=int), lambda plan: plan.plan(outer))
    return [won, mapped, list(asked), plan.recall("note")]


async def test_a_run_of_format_2_resumes(store):
    entries = json.loads((FIXTURES / "entries-v2.json").read_text("utf-8"))
    await store.claim("job", "loader", 600)
    await store.write("job", "loader", 600, {key: json.dumps(entry) for key, entry in entries.items()})
    await store.release("job", "loader", "paused")
    job = Job(store)
    (question,) = (await job.checkpoint.inspect()).questions
    await job.checkpoint.answer(question.id, 3)
    result = await job.call("plan", every_kind_of_call)
    assert (result, job.ran) == (["now", ["A", "B"], [3, ["'card'", "FIRST", "LAST"]], "first"], {})


async def test_a_newer_file_is_refused(tmp_path):
    path = shutil.copy(FIXTURES / "runs-v1.sqlite", tmp_path)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(CheckpointError, match="Upgrade ditto-trio"):
        await SqliteCheckpointStore(path).__aenter__()


@pytest.mark.parametrize(
    ("entries", "told"),
    [
        ({"run": '{"format": 3}'}, "Upgrade ditto-trio"),
        ({"run": None}, "damaged"),
        ({"run": '{"format": 1}'}, "damaged"),
        ({"step:x": "{"}, "damaged"),
        ({"step:x": "[]"}, "damaged"),
        ({"graph:x": "{}"}, "damaged"),
    ],
)
async def test_a_newer_or_damaged_run_is_refused_and_can_be_deleted(job, store, entries, told):
    await job.run(steps("a"))
    await store.claim("job", "editor", 600)
    await store.write("job", "editor", 600, entries)
    await store.release("job", "editor", None)
    for call in (lambda: job.run(steps("a")), job.checkpoint.inspect):
        with pytest.raises(CheckpointError, match=told) as raised:
            await call()
        assert raised.value.code == "UNSUPPORTED_FORMAT"
    assert (job.ran, await store.delete("job")) == ({"a": 1}, True)
