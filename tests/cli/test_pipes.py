import os
import subprocess
import sys

import pytest

from ditto_trio.cli import _check, main
from tests.support.docs import ROOT

FILE = str(ROOT / "tests/agentfiles/inbox-v1.json")


@pytest.mark.parametrize(
    "command", [["chat", "tests.cli.served_agents:helper"], ["check", FILE, "--mermaid"]]
)
def test_a_command_whose_reader_has_gone_ends_quietly(command):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as output:
        ended = subprocess.run(
            [sys.executable, "-m", "ditto_trio.cli", *command],
            input=b"hello\nagain\n",
            stdout=output,
            stderr=subprocess.PIPE,
            cwd=ROOT,
        )
    assert (ended.returncode, ended.stderr.decode()) == (141, "")


def test_any_other_broken_pipe_is_not_hidden(monkeypatch):
    def broken(arguments):
        raise BrokenPipeError

    monkeypatch.setattr(_check, "_run", broken)
    with pytest.raises(BrokenPipeError):
        main(["check", FILE])
