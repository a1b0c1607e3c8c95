"""Backing a SQLite store up, and restoring it, while it is in use. Neither migrates anything."""

import os
from contextlib import closing
from pathlib import Path

import apsw

from sooner.errors import InvalidInput, StoreError
from sooner.store.engines.database import Database
from sooner.store.engines.sqlite import files as sqlite_files
from sooner.store.engines.sqlite.engine import APPLICATION_ID, SQLite


def back_up(database: Database, target: Path) -> int:
    """Write the store as it was at one instant to a new file, and return its number of jobs."""
    store = _embedded(database, "pg_dump")
    if target.exists():
        raise InvalidInput(f"{target} exists: give the backup a new name")
    # Write under another name first, so that a partial file is never taken for a backup.
    partial = target.resolve().with_name(f".{target.name}.{os.getpid()}")
    try:
        with closing(store), store.session() as session:
            sqlite_files.create(partial)
            partial.chmod(store.path.stat().st_mode & 0o660)
            session.query("VACUUM INTO :path", path=str(partial))
        with closing(apsw.Connection(str(partial))) as copy:
            jobs = _count_jobs(copy, store.path)
        _sync(partial)
        partial.rename(target)
        _sync(partial.parent)
    except OSError as error:
        raise StoreError(f"cannot write {target}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
    return jobs


def restore(backup: Path, database: Database) -> int:
    """Replace the database's contents with the backup's, atomically. Return the number of jobs."""
    store = _embedded(database, "pg_restore")
    if backup.resolve() == store.path:
        raise InvalidInput(f"{backup} is the store itself: name a backup of it")
    try:
        with closing(apsw.Connection(str(backup), flags=apsw.SQLITE_OPEN_READONLY)) as source:
            jobs = _count_jobs(source, backup)
            if (damage := source.execute("PRAGMA quick_check(1)").get) != "ok":
                raise apsw.CorruptError(damage)
            _overwrite(store, source)
    except apsw.Error as error:
        raise InvalidInput(f"{backup} is not a backup that can be restored: {error}") from error
    return jobs


def _overwrite(store: SQLite, source: apsw.Connection) -> None:
    try:
        # `store.session()` creates a missing file, and raises if the file is another program's.
        with closing(store), store.session(), closing(apsw.Connection(store.location)) as target:
            target.set_busy_timeout(int(1000 * store.patience))
            target.pragma("synchronous", "full")
            with target.backup("main", source, "main") as copy:
                copy.step()
    except apsw.Error as error:
        raise store.explain(error) from error


def _embedded(database: Database, tool: str) -> SQLite:
    if not isinstance(database, SQLite):
        raise InvalidInput(f"{database.location} is on PostgreSQL: use {tool} on Sooner's schema")
    return database


def _count_jobs(connection: apsw.Connection, path: Path) -> int:
    if connection.pragma("application_id") != APPLICATION_ID:
        raise InvalidInput(f"{path} holds no Sooner store, so it is not a backup of one")
    return int(connection.execute("SELECT count(*) FROM job").get)


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
