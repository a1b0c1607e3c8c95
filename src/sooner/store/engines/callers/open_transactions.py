"""Finding out whether a caller's connection is in a transaction, and whether that has written.

A library is imported only once one of its objects has been given. Looking never opens a connection
or begins a transaction.
"""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from sooner.store.engines.callers import drivers
from sooner.store.engines.callers.drivers import Driver, SQLAlchemy, Wait, adapt, by_class

# A test's store is in no caller's database, so a write to it is put off with this until the commit.
OnCommit = Callable[[Callable[[], None]], None]

BUSY_SECONDS = 5.0

_SQLITE_BUSY, _SQLITE_LOCKED, _SQLITE_TXN_WRITE = 5, 6, 2
# PostgreSQL gives a transaction an id when it first writes or locks a row.
_HAS_ID = "SELECT pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL"


class Busy(Exception):
    """Other code is keeping the connection to itself, so it cannot be asked."""


@dataclass
class OpenTransaction:
    library: str
    connection: Any  # the library's own connection, whatever wraps it
    driver: Driver | None = None  # None unless it is on PostgreSQL
    # By default, as for an unknown library, any open transaction is taken to have written.
    has_writes: Callable[[Wait | None], bool] = lambda _: True
    is_async: bool = False
    remote: bool = False  # `has_writes` waits for a server or another thread
    written: bool = False  # it is known to have writes, such as a session's unflushed objects
    on_commit: OnCommit | None = None


Finder = Callable[[Any], list[OpenTransaction]]


def transactions_of(given: object) -> list[OpenTransaction]:
    """Return the open transactions of a connection, a session or a cursor, with no I/O."""
    find = finder_for(type(given))
    return find(given) if find else []


def _of_postgres(library: str, connection: Any) -> list[OpenTransaction]:
    driver = adapt(connection)
    return [_on_postgres(library, connection, driver)] if driver.in_transaction() else []


def _on_postgres(library: str, connection: Any, driver: Driver) -> OpenTransaction:
    def has_writes(wait: Wait | None) -> bool:
        if found.library == "psycopg" and not _becomes_free(driver, wait):
            raise Busy(found.library)
        return drivers.false_if_aborted(lambda: driver.execute(_HAS_ID, {})[0][0])

    found = OpenTransaction(library, connection, driver, has_writes, driver.is_async, remote=True)
    return found


def _becomes_free(psycopg: Driver, wait: Wait | None) -> bool:
    """Say whether a connection can be queried, waiting up to BUSY_SECONDS if it is running a query.

    The wait is limited because an unfinished `cursor.stream()` may keep the connection for ever.
    """
    server, lock = psycopg.connection.pgconn, psycopg.connection.lock
    if server.pipeline_status or server.transaction_status != drivers.ACTIVE:
        return True
    if wait and psycopg.is_async:
        return bool(wait(lambda: _is_released(lock)))
    if free := lock.acquire(timeout=BUSY_SECONDS):
        lock.release()
    return bool(free)


async def _is_released(lock: Any) -> bool:
    import asyncio

    try:
        async with asyncio.timeout(BUSY_SECONDS), lock:
            return True
    except TimeoutError:
        return False


class _Answered(Exception):
    """This stops a backup after its first page, and says whether SQLite refused that page."""


def _has_write_lock(connection: Any) -> bool:
    """Say whether the connection has uncommitted writes, in which case SQLite refuses a backup."""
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
                    # If another connection's lock caused the refusal, this read raises SQLITE_BUSY.
                    quoted = name.replace('"', '""')
                    cursor.execute(f'PRAGMA "{quoted}".schema_version').fetchall()
                    if refuses_backup(name):
                        return True
    except sqlite3.ProgrammingError:
        pass  # the connection is another thread's, so this thread cannot have written through it
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != _SQLITE_BUSY:
            raise
    return False


def _of_cursor(cursor: Any) -> list[OpenTransaction]:
    try:
        connection = cursor.connection
    except Exception:  # apsw raises for a cursor that is closed
        return []
    return transactions_of(connection)


def _of_sqlite3(connection: Any) -> list[OpenTransaction]:
    found = OpenTransaction("sqlite3", connection, None, lambda _: _has_write_lock(connection))
    try:
        return [found] if connection.in_transaction else []
    except connection.ProgrammingError:  # it is closed
        return []


def _of_aiosqlite(connection: Any) -> list[OpenTransaction]:
    def has_writes(wait: Wait | None) -> bool:
        assert wait is not None
        return bool(wait(lambda: connection._execute(_has_write_lock, connection._connection)))

    found = OpenTransaction("aiosqlite", connection, None, has_writes, is_async=True, remote=True)
    return [found] if transactions_of(connection._connection) else []


def _of_apsw(connection: Any) -> list[OpenTransaction]:
    import apsw

    def has_writes(wait: Wait | None) -> bool:
        try:
            state = wait(connection.txn_state) if wait and is_async else connection.txn_state()
        except apsw.ConnectionClosedError:
            return False
        return bool(state == _SQLITE_TXN_WRITE)

    try:
        is_async = getattr(connection, "is_async", False)
    except apsw.ConnectionClosedError:
        return []
    return [OpenTransaction("apsw", connection, None, has_writes, is_async, remote=is_async)]


def _of_scoped_session(scoped: Any) -> list[OpenTransaction]:
    try:
        exists = scoped.registry.has()
    except RuntimeError:  # sessions are per asyncio task or web request, and we are in neither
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
        driver = SQLAlchemy(given, held) if bind.dialect.name == "postgresql" else None
        pending = OpenTransaction("SQLAlchemy", _innermost(held) or held, driver)
        pending.written, pending.is_async = True, session is not given
        found.append(pending)
    return found


def _of_bind(given: Any, connection: Any) -> list[OpenTransaction]:
    """Return `connection`'s open transaction, if any. `given` is the user's handle on it."""
    if connection is None or not connection.in_transaction():
        return []
    if (inner := _innermost(connection)) is None:
        return []
    known = finder_for(type(inner)) is not None
    if known and not transactions_of(inner):
        return []
    if connection.dialect.name == "postgresql":
        # Statements go through SQLAlchemy, which may be set up to suit a pooler.
        return [_on_postgres("SQLAlchemy", inner, SQLAlchemy(given, connection))]
    [found] = transactions_of(inner) if known else [OpenTransaction("", inner)]
    found.library = "SQLAlchemy"
    return [found]


def _innermost(bind: Any) -> Any:
    """Return the driver's connection under a SQLAlchemy one; None for an Engine, or if closed."""
    if getattr(bind, "closed", True) or bind.invalidated:
        return None
    return bind.connection.driver_connection


def of_django(wrapper: Any) -> list[OpenTransaction]:
    """Return a Django connection's transaction, unless only a TestCase has opened it."""
    if wrapper.in_atomic_block:
        own = not all(block._from_testcase for block in wrapper.atomic_blocks)
        if wrapper.needs_rollback or not own:
            return []
    inner = wrapper.connection
    changes = getattr(wrapper, "sooner_changes_at_begin", None)  # see integrations.django.writes
    if changes is not None and changes == inner.total_changes:
        found = []
    elif finder_for(type(inner)):
        found = transactions_of(inner)
    else:
        found = [] if wrapper.autocommit else [OpenTransaction("", inner)]
    if wrapper.run_on_commit:  # `on_commit` hooks count as writes, since a rollback drops them
        driver = adapt(inner) if wrapper.vendor == "postgresql" else None
        found = [OpenTransaction("", inner, driver, written=True)]
    for each in found:
        each.library = "Django"
    return found


_FINDERS: dict[str, Finder] = {
    "sqlalchemy.Session sqlalchemy.AsyncSession": _of_session,
    "sqlalchemy.scoped_session sqlalchemy.async_scoped_session": _of_scoped_session,
    "sqlalchemy.Connection": lambda given: _of_bind(given, given),
    "sqlalchemy.AsyncConnection": lambda given: _of_bind(given, given.sync_connection),
    "psycopg.Connection psycopg.AsyncConnection": partial(_of_postgres, "psycopg"),
    "psycopg2.connection": partial(_of_postgres, "psycopg2"),
    "asyncpg.Connection": partial(_of_postgres, "asyncpg"),
    "asyncpg.PoolConnectionProxy": lambda proxy: transactions_of(proxy._con),  # None if released
    "sqlite3.Connection": _of_sqlite3,
    "aiosqlite.Connection": _of_aiosqlite,
    "aiosqlite.Cursor": lambda cursor: transactions_of(cursor._conn),
    "apsw.Connection": _of_apsw,
    "sqlite3.Cursor apsw.Cursor psycopg.Cursor psycopg.AsyncCursor psycopg2.cursor": _of_cursor,
}
finder_for = by_class(_FINDERS)
