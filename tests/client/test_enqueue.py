"""Getting jobs in: options, ids, batches, caps and callers' transactions."""

import asyncio
import math
from datetime import timedelta
from uuid import UUID

import numpy as np
import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sooner
from sooner.core import checks
from sooner.testing import run_jobs


def add(a: int, b: int = 1) -> int:
    return a + b


def stored(app):
    return sum(app.store.jobs.counts().values())


def test_task_is_still_a_plain_function(embedded):
    assert embedded.task(add)(2, 3) == 5


def test_many_jobs_take_tuples_or_keywords(app):
    jobs = app.task(add).enqueue_many([(1,), (1, 2), {"a": 1, "b": 3}])
    run_jobs(app)
    assert [job.result() for job in jobs] == [2, 3, 4]


@pytest.mark.parametrize("bad", [("x",), 5])
def test_one_bad_call_among_many_stores_none(embedded, bad):
    with pytest.raises(sooner.InvalidArguments):
        embedded.task(add).enqueue_many([(1,), bad])
    assert stored(embedded) == 0


def test_options_reach_the_store_and_leave_the_task_unchanged(app):
    task = app.task(add)
    using = task.using(queue="media", priority=7, label="acme", delay=timedelta(hours=1))
    job, plain = using.enqueue(1), task.enqueue(1)
    record = app.store.jobs.get(job.id)
    assert (record.queue, record.priority, record.label) == ("media", 7, "acme")
    assert record.ready_at - record.enqueued_at == pytest.approx(3600)
    assert (job.state, plain.state) == ("scheduled", "ready")


@pytest.mark.parametrize(
    "options",
    [
        {"priority": 101},
        {"priority": -101},
        {"priority": 1.5},
        {"priority": True},
        {"delay": -1},
        {"delay": math.nan},
        {"delay": "5"},
        {"delay": np.timedelta64(5, "ns")},
        {"at": np.timedelta64(1, "h")},
        {"expires": 0},
        {"queue": ""},
        {"queue": "a\nb"},
        {"label": "x" * 256},
        {"id": 17},
        {"countdown": 5},
    ],
    ids=str,
)
def test_bad_job_option_is_refused_by_name(embedded, options):
    with pytest.raises(sooner.InvalidInput, match=next(iter(options))):
        embedded.task(add).using(**options)


@pytest.mark.parametrize(
    "options",
    [{"retries": -1}, {"timeout": 0}, {"rate": "fast"}, {"size": 3}, {"concurrency": 0}, {"x": 1}],
    ids=str,
)
def test_bad_task_option_is_refused_by_name(embedded, options):
    with pytest.raises(sooner.InvalidInput, match=next(iter(options))):
        embedded.task(**options)(add)


@given(st.text("0123456789./e+-smhd inutecoary") | st.floats() | st.integers())
def test_any_rate_is_a_positive_number_or_is_refused(rate):
    try:
        assert 0 < checks.rate(rate) < math.inf
    except sooner.InvalidInput as error:
        assert "rate" in str(error)


@pytest.mark.parametrize(
    ("rate", "a_second"), [(5, 5), ("120/m", 2), ("5/10s", 0.5), ("3600 / Hours", 1), (0.5, 0.5)]
)
def test_rates_are_read_as_people_write_them(rate, a_second):
    assert checks.rate(rate) == a_second


def test_id_makes_an_enqueue_safe_to_repeat(app):
    once = app.task(add).using(id="order-17")
    first = once.enqueue(1)
    run_jobs(app)
    again = once.enqueue(a=1, b=1)
    assert (again, again.state, stored(app)) == (first, "succeeded", 1)
    with pytest.raises(sooner.IdConflict, match="other arguments"):
        once.enqueue(2)
    with pytest.raises(sooner.IdConflict, match="task"):
        app.task(name="other")(add).using(id="order-17").enqueue(1)


def test_batch_stores_a_graph_all_or_nothing(app):
    task = app.task(add)
    with pytest.raises(sooner.JobNotFound, match="nobody"), app.batch():
        task.using(after=[task.enqueue(1), "nobody"]).enqueue(2)
    with pytest.raises(ZeroDivisionError), app.batch():
        task.enqueue(1 // task.enqueue(1).attempts)
    assert stored(app) == 0
    with app.batch():
        child = task.using(after=[task.enqueue(1)]).enqueue(2)
        assert stored(app) == 0
    run_jobs(app)
    assert child.result() == 3


def test_concurrent_aenqueues_share_commits_and_fail_alone(app):
    task = app.task(add)
    task.using(id="taken").enqueue(0)

    async def main():
        calls = [task.aenqueue(n) for n in range(50)]
        calls.insert(25, task.using(id="taken").aenqueue(1))
        return await asyncio.gather(*calls, return_exceptions=True)

    jobs = asyncio.run(main())
    assert isinstance(jobs.pop(25), sooner.IdConflict)
    records = app.store.jobs.get_many([job.id for job in jobs])
    assert len(records) == 50
    assert len({record.enqueued_at for record in records}) < 10


def test_full_queue_refuses_until_it_drains(url):
    app = sooner.App(url, max_ready={"default": 3})
    task = app.task(add)
    task.using(id="kept").enqueue(0)
    task.enqueue_many([(1,), (2,)])
    with pytest.raises(sooner.QueueFull, match="cap is 3"):
        task.enqueue(3)
    task.using(id="kept").enqueue(0)
    task.using(queue="other").enqueue(3)
    run_jobs(app)
    assert task.enqueue(3).state == "ready"


def test_each_coalescing_key_counts_once_towards_a_cap(url):
    task = sooner.App(url, max_ready={"default": 3}).task(coalesce=lambda a, b: str(a))(add)
    with pytest.raises(sooner.QueueFull, match="cannot add 4"):
        task.enqueue_many([(n,) for n in range(4)])
    for _ in range(2):
        assert len(task.enqueue_many([(n % 3,) for n in range(30)])) == 30
    with pytest.raises(sooner.QueueFull):
        task.enqueue(3)


def test_job_in_a_transaction_exists_only_if_it_commits(postgres, postgres_url):
    app = sooner.App(postgres_url)
    task = app.task(add)
    with psycopg.connect(postgres.url) as connection:
        dropped = task.using(connection=connection).enqueue(1)
        connection.rollback()
        kept = task.using(connection=connection).enqueue(2)
        beside = task.enqueue(3)
        assert run_jobs(app) == [beside]
    assert run_jobs(app) == [kept]
    with pytest.raises(sooner.JobNotFound):
        dropped.refresh()


def test_async_connection_takes_part_too(postgres, postgres_url):
    app = sooner.App(postgres_url)
    task = app.task(add)

    async def main():
        async with await psycopg.AsyncConnection.connect(postgres.url) as connection:
            await task.using(connection=connection).aenqueue(1)
            await connection.rollback()
            return await task.using(connection=connection, coalesce="key").aenqueue(2)

    kept = asyncio.run(main())
    assert run_jobs(app) == [kept]


def test_an_id_that_waits_for_a_transaction_holds_up_no_plain_aenqueue(postgres, postgres_url):
    task = sooner.App(postgres_url).task(add)

    async def main():
        async with await psycopg.AsyncConnection.connect(postgres.url) as connection:
            await task.using(connection=connection, id="order").aenqueue(1)
            repeat = asyncio.create_task(task.using(id="order").aenqueue(1))
            await asyncio.sleep(0)
            plain = await asyncio.wait_for(task.aenqueue(2), 30)
            assert not repeat.done()
        return [plain.state, (await repeat).state]

    assert asyncio.run(main()) == ["ready", "ready"]


def test_connection_to_another_database_is_refused(postgres, postgres_url):
    task = sooner.App(postgres_url).task(add)
    with psycopg.connect(postgres.url, dbname="template1") as connection:
        with pytest.raises(sooner.InvalidInput, match="another database"):
            task.using(connection=connection).enqueue(1)
        assert connection.execute("SELECT 1").fetchone() == (1,)


def test_bare_connection_is_refused_on_sqlite(embedded, postgres):
    refused = pytest.raises(sooner.InvalidInput, match="needs PostgreSQL")
    with psycopg.connect(postgres.url) as connection, refused:
        embedded.task(add).using(connection=connection).enqueue(1)


@pytest.mark.parametrize(
    ("rate", "per_second"), [("1/100ms", 10), ("5/ms", 5000), ("6/2 mins", 0.05), ("36/hr", 0.01)]
)
def test_rate_reads_its_unit_whole(rate, per_second):
    assert checks.rate(rate) == pytest.approx(per_second)


@pytest.mark.parametrize("rate", ["1/us", "1/ds", "1/hs", "1/month"])
def test_rate_with_an_unknown_unit_is_refused(rate):
    with pytest.raises(sooner.InvalidInput, match="rate must be"):
        checks.rate(rate)


def test_options_take_numpy_scalars(embedded):
    task = embedded.task(name="t", retries=np.int64(1))(lambda: None)
    job = task.using(priority=np.int8(2), delay=np.float32(60)).enqueue()
    assert (job.state, embedded.store.jobs.get(job.id).priority) == ("scheduled", 2)


def test_one_batch_object_stores_each_blocks_own_jobs(app):
    task, batch = app.task(name="t")(lambda n: n), app.batch()
    with pytest.raises(KeyError), batch:
        task.enqueue(0)
        raise KeyError
    with batch:
        task.enqueue(1)
    with batch, batch:
        task.enqueue(2)
    assert [job.result() for job in run_jobs(app)] == [1, 2]


def test_repeated_id_says_that_nothing_was_added(app):
    once = app.task(name="t")(lambda: None).using(id="r1")
    first = once.using(delay=3600).enqueue()
    sooner_still = once.using(delay=1).enqueue()
    assert (first.existed, sooner_still.existed, sooner_still.state) == (False, True, "scheduled")
    first.cancel()
    with app.batch():
        jobs = [once.enqueue(), *(once.using(id="r2").enqueue() for _ in range(2))]
    assert [(job.existed, job.state) for job in jobs] == [
        (True, "cancelled"),
        (False, "ready"),
        (True, "ready"),
    ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"shop": 1, "order": 2}, {"order": 2, "shop": 1}),
        ({0, 8}, {8, 0}),  # as sets of text differ from one process to the next
        (UUID(int=7), str(UUID(int=7))),
        (17, "17"),
    ],
)
def test_equal_keys_are_one_lock(app, one, other):
    @app.task(lock=lambda first: one if first else other)
    def work(first: bool) -> None: ...

    jobs = work.enqueue(True), work.enqueue(False)
    assert [job.refresh().state for job in jobs] == ["ready", "blocked"]
