"""Copying a SQLite store to PostgreSQL: all of it in one transaction, a few rows at a time."""

from collections.abc import Iterator
from contextlib import closing

from sooner.errors import InvalidInput, StoreError
from sooner.store import database_at
from sooner.store.engines.database import Database, Row, Session
from sooner.store.engines.notation import CHUNK_ROWS, chunks
from sooner.store.engines.sqlite.engine import SQLite
from sooner.store.fleet.workers import Workers
from sooner.store.migrate import migrate

_TABLES = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
_COLUMNS = """
    SELECT attname::text, format_type(atttypid, NULL) FROM pg_attribute
    WHERE attrelid = 'sooner.{}'::regclass AND attnum > 0 AND NOT attisdropped
        AND attname NOT IN ('written', 'generation') -- SQLite has no need of these
    ORDER BY attnum
"""
_SERIALS = {"job": "seq", "failure_notice": "id", "arrival": "id"}


def copy_store(source_url: str, target_url: str) -> int:
    """Return how many jobs were copied. The source is only read."""
    source, target = database_at(source_url, create=False), database_at(target_url)
    if not isinstance(source, SQLite) or isinstance(target, SQLite):
        raise InvalidInput(
            "give a SQLite file as the source, and a postgresql:// URL as the target"
        )
    if not source.path.exists():
        raise InvalidInput(f"there is no store to copy at {source.path}")
    with closing(source), closing(target):
        migrate(source, create=False)
        with source.session() as reader:
            version = reader.value("PRAGMA data_version")
            _refuse_workers(source)
            migrate(target, create=True)
            with target.transaction() as writer:
                tables = reader.column(_TABLES)
                _make_room(writer, target, tables)
                _copy(reader, writer, tables)
                # Check for writes. A lock would only delay one, and the copy would still miss it.
                if reader.value("PRAGMA data_version") != version:
                    raise StoreError(
                        f"{source.location} changed as it was read, so nothing was copied:"
                        " stop whatever enqueues to it, and try again"
                    )
                return int(reader.value("SELECT count(*) FROM sooner.job"))


def _refuse_workers(database: Database) -> None:
    if live := Workers(database).live():
        raise StoreError(
            f"{database.location} has {len(live)} live worker(s), such as {live[0].spec.name}:"
            " stop them first; one that was killed counts until its lease runs out"
        )


def _make_room(writer: Session, target: Database, tables: list[str]) -> None:
    """Lock and empty the target's tables, but keep current pauses. Raise if it is in use."""
    writer.query("SET LOCAL idle_in_transaction_session_timeout = '10min'")
    _refuse_use(writer, target)  # check first, so as not to lock a store that is in use
    writer.query(f"LOCK TABLE {', '.join(f'sooner.{name}' for name in tables)} IN EXCLUSIVE MODE")
    _refuse_use(writer, target)
    for table in tables:
        past = " WHERE until IS NOT NULL" if table == "hold" else ""
        writer.query(f"DELETE FROM sooner.{table}{past}")


def _refuse_use(writer: Session, target: Database) -> None:
    if writer.query("SELECT 1 FROM sooner.job LIMIT 1"):
        raise StoreError(
            f"{target.location} already holds jobs: copy to another database, or to a new"
            " schema with ?schema=NAME"
        )
    _refuse_workers(target)


def _copy(reader: Session, writer: Session, tables: list[str]) -> None:
    for table in sorted(tables):
        types = writer.mapping(_COLUMNS.format(table))
        declaration = ", ".join(f"{name} {type_}" for name, type_ in types.items())
        insert = f"INSERT INTO sooner.{table} ({', '.join(types)})"
        insert += f" SELECT * FROM {{rows {declaration}}} AS copied"
        if table == "hold":
            insert += " ON CONFLICT DO NOTHING"  # both stores may have paused the same queue
        for rows in _read(reader, table, list(types)):
            writer.query(insert, rows=rows)
        writer.query(f"ANALYZE sooner.{table}")

    for table, column in _SERIALS.items():
        sequence = f"pg_get_serial_sequence('sooner.{table}', '{column}')"
        writer.query(f"SELECT setval({sequence}, max({column})) FROM sooner.{table}")


def _read(reader: Session, table: str, columns: list[str]) -> Iterator[list[Row]]:
    """Read a table in chunks of limited size. A row can be huge, so sizes are read first."""
    size = " + ".join(f"coalesce(octet_length({name}), 0)" for name in columns)
    sizes = f"SELECT rowid, {size} FROM {table} WHERE rowid > :after ORDER BY rowid LIMIT :limit"
    read = f"SELECT {', '.join(columns)} FROM {table} WHERE rowid > :after AND rowid <= :last"
    after = 0
    while ahead := reader.query(sizes, after=after, limit=CHUNK_ROWS):
        for part in chunks(length for _, length in ahead):
            last = ahead[part][-1][0]
            yield reader.query(read, after=after, last=last)
            after = last
