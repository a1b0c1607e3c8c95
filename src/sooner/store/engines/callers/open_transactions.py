"""Whether a caller's connection, of any library, is in a transaction, and whether that has written.

No library is imported until its object is seen, and no connection or transaction is begun.
"""

import os
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache
from typing import Any

from sooner.store.engines.callers.drivers import Driver, Wait, adapt, adapt_bind
from sooner.store.engines.callers.sqlstates import ABORTED, sqlstate_of

# In a test, stands in for a transaction on the store: it makes a call once that has committed.
OnCommit = Callable[[Callable[[], None]], None]

BUSY_SECONDS = 5.0

_IDLE, _ACTIVE, _IN_TRANSACTION = 0, 1, 2  # libpq's states. In the others nothing will commit.
_SQLITE_BUSY, _SQLITE_LOCKED, _SQLITE_TXN_WRITE = 5, 6, 2
# PostgreSQL gives a transaction an id when it first writes or locks a row.
_HAS_ID = "SELECT pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL"


class Busy(Exception):
    """Other code is keeping the connection to itself, so it cannot be asked."""


class OpenTransaction:
    """As it stands, one whose database cannot say what it has done. It is taken to have written."""

    is_async = False
    remote = False  # `has_writes` waits for a server or another thread
    written = False  # known without asking: the library itself holds writes back for the commit
    on_commit: OnCommit | None = None

    def __init__(self, library: str, connection: Any, driver: Driver | None = None) -> None:
        self.library = library
        self.connection = connection  # the innermost, whatever wraps it
        self.driver = driver  # None unless it is on PostgreSQL

    def has_writes(self, wait: Wait | None) -> bool:
        return True


class _OnPostgres(OpenTransaction):
    driver: Driver
    remote = True

    def __init__(self, library: str, connection: Any, driver: Driver | None = None) -> None:
        super().__init__(library, connection, driver or adapt(connection))
        self.is_async = self.driver.is_async

    def has_writes(self, wait: Wait | None) -> bool:
        if self.library == "psycopg" and not self.connection.pgconn.pipeline_status:
            self._wait_for_turn(wait)
        try:
            return bool(self.driver.execute(_HAS_ID, {})[0][0])
        except Exception as error:
            if sqlstate_of(error) == ABORTED:
                return False
            raise

    def _wait_for_turn(self, wait: Wait | None) -> None:
        """Another step's statement will end, but a `stream()` that the flow is reading will not."""
        if self.connection.pgconn.transaction_status != _ACTIVE:
            return
        lock = self.connection.lock
        if wait and self.is_async:
            free = wait(lambda: _is_released(lock))
        elif free := lock.acquire(timeout=BUSY_SECONDS):
            lock.release()
        if not free:
            raise Busy(self.library)


async def _is_released(lock: Any) -> bool:
    import asyncio

    try:
        async with asyncio.timeout(BUSY_SECONDS), lock:
            return True
    except TimeoutError:
        return False


class _OnSQLite(OpenTransaction):
    def has_writes(self, wait: Wait | None) -> bool:
        return _holds_write_lock(self.connection)


class _OnAiosqlite(OpenTransaction):
    is_async = remote = True

    def has_writes(self, wait: Wait | None) -> bool:
        assert wait is not None
        outer = self.connection
        return bool(wait(lambda: outer._execute(_holds_write_lock, outer._connection)))


class _OnApsw(OpenTransaction):
    def __init__(self, connection: Any) -> None:
        super().__init__("apsw", connection)
        self.is_async = self.remote = getattr(connection, "is_async", False)

    def has_writes(self, wait: Wait | None) -> bool:
        import apsw

        ask = self.connection.txn_state
        try:
            return bool((wait(ask) if wait and self.is_async else ask()) == _SQLITE_TXN_WRITE)
        except apsw.ConnectionClosedError:
            return False


class _Answered(Exception):
    """Stops a backup after its first page."""


def _holds_write_lock(connection: Any) -> bool:
    """`sqlite3` has no call for this, but SQLite will not back up what a connection is writing."""
    import sqlite3

    def answer(status: int, *_: int) -> None:
        raise _Answered(status in (_SQLITE_BUSY, _SQLITE_LOCKED))

    def refuses_backup(name: str) -> bool:
        with closing(sqlite3.connect(":memory:")) as copy:
            try:
                connection.backup(copy, pages=1, name=name, progress=answer)
            except _Answered as answered:
                return bool(answered.args[0])
        return False

    try:
        with closing(sqlite3.Cursor(connection)) as cursor:  # without the user's row factory
            for _, raw_name, _ in cursor.execute("PRAGMA database_list").fetchall():
                if refuses_backup(name := os.fsdecode(raw_name)):
                    # Another connection's lock refuses a backup too, but it also fails this read.
                    quoted = name.replace('"', '""')
                    cursor.execute(f'PRAGMA "{quoted}".schema_version').fetchall()
                    if refuses_backup(name):
                        return True
    except sqlite3.ProgrammingError:
        pass  # it is another thread's, so this one cannot have written through it
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != _SQLITE_BUSY:
            raise
    return False


Finder = Callable[[Any], list[OpenTransaction]]


@lru_cache(maxsize=1024)
def finder_for(kind: type) -> Finder | None:
    """Return what finds the open transactions of a connection, session or cursor, with no I/O."""
    for base in kind.__mro__:
        match str(base.__module__).partition(".")[0], base.__name__:
            case "sqlite3", "Connection":
                return _of_sqlite3
            case "aiosqlite", "Connection":
                return _of_aiosqlite
            case "apsw", "Connection":
                return _of_apsw
            case "psycopg", "Connection" | "AsyncConnection":
                return _of_psycopg
            case "psycopg2", "connection":
                return _of_psycopg2
            case "asyncpg", "Connection":
                return _of_asyncpg
            case "asyncpg", "PoolConnectionProxy":
                return lambda proxy: transactions_of(proxy._con)  # None once it is released
            case "sqlalchemy", "Session" | "AsyncSession":
                return _of_session
            case "sqlalchemy", "Connection" | "AsyncConnection":
                return lambda given: _of_bind(given, getattr(given, "sync_connection", given))
            case "sqlalchemy", "scoped_session" | "async_scoped_session":
                return _of_scoped_session
            case "aiosqlite", "Cursor":
                return lambda cursor: transactions_of(cursor._conn)
            case "sqlite3" | "apsw" | "psycopg" | "psycopg2", "Cursor" | "AsyncCursor" | "cursor":
                return _of_cursor
    return None


def transactions_of(given: object) -> list[OpenTransaction]:
    find = finder_for(_type_of(given))
    return find(given) if find else []


def _type_of(value: object) -> Any:
    return type(value)  # mypy doubts that a class is hashable


def _of_cursor(cursor: Any) -> list[OpenTransaction]:
    try:
        connection = cursor.connection
    except Exception:  # apsw's, once it is closed
        return []
    return transactions_of(connection)


def _of_sqlite3(connection: Any) -> list[OpenTransaction]:
    try:
        return [_OnSQLite("sqlite3", connection)] if connection.in_transaction else []
    except connection.ProgrammingError:  # it is closed
        return []


def _of_aiosqlite(connection: Any) -> list[OpenTransaction]:
    is_open = transactions_of(connection._connection)
    return [_OnAiosqlite("aiosqlite", connection)] if is_open else []


def _of_apsw(connection: Any) -> list[OpenTransaction]:
    import apsw

    try:
        return [_OnApsw(connection)]
    except apsw.ConnectionClosedError:
        return []


def _of_psycopg(connection: Any) -> list[OpenTransaction]:
    state = connection.pgconn.transaction_status
    if state == _ACTIVE:  # which hides whether the running statement is part of a transaction
        in_block = connection._num_transactions or connection.pgconn.pipeline_status
        state = _IN_TRANSACTION if in_block or not connection.autocommit else _IDLE
    return [_OnPostgres("psycopg", connection)] if state == _IN_TRANSACTION else []


def _of_psycopg2(connection: Any) -> list[OpenTransaction]:
    state = connection.info.transaction_status
    is_open = state == _IN_TRANSACTION or (state == _ACTIVE and not connection.autocommit)
    return [_OnPostgres("psycopg2", connection)] if is_open else []


def _of_asyncpg(connection: Any) -> list[OpenTransaction]:
    is_open = not connection.is_closed() and connection.is_in_transaction()
    return [_OnPostgres("asyncpg", connection)] if is_open else []


def _of_scoped_session(scoped: Any) -> list[OpenTransaction]:
    try:
        exists = scoped.registry.has()
    except RuntimeError:  # its scope is a task or a request, and there is none here
        return []
    return _of_session(scoped()) if exists else []


def _of_session(given: Any) -> list[OpenTransaction]:
    session = getattr(given, "sync_session", given)
    root = session.get_transaction()
    used = {entry[0] for entry in root._connections.values()} if root else set()
    found = [each for connection in used for each in _of_bind(given, connection)]
    unflushed = [*session.new, *session.deleted, *filter(session.is_modified, session.dirty)]
    for bind in {session.get_bind(kind) for kind in set(map(type, unflushed))}:
        held = next((each for each in used if bind in (each, each.engine)), bind)
        driver = adapt_bind(given, held) if bind.dialect.name == "postgresql" else None
        pending = OpenTransaction("SQLAlchemy", _innermost(held) or held, driver)
        pending.written, pending.is_async = True, session is not given
        found.append(pending)
    return found


def _of_bind(given: Any, connection: Any) -> list[OpenTransaction]:
    """`given` is the SQLAlchemy connection, or the session or async proxy that holds it."""
    if connection is None or not connection.in_transaction():
        return []
    if (inner := _innermost(connection)) is None:
        return []
    known = finder_for(_type_of(inner)) is not None
    if known and not transactions_of(inner):
        return []
    if connection.dialect.name == "postgresql":
        # Statements go through SQLAlchemy, which may be set up to suit a pooler.
        return [_OnPostgres("SQLAlchemy", inner, adapt_bind(given, connection))]
    [found] = transactions_of(inner) if known else [OpenTransaction("", inner)]
    found.library = "SQLAlchemy"
    return [found]


def _innermost(bind: Any) -> Any:
    """Return the library's own connection, or None for an engine or a connection that has none."""
    if getattr(bind, "closed", True) or bind.invalidated:
        return None
    return bind.connection.driver_connection


def of_django(wrapper: Any) -> list[OpenTransaction]:
    """The blocks that a TestCase puts around a test are no transaction of the flow's."""
    if wrapper.in_atomic_block:
        own = not all(block._from_testcase for block in wrapper.atomic_blocks)
        if wrapper.needs_rollback or not own:
            return []
    inner = wrapper.connection
    changes = getattr(wrapper, "sooner_changes_at_begin", None)  # see integrations.django.writes
    if changes is not None and changes == inner.total_changes:
        found = []
    elif finder_for(_type_of(inner)):
        found = transactions_of(inner)
    else:
        found = [] if wrapper.autocommit else [OpenTransaction("", inner)]
    if wrapper.run_on_commit:  # a rollback drops these calls too, even before the first statement
        driver = adapt(inner) if wrapper.vendor == "postgresql" else None
        found = [OpenTransaction("", inner, driver)]
        found[0].written = True
    for each in found:
        each.library = "Django"
    return found
