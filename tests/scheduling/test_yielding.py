"""Jobs that give way at checkpoints."""

import random

import numpy as np
import pytest

from sooner.errors import InvalidInput
from sooner.scheduling.policies import Settings
from sooner.traces.simulation.simulator import simulate
from sooner.traces.simulation.steps import StepDurations
from tests.scheduling.workloads import Job, fifo_starts, kind, misleading, proved_excess


class CountedSteps(StepDurations):
    def __init__(self, durations, lengths):
        super().__init__(durations, lengths)
        self.yields = np.zeros(len(durations), int)

    def begin(self, row, now):
        self.yields[row] += row in self.yielded_at
        return super().begin(row, now)


def waits_and_yields(jobs, lengths, slots, workers=1):
    """Each job's waits added up, and how often it gave way."""
    arrivals, durations, kinds = zip(*jobs, strict=True)
    steps = CountedSteps(durations, lengths)
    starts = simulate(arrivals, durations, kinds, slots, Settings(), workers=workers, steps=steps)
    return np.array(starts) - arrivals + steps.paused, steps.yields


@pytest.mark.parametrize(("slots", "workers"), [(1, 1), (4, 1), (4, 4), (5, 5)])
@pytest.mark.parametrize("mail", [kind("mail"), kind("mail", 1), kind("mail", tenant="other")])
def test_short_jobs_wait_for_a_step_and_not_for_a_whole_job(slots, workers, mail):
    rng = random.Random(slots)
    long = [Job(n * 0.13, 30, kind("report")) for n in range(3 * slots)]
    short = [Job(at, 0.05, mail) for at in sorted(rng.uniform(2, 85) for _ in range(150))]
    jobs = [Job(-1, 0.05, mail), *long, *short]
    waits, yields = waits_and_yields(jobs, [0.5] * len(jobs), slots, workers)
    assert waits[-len(short) :].max() < 1
    assert (
        waits[1 : 1 + slots].mean() <= 150 * 0.05 / slots
    )  # what the short jobs' own runs explain
    assert yields.sum() <= len(short)


def test_job_does_not_give_way_to_its_like():
    jobs = [Job(-100, 20, kind("b")), Job(0, 30, kind("a")), Job(1, 20, kind("b"))]
    waits, yields = waits_and_yields([*jobs, Job(2, 30, kind("a"))], [0.5] * 4, 1)
    assert (list(waits[:3]), yields.sum()) == ([0, 0, 29], 0)


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_flood_of_short_jobs_does_not_starve_a_job_that_gives_way(slots):
    jobs = [Job(0, 10, kind("report"))] * slots + [Job(0.1, 0.05, kind("mail"))] * 2000 * slots
    waits, yields = waits_and_yields(jobs, [0.5] * slots + [0] * 2000 * slots, slots)
    assert yields.any()
    assert waits[:slots].max() <= 20  # the flood takes 100 s


@pytest.mark.parametrize("workers", [[1], [2], [3], [8], [1, 1, 1], [2, 2]])
def test_promise_holds_with_four_more_runs_for_each_time_that_a_job_gives_way(workers):
    slots, yielded = sum(workers), False
    for seed in range(10):
        rng, jobs = random.Random(seed), misleading(seed, slots, episodes=4)
        lengths = [rng.choice([0, 0.05, 0.3]) for _ in jobs]
        waits, yields = waits_and_yields(jobs, lengths, slots, workers)
        fifo = np.array(fifo_starts(jobs, slots)) - [job.arrival for job in jobs]
        runs = (proved_excess(*workers) + 4 * yields) * max(job.duration for job in jobs)
        assert (waits <= 2 * fifo + runs + 1e-6).all(), seed
        yielded |= yields.any()
    assert yielded


def test_steps_too_fine_to_simulate_are_refused():
    with pytest.raises(InvalidInput, match="steps' unit"):
        StepDurations([3600], [1e-6])
