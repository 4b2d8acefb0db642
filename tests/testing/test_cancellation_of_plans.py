"""The check's points outside workers: in plans, in their branches, and in steps with their own handler."""

import anyio
import pytest

from ditto_trio import Graph, Runtime
from ditto_trio.testing import check_cancellation
from tests.testing.test_cancellation import Bank, by_scope, failure_of, line_of, retry_for_ever

pytestmark = pytest.mark.anyio


def scenario_of(fn):
    async def scenario():
        async with Runtime() as runtime:
            await runtime.plan(fn, name="pay")

    return scenario


async def test_points_are_before_and_after_a_plan_and_at_its_awaits():
    async def nap(plan):
        await anyio.sleep(0.001)

    assert by_scope(await check_cancellation(scenario_of(nap))) == [
        "plan pay before it starts",
        f"plan pay waiting at test_cancellation_of_plans.py:{line_of(nap, 'sleep')}",
        "plan pay as it returns",
    ]


def own_handler(transfer):
    return Graph("job").node("own", "BANK.TRANSFER", [], lambda *_: None, handler=transfer)


@pytest.mark.parametrize(
    "place",
    [
        lambda plan, transfer: transfer(plan, None),
        lambda plan, transfer: plan.plan(transfer, None),
        lambda plan, transfer: plan.gather(lambda branch: transfer(branch, None)),
        lambda plan, transfer: plan.run(own_handler(transfer), None),
    ],
    ids=["plan", "nested plan", "branch", "own handler"],
)
async def test_debit_without_its_credit_is_found_wherever_it_runs(place):
    bank = Bank()

    async def body(plan):
        bank.accounts.update(ann=1000, bob=0)
        await place(plan, bank.transfer)

    message = await failure_of(scenario_of(body), invariant=bank.balanced)
    assert "The invariant does not hold" in message
    assert 'await self.add("bob", 1)' in message


async def test_plan_that_swallows_the_cancellation_is_caught():
    async def deaf(plan):
        try:
            await anyio.sleep(0.01)
        except anyio.get_cancelled_exc_class():
            return

    assert "The plan 'pay' swallowed the cancellation" in await failure_of(scenario_of(deaf))


async def test_plan_that_never_stops_fails_the_check_and_is_ended():
    before = len(anyio.get_running_tasks())
    point = f"plan pay waiting at test_cancellation.py:{line_of(retry_for_ever, 'sleep')}, by scope"
    message = await failure_of(scenario_of(retry_for_ever), stop_within=0.1, replay=point)
    assert "The plan 'pay' was at" in message
    assert len(anyio.get_running_tasks()) == before


async def test_runtimes_own_combinators_pass():
    async def quick(plan):
        await plan.sleep(0.001)

    async def slow(plan):
        await plan.sleep(100)

    async def body(plan):
        await plan.race(quick, slow)
        await plan.timeout(100, quick)

    assert await check_cancellation(scenario_of(body), max_points=25)
