"""Nothing depends on the settings of a server, a role, a pooler or a caller's connection."""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path

import psycopg
import pytest

from sooner.errors import StoreError
from sooner.store import open_store
from sooner.store.migrate import MIGRATIONS
from tests.conftest import or_skip
from tests.project import Project
from tests.servers import PgBouncer, Postgres, wait_for
from tests.store.driver import Driver, argument, job

MIGRATE = sys.modules["sooner.store.migrate"]  # the package has a function of that name

ODD = {
    "extra_float_digits": "-3",
    "default_transaction_isolation": "serializable",
    "default_transaction_read_only": "on",
    "synchronous_commit": "off",
    "search_path": "frozen, pg_catalog",
    "DateStyle": "German",
    "TimeZone": "Asia/Kathmandu",
    "standard_conforming_strings": "off",
    "client_encoding": "LATIN1",
    "lock_timeout": "10ms",
    "statement_timeout": "1min",  # a new connection runs under it until it has set its own
}
TEXT = "a\\b 'c' 100% :d $1 日本 🙂"


@pytest.fixture(scope="module")
def odd_postgres():
    with or_skip(), Postgres() as server:
        with psycopg.connect(server.url, autocommit=True) as admin:
            admin.execute("""
                CREATE SCHEMA frozen;
                CREATE FUNCTION frozen.statement_timestamp() RETURNS timestamptz
                RETURN to_timestamp(0)
            """)
            for name, value in ODD.items():
                if name == "standard_conforming_strings" and admin.info.server_version >= 190000:
                    continue  # it can no longer be turned off
                quoted = value if name == "search_path" else f"'{value}'"
                admin.execute(f"ALTER DATABASE postgres SET {name} = {quoted}")
        yield server


@pytest.fixture(params=["direct", "pooled"])
def odd_url(request, odd_postgres, schema):
    pooled = request.param == "pooled"
    with or_skip(), PgBouncer(odd_postgres) if pooled else nullcontext(odd_postgres) as server:
        yield f"{server.url}?schema={schema}"


@pytest.fixture
def odd(odd_url):
    with closing(open_store(odd_url)) as store:
        yield Driver(store)


def test_an_idle_worker_runs_every_job(tmp_path, odd_url):
    with closing(Project(tmp_path, odd_url)) as project:
        shop = project.tasks("@app.task\ndef echo(text: str) -> str: return text")
        worker = project.worker()
        jobs = [shop.echo.using(label=str(n)).enqueue(TEXT) for n in range(20)]
        assert [each.result(30) for each in jobs] == [TEXT] * 20
        assert "ERROR" not in worker.log
        assert worker.log.count("behind a pooler") <= 1


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_statement_finds_what_it_assumes(odd, in_transaction):
    db = odd.store.db
    with db.transaction() if in_transaction else db.session() as session:
        assert session.value("SELECT CAST(:x AS FLOAT)", x=1767225600.1234567) == 1767225600.1234567
        assert session.value("SELECT current_setting('synchronous_commit')") == "on"
        assert session.value("SELECT current_setting('statement_timeout')") == "0"
        assert session.value("SELECT length('a\\b')") == 3
        assert session.now() == pytest.approx(time.time(), abs=600)


def test_two_writers_of_one_row_take_turns_however_long_it_takes(odd):
    odd.add("a")
    touch = "UPDATE sooner.job SET attempt = attempt + 1 RETURNING attempt"
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
    with ThreadPoolExecutor() as threads:
        with odd.store.db.transaction() as session:
            session.query(touch)
            second = threads.submit(odd.query, touch)
            wait_for(lambda: second.done() or session.query(waiting))
            time.sleep(0.1)  # longer than the server's lock_timeout
        assert second.result() == [(2,)]


def test_a_callers_connection_keeps_its_settings_and_its_job_is_right(odd, odd_url):
    with psycopg.connect(odd_url.partition("?")[0], client_encoding="LATIN1") as connection:
        connection.read_only = False
        connection.execute("SET LOCAL statement_timeout = 0")
        for _ in range(2):
            odd.store.enqueue(
                [job("a", payload=TEXT, label=TEXT, named=True)], connection=connection
            )
        shown = connection.execute("SHOW extra_float_digits").fetchone()
    assert shown == ("-3",)
    assert (odd["a"].label, odd["a"].enqueued_at) == (TEXT, pytest.approx(time.time(), abs=600))
    assert [argument(claim) for claim in odd.claim()] == [TEXT]


def test_settings_are_not_left_for_a_poolers_next_client(pooler, schema):
    with closing(open_store(f"{pooler.url}?schema={schema}")) as store:
        Driver(store).start("a")
    with psycopg.connect(pooler.url) as connection:
        assert connection.execute("SHOW enable_seqscan").fetchone() == ("on",)


@pytest.fixture
def role(postgres, admin, schema):
    """The URL of a role that has no rights yet, on a store that another role owns."""
    open_store(f"{postgres.url}?schema={schema}").close()
    admin.execute(f"CREATE ROLE {schema} LOGIN")
    return postgres.url.replace("postgres@", f"{schema}@")


def grant_as_documented(admin, schema):
    page = (Path(__file__).parents[3] / "docs/deployment.md").read_text()
    [grants] = re.findall(r"```sql\n(GRANT.*?)```", page, re.S)
    admin.execute(re.sub(r"\b(sooner|shop)\b", schema, grants))


def test_the_documented_grants_are_enough_to_enqueue_and_to_work(role, admin, schema):
    with pytest.raises(StoreError, match="needs USAGE on the schema"):
        open_store(f"{role}?schema={schema}")
    grant_as_documented(admin, schema)
    with closing(open_store(f"{role}?schema={schema}")) as store:
        jobs = Driver(store)
        jobs.add("parent")
        with psycopg.connect(role) as connection:
            store.enqueue([job("child", after=["parent"], coalesce="key")], connection=connection)
        store.maintenance.admit()
        assert len(jobs.drain()) == 2
        jobs.wait(10)
        jobs.prune(seconds=1)
        assert jobs.states() == {}


def test_a_migrations_new_tables_get_the_grants_of_the_old(
    role, admin, schema, postgres, tmp_path, monkeypatch
):
    grant_as_documented(admin, schema)
    (tmp_path / "next.sql").write_text("CREATE TABLE sooner.colour (name TEXT);")
    monkeypatch.setattr(MIGRATE, "MIGRATIONS", [*MIGRATIONS, tmp_path / "next.sql"])
    open_store(f"{postgres.url}?schema={schema}").close()
    with closing(open_store(f"{role}?schema={schema}")) as store:
        assert Driver(store).query("INSERT INTO sooner.colour VALUES ('red') RETURNING 1") == [(1,)]


def test_a_failed_statement_leaves_its_connection_usable(odd):
    with odd.store.db.session() as session:
        with pytest.raises(StoreError, match="division by zero"):
            session.query("SELECT 1 / :zero", zero=0)
        assert session.value("SELECT 1") == 1
        assert session.usable()
