"""Workers as `ditto-trio work` runs them, and a proof that jobs outlast what is done to those workers.

    python -m tests.jobs.fleet [sqlite|postgres|temporal] [RUNS] [SEED]

Four workers run 2,000 orders of three payments each, while they are killed, frozen past their lease and told
to leave, and PostgreSQL is restarted. Every run must finish. No payment may be made twice, and one may be
missing only if its step was reported as unknown.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import anyio

from ditto_trio.checkpoints import CheckpointError
from tests.support.docs import ROOT
from tests.support.jobs import Place
from tests.support.postgres import postgres_server


class Fleet:
    """Use as a context manager, which ends the workers that are left."""

    def __init__(self, place, folder, lease):
        self.lease = lease
        self._folder = folder
        self._effects = folder / "effects"
        self._effects.touch()
        self._started = []
        self._command = [
            sys.executable,
            "-m",
            "ditto_trio.cli",
            "work",
            "tests.jobs.app:JOBS",
            *place.options,
        ]
        self._command += [
            "--runtime",
            "tests.jobs.app:runtime",
            "--store",
            place.store,
            "--lease",
            str(lease),
        ]

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for worker in self._started:
            worker.kill()
            worker.wait()

    def start(self):
        backend = ["--backend", ["trio", "asyncio"][len(self._started) % 2]]
        env = os.environ | {"EFFECTS": str(self._effects)}
        with open(self._folder / f"worker-{len(self._started)}.log", "a") as log:
            self._started.append(
                subprocess.Popen(self._command + backend, cwd=ROOT, env=env, stdout=log, stderr=log)
            )
        return self._started[-1]

    def log_of(self, worker):
        return (self._folder / f"worker-{self._started.index(worker)}.log").read_text()

    def effects(self):
        return self._effects.read_text().splitlines()

    async def until_effects(self, count):
        while len(self.effects()) < count:  # noqa: ASYNC110
            await anyio.sleep(0.01)


async def prove(place, folder, *, runs, size, faults, lease, seed):
    """Strike with each of `faults` in a seeded order, spread over the work, and give a tally."""
    chance, reported = random.Random(seed), set()

    async def strike(fault):
        worker = workers[place_in_fleet := chance.randrange(size)]
        if fault == "restart":
            await anyio.to_thread.run_sync(postgres_server().stop)
            await anyio.to_thread.run_sync(postgres_server().start)
        elif fault == "freeze":
            worker.send_signal(signal.SIGSTOP)
            await anyio.sleep(chance.uniform(1.2, 2) * lease)
            worker.send_signal(signal.SIGCONT)
        else:
            worker.send_signal({"kill": signal.SIGKILL, "leave": signal.SIGTERM}[fault])
            workers[place_in_fleet] = fleet.start()

    def supervise():
        """Replace a worker that could not start because PostgreSQL was away. No other may have ended."""
        for number, worker in enumerate(workers):
            if worker.poll() is not None:
                log = fleet.log_of(worker)
                assert log.startswith("ditto-trio: ") and "PostgreSQL" in log, log[-3000:]
                workers[number] = fleet.start()

    async def make_trouble():
        for count, fault in enumerate(chance.sample(faults, len(faults)), 1):
            await fleet.until_effects(count * 2 * runs / (len(faults) + 1))
            await strike(fault)

    async def attend():
        """Do as a person would, except that a payment in doubt is never tried again."""
        for run in await jobs.list_runs(status="paused"):
            for question in (await jobs.inspect(run.id)).questions:
                await jobs.answer(run.id, question.id, True)
        for run in await jobs.list_runs(status="unknown"):
            for step in (await jobs.inspect(run.id)).steps:
                if step.status == "unknown" and not step.idempotent:
                    reported.add((run.id, step.id))
                    await jobs.settle(run.id, step.id, "settled")

    with Fleet(place, folder, lease) as fleet:
        async with place.open() as (_, jobs):
            for number in range(runs):
                await jobs.start("order", number, run_id=str(number))
            workers = [fleet.start() for _ in range(size)]
            async with anyio.create_task_group() as group:
                group.start_soon(make_trouble)
                statuses = Counter()
                while statuses["finished"] + statuses["failed"] < runs:
                    await anyio.sleep(0.05 + runs / 2000)
                    supervise()
                    with suppress(CheckpointError):  # PostgreSQL is away, or a worker has the run
                        await attend()
                        statuses = Counter(run.status for run in await jobs.list_runs(limit=10_000))
            assert statuses == {"finished": runs}, await jobs.list_runs(status="failed")
            made = [line.split() for line in fleet.effects()]
            assert max(Counter(payment for payment, _ in made).values()) == 1, "a payment was made twice"
            keys, missing = {key for _, key in made}, 0
            for id in map(str, range(runs)):
                assert await jobs.result(id) == int(id)
                payments = [step.id for step in (await jobs.inspect(id)).steps if step.node == "APP.PAY"]
                assert len(payments) == 3 and all(key in keys or (id, key) in reported for key in payments)
                missing += len({*payments} - keys)
    return {
        "finished": runs,
        "payments": len(made),
        "reported unknown": len(reported),
        "of those, unpaid": missing,
    }


def main(back_end="postgres", runs="2000", seed="1"):
    faults = ["kill"] * 12 + ["freeze"] * 6 + ["leave"] * 3 + ["restart"] * 3 * (back_end != "sqlite")
    with tempfile.TemporaryDirectory() as name:
        folder, began = Path(name), time.monotonic()
        place = Place(back_end, folder, None if back_end == "sqlite" else postgres_server().new_dsn())
        options = {"runs": int(runs), "size": 4, "faults": faults, "lease": 2, "seed": int(seed)}
        tally = anyio.run(lambda: prove(place, folder, **options), backend="trio")
    print(back_end, dict(Counter(faults)), tally, f"in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
