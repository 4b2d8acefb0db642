"""No thread is abandoned, even when asyncio cancels every task as it does at exit."""

import asyncio
import threading
from functools import partial

import anyio
import pytest

from ditto_trio import RunRecord, Runtime, SandboxPolicy, ToolCall, create_interaction_worker
from ditto_trio._support.interruptible import run_interruptibly
from ditto_trio._support.waiting import in_thread
from ditto_trio.workers import interaction


class Work:
    def __init__(self):
        self.began, self.may_end, self.ended = threading.Event(), threading.Event(), False

    def __call__(self):
        self.began.set()
        assert self.may_end.wait(60)
        self.ended = True
        return "done"

    def cancel_all_tasks_during(self, async_fn):
        """Say whether the thread had ended when `async_fn` did, and whether that was cancelled."""

        async def main():
            seen, task = [], asyncio.create_task(async_fn())
            task.add_done_callback(lambda _: seen.append(self.ended))
            while not self.began.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            for _ in range(2):
                for other in asyncio.all_tasks() - {asyncio.current_task()}:
                    other.cancel()
                await asyncio.sleep(0.02)
            self.may_end.set()
            await asyncio.wait([task])
            return seen[0], task.cancelled()

        return asyncio.run(main())


def interruptibly(work):
    return run_interruptibly(work, anyio.lowlevel.checkpoint, anyio.CapacityLimiter(1))


@pytest.mark.parametrize("run", [in_thread, partial(in_thread, keep_result=True), interruptibly])
def test_the_cancellation_comes_after_the_thread_has_ended(run):
    work = Work()

    async def call():
        await run(work)

    assert work.cancel_all_tasks_during(call) == (True, True)


def test_a_plain_tool_is_waited_for_and_recorded_as_it_ended():
    work, record = Work(), RunRecord()

    @interaction.tool
    def pay() -> str:
        """Pay."""
        return work()

    async def call():
        workers, policy = [create_interaction_worker(tools=[pay])], SandboxPolicy(tools=["pay"])
        async with Runtime(workers=workers, sandbox=policy) as runtime:
            await runtime.invoke(interaction.TOOL, {"call": ToolCall(id="1", name="pay")}, record=record)

    assert work.cancel_all_tasks_during(call) == (True, True)
    assert [step.status for step in record.steps.values()] == ["succeeded"]
