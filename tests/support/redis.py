"""A Redis server of the test's own, on loopback."""

import signal
import subprocess
import time
from contextlib import contextmanager

from tests.support.programs import free_port, require_program

PASSWORD = "hunter2/@:"


class RedisServer:
    """Use as a context manager. It saves only when told to, and keeps its port across a restart."""

    def __init__(self, folder, *options):
        self.port = free_port()
        self.url = f"redis://:hunter2%2F%40%3A@127.0.0.1:{self.port}/0"
        self._command = [
            *(require_program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""),
            *("--dir", str(folder), "--requirepass", PASSWORD, *options),
        ]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 60
        while self.run("PING") != "PONG":
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError("redis-server did not start")
            time.sleep(0.01)

    def stop(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def stalled(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def run(self, *command):
        """Run a command through Redis's own client, and give what it prints."""
        client = [require_program("redis-cli"), "-p", str(self.port), "-a", PASSWORD, "--raw"]
        return subprocess.run([*client, *command], capture_output=True, encoding="utf-8").stdout.strip()
