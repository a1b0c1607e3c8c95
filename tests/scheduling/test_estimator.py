"""Learning, sharing and borrowing run times."""

import random

import msgspec
import pytest
from pytest import approx

from sooner.scheduling import estimator as module
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.history import History
from sooner.scheduling.policy import Run
from tests.scheduling.workloads import kind

A, B = kind("a"), kind("b")


def trained(seconds):
    estimator = Estimator()
    for one in seconds:
        estimator.learn(A, [one])
    return estimator


def test_estimate_is_the_mean_of_recent_runs():
    assert trained([1, 1, 1, 9] * 50).estimate(A, 0) == approx(3, rel=0.1)
    assert trained([10] * 100 + [1] * 100).estimate(A, 0) == approx(1, rel=0.1)


def test_history_gives_count_mean_spread_and_error():
    history = trained([1, 3] * 100).unshared()[A]
    assert history.runs == 200
    assert (history.mean, history.spread, history.error) == approx((2, 1, 0.5), rel=0.05)
    first = trained([1]).unshared()[A]
    assert (History().mean, first.spread, first.error) == (None, None, None)


def test_stored_history_still_reads():
    stored = b"""{"runs": 2, "bounds": 0, "weight": 2.0, "seconds": 4.0, "squares": 10.0,
        "predicted_seconds": 4.0, "missed_seconds": 1.0}"""
    history = msgspec.json.decode(stored, type=History)
    assert (history.runs, history.mean, history.spread, history.error) == (2, 2, 1, 0.25)


@pytest.mark.parametrize("seed", range(10))
def test_history_shared_in_pieces_equals_history_learned_at_once(seed):
    rng = random.Random(seed)
    whole, pieces, stored = Estimator(), Estimator(), History()
    for _ in range(60):
        batch = [rng.expovariate(1) for _ in range(rng.choice([1, 1, 5, 40]))]
        bound = rng.expovariate(1)
        for estimator in whole, pieces:
            estimator.learn(A, batch)
            estimator.learn_bound(A, bound)
        if rng.random() < 0.3:
            stored = stored.followed_by(pieces.unshared()[A])
        if rng.random() < 0.3:
            pieces.load(A, stored)
        assert pieces.estimate(A, 0) == approx(whole.estimate(A, 0))
    stored = stored.followed_by(pieces.unshared().get(A, History()))
    assert msgspec.to_builtins(stored) == approx(msgspec.to_builtins(whole.unshared()[A]))
    assert pieces.unshared() == {}


def test_running_jobs_raise_the_estimate_before_any_ends():
    estimator = trained([1.0])
    runs = [Run(A, 0, 100), Run(A, 0, 104)]
    for run in runs:
        estimator.started(run)
    assert estimator.estimate(A, 110) == approx(1 + 10 + 6)
    estimator.stopped(runs[0])
    assert estimator.estimate(A, 110) == approx(1 + 6)
    estimator.stopped(runs[1])
    assert estimator.estimate(A, 110) == approx(1)


def restart(estimator):
    stored, estimator = estimator.unshared(), Estimator()
    for name, history in stored.items():
        estimator.load(name, history)
    return estimator


@pytest.mark.parametrize("restarted", [False, True])
def test_new_label_borrows_from_its_task_and_new_task_from_other_tasks_first_runs(restarted):
    estimator = trained([100.0] * 50)
    estimator.learn(B, [2.0])
    if restarted:
        estimator = restart(estimator)
    assert estimator.estimate(kind("a", label="x", size_bin=7), 0) == approx(100)
    assert estimator.estimate(kind("c"), 0) == approx(51)
    assert estimator.known(kind("a", label="x", size_bin=7))
    assert not estimator.known(kind("c"))


@pytest.mark.parametrize("restarted", [False, True])
def test_new_size_scales_the_nearest_known_size_by_at_most_eight(restarted):
    estimator = Estimator()
    estimator.learn(kind("a", size_bin=10), [8.0])
    estimator.learn(kind("a", size_bin=20), [1000.0])
    if restarted:
        estimator = restart(estimator)
    estimates = [estimator.estimate(kind("a", size_bin=n), 0) for n in (0, 9, 12, 19, 1024)]
    assert estimates == approx([1, 4, 32, 500, 8000])


def test_every_fall_of_an_estimate_is_announced():
    rng, estimator, announced = random.Random(0), Estimator(), set()
    estimator.subscribe(announced.add)
    kinds = [kind(t, label=x, size_bin=n) for t in "abcdef" for x in "xy" for n in (-1, 1, 2, 5)]
    for _ in range(150):
        before = {k: estimator.estimate(k, 0) for k in kinds}
        announced.clear()
        seconds = rng.lognormvariate(0, 3)
        if rng.random() < 0.3:
            estimator.load(rng.choice(kinds), History(runs=5, weight=1, seconds=seconds))
        else:
            estimator.learn(rng.choice(kinds), [seconds])
        assert {k for k in kinds if estimator.estimate(k, 0) < before[k]} <= announced


def test_a_run_cut_short_raises_the_estimate_or_leaves_it():
    estimator = trained([5.0])
    estimator.learn_bound(A, 1)
    assert estimator.estimate(A, 0) == approx(5)
    estimator.learn_bound(A, 60)
    assert estimator.estimate(A, 0) > 30
    assert estimator.unshared()[A].runs == 1
    estimator.learn_bound(B, 60)
    assert not estimator.known(B)


def test_runs_that_take_no_time_are_learned():
    estimator = trained([0.0, 0.0])
    estimator.learn(A, [0.0] * 300)
    history = estimator.unshared()[A]
    assert (estimator.estimate(A, 0), history.runs, history.spread) == (0, 302, 0)


def test_churn_forgets_idle_kinds_and_keeps_busy_and_running_ones(monkeypatch):
    monkeypatch.setattr(module, "MAX_HISTORIES", 100)
    estimator, run = Estimator(), Run(B, 0, 0)
    estimator.started(run)
    for n in range(2000):
        estimator.learn(kind(f"task{n}", size_bin=3), [1.0])
        estimator.learn(A, [50.0])
    assert estimator.estimate(B, 1000) > 1000
    estimator.stopped(run)
    news = estimator.unshared()
    assert len(news) <= 100
    assert news[A].runs == 2000
    assert not estimator.known(kind("task0"))
    assert estimator.estimate(kind("task1999", size_bin=4), 0) == approx(2)
