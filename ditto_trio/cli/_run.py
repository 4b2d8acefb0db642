"""`ditto-trio run`: the options for running an agent file."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ._check import listing_faults


def add_parser(subparsers: Any) -> None:
    summary = "Run an agent file, and print its output as JSON."
    signals = "SIGTERM lets running steps finish. Ctrl-C cancels them."
    parser = subparsers.add_parser("run", help=summary, description=f"{summary} {signals}")
    add = parser.add_argument
    add("file", help="an agent.json")
    add("--input", default="null", metavar="JSON", help="or - for standard input (default: null)")
    add(
        "--workers",
        metavar="MODULE:NAME",
        help="a mapping from names to definitions, beside the built-in ones",
    )
    add("--services", metavar="MODULE:NAME", help="a mapping from names to service profiles")
    add("--config", metavar="FILE", help="(default: ./ditto.yaml, if there is one)")
    add("--memory", default="ditto-memory.db", metavar="FILE", help="for MEMORY (default: ditto-memory.db)")
    add(
        "--checkpoint",
        metavar="FILE_OR_URL",
        help="a SQLite file or a postgresql:// URL; run again to resume",
    )
    add("--run-id", metavar="ID", help="in that store (default: made from the file's id and the input)")
    add("--timeline", type=Path, metavar="FILE", help="write an HTML timeline, even if the run fails")
    add("--backend", choices=["trio", "asyncio"], default="trio", help="(default: trio)")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    from ._running import run_file

    with listing_faults(arguments.file, sys.stderr):
        run_file(arguments)
