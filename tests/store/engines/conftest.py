import secrets
import subprocess

import psycopg
import pytest

from sooner.store import database_at
from sooner.store.engines.sqlite.backup import back_up, restore
from tests.conftest import or_skip
from tests.servers import PgBouncer, program


@pytest.fixture(scope="session")
def pooler(postgres):
    with or_skip(), PgBouncer(postgres) as pooler:
        yield pooler


@pytest.fixture(params=["direct", "pooled"])
def server(request, postgres):
    """The shared server, reached directly or through PgBouncer."""
    return postgres if request.param == "direct" else request.getfixturevalue("pooler")


@pytest.fixture
def schema():
    return f"test_{secrets.token_hex(6)}"


@pytest.fixture
def admin(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def backups(url, tmp_path):
    """A way to back the store up, and a way to restore that backup."""
    file = tmp_path / "backup"
    if not url.startswith("postgres"):
        return lambda: back_up(database_at(url), file), lambda: restore(file, database_at(url))
    server, _, schema = url.partition("?schema=")

    def run(name, *options):
        subprocess.run([program(name), "-d", server, *options], check=True)

    def put_back(*options):
        with psycopg.connect(server) as connection:
            connection.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE" if not options else "")
        run("pg_restore", *options, file)

    return lambda: run("pg_dump", "-Fc", "-n", schema, "-f", file), put_back
