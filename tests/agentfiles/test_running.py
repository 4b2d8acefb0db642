import threading
from dataclasses import dataclass
from pathlib import Path

import anyio
import pytest

from ditto_trio import (
    ConfigError,
    NodeType,
    RunRecord,
    RunStoppedError,
    Runtime,
    StopSignal,
    create_context_worker,
    create_runtime_services,
    define_worker,
)
from ditto_trio.agentfiles import AgentFileError, _agent, open_agent_file
from ditto_trio.checkpoints import Checkpoint, CheckpointError, SqliteCheckpointStore
from ditto_trio.jobs import JobQueue
from ditto_trio.transports import open_worker_process
from ditto_trio.workers import memory
from tests.support.agent_files import agent, call, count, graph, leaf, load, op, ref, repeat, run, worker

pytestmark = pytest.mark.anyio

INBOX = Path(__file__).with_name("inbox-v1.json")


def doing(handler):
    return define_worker("OWN", nodes={"OWN.DO": handler})


def do(id, *after, **more):
    return leaf(id, *after, type="OWN.DO", **more)


@pytest.mark.parametrize(("letters", "unread"), [("abc", []), ("abcdef", ["e", "f"])])
async def test_a_file_of_version_1_runs_on_the_built_in_workers(letters, unread):
    async with memory.SqliteMemoryStore(":memory:") as store:
        workers = {"memory": memory.create_memory_worker(store=store), "context": create_context_worker()}
        async with open_agent_file(INBOX, workers=workers) as inbox:
            assert await inbox.run({"letters": list(letters)}) == {"note": "Zoë's letters", "unread": unread}


async def test_built_in_nodes_ignore_unknown_keys_but_an_update_cannot_pass_for_a_change_of_key():
    main = graph(
        leaf("write", type="MEMORY.WRITE", input={"memories": [{"key": "k", "content": "tea"}], "why": 1}),
        leaf("load", "write", type="CONTEXT.LOAD", input={"sources": ref("nodes.write.output")}),
        leaf("rekey", "write", type="MEMORY.UPDATE", input={"memories": ref("nodes.write.output")}),
        output=[ref("nodes.load.items.0.content"), ref("nodes.rekey.error.code")],
    )
    async with memory.SqliteMemoryStore(":memory:") as store:
        workers = {"memory": memory.create_memory_worker(store=store), "context": create_context_worker()}
        async with open_agent_file(load(agent(main)), workers=workers) as opened:
            assert await opened.run() == ["tea", "INVALID_INPUT"]


@dataclass
class Point:
    x: int


async def test_one_file_gives_each_runtimes_handlers_the_type_that_they_declare():
    async def name_type(input, ctx):
        return type(input).__name__

    file = load(agent(graph(do("a", input=ref("input")))))
    typed = define_worker("OWN", nodes={NodeType("OWN.DO", Point, str): name_type})
    async with Runtime(workers=[typed]) as one, Runtime(workers=[doing(name_type)]) as other:
        assert await one.plan(file.plan, {"x": 1, "y": 2}) == {"a": "Point"}
        assert await other.plan(file.plan, Point(1)) == {"a": "dict"}
        with pytest.raises(AgentFileError, match=r"nodes/0/input: OWN\.DO cannot take this.*x"):
            await one.plan(file.plan, {"x": "1"})


async def test_the_deployment_picks_workers_and_services_and_binds_leaves_and_rounds():
    seen = []

    async def note(input, ctx):
        seen.append(ctx.services)

    own, profile = create_runtime_services(), create_runtime_services()
    deployment = {
        "workers": [{"id": "one", "use": "own"}, {"id": "two", "use": "own", "services": "strict"}],
        "bindings": {"main": {"c/x": "one", "c/x#1.0.1": "two"}, "inner": {"x": "two"}},
    }
    inner = graph(do("x"), loops=[repeat("x", "x", 3)])
    file = load(agent(graph(call("c", "inner")), graphs={"inner": inner}, deployment=deployment))
    workers = {"own": {"definition": doing(note), "services": own}, "unused": worker()}
    async with open_agent_file(file, workers=workers, service_profiles={"strict": profile}) as opened:
        assert [each.address.worker_id for each in opened.runtime.workers()] == ["one", "two"]
        await opened.run()
        await opened.run(graph="inner")
    assert seen == [own, profile, own, profile, profile, profile]

    with pytest.raises(AgentFileError) as caught:
        await open_agent_file(file).__aenter__()
    paths = [fault.path.removeprefix("/deployment/workers/") for fault in caught.value.diagnostics]
    assert (caught.value.code, paths) == ("WORKER_BINDING", ["0/use", "1/use", "1/services"])
    with pytest.raises(ConfigError, match="must be a definition"):
        await open_agent_file(file, workers={"own": note}).__aenter__()


async def test_no_step_runs_unless_every_graph_has_its_workers():
    log, file = [], agent(graph(leaf("a")), graphs={"later": graph(do("b"))})
    with pytest.raises(AgentFileError, match=r"WORKER_BINDING at /graphs/later/nodes/0: .*OWN\.DO"):
        await run(file, log=log)
    with pytest.raises(AgentFileError, match='"absent" is not registered'):
        await run(agent(graph(leaf("a")), deployment={"bindings": {"main": {"a": "absent"}}}), log=log)
    assert log == []
    assert await run(file, graph="main") == {"a": None}


async def test_a_stop_lets_the_running_leaf_finish_and_a_stream_sees_it():
    signal, record = StopSignal(), RunRecord()

    async def stop(input, ctx):
        signal.stop()
        await anyio.lowlevel.checkpoint()

    file, seen = load(agent(graph(do("a"), do("b", "a")))), []
    async with open_agent_file(file, workers={"own": doing(stop)}) as opened:
        with pytest.raises(RunStoppedError):
            async with opened.runtime.stream(lambda: opened.run(signal=signal, record=record)) as events:
                async for event in events:
                    seen.append((event.step_id, event.kind))
    assert seen == [("a", "started"), ("a", "ended")]
    assert [step.status for step in record.steps.values()] == ["succeeded", "not_started"]


async def test_a_resume_repeats_no_leaf_that_succeeded_and_refuses_a_changed_file(tmp_path):
    log, failures = [], [OSError("the network is down")]

    async def flaky(input, ctx):
        if failures:
            raise failures.pop()
        return input

    inner = graph(count("x"), loops=[repeat("x", "x", 5, until=op("eq", ref("result"), 2))])
    main = graph(
        call("c", "inner"), do("last", "c", input=[ref("nodes.c.x"), ref("config")]), output=ref("nodes.last")
    )
    workers = {"test": worker(log), "own": doing(flaky)}
    async with SqliteCheckpointStore(tmp_path / "runs.db") as store:

        async def attempt(config, input=None):
            file = load(agent(main, graphs={"inner": inner}, config=config))
            async with open_agent_file(file, workers=workers) as opened:
                return await opened.run(input, checkpoint=Checkpoint(store, "run"))

        with pytest.raises(OSError, match="network"):
            await attempt("old")
        for change in (["new"], ["old", "another input"]):
            with pytest.raises(CheckpointError) as caught:
                await attempt(*change)
            assert caught.value.code == "RUN_CHANGED"
        assert await attempt("old") == await attempt("old") == [2, "old"]
    assert log == ["c/x#1.0.0", "c/x#1.0.1"]


async def test_a_file_runs_as_a_job_on_a_worker_in_another_process(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    a_memory = {"id": "m", "key": "drink", "content": ref("input.drink")}
    loading = graph(
        leaf("load", type="CONTEXT.LOAD", input={"sources": [a_memory]}), output=ref("nodes.load")
    )
    file = load(agent(loading, deployment={"bindings": {"main": {"load": "far"}}}))
    async with (
        SqliteCheckpointStore(tmp_path / "jobs.db") as store,
        Runtime() as runtime,
        open_worker_process(runtime, "tests.support.agent_files:served"),
        anyio.create_task_group() as group,
    ):
        jobs = JobQueue(store)
        group.start_soon(jobs.work, runtime, {"load": file.plan})
        assert await jobs.result(await jobs.start("load", {"drink": "tea"})) == {
            "items": [{"id": "m", "content": "tea"}]
        }
        group.cancel_scope.cancel()


async def test_first_runs_that_start_together_unroll_a_graph_once_and_off_the_event_loop(monkeypatch):
    threads, unroll = [], _agent.Unrolled

    def watched(*arguments):
        threads.append(threading.get_ident())
        return unroll(*arguments)

    monkeypatch.setattr(_agent, "Unrolled", watched)
    async with open_agent_file(load(agent(graph(leaf("a")))), workers={"test": worker()}) as opened:
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(opened.run)
    assert len(threads) == 1
    assert threads != [threading.get_ident()]
