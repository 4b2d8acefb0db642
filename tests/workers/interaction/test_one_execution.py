import contextlib

import anyio
import pytest

from ditto_trio.checkpoints import Checkpoint, RunPausedError, SqliteCheckpointStore, UnknownOutcomeError
from ditto_trio.contracts import ErrorInfo
from ditto_trio.runtime import Graph, Retry, RunRecord, Runtime
from ditto_trio.workers import interaction
from ditto_trio.workers.interaction import ToolContext, ToolResult, ask_for_approval, observation_of, tool
from tests.support.interaction import cancel_when
from tests.support.tool_calls import ALLOW_ALL, runtime_with, tool_input

pytestmark = pytest.mark.anyio


def paying(**options):
    return Graph("g").node("pay", interaction.TOOL, [], lambda *_: tool_input("pay", amount=90), **options)


async def always(call, ctx):
    return True


@pytest.fixture
async def checkpoint(tmp_path):
    async with SqliteCheckpointStore(tmp_path / "runs.db") as store:
        yield Checkpoint(store, "run")


async def resume(checkpoint, pay, approver=ask_for_approval, **options):
    async with runtime_with(tools=[pay], approver=approver) as runtime:
        return (await runtime.run(paying(), None, checkpoint=checkpoint, **options))["pay"]


async def ask_and_answer(checkpoint, pay, answer):
    with pytest.raises(RunPausedError) as paused:
        await resume(checkpoint, pay)
    await checkpoint.answer(paused.value.questions[0].id, answer)


def payer(paid, first_fails=False, **options):
    @tool(**options)
    async def pay(amount: int):
        paid.append(amount)
        if first_fails and len(paid) == 1:
            raise TimeoutError("after the request was sent")
        return {17: "paid"}

    return pay


async def test_an_approved_call_that_raised_is_unknown_and_is_not_run_again(checkpoint):
    paid, record = [], RunRecord()
    pay = payer(paid, first_fails=True, requires_approval=True)
    await ask_and_answer(checkpoint, pay, True)
    with pytest.raises(TimeoutError):
        await resume(checkpoint, pay, record=record)
    with pytest.raises(UnknownOutcomeError):
        await resume(checkpoint, pay)
    assert (record.steps["pay"].status, paid) == ("unknown", [90])


@pytest.mark.parametrize(("idempotent", "expected"), [(False, [90]), (True, [90, 90])])
async def test_a_retry_repeats_an_approved_call_only_if_it_is_idempotent(idempotent, expected):
    paid = []
    pay = payer(paid, first_fails=True, requires_approval=True, idempotent=idempotent)
    async with runtime_with(tools=[pay], approver=always) as runtime:
        with contextlib.suppress(TimeoutError):
            await runtime.run(paying(retry=Retry(attempts=2, backoff=0)), None)
    assert paid == expected


async def test_a_return_value_with_no_json_form_is_stored_and_paid_once(checkpoint):
    paid = []
    for _ in range(2):
        assert (await resume(checkpoint, payer(paid))).structured_content == {"17": "paid"}
    assert paid == [90]


@pytest.mark.parametrize("still_required", [False, True])
async def test_a_denial_stands_when_the_tool_or_the_approver_has_changed(checkpoint, still_required):
    paid = []
    await ask_and_answer(
        checkpoint, payer(paid, requires_approval=True), {"approved": False, "reason": "Fraud."}
    )
    result = await resume(checkpoint, payer(paid, requires_approval=still_required), always)
    assert (result.error.code, paid) == ("APPROVAL_DENIED", [])
    assert result.error.message.endswith("Fraud.")


@pytest.mark.parametrize("still_required", [False, True])
async def test_edited_arguments_are_the_ones_that_run_and_the_model_is_told(checkpoint, still_required):
    paid = []
    edit = {"approved": True, "arguments": {"amount": 5}}
    await ask_and_answer(checkpoint, payer(paid, requires_approval=True), edit)
    result = await resume(checkpoint, payer(paid, requires_approval=still_required))
    assert paid == [5]
    assert '{"amount": 5}' in observation_of(result).message.content[0]["text"]


@pytest.mark.parametrize(
    ("edit", "code"),
    [({"arguments": {"amount": "5"}}, "INVALID_ARGUMENTS"), ({"args": {"amount": 5}}, "APPROVAL_DENIED")],
)
async def test_an_edit_that_is_wrong_runs_nothing(checkpoint, edit, code):
    paid = []
    pay = payer(paid, requires_approval=True)
    await ask_and_answer(checkpoint, pay, {"approved": True, **edit})
    assert ((await resume(checkpoint, pay)).error.code, paid) == (code, [])


async def test_a_tool_may_ask_for_its_own_approval(checkpoint):
    async def pay(amount: int, ctx: ToolContext):
        return "paid" if amount < 50 or await ask_for_approval(ctx.call, ctx.step) else "refused"

    await ask_and_answer(checkpoint, pay, True)
    assert (await resume(checkpoint, pay)).content == "paid"


async def test_tools_run_as_a_steps_handler_with_no_worker():
    def pay(amount: int, ctx: ToolContext[list]):
        ctx.deps.append(amount)

    paid = []
    async with Runtime(sandbox=ALLOW_ALL) as runtime:
        await runtime.run(paying(handler=interaction.tool_handler([pay], deps=paid)), None)
    assert paid == [90]


class Bank:
    def __init__(self):
        self.called = anyio.Event()

    async def list_tools(self, cursor): ...

    async def call_tool(self, name, arguments):
        self.called.set()
        if name == "slow":
            await anyio.sleep_forever()
        return ToolResult(status="unknown", error=ErrorInfo(code="MCP_NO_ANSWER", message="Gone."))


@pytest.mark.parametrize("name", ["slow", "lost"])
async def test_an_mcp_call_that_was_cancelled_or_lost_is_recorded_unknown(name):
    bank, record = Bank(), RunRecord()
    input = interaction.McpInput(operation="invoke", server="bank", call=tool_input(name).call)
    async with runtime_with(mcp={"bank": bank}) as runtime:
        if name == "slow":
            await cancel_when(bank.called.wait, lambda: runtime.invoke(interaction.MCP, input, record=record))
        else:
            assert (await runtime.invoke(interaction.MCP, input, record=record)).result.status == "unknown"
    assert [step.status for step in record.steps.values()] == ["unknown"]
