"""`ditto-trio runs`."""

import json
from contextlib import suppress

import anyio
import pytest

from ditto_trio.adapters.postgres import PostgresCheckpointStore
from ditto_trio.checkpoints import RunPausedError, SqliteCheckpointStore
from ditto_trio.cli import main
from tests.support.durable import Job, asks, steps

QUESTION = "Pay\x9b2J\u202e 5 €?"
GRAPH = steps("done", "ask:done", "lost:done")


class Desk:
    """A store whose run "job" has one open question and one unknown step."""

    def __init__(self, place, capsys):
        self.place, self._capsys = place, capsys
        anyio.run(self._prepare)
        state = json.loads(self.succeeds("show", "job", "--json"))
        self.question = state["questions"][0]["id"]
        (self.lost,) = [step["id"] for step in state["steps"] if step["status"] == "unknown"]

    def _open(self):
        return (PostgresCheckpointStore if "://" in self.place else SqliteCheckpointStore)(self.place)

    async def _prepare(self):
        async with self._open() as store:
            job = Job(store)
            job.script("ask", asks(QUESTION))
            job.script("lost", asks("Anything"))
            with suppress(RunPausedError):
                await job.run(GRAPH)
            (lost,) = [
                asked for asked in (await job.checkpoint.inspect()).questions if asked.step_id == "lost"
            ]
            await job.checkpoint.answer(lost.id, None)
            await job.cancelled_in("lost", "run", GRAPH, None)

    async def resume(self):
        async with self._open() as store:
            job = Job(store)
            job.script("ask", asks(QUESTION))
            return dict(await job.run(GRAPH))

    def succeeds(self, action, *arguments):
        assert main(["runs", action, self.place, *arguments]) == 0
        return self._capsys.readouterr().out

    def fails(self, action, *arguments):
        assert main(["runs", action, self.place, *arguments]) == 1
        return self._capsys.readouterr().err


@pytest.fixture
def desk(request, tmp_path, capsys):
    postgres = getattr(request, "param", "") == "postgres"
    return Desk(request.getfixturevalue("postgres_dsn") if postgres else str(tmp_path / "runs.db"), capsys)


def test_runs_are_listed_and_shown_with_control_characters_escaped(desk):
    assert desk.succeeds("list").splitlines()[1].split()[:2] == ["job", "interrupted"]
    assert [run["id"] for run in json.loads(desk.succeeds("list", "--json"))] == ["job"]
    lines = [line.split() for line in desk.succeeds("show", "job").splitlines()]
    assert [desk.lost, "g", "lost", "JOB.WORK", "unknown"] in lines
    assert [desk.question, "ask", r'"Pay\x9b2J\u202e', "5", '€?"'] in lines


@pytest.mark.parametrize("desk", ["sqlite", "postgres"], indirect=True)
@pytest.mark.parametrize(("decision", "output"), [(["--retry"], "LOST"), (["--output", "null"], None)])
def test_a_run_is_answered_settled_finished_and_deleted(desk, decision, output):
    desk.succeeds("answer", "job", desk.question, '{"ok": true}')
    desk.succeeds("settle", "job", desk.lost, *decision)
    assert anyio.run(desk.resume) == {"done": "DONE", "ask": [{"ok": True}], "lost": output}
    desk.succeeds("delete", "job")
    assert json.loads(desk.succeeds("list", "--json")) == []


@pytest.mark.parametrize("desk", ["sqlite", "postgres"], indirect=True)
def test_looking_at_plain_runs_adds_no_tables_for_jobs(desk):
    async def has_jobs():
        async with desk._open() as store:
            return await store.has_tables("job queue")

    assert "job" in desk.succeeds("list", "--status", "interrupted")
    assert "no job" in desk.fails("stop", "job")
    assert not anyio.run(has_jobs)
    desk.succeeds("start", "report")
    assert anyio.run(has_jobs)


def test_mistakes_are_explained_and_change_nothing(desk):
    before = desk.succeeds("show", "job", "--json")
    assert "not JSON" in desk.fails("answer", "job", desk.question, "True")
    assert "JSON" in desk.fails("answer", "job", desk.question, "NaN")
    assert "no question" in desk.fails("answer", "job", desk.lost, "true")
    assert "no unknown step" in desk.fails("settle", "job", desk.question, "--retry")
    assert "no run" in desk.fails("show", "other")
    assert "no run" in desk.fails("delete", "other")
    assert desk.succeeds("show", "job", "--json") == before


@pytest.mark.parametrize("place", ["typo.db", "host=db password=hunter2"])
def test_a_missing_file_is_not_created_and_a_password_is_not_shown(place, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["runs", "list", place]) == 1
    error = capsys.readouterr().err
    assert ("no file" in error, "hunter2" in error, list(tmp_path.iterdir())) == (True, False, [])
