"""The test helper beside event loops, and errors that are awkward to record."""

import asyncio

import pytest

import sooner
from sooner.testing import arun_jobs, run_jobs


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
