"""Real producers and workers live through a restore, a failover, a new schema and a large graph.

SOONER_GRAPH=300000 runs the fan-out and the fold at full size.
"""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import psycopg
import pytest

from sooner import App, StoreError
from sooner.core.records import Retention, Selection
from sooner.store.jobs.kinds import kind_id
from tests.conftest import or_skip
from tests.project import Project
from tests.proxy import Proxy
from tests.servers import Postgres, program, wait_for
from tests.standby import Standby

SIZE = int(os.environ.get("SOONER_GRAPH", 3000))
SHOP = """
    @app.task
    def welcome(user: int) -> str:
        note("ran", f"welcome {user}")
        return "welcomed"

    @app.task
    def delete_account(user: int) -> None:
        note("ran", f"delete {user}")

    @app.task
    def slow(name: str) -> int:
        note(name)
        until(name)
        return sooner.current_job().attempt

    @app.task(concurrency=1)
    def alone(name: str) -> int:
        return slow(name)
"""


def enqueue(task, *arguments):
    """As an application does that tries again through an outage."""

    def attempt():
        with suppress(StoreError):
            return task.using(id=f"{task.name} {arguments}").enqueue(*arguments)

    return wait_for(attempt, 60)


def live_through(project, save, rewind):
    """A producer and a worker learn of a task and a job that the store then forgets."""
    shop = project.tasks(SHOP)
    worker = project.worker("--lease", 2)
    spanning = shop.slow.enqueue("spanning")
    wait_for(lambda: project.notes("spanning"))
    save()
    assert shop.welcome.enqueue(1).result(60) == "welcomed"
    shop.slow.enqueue("forgotten")
    wait_for(lambda: project.notes("forgotten"))
    rewind()

    other = "import shop; shop.delete_account.using(id='delete').enqueue(99)"
    subprocess.run([sys.executable, "-c", other], cwd=project.folder, check=True)
    welcome = enqueue(shop.welcome, 7)
    project.allow("forgotten")  # its outcome must not land on the job that now has its row
    project.allow("spanning")
    assert welcome.result(60) == "welcomed"
    assert shop.app.job("delete").result(60) is None
    assert sorted(project.notes("ran")) == ["delete 99", "welcome 1", "welcome 7"]
    assert worker.poll() is None
    return spanning


@pytest.mark.parametrize(
    ("url", "tool"),
    [("sqlite", "sooner"), ("sqlite", "backup API"), ("postgres", "pg_restore")],
    indirect=["url"],
)
def test_each_job_runs_as_itself_after_a_restore(project, url, tool):
    file, (server, _, schema) = project.folder / "backup", url.partition("?schema=")

    def copy(source, target):
        with (
            closing(sqlite3.connect(source)) as old,
            closing(sqlite3.connect(target, timeout=60)) as new,
        ):
            old.backup(new)

    def run(name, *options):
        """A restore may lose a deadlock with a worker, and is then repeated."""
        wait_for(lambda: not subprocess.call([program(name), "-d", server, *options]))

    save, rewind = {
        "sooner": (
            lambda: project.sooner("backup", file),
            lambda: project.sooner("restore", file, "--yes"),
        ),
        "backup API": (lambda: copy(url, file), lambda: copy(file, url)),
        "pg_restore": (
            lambda: run("pg_dump", "-Fc", "-n", schema, "-f", file),
            lambda: run("pg_restore", "--clean", "--single-transaction", file),
        ),
    }[tool]
    assert live_through(project, save, rewind).result(60) >= 1


def test_each_job_runs_as_itself_after_a_failover_to_a_lagging_standby(tmp_path):
    with or_skip(), Postgres() as primary, Proxy(primary.port) as proxy:
        standby = Standby(primary)

        def fail_over():
            primary.stop()
            proxy.target = standby.port
            standby.promote()

        with ExitStack() as stack, closing(Project(tmp_path, proxy.url)) as project:
            spanning = live_through(project, lambda: stack.enter_context(standby), fail_over)
            assert spanning.result(60) >= 1


def test_a_crash_of_postgresql_undoes_no_claim_that_keeps_other_jobs_out(tmp_path):
    with or_skip(), Postgres() as server, closing(Project(tmp_path, server.url)) as project:
        with psycopg.connect(server.url, autocommit=True) as admin:
            admin.execute("ALTER SYSTEM SET wal_writer_delay = '10s'")  # what is unsynced stays so
            admin.execute("SELECT pg_reload_conf()")
        shop = project.tasks(SHOP)
        project.worker()
        for name, task in {"key": shop.slow.using(coalesce="k"), "limit": shop.alone}.items():
            job = task.enqueue(name)
            wait_for(lambda name=name: project.notes(name))
            project.workers[0].send_signal(signal.SIGSTOP)  # or it would claim the job again
            server.stop()
            server.start()
            assert job.refresh().state == "running", name
            project.workers[0].send_signal(signal.SIGCONT)


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_each_job_runs_as_itself_in_a_recreated_schema(project, url):
    server, _, schema = url.partition("?schema=")

    def drop():
        with suppress(psycopg.errors.DeadlockDetected), psycopg.connect(server) as admin:
            return admin.execute(f"DROP SCHEMA {schema} CASCADE")

    live_through(project, lambda: None, lambda: wait_for(drop))


def test_a_tenants_share_is_not_closed_on_what_was_seen_before_a_restore(local):
    shop = local.tasks(SHOP)
    shares, file = shop.app.store.shares, local.folder / "backup"

    def add(user):
        shop.welcome.using(tenant="acme").enqueue(user)
        return shares.least_served([kind_id(group) for group in shares.open_groups(1)], 1)

    add(1)
    local.sooner("backup", file)
    [seen] = add(2)
    local.sooner("restore", file, "--yes")
    add(3)
    shares.close({(seen.tenant, seen.group_id, seen.version): None}, now=1e12)
    local.drain()
    assert sorted(local.notes("ran")) == ["welcome 1", "welcome 3"]


def test_a_worker_that_wakes_after_it_was_pruned_takes_no_job_from_another(project):
    shop = project.tasks(SHOP)
    frozen, store = project.worker("--lease", 1), shop.app.store

    def freeze_and_prune():
        frozen.send_signal(signal.SIGSTOP)
        with closing(store.db.dedicated(1.0)) as db, suppress(StoreError):
            with db.session() as session:  # as pruning does, once `keep_for` has passed
                session.query("DELETE FROM sooner.worker_session")
            return True
        frozen.send_signal(signal.SIGCONT)  # it was caught holding a lock
        return False

    [first] = wait_for(store.workers.live)
    wait_for(freeze_and_prune)
    project.worker()
    job = shop.slow.enqueue("held")
    wait_for(lambda: project.notes("held"))
    frozen.send_signal(signal.SIGCONT)
    wait_for(lambda: len(store.workers.live()) == 2)
    assert first.id not in {worker.id for worker in store.workers.live()}
    assert shop.welcome.enqueue(1).result(60) == "welcomed"
    project.allow("held")
    assert (job.result(60), len(project.notes("held"))) == (1, 1)


@pytest.mark.timeout(1800)
def test_a_healthy_worker_keeps_its_lease_through_a_large_fan_out_and_a_large_fold(project):
    shop = project.tasks(SHOP)
    store = shop.app.store
    parent = shop.slow.enqueue("parent")
    shop.welcome.using(after=[parent], queue="unserved").enqueue_many([(n,) for n in range(SIZE)])
    shop.slow.using(coalesce="key").enqueue_many([("fold",)] * SIZE)
    bystander = shop.slow.enqueue("bystander")
    for _ in range(2):
        project.worker("--lease", 2, "--queue", "default")
    wait_for(lambda: all(map(project.notes, ["parent", "fold", "bystander"])), 600)

    project.allow("parent")
    project.allow("fold")
    wait_for(lambda: not store.jobs.count(Selection(states=("blocked",))), 900, every=0.25)
    project.allow("bystander")
    assert (parent.result(60), bystander.result(60)) == (1, 1)
    assert [len(project.notes(name)) for name in ("parent", "fold", "bystander")] == [1, 1, 1]
    counts = store.jobs.counts()
    assert (counts["ready"], counts["succeeded"]) == (SIZE, SIZE + 2)


def test_forgotten_kinds_leave_nothing_to_scan_and_lower_no_total(project, monkeypatch):
    shop = project.tasks(SHOP)
    store = shop.app.store
    for labels in (range(15), range(15, 20)):
        for n in labels:
            shop.welcome.using(label=str(n)).enqueue(n)
        project.drain()
    assert len(store.estimates.load()) == 20
    monkeypatch.setattr("sooner.store.fleet.estimates.MAX_HISTORIES", 5)
    list(store.maintenance.prune(Retention(jobs=0)))
    assert len(store.estimates.load()) == 5
    assert not store.claims.heads()
    assert store.estimates.totals("succeeded") == {"shop.welcome": 20}


def test_a_worker_registers_its_tasks_and_hooks_again_after_a_restore(local):
    shop = local.tasks("""
        @app.task(name="bill", queue="money", retries=0)
        def bill(): raise OSError

        @app.on_failure
        def alert(job): note("alerts", job.queue)
    """)
    store, file = shop.app.store, local.folder / "backup"
    assert not store.workers.live()
    local.sooner("backup", file)
    local.worker("--lease", 2)
    wait_for(store.workers.live)
    local.sooner("restore", file, "--yes")
    wait_for(store.workers.live)
    with closing(App(local.url)) as producer:
        producer.remote("bill").enqueue()
    assert wait_for(lambda: local.notes("alerts")) == ["money"]
