"""`ditto-trio serve` says what is wrong in one line. tests/transports runs it for real."""

import socket
import sys

import pytest

from ditto_trio.cli import main
from tests.support.programs import free_port

APP = """
from ditto_trio import define_worker

async def echo(value, ctx):
    return value

worker = define_worker("W", nodes={"W.ECHO": echo})
workers = {"w": worker}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "served_app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.setenv("DITTO_TRANSPORT_HTTP_WORKER_TOKEN", "token")
    monkeypatch.delenv("NODE_CHANNEL_FD", raising=False)


def complaint(capsys, command):
    assert main(["serve", *command.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("served_app --http 127.0.0.1:0", "module:attribute"),
        ("served_app.py:workers --http 127.0.0.1:0", "like app:workers"),
        ("nowhere:workers --http 127.0.0.1:0", "no module 'nowhere'"),
        ("served_app:nothing --http 127.0.0.1:0", "no attribute 'nothing'"),
        ("served_app:worker --http 127.0.0.1:0", "must map worker ids"),
        ("served_app:echo --http 127.0.0.1:0", "must map worker ids"),
        ("served_app:workers --http 8080", "HOST:PORT"),
        ("served_app:workers --http 127.0.0.1:0 --config missing.yaml", "missing.yaml"),
        ("served_app:workers --http 127.0.0.1:0 --tls-cert missing.pem", "TLS certificate"),
        ("served_app:workers --http 127.0.0.1:0 --tls-key key.pem", "--tls-cert"),
        ("served_app:workers --http 127.0.0.1:0 --drain-timeout -1", "drain_timeout"),
        ("served_app:workers --ipc", "NODE_CHANNEL_FD"),
    ],
)
def test_a_wrong_command_names_its_cause(capsys, command, expected):
    assert expected in complaint(capsys, command)


def test_http_does_not_start_without_a_token(capsys, monkeypatch):
    monkeypatch.setenv("DITTO_TRANSPORT_HTTP_WORKER_TOKEN", " ")
    assert "Set DITTO_TRANSPORT_HTTP_WORKER_TOKEN" in complaint(
        capsys, "served_app:workers --http 127.0.0.1:0"
    )


def test_a_port_in_use_and_an_absent_broker_are_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in complaint(capsys, f"served_app:workers --http 127.0.0.1:{taken.getsockname()[1]}")
    assert "Cannot connect to NATS" in complaint(capsys, f"served_app:workers --nats 127.0.0.1:{free_port()}")
