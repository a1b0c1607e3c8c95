"""Bringing a store's schema up to date, safely even when many processes start at once."""

import logging
from functools import partial
from pathlib import Path

from sooner.errors import StoreError, StoreLost
from sooner.store.engines.database import Database

log = logging.getLogger("sooner")

MIGRATIONS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))


def migrate(database: Database, *, create: bool, temporary: bool = False) -> None:
    with database.session() as session:
        version = session.version()
        if version == 0 and not create:
            raise StoreError(f"there is no store at {database.location} yet: start a worker")
        if version < len(MIGRATIONS):
            with session.transaction("schema"):
                version = session.version()  # another process may have got the lock first
                for migration in MIGRATIONS[version:]:
                    if migration.name.startswith("0002"):
                        from sooner.store.migrations.renumbering import renumber_kinds

                        renumber_kinds(session)
                    session.script(migration.read_text(encoding="utf-8"))
    if version == 0 and not temporary:  # warn, as the cause may be a wrong path or no $SOONER_URL
        log.warning("created a Sooner store at %s", database.location)
    if version > len(MIGRATIONS):
        raise StoreLost(
            f"{database.location} has schema version {version}, and this Sooner knows only up to"
            f" {len(MIGRATIONS)}: upgrade Sooner"
        )
    database.upgrade = partial(migrate, create=False)
