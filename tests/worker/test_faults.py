"""A database that goes away, is locked, is full, or sits behind a pooler."""

import resource
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import apsw
import psycopg
import pytest

import sooner
from tests.conftest import or_skip
from tests.project import Project
from tests.servers import PgBouncer, Postgres, free_port, wait_for

TASKS = """
    @app.task(retries=0)
    def work() -> int:
        note("started")
        until("go")
        note("ended")
        return sooner.current_job().attempt

    @app.task
    def echo(text: str) -> str:
        note("echoes", text[:20])
        return text
"""


def test_worker_and_waiter_resume_after_a_database_restart(tmp_path):
    with or_skip(), Postgres() as server, closing(Project(tmp_path, server.url)) as project:
        shop = project.tasks(TASKS)
        job = shop.work.enqueue()
        worker = project.worker("--lease", 3)
        wait_for(lambda: project.notes("started"))
        shop.echo.using(delay=3600).enqueue("a durable commit, which makes the claim durable too")
        with ThreadPoolExecutor() as threads:
            waiter = threads.submit(job.result, 60)
            wait_for(lambda: shop.app.backend.watcher._followers)
            server.stop()
            project.allow("go")
            wait_for(lambda: project.notes("ended") and "unavailable" in worker.log)
            once = shop.echo.using(id="once")
            with pytest.raises(sooner.StoreUnavailable, match="is unavailable"):
                once.enqueue("again")
            time.sleep(3)  # longer than the lease
            server.start()
            assert waiter.result() == 1
        assert once.enqueue("again").result(30) == "again"
        assert len(project.notes("started")) == 1


def test_unreachable_database_is_one_clear_error_without_the_password():
    url = f"postgresql://shop:{'hunter'}2@127.0.0.1:{free_port()}/shop"
    app = sooner.App(url)
    with pytest.raises(sooner.StoreUnavailable, match=r"shop@127\.0\.0\.1") as error:
        app.task(name="one")(lambda: 1).enqueue()
    assert "hunter2" not in "".join(traceback.format_exception(error.value)) + repr(app)


def test_everything_works_behind_a_transaction_pooler(tmp_path, postgres, postgres_url):
    with or_skip(), PgBouncer(postgres) as pooler:
        url = postgres_url.replace(postgres.url, pooler.url)
        with closing(Project(tmp_path, url)) as project:
            shop = project.tasks(TASKS)
            project.fleet(2)
            jobs = shop.echo.enqueue_many([(str(n),) for n in range(500)])
            with psycopg.connect(pooler.url) as connection:
                last = shop.echo.using(connection=connection, after=jobs).enqueue("last")
            assert last.result(60) == "last"
            assert len(project.notes("echoes")) == 501


def test_open_transaction_holds_up_no_worker_and_its_job_runs_after_commit(
    tmp_path, postgres, postgres_url
):
    with closing(Project(tmp_path, postgres_url)) as project:
        shop = project.tasks(TASKS)
        project.worker()
        with psycopg.connect(postgres.url) as connection:
            late = shop.echo.using(connection=connection).enqueue("late")
            shop.echo.using(connection=connection, coalesce="key").enqueue("twin")
            for _ in range(3):
                shop.echo.using(coalesce="key").enqueue("early").result(30)
        assert late.result(30) == "late"


def test_contention_on_sqlite_raises_nothing_and_expires_no_lease(local):
    shop = local.tasks(TASKS)
    job = shop.work.enqueue()
    workers = local.fleet(2, "--lease", 5)
    wait_for(lambda: local.notes("started"))
    flood = "import shop\nfor n in range(300): shop.echo.enqueue(str(n))"
    producers = [subprocess.Popen([sys.executable, "-Bc", flood], cwd=local.folder) for _ in "abc"]
    wait_for(lambda: local.notes("echoes"))
    with shop.app.store.db.transaction():
        time.sleep(5.2)  # longer than the lease, and nobody can write
    assert [producer.wait(60) for producer in producers] == [0, 0, 0]
    wait_for(lambda: shop.app.store.jobs.counts()["succeeded"] == 900)
    local.allow("go")
    assert job.result(30) == 1
    assert len(local.notes("echoes")) == 900
    assert not any(word in worker.log for worker in workers for word in ("ERROR", "WARNING"))


def test_full_disk_is_a_clear_error_and_corrupts_nothing(local):
    shop = local.tasks(TASKS)
    fill = (
        "import shop\n"
        "try:\n"
        "    while True: print(shop.echo.enqueue('x' * 50_000).id)\n"
        "except shop.sooner.StoreUnavailable as error:\n"
        "    raise SystemExit(error)"
    )
    # A limit on file size makes writes fail as they do on a full disk, and needs no privilege.
    done = subprocess.run(
        [sys.executable, "-Bc", fill],
        cwd=local.folder,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)),
    )
    assert "the disk is full" in done.stderr
    assert "Traceback" not in done.stderr
    with closing(apsw.Connection(local.url)) as connection:
        assert connection.pragma("integrity_check") == "ok"
    local.drain()
    assert {shop.app.job(id_).state for id_ in done.stdout.split()} == {"succeeded"}
