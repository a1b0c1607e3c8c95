"""How the dispatcher counts paused jobs, with the test in place of the processes and the clock."""

import time
from contextlib import closing

import pytest

from sooner.core.attempts import Outcome
from sooner.core.kinds import Kind
from sooner.core.records import NewJob, WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store.jobs.kinds import kind_id
from sooner.store.sharing.shares import group_of

LONG, SHORT = Kind("default", 0, "long"), Kind("default", 0, "short")


class Worker:
    def __init__(self, store, slots=1, reserve=0):
        self.store, self.slots, self.skipped = store, slots, 0.0
        self.keys, self.started_at = {}, {}
        spec = WorkerSpec("worker", slots=slots, reserve=reserve)
        self.dispatcher = Dispatcher(
            store, spec, Settings(), lease=36_000, clock=lambda: time.monotonic() + self.skipped
        )
        self.enqueue(SHORT, "first")
        self.fill()
        self.end("first", after=0.1)

    def close(self):
        self.dispatcher.close()

    def enqueue(self, kind, *ids):
        for id_ in ids:
            self.store.enqueue([NewJob(id_, kind, "{}")])
        self.dispatcher.refresh()

    def fill(self):
        """Name the jobs that start or resume in the free slots."""
        paused = {*self.dispatcher.paused}
        free = self.slots - len(self.keys) + len(paused)
        claims = [c for batch in self.dispatcher.claim(Capacity(free)) for c in batch.claims]
        for claim in claims:
            self.keys[claim.id], self.started_at[claim.id] = (claim.seq, claim.token), self.skipped
        self.dispatcher.settle()
        resumed = paused - {*self.dispatcher.paused}
        return [id_ for id_, key in self.keys.items() if key in resumed] + [c.id for c in claims]

    def asked(self, *ids):
        keys = self.dispatcher.to_give_way([self.keys[id_] for id_ in ids])
        return [id_ for id_ in ids if self.keys[id_] in keys]

    def pause(self, *ids):
        self.dispatcher.set_paused({self.keys[id_] for id_ in ids})

    def end(self, id_, after, paused=None):
        self.skipped += after
        start, end = (time.time() + at for at in (self.started_at[id_], self.skipped))
        self.dispatcher.report(
            [Outcome(*self.keys.pop(id_), "succeeded", start, end, paused=paused)]
        )
        self.dispatcher.settle()


@pytest.fixture
def worker(store):
    with closing(Worker(store)) as worker:
        yield worker


def lend(worker, long=LONG, short=SHORT):
    """A long job runs for 10 s, and then pauses for a short one."""
    worker.enqueue(long, "long")
    assert worker.fill() == ["long"]
    worker.skipped += 10
    worker.enqueue(long, "next long")
    worker.enqueue(short, "short")
    assert worker.asked("long") == ["long"]
    worker.pause("long")
    assert worker.fill() == ["short"]


def test_a_lent_slot_goes_to_the_short_job_and_then_back_to_the_lender(worker):
    lend(worker)
    worker.end("short", after=0.1)
    assert worker.fill() == ["long"]


def test_a_paused_job_resumes_though_its_queue_is_gated(worker):
    lend(worker)
    worker.end("short", after=0.1)
    assert worker.dispatcher.claim(Capacity(1), gated={"default"}) == []
    assert not worker.dispatcher.paused


def test_a_job_can_give_way_to_a_paused_one_whose_line_is_empty(worker):
    worker.enqueue(SHORT._replace(priority=1), "urgent")
    assert worker.fill() == ["urgent"]
    worker.enqueue(LONG, "long")
    worker.slots = 2
    assert worker.fill() == ["long"]
    worker.pause("urgent")
    worker.skipped += 10
    assert worker.asked("long") == ["long"]


def test_endless_short_jobs_do_not_starve_a_paused_job(worker):
    lend(worker)
    worker.enqueue(SHORT, *map(str, range(15)))
    running = "short"
    while running != "long":
        worker.end(running, after=1)
        [running] = worker.fill()
    assert worker.skipped < 23  # they are allowed one longest run, and there are 16 s of them


def test_a_pause_is_in_no_estimate_and_no_tenants_share(worker, store):
    long = LONG._replace(tenant="acme")
    lend(worker, long, SHORT._replace(tenant="other"))
    worker.end("short", after=1000)
    assert worker.fill() == ["long"]
    worker.end("long", after=5, paused=1000)
    worker.close()
    assert store.estimates.load()[long].mean == pytest.approx(15, abs=1)
    [share] = store.shares.least_served([kind_id(group_of(long))], 1)
    assert 14 < share.used < 100


def test_other_workers_do_not_count_a_paused_job_as_holding_a_slot(worker, store):
    def seen():
        return [run.kind for run in store.claims.running_elsewhere(-1, None)]

    lend(worker)
    assert seen() == [SHORT]
    worker.end("short", after=0.1)
    worker.fill()
    assert seen() == [LONG]


def test_a_job_that_went_on_without_a_slot_is_not_asked_again_until_another_ends(worker):
    urgent = SHORT._replace(priority=1)
    lend(worker, short=urgent)
    worker.enqueue(urgent, "another")
    worker.pause()
    worker.skipped += 1
    assert worker.asked("long") == []
    worker.end("short", after=0.1)
    worker.skipped += 10
    assert worker.asked("long") == ["long"]


def test_a_paused_background_job_does_not_resume_in_a_reserved_slot(store):
    background = LONG._replace(priority=-1)
    with closing(Worker(store, slots=2, reserve=1)) as worker:
        worker.enqueue(background, "a", "b")
        assert worker.fill() == ["a"]
        worker.pause("a")
        assert worker.fill() == ["a"]
        assert worker.fill() == []
