"""The SQLite engine: its sessions, and what their errors mean."""

import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import apsw

from sooner.errors import InvalidInput, StoreError, StoreFull, StoreLost, StoreUnavailable
from sooner.store.engines.database import Database, Row, Session
from sooner.store.engines.notation import bindable, bound, for_sqlite
from sooner.store.engines.notifications import Listener, Notification, Topic
from sooner.store.engines.sqlite import files as sqlite_files
from sooner.store.engines.sqlite import pipes
from sooner.store.engines.sqlite.space import MARGIN, DiskSpace, free_reserve, make_room

APPLICATION_ID = int.from_bytes(b"Soon")
MAX_PAGES = 0xFFFFFFFE
MAX_LOG = 64 << 20  # the log is cut back to this many bytes after a large transaction
ROOM_SECONDS = 0.25  # a disk with plenty of free space is measured only this often

_PRAGMAS = {"synchronous": "FULL", "fullfsync": "ON", "temp_store": "MEMORY"}
_NO_NEWS = Notification()
_PAGES = "SELECT page_count, freelist_count FROM pragma_page_count, pragma_freelist_count"


class SQLite(Database):
    def __init__(self, path: Path, *, create: bool) -> None:
        super().__init__()
        self.path = path.expanduser().resolve()
        self.location = str(self.path)
        self.pipes = Path(f"{self.path}-wake")
        self._create = create
        self._inode: int | None = None
        self.lost: list[str] = []  # the files that were deleted or replaced while in use

    def _connect(self) -> Session:
        if self._inode and not self.lost and self._inode != sqlite_files.inode_of(self.location):
            self.lost.append(self.location)
        if self.lost:
            self.close()
            raise StoreLost(f"{self.lost[0]} was deleted or replaced: restart this process")
        if self.path.is_dir():
            raise StoreError(f"{self.path} is a folder, not a Sooner store")
        if not self._create and not self.path.exists():
            raise StoreError(f"there is no store at {self.path}: give --url or set $SOONER_URL")
        if not self.path.parent.is_dir():
            raise StoreError(f"cannot create {self.path}: its folder does not exist")
        try:
            sqlite_files.create(self.path)
            session = _Session(self)
        except apsw.Error as error:
            raise self.explain(error) from error
        except OSError as error:
            raise StoreError(f"cannot use {self.path}: {error.strerror}") from error
        self._inode = session.files.inodes[""]
        return session

    def _subscribe(self, topic: Topic) -> Listener:
        try:
            return pipes.PipeListener(self.pipes, topic, self.path.stat())
        except OSError as error:
            raise StoreUnavailable(f"cannot listen in {self.pipes}: {error.strerror}") from error

    def borrow(self, connection: object) -> AbstractContextManager[Session]:
        raise InvalidInput(
            "connection= needs PostgreSQL, unless it is SQLAlchemy's;"
            " on SQLite, enqueue after your commit"
        )

    def explain(self, error: apsw.Error) -> StoreError:
        match error:
            case apsw.NotADBError():
                return StoreError(f"{self.path} is not a Sooner store")
            case apsw.FullError():
                return StoreFull(
                    f"cannot write to {self.path}: the disk is full; free some of it, or make room"
                    " with `sooner jobs delete`"
                )
            case apsw.IOError():
                return StoreUnavailable(f"cannot use {self.path}: {error}; is the disk full?")
            case apsw.BusyError():
                return StoreUnavailable(f"another process has kept {self.path} locked too long")
            case apsw.ReadOnlyError() | apsw.CantOpenError():
                return StoreError(
                    f"cannot use {self.path}: {error}; this user needs to read and write it,"
                    " the files beside it and their folder"
                )
            case apsw.SQLError() if re.search("no such (table|column)|has no column", str(error)):
                return self.doubt_schema(str(error))
        return StoreError(f"cannot use {self.path}: {error}")


class _Session(Session):
    def __init__(self, database: SQLite) -> None:
        super().__init__()
        self._database = database
        self._busy_since = self._room_at = 0.0
        self._most_pages = MAX_PAGES
        self._room: DiskSpace | None = None
        self._sender = pipes.Sender(database.pipes)
        self._folder = sqlite_files.Folder(database.path.parent)
        self.files = sqlite_files.Files(database.location)
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        path = self._database.location
        self._connection = connection = apsw.Connection(path, statementcachesize=256)
        connection.set_busy_handler(self._wait_for_lock)
        # Without this, a statement is planned again whenever a parameter might change its plan.
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)
        free_reserve(path)
        self.version()  # raises if the file is another program's, before we change anything in it
        for name, value in _PRAGMAS.items():
            connection.pragma(name, value)
        self._retry(self._try_wal)
        self.version()  # a read makes SQLite open the -wal file, which `protect` needs to exist
        self.files.protect()
        self._page_size: int = connection.pragma("page_size")

    def _try_wal(self) -> bool:
        with suppress(apsw.BusyError):  # SQLite does not wait for a lock to change journal mode
            return bool(self._connection.pragma("journal_mode", "wal"))
        return False

    def _retry(self, succeeds: Callable[[], bool]) -> None:
        tries = 0
        while not succeeds():
            if not self._wait_for_lock(tries):
                raise self._database.explain(apsw.BusyError())
            tries += 1

    def _wait_for_lock(self, tries: int) -> bool:
        """Sleep, and say whether to try again. SQLite's own 100 ms sleeps can starve a writer."""
        if tries == 0:
            self._busy_since = time.monotonic()
        waited = time.monotonic() - self._busy_since
        longest = 0.0001 if waited < 0.001 else 0.0003 if waited < 0.05 else 0.003
        time.sleep(_jitter.uniform(0, longest))
        return waited < self._database.patience

    def query(self, sql: str, /, **parameters: Any) -> list[Row]:
        text, names, writes, stamped = for_sqlite(sql)
        if locks := writes and not self._connection.in_transaction:
            self._lock()
        parameters["store_now"] = now = time.time()
        try:
            if "each" in parameters:
                return self._for_each(text, names, parameters)
            rows = self._connection.execute(text, bound(names, parameters)).fetchall()
            return [(now,)] if stamped else rows
        except apsw.Error as error:
            self._room_at = 0.0  # the disk may have filled, so measure it before the next write
            raise self._database.explain(error) from error
        finally:
            if locks:
                self.files.unlock()

    def _lock(self) -> None:
        if not self.files.try_lock():
            self._retry(self.files.try_lock)
        if time.monotonic() >= self._room_at:
            with suppress(apsw.Error, OSError):  # if the disk is at fault, the write will raise
                self._limit_growth()

    def check_room(self, size: int) -> None:
        if time.monotonic() >= self._room_at and not self._connection.in_transaction:
            self._lock()  # taking the lock also measures the disk
            self.files.unlock()
        if (room := self._room) and not (room.plenty and size < MARGIN):
            [(pages, free)] = self.query(_PAGES)
            unused = (max(self._most_pages, pages) - pages + free) * self._page_size
            if unused < 2 * size + room.headroom:  # twice: new rows are also in the WAL at first
                raise self._database.explain(apsw.FullError())

    def _limit_growth(self) -> None:
        """Measure free disk space, and cap the database and its write-ahead log to fit in it."""
        room = self._room = make_room(self._database.location)
        self._room_at = time.monotonic() + ROOM_SECONDS * room.plenty
        pages = int(max(1, min(MAX_PAGES, room.most_bytes / self._page_size)))
        if pages != self._most_pages:
            self._connection.execute(f"PRAGMA max_page_count = {pages}", can_cache=False).fetchall()
            self._most_pages = pages
        self._connection.pragma("journal_size_limit", 0 if room.tight else MAX_LOG)
        if room.tight:
            self._connection.wal_checkpoint()

    def _for_each(self, text: str, names: list[str], parameters: dict[str, Any]) -> list[Row]:
        """Run the statement once per tuple in `parameters["each"]`, and return all the rows."""
        rows = parameters["each"]
        by_name: list[Any] = [
            [row[int(name[5:])] for row in rows]
            if name.startswith("each_")
            else [bindable(parameters[name])] * len(rows)
            for name in names
        ]
        # Use one transaction, so that every run sees the same state of the database.
        with nullcontext() if self._connection.in_transaction else self._connection:
            return self._connection.executemany(text, zip(*by_name, strict=True)).fetchall()

    @contextmanager
    def transaction(self, *locks: str) -> Iterator[None]:
        if self._connection.in_transaction:
            yield
            return
        self._lock()
        try:
            self.query("BEGIN IMMEDIATE")
            yield
            self.query("COMMIT")
        finally:
            try:
                if self._connection.in_transaction:
                    self.query("ROLLBACK")
            finally:
                self.files.unlock()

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
        if self.notification != _NO_NEWS and (refusal := self._sender.send(self.notification)):
            warning = "cannot wake a process, which will look within a second: %s"
            self._database.say_once(logging.WARNING, warning, refusal)

    def usable(self) -> bool:
        lost = self._database.lost
        if not lost and self._folder.changed() and (gone := self.files.gone()):
            lost += [self._database.location + suffix for suffix in gone]
        return not lost and not self._connection.in_transaction

    def _save_log(self, gone: list[str]) -> None:
        """Checkpoint the write-ahead log, after someone deleted the log or the database file.

        A deleted log's commits would be lost. A log left behind would corrupt a new database file.
        """
        log = Path(f"{self._database.location}-wal")
        # On closing, SQLite would delete the log by name, though it may now be another process's.
        self._connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        with suppress(apsw.Error, OSError):
            # If another process has begun a new log, ours is out of date, and must not be saved.
            log_is_lost = "-wal" in gone and not (log.exists() and log.stat().st_size)
            if log_is_lost or gone == [""]:
                self._connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)

    def close(self) -> None:
        if gone := self.files.gone():
            self._save_log(gone)
        self.files.release(self._disconnect)

    def _disconnect(self) -> None:
        if hasattr(self, "_connection"):  # absent if opening the database failed
            self._connection.close(force=True)


_jitter = random.Random()  # drawing from the global generator would disturb a user's seed
