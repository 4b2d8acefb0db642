import anyio
import pytest

from ditto_trio.workers.interaction import tool
from tests.support.interaction import cancel_when
from tests.support.tool_calls import call, runtime_with

pytestmark = pytest.mark.anyio


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(requires_approval=True)
    async def pay(amounts: list[int]):
        paid.extend(amounts)

    return pay


async def test_with_no_approver_the_call_is_denied(pay, paid):
    async with runtime_with(tools=[pay]) as runtime:
        result = await call(runtime, "pay", amounts=[1])
    assert (result.status, result.error.code, paid) == ("failed", "APPROVAL_DENIED", [])


@pytest.mark.parametrize("answer", [True, False, None, "no", 1])
async def test_only_true_approves(pay, paid, answer):
    async def approver(call, ctx):
        return answer

    async with runtime_with(tools=[pay], approver=approver) as runtime:
        result = await call(runtime, "pay", amounts=[1])
    assert (result.status, paid) == (("success", [1]) if answer is True else ("failed", []))


async def test_the_arguments_that_were_approved_are_the_ones_that_run(pay, paid):
    amounts = [1]

    async def approver(call, ctx):
        call.arguments["amounts"].append(100)
        amounts.append(1000)
        return True

    async with runtime_with(tools=[pay], approver=approver) as runtime:
        await call(runtime, "pay", amounts=amounts)
    assert paid == [1]


async def test_the_approver_is_asked_for_each_valid_call_that_needs_it(pay):
    asked = []

    async def approver(call, ctx):
        asked.append(call.arguments)
        return True

    async with runtime_with(tools=[pay, tool(lambda: "hi", name="free")], approver=approver) as runtime:
        await call(runtime, "free")
        for amounts in ([1], "invalid", [1]):
            await call(runtime, "pay", amounts=amounts)
    assert asked == [{"amounts": [1]}] * 2


async def test_an_approver_that_raises_approves_nothing(pay, paid):
    async def approver(call, ctx):
        raise OSError("the pager is down")

    async with runtime_with(tools=[pay], approver=approver) as runtime:
        with pytest.raises(OSError, match="pager"):
            await call(runtime, "pay", amounts=[1])
    assert paid == []


async def test_an_approval_that_comes_after_a_cancel_runs_nothing(pay, paid):
    asked = anyio.Event()

    async def approver(call, ctx):
        asked.set()
        with anyio.CancelScope(shield=True):
            while not ctx.cancelled:  # noqa: ASYNC110
                await anyio.sleep(0.001)
        return True

    async with runtime_with(tools=[pay], approver=approver) as runtime:
        await cancel_when(asked.wait, lambda: call(runtime, "pay", amounts=[1]))
    assert paid == []
