"""The store of a run, and what can befall it."""

import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import apsw
import psycopg

from sooner.store import database_at
from sooner.store.engines.sqlite.backup import back_up, restore
from tests.chaos.clock import Clock
from tests.proxy import Proxy
from tests.servers import Postgres, free_port, program, server_folder
from tests.standby import Standby

Rewind = Callable[[], None]  # puts the store back as it was


class SQLiteStore:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._path = folder / "sooner.db"
        self.clock = Clock(folder / "clock")

    def url(self, client: str) -> str:
        return str(self._path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with closing(apsw.Connection(str(self._path))) as connection:
            connection.set_busy_timeout(60_000)
            connection.execute("BEGIN IMMEDIATE")
            yield

    def back_up(self) -> Rewind:
        file = self._path.with_name("backup")
        file.unlink(missing_ok=True)
        back_up(database_at(self._path), file)
        return lambda: restore(file, database_at(self._path))


class PostgresStore:
    """Each client reaches it through a proxy of its own."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._dump, self._stack = folder / "backup", stack
        self._proxies: dict[str, Proxy] = {}
        stack.callback(shutil.rmtree, readable := server_folder())
        self.clock = Clock(readable / "clock")
        self._server = self._start(Postgres())

    def _start(self, server: Postgres) -> Postgres:
        server.prefix = self.clock.command()
        return self._stack.enter_context(server)

    def url(self, client: str) -> str:
        self._proxies[client] = self._stack.enter_context(Proxy(self._server.port))
        return self._proxies[client].url

    @contextmanager
    def down(self) -> Iterator[None]:
        self._server.stop()
        yield
        self._server.start()

    @contextmanager
    def silent(self, client: str, *, cut_off: bool) -> Iterator[None]:
        """A client's open connections go silent for good. If it is cut off, it gets no new one."""
        proxy = self._proxies[client]
        if cut_off:
            proxy.target = free_port()
        proxy.silence()
        yield
        proxy.target = self._server.port

    @contextmanager
    def locked(self) -> Iterator[None]:
        with psycopg.connect(self._server.url) as connection:
            connection.execute("LOCK TABLE sooner.job")
            yield

    def back_up(self) -> Rewind:
        def command(name: str, *options: object) -> list[object]:
            return [program(name), "-d", self._server.url, *options, self._dump]

        def put_back() -> None:
            """A restore that loses a deadlock with a worker changes nothing, so it is repeated."""
            restore = command("pg_restore", "--clean", "--single-transaction")
            while (done := subprocess.run(restore, capture_output=True, text=True)).returncode:
                assert "deadlock detected" in done.stderr, done.stderr

        subprocess.run(command("pg_dump", "-Fc", "-n", "sooner", "-f"), check=True)
        return put_back

    def add_standby(self) -> Rewind:
        standby = self._start(Standby(self._server))

        def fail_over() -> None:
            self._server.stop()
            self._server = standby
            for proxy in self._proxies.values():
                proxy.target = standby.port
            standby.promote()

        return fail_over


STORES = {"sqlite": SQLiteStore, "postgres": PostgresStore}
