"""Creating, upgrading and refusing stores."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import apsw
import psycopg
import pytest

from sooner.errors import StoreError
from sooner.store import open_store
from sooner.store.migrate import MIGRATIONS
from tests.store.driver import Driver

STARTER = """
import os, sys
from sooner.store import database_at, open_database
from tests.store.driver import job

database = database_at(sys.argv[1])
gate, opener = os.pipe()
for n in range(10):
    if not os.fork():
        os.close(opener)
        os.read(gate, 1)
        open_database(database).enqueue([job(f"j{n}")])
        os._exit(0)
os.close(opener)
sys.exit(any([os.wait()[1] for _ in range(10)]))
"""


def test_ten_processes_that_start_at_once_create_one_store(url):
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", STARTER, url]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("created a Sooner store") == 1
    with closing(open_store(url)) as store:
        assert Driver(store).counts() == {"ready": 10}


@pytest.fixture
def upgrade(url, tmp_path):
    def upgrade(sql):
        (tmp_path / "next.sql").write_text(sql)
        with pytest.MonkeyPatch.context() as patch:
            module = sys.modules["sooner.store.migrate"]
            patch.setattr(module, "MIGRATIONS", [*MIGRATIONS, tmp_path / "next.sql"])
            open_store(url).close()

    return upgrade


def test_a_migration_runs_once_keeps_the_jobs_and_shuts_older_code_out(jobs, url, upgrade):
    jobs.add("a")
    for _ in range(2):
        upgrade("ALTER TABLE sooner.job ADD COLUMN colour TEXT DEFAULT 'red';")
    assert jobs.query("SELECT id, colour FROM sooner.job") == [("a", "red")]
    with pytest.raises(StoreError, match="upgrade Sooner"):
        open_store(url)


def test_a_migration_that_fails_changes_nothing(jobs, url, upgrade):
    jobs.add("a")
    with pytest.raises(StoreError, match="nowhere"):
        upgrade("DELETE FROM sooner.job; DROP TABLE sooner.nowhere;")
    open_store(url).close()
    assert jobs.states() == {"a": "ready"}


def test_looking_creates_no_store(url):
    for _ in range(2):
        with pytest.raises(StoreError, match="there is no store"):
            open_store(url, create=False)
    assert not Path(url).exists()


@pytest.mark.parametrize("sql", ["CREATE TABLE job (x)", "PRAGMA user_version = 1", None])
def test_another_programs_file_is_refused_and_left_as_it_is(tmp_path, sql):
    path = tmp_path / "theirs.db"
    if sql:
        with closing(apsw.Connection(str(path))) as theirs:
            theirs.execute(sql)
    else:
        path.write_text("name,price\n" * 100)
    before = path.read_bytes()
    with pytest.raises(StoreError, match="not a Sooner store"):
        open_store(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.parametrize("table", ["job", "migration"])
def test_another_programs_schema_is_refused(postgres, postgres_url, table):
    schema = postgres_url.rpartition("=")[2]
    with psycopg.connect(postgres.url) as theirs:
        theirs.execute(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.{table} AS SELECT 1 AS x")
    with pytest.raises(StoreError, match="another program's tables"):
        open_store(postgres_url)
