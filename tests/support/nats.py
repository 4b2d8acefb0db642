"""A NATS server of the test's own, on loopback."""

import socket
import subprocess
import time

from tests.support.programs import free_port, require_program

PASSWORD = "hunter2"


class NatsServer:
    """Use as a context manager. It keeps its port across a restart."""

    def __init__(self, config=None):
        self.port = free_port()
        self.url = f"nats://ditto:{PASSWORD}@127.0.0.1:{self.port}"
        self._command = [require_program("nats-server"), "-a", "127.0.0.1", "-p", str(self.port)]
        self._command += ["--config", config] if config else ["--user", "ditto", "--pass", PASSWORD]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        self._process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        while self._process.poll() is None:
            try:
                return socket.create_connection(("127.0.0.1", self.port)).close()
            except ConnectionRefusedError:
                time.sleep(0.01)
        raise RuntimeError("nats-server did not start")

    def stop(self):
        self._process.kill()
        self._process.wait()
