"""A job queue on each back end, and workers for it in this process."""

import uuid
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import anyio

from ditto_trio import NodeType, Runtime, define_worker
from ditto_trio.adapters.postgres import PostgresCheckpointStore
from ditto_trio.jobs import JobQueue
from tests.support.durable import QuickStore
from tests.support.postgres import postgres_server
from tests.support.temporal import temporal_address

DO = NodeType("DESK.DO")
READ = NodeType("DESK.READ", idempotent=True)

BACK_ENDS = ["sqlite", "postgres", "temporal"]


class Place:
    """Where the jobs of one test are kept. With Temporal, the steps are in `store`, SQLite by default."""

    def __init__(self, back_end, folder, store=None):
        self.back_end = back_end
        self.store = store or (
            postgres_server().new_dsn() if back_end == "postgres" else str(folder / "runs.db")
        )
        self.task_queue = uuid.uuid4().hex
        temporal = back_end == "temporal"
        self.options = ["--temporal", temporal_address(), "--task-queue", self.task_queue] if temporal else []

    def open_store(self):
        return (PostgresCheckpointStore if "://" in self.store else QuickStore)(self.store)

    @asynccontextmanager
    async def open(self):
        """Give a queue with connections of its own, as another process would have."""
        async with self.open_store() as store:
            if self.back_end == "temporal":
                from ditto_trio.adapters.temporal import TemporalJobQueue

                queue = TemporalJobQueue(store, temporal_address(), task_queue=self.task_queue)
            else:
                queue = JobQueue(store)
            async with queue:
                yield store, queue


class Desk:
    """A client of a queue. A step gives its input in capitals, unless `script` has its next action."""

    def __init__(self, place, store, jobs):
        self.place, self.store, self.jobs = place, store, jobs
        self.ran = Counter()
        self._actions = {}

    def script(self, name, *actions):
        self._actions.setdefault(name, []).extend(actions)

    async def _step(self, name, ctx):
        self.ran[name] += 1
        return await self._actions[name].pop(0)(ctx) if self._actions.get(name) else name.upper()

    @asynccontextmanager
    async def worker(self, jobs, sandbox=None, **options):
        """Work on `jobs` for the length of a block, and give the runtime. Leaving closes it."""
        steps = define_worker("DESK", nodes={DO: self._step, READ: self._step})
        async with self.place.open() as (_, queue), Runtime(workers=[steps], sandbox=sandbox) as runtime:
            async with anyio.create_task_group() as group:
                group.start_soon(partial(queue.work, runtime, jobs, **options))
                yield runtime
                runtime.request_close()

    async def until(self, run_id, status):
        """Wait until a run has a status, and give its state. A store has no event to wait on."""
        while True:
            state = await self.jobs.inspect(run_id)
            if state.info.status == status:
                return state
            assert state.info.status not in ("finished", "failed", "stopped"), state.info
            await anyio.sleep(0.01)


async def chain(plan, *names: str):
    return [await plan.invoke(DO, name) for name in names]


def raises(error):
    async def action(ctx):
        raise error

    return action
