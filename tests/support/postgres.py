"""A PostgreSQL server on loopback, for tests.

Import the fixture `postgres_dsn` into a test module. It gives each test a schema of its own, in one server
that starts on first use and stops when the test process ends.
"""

import atexit
import functools
import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.support.programs import free_port, missing, require_program

PASSWORD = "hunter2-not-for-logs"

# PostgreSQL refuses to run as root.
UNPRIVILEGED = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def find_programs():
    """Give the folder of a PostgreSQL installation, for choice one that has pgvector."""
    folders = [*map(Path, os.get_exec_path()), *Path("/usr/lib/postgresql").glob("*/bin")]
    installed = [(folder / "initdb").resolve().parent for folder in folders if (folder / "postgres").exists()]
    with_pgvector = [folder for folder in installed if any(folder.parent.glob("lib/vector.*"))]
    return next(iter(with_pgvector + installed), None) or missing("postgres is not installed")


class PostgresServer:
    def __init__(self, *, fsync=False):
        self._fsync = fsync
        self._programs = find_programs()
        self._folder = Path(tempfile.mkdtemp(prefix="ditto-postgres-"))
        self._process = None
        self.port = free_port()
        self.dsn = f"postgresql://ditto:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        atexit.register(self._remove)
        (self._folder / "password").write_text(PASSWORD)
        if UNPRIVILEGED:
            for path in (self._folder, self._folder / "password"):
                os.chown(path, UNPRIVILEGED["user"], UNPRIVILEGED["group"])
        options = "-D data -U ditto -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        if self._spawn("initdb", *options.split()).wait():
            raise RuntimeError(self._log())
        self.start()
        self.has_pgvector = bool(self.execute("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"))
        if self.has_pgvector:
            self.execute("CREATE SCHEMA extensions; CREATE EXTENSION vector SCHEMA extensions")

    def start(self):
        settings = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            f"fsync={self._fsync}",
            "shared_buffers=32MB",
        ]
        options = [f"--{setting}" for setting in [*settings, f"port={self.port}", "deadlock_timeout=100ms"]]
        self._process = self._spawn("postgres", "-D", "data", *options)
        self._wait_for(self._process, self.dsn)

    @contextmanager
    def behind_pgbouncer(self):
        """Give the DSN of a new database, behind a PgBouncer in transaction mode."""
        database, port = f"test_{uuid.uuid4().hex}", free_port()
        self.execute(f"CREATE DATABASE {database}")
        (self._folder / "users").write_text(f'"ditto" "{PASSWORD}"')
        (self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n{database} = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = plain\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\n"
        )
        dsn = f"postgresql://ditto:{PASSWORD}@127.0.0.1:{port}/{database}"
        with self._spawn(require_program("pgbouncer"), "pgbouncer.ini") as process:
            try:
                self._wait_for(process, dsn)
                yield dsn
            finally:
                process.kill()

    def _wait_for(self, process, dsn):
        give_up = time.monotonic() + 90
        while True:
            try:
                return self.execute("SELECT 1", dsn=dsn)
            except psycopg.OperationalError:
                if process.poll() is not None or time.monotonic() > give_up:
                    raise RuntimeError(self._log()) from None
                time.sleep(0.02)

    def stop(self):
        """Shut down as an administrator would, ending every session."""
        process, self._process = self._process, None
        if process is not None:
            process.send_signal(signal.SIGINT)
            process.wait()

    def execute(self, sql, parameters=None, *, dsn=None):
        """Run SQL on a connection of its own, and give the rows."""
        with psycopg.connect(dsn or self.dsn, autocommit=True) as connection:
            cursor = connection.execute(sql, parameters)
            return cursor.fetchall() if cursor.description else []

    def new_dsn(self):
        """Give a DSN whose tables go into a new schema, which is also its application_name."""
        schema = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE SCHEMA {schema}")
        return f"{self.dsn}?application_name={schema}&options=-csearch_path%3D{schema},extensions"

    def _spawn(self, program, *options):
        with open(self._folder / "log", "ab") as log:
            command = [self._programs / program, *options]
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, **UNPRIVILEGED)

    def _log(self):
        return (self._folder / "log").read_text(errors="replace")

    def _remove(self):
        self.stop()
        shutil.rmtree(self._folder)


@functools.cache
def postgres_server():
    """Give the server. It is no fixture, since pytest would make one for each module that imports it."""
    return PostgresServer()


@pytest.fixture
def postgres_dsn():
    return postgres_server().new_dsn()


@pytest.fixture
def pgbouncer_dsn():
    with postgres_server().behind_pgbouncer() as dsn:
        yield dsn


def require_pgvector():
    if not postgres_server().has_pgvector:
        missing("pgvector is not installed")
