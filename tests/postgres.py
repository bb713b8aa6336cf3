"""A real PostgreSQL on loopback, which a test can stop, kill and pause."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from pixserve.serving.ports import reserve
from tests.support import eventually

PASSWORD = "pass-of-the-database"


def find_programs():
    """Debian keeps them off the PATH."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    return found and Path(found).resolve().parent


class Postgres:
    def __init__(self, programs, folder, flushes):
        self._programs, self._folder, self._flushes = programs, folder, flushes
        (self.port,), self._user = reserve("127.0.0.1", 0, 0), {}
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # it refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        words = ["-Ddata", "-Upixserve", "-Ascram-sha-256", "--pwfile=password", "-EUTF8"]
        self._run("initdb", *words, "--no-locale", "--no-sync").wait()

    def url(self, name):
        return f"postgresql://pixserve:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        """Returns its URL."""
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := 'jobs_' + secrets.token_hex(4))}")
        return self.url(name)

    def start(self):
        def answers():
            assert self._process.poll() is None, (self._folder / "log").read_text()
            with suppress(psycopg.OperationalError), psycopg.connect(self.url("postgres")):
                return True

        words = ["-Ddata", "-h127.0.0.1", f"-p{self.port}", "-k", "", *["-F"] * (not self._flushes)]
        self._process = self._run("postgres", *words)
        eventually(answers)

    def crash(self):
        """It ends at once, and has to recover from its log at the next start."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @contextmanager
    def away(self):
        self.crash()
        try:
            yield
        finally:
            self.start()

    @property
    def pid(self):
        return self._process.pid

    def _run(self, program, *words):
        with (self._folder / "log").open("a") as log:
            command = [self._programs / program, *words]
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, **self._user)


@contextmanager
def postgres(flushes=False):
    if not (programs := find_programs()):
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory(prefix="pixserve-postgres-") as folder:
        (server := Postgres(programs, Path(folder), flushes)).start()
        try:
            yield server
        finally:
            server.crash()
