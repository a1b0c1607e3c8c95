"""A job's life as its caller sees it, run by the test helper."""

import asyncio
import itertools
import threading
from contextlib import closing

import pytest

import sooner
from sooner.client.job import READ_SECONDS
from sooner.client.retries import retry_policy
from sooner.core.options import TaskConfig
from sooner.testing import arun_jobs, run_jobs, temporary_store
from tests.proxy import Proxy
from tests.servers import wait_for


def test_state_is_as_of_the_last_look(app):
    job = app.task(name="one")(lambda: 1).enqueue()
    run_jobs(app)
    assert job.state == "ready"
    assert job.refresh().state == app.job(job.id).state == "succeeded"


def test_failure_comes_after_three_retries_with_its_traceback(app):
    seen = []

    @app.task
    def charge():
        seen.append((sooner.current_job().id, sooner.current_job().attempt))
        raise KeyError("card")

    job = charge.enqueue()
    run_jobs(app, fast_forward=True)
    assert seen == [(job.id, attempt) for attempt in (1, 2, 3, 4)]
    with pytest.raises(sooner.JobFailed, match=r'(?s)in charge.*raise KeyError\("card"\)') as error:
        job.result()
    assert error.value.error_type == "KeyError"


def test_backoff_doubles_with_jitter_up_to_an_hour():
    rules = TaskConfig(retries=100, backoff=2)
    for failures, longest in (0, 2), (1, 4), (5, 64), (99, 3600):
        delays = {retry_policy(rules).retry_in(failures) for _ in range(20)}
        assert len(delays) > 1
        assert longest / 2 <= min(delays) <= max(delays) <= longest
    assert retry_policy(rules).retry_in(100) is None


def test_giving_up_spends_no_more_attempts_and_retry_starts_afresh(app):
    @app.task
    def flaky():
        if sooner.current_job().attempt == 1:
            raise sooner.GiveUp("no such customer")
        return "found"

    job = flaky.enqueue()
    run_jobs(app, fast_forward=True)
    assert (job.refresh().state, job.error.message) == ("failed", "no such customer")
    assert job.retry()
    run_jobs(app)
    assert job.result() == "found"
    assert not job.retry()


def test_defer_spends_no_retry(app):
    @app.task(retries=0)
    def poll():
        if sooner.current_job().attempt < 6:
            raise sooner.Defer(60)
        return "ready"

    job = poll.enqueue()
    run_jobs(app)
    assert job.refresh().state == "scheduled"
    run_jobs(app, fast_forward=True)
    assert job.result() == "ready"


def test_cancelled_job_never_runs(app):
    job = app.task(name="one")(lambda: 1).enqueue()
    assert job.cancel()
    assert not job.cancel()
    assert run_jobs(app) == []
    with pytest.raises(sooner.JobCancelled):
        job.result()


def test_job_that_does_not_start_in_time_expires(app):
    job = app.task(name="one")(lambda: 1).using(expires=1e-6).enqueue()
    wait_for(lambda: run_jobs(app) or job.refresh().state == "expired")
    with pytest.raises(sooner.JobExpired):
        job.result()


def test_result_gives_up_at_its_timeout(app):
    job = app.task(name="one")(lambda: 1).enqueue()
    with pytest.raises(TimeoutError, match="still ready"):
        job.result(timeout=0.01)
    with pytest.raises(TimeoutError, match="still ready"):
        asyncio.run(job.aresult(timeout=0.01))


def test_unknown_job_is_named(app):
    with pytest.raises(sooner.JobNotFound, match="nul"):
        app.job("nul\0")


def test_async_twins_work_on_the_callers_loop(app):
    @app.task
    async def loop_id() -> int:
        return id(asyncio.get_running_loop())

    async def main():
        job, dropped = await loop_id.aenqueue_many([(), ()])
        assert await dropped.acancel()
        assert await app.apause(task=loop_id)
        assert await arun_jobs(app) == []
        assert await app.aresume(task=loop_id)
        assert await arun_jobs(app) == [job]
        assert (await app.ajob(job.id)).state == (await job.arefresh()).state == "succeeded"
        assert await job.aresult() == id(asyncio.get_running_loop())

    asyncio.run(main())


def test_helper_runs_jobs_on_copies_made_by_the_real_codec(embedded):
    @embedded.task
    def extend(items: list[int]):
        items.append(2)
        return tuple(items)

    items = [1]
    job = extend.enqueue(items)
    run_jobs(embedded)
    assert (items, job.result()) == ([1], (1, 2))


def test_helper_stops_a_job_that_defers_for_ever(embedded, monkeypatch):
    monkeypatch.setattr("sooner.testing.MAX_ATTEMPTS", 5)

    @embedded.task
    def never():
        raise sooner.Defer(1)

    never.enqueue()
    with pytest.raises(sooner.SoonerError, match="have run 5 times"):
        run_jobs(embedded, fast_forward=True)


def test_temporary_store_leaves_the_real_one_alone(embedded, tmp_path):
    task = embedded.task(name="one")(lambda: 1)
    with temporary_store(embedded):
        job = task.enqueue()
        assert run_jobs(embedded) == [job]
    assert list(tmp_path.iterdir()) == []


def test_current_job_outside_a_job_is_an_error():
    with pytest.raises(sooner.SoonerError, match="no current job"):
        sooner.current_job()


def test_task_cannot_wait_for_another_job_without_a_timeout(embedded):
    inner = embedded.task(name="inner")(lambda: 1)

    @embedded.task(retries=0)
    def outer():
        return inner.enqueue().result()

    job = outer.enqueue()
    run_jobs(embedded)
    assert "after=" in job.refresh().error.message


def test_folded_run_reads_the_parents_of_the_job_whose_arguments_it_has(app):
    echo = app.task(name="echo")(lambda n: n)

    @app.task(coalesce=lambda name: "key")
    def total(name: str):
        return [name, [parent.result() for parent in sooner.current_job().parents()]]

    parents = echo.enqueue_many([(1,), (2,)])
    run_jobs(app)
    jobs = [total.using(after=[p]).enqueue(name) for p, name in zip(parents, "ab", strict=True)]
    run_jobs(app)
    assert [job.result() for job in jobs] == [["b", [2]]] * 2


def test_cancelling_a_waiting_job_leaves_those_folded_into_it(app):
    echo = app.task(name="echo", coalesce=lambda n: "key")(lambda n: n)
    old, *others = echo.enqueue_many([(1,), (2,), (3,)])
    assert old.cancel()
    assert len(run_jobs(app)) == 1
    assert [job.result(0) for job in others] == [3, 3]


def test_new_trigger_gets_retries_of_its_own(app):
    runs = []

    @app.task(retries=1, backoff=3600, coalesce=lambda n: "key")
    def sync(n: int):
        runs.append(n)
        raise ValueError

    sync.enqueue(1)
    run_jobs(app)
    sync.enqueue(2)
    run_jobs(app, fast_forward=True)
    assert runs == [1, 2, 2]


@pytest.fixture
def impatient(monkeypatch):
    """Put back the real limit on a read, which conftest.py lengthens."""
    monkeypatch.setattr("sooner.client.job.READ_SECONDS", READ_SECONDS)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("answers", [0, 1], ids=["at once", "during the wait"])
@pytest.mark.parametrize("wait", ["sync", "async"])
def test_result_times_out_though_the_store_stops_answering(app, monkeypatch, wait, answers):
    job = app.task(name="t")(lambda: None).enqueue()
    session, calls, released = app.store.db.session, itertools.count(), threading.Event()

    def silent(*args, **kwargs):
        if next(calls) >= answers:
            released.wait()
        return session(*args, **kwargs)

    monkeypatch.setattr(app.store.db, "session", silent)
    try:
        with pytest.raises(TimeoutError, match="the store did not say"):
            job.result(0.05) if wait == "sync" else asyncio.run(job.aresult(0.05))
    finally:
        released.set()


@pytest.mark.usefixtures("impatient")
def test_result_times_out_on_a_connection_that_has_gone_silent(postgres, postgres_url):
    schema = postgres_url.partition("?")[2]
    with Proxy(postgres.port) as proxy, closing(sooner.App(f"{proxy.url}?{schema}")) as app:
        job = app.task(name="t")(lambda: None).enqueue()
        proxy.silence()
        with pytest.raises(TimeoutError, match="the store did not say"):
            job.result(timeout=0.1)
