"""The command line.

A sub-command is a module with `add_parser(subparsers)`, whose parser sets the default `run` to a function of
the parsed arguments. That function imports whatever is slow to import, and raises `DittoError` to fail.
"""

import argparse
import importlib
import os
import select
import sys
from collections.abc import Sequence

from ditto_trio.contracts import DittoError

_COMMANDS = ("serve", "report", "runs", "work", "chat", "mcp", "run", "check")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ditto-trio", description="Run agents, jobs and workers, and look into runs."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        importlib.import_module(f"{__package__}._{name}").add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status: 0, 1 after an error, 130 after Ctrl-C, or 141 if cut off."""
    arguments = build_parser().parse_args(argv)
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except DittoError as error:
        print("ditto-trio:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        if not _reader_has_gone():
            raise
        # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _reader_has_gone() -> bool:
    """Tell a closed standard output from a broken pipe of some tool's own."""
    output = select.poll()
    output.register(1, select.POLLERR | select.POLLHUP)
    return bool(output.poll(0))
