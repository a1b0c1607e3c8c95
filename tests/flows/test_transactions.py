"""A step is stored in the transaction that holds its writes, or it is refused."""

import asyncio
import random
import secrets
import sqlite3
import sys
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import apsw
import psutil
import psycopg
import pytest
import sqlalchemy
from sqlalchemy import orm

import sooner
from sooner.flows.transactions import Uncommitted, asave_within, connections_of, save_within
from sooner.store.engines.callers import open_transactions
from tests.project import Project
from tests.servers import wait_for

LIBRARIES = '''
    import inspect, sqlite3
    import aiosqlite, apsw, asyncpg, psycopg, psycopg2, sqlalchemy
    from sqlalchemy import orm
    from sqlalchemy.ext import asyncio as aio

    class Base(orm.DeclarativeBase): ...

    class Paid(Base):
        __tablename__ = "paid"
        tag: orm.Mapped[str] = orm.mapped_column(primary_key=True)

    def connect(library, place):
        """Return a connection, or what to await for one."""
        if "+" not in library:
            return {
                "sqlite3": sqlite3.connect,
                "sqlite3 without autocommit": lambda path: sqlite3.connect(path, autocommit=False),
                "apsw": apsw.Connection,
                "aiosqlite": aiosqlite.connect,
                "psycopg": psycopg.connect,
                "async psycopg": psycopg.AsyncConnection.connect,
                "psycopg2": psycopg2.connect,
                "asyncpg": asyncpg.connect,
            }[library](place)
        kind, driver = library.split("+")
        url = place.replace("postgresql:", f"postgresql+{driver}:")
        url = url if "://" in url else f"sqlite+{driver}:///{place}"
        create = aio.create_async_engine if "async" in kind.lower() else sqlalchemy.create_engine
        engine = create(url, poolclass=sqlalchemy.NullPool)
        if kind == "scoped_session":
            return orm.scoped_session(orm.sessionmaker(engine))
        if "Connection" in kind:
            return engine.connect()
        return (aio.AsyncSession if "Async" in kind else orm.Session)(engine)

    def execute(db, sql):
        if "sqlalchemy" in type(db).__module__:
            return db.execute(sqlalchemy.text(sql))
        return (db if hasattr(db, "execute") else db.cursor()).execute(sql)

    def write(db, tag, how):
        if how == "add":
            return db.add(Paid(tag=tag))
        return execute(db, f"INSERT INTO paid VALUES ('{tag}')" if how == "write" else READ)

    READ = "SELECT count(*) FROM paid"

    def end(db, how):
        return getattr(db, how)() if hasattr(db, how) else execute(db, how)

    async def done(value):
        return await value if inspect.isawaitable(value) else value

    @sooner.step
    def pay(db, tag, how="write"):
        note(tag)
        write(db, tag, how)

    @sooner.step
    async def apay(db, tag, how="write"):
        note(tag)
        await done(write(db, tag, how))

    @app.task(retries=1, backoff=0)
    def sell(library: str, place: str, tag: str, how: str):
        """The first attempt rolls back and fails, and the second commits."""
        db = connect(library, place)
        try:
            if not hasattr(db, "commit"):
                execute(db, "BEGIN")
            pay(db, tag, how)
            if sooner.current_job().attempt == 1:
                raise ConnectionError
            end(db, "commit")
        finally:
            db.close()

    @app.task(retries=1, backoff=0)
    async def asell(library: str, place: str, tag: str, how: str):
        db = await done(connect(library, place))
        try:
            if not hasattr(db, "commit"):
                await done(execute(db, "BEGIN"))
            await apay(db, tag, how)
            if sooner.current_job().attempt == 1:
                raise ConnectionError
            await done(end(db, "commit"))
        finally:
            await done(db.close())
'''

FLOWS = """
    from contextlib import suppress

    def direct():
        return psycopg.connect(PLACE, autocommit=True)

    def lines(name):
        return (HERE / f"{name}.notes").read_text().splitlines()

    def resume():
        raise sooner.Defer(0)

    @sooner.step
    def other(tag):
        note(tag)

    @app.task
    def several(tag: str, isolation: str):
        with direct() as db:
            db.isolation_level = psycopg.IsolationLevel[isolation]
            with db.transaction():
                db.execute(READ)
                pay(db, f"{tag}-1")
                other(f"{tag}-other")
                sooner.current_job().emit("between")
                pay(db, f"{tag}-2")
                pay(db, f"{tag}-3")
            other(f"{tag}-after")
        if sooner.current_job().attempt == 1:
            resume()

    @app.task
    def undone(tag: str):
        with direct() as db:
            with suppress(KeyError), db.transaction():
                pay(db, f"{tag}-undone")
                other(f"{tag}-other")
                raise KeyError
            sooner.receive("go")
            with db.transaction():
                pay(db, f"{tag}-kept")

    @app.task
    def repeats(tag: str):
        with direct() as db:
            for _ in range(2):
                with suppress(ConnectionError), db.transaction():
                    pay(db, tag)
                    if len(lines(tag)) == 1:  # as a serialization failure would
                        raise ConnectionError
                    break
        if sooner.current_job().attempt == 1:
            resume()

    @sooner.step
    def pay_any(*args):
        write(*args)

    @app.task
    def unnamed(place: str, tag: str):
        with sqlite3.connect(place) as db:
            pay_any(db, tag, "write")

    @app.task
    def waits_inside(tag: str):
        with direct() as db, db.transaction():
            pay(db, f"{tag}-1")
            sooner.sleep(0.01)
            sooner.receive("go")
            pay(db, f"{tag}-2")

    @app.task
    def child(tag: str):
        note(f"{tag}-child")

    @sooner.step
    def pay_and_ship(db, tag) -> sooner.Job:
        write(db, tag, "write")
        return child.enqueue(tag)

    @app.task(retries=1, backoff=0)
    def parent(tag: str):
        with direct() as db, db.transaction():
            shipping = pay_and_ship(db, tag)
            if sooner.current_job().attempt == 1:
                raise ConnectionError
        sooner.join([shipping])

    @sooner.step
    def pay_and_remind(db, tag) -> None:
        write(db, tag, "write")
        note(f"{tag}-reminder", child.using(delay=3600).enqueue(tag).id)

    @app.task
    def cancelled_before_commit(tag: str):
        with direct() as db, db.transaction():
            pay_and_remind(db, tag)
            app.job(sooner.current_job().id).cancel()

    @app.task
    async def together(tag: str):
        async with await psycopg.AsyncConnection.connect(PLACE) as db:
            await asyncio.gather(*(apay(db, f"{tag}-{n}") for n in range(5)))
        if sooner.current_job().attempt == 1:
            resume()

    def die_once(tag, moment):
        if tag.endswith(moment) and not (HERE / f"{tag}.died").exists():
            (HERE / f"{tag}.died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    @sooner.step
    def pay_or_die(db, tag):
        write(db, tag, "write")
        die_once(tag, "before_checkpoint")

    @app.task(retries=3, backoff=0, process=True)
    def mortal(tag: str):
        with direct() as db:
            with db.transaction():
                pay_or_die(db, tag)
                die_once(tag, "before_commit")
            die_once(tag, "after_commit")

    @app.task(retries=100, backoff=0, process=True)
    def endless(tag: str):
        note(f"{tag}-pids", os.getpid())
        with direct() as db:
            for number in range(100_000):
                with db.transaction():
                    pay_or_die(db, f"{tag}-{number}")
                if (HERE / f"{tag}.allowed").exists():
                    return number + 1
"""

ON_SQLITE = ["sqlite3", "apsw", "aiosqlite", "Session+pysqlite", "Connection+pysqlite"]
ON_SQLITE += ["AsyncSession+aiosqlite"]
ON_SQLITE += ["sqlite3 without autocommit"] if sys.version_info >= (3, 12) else []
ON_POSTGRES = ["psycopg", "async psycopg", "psycopg2", "asyncpg", "Session+psycopg"]
ON_POSTGRES += ["scoped_session+psycopg2", "Connection+pg8000", "AsyncSession+asyncpg"]
ON_POSTGRES += ["AsyncConnection+psycopg"]
TABLE = "CREATE TABLE paid (tag TEXT)"


def database(postgres):
    name = f"shop_{secrets.token_hex(6)}"
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    url = f"{postgres.url.rpartition('/')[0]}/{name}"
    with psycopg.connect(url) as connection:
        connection.execute(TABLE)
    return url


@pytest.fixture(scope="module")
def shop(postgres, tmp_path_factory):
    """A worker whose store is in the shop's database, and two other databases."""
    with closing(Project(tmp_path_factory.mktemp("shop"), database(postgres))) as project:
        project.elsewhere, project.file = database(postgres), str(project.folder / "shop.db")
        with closing(sqlite3.connect(project.file)) as connection:
            connection.execute(TABLE)
        project.tasks(f"{LIBRARIES}\n    PLACE = {project.url!r}\n{FLOWS}")
        project.worker("--slots", 4)
        yield project


@pytest.fixture
def tag():
    return secrets.token_hex(6)


def rows(place, tag):
    connect = psycopg.connect if "://" in place else sqlite3.connect
    with closing(connect(place)) as connection:
        found = connection.execute(f"SELECT tag FROM paid WHERE tag LIKE '{tag}%' ORDER BY tag")
        return [row.removeprefix(tag) for (row,) in found]


def sales(shop, library, place, hows):
    """Yield a job and its tag for each way to use the library, in sync and async flows."""
    is_async = "async" in library.lower() or "aio" in library
    for task in [shop.module.asell] + ([] if is_async else [shop.module.sell]):
        for how in hows + (["add"] if "write" in hows and "ession" in library else []):
            tag = secrets.token_hex(6)
            yield task.enqueue(library, place, tag, how), tag


@pytest.mark.parametrize("library", ON_SQLITE + ON_POSTGRES)
def test_step_with_uncommitted_writes_in_another_database_is_refused(shop, library):
    place = shop.file if library in ON_SQLITE else shop.elsewhere
    for job, tag in sales(shop, library, place, ["write"]):
        with pytest.raises(sooner.JobFailed, match=r"pay.* returned while its .* uncommitted"):
            job.result(timeout=30)
        assert rows(place, tag) == [] and len(shop.notes(tag)) == 1


@pytest.mark.parametrize("library", ON_SQLITE + ON_POSTGRES)
def test_step_whose_transaction_has_only_read_is_stored_as_usual(shop, library):
    place = shop.file if library in ON_SQLITE else shop.url
    for job, tag in sales(shop, library, place, ["read"]):
        job.result(timeout=30)
        assert len(shop.notes(tag)) == 1


@pytest.mark.parametrize("library", ON_POSTGRES)
def test_step_in_the_stores_database_is_undone_with_its_writes(shop, library):
    for job, tag in sales(shop, library, shop.url, ["write"]):
        job.result(timeout=30)
        assert rows(shop.url, tag) == [""] and len(shop.notes(tag)) == 2


@pytest.mark.parametrize("isolation", ["READ_COMMITTED", "REPEATABLE_READ", "SERIALIZABLE"])
def test_one_transaction_holds_several_steps_with_others_between(shop, tag, isolation):
    job = shop.module.several.enqueue(tag, isolation)
    job.result(timeout=30)
    assert rows(shop.url, tag) == ["-1", "-2", "-3"]
    assert [len(shop.notes(f"{tag}-{name}")) for name in (1, 2, 3, "other", "after")] == [1] * 5
    assert [event.value for event in job.stream()] == ["between"]


def test_steps_that_run_together_share_an_async_transaction(shop, tag):
    shop.module.together.enqueue(tag).result(timeout=30)
    assert rows(shop.url, tag) == [f"-{number}" for number in range(5)]


def send_once_suspended(shop, job):
    wait_for(lambda: shop.module.app.job(job.id).state not in ("ready", "running"))
    job.send("go")
    job.result(timeout=30)


def test_step_that_the_flow_rolled_back_leaves_no_row_after_a_resume(shop, tag):
    send_once_suspended(shop, shop.module.undone.enqueue(tag))
    assert rows(shop.url, tag) == ["-kept"] and len(shop.notes(f"{tag}-other")) == 1


def test_resume_does_not_repeat_a_transaction_that_the_flow_itself_repeated(shop, tag):
    job = shop.module.repeats.enqueue(tag)
    with suppress(sooner.JobFailed):
        job.result(timeout=30)
    assert rows(shop.url, tag) == [""]
    with pytest.raises(sooner.JobFailed, match="was rolled back, and an equal call"):
        job.result()


def test_connection_among_variable_arguments_is_found(shop, tag):
    with pytest.raises(sooner.JobFailed, match="uncommitted writes"):
        shop.module.unnamed.enqueue(shop.file, tag).result(timeout=30)


def test_wait_inside_the_block_rolls_it_back_and_the_resume_writes_again(shop, tag):
    send_once_suspended(shop, shop.module.waits_inside.enqueue(tag))
    assert rows(shop.url, tag) == ["-1", "-2"]


def test_children_of_a_step_commit_with_it(shop, tag):
    shop.module.parent.enqueue(tag).result(timeout=30)
    assert rows(shop.url, tag) == [""] and len(shop.notes(f"{tag}-child")) == 1


def test_cancel_reaches_children_that_are_committed_after_it(shop, tag):
    with pytest.raises(sooner.JobCancelled):
        shop.module.cancelled_before_commit.enqueue(tag).result(timeout=30)
    assert shop.module.app.job(*shop.notes(f"{tag}-reminder")).state == "cancelled"


@pytest.mark.parametrize("moment", ["before_checkpoint", "before_commit", "after_commit"])
def test_step_happens_exactly_once_under_a_kill(shop, tag, moment):
    shop.module.mortal.enqueue(tag + moment).result(timeout=30)
    assert (shop.folder / f"{tag}{moment}.died").exists() and rows(shop.url, tag) == [moment]


def test_steps_happen_exactly_once_under_kills_at_random_moments(shop, tag):
    job = shop.module.endless.enqueue(tag)
    for _ in range(3):
        goal = len(rows(shop.url, tag)) + random.randint(1, 10)
        wait_for(lambda goal=goal: len(rows(shop.url, tag)) >= goal)
        pids = shop.notes(f"{tag}-pids")
        psutil.Process(int(pids[-1])).kill()
        wait_for(lambda pids=pids: shop.notes(f"{tag}-pids") != pids)
    goal = len(rows(shop.url, tag)) + 1
    wait_for(lambda: len(rows(shop.url, tag)) > goal)
    shop.allow(tag)
    count = job.result(timeout=30)
    assert sorted(rows(shop.url, tag)) == sorted(f"-{number}" for number in range(count))


def check(app, *values):
    return save_within(app.backend, connections_of(values), lambda driver: None)


@pytest.fixture
def written(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute(TABLE)
        connection.execute("INSERT INTO paid VALUES ('')")
        yield connection


def test_connection_is_found_once_behind_cursors_and_attributes(written):
    @dataclass(slots=True)
    class Slotted:
        db: object

    class Named(NamedTuple):
        db: object

    class Lazy:
        @property
        def __dict__(self):
            raise AttributeError

        def __getattr__(self, name):
            pytest.fail(f"{name} was read")

    holders = [written.cursor(), SimpleNamespace(db=written), Slotted(written), Named(written)]
    assert [len(connections_of([holder])) for holder in holders] == [1] * 4
    assert len(connections_of([written, *holders])) == 1
    assert connections_of([1, "", Lazy(), Slotted.__new__(Slotted), sqlite3, Named, len]) == []


def test_connections_that_a_step_cannot_have_written_through_are_passed_over(embedded, written):
    closed = [sqlite3.connect(":memory:"), apsw.Connection(":memory:")]
    closed += [connection.cursor() for connection in closed]
    for connection in closed[:2]:
        connection.close()
    assert not check(embedded, *closed)
    answers = []
    thread = threading.Thread(target=lambda: answers.append(check(embedded, written)))
    thread.start()
    thread.join()
    assert answers == [False]


def test_another_connections_lock_is_not_taken_for_a_write(embedded, written, tmp_path):
    written.commit()
    written.execute("BEGIN EXCLUSIVE")
    with closing(sqlite3.connect(tmp_path / "shop.db", timeout=0)) as idle:
        idle.execute("BEGIN")
        assert not check(embedded, idle)


def test_write_to_an_attached_database_is_seen(embedded):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory, connection.text_factory = lambda *_: None, bytes
        connection.executescript("ATTACH ':memory:' AS 'a b'; BEGIN; CREATE TABLE 'a b'.t (x)")
        with pytest.raises(Uncommitted, match="its sqlite3 connection had uncommitted writes"):
            check(embedded, connection)


def test_looking_at_a_session_opens_nothing(embedded):
    engine = sqlalchemy.create_engine("sqlite://", creator=lambda: pytest.fail("connected"))
    make = orm.sessionmaker(engine)
    scoped, idle, begun = orm.scoped_session(make), make(), make()
    with begun.begin():
        assert not check(embedded, scoped, idle, begun, orm.Session())
    assert not scoped.registry.has() and not idle.in_transaction()


def test_two_transactions_with_writes_are_refused(shop):
    with psycopg.connect(shop.url) as one, psycopg.connect(shop.url) as two:
        for connection in (one, two):
            connection.execute("INSERT INTO paid VALUES ('')")
        assert check(shop.module.app, one, one.cursor())
        with pytest.raises(Uncommitted, match=r"2 of its connections \(psycopg, psycopg\)"):
            check(shop.module.app, one, two)


@pytest.mark.parametrize("library", ["psycopg", "psycopg2", "asyncpg", "Connection+pg8000"])
def test_aborted_transaction_has_nothing_to_commit(shop, library):
    async def main(lab):
        db = await lab.done(lab.connect(library, shop.elsewhere))
        for sql in ("BEGIN", "INSERT INTO paid VALUES ('')", "SELECT 1 / 0"):
            with suppress(Exception):
                await lab.done(lab.execute(db, sql))
        try:
            return await asave_within(lab.app.backend, connections_of([db]), pytest.fail)
        finally:
            await lab.done(db.close())

    assert asyncio.run(main(shop.module)) is False


def test_connection_that_is_streaming_is_refused_and_not_waited_for(shop, monkeypatch):
    monkeypatch.setattr(open_transactions, "BUSY_SECONDS", 0.01)
    with psycopg.connect(shop.url) as db, closing(db.cursor().stream("VALUES (1), (2)")) as stream:
        next(stream)
        with pytest.raises(Uncommitted, match="was busy"):
            check(shop.module.app, db)
        list(stream)
