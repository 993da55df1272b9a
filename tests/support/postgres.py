"""A throwaway PostgreSQL server on loopback."""

import itertools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg


def programs():
    """The folder of the server's programs, which Debian keeps off the PATH. None where there is none."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class Postgres:
    """Its roles share one password. `reader` may only read, and `owner` owns each database."""

    def __init__(self):
        self.password, self._numbers = secrets.token_hex(12), itertools.count()
        self._user = "nobody" if os.getuid() == 0 else None  # the server refuses to run as root
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="rollmill-postgres-"))
        (self._folder / "password").write_text(self.password)
        for path in (self._folder, self._folder / "password") if self._user else ():
            shutil.chown(path, self._user)
        self._run("initdb", "-U", "admin", "-A", "scram-sha-256", "--pwfile=password", "-N", "-E", "UTF8")
        with (self._folder / "data/postgresql.conf").open("a") as settings:
            settings.write(f"port = {self.port}\nlisten_addresses = '127.0.0.1'\n")
            settings.write("unix_socket_directories = ''\nfsync = off\nautovacuum = off\ntimezone = UTC\n")
        self.control("start")
        self.role("reader", "IN ROLE pg_read_all_data")
        self.role("owner")
        return self

    def __exit__(self, *exception):
        self.control("stop", "immediate")
        shutil.rmtree(self._folder)

    def control(self, action, mode="fast"):
        self._run("pg_ctl", action, "--wait", "--mode", mode, "--log", "log")

    def role(self, name, options=""):
        self.execute("postgres", f"CREATE ROLE {name} LOGIN PASSWORD '{self.password}' {options}")

    def url(self, database="", role="reader"):
        return f"postgresql://{role}@127.0.0.1:{self.port}/{database}".rstrip("/")

    def connect(self, database, role="admin"):
        return psycopg.connect(self.url(database, role), password=self.password, autocommit=True)

    def execute(self, database, script, role="admin"):
        with self.connect(database, role) as connection:
            cursor = connection.execute(script)
            return cursor.fetchall() if cursor.description else None

    def create(self, script, name=None):
        """Gives the new database's name."""
        name = name or f"shop{next(self._numbers)}"
        self.execute("postgres", f'CREATE DATABASE "{name}" OWNER owner')
        self.execute(name, script, "owner")
        return name

    def _run(self, program, *arguments):
        command = [programs() / program, "-D", "data", *arguments]
        environment = {"PATH": os.environ["PATH"], "LC_ALL": "C"}
        subprocess.run(
            command, cwd=self._folder, user=self._user, env=environment, check=True, stdout=subprocess.DEVNULL
        )
