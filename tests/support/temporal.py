"""A Temporal server on loopback, which starts on first use and stops when the test process ends."""

import atexit
import functools
import socket
import subprocess
import time

from tests.support.programs import free_port, require_program


@functools.cache
def temporal_address():
    program, port = require_program("temporal"), free_port()
    address = f"127.0.0.1:{port}"
    options = f"--headless --ip 127.0.0.1 --port {port} --log-level never"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen([program, "server", "start-dev", *options.split()], **quiet)
    atexit.register(server.wait)
    atexit.register(server.kill)
    describe = [program, "operator", "namespace", "describe", "--namespace", "default", "--address", address]
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0 and subprocess.call(describe, **quiet) == 0:
                return address
        time.sleep(0.05)
    raise RuntimeError("Temporal did not start")
