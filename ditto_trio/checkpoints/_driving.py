"""One call of a durable run: claiming it, checking that it is the same call, working, and letting go."""

import logging
import uuid
from contextlib import suppress
from typing import Any, NamedTuple

import anyio

from ditto_trio.contracts import RunStoppedError
from ditto_trio.runtime import Graph
from ditto_trio.runtime._durable import Driver

from ._calls import Replay
from ._contracts import CheckpointError, CheckpointStore, RunPausedError, RunStatus, UnknownOutcomeError
from ._entries import FORMAT, Entries, Entry
from ._format_1 import Format1, is_same_flow
from ._journal import RootJournal
from ._open_run import OpenRun
from ._track import Track
from ._values import recognise, shape_of
from ._writer import Writer

logger = logging.getLogger("ditto_trio.checkpoints")


class Terms(NamedTuple):
    """The options of a `Checkpoint`."""

    version: str | None
    lease: float
    create: bool
    retry_failed: bool
    sleep_in_process: bool


async def drive(driver: Driver, store: CheckpointStore, run_id: str, terms: Terms) -> Any:
    wanted = _header(driver, terms.version)
    existed = terms.create or bool((await store.read(run_id))[1])
    writer = Writer(store, run_id, terms.lease)
    texts = await writer.claim()
    vanished = (
        not terms.create and existed and not texts
    )  # it was deleted just now, and the claim has made it
    try:
        if vanished:
            raise CheckpointError(f"There is no run {run_id!r}.", code="RUN_NOT_FOUND")
        entries = Entries(run_id, texts)
        header = _match(run_id, entries, wanted, driver)
        group = anyio.create_task_group()
        run = OpenRun(store, run_id, driver, header, entries, writer, group)
    except BaseException:
        writer.close(None)
        await writer.run(lambda error: None)
        if vanished:
            with anyio.CancelScope(shield=True), suppress(CheckpointError):
                await store.delete(run_id)
        raise
    run.retry_failed, run.sleep_in_process = terms.retry_failed, terms.sleep_in_process
    if entries.header is None:
        run.put("run", header)

    result, raised = None, None
    with anyio.CancelScope() as scope:
        async with group:
            group.start_soon(writer.run, run.abort, name=f"checkpoint of {run_id}")
            try:
                result = await _work(run)
            except BaseException as error:  # or the task group would wrap it
                raised = error
            run.waiting.close()
            scope.shield = True

    if run.error is not None and run.error is not raised:
        if isinstance(raised, Exception | None):
            raise run.error
        if not run.is_cancelled:
            logger.error("Run %r failed while it was being cancelled", run_id, exc_info=run.error)
    if raised is not None:
        raise raised
    return result


def _header(driver: Driver, version: str | None) -> Entry:
    kind, name, args = driver.kind, driver.name, driver.args
    if kind == "plan":
        shape, input = None, recognise(f"An argument of the plan {name!r}", args, opaque=True)
    else:
        graph = args[0].graph if kind == "loop" else args[0]
        shape = shape_of(graph) if isinstance(graph, Graph) else None
        input = recognise(f"The input of the {kind} {name!r}", args[1])
    return {"call": f"the {kind} {name!r}", "version": version, "shape": shape, "input": input}


def _match(run_id: str, entries: Entries, wanted: Entry, driver: Driver) -> Entry:
    if (stored := entries.header) is None:
        return wanted | {"format": FORMAT, "seed": uuid.uuid4().hex, "finished": False}
    if stored["format"] == 1 and not driver.strict and is_same_flow(stored, driver.hint, entries):
        stored = stored | {"input": wanted["input"]}
    differences = {
        "call": f"it belongs to {stored['call']}, not to {wanted['call']}",
        "version": f"it was begun with version={stored['version']!r}, not {wanted['version']!r}",
        "shape": "its graph had other steps, nodes or dependencies",
        "input": "it was begun with another input",
    }
    for name, difference in differences.items():
        if stored[name] != wanted[name]:
            raise CheckpointError(
                f"Run {run_id!r} cannot be resumed: {difference}. Make the same call as before, "
                "use a new run id, or delete the run.",
                code="RUN_CHANGED",
            )
    return stored


async def _work(run: OpenRun) -> Any:
    """Do the work, and tell the writer how the run stands, however that ends."""
    status: RunStatus | None = "failed"
    try:
        replay = Replay(run)
        track = Track(replay, run.header["seed"], None, None, strict=run.driver.strict)
        journal = RootJournal(track, Format1(run) if run.began_as_format_1 else None)
        try:
            result = await run.driver.work(journal)
        except Exception as error:
            replay.groups.fail(error)
            raise
        if run.error is not None or run.waiting.pausing:  # a plan has swallowed it
            raise run.error or run.waiting.error()
        if run.has_gaps:
            status = "interrupted"
        elif journal.finish():
            status = "finished"
            if not run.finished:
                run.header = run.header | {"finished": True}
                run.put("run", run.header)
        return result
    except BaseException as error:
        status = _status_after(run, run.error or error)
        raise
    finally:
        run.writer.close("finished" if run.finished else status)


def _status_after(run: OpenRun, error: BaseException) -> RunStatus | None:
    if isinstance(error, RunStoppedError):
        return "stopped" if error.reason == "stopped" else "interrupted"
    if isinstance(error, RunPausedError | UnknownOutcomeError) and run.waiting.pausing:
        return "paused" if isinstance(error, RunPausedError) else "unknown"
    if run.error is not None and run.error.code == "RUN_CHANGED":
        return None
    return "failed" if isinstance(error, Exception) else "interrupted"
