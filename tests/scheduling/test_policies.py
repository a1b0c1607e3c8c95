"""Each policy's order, in the simulator and as a worker drives it."""

import math
import random

import pytest
from pytest import approx

from sooner.errors import InvalidInput
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.history import History
from sooner.scheduling.policies import LIVE_POLICIES, POLICIES, Settings, make_policy
from sooner.scheduling.policy import Run
from tests.scheduling.workloads import Job, fifo_starts, kind, misleading, run

SHORT, MIDDLE, LONG = kind("short"), kind("middle"), kind("long")
COSTS = {SHORT: 0.01, MIDDLE: 0.03, LONG: 0.09}


def trained(name):
    """A policy that knows `COSTS`, with the longest kind waiting the longest."""
    estimator = Estimator()
    policy = make_policy(Settings(name), estimator)
    for ready_at, k in enumerate([LONG, MIDDLE, SHORT]):
        estimator.learn(k, [COSTS[k]])
        policy.set_head(k, ready_at)
    return policy, estimator


def starts_after_warm_up(jobs, policy, **settings):
    """Start times on one slot, once the three kinds of `COSTS` have a tier each."""
    pattern = [SHORT] * 4 + [MIDDLE] * 4 + [LONG] * 2
    warm_up = [Job(n - 200, COSTS[k], k) for n, k in enumerate(pattern * 15)]
    return run(warm_up + jobs, 1, policy, **settings)[len(warm_up) :]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("slots", [1, 3])
def test_schedule_is_possible_and_idles_no_slot_while_a_job_waits(policy, slots):
    for seed in range(6):
        jobs = [
            job._replace(kind=job.kind._replace(priority=row % (1 + seed % 3)))
            for row, job in enumerate(misleading(seed, slots))
        ]
        free = [0.0] * slots
        for start, duration, arrival in sorted(
            (start, job.duration, job.arrival)
            for start, job in zip(run(jobs, slots, policy, aging=0.5), jobs, strict=True)
        ):
            free.sort()
            assert start == max(arrival, free[0])
            free[0] = start + duration


@pytest.mark.parametrize("policy", LIVE_POLICIES)
def test_jobs_of_one_kind_start_in_order(policy):
    jobs, latest = misleading(1, 4), {}
    for job, start in zip(jobs, run(jobs, 4, policy), strict=True):
        assert start >= latest.get(job.kind, 0)
        latest[job.kind] = start


@pytest.mark.parametrize("policy", LIVE_POLICIES)
def test_policy_cannot_see_a_duration_before_the_job_ends(policy):
    jobs = misleading(2, 2)
    starts = run(jobs, 2, policy)
    cut = sorted(starts)[len(jobs) // 2]
    changed = [
        job._replace(duration=job.duration + 7) if start + job.duration > cut else job
        for job, start in zip(jobs, starts, strict=True)
    ]
    assert [min(s, cut) for s in run(changed, 2, policy)] == [min(s, cut) for s in starts]


@pytest.mark.parametrize("name", LIVE_POLICIES)
def test_pick_names_a_waiting_kind_as_heads_and_the_clock_move_either_way(name):
    rng, estimator = random.Random(0), Estimator()
    policy = make_policy(Settings(name, aging=1), estimator)
    kinds = [kind(t, p, size_bin=s) for t in "abc" for p in (0, 1) for s in (1, 2)]
    heads, running, now = {}, [], 0.0
    for _ in range(4000):
        now += rng.choice([0, 0, 0.3, 1, -0.5])
        moved = rng.choice(kinds)
        heads[moved] = rng.choice([None, None, now - rng.expovariate(0.3)])
        policy.set_head(moved, heads[moved])
        waiting = {k for k, head in heads.items() if head is not None}
        picked = policy.pick(now)
        assert picked in (waiting or {None})
        if picked and rng.random() < 0.7:
            assert policy.reach(picked) == -math.inf or policy.reach(picked) >= heads[picked]
            taken = Run(picked, heads[picked], now)
            heads[picked] = rng.choice([None, now])
            policy.take(picked, rng.randint(1, 3), heads[picked], now)
            if rng.random() < 0.8:  # else another worker won it
                running.append(taken)
                estimator.started(taken)
                policy.started(taken)
        if len(running) > 3:
            ended = running.pop(rng.randrange(3))
            seconds = 10.0 ** -"abc".index(ended.kind.task)
            policy.stopped(ended, now, seconds)
            estimator.stopped(ended)
            estimator.learn(ended.kind, [seconds])
            assert estimator.estimate(ended.kind, now) > 0


@pytest.mark.parametrize("seed", range(5))
def test_fifo_starts_jobs_in_row_order(seed):
    jobs = misleading(seed, 3)
    assert run(jobs, 3, "fifo") == fifo_starts(jobs, 3)


def test_fifo_reaches_to_the_next_oldest_head():
    policy, _ = trained("fifo")
    assert (policy.pick(5), policy.reach(LONG)) == (LONG, 1)


def test_learned_splits_slots_filled_at_one_instant_between_shortest_and_oldest():
    policy, _ = trained("learned")
    picks = []
    for _ in range(4):
        picked = policy.pick(5)
        picks.append((picked, policy.reach(picked)))
        policy.take(picked, 1, {LONG: 0, SHORT: 2}[picked], 5)
    assert picks == [(SHORT, math.inf), (LONG, 1)] * 2


def test_learned_notices_a_loaded_history():
    policy, estimator = trained("learned")
    assert policy.pick(5) == SHORT
    estimator.load(MIDDLE, History(runs=9, weight=5, seconds=0.001))
    assert policy.pick(5) == MIDDLE


def test_learned_charges_strings_of_tiny_jobs_though_they_hold_no_slot():
    policy, _ = trained("learned")
    policy.started(Run(LONG, 0, 5))
    for _ in range(3):
        string = Run(SHORT, 2, 5)
        policy.started(string)
        policy.stopped(string, 5, 0.25)
    assert policy.pick(5) == LONG
    assert policy.pick(5.75) == SHORT


def test_tiers_are_strict_until_a_job_has_aged():
    jobs = [Job(0, 0.09, LONG)] + [Job(n * 0.005, 0.01, SHORT) for n in range(100)]
    assert starts_after_warm_up(jobs, "tiers", aging=0)[0] == approx(1)
    assert 0.2 <= starts_after_warm_up(jobs, "tiers", aging=0.1)[0] < 0.5


@pytest.mark.parametrize("weights", [(8, 3, 1), (1, 1, 2)])
def test_weighted_shares_slot_time_by_weight(weights):
    pattern = [SHORT] * 4 + [MIDDLE] * 4 + [LONG] * 2
    jobs = [Job(0, COSTS[k], k) for k in pattern * 30]
    # Stop before the tier cuts, which follow the jobs served, have moved.
    starts, used = starts_after_warm_up(jobs, "weighted", weights=weights), dict.fromkeys(COSTS, 0)
    for job, start in zip(jobs, starts, strict=True):
        used[job.kind] += max(0, min(job.duration, 1 - start))
    assert list(used.values()) == approx([w / sum(weights) for w in weights], abs=0.08)


def test_weighted_aging_speeds_up_a_tier_with_little_weight():
    jobs = [Job(0, 0.09, LONG)] * 3 + [Job(n * 0.009, 0.01, SHORT) for n in range(1000)]
    off, on = (
        starts_after_warm_up(jobs, "weighted", weights=(1000, 1000, 1), aging=aging)[2]
        for aging in (0, 1)
    )
    assert on < 3 < off


def test_static_is_strict_unless_it_ages():
    jobs = [Job(0, 1, kind("low"))] + [Job(n, 1, kind("high", 2)) for n in range(50)]
    assert run(jobs, 1, "static")[0] == 50
    assert run(jobs, 1, "static", aging=5)[0] == 10


def test_fair_gives_keys_equal_time_whatever_their_sizes():
    jobs = [Job(0, 3, kind("a", size_bin=n % 4)) for n in range(100)] + [Job(0, 1, SHORT)] * 300
    assert sum(start < 200 for start in run(jobs, 1, "fair")[100:]) == approx(100, abs=4)


def test_oracle_runs_the_shortest_job_even_within_a_kind():
    assert run([Job(0, cost, SHORT) for cost in (3, 1, 2)], 1, "oracle") == [3, 0, 1]
    with pytest.raises(InvalidInput, match="only be simulated"):
        make_policy(Settings("oracle"), Estimator())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": "lifo"}, "unknown policy"),
        ({"lane_share": 1}, "lane share"),
        ({"lane_share": math.nan}, "lane share"),
        ({"weights": (1, 0, 1)}, "weights"),
        ({"weights": (1, 1)}, "weights"),
        ({"aging": -1}, "aging"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InvalidInput, match=message):
        Settings(**settings)
