"""`ditto-trio chat`: talk to an agent, in the terminal or in a browser."""

import argparse
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "chat",
        help="talk to an agent, in the terminal or in a browser",
        description="Talk to an agent. With --model, no Python file is needed.",
    )
    add = parser.add_argument
    add("target", nargs="?", metavar="MODULE:AGENT", help="an Agent to import")
    add("--model", metavar="VENDOR:MODEL", help="the model, if there is no MODULE:AGENT")
    add(
        "--mcp",
        action="append",
        default=[],
        metavar="COMMAND",
        help="an MCP server to start; may be repeated",
    )
    add("--instructions", metavar="TEXT", help="what the model is told first")
    add(
        "--store", metavar="FILE_OR_URL", help="keep conversations in this SQLite file or PostgreSQL database"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--conversation", metavar="ID", help="the stored one to go on with (default: terminal)"
    )
    where.add_argument("--web", metavar="HOST:PORT", help="serve the chat app on loopback; port 0 picks one")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    import anyio

    from ._chatting import chat

    anyio.run(chat, arguments, backend="trio")
