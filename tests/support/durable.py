"""A store for each test, and a runtime whose durable calls a test can repeat."""

from collections import Counter, defaultdict

import anyio
import pytest

from ditto_trio import Graph, NodeResult, NodeType, Runtime, define_worker
from ditto_trio.checkpoints import Checkpoint, SqliteCheckpointStore

WORK = NodeType("JOB.WORK")
TRY = NodeType("JOB.TRY", object, NodeResult[str])


class QuickStore(SqliteCheckpointStore):
    """Does not wait for the disk, which matters only when the machine dies."""

    async def __aenter__(self):
        await super().__aenter__()
        await self._file._run(None, lambda db: db.execute("PRAGMA synchronous = OFF").close())
        return self


@pytest.fixture
async def store(tmp_path):
    async with QuickStore(tmp_path / "runs.db") as store:
        yield store


class Job:
    """Each step is known by its name. It gives that name in capitals, unless `script` has its next action."""

    def __init__(self, store):
        self.store = store
        self.checkpoint = Checkpoint(store, "job")
        self.ran = Counter()
        self.keys = defaultdict(set)
        self.worker = define_worker("JOB", nodes={WORK: self._work, TRY: self._work})
        self._actions = defaultdict(list)

    def script(self, name, *actions):
        self._actions[name] += actions

    async def _work(self, name, ctx):
        self.ran[name] += 1
        self.keys[name].add(ctx.idempotency_key)
        return await self._actions[name].pop(0)(ctx) if self._actions[name] else name.upper()

    async def call(self, method, *args, **options):
        """Make the call on a new runtime, as a new process would."""
        async with Runtime(workers=[self.worker]) as runtime:
            return await getattr(runtime, method)(*args, **{"checkpoint": self.checkpoint} | options)

    async def run(self, graph, input=None, **options):
        return await self.call("run", graph, input, **options)

    async def cancelled_in(self, name, method, *args, **options):
        """Make the call, and cancel it while the step with that name is running."""
        with anyio.CancelScope() as scope:
            self.script(name, cancels(scope))
            await self.call(method, *args, **options)
        assert scope.cancelled_caught

    async def until(self, condition):
        """Wait until what is stored of the run meets a condition. A store has no event to wait on."""
        while True:
            if condition(await self.checkpoint.inspect()):
                return
            await anyio.sleep(0.002)

    async def status(self):
        return (await self.checkpoint.inspect()).info.status

    async def statuses(self):
        return {step.step_id: step.status for step in (await self.checkpoint.inspect()).steps}


@pytest.fixture
def job(store):
    return Job(store)


def steps(*specs, id="g", tries=(), **options):
    """Give a graph. "c:a,b" is a step that needs two others, and `options` are those of the step so named."""
    graph = Graph(id)
    for spec in specs:
        name, _, needs = spec.partition(":")
        node = TRY if name in tries else WORK
        needs = needs.split(",") if needs else []
        graph = graph.node(name, node, needs, lambda *_, name=name: name, **options.get(name, {}))
    return graph


CHAIN = steps("a", "b:a", "c:b")
DONE = {"a": "A", "b": "B", "c": "C"}


def cancels(scope):
    async def action(ctx):
        scope.cancel()
        await anyio.sleep_forever()

    return action


def asks(*questions):
    async def action(ctx):
        return [await ctx.ask(question) for question in questions]

    return action


def result(status):
    async def action(ctx):
        return NodeResult(node=TRY.name, status=status, output="fine" if status == "success" else None)

    return action


async def hangs(ctx):
    await anyio.sleep_forever()
