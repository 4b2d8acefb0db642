import asyncio
import inspect
import math
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress

import anyio
import pytest
import trio
import trio.testing

from ditto_trio import ConfigError, Graph, Runtime, WorkerAddress, define_worker
from ditto_trio.testing import check_cancellation

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def scenario_of(handler, *steps, **options):
    graph = Graph("job")
    for step in steps or ["work"]:
        graph = graph.node(step, "T.WORK", [], lambda input, _, step=step: step)

    async def scenario():
        async with Runtime(workers=[define_worker("T", nodes={"T.WORK": handler})]) as runtime:
            await runtime.run(graph, None, **options)

    return scenario


async def failure_of(scenario, **options):
    with pytest.raises(AssertionError) as caught:
        await check_cancellation(scenario, **options)
    return str(caught.value)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def by_scope(names):
    return [name.removesuffix(", by scope") for name in names if name.endswith(", by scope")]


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


class Bank:
    def __init__(self):
        self.accounts = {"ann": 1000, "bob": 0}

    async def add(self, account, amount):
        await anyio.sleep(0.001)
        self.accounts[account] += amount

    def balanced(self):
        return sum(self.accounts.values()) == 1000

    async def transfer(self, _, ctx):
        await self.add("ann", -1)
        await self.add("bob", 1)


async def test_debit_without_its_credit_names_the_step_and_the_line_and_can_be_replayed():
    bank = Bank()
    message = await failure_of(scenario_of(bank.transfer, "pay"), invariant=bank.balanced)
    assert "Step 'pay' (T.WORK) of graph 'job'" in message
    assert f"line {line_of(Bank.transfer, 'bob')}, in transfer" in message
    assert "The invariant does not hold: it returned False." in message

    bank, replay = Bank(), re.search(r"replay='(.*)'", message)[1]
    assert (
        await failure_of(scenario_of(bank.transfer, "pay"), invariant=bank.balanced, replay=replay) == message
    )
    assert bank.accounts == {"ann": 999, "bob": 0}


async def test_shielded_transfer_passes():
    bank = Bank()

    async def transfer(_, ctx):
        with anyio.CancelScope(shield=True):
            await bank.transfer(_, ctx)

    assert len(by_scope(await check_cancellation(scenario_of(transfer), invariant=bank.balanced))) == 4


async def test_transfer_with_a_grace_passes():
    bank = Bank()
    assert await check_cancellation(scenario_of(bank.transfer, cancel_grace=30), invariant=bank.balanced)


async def test_points_are_before_and_after_steps_at_reports_and_at_awaits(anyio_backend):
    async def work(_, ctx):
        await ctx.report("half")
        for _ in range(2):
            await anyio.sleep(0.001)

    report, wait = (f"test_cancellation.py:{line_of(work, text)}" for text in ("report", "sleep"))
    names = await check_cancellation(scenario_of(work))
    assert by_scope(names) == [
        "job/work before it starts",
        f"job/work reporting at {report}",
        f"job/work waiting at {wait}",
        f"job/work waiting at {wait} #2",
        "job/work as it ends",
    ]
    native = {"by task.cancel()", "by task.cancel() twice"} if anyio_backend == "asyncio" else set()
    assert {name.rpartition(", ")[2] for name in names} == {"by scope", *native}


async def test_cancel_before_a_step_keeps_its_handler_from_running(anyio_backend):
    ran = []

    async def work(step, ctx):
        ran.append(step)

    ways = ["by scope", "by task.cancel()"] if anyio_backend == "asyncio" else ["by scope"]
    for way in ways:
        await check_cancellation(scenario_of(work), replay=f"job/work before it starts, {way}")
    assert ran == []


async def test_cancel_at_a_report_is_found_though_nobody_listens():
    bank = Bank()

    async def transfer(_, ctx):
        bank.accounts["ann"] -= 1
        await ctx.report("debited")
        bank.accounts["bob"] += 1

    assert 'await ctx.report("debited")' in await failure_of(scenario_of(transfer), invariant=bank.balanced)


async def test_cancel_between_two_steps_is_found():
    state = {}

    async def change(amount, ctx):
        state["owed"] += amount

    async def scenario():
        state["owed"] = 0
        async with Runtime(workers=[define_worker("T", nodes={"T.CHANGE": change})]) as runtime:
            await runtime.invoke("T.CHANGE", 1)
            await runtime.invoke("T.CHANGE", -1)

    async def invariant():
        assert state["owed"] == 0, "money is owed"

    message = await failure_of(scenario, invariant=invariant)
    assert "money is owed" in message
    assert "replay='T.CHANGE as it ends, by scope'" in message


async def test_points_of_parallel_and_nested_steps_are_reached_under_every_schedule():
    inner = Graph("inner").node("leaf", "T.WORK", [], lambda *_: None)

    async def work(step, ctx):
        await (anyio.lowlevel.checkpoint() if step is None else ctx.run(inner, None))

    scenario = scenario_of(work, "a", "b", "c")
    first, second = [set(by_scope(await check_cancellation(scenario))) for _ in range(2)]
    expected = {
        f"job/{step} > inner/leaf waiting at test_cancellation.py:{line_of(work, 'await')}" for step in "abc"
    }
    assert expected <= first & second


async def test_remote_steps_have_points():
    class Echo:
        id, available = "echo", True

        async def invoke(self, invocation):
            await anyio.sleep(0.001)

    async def scenario():
        async with Runtime(transports=[Echo()]) as runtime:
            address = WorkerAddress(worker_id="far", worker_type="T", host_id="other", process_id="1")
            runtime.register_remote(address=address, capabilities=["T.FAR"], transport_id="echo")
            await runtime.invoke("T.FAR", None)

    assert [name.split()[1] for name in by_scope(await check_cancellation(scenario))] == [
        "before",
        "waiting",
        "as",
    ]


async def test_swallowed_cancel_is_caught_and_raising_it_again_passes():
    def work(raise_again):
        async def handler(_, ctx):
            try:
                await anyio.sleep(0.01)
            except anyio.get_cancelled_exc_class():
                if raise_again:
                    raise

        return scenario_of(handler)

    message = await failure_of(work(raise_again=False))
    assert (
        f"swallowed the cancellation: it was raised at test_cancellation.py:{line_of(work, 'sleep')}"
        in message
    )
    assert await check_cancellation(work(raise_again=True))


async def test_timeout_of_a_handlers_own_is_not_a_swallowed_cancel():
    async def work(_, ctx):
        with anyio.move_on_after(0.001):
            await anyio.sleep_forever()
        with anyio.move_on_after(0.001, shield=True):
            await anyio.sleep_forever()
        with anyio.move_on_after(0.001, shield=True):
            time.sleep(0.002)  # noqa: ASYNC251 (the deadline passes without the event loop noticing)
            await anyio.sleep_forever()

    assert await check_cancellation(scenario_of(work))


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_swallowed_cancel_is_caught_at_a_sleep_that_is_already_due():
    async def work(_, ctx):
        with anyio.CancelScope() as sleep, suppress(trio.Cancelled):
            sleep.deadline = anyio.current_time()
            await anyio.sleep_forever()

    assert "swallowed the cancellation" in await failure_of(scenario_of(work))


async def retry_for_ever(*_):
    while True:
        try:
            return await anyio.sleep(0.01)
        except BaseException:
            continue


async def hang_behind_a_shield(*_):
    try:
        await anyio.sleep(0.01)
    except anyio.get_cancelled_exc_class():
        with anyio.CancelScope(shield=True):
            await anyio.sleep_forever()


async def retry_in_a_child_task(*_):
    async with anyio.create_task_group() as group:
        group.start_soon(retry_for_ever)


@pytest.mark.parametrize(
    ("handler", "line"),
    [
        (retry_for_ever, "return await anyio.sleep(0.01)"),
        (hang_behind_a_shield, "await anyio.sleep_forever()"),
        (retry_in_a_child_task, "async with anyio.create_task_group()"),
    ],
)
async def test_handler_that_never_stops_fails_the_check_and_is_ended(handler, line):
    before, tracer = len(anyio.get_running_tasks()), sys.gettrace()
    first_wait = line_of(handler, "async with" if handler is retry_in_a_child_task else "sleep(0.01)")
    point = f"job/work waiting at test_cancellation.py:{first_wait}"
    message = await failure_of(scenario_of(handler), stop_within=0.2, replay=f"{point}, by scope")
    assert "still running 0.2 s after the cancellation" in message
    assert line in message.partition("was at")[2]
    assert (len(anyio.get_running_tasks()), sys.gettrace()) == (before, tracer)


async def test_handler_that_is_stuck_in_a_thread_is_named_before_the_thread_ends(monkeypatch):
    written, told = [], threading.Event()

    class Terminal:
        def write(self, text):
            written.append(text)
            told.set()

    async def work(_, ctx):
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(told.wait)

    monkeypatch.setattr(sys, "stderr", Terminal())
    point = f"job/work waiting at test_cancellation.py:{line_of(work, 'run_sync')}"
    message = await failure_of(scenario_of(work), stop_within=0.1, replay=f"{point}, by scope")
    assert "run_sync(told.wait)" in message
    assert "run_sync(told.wait)" in written[0]


def test_spinning_handler_fails_under_a_virtual_clock_too():
    async def main():
        return await failure_of(scenario_of(retry_for_ever), stop_within=0.3)

    assert "still running" in trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


async def test_scenario_that_never_ends_fails():
    async def work(_, ctx):
        await anyio.sleep_forever()

    assert "had not ended after 0.1 s" in await failure_of(scenario_of(work), timeout=0.1)


@pytest.mark.parametrize("fixed", [False, True])
async def test_leaked_task_is_caught_and_ended_and_a_bystander_is_left_alone(fixed):
    alive = set()

    async def heartbeat(name, scope):
        alive.add(name)
        with scope:
            try:
                await anyio.sleep_forever()
            finally:
                alive.remove(name)

    async def work(_, ctx):
        wanted.set()
        scope = anyio.CancelScope()
        outer.start_soon(heartbeat, object(), scope)
        try:
            await anyio.sleep(0.01)
            scope.cancel()
        finally:
            if fixed:
                scope.cancel()

    async def start_bystander():
        await wanted.wait()
        outer.start_soon(heartbeat, "bystander", anyio.CancelScope())

    wanted = anyio.Event()
    async with anyio.create_task_group() as outer:
        outer.start_soon(start_bystander)
        if fixed:
            assert await check_cancellation(scenario_of(work))
        else:
            assert re.search(r"was left running.\n.*in heartbeat", await failure_of(scenario_of(work)))
        assert alive == {"bystander"}
        outer.cancel_scope.cancel()


async def test_task_that_belongs_to_nobody_is_caught(anyio_backend):
    async def work(_, ctx):
        if anyio_backend == "trio":
            tasks.append(trio.lowlevel.spawn_system_task(anyio.sleep_forever))
        else:
            tasks.append(asyncio.create_task(anyio.sleep_forever()))

    tasks, before = [], len(anyio.get_running_tasks())
    message = await failure_of(scenario_of(work))
    assert "fails even when it is not cancelled" in message
    assert "was left running" in message
    assert len(anyio.get_running_tasks()) == before


async def test_leaked_process_is_caught_and_ended_and_a_bystander_is_left_alone():
    started, bystanders, popen = [], [], subprocess.Popen.__init__

    def start_process():
        if not bystanders:  # a plain thread does not inherit the scenario's context
            thread = threading.Thread(target=lambda: bystanders.append(subprocess.Popen(["sleep", "100"])))
            thread.start()
            thread.join()
        started.append(subprocess.Popen(["sleep", "100"]))
        return started[-1]

    async def work(_, ctx):
        process = start_process()
        await anyio.sleep(0.01)
        process.kill()
        process.wait()

    try:
        message = await failure_of(scenario_of(work))
        assert f"The child process {started[-1].pid} (sleep) was left running." in message
        assert not any(is_running(process.pid) for process in started)
        assert bystanders[0].poll() is None
        assert subprocess.Popen.__init__ is popen
    finally:
        bystanders[0].kill()
        bystanders[0].wait()


@pytest.mark.parametrize("fixed", [False, True])
async def test_process_of_the_event_loop_is_seen_too(fixed):
    started = []

    async def work(_, ctx):
        with anyio.CancelScope(shield=True):
            process = await anyio.open_process(["sleep", "100"], stdin=None, stdout=None, stderr=None)
        started.append(process)
        try:
            await anyio.sleep(0.001)
            process.kill()
        except anyio.get_cancelled_exc_class():
            if fixed:
                process.kill()
            raise

    if fixed:
        assert await check_cancellation(scenario_of(work))
    else:
        assert "(sleep) was left running" in await failure_of(scenario_of(work))
    for process in started:
        await process.aclose()


@asyncio_only
@pytest.mark.parametrize("cancels", [1, 2])
async def test_shield_in_the_scenarios_own_task_is_caught_by_native_cancellation(cancels):
    state = {}

    async def work(_, ctx):
        await anyio.sleep(0.01)

    async def close_after_one():
        with anyio.CancelScope(shield=True):
            await scenario_of(work)()
            state["open"] = False

    async def close_after_two():
        async with Runtime(workers=[define_worker("T", nodes={"T.WORK": work})]) as runtime:
            task = asyncio.gather(runtime.invoke("T.WORK", None), return_exceptions=True)
            try:
                await asyncio.wait([task])
            finally:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([task])
                    state["open"] = False

    async def scenario():
        state["open"] = True
        await (close_after_one if cancels == 1 else close_after_two)()

    message = await failure_of(scenario, invariant=lambda: not state["open"])
    assert message.startswith(
        f"The scenario is not safe to cancel by task.cancel(){' twice' * (cancels - 1)}."
    )


async def test_error_in_place_of_the_cancellation_is_caught():
    async def scenario():
        try:
            await scenario_of(retry_for_ever)()
        except anyio.get_cancelled_exc_class():
            raise ValueError("cleanup broke") from None

    assert "raised ValueError('cleanup broke') in place of" in await failure_of(scenario)


async def test_sample_is_bounded_seeded_and_has_every_kind_of_point():
    async def work(_, ctx):
        await anyio.sleep(0.001)

    scenario = scenario_of(work, *"abcdefghij")
    samples = [
        set(by_scope(await check_cancellation(scenario, max_points=3, seed=seed))) for seed in (1, 1, 2)
    ]
    assert samples[0] == samples[1] != samples[2]
    assert sorted(name.split()[1] for name in samples[0]) == ["as", "before", "waiting"]


async def test_scenarios_own_error_comes_out_as_it_is():
    async def work(_, ctx):
        raise KeyError("plain bug")

    with pytest.raises(KeyError, match="without having been cancelled"):
        await check_cancellation(scenario_of(work))


async def test_check_that_would_check_nothing_fails():
    async def work(_, ctx):
        pass

    async with Runtime(workers=[define_worker("T", nodes={"T.WORK": work})]) as runtime:
        assert "must open its Runtime itself" in await failure_of(lambda: runtime.invoke("T.WORK", None))
    assert "never reached" in await failure_of(scenario_of(work), replay="job/gone as it ends, by scope")


@pytest.mark.parametrize(
    "options", [{"replay": "nonsense"}, {"max_points": 0}, {"stop_within": -1}, {"invariant": False}]
)
async def test_wrong_options_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        await check_cancellation(scenario_of(retry_for_ever), **options)


async def test_cancelling_the_check_ends_its_scenario():
    ended = []

    async def work(_, ctx):
        scope.cancel()
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    with anyio.CancelScope() as scope:
        await check_cancellation(scenario_of(work), timeout=math.inf)
    assert scope.cancelled_caught
    assert ended


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("method", ["start_soon", "start"])
async def test_shielded_task_left_in_a_trio_nursery_is_ended_and_trio_is_left_as_it_was(method, monkeypatch):
    monkeypatch.setattr("ditto_trio.testing._leftovers._POLITENESS", 0)
    before = dict(vars(trio.Nursery)), dict(vars(trio.CancelScope)), trio.lowlevel.spawn_system_task

    async def stubborn(task_status=trio.TASK_STATUS_IGNORED):
        task_status.started()
        with trio.CancelScope(shield=True):
            await trio.sleep_forever()

    async def work(_, ctx):
        await outer.start(stubborn) if method == "start" else outer.start_soon(stubborn)

    async with trio.open_nursery() as outer:
        assert "stubborn' was left running" in await failure_of(scenario_of(work))
        assert not outer.child_tasks
    assert (vars(trio.Nursery), vars(trio.CancelScope), trio.lowlevel.spawn_system_task) == before
