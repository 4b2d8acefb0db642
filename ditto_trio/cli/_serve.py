"""`ditto-trio serve` and its options."""

import argparse
import logging
import os
from functools import partial
from typing import Any

from ditto_trio.contracts import ConfigError

from ._target import find

TOKEN_VARIABLE = "DITTO_TRANSPORT_HTTP_WORKER_TOKEN"


def add_parser(subparsers: Any) -> None:
    summary = "Serve workers to other processes."
    signals = "SIGTERM stops intake and lets calls in flight finish. Ctrl-C cancels them."
    parser = subparsers.add_parser("serve", help=summary, description=f"{summary} {signals}")
    add = parser.add_argument
    add("target", metavar="MODULE:ATTRIBUTE", help="a mapping from worker ids to definitions")
    where = parser.add_mutually_exclusive_group(required=True).add_argument
    where("--http", metavar="HOST:PORT", help=f"listen there, with the token in {TOKEN_VARIABLE}")
    where("--nats", metavar="URL", help="join the queue groups on this NATS server")
    where("--ipc", action="store_true", help="use the channel that the parent process passed")
    add("--host-id", help="the same for all runtimes on a machine (default: its name)")
    add("--process-id", help="unique on that machine (default: from the port with --http, otherwise random)")
    add("--config", metavar="FILE", help="a ditto.yaml (default: only the environment)")
    add("--backend", choices=["trio", "asyncio"], default="trio", help="(default: trio)")
    add("--drain-timeout", type=float, default=30, metavar="SECONDS", help="for SIGTERM (default: 30)")
    add("--tls-cert", metavar="FILE", help="serve HTTPS with this PEM certificate chain")
    add("--tls-key", metavar="FILE", help="its private key, if that is in another file")
    add("--max-body-bytes", type=int, metavar="N", help="for HTTP (default: 1 MiB) and IPC (default: 16 MiB)")
    add("--nats-prefix", default="ditto", metavar="PREFIX", help="of its subjects (default: ditto)")
    add("--artifacts", metavar="REDIS_URL", help="an artifact store for large payloads")
    add("--otel", action="store_true", help="make spans with the tracer provider that the module has set")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    import anyio

    from ._serving import exit_with_parent, serve

    arguments.token = os.environ.get(TOKEN_VARIABLE, "")
    if arguments.http is not None and not arguments.token.strip():
        raise ConfigError(f"Set {TOKEN_VARIABLE} to a secret that the callers have too.")
    if (arguments.tls_cert and arguments.http is None) or (arguments.tls_key and not arguments.tls_cert):
        raise ConfigError("--tls-cert goes with --http, and --tls-key with --tls-cert.")
    if arguments.ipc:
        exit_with_parent()
    workers = find(arguments.target)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")  # unless the module did
    anyio.run(partial(serve, arguments, workers), backend=arguments.backend)
