import runpy
import signal
import subprocess
import sys

import pytest

from tests.support.docs import ROOT, run_example

PRINTED = {
    "voice_agent": [
        "user: A table for two, please.",
        "tool: Table 4 is booked for 2.",
        "assistant: You have table four. [interrupted]",
        "user: Thanks, that is all.",
        "assistant: You are welcome.",
    ],
    "guardrail": [
        "It is open.",
        "[('agent assistant', 'succeeded'), ('agent guard', 'succeeded')]",
        "I cannot help with that.",
        "[('agent assistant', 'cancelled'), ('agent guard', 'succeeded')]",
    ],
}


@pytest.mark.anyio
@pytest.mark.parametrize("name", PRINTED)
async def test_an_agent_example_prints_what_it_should(name, capsys):
    await runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]()
    assert capsys.readouterr().out.splitlines() == PRINTED[name]


def test_the_research_agent_does_only_what_was_left_after_it_was_killed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    killed = subprocess.run(
        [sys.executable, ROOT / "examples/research_agent.py", "--crash"], capture_output=True
    )
    assert (killed.returncode, killed.stdout.count(b"searching")) == (-signal.SIGKILL, 3)
    search, report, tokens, *tree = run_example("research_agent")
    assert (search, tokens) == ("searching for tides", "800 tokens")
    assert report == "Report(findings=['Wind is cheap.', 'Sun is quick to build.', 'Tides are steady.'])"
    assert sum("agent researcher" in line for line in tree) == 3
