"""The promise holds through the real store, dispatcher and slot allocator, on a virtual clock."""

import heapq
import math
import random
import time
from collections import deque
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from sooner.core.attempts import Outcome, unstarted
from sooner.core.kinds import Kind
from sooner.core.records import NewJob, WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.scheduling.planner import HORIZON, RELEASE_AFTER
from sooner.scheduling.policies import Settings
from sooner.store import open_store
from sooner.store.engines.notifications import Notification
from sooner.worker.child.channel import ChildSetup, Ended
from sooner.worker.config import WorkerConfig
from sooner.worker.process import Child
from sooner.worker.slot_allocator import SlotAllocator

DISPATCH = 2 * HORIZON + RELEASE_AFTER
EPOCH = 1000.0


def workload(rng, slots):
    """Bursts of kinds whose run times keep changing, so that estimates are wrong."""
    scales = [2e-5, 3e-4, 1.5e-3, 0.01, 0.04]
    typical = [rng.choice(scales) for _ in range(rng.randint(2, 6))]
    load, now, jobs = rng.uniform(0.8, 2), EPOCH, []
    while len(jobs) < 500:
        kind = rng.randrange(len(typical))
        if rng.random() < 0.2:
            typical[kind] = rng.choice(scales)
        runs = [typical[kind] * rng.uniform(0.5, 1.5) for _ in range(rng.choice([1, 1, 5, 40]))]
        jobs += [(now, kind, run) for run in runs]
        now += rng.expovariate(load * slots / sum(runs))
    return jobs


def fifo_waits(jobs, slots):
    free, waits = [0.0] * slots, []
    for arrival, _, run in jobs:
        start = max(arrival, free[0])
        heapq.heapreplace(free, start + run)
        waits.append(start - arrival)
    return waits


class VirtualWorker:
    """Only the child's slots are imitated: they start jobs in order, and hand the rest back."""

    def __init__(self, store, jobs, slots, clock):
        self.store, self.jobs, self.slots, self.clock = store, jobs, slots, clock
        self.dispatcher = Dispatcher(
            store, WorkerSpec("w", slots=slots), Settings(), lease=1e6, clock=clock.time
        )
        self.dispatcher.refresh()
        self.child = Child(ChildSetup("", None, [], [], "text"), {}, WorkerConfig(), 0, EPOCH)
        self.child.state = "serving"
        self.held, self.running, self.starts, self.most_held = deque(), [], {}, 0

    def run(self):
        arrivals = deque(enumerate(self.jobs))
        while len(self.starts) < len(self.jobs):
            now = self.clock.now = min(
                arrivals[0][1][0] if arrivals else math.inf,
                self.running[0][0] if self.running else math.inf,
                self.held[0][0] if self.held else math.inf,
            )
            assert now < math.inf, "jobs were left waiting beside free slots"
            while arrivals and arrivals[0][1][0] <= now:
                self.enqueue(*arrivals.popleft())
            self.report(now)
            while self.claim(now):
                self.start(now)
        return [self.starts[row] - job[0] for row, job in enumerate(self.jobs)]

    def enqueue(self, row, job):
        kind = Kind("default", 0, f"task{job[1]}")
        self.store.enqueue([NewJob(str(row), kind, "{}")])
        self.dispatcher._on_notify(Notification({kind: job[0]}))

    def report(self, now):
        outcomes = []
        while self.running and self.running[0][0] <= now:
            end, seq, token, start = heapq.heappop(self.running)
            outcomes.append(Outcome(seq, token, "succeeded", start, end))
        self.start(now)
        if self.held and self.held[0][0] <= now:
            outcomes += [unstarted(claim.seq, claim.token) for _, claim in self.held]
            self.held.clear()
        self.child.channel.receive = lambda: [Ended(outcomes)]
        self.dispatcher.report(self.child.receive(now))
        self.dispatcher.settle()

    def claim(self, now):
        allocator = SlotAllocator([self.child], self.slots, math.inf, now)
        batches = self.dispatcher.claim(allocator.capacity())
        shares = allocator.allocate(batches, lambda kind: False, None, now)
        assert None not in shares
        self.held += [(now + RELEASE_AFTER, c) for _, claims in shares[self.child] for c in claims]
        self.most_held = max(self.most_held, len(self.held))
        return batches

    def start(self, now):
        while self.held and len(self.running) < self.slots:
            _, claim = self.held.popleft()
            self.starts[int(claim.id)] = now
            end = now + self.jobs[int(claim.id)][2]
            heapq.heappush(self.running, (end, claim.seq, claim.token, now))


@pytest.mark.parametrize("seed", range(12))
def test_no_job_waits_past_the_bound_however_the_dispatcher_batches(seed, sqlite_url, monkeypatch):
    clock = SimpleNamespace(now=EPOCH, time=lambda: clock.now, monotonic=time.monotonic)
    monkeypatch.setattr("sooner.store.engines.sqlite.engine.time", clock)
    monkeypatch.setattr("sooner.worker.os_process.subprocess", Mock())
    rng = random.Random(seed)
    slots = rng.choice([1, 2, 4])
    jobs = workload(rng, slots)
    with closing(open_store(sqlite_url)) as store:
        worker = VirtualWorker(store, jobs, slots, clock)
        with closing(worker.child.process):
            waits = worker.run()
    slack = 2 * max(run for _, _, run in jobs) + DISPATCH
    assert (
        max(wait - 2 * fifo for wait, fifo in zip(waits, fifo_waits(jobs, slots), strict=True))
        <= slack
    )
    assert worker.most_held > slots, "the workload should make the dispatcher batch"
