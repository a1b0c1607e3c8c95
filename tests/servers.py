"""Real servers, each on a free loopback port with its data in a temporary folder."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

# PostgreSQL and PgBouncer refuse to run as root.
AS_NOBODY = {"user": "nobody", "group": "nogroup"} if os.geteuid() == 0 else {}


class NotInstalled(Exception):
    pass


def program(name):
    """Find a program, also where Debian keeps its servers off the path."""
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, versions)])
    if found := shutil.which(name, path=path):
        return found
    raise NotInstalled(f"{name} is not installed")


def free_port():
    """Leave the port in TIME_WAIT, so that no other test is given it while a server starts."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        with socket.create_connection(address):
            server.accept()[0].close()
    return address[1]


def wait_for(condition, seconds=30, every=0.01):
    """Return the condition's first true value. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(every)
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def server_folder():
    folder = Path(tempfile.mkdtemp(prefix="sooner-server-"))
    if AS_NOBODY:
        shutil.chown(folder, **AS_NOBODY)
    return folder


class Postgres:
    prefix = ()  # a command to start the server through

    def __init__(self, *, fsync=True):
        self._fsync = fsync
        self._initdb, self._pg_ctl = program("initdb"), program("pg_ctl")
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        self.folder = server_folder()
        self._run(self._initdb, "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-sync", "data")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(check=False)
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c max_connections=250"
        options += f" -c max_prepared_transactions=2 -c fsync={self._fsync}"
        self._run(*self.prefix, self._pg_ctl, "start", "-D", "data", "-l", "log", "-o", options)

    def stop(self, check=True):
        """Stop as in a crash: no checkpoint, and recovery at the next start."""
        self._run(self._pg_ctl, "stop", "-D", "data", "-m", "immediate", check=check)

    def _run(self, *command, check=True):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **AS_NOBODY)
        assert not (check and done.returncode), done.stdout + done.stderr


class PgBouncer:
    """In transaction mode, it has so few server connections that clients must share them."""

    def __init__(self, postgres, mode="transaction"):
        self._mode, self._size = mode, 3 if mode == "transaction" else 20
        self._program = program("pgbouncer")
        self._postgres = postgres
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        self.folder = server_folder()
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self._postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "admin_users = postgres\n"
            f"auth_type = any\npool_mode = {self._mode}\ndefault_pool_size = {self._size}\n"
        )
        command = [self._program, "--quiet", "pgbouncer.ini"]
        self._process = subprocess.Popen(command, cwd=self.folder, **AS_NOBODY)
        wait_for(lambda: listening(self.port))
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self.folder)
