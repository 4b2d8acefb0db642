"""`ditto-trio runs`: starting, stopping and looking into durable runs, and giving them what they wait for."""

import argparse
import datetime
import json
import math
import os
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, get_args

import anyio

from ditto_trio._support.rules import DELAY, LIMIT
from ditto_trio._support.terminal import table
from ditto_trio.checkpoints import (
    Checkpoint,
    CheckpointError,
    RunInfo,
    RunState,
    RunStatus,
    SqlCheckpointStore,
    SqliteCheckpointStore,
)
from ditto_trio.contracts import ConfigError, DittoError, JsonValue, to_json
from ditto_trio.jobs import JobInfo, JobQueue, JobState, JobStatus

Action: TypeAlias = Callable[[SqlCheckpointStore, argparse.Namespace], Awaitable[None]]

STORE_HELP = "a SQLite file, or a postgresql:// URL"

_PAGE = 1000
_GOES_ON = "A job goes on by itself, and any other run when it is next called."


def add_parser(subparsers: Any) -> None:
    summary = "Start, stop, list and show durable runs, and give them what they wait for."
    parser = subparsers.add_parser("runs", help=summary, description=summary)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(name: str, action: Action, summary: str) -> Any:
        parser = actions.add_parser(name, help=summary, description=summary)
        parser.add_argument("store", help=STORE_HELP)
        if action not in (_list, _start):
            parser.add_argument("run_id", metavar="run", help="the run's id")
        parser.set_defaults(run=lambda arguments: anyio.run(_in_store, action, arguments))
        return parser

    option = add("list", _list, "List the runs.").add_argument
    option("--json", action="store_true", help="print JSON")
    option("--name", help="only runs of this job")
    option("--status", type=str.lower, choices=sorted({*get_args(RunStatus), *get_args(JobStatus)}))
    option("--older-than", type=float, default=0, metavar="SECONDS", help="since the run's start")
    option("--newer-than", type=float, default=math.inf, metavar="SECONDS")
    option("--after", default="", metavar="RUN", help="the last id of the page before")
    option("--limit", type=int, default=math.inf, metavar="N")
    show = add("show", _show, "Show a run's steps and open questions.")
    show.add_argument("--json", action="store_true", help="print JSON, with the steps' outputs")

    start = add("start", _start, "Queue a run of a job, and print its id.")
    start.add_argument("name", help="the job's name")
    start.add_argument("args", nargs="*", metavar="JSON", help="its arguments, such as 17 or '\"text\"'")
    start.add_argument("--run-id", help="starts it only once")
    start.add_argument("--at", metavar="TIME", help="not before this time, such as 2030-01-31T09:00+01:00")
    start.add_argument("--context", default="null", metavar="JSON", help="for the job's deps")
    start.add_argument("--version", help="only for workers that have this version of the job")
    add_temporal_options(start)
    option = add("stop", _stop, "Stop a job for good, and wait until its steps have ended.").add_argument
    option("--grace", type=float, default=math.inf, metavar="SECONDS", help="until its steps are cancelled")
    option("--timeout", type=float, default=math.inf, metavar="SECONDS", help="until this gives up waiting")
    add("requeue", _requeue, "Give a failed job its attempts again.")

    answer = add("answer", _answer, "Answer a question.")
    answer.add_argument("question", help="the question's id")
    answer.add_argument("answer", help="as JSON, such as true or '\"text\"'")
    send = add("send", _send, "Send a value to a run's plan.receive.")
    send.add_argument("topic")
    send.add_argument("value", help="as JSON")
    settle = add("settle", _settle, "Say what became of a step whose outcome is unknown.")
    settle.add_argument("step", help="the step's id, which is its idempotency key")
    decision = settle.add_mutually_exclusive_group(required=True)
    decision.add_argument("--output", metavar="JSON", help="it had its effect, and this is its output")
    decision.add_argument("--retry", action="store_true", help="let it run again")
    add("delete", _delete, "Delete a run. Calling it again then repeats every step.")


def add_temporal_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--temporal", metavar="HOST:PORT", help="let this Temporal server queue the jobs")
    parser.add_argument("--namespace", default="default", help="Temporal's (default: default)")
    parser.add_argument("--task-queue", default="ditto", metavar="NAME", help="Temporal's (default: ditto)")


def queue_of(store: SqlCheckpointStore, arguments: argparse.Namespace) -> JobQueue:
    if arguments.temporal is None:
        return JobQueue(store)
    from ditto_trio.adapters.temporal import TemporalJobQueue

    return TemporalJobQueue(
        store, arguments.temporal, namespace=arguments.namespace, task_queue=arguments.task_queue
    )


def store_at(place: str, *, create: bool = False) -> SqlCheckpointStore:
    """Give the store that a command line names, not yet open. Only with `create` may a file be missing."""
    if place.startswith(("postgresql://", "postgres://")):
        from ditto_trio.adapters.postgres import PostgresCheckpointStore

        return PostgresCheckpointStore(place)
    like_a_dsn = "://" in place or bool({"=", "@"} & set(place))  # which may hold a password
    if (like_a_dsn or not create) and not os.path.isfile(place):
        shown = "of that name" if like_a_dsn else repr(place)
        raise DittoError(f"There is no file {shown}. Give a SQLite store's path, or a postgresql:// URL.")
    return SqliteCheckpointStore(place)


async def _in_store(action: Action, arguments: argparse.Namespace) -> None:
    # Otherwise a mistyped path would be created, and list no runs.
    store = store_at(arguments.store, create=action is _start)
    if isinstance(store, SqliteCheckpointStore) and not await anyio.Path(arguments.store).exists():
        print(f"Creating the store {arguments.store!r}.", file=sys.stderr)
    async with store:
        await action(store, arguments)


async def _list(store: SqlCheckpointStore, arguments: argparse.Namespace) -> None:
    limit, now = LIMIT.check("--limit", arguments.limit), time.time()
    youngest = DELAY.check("--older-than", arguments.older_than) or -math.inf
    oldest = DELAY.check("--newer-than", arguments.newer_than)
    runs: list[RunInfo | JobInfo] = []
    after = arguments.after
    while len(runs) < limit and (page := await _page_after(store, after)):
        after = page[-1].id
        runs += [
            run
            for run in page
            if arguments.name in (None, _name_of(run))
            and arguments.status in (None, run.status)
            and youngest <= now - run.created_at < oldest
        ]
    del runs[min(limit, len(runs)) :]
    if arguments.json:
        print(json.dumps(to_json(runs), indent=2))
    else:
        rows = [(run.id, run.status, _time(run.updated_at), _name_of(run)) for run in runs]
        print(table(("RUN", "STATUS", "UPDATED", "JOB"), rows))


async def _page_after(store: SqlCheckpointStore, after: str) -> list[RunInfo | JobInfo]:
    """Give the next runs, and of those that are jobs, what their queue knows."""
    runs = await store.list_runs(after=after, limit=_PAGE)
    jobs = {job.id: job for job in await JobQueue(store).list_runs(after=after, limit=_PAGE)}
    return [jobs.get(run.id, run) for run in runs]


async def _show(store: SqlCheckpointStore, arguments: argparse.Namespace) -> None:
    state: RunState | JobState
    try:
        state = await JobQueue(store).inspect(arguments.run_id)
    except CheckpointError as error:
        if error.code != "RUN_NOT_FOUND":
            raise
        state = await Checkpoint(store, arguments.run_id).inspect()
    if arguments.json:
        print(json.dumps(to_json(state), indent=2))
    else:
        _print_run(state)


async def _start(store: SqlCheckpointStore, arguments: argparse.Namespace) -> None:
    args = [_parse(f"argument {number}", text) for number, text in enumerate(arguments.args, 1)]
    context = _parse("context", arguments.context)
    try:
        at = arguments.at and datetime.datetime.fromisoformat(arguments.at)
    except ValueError:
        raise ConfigError(f"--at takes a time like 2030-01-31T09:00+01:00, not {arguments.at!r}.") from None
    async with queue_of(store, arguments) as jobs:
        options = {"run_id": arguments.run_id, "at": at, "context": context, "version": arguments.version}
        print(await jobs.start(arguments.name, *args, **options))


async def _stop(store: SqlCheckpointStore, arguments: argparse.Namespace) -> None:
    jobs = JobQueue(store)
    await jobs.stop(arguments.run_id, arguments.grace, timeout=arguments.timeout)
    status = (await jobs.inspect(arguments.run_id)).info.status
    print("Stopped." if status == "stopped" else f"It had already {status}.")


async def _requeue(store: SqlCheckpointStore, arguments: argparse.Namespace) -> None:
    await JobQueue(store).requeue(arguments.run_id)
    print("Queued.")


async def _send(store: SqlCheckpointStore, arguments: argparse.Namespace) -> None:
    await Checkpoint(store, arguments.run_id).send(arguments.topic, _parse("value", arguments.value))
    print(f"Sent. {_GOES_ON}")


async def _answer(store: SqlCheckpointStore, arguments: argparse.Namespace) -> None:
    await Checkpoint(store, arguments.run_id).answer(arguments.question, _parse("answer", arguments.answer))
    print(f"Answered. {_GOES_ON}")


async def _settle(store: SqlCheckpointStore, arguments: argparse.Namespace) -> None:
    checkpoint = Checkpoint(store, arguments.run_id)
    if arguments.retry:
        await checkpoint.retry(arguments.step)
    else:
        await checkpoint.settle(arguments.step, _parse("output", arguments.output))
    print(f"Settled. {_GOES_ON}")


async def _delete(store: SqlCheckpointStore, arguments: argparse.Namespace) -> None:
    if not await store.delete(arguments.run_id):
        raise CheckpointError(f"This store has no run {arguments.run_id!r}.", code="RUN_NOT_FOUND")
    print("Deleted.")


def _parse(what: str, text: str) -> JsonValue:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        # Taking it for a string would store "True" as an answer, which approves nothing and cannot be undone.
        raise DittoError(
            f"The {what} is not JSON. Write true, false, a number, '\"text\"' or such."
        ) from None


def _print_run(state: RunState | JobState) -> None:
    info = state.info
    print(f"Run {info.id}: {info.status}, updated {_time(info.updated_at)}")
    if isinstance(info, JobInfo):
        details = {"Job": info.name, "Version": info.version, "Due": info.due_at and _time(info.due_at)}
        for label, detail in (details | {"Last error": info.error}).items():
            if detail:
                print(f"{label}: {detail}")
    print()
    rows = []
    for step in state.steps:
        graph = step.graph_id if step.round is None else f"{step.graph_id} (round {step.round})"
        status = "unknown (idempotent)" if step.status == "unknown" and step.idempotent else step.status
        rows.append((step.id, graph, step.step_id, step.node, status))
    print(table(("ID", "GRAPH", "STEP", "NODE", "STATUS"), rows))
    if state.questions:
        print()
        asked = [(q.id, q.step_id, json.dumps(q.content, ensure_ascii=False)) for q in state.questions]
        print(table(("QUESTION", "STEP", "CONTENT"), asked))


def _name_of(run: RunInfo | JobInfo) -> str:
    return run.name if isinstance(run, JobInfo) else ""


def _time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
