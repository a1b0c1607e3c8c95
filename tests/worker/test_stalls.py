"""A locked store, an unread log and a stepping clock stop nothing that must happen on time."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psycopg
import pytest

import sooner
from tests.chaos.clock import Clock
from tests.conftest import or_skip
from tests.project import Project
from tests.proxy import Proxy
from tests.servers import Postgres, server_folder, wait_for
from tests.worker.test_leases import gone

TASKS = """
    import logging

    @app.task(timeout=1, retries=0)
    def overrun():
        note("overrun", os.getpid())
        time.sleep(600)

    @app.task(retries=0)
    def work() -> int:
        note("runs", os.getpid())
        until("go")
        return sooner.current_job().attempt

    @app.task
    def chatter(lines: int):
        for _ in range(lines):
            logging.warning("x" * 10_000)

    @app.task
    def ping(): return "pong"
"""


@contextmanager
def locked(store, table="job"):
    """Keep every other connection from writing: to this table, or on SQLite to any."""
    with store.db.transaction() as session:
        if store.db.many_writers:
            session.query("SET LOCAL idle_in_transaction_session_timeout = 0")
            session.query(f"LOCK TABLE sooner.{table} IN EXCLUSIVE MODE")
        yield


def test_timeout_and_term_act_while_the_store_is_locked(project):
    shop = project.tasks(
        TASKS.replace("timeout=1", "timeout=2")
        + """
    if "shop:app" in sys.argv:
        from sooner.worker import supervisor
        supervisor.SAVE_SECONDS = 0.3
    """
    )
    shop.work.enqueue()
    worker = project.worker("--grace", 0)
    [running] = wait_for(lambda: project.notes("runs"))
    shop.overrun.enqueue()
    [overrun] = wait_for(lambda: project.notes("overrun"))
    with locked(shop.app.store):
        wait_for(lambda: gone(overrun))
        assert not gone(running)
        worker.terminate()
        assert worker.wait(30) == 0
        wait_for(lambda: gone(running))
    assert "did not reach the store" in worker.log


def test_cancel_that_was_heard_acts_though_the_store_is_locked_at_once(local):
    shop = local.tasks(
        TASKS.replace("timeout=1", "timeout=600")
        + """
    if "shop:app" in sys.argv:  # the lock comes just as the worker reads of the cancel
        from sooner.store.fleet.workers import Workers

        def held(self, worker, real=Workers.held):
            if any(real(self, worker).values()):
                note("heard")
                until("locked")
            return real(self, worker)

        Workers.held = held
    """
    )
    job = shop.overrun.enqueue()
    local.worker("--lease", 600)
    [pid] = wait_for(lambda: local.notes("overrun"))
    shop.ping.using(delay=1).enqueue()  # a write for the worker to wait with
    job.cancel()
    wait_for(lambda: local.notes("heard"))
    with locked(shop.app.store):
        time.sleep(1)
        local.allow("locked")
        wait_for(lambda: gone(pid))
    wait_for(lambda: job.refresh().state == "cancelled")


def test_worker_whose_connections_go_silent_keeps_its_jobs_and_reconnects(
    tmp_path, postgres, postgres_url
):
    with Proxy(postgres.port) as proxy, closing(Project(tmp_path, postgres_url)) as project:
        shop = project.tasks(TASKS)
        job = shop.work.enqueue()
        worker = project.worker("--url", postgres_url.replace(postgres.url, proxy.url))
        wait_for(lambda: project.notes("runs"))
        overrun = shop.overrun.enqueue()
        [pid] = wait_for(lambda: project.notes("overrun"))
        proxy.silence()
        wait_for(lambda: gone(pid))
        assert shop.ping.enqueue().result(60) == "pong"
        assert "did not answer in time" in worker.log
        project.allow("go")
        assert job.result(30) == 1
        assert overrun.refresh().error.type == "Timeout"
        proxy.silence()
        worker.terminate()
        assert worker.wait(30) == 0


def test_lease_outlasts_a_lock_that_holds_up_the_dispatcher(project):
    shop = project.tasks(TASKS)
    job = shop.work.enqueue()
    project.fleet(2, "--lease", 2)
    wait_for(lambda: project.notes("runs"))
    shop.ping.using(delay=0.3).enqueue()  # for the dispatchers to get stuck on
    with locked(shop.app.store):
        time.sleep(3)
    project.allow("go")
    assert job.result(30) == 1


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_worker_that_cannot_renew_stops_its_jobs_and_later_goes_on(project):
    shop = project.tasks(TASKS)
    job = shop.work.enqueue()
    worker = project.worker("--lease", 1)
    [pid] = wait_for(lambda: project.notes("runs"))
    with locked(shop.app.store, "worker_session"):
        wait_for(lambda: gone(pid))
        assert job.refresh().state == "running"
    project.allow("go")
    assert job.result(30) == 2
    assert "the lease has run out" in worker.log


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_unread_log_holds_up_no_job_no_timeout_and_no_exit(local, log_format):
    shop = local.tasks(TASKS)
    command = [sys.executable, "-Bm", "sooner", "worker", "shop:app", "--log-format", log_format]
    reader, writer = os.pipe()
    worker = subprocess.Popen(command, cwd=local.folder, stdout=writer, stderr=writer)
    try:
        shop.chatter.enqueue(1000).result(30)
        with pytest.raises(sooner.JobFailed, match="Timeout"):
            shop.overrun.enqueue().result(30)
        assert shop.ping.enqueue().result(30) == "pong"
        worker.terminate()
        assert worker.wait(30) == 0
    finally:
        worker.kill()
        worker.wait()
        os.close(reader)
        os.close(writer)


def test_line_logged_just_before_a_crash_is_not_lost(local):
    shop = local.tasks("""
        import logging

        @app.task
        def crash():
            logging.warning("last words")
            os._exit(1)
    """)
    shop.crash.enqueue()
    assert "last words" in local.drain()


def test_async_job_is_not_timed_while_a_neighbour_blocks_the_loop(local):
    shop = local.tasks("""
        if "shop:app" in sys.argv:  # Once the loop is free, a slow machine must not time it out.
            from sooner.worker.process import Child
            freed, deadlines = (HERE / "go.allowed").exists, Child._deadlines
            Child._deadlines = lambda child: {} if freed() else deadlines(child)

        @app.task
        async def blocker():
            note("blocking")
            until("go")

        @app.task(timeout=0.3, retries=0)
        async def brief() -> int:
            return sooner.current_job().attempt
    """)
    shop.blocker.enqueue()
    worker = local.worker()
    wait_for(lambda: local.notes("blocking"))
    job = shop.brief.enqueue()
    wait_for(lambda: job.refresh().state == "running")
    wait_for(lambda: "shop.blocker is blocking the event loop" in worker.log)
    time.sleep(0.4)
    local.allow("go")
    assert job.result(30) == 1


@pytest.fixture(params=["sqlite", "postgres"])
def stepping(request, tmp_path):
    """A project, and a function that steps its store's clock."""
    folder = server_folder()
    clock, server = Clock(folder / "clock"), None
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        if request.param == "postgres":
            with or_skip():
                server = Postgres()
                server.prefix = clock.command()
            stack.enter_context(server)
        project = Project(tmp_path, server.url if server else str(tmp_path / "sooner.db"))
        project.env["CLOCK"] = "" if server else str(folder / "clock")
        yield stack.enter_context(closing(project)), clock.set


@pytest.mark.parametrize("step", [120, -120])
def test_step_of_the_wall_clock_stops_no_job_lease_timeout_rate_or_cron(stepping, step):
    project, set_clock = stepping
    shop = project.tasks("""
        if clock := os.environ.get("CLOCK"):  # SQLite's clock is that of the process
            real = time.time
            time.time = lambda: real() + int(pathlib.Path(clock).read_text())

        @app.task(timeout=60, retries=0)
        def patient() -> int:
            note("patient")
            until("go")
            return sooner.current_job().attempt

        @app.task(timeout=1.5, retries=0)
        def overrun():
            note("overrun")
            time.sleep(600)

        @app.task(rate="5/s")
        def rated(): note("rated")

        @app.cron("* * * * * *")
        def tick(): note("ticks")
    """)
    patient = shop.patient.enqueue()
    project.fleet(2, "--lease", 3)
    shop.rated.enqueue_many([()] * 1000)
    overrun = shop.overrun.enqueue()
    wait_for(lambda: all(map(project.notes, ("patient", "overrun", "rated", "ticks"))))
    set_clock(step)
    rated, ticks = len(project.notes("rated")), len(project.notes("ticks"))
    wait_for(lambda: len(project.notes("rated")) > rated + 10)
    wait_for(lambda: len(project.notes("ticks")) > ticks + 2)
    with pytest.raises(sooner.JobFailed, match="Timeout"):
        overrun.result(30)
    project.allow("go")
    assert patient.result(30) == 1


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_worker_exits_with_an_error_when_its_store_is_gone(local, suffix):
    local.tasks(TASKS).work.enqueue()
    worker = local.worker()
    [pid] = wait_for(lambda: local.notes("runs"))
    Path(local.url + suffix).unlink()
    assert worker.wait(60) == 1
    wait_for(lambda: gone(pid))
    assert "Traceback" not in worker.log


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_jobs_that_send_no_notification_are_found_by_polling(project, postgres):
    shop = project.tasks(
        TASKS
        + """
    if "shop:app" in sys.argv:  # so that nothing but the poll comes round in time
        from sooner.dispatch.services import maintenance
        maintenance.renewal_interval = lambda lease: 3600
    """
    )
    project.worker()
    first = shop.ping.enqueue()
    first.result(30)
    for options in ({}, {"delay": 0.2}, {"after": [first]}, {"coalesce": "key"}):
        with psycopg.connect(postgres.url) as connection:
            job = shop.ping.using(connection=connection, **options).enqueue()
        assert job.result(30) == "pong"


def test_a_stopping_worker_waits_for_a_slow_write_of_its_last_outcome(project):
    shop = project.tasks("@app.task\ndef work(): note('began'); until('go')")
    job, worker = shop.work.enqueue(), project.worker()
    wait_for(lambda: project.notes("began"))
    worker.terminate()
    wait_for(lambda: all(each.stopping_at for each in shop.app.store.workers.live()))
    with shop.app.store.db.transaction() as session:
        session.query("SELECT seq FROM sooner.job {for update}")
        project.allow("go")
        time.sleep(1.5)
    assert worker.wait(30) == 0 and job.refresh().state == "succeeded"
