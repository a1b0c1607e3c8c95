"""`sooner copy`."""

from contextlib import closing

import pytest
from click.testing import CliRunner

import sooner
from sooner.cli import main
from sooner.core.kinds import Kind
from sooner.core.records import Hold
from sooner.scheduling.history import History
from sooner.store import open_store
from sooner.store.engines import notation
from sooner.store.fleet.schedules import ScheduleRow
from sooner.store.maintenance import copy
from sooner.testing import run_jobs
from tests.servers import free_port
from tests.store.driver import HOUR, Driver, argument, job


def stopped(url):
    with closing(open_store(url)) as store:
        jobs = Driver(store)
        store.workers.renew(jobs.worker, 0)
        yield jobs


@pytest.fixture
def source(sqlite_url):
    """A store with a row in every table, and a job in every state."""
    for jobs in stopped(sqlite_url):
        store = jobs.store
        jobs.add("expired", expires=1)
        jobs.wait(HOUR)
        store.maintenance.expire()
        for ending in ("succeeded", "failed", "cancelled"):
            jobs.end(jobs.start(ending, payload="é😀 \0 \\ ' {now}", size=1e-7), ending)
        jobs.end(jobs.start("scheduled"), "failed", retry_in=HOUR)
        jobs.start("running", task="other")
        store.enqueue([job(name, coalesce="key", label="acme") for name in ("ready", "folded")])
        jobs.add("child", after=["running", "succeeded"], queue="paused")
        store.control.pause("queue", "paused")
        store.workers.renew(jobs.worker, 0, [Hold("gate", "queue", "default", 1.0, 2.0)])
        store.estimates.save({Kind("default", 0, "work"): History(runs=3, weight=1.0, seconds=0.1)})
        row = ScheduleRow("cron", "@daily", "UTC", "work", "{}", "{}", declared=True)
        store.schedules.save(row, lambda now: now + 60)
        yield jobs


@pytest.fixture
def target(postgres_url):
    """A store that has been tried out."""
    yield from stopped(postgres_url)


@pytest.fixture
def run(sqlite_url, postgres_url):
    def run(source=sqlite_url, target=postgres_url):
        result = CliRunner().invoke(main, ["copy", source, target], catch_exceptions=False)
        assert bool(result.exit_code) == result.output.startswith("Error: ")
        return result.output

    return run


def dump(store, tables):
    """Read the columns that both engines have. `tables` lists them for each table."""
    with store.db.session() as session:
        return {
            table: sorted(session.query(f"SELECT {', '.join(columns)} FROM sooner.{table}"))
            for table, columns in tables.items()
        }


def test_a_suspended_flow_goes_on_in_the_copy(sqlite_url, postgres_url, run):
    app, calls = sooner.App(sqlite_url), []

    @app.task(name="child")
    def child() -> int:
        return sooner.receive("n")

    @sooner.step
    def split() -> list[sooner.Job[int]]:
        calls.append("split")
        return [child.using(id="child").enqueue()]

    @app.task(name="parent")
    def parent() -> list[int]:
        return [*sooner.join(split()), sooner.receive("m")]

    with closing(app):
        parent.using(id="parent").enqueue().send("m", 2)
        run_jobs(app)
        run()
        app.use(postgres_url)
        app.job("child").send("n", 1)
        run_jobs(app)
        assert (app.job("parent").result(0), calls) == ([1, 2], ["split"])


def test_every_row_of_every_table_arrives_and_the_source_stays(
    source, run, postgres_url, monkeypatch
):
    monkeypatch.setattr(copy, "CHUNK_ROWS", 4)
    monkeypatch.setattr(notation, "CHUNK_BYTES", 200)
    names = source.store.db.column("SELECT name FROM sqlite_schema WHERE type = 'table'")
    columns = "SELECT name FROM pragma_table_info(:name)"
    tables = {name: source.store.db.column(columns, name=name) for name in names}
    before = dump(source.store, tables)
    assert all(before[table] for table in ("job", "attempt", "estimate", "hold"))
    assert len(source.counts()) == 8
    assert "Copied 9 job(s)" in run()
    with closing(open_store(postgres_url)) as store:
        assert dump(store, tables) == before == dump(source.store, tables)


def test_the_copy_carries_on_where_the_source_stopped(source, target, run):
    target.add("trial", task="tried out")
    target.drain()
    target.wait(HOUR)
    target.prune(seconds=1)
    target.store.control.pause("queue", "paused")
    run()
    assert target["running"] == source["running"]

    target.add("new", task="tried out")  # by the id that it remembers for that kind
    target.add("new kind", task="new")
    target.worker = target.register()
    assert target["new"].task == "tried out"
    assert target.rescue() == 1
    assert sorted(map(argument, target.drain())) == ["folded", "new", "new kind", "running"]
    target.store.control.resume("queue", "paused")
    assert [claim.id for claim in target.drain()] == ["child"]


def test_an_empty_store_is_copied(sqlite_url, target, run):
    open_store(sqlite_url).close()
    assert "Copied 0 job(s)" in run()
    target.add("a")


def test_a_target_that_holds_jobs_is_refused(source, target, run):
    target.add("theirs")
    assert "already holds jobs" in run()
    assert target.states() == {"theirs": "ready"}


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_live_worker_on_either_side_is_refused(source, target, run, request, side):
    jobs = request.getfixturevalue(side)
    jobs.register()
    assert f"{jobs.store.location} has 1 live worker(s)" in run()
    assert target.states() == {}


def test_an_enqueue_during_the_copy_undoes_it(source, target, run, monkeypatch):
    read = copy._read

    def disturbed(reader, table, columns):
        if table == "worker_session":
            source.add("late")
        return read(reader, table, columns)

    with monkeypatch.context() as patch:
        patch.setattr(copy, "_read", disturbed)
        assert "changed as it was read" in run()
    assert (target.states(), target.store.estimates.load()) == ({}, {})
    assert "Copied 10 job(s)" in run()


def test_wrong_arguments_are_named_and_create_nothing(source, run, tmp_path):
    missing = tmp_path / "missing.db"
    assert "there is no store" in run(source=str(missing))
    assert "postgresql:// URL as the target" in run(target=str(missing))
    assert not missing.exists()


def test_no_password_is_printed(source, run, sqlite_url, postgres_url):
    url = postgres_url.replace("postgres@", "postgres:s3cret@")
    away = f"postgresql://postgres:s3cret@127.0.0.1:{free_port()}/postgres"
    outputs = [run(target=url), run(target=url), run(url, sqlite_url), run(target=away)]
    assert [output.startswith("Copied") for output in outputs] == [True, False, False, False]
    assert "s3cret" not in "".join(outputs)
