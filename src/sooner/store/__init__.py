"""The store: every state transition, written once, over a thin dialect for each engine."""

import os
import re
from contextlib import closing
from pathlib import Path

from sooner.errors import StoreError
from sooner.store.engines.database import Database
from sooner.store.engines.pool import fork_lock
from sooner.store.migrate import migrate


class Store:
    """One store, in parts named for who uses them. Safe to share between threads."""

    def __init__(self, db: Database) -> None:
        # These are imported late, so that a program which never opens its store starts sooner.
        from sooner.store.fleet.estimates import Estimates
        from sooner.store.fleet.leases import Leases
        from sooner.store.fleet.recipes import Recipes
        from sooner.store.fleet.registry import Registry
        from sooner.store.fleet.schedules import Schedules
        from sooner.store.fleet.workers import Workers
        from sooner.store.flows.journal import Journals
        from sooner.store.jobs.claims import Claims
        from sooner.store.jobs.control import Control
        from sooner.store.jobs.enqueue import Inserter
        from sooner.store.jobs.notices import Notices
        from sooner.store.maintenance.upkeep import Maintenance
        from sooner.store.queries.jobs import Jobs
        from sooner.store.sharing.limits import Limits
        from sooner.store.sharing.shares import Shares

        self.db = db
        self.location = db.location
        self.estimates = Estimates(db)
        self.recipes = Recipes(db)
        self.registry = Registry(db)
        self.schedules = Schedules(db)
        self.enqueue = Inserter(db)
        self.claims = Claims(db)
        self.limits = Limits(db)
        self.shares = Shares(db)
        self.jobs = Jobs(db)
        self.control = Control(db)
        self.journals = Journals(db)
        self.workers = Workers(db)
        self.leases = Leases(db)
        self.notices = Notices(db)
        self.maintenance = Maintenance(db)

    def close(self) -> None:
        self.db.close()


def open_store(url: str | os.PathLike[str], *, create: bool = True) -> Store:
    return open_database(database_at(url, create=create), create=create)


def create_temporary(url: str) -> None:
    """Create the tables of a throwaway database, without logging the "created a store" warning."""
    with closing(database_at(url)) as db:
        migrate(db, create=True, temporary=True)


def open_database(db: Database, *, create: bool = True) -> Store:
    migrate(db, create=create)
    with fork_lock:  # `Store` imports modules, and a fork must not copy one half imported
        return Store(db)


def database_at(url: str | os.PathLike[str], *, create: bool = True) -> Database:
    """Check a URL or a path, and return a PostgreSQL or SQLite database, without connecting.

    Error messages never quote the URL, since even a mistyped URL may hold a password.
    """
    url = os.fspath(url)
    if re.match(r"postgres(ql)?(\+\w+)?://", url):
        try:
            from sooner.store.engines.postgres.engine import PostgreSQL
        except ImportError as error:
            raise StoreError(f"PostgreSQL needs Sooner's 'postgres' extra: {error}") from error
        return PostgreSQL(url, allow_standby=not create)  # read-only commands may use a replica

    path = url.removeprefix("sqlite:///")
    scheme = re.match(r"\s*[A-Za-z][\w+.-]+:/", path)
    if scheme or not path.strip() or path == ":memory:" or re.search(r"\0|password\s*=|:.*@", path):
        raise StoreError(
            (f"cannot use a URL that starts with '{scheme[0]}': " if scheme else "")
            + "a store is a SQLite file's path, or postgresql://user:password@host/database"
        )
    from sooner.store.engines.sqlite.engine import SQLite

    return SQLite(Path(path), create=create)
