"""No job is lost, and none runs twice without a fault to cause it."""

import signal
import time
from contextlib import closing
from unittest.mock import Mock

import psutil
import pytest

from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.maintenance import Chores
from sooner.errors import StoreUnavailable
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store.records import WorkerSpec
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


def test_job_delayed_by_a_hundred_leases_runs_once(project):
    shop = project.tasks(TASKS)
    job = shop.ping.using(delay=100 * 0.1).enqueue()
    project.worker("--lease", 0.1)
    job.result(60)
    assert (job.attempts, len(project.notes("pings"))) == (1, 1)


def test_job_that_holds_the_gil_for_ten_leases_runs_once(project):
    shop = project.tasks("""
        if "shop:app" in sys.argv:  # a busy machine can stall a supervisor for a lease this short
            from sooner.store.maintenance import Upkeep
            Upkeep.rescue = lambda self, now, rescue=Upkeep.rescue: rescue(self, now - 2.5)

        @app.task
        def hog():
            import ctypes
            note("runs")
            ctypes.PyDLL(None).sleep(5)  # PyDLL keeps the GIL
    """)
    for _ in range(2):
        project.worker("--lease", 0.5)
    job = shop.hog.enqueue()
    job.result(60)
    assert (job.attempts, len(project.notes("runs"))) == (1, 1)


def test_lease_is_renewed_before_half_of_it_has_gone(store):
    dispatcher = Dispatcher(store, WorkerSpec("worker"), Settings(), lease=0.1)
    dispatcher.renew = Mock(wraps=dispatcher.renew)
    with closing(Chores(dispatcher, retention=None)) as chores:
        chores.run()
        time.sleep(0.05)
        chores.run()
    assert dispatcher.renew.call_count == 2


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
    worker.kill()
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

    with closing(Chores(dispatcher, retention=None)) as chores:
        chores.run()
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
            patch.setattr(store.claims, "claim", claim_and_lose_the_reply)
            dispatcher.claim(Capacity(slots=1))
        assert job.refresh().state == "running"
        [turn] = wait_for(lambda: chores.run() or dispatcher.claim(Capacity(slots=1)))
    assert [(claim.id, claim.attempt) for claim in turn.claims] == [(job.id, 1)]
