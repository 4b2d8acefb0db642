import sqlite3
from contextlib import closing

import pytest

from ditto_trio import Graph, Loop, LoopLimitError
from ditto_trio.checkpoints import Checkpoint, CheckpointError, RunPausedError, UnknownOutcomeError
from tests.support.durable import TRY, WORK, Job, QuickStore, asks, result
from tests.support.lab import raises

pytestmark = pytest.mark.anyio

ROUND = Graph("round").node("work", WORK, [], lambda name, _: name)


def rounds(count, graph=ROUND, most=None):
    """Give a loop whose steps are r0, r1 and so on, and whose state is all their outputs."""
    return Loop(
        graph=graph,
        bind=lambda state: f"r{len(state)}",
        update=lambda state, results: [*state, results["work"]],
        done=lambda state, _: len(state) == count,
        max_iterations=most or count,
    )


async def test_a_loop_resumes_in_the_round_that_failed(job):
    job.script("r1", raises(OSError()))
    with pytest.raises(OSError):
        await job.call("loop", rounds(3), [])
    assert [await job.call("loop", rounds(3), []) for _ in range(2)] == [["R0", "R1", "R2"]] * 2
    assert job.ran == {"r0": 1, "r1": 2, "r2": 1}
    assert len(set.union(*job.keys.values())) == 3


async def test_an_unknown_step_names_its_round(job):
    await job.cancelled_in("r1", "loop", rounds(3), [])
    with pytest.raises(UnknownOutcomeError) as raised:
        await job.call("loop", rounds(3), [])
    assert [step.round for step in raised.value.steps] == [2]
    await job.checkpoint.settle(raised.value.steps[0].id, "settled")
    assert await job.call("loop", rounds(3), []) == ["R0", "settled", "R2"]


async def test_the_same_question_in_a_later_round_needs_its_own_answer(job):
    for name in ("r0", "r1"):
        job.script(name, asks("More?"), asks("More?"))
    for answer in ("yes", "no"):
        with pytest.raises(RunPausedError) as raised:
            await job.call("loop", rounds(2), [])
        await job.checkpoint.answer(raised.value.questions[0].id, answer)
    assert await job.call("loop", rounds(2), []) == [["yes"], ["no"]]


async def test_a_failed_result_stands_once_a_later_round_has_begun(job):
    loop = rounds(2, Graph("round").node("work", TRY, [], lambda name, _: name))
    job.script("r0", result("failed"))
    job.script("r1", result("failed"), result("success"))
    assert [each.status for each in await job.call("loop", loop, [])] == ["failed", "failed"]
    assert [each.status for each in await job.call("loop", loop, [])] == ["failed", "success"]
    assert (job.ran, await job.status()) == ({"r0": 1, "r1": 2}, "finished")


async def test_a_loop_that_reached_its_limit_goes_on_under_a_higher_one(job):
    with pytest.raises(LoopLimitError):
        await job.call("loop", rounds(3, most=2), [])
    assert await job.call("loop", rounds(3), []) == ["R0", "R1", "R2"]
    assert set(job.ran.values()) == {1}


@pytest.mark.parametrize(
    ("changed", "told"),
    [
        (
            rounds(2, lambda state: ROUND.node("more", WORK, [], lambda *_: "more") if state else ROUND),
            "shape",
        ),
        (rounds(1, lambda _: ROUND), "ended before round 2"),
        (rounds(3, lambda _: ROUND), "had ended without running"),
    ],
)
async def test_a_loop_that_takes_another_path_is_refused(job, changed, told):
    await job.call("loop", rounds(2, lambda _: ROUND), [])
    with pytest.raises(CheckpointError, match=told) as raised:
        await job.call("loop", changed, [])
    assert (raised.value.code, job.ran, await job.status()) == ("RUN_CHANGED", {"r0": 1, "r1": 1}, "finished")


class CountingStore(QuickStore):
    writes = written = 0

    async def write(self, run_id, owner, lease, entries):
        self.writes += 1
        self.written += sum(len(text) for text in entries.values())
        await super().write(run_id, owner, lease, entries)


async def test_what_is_written_and_kept_grows_linearly_although_the_state_grows_too(tmp_path):
    costs = []
    for count in (200, 1600):
        path = tmp_path / f"{count}.db"
        async with CountingStore(path) as store:
            await Job(store).call("loop", rounds(count), [], checkpoint=Checkpoint(store, "long", lease=600))
        with closing(sqlite3.connect(path)) as database:
            assert database.execute("SELECT count(*) FROM ditto_run_entries").fetchone() == (count + 1,)
        assert store.writes <= count + 3
        costs.append((store.written / count, path.stat().st_size / count))
    assert all(long < short * 1.05 for short, long in zip(*costs, strict=True))
