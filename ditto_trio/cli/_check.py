"""`ditto-trio check`: what is wrong with an agent file."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from ditto_trio.contracts import DittoError


def add_parser(subparsers: Any) -> None:
    summary = "Say what is wrong with an agent file, without running it."
    parser = subparsers.add_parser("check", help=summary, description=summary)
    parser.add_argument("file", help="an agent.json")
    parser.add_argument("--mermaid", action="store_true", help="print a Mermaid flowchart of a valid file")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    from ditto_trio.agentfiles import load_agent_file

    with listing_faults(arguments.file, sys.stderr if arguments.mermaid else sys.stdout):
        file = load_agent_file(arguments.file)
    print(file.render_mermaid().rstrip() if arguments.mermaid else f"{arguments.file} is valid.")


@contextmanager
def listing_faults(path: str, to: TextIO) -> Iterator[None]:
    """Print the faults of an `AgentFileError`, one to a line, and raise a short error in its place."""
    from ditto_trio._support.terminal import printable
    from ditto_trio.agentfiles import AgentFileError

    try:
        yield
    except AgentFileError as error:
        if not error.diagnostics:
            raise
        for diagnostic in error.diagnostics:
            print(printable(str(diagnostic)), file=to, flush=True)
        count = len(error.diagnostics)
        raise DittoError(f"{path}: {count} fault{'s' * (count != 1)}.", code=error.code) from None
