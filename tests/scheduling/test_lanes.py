"""Priorities, and the share that keeps lower lanes moving."""

import random

import pytest
from pytest import approx

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policies import Settings, make_policy
from sooner.scheduling.policy import Run
from tests.scheduling.workloads import Job, kind, run


def shares(costs, slots, horizon, seed=0, **settings):
    """Each lane's part of the slot time up to `horizon`, when none of them runs dry."""
    rng = random.Random(seed)
    jobs = [
        Job(0, cost * rng.uniform(0.5, 1.5), kind(f"task{priority}", priority))
        for priority, cost in costs.items()
        for _ in range(int(1.2 * horizon * slots / cost))
    ]
    used = dict.fromkeys(costs, 0.0)
    for job, start in zip(jobs, run(jobs, slots, **settings), strict=True):
        used[job.kind.priority] += max(0, min(job.duration, horizon - start))
    return [seconds / (horizon * slots) for seconds in used.values()]


@pytest.mark.parametrize("seed", range(12))
def test_lower_lane_gets_its_share_of_slot_time_whatever_its_jobs_cost(seed):
    rng = random.Random(seed)
    slots, share = rng.choice([1, 2, 5, 16]), rng.choice([0.05, 0.1, 0.3])
    costs = {10: rng.choice([0.3, 3]), 0: rng.choice([0.3, 3])}
    _, low = shares(costs, slots, 60 + 600 / slots, seed, lane_share=share)
    assert low == approx(share, abs=0.015)


@pytest.mark.parametrize("workers", [2, 5, 10])
@pytest.mark.parametrize("share", [0.1, 0.25])
def test_lower_lane_gets_its_share_across_several_workers(workers, share):
    _, low = shares({10: 0.5, 0: 2}, 10, 150, lane_share=share, workers=workers)
    assert low == approx(share, abs=0.02)


def test_each_of_several_lower_lanes_gets_the_share():
    assert shares({5: 1, 0: 2, -5: 0.5, -9: 1}, 2, 400) == approx([0.7, 0.1, 0.1, 0.1], abs=0.01)


def test_many_lower_lanes_leave_the_highest_half():
    top, *rest = shares(dict.fromkeys(range(10, -1, -1), 1), 1, 300)
    assert top == approx(0.5, abs=0.04)
    assert min(rest) > 0.04


def test_share_of_zero_is_strict():
    assert shares({1: 1, 0: 1}, 3, 100, lane_share=0) == approx([1, 0])


@pytest.mark.parametrize("slots", [1, 4])
def test_urgent_job_behind_ten_thousand_others_starts_next(slots):
    urgent = kind("urgent", 10)
    jobs = [Job(0, 1, kind("bulk"))] * 10_000 + [Job(n * 50 + 0.5, 9, urgent) for n in range(20)]
    assert run(jobs, slots)[10_000:] == [n * 50 + 1 for n in range(20)]


def test_lane_banks_nothing_while_it_has_no_jobs():
    jobs = [Job(0, 1, kind("high", 1))] * 600 + [Job(500, 1, kind("low"))] * 50
    assert sum(start < 550 for start in run(jobs, 1)[600:]) in (5, 6)


def test_reserved_slot_is_not_given_to_background_jobs():
    policy = make_policy(Settings(), Estimator())
    low, normal = kind("low", -1), kind("normal")
    policy.set_head(low, 0)
    assert (policy.pick(1, background=False), policy.pick(1)) == (None, low)
    policy.set_head(normal, 1)
    policy.started(Run(normal, 0, 1))
    assert policy.pick(100, background=False) == normal
    assert policy.pick(100) == low


def test_share_holds_for_strings_of_tiny_jobs_reported_afterwards():
    estimator = Estimator()
    policy = make_policy(Settings(), estimator)
    counts = {kind("high", 1): 0, kind("low"): 0}
    for name in counts:
        estimator.learn(name, [0.001])
        policy.set_head(name, 0)
    for now in range(100):
        batch = []
        for _ in range(50):
            batch.append(policy.pick(now))
            policy.take(batch[-1], 1, 0, now)
        for name in counts:
            string = Run(name, 0, now + 0.5)
            policy.started(string)
            policy.stopped(string, now + 0.5, 0.001 * batch.count(name))
            counts[name] += batch.count(name)
    assert counts[kind("low")] == approx(500, rel=0.05)
