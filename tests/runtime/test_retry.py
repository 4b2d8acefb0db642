import anyio
import pytest
import trio

from ditto_trio import (
    DittoError,
    ErrorInfo,
    NodeResult,
    Retry,
    RunRecord,
    RunStoppedError,
    StepTimeoutError,
    StopSignal,
    TransportError,
)
from tests.support.lab import DO, Gate, background, graph_of, lab, settle, step

both = pytest.mark.anyio


def scripted(*outcomes):
    async def action(ctx):
        outcome = outcomes[len(action.keys)]
        action.keys.append(ctx.idempotency_key)
        if outcome == "hang":
            await anyio.sleep_forever()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    action.keys = []
    return action


def failure(status="failed"):
    return NodeResult(node=DO, status=status, error=ErrorInfo(code="BUSY", message="later"))


async def attempt(action, **options):
    record = RunRecord()
    async with (
        lab() as runtime,
        background(runtime.run, graph_of(a=step(action, **options)), None, record=record),
    ):
        pass
    return record.steps["a"]


@both
async def test_nothing_is_retried_by_default():
    result = await attempt(scripted(OSError(), "ok"))
    assert (result.status, result.attempts) == ("failed", 1)


@both
async def test_retry_keeps_one_idempotency_key_that_other_runs_do_not_share():
    action, other = scripted(OSError(), failure(), "ok"), scripted("ok")
    result = await attempt(action, retry=Retry(attempts=3))
    await attempt(other)
    assert (result.status, result.output, result.error, result.attempts) == ("succeeded", "ok", None, 3)
    assert len(set(action.keys)) == 1 and other.keys[0] not in action.keys


@both
async def test_nested_calls_have_keys_of_their_own_that_a_retry_repeats():
    inner = scripted(1, OSError(), 1, 2)

    async def outer(ctx):
        await ctx.invoke(DO, inner)
        await ctx.invoke(DO, inner)

    await attempt(outer, retry=Retry())
    assert inner.keys[:2] == inner.keys[2:] and inner.keys[0] != inner.keys[1]


@both
async def test_last_failure_is_what_remains_when_attempts_run_out():
    last = OSError("last")
    assert (await attempt(scripted(OSError(), last), retry=Retry(attempts=2))).error is last
    result = await attempt(scripted(OSError(), failure()), retry=Retry(attempts=2))
    assert (result.status, result.output.status) == ("failed", "failed")


@both
@pytest.mark.parametrize("on", [OSError, (OSError, KeyError), lambda error: isinstance(error, OSError)])
async def test_only_the_errors_that_on_accepts_are_retried(on):
    result = await attempt(scripted(OSError(), ValueError(), "ok"), retry=Retry(on=on))
    assert (result.attempts, type(result.error)) == (2, ValueError)


@both
async def test_timeout_cancels_the_attempt_and_fails_the_step():
    gate = Gate()
    result = await attempt(gate, timeout=0.01, cancel_grace=100)
    assert (gate.outcome, result.status, type(result.error)) == ("cancelled", "failed", StepTimeoutError)


@both
@pytest.mark.parametrize("first", ["hang", failure("timeout"), TransportError("lost")])
@pytest.mark.parametrize(("idempotent", "attempts"), [(None, 1), (True, 2)])
async def test_attempt_that_may_have_worked_is_repeated_only_if_idempotent(first, idempotent, attempts):
    result = await attempt(scripted(first, "ok"), timeout=0.01, retry=Retry(), idempotent=idempotent)
    assert result.attempts == attempts


@pytest.mark.trio
async def test_backoff_doubles_and_holds_no_worker_slot(autojump_clock):
    times = []

    async def fail(ctx):
        times.append(trio.current_time())
        raise OSError

    graph = graph_of(a=step(fail, retry=Retry(attempts=4, backoff=1)))
    async with lab(concurrency=1) as runtime, background(runtime.run, graph, None):
        await trio.sleep(0.5)
        assert runtime.workers()[0].active == 0
    assert times == [0, 1, 3, 7]


@both
async def test_stop_ends_a_backoff_at_once_and_the_step_stays_failed():
    signal, record, error = StopSignal(), RunRecord(), OSError()
    graph = graph_of(a=step(scripted(error, "ok"), retry=Retry(backoff=1000), cancel_grace=1000))
    async with lab() as runtime, background(runtime.run, graph, None, signal=signal, record=record) as job:
        await settle()
        signal.stop()
    assert isinstance(job.error, RunStoppedError)
    assert (record.steps["a"].status, record.steps["a"].error, record.steps["a"].attempts) == (
        "failed",
        error,
        1,
    )


@both
@pytest.mark.parametrize(
    "lost",
    [
        DittoError("lost", code="OUTCOME_UNKNOWN"),
        DittoError("lost, and spelt the other way round", code="UNKNOWN_OUTCOME"),
        NodeResult(node=DO, status="failed", error=ErrorInfo(code="UNKNOWN_OUTCOME", message="lost")),
        NodeResult(node=DO, status="failed", error=ErrorInfo(code="OUTCOME_UNKNOWN", message="lost")),
    ],
)
async def test_write_that_a_store_left_in_doubt_is_unknown_and_repeated_only_if_idempotent(lost):
    retry = Retry(attempts=2, backoff=0)
    for options in ({}, {"retry": retry}):
        result = await attempt(scripted(lost, "ok"), **options)
        assert (result.status, result.attempts) == ("unknown", 1)
    assert (await attempt(scripted(lost, "ok"), retry=retry, idempotent=True)).status == "succeeded"


@both
@pytest.mark.parametrize("idempotent", [False, True])
async def test_attempt_that_answers_its_timeout_with_another_error_still_counts_as_timed_out(idempotent):
    async def action(ctx):
        try:
            await anyio.sleep_forever()
        finally:
            raise OSError

    record = RunRecord()
    graph = graph_of(a=step(action, timeout=0, retry=Retry(attempts=2), idempotent=idempotent))
    async with lab() as runtime:
        with pytest.raises(OSError):
            await runtime.run(graph, None, record=record)
    assert record.steps["a"].attempts == (2 if idempotent else 1)
