"""One attempt at a step: getting a replica, calling it, and moving on from one that refuses."""

import inspect
import math
import uuid
from types import CoroutineType
from typing import TYPE_CHECKING, Any

import anyio

from ditto_trio.contracts import GraphError, NoWorkerAvailableError, StepTimeoutError, TransportError

from .._context import WorkerContext
from .._describe.options import WhileBusy
from .._describe.ports import Invocation, Transport
from .._workers.replica import Replica
from .call import reap

if TYPE_CHECKING:
    from .step import StepRun

# Nobody tells us when a remote worker has room again, so a waiting step asks this often.
_REMOTE_POLL = 0.05
_LASTING_REFUSALS = ("INVALID_INPUT", "INVALID_REQUEST", "UNAUTHORIZED")  # waiting would not help


async def dispatch(step: "StepRun") -> Any:
    """Give the output of one attempt. The replica's slot is free again when this returns or raises."""
    run, spec, branch, call = step.run, step.spec, step.branch, step.call
    router = call.engine.router
    pin = run.pins.get(spec.id) if run.pins else None
    refusals: dict[Replica, TransportError] = {}
    wait_until = None
    while True:
        replica = run.home or router.acquire(spec.node.name, pin, refusals)
        if replica is None:
            wait_until = wait_until or anyio.current_time() + call.options.wait_for_worker
            replica = await _wait_for_replica(step, pin, refusals, wait_until)

        before = step.status, step.replica, step.unconfirmed
        step.status, step.replica, step.unconfirmed = "running", replica, False
        step.attempts += 1
        branch.busy, branch.grace = True, spec.cancel_grace
        shielded = (call.options.cancel_grace if spec.cancel_grace is None else spec.cancel_grace) > 0
        try:
            if shielded:
                branch.scope.shield = not call.graceless
            if step.record is not None:
                step.announce_start(step.record)
            return await (_call(step, replica) if spec.timeout is None else _call_in_time(step, replica))
        except TransportError as error:
            if replica.transport is None:  # a local handler's own remote call failed, after who knows what
                raise
            if error.status == "not_sent":
                step.status, step.replica, step.unconfirmed = before
                step.attempts -= 1
            elif spec.idempotent and not call.stopping():
                step.status, step.error = "unknown", error
            else:
                raise
            refusals[replica] = error
        finally:
            branch.busy = False
            if shielded:
                branch.scope.shield = False
            if run.home is None:
                router.release(replica)
        await step.unless_stopping()


async def _wait_for_replica(
    step: "StepRun", pin: str | None, refusals: dict[Replica, TransportError], deadline: float
) -> Replica:
    router, node = step.call.engine.router, step.spec.node.name
    if lost := [error for error in refusals.values() if error.status == "outcome_unknown"]:
        raise lost[-1]
    hopeless = [replica for replica, error in refusals.items() if error.code in _LASTING_REFUSALS]
    if hopeless and set(hopeless) >= set(router.able(node, pin)):
        raise refusals[hopeless[0]]
    if isinstance(step.call.options.wait_for_worker, WhileBusy) and not router.able(node, pin):
        raise router.none_available(node, pin)
    while (now := anyio.current_time()) < deadline:
        replica = None
        with anyio.move_on_after(min(deadline - now, _REMOTE_POLL if router.has_remote(node) else math.inf)):
            replica = await router.wait(node, pin, refusals)
        if replica is None and anyio.current_time() < deadline:
            replica = router.acquire(node, pin, ())
            if replica is not None:  # a new round, or only the nearest replicas would be asked again
                refusals.clear()
        if replica is not None and not step.call.stopping():
            return replica
        if replica is not None:
            router.release(replica)
        await step.unless_stopping()
    # "Busy" reads the same wherever the workers are. Anything else, such as a wrong token, must be seen.
    for error in refusals.values():
        if error.code != NoWorkerAvailableError.code:
            raise error
    raise router.none_available(node, pin) from next(iter(refusals.values()), None)


async def _call_in_time(step: "StepRun", replica: Replica) -> Any:
    with anyio.move_on_after(step.spec.timeout) as scope:
        step.timeout_at = scope.deadline
        return await _call(step, replica)
    raise StepTimeoutError(f"{step.describe()} was cancelled after its timeout of {step.spec.timeout:g} s.")


async def _call(step: "StepRun", replica: Replica) -> Any:
    if replica.transport is not None:
        return await _call_remote(step, replica, replica.transport)
    ctx = WorkerContext(step)
    try:
        pending = replica.handlers[step.spec.node.name](step.input, ctx)
        if type(pending) is not CoroutineType and not inspect.isawaitable(pending):
            raise GraphError(f"The handler of {step.spec.node} must be an `async def` function.")
        output = await pending
    finally:
        ctx._live = None
        if step.nested_count:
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
        id=str(uuid.uuid4()),
        node=step.node,
        input=step.input,
        target=replica.address,
        source=call.step.replica.address if call.step and call.step.replica else None,
        execution=step.execution,
        idempotency_key=step.idempotency_key,
        deadline=min(call.deadline, step.timeout_at),
        trace={key: value for each in call.engine.instruments for key, value in each.trace().items()},
        report=step.report if call.streams or call.forward else None,
        artifacts=call.engine.artifacts,
    )
    try:
        return await transport.invoke(invocation)
    except BaseException as raised:
        # The doubt must outlast a retry that no worker takes.
        lost = isinstance(raised, TransportError) and raised.status == "outcome_unknown"
        step.unconfirmed = lost or not (isinstance(raised, Exception) or invocation.stop_confirmed)
        raise
