"""The command line.

A sub-command is a module with `add_parser(subparsers)`, whose parser sets the default `run` to a function of
the parsed arguments. That function imports whatever is slow to import, and raises `DittoError` to fail.
"""

import argparse
import importlib
import importlib.util
import sys
from collections.abc import Sequence

from ditto_trio.contracts import DittoError

_COMMANDS: list[str] = [
    "serve",
    "report",
    "runs",
    "work",
    "chat",
    "mcp",
    "run",
    "check",
]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ditto-trio", description="Serve workers, and look into runs.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        if importlib.util.find_spec(f"{__package__}._{name}"):
            importlib.import_module(f"{__package__}._{name}").add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status: 0, 1 after an error, or 130 after Ctrl-C."""
    arguments = build_parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except DittoError as error:
        print("ditto-trio:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
