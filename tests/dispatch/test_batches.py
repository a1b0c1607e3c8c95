"""Claiming calls of batched tasks, with the test in place of the processes."""

import math
import random
import time
from contextlib import ExitStack, closing
from functools import partial

import pytest

from sooner.core.attempts import Outcome, unstarted
from sooner.core.kinds import Kind
from sooner.core.records import BatchRule, WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from tests.dispatch.test_limit_sharing import fleet, tokens  # noqa: F401
from tests.store.driver import HOUR, Driver, at_once


@pytest.fixture
def worker(app):
    """Return a function that starts a dispatcher for the app's tasks as they are by then."""

    def start():
        spec = WorkerSpec("worker", slots=4, limits=app.task_limits(), batches=app.task_batches())
        dispatcher = Dispatcher(app.store, spec, Settings(), lease=100 * HOUR)
        return stack.enter_context(closing(dispatcher))

    with ExitStack() as stack:
        yield start


def batched(app, **options):
    return app.batched(name="embed", **options)(lambda items: None)


def add(task, count, tenant=None, item=1):
    return task.using(tenant=tenant).enqueue_many([(item,)] * count)


def claim(dispatcher, slots=4):
    dispatcher.refresh()
    return [batch.claims[0] for batch in dispatcher.claim(Capacity(slots))]


def sizes(calls):
    return [len(call.batch.called) for call in calls]


def end(dispatcher, calls, seconds=0.01):
    now = time.time()
    dispatcher.report([Outcome(*call.key, "succeeded", now, now + seconds) for call in calls])
    dispatcher.settle()


def test_a_full_batch_starts_at_once_and_a_short_one_when_its_oldest_has_waited(app, worker):
    embed, plain = batched(app, max_size=4, max_wait=HOUR), app.task(name="plain")(lambda: None)
    dispatcher = worker()
    add(embed, 3)
    job = plain.enqueue()
    assert [each.id for each in claim(dispatcher, 1)] == [job.id]
    assert claim(dispatcher) == []
    assert HOUR - 60 < dispatcher.claim_at - time.monotonic() <= HOUR
    add(embed, 2)
    assert sizes(claim(dispatcher)) == [4]
    Driver(app.store).wait(HOUR)
    assert sizes(claim(worker())) == [1]


def test_many_tenants_that_are_filling_hide_no_other(app, worker):
    embed = batched(app, max_size=2, max_wait=HOUR)
    with app.batch():
        for number in range(30):
            add(embed, 1, f"tenant {number}")
    add(embed, 2, "zealous")
    dispatcher = worker()
    calls = [call for _ in range(4) for call in claim(dispatcher, 1)]
    assert [kind.tenant for call in calls for kind, _ in call.batch.called] == ["zealous"] * 2


def test_a_mixed_batch_fills_from_more_tenants_than_a_worker_usually_reads(app, worker):
    embed = batched(app, max_size=40, max_wait=HOUR, mix_tenants=True)
    with app.batch():
        for number in range(40):
            add(embed, 1, f"tenant {number}")
    assert sizes(claim(worker())) == [40]


def test_workers_that_claim_at_once_each_get_full_batches(app, worker):
    add(batched(app, max_size=10, max_wait=0), 120)
    claims = at_once(*(partial(claim, worker(), 3) for _ in range(4)))
    assert {size for calls in claims for size in sizes(calls)} == {10}


def test_concurrency_and_a_plain_rate_count_calls(app, worker):
    add(batched(app, max_size=5, concurrency=2, limits=[app.limit("a", rate="3/h", burst=3)]), 50)
    first, second = worker(), worker()
    calls = claim(first)
    assert sizes(calls) == [5, 5]
    assert claim(second) == []
    end(first, calls)
    assert sizes(claim(first) + claim(second)) == [5]


def test_a_batch_waits_for_room_for_all_its_items_and_never_exceeds_the_burst(app, worker):
    limit = app.limit("tokens", rate="100/h", burst=100).costing(lambda item: item)
    add(batched(app, max_size=8, max_wait=0, limits=[limit]), 30, item=15)
    assert sizes(claim(worker())) == [6]
    Driver(app.store).wait(0.7 * HOUR)
    assert claim(worker()) == []
    Driver(app.store).wait(0.2 * HOUR)
    assert sizes(claim(worker())) == [6]


@pytest.mark.parametrize(
    ("burst", "own", "size"),
    [(100, {"burst": 30}, 3), (100, {"burst": 150}, 15), (None, {"rate": "25/h"}, 2)],
)
def test_a_call_is_sized_by_its_tenants_own_limit(app, worker, burst, own, size):
    limit = app.limit("tokens", rate="100/h", burst=burst, per_tenant=True)
    embed = batched(app, max_size=20, limits=[limit.costing(lambda item: item)])
    limit.set(tenant="own", **own)
    add(embed, 20, "own", item=10), add(embed, 20, "usual", item=10)
    assert sorted(sizes(claim(worker()))) == sorted([size, 10])


def test_each_call_of_a_search_pays_its_limit(app, worker):
    add(batched(app, max_size=8, rate="1/h"), 8)
    dispatcher = worker()
    [call], now = claim(dispatcher), time.time()
    dispatcher.report([Outcome(*call.key, "failed", now, now)])
    dispatcher.settle()
    assert claim(dispatcher) == []
    Driver(app.store).wait(HOUR)
    assert sizes(claim(worker())) == [4]


@pytest.mark.parametrize("costed", [False, True])
def test_a_call_that_is_handed_back_unstarted_gets_its_cost_back_once(app, worker, costed):
    limit = app.limit("tokens", rate="1/h", burst=30 if costed else 3)
    limits = [limit.costing(lambda item: item) if costed else limit]
    embed = batched(app, max_size=2, mix_tenants=True, limits=limits)
    add(embed, 1, "a", item=5), add(embed, 1, "b", item=5)
    dispatcher = worker()
    [call] = claim(dispatcher)
    add(embed, 8, "c", item=5)
    assert sizes(claim(dispatcher)) == [2, 2]
    dispatcher.report([unstarted(*call.key)])
    dispatcher.settle()
    assert sizes(claim(dispatcher)) == [2]


def test_jobs_that_only_waited_for_a_probe_get_nothing_back(app, worker):
    limit = app.limit("tokens", rate="1/h", burst=55).costing(lambda item: item)
    add(batched(app, max_size=4, limits=[limit]), 4, item=10)
    dispatcher, now = worker(), time.time()
    for _ in ("the call", "the first probe"):
        [call] = claim(dispatcher)
        dispatcher.report([Outcome(*call.key, "failed", now, now, retry_in=0.0)])
        dispatcher.settle()
    assert claim(dispatcher) == []


def test_a_mixed_calls_time_and_cost_are_charged_to_its_items_tenants(app, worker, monkeypatch):
    monkeypatch.setattr("sooner.scheduling.division.RECHECK", HOUR)
    limit = app.limit("tokens", rate="40/h", burst=40).costing(lambda item: item)
    embed = batched(app, max_size=4, max_wait=0, mix_tenants=True, limits=[limit])
    add(embed, 1, item=40)
    dispatcher, jobs = worker(), Driver(app.store)
    end(dispatcher, claim(dispatcher))
    add(embed, 1, "a", item=25), add(embed, 3, "b", item=5)
    assert claim(dispatcher) == []  # so the limit is scarce, and accounts are kept for it
    jobs.query("UPDATE sooner.bucket SET debt = 0")
    dispatcher = worker()
    [call] = claim(dispatcher)
    end(dispatcher, [call], seconds=400)
    dispatcher.close()
    (_, *a), (_, *b) = sorted(jobs.query("SELECT tenant, used, spent FROM sooner.share"))
    assert b[0] - a[0] == pytest.approx(300 - 100, abs=1)
    assert a[1] - b[1] == pytest.approx(HOUR * (25 - 15) / 40, rel=0.01)


@pytest.mark.parametrize("mix", [False, True])
def test_tenants_get_a_limits_tokens_by_weight_in_full_batches(fleet, mix):  # noqa: F811
    fleet.limits["work"] = (tokens(burst=1000),)
    fleet.batches["work"] = BatchRule(8, mix_tenants=mix)
    fleet.store.shares.set_weight("paying", 3)
    fleet.send(1600, 10, tenant="paying")
    fleet.send(160, 50, tenant="free")
    fleet.workers(4, 2)
    fleet.run(12)
    calls = fleet.totals(after=1)  # a call is recorded at the cost of its first item
    assert abs(calls["paying"] / 3 - calls["free"]) <= 50
    assert 12_000 <= 8 * fleet.totals().total() <= 13_000


def test_a_fixed_time_and_a_time_for_each_item_are_learned():
    estimator, kind, random_ = Estimator(), Kind("default", 0, "embed"), random.Random(0)
    for items in (random_.randint(1, 64) for _ in range(60)):
        estimator.learn(kind, [(0.05 + 0.002 * items) * random_.uniform(0.98, 1.02)], items)
    for items in (1, 64, 200):
        assert math.isclose(estimator.call_seconds(kind, items), 0.05 + 0.002 * items, rel_tol=0.05)
