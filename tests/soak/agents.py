"""The soak's agents, sub-agents and jobs. Their model is a real server, and the prompt is its script."""

import json
from contextlib import asynccontextmanager
from functools import partial

import anyio

from ditto_trio import Agent, DittoError, RunRecord, StopSignal
from ditto_trio.agents import AgentError, Conversation
from ditto_trio.checkpoints import SqliteCheckpointStore
from ditto_trio.jobs import Job, JobQueue
from ditto_trio.workers.infer import HttpProvider
from tests.support.streaming_model import TOKEN

running_tools = set()


async def look_up(call: str, sleep: float, fail: bool) -> str:
    """Take some time."""
    running_tools.add(call)
    try:
        await anyio.sleep(sleep)
        if fail:
            raise DittoError("on purpose")
        return "found"
    finally:
        running_tools.remove(call)


def script(rng, arguments):
    slowly = {"gap": 0.005} if rng.random() < 0.3 else {}
    return json.dumps({"rounds": 1, "arguments": arguments, "tokens": 3, **slowly})


def question(rng):
    arguments = {"call": str(rng.random()), "sleep": rng.choice([0, 0.02]), "fail": rng.random() < 0.03}
    return arguments, script(rng, arguments)


async def two_steps(plan, sleep: float):
    await plan.invoke("DIRECT.WORK", {"sleep": sleep, "fail": False}, wait_for_worker=60)
    return await plan.receive("go")


class Agents:
    def __init__(self, helper, boss, jobs):
        self.helper, self.boss, self.jobs = helper, boss, jobs

    async def one_run(self, rng, tally, *, delegate):
        arguments, prompt = question(rng)
        agent, prompt = (self.boss, script(rng, {"task": prompt})) if delegate else (self.helper, prompt)
        history, record, signal = Conversation(), RunRecord(), StopSignal()
        trouble, outcome = rng.choice(["none", "none", "cancel", "stop", "leave"]), "cut short"
        try:
            with anyio.move_on_after(rng.uniform(0, 0.2) if trouble == "cancel" else None):
                async with agent.stream(prompt, history=history, record=record, signal=signal) as run:
                    async for _ in run:
                        if trouble == "stop" and rng.random() < 0.3:
                            signal.stop(grace=rng.choice([0, 1]))
                        elif trouble == "leave" and rng.random() < 0.3:
                            break
                    else:
                        assert run.result.output == TOKEN * 3
                        outcome = "answered"
        except AgentError:
            assert arguments["fail"] or signal.stopped
        assert arguments["call"] not in running_tools
        assert all(step.status != "running" for graph in record.graphs for step in graph.steps.values())
        Conversation(history.messages)  # which refuses a call that has no result
        tally[f"agents {outcome}"] += 1

    async def one_job(self, rng, tally):
        jobs, kind = self.jobs, rng.choice(["agent", "answered", "stopped"])
        arguments, prompt = question(rng)
        if kind == "agent" and not arguments["fail"]:
            await jobs.result(await jobs.start("agent", prompt))
        else:
            run_id = await jobs.start("two_steps", rng.choice([0, 0.02]))
            await anyio.sleep(rng.uniform(0, 0.1))
            if kind == "stopped":
                await jobs.stop(run_id)
                assert (await jobs.inspect(run_id)).info.status == "stopped"
            else:
                await jobs.send(run_id, "go", 7)
                assert await jobs.result(run_id) == 7


@asynccontextmanager
async def open_agents(runtime, origin, folder):
    model = HttpProvider("vllm:m", base_url=f"{origin}/v1")
    helper = Agent(model, name="helper", description="Looks things up.", tools=[look_up])
    boss = Agent(model, name="boss", tools=[helper])
    async with (
        helper,
        boss,
        SqliteCheckpointStore(f"{folder}/jobs.db") as store,
        anyio.create_task_group() as group,
    ):
        jobs = JobQueue(store)
        known = {"two_steps": two_steps, "agent": Job(helper, own_runtime=True)}
        # The soak keeps its event loop full, so on a busy machine a short lease would lapse.
        group.start_soon(partial(jobs.work, runtime, known, lease=300))
        yield Agents(helper, boss, jobs)
        group.cancel_scope.cancel()
