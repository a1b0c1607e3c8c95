"""The test helper beside event loops, and errors that are awkward to record."""

import asyncio
from datetime import timedelta

import pytest

import sooner
from sooner import testing
from sooner.testing import arun_jobs, run_jobs, temporary_store


def test_arun_jobs_can_be_cancelled(embedded):
    started = asyncio.Event()

    @embedded.task
    async def hang():
        started.set()
        await asyncio.Event().wait()

    async def main():
        await hang.aenqueue()
        running = asyncio.create_task(arun_jobs(embedded))
        await started.wait()
        running.cancel()
        await asyncio.wait([running])
        return running.cancelled()

    assert asyncio.run(main())


def test_run_jobs_on_a_running_loop_points_to_arun_jobs_and_keeps_the_job(embedded):
    @embedded.task
    async def one():
        return 1

    async def main():
        job = await one.aenqueue()
        with pytest.raises(sooner.SoonerError, match="arun_jobs"):
            run_jobs(embedded)
        await arun_jobs(embedded)
        return await job.aresult(), job.attempts

    assert asyncio.run(main()) == (1, 1)


def test_a_task_can_steer_from_within_a_task_group(embedded):
    async def step():
        raise sooner.Defer(0) if sooner.current_job().attempt == 1 else sooner.GiveUp("no")

    @embedded.task
    async def grouped():
        async with asyncio.TaskGroup() as group:
            group.create_task(step())

    job = grouped.enqueue()
    run_jobs(embedded, fast_forward=True)
    assert (job.refresh().attempts, job.error.message) == (2, "no")
    assert [each.ending for each in embedded.store.jobs.attempts(job.id)] == ["deferred"]


def test_an_error_that_python_cannot_format_still_fails_its_job(embedded):
    @embedded.task(retries=0)
    def parse():
        raise SyntaxError("bad input", ("file", 1, 1, b"bytes"))

    job = parse.enqueue()
    run_jobs(embedded)
    assert (job.refresh().state, job.error.type) == ("failed", "SyntaxError")
    assert "bad input" in job.error.message and "in parse" in job.error.traceback


def test_a_hook_that_yields_is_refused(embedded):
    with pytest.raises(sooner.InvalidInput, match="cannot yield"):
        embedded.on_startup(lambda: (yield))


def test_a_defer_that_was_given_no_delay_is_an_ordinary_failure(embedded):
    class Busy(sooner.Defer):
        def __init__(self): ...

    @embedded.task(name="call", retries=0)
    def call():
        raise Busy

    job = call.enqueue()
    run_jobs(embedded)
    with pytest.raises(sooner.JobFailed, match="Busy"):
        job.result(0)


def test_waiting_for_a_job_that_nothing_runs_ends_with_a_hint(embedded, monkeypatch):
    monkeypatch.setattr(testing, "PATIENCE_SECONDS", 0.01)
    task = embedded.task(name="one")(lambda: 1)
    with temporary_store(embedded):
        job = task.enqueue()
        for wait in (job.result, lambda: asyncio.run(job.aresult()), lambda: job.result(0)):
            with pytest.raises(TimeoutError, match="run_jobs"):
                wait()
        with pytest.raises(TimeoutError, match="still ready"):
            list(job.stream())
    with pytest.raises(TimeoutError, match="sooner why"):
        task.enqueue().result(0)


@pytest.mark.parametrize("delay", [0, 60])
def test_job_that_enqueues_itself_for_ever_fails_its_test(embedded, monkeypatch, delay):
    monkeypatch.setattr(testing, "MAX_ATTEMPTS", 5)

    @embedded.task
    def poll(left: int):
        if left:
            poll.using(delay=delay).enqueue(left - 1)

    poll.enqueue_many([(4,)] * 3)
    assert len(run_jobs(embedded, fast_forward=True)) == 15
    poll.enqueue(-1)
    with pytest.raises(sooner.SoonerError, match="run 5 times"):
        run_jobs(embedded, fast_forward=True)
    assert not embedded.backend.hooks.on_enqueue


def test_fast_forward_skips_a_backoff_but_not_a_longer_wait(app):
    @app.task(backoff=10)
    def approve():
        if sooner.current_job().attempt == 1:
            raise OSError
        try:
            return sooner.receive("answer", timeout=86400)
        except TimeoutError:
            return "late"

    answered, ignored = approve.enqueue(), approve.enqueue()
    run_jobs(app, fast_forward=60, raise_errors=True)
    assert (ignored.refresh().state, ignored.attempts) == ("scheduled", 2)
    answered.send("answer", "yes")
    assert run_jobs(app, fast_forward=50_000) == [answered]
    assert run_jobs(app, fast_forward=timedelta(seconds=50_000)) == [ignored]
    assert (answered.result(0), ignored.result(0)) == ("yes", "late")


def test_fast_forward_passes_the_same_seconds_for_every_job(app):
    ran = []

    @app.task
    def poll(every: int):
        ran.append(every)
        poll.using(delay=every).enqueue(every)

    poll.enqueue_many([(2000,), (4500,)])
    run_jobs(app, fast_forward=7000)
    assert ran == [2000, 4500, 2000, 2000, 4500, 2000]


def test_error_whose_retry_lies_beyond_the_fast_forward_is_raised(embedded):
    embedded.task(name="call", backoff=600)(lambda: 1 / 0).enqueue()
    with pytest.raises(ZeroDivisionError):
        run_jobs(embedded, fast_forward=60, raise_errors=True)
    with pytest.raises(sooner.InvalidInput, match="fast_forward"):
        run_jobs(embedded, fast_forward=-1)
