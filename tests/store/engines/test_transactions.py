"""A job follows its caller's transaction, whatever the library."""

import asyncio
import inspect
import signal
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing

import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import (
    AsyncSession,
    async_scoped_session,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import sooner
from sooner.core.records import Selection
from sooner.store.transactions.outbox import CONFIRM_SECONDS
from sooner.testing import arun_jobs, run_jobs, temporary_store
from tests.store.driver import Driver

TEXT = "a\\b 'c' 100% %(d)s :e $1 日本"
SYNC, ASYNC = (
    ("Session", "scoped_session", "Connection"),
    (
        "AsyncSession",
        "async_scoped_session",
        "AsyncConnection",
    ),
)
ON_POSTGRES = [
    *(
        ("bare", name)
        for name in ("psycopg", "psycopg_async", "psycopg2", "asyncpg", "asyncpg pool")
    ),
    *((kind, "psycopg") for kind in SYNC),
    *((kind, "asyncpg") for kind in ASYNC),
    *(("Session", "psycopg2"), ("Session", "pg8000"), ("AsyncSession", "psycopg")),
]


def echo(text: str) -> str:
    return text


async def done(value):
    return await value if inspect.isawaitable(value) else value


class Caller:
    """One face for every library's transactions."""

    def __init__(self, connection, *, is_async, sql=None):
        self.connection, self.is_async, self._sql = connection, is_async, sql
        self._savepoints = []

    async def enqueue(self, task, text, **options):
        enqueuer = task.using(connection=self.connection, **options)
        return await enqueuer.aenqueue(text) if self.is_async else enqueuer.enqueue(text)

    async def end(self, how):
        if self._sql:
            await done(self._sql(f"{how} AND CHAIN"))
        else:
            await done(getattr(self.connection, how)())

    async def savepoint(self):
        begin = self._sql or (lambda _: self.connection.begin_nested())
        self._savepoints.append(await done(begin("SAVEPOINT ours")))

    async def end_savepoint(self, how):
        savepoint = self._savepoints.pop()
        if not self._sql:
            await done(getattr(savepoint, how)())
            return
        if how == "rollback":
            await done(self._sql("ROLLBACK TO ours"))
        await done(self._sql("RELEASE ours"))


@asynccontextmanager
async def bare(driver, url):
    """With row formats and codecs of the user's own, which must make no difference."""
    if driver == "asyncpg pool":
        pool = asyncpg.create_pool(url, min_size=1, statement_cache_size=0)
        async with pool, pool.acquire() as connection:
            await connection.execute("BEGIN")
            yield Caller(connection, is_async=True, sql=connection.execute)
        return
    if driver == "asyncpg":
        connection = await asyncpg.connect(url, statement_cache_size=0)
        await connection.set_type_codec("jsonb", encoder=repr, decoder=repr, schema="pg_catalog")
        await connection.execute("BEGIN")
    elif driver == "psycopg2":
        connection = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
    else:
        kind = psycopg.Connection if driver == "psycopg" else psycopg.AsyncConnection
        connection = await done(kind.connect(url, row_factory=dict_row, prepare_threshold=None))
    execute = connection.cursor().execute if driver == "psycopg2" else connection.execute
    try:
        yield Caller(connection, is_async="async" in driver, sql=execute)
    finally:
        await done(connection.close())


@asynccontextmanager
async def alchemy(kind, url):
    # What each driver's own manual asks for behind PgBouncer.
    arguments = {
        "asyncpg": {
            "statement_cache_size": 0,
            "prepared_statement_cache_size": 0,
            "prepared_statement_name_func": lambda: "",
        },
        "psycopg": {"prepare_threshold": None},
    }.get(sqlalchemy.make_url(url).get_driver_name(), {})
    create = create_async_engine if kind in ASYNC else sqlalchemy.create_engine
    engine = create(url, connect_args=arguments)
    connection = await {
        "Session": lambda: done(Session(engine)),
        "scoped_session": lambda: done(scoped_session(sessionmaker(engine))),
        "AsyncSession": lambda: done(AsyncSession(engine)),
        "async_scoped_session": lambda: done(
            async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
        ),
    }.get(kind, lambda: done(engine.connect()))()
    try:
        yield Caller(connection, is_async=kind in ASYNC)
    finally:
        await done(connection.close())
        await done(engine.dispose())


def on_postgres(kind, driver, url):
    if kind == "bare":
        return bare(driver, url)
    return alchemy(kind, url.replace("postgresql:", f"postgresql+{driver}:"))


async def follow_commits_rollbacks_and_savepoints(app, opened):
    task = app.task(echo)

    async def ran():
        return sorted([await each.aresult() for each in await arun_jobs(app)])

    async with opened as caller:
        await caller.savepoint()
        await caller.enqueue(task, "in a savepoint from before the first job")
        await caller.end_savepoint("rollback")
        parent = await caller.enqueue(task, TEXT)
        await caller.savepoint()
        await caller.enqueue(task, "released", after=parent, coalesce="key")
        await caller.savepoint()
        await caller.savepoint()
        await caller.enqueue(task, "released into a savepoint that is undone")
        await caller.end_savepoint("commit")
        await caller.end_savepoint("rollback")
        await caller.end_savepoint("commit")
        for _ in range(2):
            await caller.enqueue(task, "once", id="once")
        if caller.is_async:
            async with app.batch(connection=caller.connection):
                await task.aenqueue("batched")
        else:
            with app.batch(connection=caller.connection):
                task.enqueue("batched")
        assert await ran() == []
        await caller.end("commit")
        assert await ran() == [TEXT, "batched", "once", "released"]

        await caller.enqueue(task, "rolled back")
        await caller.end("rollback")
        await caller.enqueue(task, "next")
        await caller.end("commit")
        assert await ran() == ["next"]
        await caller.enqueue(task, "never committed")

    assert await ran() == []


@pytest.fixture
def app(server, schema):
    with closing(sooner.App(f"{server.url}?schema={schema}")) as app:
        yield app


@pytest.mark.parametrize(("kind", "driver"), ON_POSTGRES)
def test_a_job_is_part_of_a_transaction_on_the_stores_database(app, server, kind, driver):
    opened = on_postgres(kind, driver, server.url)
    asyncio.run(follow_commits_rollbacks_and_savepoints(app, opened))


@pytest.mark.parametrize("kind", SYNC + ASYNC)
def test_a_job_follows_a_transaction_on_sqlite(tmp_path, kind):
    driver = "aiosqlite" if kind in ASYNC else "pysqlite"
    opened = alchemy(kind, f"sqlite+{driver}:///{tmp_path}/shop.db")
    with temporary_store(sooner.App()) as app:
        asyncio.run(follow_commits_rollbacks_and_savepoints(app, opened))


@pytest.mark.parametrize("kind", ["AsyncSession", "AsyncConnection"])
def test_a_job_follows_a_transaction_on_another_postgres_database(url, postgres, kind):
    opened = on_postgres(kind, "asyncpg", postgres.url.removesuffix("postgres") + "template1")
    with closing(sooner.App(url)) as app:
        asyncio.run(follow_commits_rollbacks_and_savepoints(app, opened))


@pytest.fixture(params=["Session", "Connection"])
def elsewhere(request, tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/shop.db")
    with Session(engine) if request.param == "Session" else engine.connect() as connection:
        yield connection
    engine.dispose()


def test_a_commit_that_fails_stores_no_job(sqlite_url, elsewhere):
    app = sooner.App(sqlite_url)
    for sql in (
        "PRAGMA foreign_keys = ON",
        "CREATE TABLE t (id PRIMARY KEY, other REFERENCES t DEFERRABLE INITIALLY DEFERRED)",
        "INSERT INTO t VALUES (1, 2)",
    ):
        elsewhere.execute(sqlalchemy.text(sql))
    app.task(echo).using(connection=elsewhere).enqueue("a")
    with pytest.raises(sqlalchemy.exc.IntegrityError):
        elsewhere.commit()
    elsewhere.rollback()
    elsewhere.commit()
    assert app.store.jobs.count(Selection()) == 0


def test_a_job_that_is_refused_stops_the_commit(sqlite_url, elsewhere):
    app = sooner.App(sqlite_url)
    task = app.task(echo)
    task.using(id="taken").enqueue("first")
    elsewhere.execute(sqlalchemy.text("CREATE TABLE t (id)"))
    elsewhere.commit()
    elsewhere.execute(sqlalchemy.text("INSERT INTO t VALUES (1)"))
    task.using(connection=elsewhere).enqueue("other")
    task.using(connection=elsewhere, id="taken").enqueue("second")
    with pytest.raises(sooner.IdConflict):
        elsewhere.commit()
    elsewhere.rollback()
    assert elsewhere.scalar(sqlalchemy.text("SELECT count(*) FROM t")) == 0
    assert app.store.jobs.count(Selection()) == 1
    assert [each.result() for each in run_jobs(app)] == ["first"]


def test_jobs_that_await_a_commit_count_towards_a_cap(url, elsewhere):
    with closing(sooner.App(url, max_ready={"default": 3})) as app:
        task = app.task(echo)
        ours = task.using(connection=elsewhere)
        for text in "abcd":
            ours.enqueue(text)
        with pytest.raises(sooner.QueueFull):
            elsewhere.commit()
        elsewhere.rollback()
        assert app.store.jobs.count(Selection()) == 0

        # Jobs that will coalesce, or that will not be ready at the commit, take no room.
        first = task.using(coalesce="old").enqueue("a")
        for options in {"delay": 60}, {"after": first}, {"coalesce": "old"}, {"coalesce": "new"}:
            for _ in range(4):
                ours.using(**options).enqueue("a")
        ours.enqueue("b")
        ours.using(coalesce="new").enqueue("a")
        elsewhere.commit()
        assert app.store.jobs.counts()["ready"] == 3


KILLED = """
import asyncio, os, signal, sys
import sqlalchemy, sooner
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

store, shop, kind, when = sys.argv[1:]
echo, write = sooner.App(store).remote("echo"), sqlalchemy.text("INSERT INTO t VALUES (1)")

def die_in_commit(dialect):
    def commit(connection, real=dialect.do_commit):
        if when == "after":
            real(connection)
        os.kill(os.getpid(), signal.SIGKILL)
    dialect.do_commit = commit

async def main():
    engine = create_async_engine(f"sqlite+aiosqlite:///{shop}")
    async with AsyncSession(engine) as session, session.begin():
        await session.execute(write)
        await echo.using(connection=session, id="job").aenqueue(text="a")
        die_in_commit(engine.dialect)

if kind == "async":
    asyncio.run(main())
engine = sqlalchemy.create_engine(f"sqlite:///{shop}")
with Session(engine) as session, session.begin():
    session.execute(write)
    echo.using(connection=session, id="job").enqueue(text="a")
    die_in_commit(engine.dialect)
"""


@pytest.mark.parametrize(
    ("kind", "when"), [("sync", "before"), ("sync", "after"), ("async", "after")]
)
def test_a_process_that_is_killed_as_it_commits_leaves_a_job_that_fails_visibly(
    sqlite_url, tmp_path, kind, when
):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        shop.execute("CREATE TABLE t (id)")
        command = [sys.executable, "-c", KILLED, sqlite_url, tmp_path / "shop.db", kind, when]
        assert subprocess.run(command, timeout=120).returncode == -signal.SIGKILL
        assert len(shop.execute("SELECT * FROM t").fetchall()) == (when == "after")
    with closing(sooner.App(sqlite_url)) as app:
        app.task(name="echo")(echo)
        assert run_jobs(app) == [] and app.job("job").state == "blocked"
        Driver(app.store).wait(CONFIRM_SECONDS)
        assert app.store.maintenance.expire() == 1
        assert (app.job("job").state, app.job("job").error.type) == ("failed", "Unconfirmed")
        app.job("job").retry()
        assert [each.result() for each in run_jobs(app)] == ["a"]


@pytest.mark.parametrize(("kind", "driver"), [("Session", "psycopg"), ("AsyncSession", "asyncpg")])
def test_a_commit_that_loses_its_connection_leaves_its_job_unconfirmed(
    embedded, postgres, kind, driver, monkeypatch
):
    async def main():
        async with on_postgres(kind, driver, postgres.url) as caller:
            await caller.enqueue(embedded.task(echo), "a", id="job")
            pid = await done(caller.connection.scalar(sqlalchemy.text("SELECT pg_backend_pid()")))
            dialect = caller.connection.bind.dialect

            def commit(connection, real=dialect.do_commit):
                with psycopg.connect(postgres.url) as admin:
                    admin.execute("SELECT pg_terminate_backend(%s, 30000)", [pid])
                real(connection)

            monkeypatch.setattr(dialect, "do_commit", commit)
            with pytest.raises(sqlalchemy.exc.DBAPIError):
                await caller.end("commit")

    asyncio.run(main())
    assert run_jobs(embedded) == [] and embedded.job("job").state == "blocked"


@pytest.mark.parametrize("opened", [Session, sqlalchemy.Engine.connect])
def test_in_autocommit_on_another_database_a_job_is_stored_at_once(sqlite_url, opened):
    app, create = sooner.App(sqlite_url), sqlalchemy.create_engine
    task, auto = app.task(echo), {"isolation_level": "AUTOCOMMIT"}
    for engine in create("sqlite://", **auto), create("sqlite://").execution_options(**auto):
        with opened(engine) as connection:
            task.using(connection=connection).enqueue("a")
        engine.dispose()
        assert [each.result() for each in run_jobs(app)] == ["a"]


JOIN_MODES = ["conditional_savepoint", "rollback_only", "create_savepoint"]


@pytest.mark.parametrize("mode", JOIN_MODES)
@pytest.mark.parametrize("inner", ["commit", "rollback", "close"])
@pytest.mark.parametrize("outer", ["commit", "rollback"])
def test_a_session_inside_a_connections_transaction_has_a_job_only_with_its_row(
    embedded, mode, inner, outer
):
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as connection:
        connection.exec_driver_sql("CREATE TABLE t (id)")
        connection.exec_driver_sql("BEGIN")  # which sqlite3 would not send before a savepoint
        with Session(connection, join_transaction_mode=mode) as session:
            embedded.task(echo).using(connection=session).enqueue("a")
            session.execute(sqlalchemy.text("INSERT INTO t VALUES (1)"))
            getattr(session, inner)()
        assert run_jobs(embedded) == []
        getattr(connection, outer)()
        assert (
            len(run_jobs(embedded)) == connection.exec_driver_sql("SELECT count(*) FROM t").scalar()
        )
    engine.dispose()


def test_an_async_session_inside_a_connections_transaction_follows_that(embedded):
    async def main():
        engine = create_async_engine("sqlite+aiosqlite://")
        async with engine.begin() as connection, AsyncSession(connection) as session:
            await embedded.task(echo).using(connection=session).aenqueue("a")
        await engine.dispose()

    asyncio.run(main())
    assert [each.result() for each in run_jobs(embedded)] == ["a"]


@pytest.mark.parametrize(
    ("kind", "driver"), [each for each in ON_POSTGRES if each[0] != "bare" and "pg8000" not in each]
)
def test_a_commit_that_postgres_turns_into_a_rollback_stores_no_job(
    embedded, postgres, kind, driver
):
    task = embedded.task(echo)

    async def fail(caller):
        with pytest.raises(sqlalchemy.exc.DBAPIError):
            await done(caller.connection.execute(sqlalchemy.text("SELECT 1 / 0")))

    async def main():
        async with on_postgres(kind, driver, postgres.url) as caller:
            await caller.enqueue(task, "aborted")
            await fail(caller)
            await caller.end("commit")
            await caller.enqueue(task, "recovered")
            await caller.savepoint()
            await fail(caller)
            await caller.end_savepoint("rollback")
            await caller.end("commit")

    asyncio.run(main())
    assert [each.result() for each in run_jobs(embedded)] == ["recovered"]


@pytest.mark.parametrize(
    "writes",
    [lambda session, _: session._flushing, lambda _, clause: isinstance(clause, sqlalchemy.Update)],
    ids=["by flush", "by statement"],
)
def test_a_session_that_reads_from_a_follower_enqueues_on_its_leader(
    postgres_url, postgres, writes
):
    leader, follower = map(sqlalchemy.create_engine, (postgres.url, "sqlite://"))

    class Routing(Session):
        def get_bind(self, mapper=None, clause=None):
            return leader if writes(self, clause) else follower

    with closing(sooner.App(postgres_url)) as app, Routing() as session:
        app.task(echo).using(connection=session).enqueue("a")
        session.connection(bind_arguments={"bind": leader}).commit()
        assert [each.result() for each in run_jobs(app)] == ["a"]
    leader.dispose()
    follower.dispose()


def test_two_phases_on_another_database_are_followed_only_through_a_session(embedded, postgres):
    task, engine = embedded.task(echo), sqlalchemy.create_engine(postgres.url)
    with engine.connect() as connection, connection.begin_twophase():
        enqueuer = task.using(connection=connection)
        with pytest.raises(sooner.InvalidInput, match="two-phase"):
            enqueuer.enqueue("refused")
    with Session(engine, twophase=True) as session:
        for how in "rollback", "commit":
            task.using(connection=session).enqueue(how)
            getattr(session, how)()
    engine.dispose()
    assert [each.result() for each in run_jobs(embedded)] == ["commit"]


def test_a_session_put_in_autocommit_on_another_database_stores_a_job_at_once(embedded):
    engine = sqlalchemy.create_engine("sqlite://")
    with Session(engine) as session:
        session.connection(execution_options={"isolation_level": "AUTOCOMMIT"})
        embedded.task(echo).using(connection=session).enqueue("a")
    engine.dispose()
    assert len(run_jobs(embedded)) == 1


direct = pytest.mark.parametrize("server", ["direct"], indirect=True)


@direct
def test_with_no_transaction_open_a_job_is_stored_at_once(app, server):
    task = app.task(echo)

    async def main():
        connection = await asyncpg.connect(server.url)
        with pytest.raises(sooner.InvalidInput, match="is async"):
            task.using(connection=connection).enqueue("a")
        await task.using(connection=connection, coalesce="key").aenqueue("a")
        await connection.close()

    asyncio.run(main())
    engine = sqlalchemy.create_engine(server.url, isolation_level="AUTOCOMMIT")
    with Session(engine) as session:
        task.using(connection=session, id="b").enqueue("b")
    engine.dispose()
    assert sorted(each.result() for each in run_jobs(app)) == ["a", "b"]


@direct
def test_more_transactions_than_connections_or_threads_all_get_through(app, server):
    task = app.task(echo)

    async def main():
        url = server.url.replace("postgresql:", "postgresql+asyncpg:")
        engine = create_async_engine(url, pool_size=2, max_overflow=0)

        async def request(n):
            async with AsyncSession(engine) as session, session.begin():
                for _ in range(2):
                    await task.using(connection=session).aenqueue(str(n))

        await asyncio.gather(*map(request, range(50)))
        await engine.dispose()

    asyncio.run(main())
    assert app.store.jobs.counts()["ready"] == 100


@direct
def test_a_cancelled_enqueue_leaves_nothing_and_the_transaction_usable(app, server, admin):
    task = app.task(echo)
    app.store.jobs.counts()

    async def main():
        holder, waiter = [await asyncpg.connect(server.url) for _ in range(2)]
        async with waiter.transaction(), holder.transaction():
            await task.using(connection=holder, id="held").aenqueue("a")

            async def both():
                async with app.batch(connection=waiter):
                    await task.aenqueue("half")
                    await task.using(id="held").aenqueue("a")

            stuck = asyncio.create_task(both())
            while not admin.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall():
                await asyncio.sleep(0.01)
            stuck.cancel()
            with pytest.raises(asyncio.CancelledError):
                await stuck
            await task.using(connection=waiter).aenqueue("b")
        await holder.close()
        await waiter.close()

    asyncio.run(main())
    assert [each.result() for each in run_jobs(app)] == ["a", "b"]


@direct
def test_a_transaction_that_enqueues_can_be_prepared(app, server):
    task = app.task(echo)
    with psycopg.connect(server.url) as connection:
        connection.tpc_begin("order")
        parent = task.using(connection=connection).enqueue("a")
        task.using(connection=connection, after=parent, delay=0.001).enqueue("b")
        connection.tpc_prepare()  # which a transaction that has notified cannot do
        assert run_jobs(app) == []
        connection.tpc_commit()
    assert [each.result() for each in run_jobs(app, fast_forward=True)] == ["a", "b"]


@direct
def test_a_connection_in_a_pipeline_takes_part(app, server):
    task = app.task(echo)
    with psycopg.connect(server.url) as connection, connection.pipeline():
        parent = task.using(connection=connection, id="parent").enqueue("a")
        task.using(connection=connection, after=parent).enqueue("b")
    assert [each.result() for each in run_jobs(app)] == ["a", "b"]


def test_a_statement_is_prepared_only_where_no_pooler_would_lose_it(app, server, postgres):
    task = app.task(echo)
    with psycopg.connect(server.url) as connection:
        for _ in range(10):
            task.using(connection=connection).enqueue("a")
        [(prepared,)] = connection.execute("SELECT count(*) FROM pg_prepared_statements")
    assert prepared == (server is postgres)


@pytest.mark.parametrize(
    ("connection", "cause"),
    [
        (sqlalchemy.create_engine("sqlite://"), "got Engine"),
        (Session(), "no default bind"),
        (create_async_engine("sqlite+aiosqlite://").connect(), "not been opened"),
    ],
)
def test_what_has_no_one_transaction_is_refused(sqlite_url, connection, cause):
    with pytest.raises(sooner.InvalidInput, match=cause):
        sooner.App(sqlite_url).task(echo).using(connection=connection).enqueue("a")


def test_importing_sooner_loads_no_driver():
    code = "import sooner, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sqlalchemy", "asyncpg", "psycopg", "psycopg2", "pg8000"} & set(loaded)
