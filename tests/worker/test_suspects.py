"""A job that takes its whole worker down ends up alone, and no neighbour fails for it."""

from contextlib import closing
from unittest.mock import Mock

import pytest

from sooner.core.attempts import DRAIN_SECONDS, MAX_LOST, SUSPECT_LOSSES, Outcome
from sooner.core.kinds import Kind
from sooner.core.records import NewJob, Selection, WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.insight.why import why
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.waits import report
from tests.servers import wait_for


class Worker:
    """A dispatcher whose jobs end when the test says so."""

    def __init__(self, store, slots):
        self.clock, self.slots, self.running = Mock(return_value=0.0), slots, {}
        spec = WorkerSpec("worker", slots=slots)
        self.dispatcher = Dispatcher(store, spec, Settings(), lease=3600, clock=self.clock)

    def fill(self):
        self.dispatcher.refresh()
        batches = self.dispatcher.claim(Capacity(self.slots - len(self.running)))
        self.running |= {claim.id: claim.key for batch in batches for claim in batch.claims}
        return set(self.running)

    def finish(self, *names):
        keys = map(self.running.pop, names)
        self.dispatcher.report(Outcome(*key, "succeeded", 0, 1, result="1") for key in keys)
        self.dispatcher.settle()

    def close(self):
        self.dispatcher.close()


def enqueue(store, *names, losses=0):
    store.enqueue([NewJob(name, Kind("default", 0, "task"), "{}") for name in names])
    for name in names if losses else ():
        store.db.query("UPDATE sooner.job SET losses = :n WHERE id = :id", n=losses, id=name)


@pytest.mark.parametrize(("slots", "jobs"), [(8, 4), (64, 100)])
def test_only_the_job_that_kills_its_workers_fails_and_it_ends_alone(store, slots, jobs):
    enqueue(store, "first", "second", "poison", *(f"job {n}" for n in range(jobs - 3)))
    crowds = []
    while store.jobs.count(Selection(states=("ready",))):
        with closing(Worker(store, slots)) as worker:
            while (running := worker.fill()) and "poison" not in running:
                worker.finish(*running)
            crowds += [len(running)] * bool(running)
            store.leases.rescue([lease.worker for lease in store.leases.in_use()[0]], 0)
    assert [job.id for job in store.jobs.find(Selection(states=("failed",)), limit=9)] == ["poison"]
    assert store.jobs.counts()["succeeded"] == jobs - 1
    assert (len(crowds), crowds[0], crowds[4:]) == (MAX_LOST, min(slots, jobs), [1] * 6)


@pytest.fixture
def busy(store):
    """A worker that has claimed a suspect while it runs two other jobs."""
    enqueue(store, "short", "endless")
    with closing(Worker(store, 4)) as worker:
        worker.fill()
        enqueue(store, "suspect", losses=SUSPECT_LOSSES)
        enqueue(store, "later")
        assert worker.fill() == {"short", "endless"}
        assert [store.jobs.get(name).state for name in ("suspect", "later")] == ["running", "ready"]
        yield worker


def test_busy_worker_drains_for_a_suspect_and_fills_again_after_it(busy):
    busy.finish("short")
    assert busy.fill() == {"endless"}
    busy.finish("endless")
    assert busy.fill() == busy.fill() == {"suspect"}
    busy.finish("suspect")
    assert busy.fill() == {"later"}


def test_why_does_not_call_a_waiting_suspect_running(busy, store):
    told = str(why(store, "suspect"))
    assert "for 2 other jobs to end" in told and "running" not in told
    assert why(store, "suspect").forecast.start is None
    busy.finish("short", "endless")
    assert busy.fill() == {"suspect"}
    assert "It has been running for" in why(store, "suspect").summary


def test_report_names_the_wait_beside_slots_that_are_kept_empty_for_a_suspect(busy, store):
    busy.fill()
    busy.dispatcher.tick()
    [row] = report(store, floor=0).by_task
    assert row.causes["suspect"] > 0


def test_suspect_does_not_wait_for_ever_behind_an_endless_job(busy):
    busy.finish("short")
    busy.clock.return_value += DRAIN_SECONDS
    assert busy.fill() == busy.fill() == {"endless", "suspect"}


def test_waiting_suspect_goes_back_unstarted_when_its_worker_stops(busy, store):
    assert busy.dispatcher.unsettled
    busy.dispatcher.tick(stopping=True)
    busy.dispatcher.settle()
    job = store.jobs.get("suspect")
    assert (job.state, job.attempt, busy.dispatcher.unsettled) == ("ready", 0, False)


def test_waiting_suspect_that_is_cancelled_never_starts(busy, store):
    store.control.cancel(Selection(ids=("suspect",)))
    wait_for(busy.dispatcher.tick)
    busy.dispatcher.tick()
    assert busy.fill() == {"short", "endless", "later"}
    assert store.jobs.get("suspect").state == "cancelled"


def test_waiting_suspect_does_not_start_once_its_queue_is_paused(busy, store):
    store.control.pause("queue", "default")
    busy.dispatcher.refresh()
    busy.dispatcher.tick()
    busy.finish("short", "endless")
    assert busy.fill() == set()
    job = store.jobs.get("suspect")
    assert (job.state, job.attempt) == ("ready", 0)


def test_paused_flow_resumes_while_a_suspect_waits_for_it_to_end(busy):
    busy.dispatcher.set_paused([busy.running["short"]])
    assert busy.fill() == {"short", "endless"}
    assert not busy.dispatcher.paused


def test_job_that_kills_a_real_worker_fails_and_its_neighbours_do_not(local):
    shop = local.tasks("""
        @app.task(retries=0)
        def work(poison: bool):
            if poison:
                os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600 if poison else 0.2)
    """)
    jobs = shop.work.enqueue_many([(False,), (True,), (False,), (False,)])
    # Each is three losses from failing, which saves starting seven workers.
    shop.app.store.db.query("UPDATE sooner.job SET losses = :n", n=MAX_LOST - 3)
    assert [local.worker("--burst").wait(60) for _ in range(4)] == [-9, -9, -9, 0]
    assert [job.refresh().state for job in jobs] == ["succeeded", "failed", *["succeeded"] * 2]
    assert "has been lost with 7 workers, so it runs alone" in local.workers[0].log
