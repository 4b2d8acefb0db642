"""`ditto-trio mcp`, with the official SDK's client."""

import json
import os
import signal
import sys

import anyio
import pytest
from mcp import Client, MCPError, StdioServerParameters

from ditto_trio.adapters.mcp import create_mcp_server
from ditto_trio.agents import Agent
from ditto_trio.cli import main
from ditto_trio.testing import ScriptedProvider
from tests.support.docs import ROOT
from tests.support.interaction import cancel_when, is_running, line_in

pytestmark = pytest.mark.anyio

AGENTS = "tests.cli.served_agents"


async def test_a_client_gets_answers_and_progress_and_its_cancel_stops_the_run(
    tmp_path, anyio_backend, caplog
):
    args = ["-m", "ditto_trio.cli", "mcp", f"{AGENTS}:helper", "--backend", anyio_backend]
    command = StdioServerParameters(
        command=sys.executable, args=args, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}
    )
    progress = []

    async def hear(count, total, message):
        progress.append((count, message))

    async def ask(task, **options):
        result = await client.call_tool("helper", {"task": task}, **options)
        return result.is_error, result.content[0].text

    async with Client(command, mode="auto" if anyio_backend == "trio" else "legacy") as client:
        (offered,) = (await client.list_tools()).tools
        assert (offered.name, offered.description, offered.input_schema["required"]) == (
            "helper",
            "Helps.",
            ["task"],
        )
        assert await ask("look", progress_callback=hear) == (False, "Heard Snow\x1b[2J after 2.")
        assert sorted(progress)[:2] == [(1, "helper calls look"), (2, "look: success")]

        await cancel_when(lambda: line_in(tmp_path / "started"), lambda: ask("wait"))
        pid = int(await line_in(tmp_path / "ended"))

        assert await ask("hi") == (False, "Heard hi after 0.")
        assert "APPROVAL_DENIED" in (await ask("pay"))[1]
        failed, why = await ask("crash")
        assert (failed, "TOOL_FAILED" in why, "SECRET" in why) == (True, True, False)
        assert (await ask(7))[0]
        with pytest.raises(MCPError, match="only tool"):
            await client.call_tool("other", {})

        (tmp_path / "started").unlink()
        (tmp_path / "ended").unlink()
        async with anyio.create_task_group() as group:
            group.start_soon(terminate_once_started, tmp_path, pid)
            with pytest.raises(MCPError):
                await ask("wait")
        assert (await line_in(tmp_path / "ended"), is_running(pid)) == (str(pid), False)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]  # no noise on the wire


async def terminate_once_started(folder, pid):
    await line_in(folder / "started")
    os.kill(pid, signal.SIGTERM)


async def test_a_typed_answer_is_structured_content():
    from tests.cli.served_agents import Sky

    agent = Agent(ScriptedProvider('{"snow": true}'), name="sky", output_type=Sky)
    async with Client(create_mcp_server(agent)) as client:
        result = await client.call_tool("sky", {"task": "Well?"})
    assert result.structured_content == json.loads(result.content[0].text) == {"snow": True}


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("app.py", "like app:agent"),
        (f"{AGENTS}:tools", "must be an Agent"),
        (f"{AGENTS}:needy", "needs deps"),
    ],
)
def test_a_wrong_target_is_named_and_nothing_reaches_standard_output(target, expected, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["mcp", target]) == 1
    output, errors = capsys.readouterr()
    assert (output, expected in errors) == ("", True)
