"""The promise, and what `learned` gains under it."""

import random
from statistics import fmean

import pytest

from tests.scheduling.workloads import (
    Job,
    excess,
    falling_behind,
    fifo_starts,
    kind,
    misleading,
    proved_excess,
    run,
)


@pytest.mark.parametrize("slots", [1, 2, 3, 4, 5, 8, 17, 64])
def test_wrong_estimates_cost_no_job_more_than_twice_its_fifo_wait_and_two_runs(slots):
    for seed in range(300 // (slots + 4)):
        jobs = misleading(seed, slots)
        assert excess(jobs, run(jobs, slots), slots) <= min(2, proved_excess(slots)) + 1e-9, seed


@pytest.mark.parametrize("workers", [(1, 1), (2, 2), (1, 1, 1, 1, 1), (4, 3, 1), (4, 4, 1)])
def test_several_workers_keep_the_promise_together(workers):
    slots, overtaken = sum(workers), False
    for seed in range(10):
        jobs = misleading(seed, slots)
        starts = run(jobs, slots, workers=workers)
        assert excess(jobs, starts, slots) <= proved_excess(*workers) + 1e-9, seed
        overtaken |= starts != sorted(starts)
    assert overtaken


@pytest.mark.parametrize("workers", [[1], [2], [3], [4], [7], [1] * 3, [1] * 6, [3, 3], [4, 2, 1]])
def test_younger_jobs_get_at_most_half_of_the_slot_time_that_a_job_waits_through(workers):
    slots = sum(workers)
    odd = slots % 2 * sum(count % 2 for count in workers)
    for seed in range(10):
        jobs = misleading(seed, slots, episodes=4)
        starts, longest = run(jobs, slots, workers=workers), max(job.duration for job in jobs)
        for row, (job, start) in enumerate(zip(jobs, starts, strict=True)):
            younger = sum(
                min(other.duration, start - other_start)
                for other, other_start in zip(jobs[row + 1 :], starts[row + 1 :], strict=True)
                if other_start < start
            )
            allowed = slots * (start - job.arrival) / 2 + odd * longest
            assert younger <= allowed + 1e-9, (seed, row)


def test_falling_behind_fifo_needs_more_than_two_runs_but_stays_within_the_proof():
    jobs = falling_behind(slots=8, rounds=24)
    assert 2 < excess(jobs, run(jobs, 8), 8) <= proved_excess(8)


@pytest.mark.parametrize("slots", [1, 3, 4])
def test_short_jobs_pass_a_backlog_of_long_ones(slots):
    rng = random.Random(slots)
    costs = {kind("email"): 0.01, kind("export"): 1.0}
    picks = rng.choices(list(costs), weights=[20, 1], k=3000)
    jobs = [Job(n * 0.04 / slots, costs[k] * rng.uniform(0.5, 1.5), k) for n, k in enumerate(picks)]

    def mean_wait(starts):
        return fmean(start - job.arrival for job, start in zip(jobs, starts, strict=True))

    assert mean_wait(run(jobs, slots)) < 0.2 * mean_wait(fifo_starts(jobs, slots))


def test_thirty_one_slot_workers_gain_as_much_as_one_worker_with_thirty_slots():
    rng = random.Random(0)
    sorts = rng.choices([(0.05, kind("short")), (2.0, kind("long"))], weights=[9, 1], k=2000)
    jobs = [Job(n * 0.245 / 90, *sort) for n, sort in enumerate(sorts)]  # three times capacity

    def mean_latency(starts):
        return fmean(s - job.arrival + job.duration for job, s in zip(jobs, starts, strict=True))

    one, many = (mean_latency(run(jobs, 30, workers=count)) for count in (1, 30))
    assert many < 1.1 * one < 0.35 * mean_latency(fifo_starts(jobs, 30))


def test_kinds_never_seen_twice_run_in_fifo_order():
    rng = random.Random(0)
    jobs = [Job(n * 0.2, rng.expovariate(1), kind(f"task{n}")) for n in range(2000)]
    assert run(jobs, 4) == fifo_starts(jobs, 4)
