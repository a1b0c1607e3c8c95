"""Hearing of every job that ends failed or expired."""

import asyncio
import time

import pytest

import sooner
from sooner.core.records import Selection
from sooner.dispatch.services.failure_notifier import FailureNotifier
from sooner.testing import arun_jobs, run_jobs
from tests.servers import wait_for


def fail(n: int = 0):
    raise ValueError(f"no {n}")


def test_hook_hears_of_final_failures_and_expiries_and_not_of_history(app):
    heard = []
    task = app.task(retries=1)(fail)
    task.enqueue()
    run_jobs(app, fast_forward=True)

    app.on_failure(heard.append)
    failed = task.using(meta={"a": 1}, tenant="acme").enqueue(1)
    task.using(after=failed).enqueue()
    expired = task.using(expires=0.001).enqueue()
    primary, duplicate = task.using(coalesce="k").enqueue_many([(2,), (3,)])
    time.sleep(0.01)
    run_jobs(app, fast_forward=True)
    run_jobs(app)

    jobs = {job.id: job for job in heard}
    assert len(heard) == 4 and jobs.keys() == {failed.id, expired.id, primary.id, duplicate.id}
    job = jobs[failed.id]
    assert (job.task, job.state, job.attempts, job.tenant) == (task.name, "failed", 2, "acme")
    assert (str(job.error), job.meta) == ("ValueError: no 1", {"a": 1})
    assert (jobs[expired.id].state, jobs[duplicate.id].folded_into) == ("expired", primary.id)


def test_stopping_worker_finishes_with_its_failures_despite_a_store_error(embedded, monkeypatch):
    heard, notices = [], embedded.store.notices
    notices.listen()
    job = embedded.task(retries=0)(fail).enqueue()
    run_jobs(embedded)
    errors, delete = [sooner.StoreUnavailable("connection lost")], notices.delete

    def flaky_delete(handled):
        if errors:
            raise errors.pop()
        delete(handled)

    monkeypatch.setattr(notices, "delete", flaky_delete)
    monkeypatch.setattr("sooner.dispatch.services.failure_notifier.POLL_SECONDS", 0.01)
    FailureNotifier(embedded.store, {"hook": heard.append}, (), 600, lambda: True).finish()
    assert ([each.id for each in heard], errors) == ([job.id], [])
    assert not embedded.store.db.query("SELECT 1 FROM sooner.failure_notice")


def test_failure_under_code_without_the_hook_is_heard_even_once_deleted(app, url):
    heard = []
    app.on_failure(heard.append)
    run_jobs(app)
    old = sooner.App(url)
    job = old.task(retries=0)(fail).enqueue()
    run_jobs(old)
    assert old.store.control.delete(Selection(ids=(job.id,))) == 1
    old.close()
    run_jobs(app)
    assert [each.id for each in heard] == [job.id]


@pytest.mark.parametrize("run", [run_jobs, lambda app: asyncio.run(arun_jobs(app))])
def test_async_hook_may_enqueue_and_one_that_raises_stops_no_other(embedded, run, caplog):
    @embedded.task
    def page(id: str) -> str:
        return id

    embedded.on_failure(lambda job: 1 / 0)

    @embedded.on_failure
    async def alert(job):
        await page.aenqueue(job.id)

    job = embedded.task(retries=0)(fail).enqueue()
    assert run(embedded)[-1].result() == job.id
    assert "ZeroDivisionError" in caplog.text


def test_run_jobs_on_a_loop_leaves_an_async_hook_to_arun_jobs(embedded):
    heard = []

    @embedded.on_failure
    async def alert(job):
        heard.append(job.id)

    async def main():
        with pytest.raises(sooner.SoonerError, match="await arun_jobs"):
            run_jobs(embedded)
        await arun_jobs(embedded)

    job = embedded.task(retries=0)(fail).enqueue()
    asyncio.run(main())
    assert heard == [job.id]


def test_run_jobs_raises_the_first_error_that_it_would_not_retry(embedded):
    heard = []
    embedded.on_failure(heard.append)

    @embedded.task(retries=2)
    def flaky(failures: int) -> None:
        if sooner.current_job().attempt <= failures:
            fail(sooner.current_job().attempt)

    job = flaky.enqueue(2)
    with pytest.raises(ValueError, match="no 1"):
        run_jobs(embedded, raise_errors=True)
    assert run_jobs(embedded, raise_errors=True, fast_forward=True)[0].state == "succeeded"
    job = flaky.enqueue(3)
    with pytest.raises(ValueError, match="no 3"):
        asyncio.run(arun_jobs(embedded, raise_errors=True, fast_forward=True))
    assert job.refresh().state == "failed" and [each.id for each in heard] == [job.id]


HOOKED = """
@app.on_failure
def alert(job):
    note("heard", f"{job.task} {job.state} {job.error.type}")

@app.task(retries=0)
def raises():
    raise ValueError
"""


def test_each_way_to_fail_reaches_the_hook_before_a_burst_ends(project):
    shop = project.tasks(
        HOOKED
        + """
@app.task(retries=0, timeout=0.05)
async def overruns():
    await asyncio.sleep(60)

@app.task
def crashes():
    os._exit(9)

@app.task
def lost(): ...

@app.task
def late(): ...
"""
    )
    for task in (shop.raises, shop.overruns, shop.crashes.using(queue="c"), shop.lost):
        task.enqueue()
    shop.late.using(expires=0.001).enqueue()
    with shop.app.store.db.session() as session:  # each has one attempt of its budget left
        session.query("UPDATE sooner.job SET crashes = 3 WHERE task = 'shop.crashes'")
        session.query(
            "UPDATE sooner.job SET state = 'running', token = 1, worker = 1, attempt = 10,"
            " losses = 9, started_at = ready_at WHERE task = 'shop.lost'"
        )
    project.drain("--lease", 2)
    assert sorted(project.notes("heard")) == [
        "shop.crashes failed Crashed",
        "shop.late expired Expired",
        "shop.lost failed WorkerLost",
        "shop.overruns failed Timeout",
        "shop.raises failed ValueError",
    ]


def test_hook_that_hangs_or_raises_stalls_nothing_and_outlives_its_worker(project):
    shop = project.tasks(
        HOOKED
        + """
@app.on_failure
async def hangs(job):
    await auntil("go")
    note("late", job.id)

@app.on_failure
def flaky(job):
    if not (HERE / f"{job.id}.tried").exists():
        (HERE / f"{job.id}.tried").touch()
        sys.exit(1)
    note("second", job.id)

@app.task
def fine():
    return 1
"""
    )
    worker = project.worker("--lease", 2)
    ids = {job.id for job in shop.raises.enqueue_many([()] * 12)}
    wait_for(lambda: set(project.notes("second")) == ids)
    assert shop.fine.enqueue().result(timeout=60) == 1
    assert len(project.notes("heard")) == 12 and project.notes("late") == []
    worker.destroy()
    project.allow("go")
    project.worker("--lease", 2)
    wait_for(lambda: set(project.notes("late")) == ids)


def test_cron_passes_the_enqueue_hook_and_survives_its_error(local):
    local.tasks("""
        ticks = []

        @app.on_enqueue
        def stamp(job):
            ticks.append(job.id)
            job.meta["tick"] = 1 // (len(ticks) - 1)

        @app.cron("* * * * * *")
        def tick():
            note("meta", sooner.current_job().meta)
    """)
    worker = local.worker()
    assert wait_for(lambda: local.notes("meta"))[0] == "{'tick': 1}"
    assert "ZeroDivisionError" in worker.log
