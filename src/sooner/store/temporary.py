"""A PostgreSQL schema that is made for one experiment, and dropped after it."""

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager

from sooner.errors import InvalidInput
from sooner.store import database_at


@contextmanager
def temporary_schema(server: str, prefix: str) -> Iterator[str]:
    """Give the URL of a new schema on a PostgreSQL server, whatever schema `server` names."""
    if not database_at(server).many_writers:
        raise InvalidInput("a temporary schema needs a postgresql:// URL")
    schema = f"{prefix}_{secrets.token_hex(8)}"
    url = f"{server}{'&' if '?' in server else '?'}schema={schema}"
    with closing(database_at(url)) as database:
        database.query(f"CREATE SCHEMA {schema}")
        try:
            yield url
        finally:
            database.query(f"DROP SCHEMA {schema} CASCADE")
