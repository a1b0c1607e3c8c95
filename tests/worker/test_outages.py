"""Long jobs run on through an outage, and a worker that is known to be dead is not waited for."""

import os
import signal
import time
from contextlib import ExitStack, closing
from unittest.mock import Mock

import pytest

from sooner.core.attempts import Outcome
from sooner.core.kinds import Kind
from sooner.core.records import NewJob, WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.services.rescuer import Rescuer
from sooner.errors import StoreUnavailable
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store.fleet import lease_files
from sooner.store.fleet.lease_files import LeaseFile
from sooner.store.fleet.leases import MAX_LEASE
from tests.project import Project
from tests.proxy import Proxy
from tests.servers import free_port, wait_for
from tests.worker.test_leases import TASKS


class Owner:
    """A worker with a lease of 10 s, and a rescuer, on one virtual clock."""

    def __init__(self, store, monkeypatch):
        self.store, self.clock = store, Mock(return_value=0.0)
        monkeypatch.setattr("sooner.dispatch.services.rescuer.monotonic", self.clock)
        spec = WorkerSpec("worker", slots=2)
        self.dispatcher = Dispatcher(store, spec, Settings(), lease=10, clock=self.clock)
        self.dispatcher._session.keep_alive = lambda: None  # only `work_for` renews the lease
        self.rescuer = Rescuer(store, interval=1.0)

    def start(self, name):
        self.store.enqueue([NewJob(name, Kind("default", 0, "task"), "{}")])
        self.dispatcher.refresh()
        [batch] = self.dispatcher.claim(Capacity(1))
        return batch.claims[0]

    def work_for(self, seconds):
        for _ in range(seconds // 5):
            self.clock.return_value += 5
            self.dispatcher.tick()

    @property
    def lease_left(self):
        return self.dispatcher.lease_until - self.clock()

    def seconds_to_rescue(self):
        for seconds in range(1000):
            if self.rescuer.run():
                return seconds
            self.clock.return_value += 1
        pytest.fail("the jobs were never taken back")


@pytest.fixture
def owner(store, monkeypatch):
    owner = Owner(store, monkeypatch)
    with closing(owner.dispatcher):
        yield owner


@pytest.mark.parametrize(("work", "lease"), [(5, 10), (60, 60), (200, MAX_LEASE)])
def test_job_outlasts_a_silence_as_long_as_its_work_and_is_rescued_only_after(owner, work, lease):
    owner.start("job")
    owner.work_for(work)
    assert owner.lease_left == lease
    owner.clock.return_value += 1000  # The rescuer could not see the store either.
    assert lease < owner.seconds_to_rescue() <= 1.1 * lease + 1


def test_lease_shrinks_when_the_long_job_ends_even_if_the_store_does_not_answer(owner, monkeypatch):
    long = owner.start("long")
    owner.work_for(100)
    owner.start("young")
    owner.dispatcher.report([Outcome(*long.key, "succeeded", result="1")])
    owner.dispatcher.settle()
    renew = owner.store.workers.renew

    def renew_and_lose_the_reply(*arguments):
        renew(*arguments)
        raise StoreUnavailable("the connection dropped")

    monkeypatch.setattr(owner.store.workers, "renew", renew_and_lose_the_reply)
    with pytest.raises(StoreUnavailable):
        owner.work_for(5)
    assert owner.lease_left == 10
    assert 10 < owner.seconds_to_rescue() <= 12


def test_job_held_over_http_is_not_taken_back_until_its_consumer_could_renew(owner):
    owner.store.enqueue([NewJob("job", Kind("default", 0, "task"), "{}")])
    assert owner.rescuer.run() == 0
    owner.dispatcher.refresh()
    assert owner.dispatcher.claim(Capacity(1), lease=-1.0)  # It ran out during the outage.
    owner.clock.return_value += 90
    assert owner.seconds_to_rescue() == 90


def test_rescuer_looks_for_abandoned_jobs_only_if_some_job_is_running(owner, monkeypatch):
    monkeypatch.setattr(owner.store.leases, "rescue", rescue := Mock(return_value=0))
    owner.rescuer.run()
    assert not rescue.called
    owner.start("job")
    owner.rescuer.run()
    assert rescue.called


def test_late_renewal_keeps_the_length_of_the_lease(owner):
    owner.start("job")
    owner.work_for(60)
    [before] = owner.store.leases.in_use()[0]
    wait_for(lambda: owner.store.leases.renew(before.worker) and renewed(owner.store, before))
    assert owner.store.leases.in_use()[0][0].seconds == pytest.approx(60, abs=0.01)


def renewed(store, before):
    return store.leases.in_use()[0][0].renewals != before.renewals


def test_worker_whose_file_is_missing_may_be_on_another_machine_and_is_waited_for(owner):
    owner.start("job")
    [lease] = owner.store.leases.in_use()[0]
    LeaseFile(owner.store.db, lease.worker).path.unlink()
    assert owner.seconds_to_rescue() > 10


def test_killed_worker_is_not_waited_for(project):
    shop = project.tasks(TASKS)
    job, store = shop.work.enqueue(), shop.app.store
    worker = project.worker("--lease", 3600)
    wait_for(lambda: project.notes("runs"))
    [lease], rescuer = store.leases.in_use()[0], Rescuer(store, interval=1.0)
    assert rescuer.run() == 0
    worker.kill()
    worker.wait()
    assert (rescuer.run(), job.refresh().state) == (1, "ready")
    assert not (store.workers.live() or LeaseFile(store.db, lease.worker).path.exists())


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_only_old_files_of_dead_workers_are_swept_away(store):
    living, dead, just_dead = files = [LeaseFile(store.db, worker) for worker in (1, 2, 3)]
    living.lock()
    dead.path.touch()
    just_dead.path.touch()
    for file in (living, dead):
        os.utime(file.path, (0, 0))
    lease_files.remove_stale(store.db)
    assert [file.path.exists() for file in files] == [True, False, True]
    living.remove()


def test_long_job_runs_on_through_an_outage_and_a_pause_of_its_machine(
    tmp_path, postgres, postgres_url
):
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(postgres.port))
        project = stack.enter_context(closing(Project(tmp_path, postgres_url)))
        shop = project.tasks(TASKS)
        job, store = shop.work.enqueue(), shop.app.store
        worker = project.worker(
            "--lease", 2, "--url", postgres_url.replace(postgres.url, proxy.url)
        )
        wait_for(lambda: any(lease.seconds > 10 for lease in store.leases.in_use()[0]))
        rescuer = Rescuer(store, interval=0.4)

        def wait_out_two_short_leases():
            for _ in range(10):
                assert rescuer.run() == 0
                time.sleep(0.4)

        proxy.target = free_port()
        proxy.silence()
        wait_out_two_short_leases()
        [before], proxy.target = store.leases.in_use()[0], postgres.port
        wait_for(lambda: renewed(store, before))

        machine = [*worker.children(), worker]
        for process in machine:
            process.send_signal(signal.SIGSTOP)
        wait_out_two_short_leases()
        for process in reversed(machine):
            process.send_signal(signal.SIGCONT)
        project.allow("go")
        assert (job.result(60), len(project.notes("runs"))) == (1, 1)
