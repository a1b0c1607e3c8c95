"""No job is lost, and none runs twice without a fault to cause it."""

import signal
import time
from contextlib import closing
from unittest.mock import Mock

import psutil
import pytest

from sooner.core.kinds import Kind
from sooner.core.records import NewJob, WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.services.rescuer import Rescuer
from sooner.errors import StoreUnavailable
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from tests.servers import wait_for

TASKS = """
    @app.task(retries=0)
    def work() -> int:
        note("runs", os.getpid())
        if sooner.current_job().attempt == 1:
            until("go")
        return sooner.current_job().attempt

    @app.task
    def ping():
        note("pings")
"""


def gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_job_delayed_by_many_leases_runs_once(project):
    shop = project.tasks(TASKS)
    job = shop.ping.using(delay=3600).enqueue()
    worker = project.worker("--lease", 0.1)
    time.sleep(10 * 0.1)
    worker.terminate()  # The run itself gets a lease that a busy machine can keep.
    assert (worker.wait(30), job.refresh().state) == (0, "scheduled")
    job.reschedule(0)
    project.drain()
    assert (job.refresh().attempts, len(project.notes("pings"))) == (1, 1)


def test_job_that_holds_the_gil_for_many_leases_runs_once(project):
    shop = project.tasks("""
        @app.task
        def hog():
            import ctypes
            note("runs")
            ctypes.PyDLL(None).sleep(5)  # PyDLL keeps the GIL
    """)
    project.fleet(2, "--lease", 1)
    job = shop.hog.enqueue()
    job.result(60)
    assert (job.attempts, len(project.notes("runs"))) == (1, 1)


def test_lease_is_renewed_while_the_dispatcher_is_held_up(store):
    with closing(Dispatcher(store, WorkerSpec("worker", slots=1), Settings(), lease=1)) as stuck:
        store.enqueue([NewJob("job", Kind("default", 0, "task"), "{}")])
        stuck.tick()
        stuck.claim(Capacity(1))
        [first], until = store.leases.in_use()[0], stuck.lease_until
        wait_for(lambda: stuck.lease_until > until + 1)
        assert store.leases.in_use()[0] != [first]


def test_lease_counts_as_expired_only_once_it_has_been_watched_to(store, monkeypatch):
    clock = Mock(return_value=0.0)
    monkeypatch.setattr("sooner.dispatch.services.rescuer.monotonic", clock)
    store.enqueue([NewJob("job", Kind("default", 0, "task"), "{}")])
    owner = Dispatcher(store, WorkerSpec("worker", slots=1), Settings(), lease=10)
    owner.refresh()
    owner.claim(Capacity(1))
    rescuer = Rescuer(store, interval=1.0)

    def rescued_in(seconds, *, renewing_at=None):
        count = 0
        for _ in range(seconds):
            clock.return_value += 1
            if renewing_at is not None:
                with store.db.session() as session:
                    session.query(
                        "UPDATE sooner.worker_session SET seen_at = :at, lease_until = :at + 10",
                        at=time.time() + renewing_at,
                    )
            count += rescuer.run()
        return count

    assert rescued_in(15, renewing_at=-120) == 0  # as if the clock had since stepped forward
    assert rescued_in(1, renewing_at=120) == 0  # and back
    assert (rescued_in(10), rescued_in(2)) == (0, 1)


def test_job_runs_again_after_kill_9_and_its_process_is_no_orphan(project):
    shop = project.tasks(TASKS)
    job = shop.work.enqueue()
    worker = project.worker("--lease", 1)
    [pid] = wait_for(lambda: project.notes("runs"))
    worker.kill()
    wait_for(lambda: gone(pid))
    project.worker("--lease", 1)
    assert job.result(30) == 2


def test_default_settings_recover_from_kill_9(local):
    shop = local.tasks(TASKS)
    job = shop.work.enqueue()
    worker = local.worker()
    wait_for(lambda: local.notes("runs"))
    worker.destroy()
    with shop.app.store.db.session() as session:  # It died a minute ago, which halves the wait.
        session.query(
            "UPDATE sooner.worker_session"
            " SET seen_at = seen_at - 60, lease_until = lease_until - 60"
        )
    local.drain()
    assert job.result(0) == 2


def test_frozen_worker_loses_its_job_and_its_late_outcome_changes_nothing(project):
    shop = project.tasks(TASKS)
    job = shop.work.enqueue()
    frozen = project.worker("--lease", 1)
    wait_for(lambda: project.notes("runs"))
    with shop.app.store.db.transaction():  # so that it does not freeze with the lock in hand
        frozen.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    project.worker("--lease", 1)
    assert job.result(30) == 2
    project.allow("go")
    frozen.send_signal(signal.SIGCONT)
    wait_for(lambda: "after the lease" in frozen.log)
    assert shop.app.job(job.id).result() == 2


def test_claim_whose_reply_was_lost_is_not_stranded(project, monkeypatch):
    shop = project.tasks(TASKS)
    store, job = shop.app.store, shop.ping.enqueue()
    dispatcher = Dispatcher(store, WorkerSpec("worker"), Settings())
    claim = store.claims.claim

    def claim_and_lose_the_reply(order):
        claim(order)
        raise StoreUnavailable("the connection dropped")

    with closing(dispatcher):
        dispatcher.tick()
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
            patch.setattr(store.claims, "claim", claim_and_lose_the_reply)
            dispatcher.claim(Capacity(slots=1))
        assert job.refresh().state == "running"
        [batch] = wait_for(lambda: dispatcher.tick() or dispatcher.claim(Capacity(slots=1)))
    assert [(claim.id, claim.attempt) for claim in batch.claims] == [(job.id, 1)]
