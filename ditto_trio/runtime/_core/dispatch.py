"""One attempt at a step: getting a replica, calling it, and moving on from one that refuses."""

import inspect
from types import CoroutineType
from typing import TYPE_CHECKING, Any

import anyio

from ditto_trio._support.ids import new_id
from ditto_trio.contracts import (
    MisuseError,
    NoWorkerAvailableError,
    StepTimeoutError,
    TransportError,
)

from .._describe.ports import Invocation, Transport
from .._workers.replica import Replica
from .._workers.router import Waiter
from .body import reap

if TYPE_CHECKING:
    from .step import StepRun

_LASTING_REFUSALS = ("INVALID_INPUT", "INVALID_REQUEST", "UNAUTHORIZED")  # waiting would not help


async def dispatch(step: "StepRun") -> Any:
    """Give the output of one attempt. The replica's slot is free again when this returns or raises."""
    run, spec, task, call = step.run, step.spec, step.task, step.call
    router, node = call.engine.router, spec.node.name
    pin = run.pins.get(spec.id) if run.pins else None
    home = run.home if spec.handler is None else call.engine.inline
    patience = call.options.wait_for_worker or call.options.wait_while_busy
    refusals: dict[Replica, TransportError] = {}
    waiter, wait_until = None, 0.0
    while True:
        replica = home
        if replica is None and not (patience and (waiter or router.is_awaited(node, pin))):
            replica = router.acquire(node, pin, refusals)
        if replica is None:
            if waiter is None:
                waiter, wait_until = (
                    Waiter(node, pin, not call.options.wait_for_worker),
                    anyio.current_time() + patience,
                )
            replica = await _wait_for_replica(step, waiter, refusals, wait_until)

        status_before, replica_before, step.replica = step.status, step.replica, replica
        step.begin_attempt()
        task.busy, task.grace = True, spec.cancel_grace
        shielded = (call.options.cancel_grace if spec.cancel_grace is None else spec.cancel_grace) > 0
        try:
            if shielded:
                task.scope.shield = not call.graceless
            if step.record is not None:
                step.announce_start(step.record)
            return await (
                call_replica(step, replica) if spec.timeout is None else _call_in_time(step, replica)
            )
        except TransportError as error:
            if replica.transport is None:  # a local handler's own remote call failed, after who knows what
                raise
            if error.status == "not_sent":
                step.refuse_attempt(status_before)
                step.replica = replica_before
                if error.code != "INVALID_INPUT":  # which says nothing about other calls
                    router.refused(replica)
            elif spec.idempotent and not call.stopping():
                step.end_with_error(error)
            else:
                raise
            refusals[replica] = error
        finally:
            task.busy = False
            if shielded:
                task.scope.shield = False
            if home is None:
                router.release(replica)
        await step.unless_stopping()


async def _wait_for_replica(
    step: "StepRun", waiter: Waiter, refusals: dict[Replica, TransportError], deadline: float
) -> Replica:
    router, node, pin = step.call.engine.router, waiter.node, waiter.pin
    if lost := [error for error in refusals.values() if error.status == "outcome_unknown"]:
        # It may go on at a replica that has not seen it, but does not wait for one.
        if replica := router.acquire(node, pin, refusals):
            return replica
        raise lost[-1]
    hopeless = [replica for replica, error in refusals.items() if error.code in _LASTING_REFUSALS]
    if hopeless and set(hopeless) >= set(router.able(node, pin)):
        raise refusals[hopeless[0]]
    waiter.avoid.update(hopeless)
    waiter.was_refused = bool(refusals)
    if anyio.current_time() < deadline:
        with anyio.CancelScope(deadline=deadline):
            if (replica := await router.wait(waiter)) is not None:
                if not step.call.stopping():
                    return replica
                router.release(replica)
        await step.unless_stopping()
    # "Busy" reads the same wherever the workers are. Anything else, such as a wrong token, must be seen.
    for error in refusals.values():
        if error.code != NoWorkerAvailableError.code:
            raise error
    raise router.none_available(node, pin) from next(iter(refusals.values()), None)


async def _call_in_time(step: "StepRun", replica: Replica) -> Any:
    try:
        with anyio.move_on_after(step.spec.timeout) as scope:
            step.timeout_at = scope.deadline
            return await call_replica(step, replica)
    except step.call.engine.cancelled_class:
        # If a handler's own `asyncio.timeout` fires in the same instant, each takes the cancellation for the
        # other's, and lets it through.
        step.call.stopping()
        if not scope.cancel_called or step.task.scope.cancel_called or step.call.cancelled:
            raise
    raise StepTimeoutError(f"{step.describe()} was cancelled after its timeout of {step.spec.timeout:g} s.")


async def call_replica(step: "StepRun", replica: Replica) -> Any:
    if replica.transport is not None:
        return await _call_remote(step, replica, replica.transport)
    engine = step.call.engine
    handler = step.spec.handler or replica.handlers[step.spec.node.name]
    ctx = step.context = engine.make_context(step)
    try:
        if engine.watcher is None:
            pending = handler(step.input, ctx)
        else:
            pending = engine.watcher.run_handler(step, handler, step.input, ctx)
        if type(pending) is not CoroutineType and not inspect.isawaitable(pending):
            raise MisuseError(f"The handler of {step.spec.node} must be an `async def` function.")
        output = await pending
    finally:
        step.context = None
        if step.nested_count or step.nested:
            step.nested_count = 0  # a retry's nested calls get the same idempotency keys again
            await reap(step)
    if step.paused:  # the handler caught the pause, but its question is still open
        raise step.pause()
    # It returned, so it has dealt with any remote call of its own that went wrong.
    step.unconfirmed = False
    return output


async def _call_remote(step: "StepRun", replica: Replica, transport: Transport) -> Any:
    call = step.call
    invocation = Invocation(
        id=new_id(),
        node=step.node,
        input=step.input,
        target=replica.address,
        source=call.within.replica.address if call.within and call.within.replica else None,
        execution=step.execution,
        idempotency_key=step.idempotency_key,
        deadline=min(call.deadline, step.timeout_at),
        trace={key: value for each in call.engine.instruments for key, value in each.trace().items()},
        report=step.report
        if call.streams or call.listeners or (call.received and call.received.report)
        else None,
        artifacts=call.engine.artifacts,
    )
    try:
        if call.engine.watcher is not None:
            return await call.engine.watcher.run_remote(step, transport.invoke, invocation)
        return await transport.invoke(invocation)
    except BaseException as raised:
        step.unconfirmed = not (isinstance(raised, Exception) or invocation.stop_confirmed)
        raise
    finally:
        if invocation.in_doubt:
            step.mark_unknown()
        if invocation.dropped_reports:
            for stream in call.streams:
                stream.dropped += invocation.dropped_reports
            if call.received is not None:
                call.received.dropped_reports += invocation.dropped_reports
