"""Runs random programs in every placement, and holds each record against what the handlers really did.

All runtimes are in this process and talk over real sockets, so one witness sees every handler. A scenario
is fixed by its seed, but its timing is not, so every rule here holds for any timing.

python -m tests.support.model_check FIRST_SEED COUNT
"""

import itertools
import logging
import math
import random
import sys
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

import anyio

from ditto_trio import (
    DittoError,
    ErrorInfo,
    Graph,
    NodeResult,
    Retry,
    RunRecord,
    Runtime,
    StepTimeoutError,
    StopSignal,
    define_worker,
)
from tests.support.both_ends import transport_to
from tests.support.lab import background
from tests.support.nats import NatsServer
from tests.support.placements import until
from tests.support.scenarios import ENOUGH, REMOTE, draw_scenario, jobs_in, parts_of


class Boom(DittoError):
    code = "BOOM"


@dataclass(eq=False)
class Deed:
    """One step that was bound, and how each of its handler's runs really went."""

    job: dict
    parent: "Deed | None"
    needs: list
    runs: list = field(default_factory=list)  # "running", "succeeded", "failed" or "cancelled"

    @property
    def caller(self):
        return self.parent.job["place"] if self.parent else "NEAR"

    def lineage(self):
        return [self, *(self.parent.lineage() if self.parent else [])]


class Witness:
    """Runs a program, is every worker's handler, and notes what really happens."""

    def begin(self, scenario):
        self.deeds, self.far_steps, self.faults = [], [], []
        self.reports, self.happenings, self.stopped = 0, itertools.count(), False
        self.troubles, self.cause = list(scenario.troubles), lambda trouble: None

    def happen(self):
        count = next(self.happenings)
        while self.troubles and self.troubles[0][0] <= count:
            self.cause(self.troubles.pop(0)[1])

    def running(self):
        return [deed for deed in self.deeds if "running" in deed.runs]

    # Running a program

    def bind(self, job, parent, needs=()):
        self.deeds.append(Deed(job, parent, list(needs)))
        return {"deed": len(self.deeds) - 1}

    def graph(self, jobs, parent):
        graph, bound = Graph("random"), {}

        def bind(index, job, *_):
            bound[index] = self.bind(job, parent, [self.deeds[bound[need]["deed"]] for need in job["needs"]])
            return bound[index]

        for index, job in enumerate(jobs):
            graph = graph.node(
                str(index),
                job["node"],
                [str(need) for need in job["needs"]],
                partial(bind, index, job),
                when=lambda *_, job=job: not job["skip"],
                timeout=job["timeout"],
                cancel_grace=job["grace"],
                idempotent=job["idempotent"],
                retry=Retry(attempts=job["attempts"]) if job["attempts"] > 1 else None,
            )
        return graph

    async def follow(self, plan, *, tree, parent):
        method, *parts = tree
        if method == "graph":
            await plan.run(self.graph(parts, parent), None)
            return
        branches = [partial(self.follow, tree=part, parent=parent) for part in parts]
        if method == "in turn":
            for branch in branches:
                await branch(plan)
        elif method == "catch":
            with suppress(DittoError):
                await branches[0](plan)
        elif method == "timeout":
            await plan.timeout(0.005, *branches)
        else:
            await getattr(plan, method)(*branches)

    async def handle(self, input, ctx):
        deed = self.deeds[input["deed"]]
        self._check_start(deed)
        run = len(deed.runs)
        deed.runs.append("running")
        try:
            self.happen()
            output = await self._behave(deed, run, ctx)
        except BaseException as error:
            deed.runs[run] = "failed" if isinstance(error, Exception) else "cancelled"
            raise
        else:
            deed.runs[run] = "failed" if isinstance(output, NodeResult) else "succeeded"
            return output or input
        finally:
            self.happen()

    async def _behave(self, deed, run, ctx):
        job = deed.job
        try:
            await self._report(ctx, job["reports"])
            if "inner" in job:
                await self._call_inner(deed, ctx, *job["inner"])
            await anyio.sleep(job["sleep"])
        except anyio.get_cancelled_exc_class():
            if job["on_cancel"] == "clean up":
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(0.003)
                    await self._report(ctx, 1 if job["timeout"] is None else 0)
            if job["on_cancel"] == "raise":
                raise Boom("in its cleanup") from None
            if job["on_cancel"] != "finish":
                raise
        if job["ending"] == "raise" or (job["ending"] == "fail once" and run == 0):
            raise Boom("on purpose")
        if job["ending"] == "doubt":
            ctx.mark_unknown()
        if job["ending"] == "failed result":
            return NodeResult(node=job["node"], status="failed", error=ErrorInfo(code="NO", message="no"))
        return None

    async def _call_inner(self, deed, ctx, how, inner):
        if how == "run":
            jobs = [{**job, "node": deed.job["node"]} for job in inner[1:]]
            await ctx.run(self.graph(jobs, deed), None)
        elif how == "invoke":
            plain = {"attempts": 1, "idempotent": False, "timeout": None, "grace": None}
            await ctx.invoke(inner["node"], self.bind(inner | plain, deed))
        else:
            await ctx.plan(partial(self.follow, tree=inner, parent=deed))

    async def _report(self, ctx, times):
        for _ in range(times):
            await ctx.report("word")
            self.reports += 1

    def _check_start(self, deed):
        job = deed.job
        rules = {
            "began before its dependencies had ended": any(
                need.job["place"] != "HASTY" and (not need.runs or "running" in need.runs)
                for need in deed.needs
            ),
            "began after the stop": self.stopped and deed.parent is None and job["place"] == "NEAR",
            "ran more often than its retry allows": len(deed.runs) >= job["attempts"],
            "ran again, and is not idempotent": not job["idempotent"] and {*deed.runs} - {"failed"},
        }
        self.faults += [(rule, deed) for rule, broken in rules.items() if broken]


class StepCollector:
    """An instrument that gives the witness the step records of a runtime whose calls have no `record=`."""

    def __init__(self, witness, places):
        self._witness, self._places = witness, places

    def call(self, kind, name, trace):
        return nullcontext()

    def step(self, step):
        self._witness.far_steps.append((self._places, step))
        return nullcontext()

    def trace(self):
        return {}


def runtime_at(witness, *places):
    return Runtime(workers=workers_at(witness, *places), instruments=[StepCollector(witness, places)])


def workers_at(witness, *places):
    return {
        f"{place}-{name}": define_worker(place, nodes={f"{place}.{name}": witness.handle}, concurrency=slots)
        for place in places
        for name, slots in (("DO", None), ("NARROW", 1))
    }


def route(runtime, place, transport, far):
    runtime.add_transport(transport)
    for worker in far.workers():
        if worker.address.worker_type == place:
            runtime.register_remote(
                address=worker.address, capabilities=worker.capabilities, transport_id=transport.id
            )


@asynccontextmanager
async def placements(broker):
    """Open the far runtimes and the transports to them. Give a function that checks one seed."""
    witness, patient = Witness(), {"timeout": math.inf, "stop_timeout": ENOUGH}
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        deep = await enter(runtime_at(witness, "DEEP"))
        onward = await enter(transport_to(deep, "ipc", **patient))
        far = await enter(runtime_at(witness, *REMOTE))
        route(far, "DEEP", onward, deep)
        transports = {
            place: await enter(transport_to(far, place.lower(), broker, **patient)) for place in REMOTE[:3]
        }
        transports["HASTY"] = await enter(transport_to(far, "ipc", id="hasty", stop_timeout=0))

        async def check(seed):
            scenario = draw_scenario(random.Random(seed))
            witness.begin(scenario)
            try:
                with anyio.fail_after(60):
                    async with Runtime(workers=workers_at(witness, "NEAR")) as near:
                        for place, transport in transports.items():
                            route(near, place, transport, far)
                        outcome = await play(scenario, witness, near)
                        assert not any(worker.active for worker in near.workers()), "a slot is still taken"
                    await transports["HASTY"].list_workers([])  # what it had sent has now arrived
                    await anyio.wait_all_tasks_blocked()
                    await until(lambda: not any(each.active for each in [*far.workers(), *deep.workers()]))
                return judge(scenario, witness, outcome)
            except Exception as error:
                error.add_note(
                    f"The seed is {seed}: {scenario.options}, {scenario.troubles}, {scenario.buffer}"
                )
                raise

        yield check


@dataclass
class Outcome:
    record: RunRecord = field(default_factory=RunRecord)
    left_running: list = field(default_factory=list)
    troubles: list = field(default_factory=list)
    error: BaseException | None = None
    returned: bool = False
    heard: int | None = None  # reports, if a stream was read to its end
    dropped: int = 0


async def play(scenario, witness, runtime):
    outcome, signal = Outcome(), StopSignal()

    async def call():
        options = {"record": outcome.record, "signal": signal, **scenario.options}
        try:
            witness.happen()
            if scenario.plan[0] == "graph":
                await runtime.run(witness.graph(scenario.plan[1:], None), None, **options)
            else:
                await runtime.plan(partial(witness.follow, tree=scenario.plan, parent=None), **options)
            outcome.returned = True
        finally:
            outcome.left_running = witness.running()
            witness.troubles.clear()

    async def watch():
        heard = 0
        async with runtime.stream(call, buffer=scenario.buffer) as events:
            try:
                async for event in events:
                    heard += event.kind == "report"
                    await anyio.sleep(0.0005 if scenario.buffer == 1 else 0)
            except DittoError:
                outcome.heard, outcome.dropped = heard, events.dropped
                raise
            outcome.heard, outcome.dropped = heard, events.dropped

    def cause(trouble):
        outcome.troubles.append(trouble)
        if trouble == "cancel":
            job.cancel()
        elif trouble.startswith("stop"):
            signal.stop({"stop": math.inf, "stop soon": 0.002, "stop now": 0}[trouble])
            witness.stopped = True
        else:
            runtime.request_close(0 if trouble == "close now" else math.inf)

    witness.cause = cause
    native = scenario.native and anyio.get_cancelled_exc_class().__name__ == "CancelledError"
    async with background(watch if scenario.buffer else call, native=native) as job:
        pass
    outcome.error = job.error
    return outcome


def judge(scenario, witness, outcome):
    """Raise if the promise was broken. Otherwise count the steps, by their place and status."""
    near_steps = [(["NEAR"], step) for graph in outcome.record.graphs for step in graph.steps.values()]
    faults, doubted, recorded, tally = witness.faults, [], set(), Counter()
    for places, step in [*near_steps, *witness.far_steps]:
        if step.input is None:
            assert step.status in ("not_started", "skipped"), step
            continue
        deed = witness.deeds[step.input["deed"]]
        doubted += [deed] if step.status == "unknown" or step.unknown_attempts else []
        if deed.caller in places:  # and not the record of one attempt, in the runtime that received it
            recorded.add(deed)
            tally[deed.job["place"], step.status] += 1
            faults += [(fault, step, deed) for fault in faults_of(step, deed)]

    undisturbed = not outcome.troubles and scenario.options["error_grace"] == math.inf
    undisturbed &= not any(job["timeout"] for job in jobs_in(scenario.plan))
    undisturbed &= not any(
        part[:1] in (["race"], ["timeout"]) for part in parts_of(scenario.plan) if type(part) is list
    )
    for deed in witness.deeds:
        protected = deed.parent is None and deed.job["grace"] == ENOUGH and deed.job["timeout"] is None
        rules = {
            "ran, and is in no record": deed.runs and deed not in recorded,
            "was cancelled for no reason": "cancelled" in deed.runs and undisturbed,
            "was cancelled within its grace": (
                "cancelled" in deed.runs and protected and "close now" not in outcome.troubles
            ),
            "outlived the call, and no record says unknown": (
                deed in outcome.left_running and not {*deed.lineage()} & {*doubted}
            ),
        }
        faults += [(rule, deed) for rule, broken in rules.items() if broken]
    assert not faults, "\n".join(map(describe, faults))

    assert outcome.error is None or isinstance(outcome.error, DittoError), repr(outcome.error)
    assert getattr(outcome.error, "code", None) != "UNEXPECTED_CANCELLATION"
    if outcome.returned and scenario.plan[0] == "graph":
        assert not {step.status for step in outcome.record.steps.values()} & {"not_started", "cancelled"}
    if outcome.heard is not None and not doubted:
        assert outcome.heard + outcome.dropped >= witness.reports, "reports have vanished"
    return tally


def faults_of(step, deed):
    job, runs, status = deed.job, deed.runs, step.status
    local = job["place"] == deed.caller
    # A remote attempt may be stopped on its way, before any handler has begun.
    last = runs[-1] if len(runs) == step.attempts and runs else None
    timed_out = isinstance(step.error, StepTimeoutError)
    may_be_unknown = any(each["place"] == "HASTY" or each["ending"] == "doubt" for each in jobs_in(job))
    rules = {
        "is still running": status == "running",
        "has a wrong count of attempts": step.attempts != len(runs) if local else step.attempts < len(runs),
        "ran": status in ("not_started", "skipped") and runs,
        "did not succeed": status == "succeeded" and ("succeeded" not in runs or step.output != step.input),
        "is in doubt": status == "succeeded" and job["ending"] == "doubt",
        "did not fail": status == "failed"
        and (last == "succeeded" or (last == "cancelled" and not timed_out)),
        "was not cancelled": status == "cancelled" and last in ("succeeded", "failed"),
        "has an outcome that is known": status == "unknown" and not may_be_unknown,
    }
    if job["place"] == "HASTY" and step.unknown_attempts:  # its attempts may have ended in any order
        del rules["did not fail"], rules["was not cancelled"]
    return [rule for rule, broken in rules.items() if broken]


def describe(fault):
    rule, *steps, deed = fault
    said = "".join(f", recorded {s.status} after {s.attempts} attempts with {s.error!r}" for s in steps)
    path = " < ".join(link.job["node"] for link in deed.lineage())
    job = {key: value for key, value in deed.job.items() if key != "inner"}
    return f"{path} {rule}: really {deed.runs}{said}; {job}"


async def check_many(broker, seeds):
    tally, failures = Counter(), 0
    async with placements(broker) as check:
        for seed in seeds:
            try:
                tally += await check(seed)
            except AssertionError as error:
                failures += 1
                print(*error.__notes__, str(error), sep="\n", flush=True)
    print(f"{len(seeds)} scenarios, {tally.total()} steps, {failures} failures: {sorted(tally.items())}")
    return failures


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # the failures are on purpose
    first, count = map(int, sys.argv[1:])
    with NatsServer() as nats:
        runs = {"trio": range(first, first + count, 2), "asyncio": range(first + 1, first + count, 2)}
        sys.exit(bool(sum(anyio.run(check_many, nats, runs[each], backend=each) for each in runs)))
