"""`ditto-trio runs`: looking into durable runs, and giving them what they wait for."""

import argparse
import datetime
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import anyio

from ditto_trio._support.terminal import table
from ditto_trio.checkpoints import (
    Checkpoint,
    CheckpointError,
    CheckpointStore,
    RunInfo,
    RunState,
    SqlCheckpointStore,
    SqliteCheckpointStore,
)
from ditto_trio.contracts import DittoError, JsonValue, to_json

Action: TypeAlias = Callable[[CheckpointStore, argparse.Namespace], Awaitable[None]]


def add_parser(subparsers: Any) -> None:
    summary = "List and show durable runs, answer their questions, and settle their unknown steps."
    parser = subparsers.add_parser("runs", help=summary, description=summary)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(name: str, action: Action, summary: str) -> Any:
        parser = actions.add_parser(name, help=summary, description=summary)
        parser.add_argument("store", help="a SQLite file, or a postgresql:// URL")
        if action is not _list:
            parser.add_argument("run_id", metavar="run", help="the run's id")
        parser.set_defaults(run=lambda arguments: anyio.run(_in_store, action, arguments))
        return parser

    add("list", _list, "List the runs.").add_argument("--json", action="store_true", help="print JSON")
    show = add("show", _show, "Show a run's steps and open questions.")
    show.add_argument("--json", action="store_true", help="print JSON, with the steps' outputs")
    answer = add("answer", _answer, "Answer a question. The run goes on when it is next called.")
    answer.add_argument("question", help="the question's id")
    answer.add_argument("answer", help="as JSON, such as true or '\"text\"'")
    settle = add("settle", _settle, "Say what became of a step whose outcome is unknown.")
    settle.add_argument("step", help="the step's id, which is its idempotency key")
    decision = settle.add_mutually_exclusive_group(required=True)
    decision.add_argument("--output", metavar="JSON", help="it had its effect, and this is its output")
    decision.add_argument("--retry", action="store_true", help="let it run again")
    add("delete", _delete, "Delete a run. Calling it again then repeats every step.")


async def _in_store(action: Action, arguments: argparse.Namespace) -> None:
    async with store_at(arguments.store) as store:
        await action(store, arguments)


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


async def _list(store: CheckpointStore, arguments: argparse.Namespace) -> None:
    runs: list[RunInfo] = []
    while page := await store.list_runs(after=runs[-1].id if runs else "", limit=1000):
        runs += page
    if arguments.json:
        print(json.dumps(to_json(runs), indent=2))
    else:
        print(table(("RUN", "STATUS", "UPDATED"), [(r.id, r.status, _time(r.updated_at)) for r in runs]))


async def _show(store: CheckpointStore, arguments: argparse.Namespace) -> None:
    state = await Checkpoint(store, arguments.run_id).inspect()
    if arguments.json:
        print(json.dumps(to_json(state), indent=2))
    else:
        _print_run(state)


async def _answer(store: CheckpointStore, arguments: argparse.Namespace) -> None:
    await Checkpoint(store, arguments.run_id).answer(arguments.question, _parse("answer", arguments.answer))
    print("Answered. The run goes on when it is next called.")


async def _settle(store: CheckpointStore, arguments: argparse.Namespace) -> None:
    checkpoint = Checkpoint(store, arguments.run_id)
    if arguments.retry:
        await checkpoint.retry(arguments.step)
    else:
        await checkpoint.settle(arguments.step, _parse("output", arguments.output))
    print("Settled. The run goes on when it is next called.")


async def _delete(store: CheckpointStore, arguments: argparse.Namespace) -> None:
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


def _print_run(state: RunState) -> None:
    print(f"Run {state.info.id}: {state.info.status}, updated {_time(state.info.updated_at)}\n")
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


def _time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
