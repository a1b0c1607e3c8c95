"""Tenants share slot time by weight, on one worker and on many."""

import random
from itertools import combinations

import numpy as np
import pytest
from pytest import approx

from sooner.scheduling import tenants as module
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policies import LIVE_POLICIES, Settings, make_policy
from sooner.scheduling.policy import Run
from tests.scheduling.workloads import Job, kind, misleading, run


def of(tenant, task="job", **rest):
    return kind(task, tenant=tenant, **rest)


def slot_time(jobs, starts, tenant, times):
    """The slot time that a tenant has had by each of these times."""
    own = [
        (s, job.duration) for job, s in zip(jobs, starts, strict=True) if job.kind.tenant == tenant
    ]
    begins, durations = np.array(own).T
    return np.clip(np.asarray(times, float)[:, None] - begins, 0, durations).sum(axis=1)


def widest_gap(jobs, starts, weights):
    """The most that one tenant falls behind another, in virtual time, while both wait."""
    times = np.unique([(j.arrival, s, s + j.duration) for j, s in zip(jobs, starts, strict=True)])
    served, waits = {}, {}
    for tenant in {job.kind.tenant for job in jobs}:
        served[tenant] = slot_time(jobs, starts, tenant, times) / weights[tenant]
        own = [(j.arrival, s) for j, s in zip(jobs, starts, strict=True) if j.kind.tenant == tenant]
        since, until = np.array(own).T
        waits[tenant] = ((since < times[:, None]) & (times[:, None] < until)).any(axis=1)
    widest = 0.0
    for one, other in combinations(served, 2):
        both = np.flatnonzero(waits[one] & waits[other])
        for spell in np.split(both, np.flatnonzero(np.diff(both) > 1) + 1):
            if len(spell):
                widest = max(widest, np.ptp((served[one] - served[other])[spell]))
    return widest


@pytest.mark.parametrize("workers", [[1], [2], [5], [1, 1], [1] * 5, [3, 2]])
def test_no_waiting_tenant_falls_further_behind_than_the_bound_however_wrong_the_estimates(workers):
    slots = sum(workers)
    for seed in range(8):
        rng = random.Random(seed)
        weights = {name: rng.choice([1, 1, 3]) for name in ["", "a", "b", "c"][: 2 + seed % 3]}
        owners = {f"task{n}": rng.choice(list(weights)) for n in range(6)}
        jobs = [
            job._replace(kind=job.kind._replace(tenant=owners[job.kind.task]))
            for job in misleading(seed, slots, episodes=4)
        ]
        # Backlogs that last, so that any bias would add up past the bound.
        for name in weights:
            cost = rng.choice([0.2, 1.0])
            jobs += [Job(jobs[-1].arrival, cost, of(name, "task0"))] * int(20 * slots / cost)
        scale = rng.choice([1, 30])  # long runs are charged while they run, short ones at their end
        jobs = [Job(job.arrival * scale, job.duration * scale, job.kind) for job in jobs]
        starts = run(jobs, slots, workers=workers, tenant_weights=weights)
        bound = 4 * slots * max(job.duration for job in jobs) / min(weights.values())
        assert widest_gap(jobs, starts, weights) <= bound, seed


def test_estimate_from_a_history_that_no_longer_holds_starves_nobody():
    estimator = Estimator()
    policy = make_policy(Settings(), estimator)
    for tenant, seconds in ("a", 86400.0), ("b", 1.0), ("c", 1.0):
        estimator.learn(of(tenant), [seconds])
        policy.set_head(of(tenant), 0)
    picks = []
    for now in range(30):
        picks.append(policy.pick(now))
        policy.take(picks[-1], 1, 0, now)
        policy.started(job := Run(picks[-1], 0, now))
        policy.stopped(job, now + 1, 1)
    assert picks.count(of("a")) >= 9


@pytest.mark.parametrize("policy", LIVE_POLICIES)
@pytest.mark.parametrize("workers", [1, 4])
def test_tenants_with_short_and_long_jobs_get_slot_time_by_weight(policy, workers):
    jobs = [Job(0, 0.05, of("quick"))] * 800 + [Job(0, 1, of("slow"))] * 130
    starts = run(jobs, 4, policy, workers, {"slow": 3})
    shares = [slot_time(jobs, starts, name, [35])[0] / 140 for name in ("quick", "slow")]
    assert shares == approx([0.25, 0.75], abs=0.025)


@pytest.mark.parametrize(("slots", "workers"), [(1, 1), (12, 1), (12, 12)])
@pytest.mark.parametrize("seconds", [0.001, 0.01, 1.0])
def test_job_behind_another_tenants_backlog_takes_one_of_the_next_free_slots(
    slots, workers, seconds
):
    warm_up = [Job(-10, seconds, of("other", "report"))] * slots
    bulk = [Job(n * 1e-6, 0.01 + n % 7 * 1e-4, of("bulk")) for n in range(100 * slots)]
    late = [Job(0.3, seconds, of("other", "report")), Job(0.3, 0.01, of("new", "new"))]
    starts = run(warm_up + bulk + late, slots, workers=workers)
    assert sum(0.3 <= start < max(starts[-2:]) for start in starts) <= 3


@pytest.mark.parametrize("workers", [1, 2])
def test_tenant_banks_nothing_while_it_is_idle(workers):
    jobs = [Job(0, 1, of("late"))] + [Job(0, 1, of("busy"))] * 400 + [Job(100, 1, of("late"))] * 50
    assert sum(start < 120 for start in run(jobs, 2, workers=workers)[401:]) == approx(20, abs=2)


def test_lane_comes_before_tenant():
    jobs = [Job(0, 1, of("busy", priority=1))] * 50 + [Job(0, 1, of("quiet"))]
    assert run(jobs, 1, lane_share=0)[-1] == 50


@pytest.mark.parametrize("slots", [1, 3, 4])
def test_a_lone_tenant_is_scheduled_as_if_it_had_no_name(slots):
    jobs = misleading(slots, slots)
    named = [job._replace(kind=job.kind._replace(tenant="acme")) for job in jobs]
    assert run(named, slots) == run(jobs, slots)


@pytest.mark.parametrize("workers", [1, 4])
def test_flood_of_a_tenants_short_jobs_does_not_starve_its_own_long_one(workers):
    rivals = [Job(0, 0.1, of(f"t{n}")) for n in range(30) for _ in range(60)]
    short, long = of("acme", "short"), of("acme", "long")
    jobs = [Job(-9, 0.5, long), Job(-9, 0.1, short), *rivals, Job(1, 0.5, long)]
    starts = run(jobs + [Job(2, 0.1, short)] * 200, 4, workers=workers)
    assert sum(start < starts[len(jobs) - 1] for start in starts[len(jobs) :]) <= 30


def test_new_tenant_borrows_the_same_label_and_size_before_the_whole_task():
    estimator = Estimator()
    estimator.learn(of("a", label="pdf", size_bin=3), [8.0])
    estimator.learn(of("a", label="png", size_bin=3), [2.0])
    assert estimator.estimate(of("b", label="pdf", size_bin=3), 0) == 8
    assert estimator.estimate(of("b", label="gif"), 0) == 5
    estimator.learn(of("b", label="pdf", size_bin=3), [1.0])
    assert estimator.estimate(of("b", label="pdf", size_bin=3), 0) == approx(1)


def test_running_job_is_charged_as_it_runs_and_only_once():
    policy = make_policy(Settings(), Estimator())
    policy.set_account(0, "a", weight=2, virtual_time=100)
    policy.started(job := Run(of("a"), 0, 10))
    assert [policy.charges(now) for now in (10.5, 12.5, 12.6)] == [{}, {(0, "a"): 2}, {}]
    policy.stopped(job, 13.5, 3.25)
    assert policy.charges(14) == {(0, "a"): 1.25}


def test_job_that_ran_before_the_first_tenant_came_is_charged_to_the_unnamed_one():
    policy = make_policy(Settings(), Estimator())
    policy.started(job := Run(of(""), 0, 0))
    policy.set_account(0, "", weight=1, virtual_time=0)
    policy.stopped(job, 5, 5)
    assert policy.charges(5) == {(0, ""): 5}


def test_tenant_with_jobs_on_other_workers_lets_an_equal_one_go_first():
    estimator = Estimator()
    policy = make_policy(Settings(), estimator)
    for tenant in "ab":
        policy.set_account(0, tenant, weight=1, virtual_time=0)
        policy.set_head(of(tenant), 0)
    for elsewhere, expected in "ab", "ba":
        policy.set_others([Run(of(elsewhere), 0, 0.5)], 1)
        assert policy.pick(1) == of(expected)


def test_tiny_jobs_of_several_tenants_are_taken_in_strings():
    estimator = Estimator()
    policy = make_policy(Settings(), estimator)
    for tenant in "ab":
        estimator.learn(of(tenant), [1e-5])
        policy.set_head(of(tenant), 0)
    first = policy.pick(9)
    assert policy.reach(first) >= 9
    policy.take(first, 200, 1, 9)
    assert policy.pick(9) not in (first, None)


def test_idle_tenants_are_forgotten(monkeypatch):
    monkeypatch.setattr(module, "MAX_IDLE", 10)
    policy = make_policy(Settings(), Estimator())
    policy.set_head(of("waits"), 0)
    for n in range(100):
        policy.set_head(of(f"t{n}"), n)
        policy.set_head(of(f"t{n}"), None)
    assert len(policy._lanes[0].policy._accounts) == 11
    assert policy.pick(100) == of("waits")
