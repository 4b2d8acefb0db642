"""`ditto-trio chat` in a real pseudo-terminal."""

import os
import pty
import select
import subprocess
import sys
from contextlib import contextmanager

import anyio

from tests.support.docs import ROOT
from tests.support.interaction import line_in

CHAT = ["-m", "ditto_trio.cli", "chat"]
HELPER = "tests.cli.served_agents:helper"
ENV = os.environ | {"PYTHONPATH": str(ROOT), "NO_COLOR": "1"}
# Only a process's controlling terminal turns Ctrl-C into a signal.
ON_TERMINAL = (
    "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)


class Screen:
    def __init__(self, fd, process):
        self.fd, self.process, self.unread = fd, process, b""

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def until(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.fd], [], [], 40)[0], self.unread
            try:
                self.unread += os.read(self.fd, 4096)
            except OSError:
                raise AssertionError(self.unread.decode()) from None
        seen, _, self.unread = self.unread.partition(text.encode())
        return seen.decode()

    def turn(self, keys):
        self.type(keys)
        return self.until("\n> ")


def wait_for(note):
    anyio.run(line_in, note)


@contextmanager
def chatting(folder, *args):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", ON_TERMINAL, *CHAT, *args]
    with subprocess.Popen(command, stdin=theirs, cwd=folder, env=ENV) as process:
        os.close(theirs)
        try:
            screen = Screen(ours, process)
            screen.until("\n> ")
            yield screen
        finally:
            process.kill()
            os.close(ours)


def test_a_chat_shows_tools_asks_for_approval_and_takes_ctrl_c_as_stop(tmp_path):
    with chatting(tmp_path, HELPER) as screen:
        assert "Heard hé after 0." in screen.turn("hé\n")
        seen = screen.turn("look\n")
        assert "-> look {}" in seen
        assert "<- look success: Snow" in seen
        assert "\x1b" not in seen

        screen.type("pay\ny\n")  # typed ahead, so it is no answer
        screen.until("Allow pay {}?")
        assert "Too dear" in screen.turn("Too dear\n").partition("Heard")[2]
        screen.type("pay\n")
        screen.until("Allow pay {}?")
        assert "Stopped." in screen.turn("\x03")
        assert not (tmp_path / "paid").exists()
        screen.type("pay\n")
        screen.until("Allow pay {}?")
        assert "Heard Paid" in screen.turn("Y\n")

        screen.type("wait\n")
        wait_for(tmp_path / "started")
        assert "<- wait cancelled" in screen.turn("\x03")

        screen.type("block\n")
        wait_for(tmp_path / "blocking")
        screen.type("\x03")
        wait_for(tmp_path / "told")
        screen.type("\x03")
        screen.until("Waiting for a tool")
        (tmp_path / "go").touch()
        assert "<- block success: Unblocked" in screen.until("Stopped.")
        screen.until("\n> ")

        assert "TOOL_FAILED" in screen.turn("crash\n")
        assert "Heard again" in screen.turn("again\n")
        screen.type("\x03")
        assert screen.process.wait(60) == 130


def test_a_pipe_gets_plain_answers_approves_nothing_and_goes_on_from_a_store(tmp_path):
    def chat(lines):
        command = [sys.executable, *CHAT, HELPER, "--store", "chats.db"]
        return subprocess.run(command, input=lines.encode(), capture_output=True, cwd=tmp_path, env=ENV)

    first = chat("\ufeffhi\r\n\r\npay\r\ny")
    assert (first.returncode, (tmp_path / "paid").exists()) == (0, False), first.stderr
    assert b"\nHeard hi after 0.\n" in first.stdout
    second = chat("more\ncrash\nnever\n")
    assert b"Heard more after 8." in second.stdout
    assert (second.returncode, b"never" in second.stdout) == (1, False)
