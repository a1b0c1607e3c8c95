"""Workloads that try to break the promise, and a measure of how near they come."""

import heapq
import random
from typing import NamedTuple

from sooner.core.kinds import Kind
from sooner.scheduling.policies import Settings
from sooner.traces.simulation.simulator import simulate


class Job(NamedTuple):
    arrival: float
    duration: float
    kind: Kind


def kind(task, priority=0, **rest):
    return Kind("default", priority, task, **rest)


def run(jobs, slots, policy="learned", workers=1, tenant_weights=None, **settings):
    arrivals, durations, kinds = zip(*jobs, strict=True)
    chosen = Settings(policy, **settings)
    return simulate(
        arrivals, durations, kinds, slots, chosen, workers=workers, weights=tenant_weights
    )


def fifo_starts(jobs, slots):
    free, starts = [jobs[0].arrival] * slots, []
    for job in jobs:
        starts.append(max(job.arrival, free[0]))
        heapq.heapreplace(free, starts[-1] + job.duration)
    return starts


def excess(jobs, starts, slots):
    """The most that any job waits past twice its FIFO wait, in longest runs."""
    both = zip(jobs, starts, fifo_starts(jobs, slots), strict=True)
    worst = max(start - job.arrival - 2 * (fifo - job.arrival) for job, start, fifo in both)
    return worst / max(job.duration for job in jobs)


def proved_excess(*workers):
    """The bound of docs/scheduler.md, for workers with these numbers of slots."""
    slots, odd = sum(workers), sum(count % 2 for count in workers)
    return (4 * (slots - 1) + 2 * odd * (slots % 2)) / slots


def misleading(seed, slots, episodes=8):
    """Bursts and floods whose kinds swap costs, so that estimates are mostly wrong."""
    rng = random.Random(seed)
    kinds = [kind(f"task{n}") for n in range(rng.randint(2, 6))]
    jobs, now = [], 0.0
    for _ in range(episodes):
        costs = {k: rng.choice([0.0, 0.01, 0.03, 0.1, 0.5, 1.0]) for k in kinds}
        active = rng.sample(kinds, rng.randint(1, len(kinds)))
        load, jitter = rng.choice([0.5, 1, 1.5, 3, float("inf")]), rng.choice([0, 0.5])
        for _ in range(rng.randint(1, 30 + 6 * slots)):
            chosen = rng.choice(kinds if rng.random() < 0.05 else active)
            jobs.append(Job(now, costs[chosen] * (1 - jitter * rng.random()), chosen))
            now += jobs[-1].duration / (slots * load)
        now += rng.choice([0, 0, rng.random(), 3])
    return jobs


def falling_behind(slots, rounds):
    """A workload built to need more than two runs. The longest run is 1 s.

    In each round the long jobs, which FIFO would run beside short ones, are left until last and
    run beside idle slots. So the backlog grows past FIFO's, until a flood doubles the difference.
    """
    short, bulk, long = kind("short"), kind("bulk"), kind("long")
    jobs = [Job(0, 0.05, short), Job(0, 0.1, bulk), Job(0, 1, long)]
    now = 2.0
    for _ in range(rounds):
        batch = [Job(now, 0.1, bulk)] * 15 * slots + [Job(now, 1, long)] * (slots - 1)
        batch += [Job(now, 0.05, short)] * 30
        jobs += batch
        now += sum(job.duration for job in batch) / slots
    jobs += [Job(now, 0.1, bulk)] * 30 * slots
    jobs += [Job(now + 1, 1, long)] * slots + [Job(now + 1, 0.05, short)] * 150 * slots
    return jobs
