"""Agents across processes: placed on remote workers, and killed."""

import os
import subprocess
import sys

import pytest

from ditto_trio import Agent, RunRecord, Runtime, ToolContext
from ditto_trio.agents import TextDelta, tool
from ditto_trio.checkpoints import Checkpoint, RunPausedError
from ditto_trio.transports import open_worker_process
from tests.agents.placed import there
from tests.support.docs import ROOT
from tests.support.flows import EVERYTHING
from tests.support.model_server import openai_reply, serve


@pytest.mark.anyio
async def test_model_calls_and_tools_run_on_remote_workers_and_approvals_stay_here(store, monkeypatch):
    async def only_here() -> int:
        return os.getpid()

    async def with_deps(ctx: ToolContext[str]) -> str:
        return ctx.deps

    monkeypatch.chdir(ROOT)
    agent = Agent(tools=[tool(requires_approval=True)(there.function), only_here, with_deps])
    calls = [(name, name, {}) for name in ("there", "only_here", "with_deps")]
    checkpoint, record = Checkpoint(store, "run"), RunRecord()
    async with (
        serve(openai_reply(calls=calls), openai_reply("Do", "ne")) as model,
        Runtime(sandbox=EVERYTHING) as runtime,
    ):
        # Only the worker process knows of the model.
        env = {**os.environ, **model.env(), "DITTO_SHARED_SANDBOX_ALLOW_TOOLS": "*"}
        async with open_worker_process(runtime, "tests.agents.placed:workers", env=env):
            with pytest.raises(RunPausedError) as raised:
                await agent.run("Go", deps="kept", on=runtime, checkpoint=checkpoint)
            await checkpoint.answer(raised.value.questions[0].id, True)
            async with agent.stream(
                "Go", deps="kept", on=runtime, checkpoint=checkpoint, record=record
            ) as run:
                assert [event.text async for event in run if isinstance(event, TextDelta)] == ["Do", "ne"]
    far, near, deps = (message["content"] for message in model.requests[1].json["messages"][-3:])
    assert (int(far) != os.getpid(), int(near), deps) == (True, os.getpid(), "kept")
    assert record.steps["sample"].worker.process_id != runtime.process_id


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_after_sigkill_a_tree_of_agents_repeats_no_stored_model_call_and_no_tool(tmp_path):
    command = [sys.executable, "-m", "tests.agents.killed", tmp_path, "7"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) >= 3
