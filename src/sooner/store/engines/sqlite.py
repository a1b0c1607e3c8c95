"""The SQLite dialect."""

import random
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import apsw

from sooner.errors import InvalidInput, StoreError, StoreUnavailable
from sooner.store.engines import pipes
from sooner.store.engines.database import Database, Row, Session
from sooner.store.engines.notation import Macros, bindable, columns, expand, number_parameters
from sooner.store.engines.notifications import Listener, Topic

APPLICATION_ID = int.from_bytes(b"Soon")


def _rows(declaration: str) -> str:
    fields = (f"value ->> {at} AS {name}" for at, (name, _) in enumerate(columns(declaration)))
    return f"(SELECT {', '.join(fields)} FROM jsonb_each(:rows))"


def _in(source: str) -> str:
    if source.startswith(":"):
        source = f"SELECT value FROM json_each({source.split()[0]})"
    return f"IN ({source})"


def _each(source: str) -> str:
    declaration, select = source.split("|", 1)
    for at, (name, _) in enumerate(columns(declaration)):
        select = select.replace(f"each.{name}", f":each_{at}")
    return select


_MACROS: Macros = {
    "now": lambda _: ":store_now",
    "address": lambda _: "rowid",
    "rows": _rows,
    "in": _in,
    "is": lambda other: f"= {other}",
    "each": _each,
    "for": lambda _: "",
    "skip": lambda _: "",
    "pin": lambda _: "",
    "unpinned": lambda _: "",
    "turn": lambda _: "TRUE",
    "unsynced": lambda _: "TRUE",
    "serial": lambda _: "INTEGER PRIMARY KEY",
    "key": lambda _: "TEXT",
    "churning": lambda _: "",
}


@lru_cache(maxsize=512)
def _render(sql: str) -> tuple[str, list[str]]:
    return number_parameters(expand(sql, _MACROS).replace("sooner.", ""), "?")


class SQLite(Database):
    def __init__(self, path: Path, *, create: bool) -> None:
        super().__init__()
        self.path = path.expanduser().resolve()
        self.location = str(self.path)
        self.pipes = Path(f"{self.path}-wake")
        self._create = create
        self._inode: int | None = None

    def replaced(self) -> bool:
        """SQLite would go on writing to a file that has been deleted."""
        try:
            return self._inode not in (None, self.path.stat().st_ino)
        except OSError:
            return self._inode is not None

    def _connect(self) -> Session:
        if self.replaced():
            raise StoreError(f"{self.path} was deleted or replaced: restart this process")
        if self.path.is_dir():
            raise StoreError(f"{self.path} is a folder, not a Sooner store")
        if not self._create and not self.path.exists():
            raise StoreError(f"there is no store at {self.path}: give --url or set $SOONER_URL")
        if not self.path.parent.is_dir():
            raise StoreError(f"cannot create {self.path}: its folder does not exist")
        try:
            session = _Session(self)
        except apsw.Error as error:
            raise self.explain(error) from error
        self._inode = self.path.stat().st_ino
        return session

    def listen(self, topic: Topic) -> Listener:
        try:
            return pipes.PipeListener(self.pipes, topic, self.path.stat().st_mode & 0o666)
        except OSError as error:
            raise StoreUnavailable(f"cannot listen in {self.pipes}: {error}") from error

    def borrow(self, connection: object) -> AbstractContextManager[Session]:
        raise InvalidInput("connection= needs PostgreSQL; on SQLite, enqueue after your commit")

    def explain(self, error: apsw.Error) -> StoreError:
        match error:
            case apsw.NotADBError():
                return StoreError(f"{self.path} is not a Sooner store")
            case apsw.FullError():
                return StoreUnavailable(f"cannot write to {self.path}: the disk is full")
            case apsw.IOError():
                return StoreUnavailable(f"cannot use {self.path}: {error}; is the disk full?")
            case apsw.BusyError():
                return StoreUnavailable(f"another process has kept {self.path} locked too long")
        return StoreError(f"cannot use {self.path}: {error}")


class _Session(Session):
    def __init__(self, database: SQLite) -> None:
        self._database = database
        self._busy_since = 0.0
        self._connection = connection = apsw.Connection(database.location, statementcachesize=256)
        connection.set_busy_handler(self._wait_for_lock)
        # Without this, a statement is planned again whenever a parameter might change its plan.
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)
        self.version()  # refuse a foreign file before changing anything in it
        connection.execute("""
            PRAGMA synchronous = FULL;
            PRAGMA fullfsync = ON;
            PRAGMA temp_store = MEMORY;
            PRAGMA journal_size_limit = 67108864;
        """).fetchall()
        self._use_wal()

    def _use_wal(self) -> None:
        tries = 0
        while True:
            try:
                self._connection.pragma("journal_mode", "wal")
                return
            except apsw.BusyError:  # a change of mode does not wait for its lock
                if not self._wait_for_lock(tries):
                    raise
                tries += 1

    def _wait_for_lock(self, tries: int) -> bool:
        """Try again soon: SQLite's own handler backs off to 100 ms, and starves under load."""
        if tries == 0:
            self._busy_since = time.monotonic()
        waited = time.monotonic() - self._busy_since
        time.sleep(
            _jitter.uniform(0, 0.0001 if waited < 0.001 else 0.0003 if waited < 0.05 else 0.003)
        )
        return waited < self._database.patience

    def query(self, sql: str, /, **parameters: Any) -> list[Row]:
        text, names = _render(sql)
        parameters["store_now"] = time.time()
        try:
            if "each" not in parameters:
                values: list[Any] = [bindable(parameters[name]) for name in names]
                return self._connection.execute(text, values).fetchall()
            return self._for_each(text, names, parameters)
        except apsw.Error as error:
            raise self._database.explain(error) from error

    def _for_each(self, text: str, names: list[str], parameters: dict[str, Any]) -> list[Row]:
        """SQLite has no LATERAL join, but then a statement costs it no round trip."""
        rows = parameters["each"]
        by_name: list[Any] = [
            [row[int(name[5:])] for row in rows]
            if name.startswith("each_")
            else [bindable(parameters[name])] * len(rows)
            for name in names
        ]
        # One snapshot for them all, or a look could see only the later half of a batch.
        with nullcontext() if self._connection.in_transaction else self._connection:
            return self._connection.executemany(text, zip(*by_name, strict=True)).fetchall()

    @contextmanager
    def transaction(self, *, lock: bool = True) -> Iterator[None]:
        if self._connection.in_transaction:
            yield
            return
        try:
            self.query("BEGIN IMMEDIATE")
            yield
            self.query("COMMIT")
        finally:
            if self._connection.in_transaction:
                self.query("ROLLBACK")

    @contextmanager
    def group(self, *, durable: bool = True) -> Iterator[None]:
        if not durable:
            self.query("PRAGMA synchronous = NORMAL")
        try:
            with self.transaction():
                yield
        finally:
            if not durable:
                self.query("PRAGMA synchronous = FULL")

    def now(self) -> float:
        return time.time()

    def version(self) -> int:
        [(owner, version, tables)] = self.query("""
            SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
            FROM pragma_application_id, pragma_user_version
        """)
        if owner != APPLICATION_ID and (owner or version or tables):
            raise StoreError(
                f"{self._database.path} is another program's database, not a Sooner store:"
                " give Sooner a file of its own"
            )
        return int(version)

    def script(self, sql: str) -> None:
        self.query(sql)
        self.query(f"PRAGMA application_id = {APPLICATION_ID}")
        self.query(f"PRAGMA user_version = {self.version() + 1}")

    def publish(self) -> None:
        for topic, message in self.notification.messages(pipes.MAX_MESSAGE):
            pipes.send(self._database.pipes, topic, message)

    def usable(self) -> bool:
        return not self._connection.in_transaction and not self._database.replaced()

    def close(self) -> None:
        self._connection.close(force=True)


_jitter = random.Random()  # the global generator is the user's
