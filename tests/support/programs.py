"""Finding the server programs that tests start."""

import os
import shutil
import socket

import pytest


def missing(reason):
    """Skip the test for a user, and fail it in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_program(name):
    # Debian puts some servers in sbin, which is not on a user's PATH.
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    return path or missing(f"{name} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
