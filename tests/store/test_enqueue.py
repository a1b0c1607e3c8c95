"""Adding jobs: ids, lists, kinds, and a caller's own transaction."""

import select
from contextlib import closing, suppress
from functools import partial

import psycopg
import pytest

from sooner.core.kinds import Kind
from sooner.core.records import Selection
from sooner.errors import IdConflict, InvalidInput, JobNotFound
from sooner.scheduling.history import History
from sooner.store.engines import notation
from sooner.store.fleet import estimates
from sooner.store.fleet.schedules import Overtaken, ScheduleRow, advance
from tests.store.driver import HOUR, argument, at_once, ids, job, these

on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)


def test_a_job_reads_back_as_it_was_stored(jobs):
    text = "é😀 \0 '; \\u0000 {now} :seq sooner.job %s $1"
    jobs.add(
        "it's {a}", task="a.b", queue="médias", priority=-7, label="acme", payload=text, size=3
    )
    record = jobs["it's {a}"]
    assert (record.task, record.queue, record.priority) == ("a.b", "médias", -7)
    assert (record.label, record.state, record.attempt) == ("acme", "ready", 0)
    [claim] = jobs.claim()
    assert (argument(claim), claim.size) == (text, 3)


def test_an_unknown_job_is_an_error(jobs):
    for id in ("missing", "nul\0", "\udc80"):
        with pytest.raises(JobNotFound):
            jobs[id]


def test_an_id_can_be_enqueued_again_whatever_its_state(jobs, store):
    again = [job("a", named=True)]
    store.enqueue(again * 2)
    assert store.enqueue(again) == {"a": "ready"}
    [claim] = jobs.claim()
    assert store.enqueue(again) == {"a": "running"}
    jobs.end(claim)
    assert store.enqueue(again) == {"a": "succeeded"}
    assert jobs.counts() == {"succeeded": 1}


@pytest.mark.parametrize("change", [{"task": "other"}, {"payload": "other"}])
def test_an_id_that_another_call_has_refuses_the_whole_list(jobs, store, change):
    jobs.add("a", named=True)
    with pytest.raises(IdConflict, match="other"):
        store.enqueue([job("b"), job("a", named=True, **change)])
    assert jobs.states() == {"a": "ready"}


def test_one_id_enqueued_by_many_at_once_makes_one_job(jobs, store):
    for n in range(10):
        at_once(*[lambda n=n: store.enqueue([job(f"j{n}", named=True, coalesce=str(n))])] * 4)
    assert jobs.counts() == {"ready": 10}


def test_a_list_of_several_statements_is_stored_in_order_or_not_at_all(jobs, store, monkeypatch):
    monkeypatch.setattr(notation, "CHUNK_ROWS", 3)
    ten = [job(f"j{n}") for n in range(10)]
    with pytest.raises(JobNotFound):
        store.enqueue([*ten, job("last", after=["nobody"])])
    assert jobs.states() == {}
    store.enqueue(ten)
    assert ids(jobs.claim()) == [each.id for each in ten]


def test_of_all_who_enqueue_for_one_tick_one_does(jobs, store):
    store.schedules.save(ScheduleRow("s", "@daily", "UTC", "work", "{}", "{}"), lambda now: now)
    [row] = store.schedules.page("", "", 9)

    def fire(id_):
        with suppress(Overtaken):
            store.enqueue([job(id_)], only_if=partial(advance, rows=[row._replace(last_job=id_)]))

    at_once(*(partial(fire, f"j{n}") for n in range(6)))
    assert jobs.states() == {store.schedules.page("", "", 9)[0].last_job: "ready"}


def test_a_listener_hears_of_a_new_job(jobs, store):
    with closing(store.db.listen("work")) as listener:
        jobs.add("a")
        assert select.select([listener], [], [], 30)[0]
        [news] = listener.read()
    assert news.ready == {Kind("default", 0, "work"): jobs["a"].ready_at}


def test_every_label_has_a_line_of_its_own(jobs, store):
    store.enqueue([job(f"j{n}", label=f"label{n}") for n in range(12_000)])
    assert len(store.claims.heads()) == 12_000
    assert [found.id for found in store.jobs.find(Selection(label="label7"), limit=9)] == ["j7"]


def test_the_oldest_histories_are_dropped_and_the_totals_stay(jobs, store, monkeypatch):
    monkeypatch.setattr(estimates, "MAX_HISTORIES", 2)
    for label in "abcd":
        store.estimates.save({Kind("default", 0, "work", label): History(3, 0, 1, 2)})
        jobs.wait(1)
    jobs.prune()
    assert {kind.label for kind in store.estimates.load()} == {"c", "d"}
    assert store.estimates.totals("succeeded") == {"work": 12}


def test_samples_saved_at_once_are_all_kept(store):
    samples = {Kind("default", 0, "work"): History(runs=1, weight=1, seconds=2)}
    at_once(*[lambda: store.estimates.save(samples)] * 6)
    [history] = store.estimates.load().values()
    assert (history.runs, history.mean) == (6, pytest.approx(2))


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_sqlite_refuses_a_callers_connection(jobs, store):
    with pytest.raises(InvalidInput, match="needs PostgreSQL"):
        store.enqueue([job("a")], connection=object())
    assert jobs.states() == {}


@pytest.fixture
def connection(postgres):
    with closing(psycopg.connect(postgres.url)) as connection:
        yield connection


@on_postgres
@pytest.mark.parametrize("options", [{}, {"named": True}, {"coalesce": "key"}])
def test_a_job_exists_if_and_only_if_its_callers_transaction_commits(
    jobs, store, connection, options
):
    store.enqueue([job("undone", **options)], connection=connection)
    connection.rollback()
    store.enqueue([job("kept", **options)], connection=connection)
    assert jobs.states() == {}
    connection.commit()
    store.maintenance.admit()
    assert jobs.states() == {"kept": "ready"}


@on_postgres
def test_a_refused_enqueue_leaves_its_callers_transaction_usable(jobs, store, connection):
    store.enqueue([job("a")], connection=connection)
    with pytest.raises(JobNotFound):
        store.enqueue([job("b", after=["nobody"])], connection=connection)
    connection.commit()
    assert jobs.states() == {"a": "ready"}


@on_postgres
def test_an_open_transaction_holds_up_no_worker(jobs, store, connection):
    """A wait for any of its locks would never end, for this one thread is also its owner."""
    jobs.add("parent", named=True)
    jobs.add("twin", coalesce="key")
    store.enqueue(
        [
            job("parent", named=True),
            job("child", after=["parent"]),
            job("late twin", coalesce="key"),
            job("new kind", task="other"),
        ],
        connection=connection,
    )
    jobs.add("neighbour", task="other", after=["parent"])
    assert store.maintenance.admit() == 0
    assert sorted(ids(jobs.drain())) == ["neighbour", "parent", "twin"]

    connection.commit()
    assert store.maintenance.admit() == 2
    assert sorted(ids(jobs.drain())) == ["child", "late twin", "new kind"]


@on_postgres
def test_a_job_cancelled_before_it_is_admitted_takes_its_children_along(jobs, store, connection):
    store.enqueue([job("a", coalesce="key"), job("b", after=["a"])], connection=connection)
    connection.commit()
    assert jobs.cancel("a") == 1
    store.maintenance.admit()
    assert jobs.states() == {"a": "cancelled", "b": "cancelled"}


@on_postgres
@pytest.mark.parametrize("ends_first", [True, False])
def test_a_parent_is_not_pruned_from_under_a_child_that_has_yet_to_commit(
    jobs, store, connection, ends_first
):
    store.enqueue([job("parent"), job("stranger")])
    if ends_first:
        jobs.drain()
    store.enqueue([job("child", after=["parent"])], connection=connection)
    jobs.drain()
    jobs.wait(2 * HOUR)
    jobs.prune(seconds=HOUR)
    assert jobs.cancel("parent") == store.control.delete(these("parent")) == 0
    connection.commit()
    store.maintenance.admit()
    assert jobs.states() == {"parent": "succeeded", "child": "ready"}


@on_postgres
def test_a_parent_of_an_uncommitted_child_goes_through_every_state(jobs, store, connection):
    jobs.add("parent", coalesce="key", delay=HOUR)
    store.enqueue([job("child", after=["parent"])], connection=connection)
    jobs.wait(2 * HOUR)
    assert store.maintenance.promote().ready and store.jobs.announce_ends(["parent"])
    assert jobs.end(jobs.claim(), "failed", retry_in=0) == 1
    assert jobs.cancel("parent") == jobs.retry("parent") == 1
    jobs.add("twin", coalesce="key")
    assert ids(jobs.drain()) == ["parent"]


@on_postgres
def test_an_id_repeats_in_a_snapshot_that_is_older_than_its_kind(jobs, store, connection):
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    connection.execute("SELECT 1")
    for _ in range(2):
        store.enqueue([job("a", named=True)], connection=connection)
    with pytest.raises(IdConflict, match="task work"):
        store.enqueue([job("a", named=True, task="other")], connection=connection)
    connection.commit()
    assert jobs.states() == {"a": "ready"}
