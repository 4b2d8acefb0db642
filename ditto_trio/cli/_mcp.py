"""`ditto-trio mcp`: serve an agent to an MCP client."""

import argparse
import contextlib
import logging
import signal
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ditto_trio.agents import Agent


def add_parser(subparsers: Any) -> None:
    summary = "Serve an agent as an MCP server on standard input and output."
    details = (
        "Its one tool has the agent's name and takes a task. SIGTERM and Ctrl-C stop the runs in flight."
    )
    parser = subparsers.add_parser("mcp", help=summary, description=f"{summary} {details}")
    parser.add_argument("target", metavar="MODULE:AGENT", help="an Agent to import")
    parser.add_argument("--backend", choices=["trio", "asyncio"], default="trio", help="(default: trio)")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    import anyio

    from ._agents import find_agent

    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the protocol alone
        agent = find_agent(arguments.target)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")  # unless the module did
    anyio.run(_serve, agent, backend=arguments.backend)


async def _serve(agent: "Agent[Any, Any]") -> None:
    import anyio

    from ditto_trio.adapters.mcp import serve_mcp_stdio

    from ._agents import until

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        await until(lambda: anext(signals), lambda: serve_mcp_stdio(agent))
