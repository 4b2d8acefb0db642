"""`ditto-trio work`: a process that runs jobs."""

import argparse
import logging
import math
import signal
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import anyio

from ditto_trio._support.kept import without_groups
from ditto_trio._support.rules import DELAY
from ditto_trio.config import load_config
from ditto_trio.contracts import ConfigError
from ditto_trio.jobs import Job
from ditto_trio.runtime import Runtime

from ._runs import STORE_HELP, add_temporal_options, queue_of, store_at
from ._target import find


def add_parser(subparsers: Any) -> None:
    summary = "Run jobs from a queue."
    signals = "SIGTERM lets running steps end, and hands their runs to other workers. Ctrl-C cancels them."
    parser = subparsers.add_parser("work", help=summary, description=f"{summary} {signals}")
    add = parser.add_argument
    add("target", metavar="MODULE:JOBS", help="a mapping from names to plan functions, agents or Jobs")
    add("--store", required=True, help=STORE_HELP)
    runtime = parser.add_mutually_exclusive_group().add_argument
    runtime("--runtime", metavar="MODULE:FUNCTION", help="makes the Runtime, with its workers and sandbox")
    runtime("--config", metavar="FILE", help="a ditto.yaml, for a runtime without workers")
    add("--concurrency", type=int, default=10, metavar="N", help="runs at a time (default: 10)")
    add(
        "--lease",
        type=float,
        default=10,
        metavar="SECONDS",
        help="until a dead worker is replaced (default: 10)",
    )
    add(
        "--retention",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="of finished runs (default: no end)",
    )
    add("--drain-timeout", type=float, default=30, metavar="SECONDS", help="for SIGTERM (default: 30)")
    add("--backend", choices=["trio", "asyncio"], default="trio", help="(default: trio)")
    add_temporal_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    DELAY.check("--drain-timeout", arguments.drain_timeout)
    jobs = find(arguments.target, like="app:JOBS")
    if not isinstance(jobs, Mapping) or not jobs:
        raise ConfigError(f"{arguments.target} must map names to jobs, like {{'refund': refund}}.")
    if not arguments.runtime and not arguments.config:  # nobody has given a sandbox that could allow them
        jobs = {name: _on_its_own_runtime(job) for name, job in jobs.items()}
    make_runtime = find(arguments.runtime, like="app:make_runtime") if arguments.runtime else None
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")  # unless the module did
    anyio.run(_work, arguments, jobs, make_runtime, backend=arguments.backend)


def _on_its_own_runtime(job: Any) -> Job:
    return replace(job, own_runtime=True) if isinstance(job, Job) else Job(job, own_runtime=True)


async def _work(arguments: argparse.Namespace, jobs: Mapping[str, Any], make_runtime: Any) -> None:
    async def close_on(signals: AsyncIterator[int]) -> None:
        async for number in signals:
            runtime.request_close(timeout := arguments.drain_timeout if number == signal.SIGTERM else 0)
            # For what is not on that runtime: deps, hooks, and agents that have their own.
            group.cancel_scope.deadline = min(group.cancel_scope.deadline, anyio.current_time() + timeout)

    if make_runtime is None:
        unopened = Runtime(config=load_config(arguments.config))
    elif not hasattr(unopened := make_runtime() if callable(make_runtime) else make_runtime, "__aenter__"):
        raise ConfigError(f"{arguments.runtime} must return a Runtime, or be an @asynccontextmanager of one.")

    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(store_at(arguments.store, create=True))
        queue = await stack.enter_async_context(queue_of(store, arguments))
        runtime = await stack.enter_async_context(unopened)
        signals = stack.enter_context(anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT))
        print(f"Working on {', '.join(map(str, jobs))}", flush=True)
        limits = {name: getattr(arguments, name) for name in ("concurrency", "lease", "retention")}
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(close_on, signals)
                await queue.work(runtime, jobs, **limits)
                group.cancel_scope.cancel()
        except BaseExceptionGroup as errors:
            raise without_groups(errors) from None
