"""Workers in processes of their own, and the command line."""

import json
import signal
from functools import partial

import anyio
import pytest

from ditto_trio import RunStoppedError
from ditto_trio.cli import main
from ditto_trio.jobs import JobError
from tests.jobs.fleet import Fleet, prove
from tests.support.jobs import BACK_ENDS

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["trio"])]


@pytest.fixture
def fleet(place, tmp_path):
    with Fleet(place, tmp_path, lease=1) as fleet:
        yield fleet


@pytest.mark.parametrize("back_end", BACK_ENDS)
async def test_every_run_ends_and_each_effect_happens_once_or_is_reported_unknown(place, tmp_path):
    faults = ["kill", "freeze"] + ["restart"] * (place.back_end == "postgres")
    await prove(place, tmp_path, runs=16, size=2, faults=faults, lease=1, seed=17)


async def test_the_commands_start_hand_over_wake_stop_and_list_runs(desk, fleet, capsys):
    async def runs(action, *arguments, status=0):
        command = ["runs", action, desk.place.store, *arguments]
        assert await anyio.to_thread.run_sync(partial(main, command)) == status
        return "".join(capsys.readouterr())

    id = (await runs("start", "slow")).strip()
    await runs("start", "order", "1", "--run-id", "later", "--at", "2999-01-31T09:00+01:00")
    assert "time zone" in await runs("start", "order", "1", "--at", "2999-01-31T09:00", status=1)
    assert "argument 1 is not JSON" in await runs("start", "order", "one", status=1)
    leaving = fleet.start()
    await fleet.until_effects(1)
    leaving.send_signal(signal.SIGTERM)
    assert await anyio.to_thread.run_sync(leaving.wait) == 0
    await runs("send", id, "payee", '"Ann"')
    fleet.start()
    assert await desk.jobs.result(id) == "Ann"
    assert [effect.split()[0] for effect in fleet.effects()] == ["waiting", "Ann"]

    assert "Due: 2999-01-31T08:00:00Z" in await runs("show", "later")
    assert (await runs("stop", "later"), await runs("stop", id)) == (
        "Stopped.\n",
        "It had already finished.\n",
    )
    for filters, ids in {
        "--status stopped": ["later"],
        "--name slow --newer-than 600": [id],
        "--older-than 600": [],
        "--limit 1": [id],
        f"--after {id}": ["later"],
    }.items():
        assert [run["id"] for run in json.loads(await runs("list", "--json", *filters.split()))] == ids


async def test_a_stop_says_when_the_owner_cannot_confirm_it(desk, fleet):
    id, owner = await desk.jobs.start("slow"), fleet.start()
    await fleet.until_effects(1)
    owner.kill()
    with pytest.raises(JobError, match="owner died or froze") as raised:
        await desk.jobs.stop(id)
    assert raised.value.code == "STOP_UNCONFIRMED"
    with pytest.raises(RunStoppedError):
        await desk.jobs.result(id)


async def test_a_run_that_kills_its_workers_is_given_up_after_three(desk, fleet):
    id, workers = await desk.jobs.start("poison"), [fleet.start() for _ in range(4)]
    with pytest.raises(JobError) as raised:
        await desk.jobs.result(id)
    assert (raised.value.code, fleet.effects()) == ("WORKER_KILLED", ["crash"] * 3)
    assert await desk.jobs.result(await desk.jobs.start("order", 1)) == 1
    assert [worker.poll() for worker in workers].count(None) == 1
