"""How a scarce limit is divided, by real dispatchers on a real store, on a virtual clock."""

import heapq
import json
import math
import random
import time
from collections import Counter
from contextlib import ExitStack, closing
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from sooner.core.attempts import Outcome
from sooner.core.kinds import Kind
from sooner.core.limits import LimitRule
from sooner.core.records import WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store import open_store
from tests.store.driver import HOUR, Driver, job

EPOCH = 1000.0


def tokens(rate=1000.0, burst=1500.0):
    return LimitRule("llm", rate=rate, burst=burst, costed=True)


class Start(NamedTuple):
    at: float
    waited: float
    kind: Kind
    cost: float
    seconds: float


class Fleet(ExitStack):
    """Workers that wake only when they asked to, or when a job arrives or ends."""

    def __init__(self, store, clock):
        super().__init__()
        self.store, self.clock = store, clock
        self.limits, self.batches, self.free, self.starts = {}, {}, {}, []
        self._jobs, self._events, self._serials = {}, [], count()
        self.on_start = lambda start: None

    def workers(self, number, slots, queues=None, reserve=0, **settings):
        for _ in range(number):
            spec = WorkerSpec(
                "w", queues, slots=slots, reserve=reserve, limits=self.limits, batches=self.batches
            )
            worker = Dispatcher(
                self.store, spec, Settings(**settings), lease=1e6, clock=self.clock.time
            )
            self.enter_context(closing(worker)).refresh()
            worker._listen()
            self.free[worker] = slots

    def send(self, number, cost=1, seconds=0.01, **fields):
        costs = json.dumps({"llm": cost})
        jobs = [job(str(next(self._serials)), costs=costs, **fields) for _ in range(number)]
        self._jobs |= {new.id: (cost, seconds) for new in jobs}
        self.store.enqueue(jobs)

    def later(self, seconds, action):
        heapq.heappush(self._events, (self.clock.now + seconds, next(self._serials), action))

    def run(self, seconds):
        clock, end, rng = self.clock, self.clock.now + seconds, random.Random(0)
        while clock.now < end:
            while self._events and self._events[0][0] <= clock.now:
                heapq.heappop(self._events)[2]()
            for worker in rng.sample(list(self.free), len(self.free)):
                self._serve(worker)
            wakes = [worker.claim_at for worker in self.free if self.free[worker]]
            soonest = min([*wakes, *(event[0] for event in self._events[:1])], default=math.inf)
            if (second := math.floor(clock.now) + 1) <= soonest:
                clock.now = second
                for worker in self.free:
                    worker._reconcile()
            else:
                clock.now = max(soonest, clock.now + 1e-6)

    def _serve(self, worker):
        worker._listen()
        while self.free[worker] and (batches := worker.claim(Capacity(self.free[worker]))):
            for batch in batches:
                for claim in batch.claims:
                    self._start(worker, batch.kind, claim)
            assert self.free[worker] >= 0

    def _start(self, worker, kind, claim):
        now, (cost, seconds) = self.clock.now, self._jobs[claim.id]

        def end():
            worker.report([Outcome(claim.seq, claim.token, "succeeded", now, now + seconds)])
            worker.settle()
            self.free[worker] += 1

        self.free[worker] -= 1
        self.later(seconds, end)
        self.starts.append(Start(now, now - claim.ready_at, kind, cost, seconds))
        self.on_start(self.starts[-1])

    def totals(self, by="tenant", of="cost", after=0.0):
        found = Counter()
        for start in self.starts:
            found[getattr(start.kind, by)] += getattr(start, of) * (start.at >= EPOCH + after)
        return found


@pytest.fixture
def fleet(sqlite_url, monkeypatch):
    clock = SimpleNamespace(now=EPOCH, time=lambda: clock.now, monotonic=time.monotonic)
    monkeypatch.setattr("sooner.store.engines.sqlite.engine.time", clock)
    monkeypatch.setattr("sooner.support.backoff.time", SimpleNamespace(monotonic=lambda: math.inf))
    with closing(open_store(sqlite_url)) as store, Fleet(store, clock) as fleet:
        yield fleet


def assert_within(starts, rate, burst):
    debt, last = 0.0, EPOCH
    for start in starts:
        debt, last = max(0.0, debt - rate * (start.at - last)) + start.cost, start.at
        assert debt <= burst + 1e-3


@pytest.mark.parametrize(("small", "large", "slots"), [(1, 1, 4), (3, 1, 1), (1, 3, 2)])
def test_tenants_get_a_rate_by_weight_whatever_their_jobs_cost(fleet, small, large, slots):
    fleet.limits["work"] = (tokens(burst=600),)
    fleet.store.shares.set_weight("small", small)
    fleet.store.shares.set_weight("large", large)
    fleet.send(400, 50, tenant="small")
    fleet.send(40, 500, tenant="large")
    fleet.workers(2, slots)
    fleet.run(12)
    got = fleet.totals(after=1)
    assert abs(got["small"] / small - got["large"] / large) <= 500
    assert fleet.totals().total() >= 12_000
    assert_within(fleet.starts, 1000, 600)


@pytest.mark.parametrize("burst", [6400, None])
@pytest.mark.parametrize("by", ["weight", "priority", "priority alone", "queue"])
def test_urgent_small_jobs_do_not_wait_while_a_large_one_saves_up(fleet, by, burst):
    fleet.limits["work"] = (tokens(1500, burst),)
    fleet.store.shares.set_weight("paying", 10)
    bulk, urgent = {"priority": -10}, {"priority": 10}
    if by in ("weight", "queue"):
        bulk, urgent = {"tenant": "free"}, {"tenant": "paying"}
    if by == "queue":
        urgent["queue"] = "other"
        fleet.workers(1, 4, ("other",))
    fleet.workers(1, 4, ("default",), **{"lane_share": 0} if by == "priority alone" else {})
    fleet.send(10, 6400, **bulk)
    for number in range(50):
        fleet.later(0.1 + number * 0.3, lambda: fleet.send(1, 200, **urgent))
    fleet.run(16)
    waits = [start.waited for start in fleet.starts if start.cost == 200]
    assert len(waits) == 50
    assert max(waits) < 0.3
    assert len(fleet.starts) == 53  # the large jobs had the rest of the rate
    assert_within(fleet.starts, 1500, 6400 + 15)


@pytest.mark.parametrize("per_tenant", [False, True])
def test_with_no_burst_a_small_job_waits_only_for_its_own_cost(fleet, per_tenant):
    fleet.limits["work"] = (LimitRule("llm", rate=1000, per_tenant=per_tenant, costed=True),)
    fleet.send(1, 5000)
    fleet.workers(1, 1)
    fleet.run(0.1)
    fleet.send(3, 200)
    fleet.run(2)
    assert len(fleet.starts) == 4
    assert_within(fleet.starts, 1000, 5000)


@pytest.mark.parametrize(("share", "expected"), [(0.2, 4), (0.0, 0)])
def test_a_lower_lane_gets_its_share_of_the_cost_and_not_of_the_starts(fleet, share, expected):
    fleet.limits["work"] = (tokens(burst=500),)
    fleet.send(200, 100, priority=1)
    fleet.send(50, 500)
    fleet.workers(1, 2, lane_share=share)
    fleet.run(11)
    assert fleet.totals("priority")[0] == 500 * expected


def test_a_tenants_short_jobs_do_not_starve_its_own_costly_one(fleet):
    fleet.limits |= {"work": (tokens(),), "report": (tokens(),)}
    fleet.send(20, 1500, seconds=3, task="report")
    fleet.run(0.1)
    fleet.send(300, 100, seconds=0.003)
    fleet.workers(1, 4)
    fleet.run(16)
    order = "".join(start.kind.task[0] for start in fleet.starts)
    assert 16 <= max(map(len, order.split("r"))) <= 16 + 15  # a full burst may come first


def test_one_claim_starts_a_job_for_each_of_many_tenants(fleet):
    fleet.limits["work"] = (tokens(burst=800),)
    for number in range(10):
        fleet.send(3, 800, tenant=f"large{number}")
    for number in range(10):
        fleet.send(3, 100, tenant=f"small{number}")
    fleet.workers(1, 4)
    fleet.run(0.5)
    fleet.clock.now += 0.8
    [worker] = fleet.free
    assert len(worker.claim(Capacity(4))) == 4


def test_work_outside_a_limit_costs_a_tenant_none_of_it(fleet):
    fleet.limits["work"] = (tokens(burst=200),)
    fleet.send(3, seconds=1000, task="other", tenant="busy")
    fleet.workers(1, 6)
    fleet.run(5)
    fleet.send(100, 200, tenant="busy")
    fleet.send(200, 100, tenant="idle")
    fleet.run(6)
    got = fleet.totals(after=5)
    assert abs(got["busy"] - got["idle"]) <= 300


def test_more_tenants_than_a_worker_has_in_view_share_by_cost(fleet):
    fleet.limits["work"] = (tokens(burst=400),)
    for number in range(24):
        fleet.send(5, 400, seconds=0.003, tenant=f"large{number}")
    fleet.send(100, 50, seconds=0.03, tenant="small")
    fleet.workers(1, 1)
    fleet.run(20)
    got = fleet.totals()
    assert len(got) == 25
    assert max(got.values()) - min(got.values()) <= 450


def test_tenants_share_a_concurrency_by_time_and_weight(fleet):
    fleet.limits["work"] = (LimitRule("crm", concurrency=2),)
    fleet.store.shares.set_weight("short", 2)
    fleet.send(3, seconds=1000, task="other", tenant="short")
    fleet.send(200, seconds=0.2, tenant="short")
    fleet.send(50, seconds=1.0, tenant="long")
    fleet.workers(2, 4)
    fleet.run(18)
    got = fleet.totals(of="seconds", after=3)
    assert got["short"] / got["long"] == pytest.approx(2, rel=0.2)
    assert got.total() >= 2 * 14


def test_turns_at_a_limit_do_not_let_long_jobs_fill_the_slots(fleet):
    fleet.limits["work"] = (LimitRule("api", rate=10),)
    fleet.send(20, seconds=2.0, tenant="long")
    fleet.send(200, tenant="short")
    fleet.workers(1, 1)
    fleet.run(16)
    assert fleet.totals()["short"] >= 60


def test_a_slow_limit_of_one_task_does_not_hold_up_another_that_shares_a_rate(fleet):
    fleet.limits |= {"work": (tokens(),), "slow": (LimitRule("own", rate=0.5), tokens())}
    fleet.send(20, 10, task="slow", tenant="a")
    fleet.send(100, 250, tenant="b")
    fleet.workers(1, 4)
    fleet.run(10)
    fleet.send(100, 250, tenant="c")
    fleet.run(5)
    late = fleet.totals(after=10)
    assert fleet.totals()["a"] >= 60
    assert abs(late["b"] - late["c"]) <= 2000  # a slow job's price is two seconds
    assert fleet.totals().total() >= 15_000


def test_the_turn_of_a_worker_that_has_gone_is_not_kept(fleet):
    fleet.limits["work"] = (tokens(burst=1000),)
    fleet.send(5, 1000, tenant="a", queue="gone")
    fleet.workers(1, 2, ("gone",))
    fleet.run(0.5)
    fleet.free.clear()
    fleet.send(10, 1000, tenant="b")
    fleet.workers(1, 2, ("default",))
    fleet.run(4)
    assert fleet.totals()["b"] == 4000


def test_an_offered_job_takes_no_reserved_slot(fleet):
    fleet.limits["work"] = (tokens(burst=100),)
    fleet.send(20, 100, seconds=100, priority=-1)
    fleet.send(100, 100)
    fleet.workers(1, 3, reserve=1, lane_share=0.5)
    fleet.run(3)
    assert fleet.totals("priority")[-1] == 200


def test_a_corrected_cost_counts_towards_a_tenants_share(fleet):
    def correct(start):
        if start.kind.tenant == "cautious":
            charge = fleet.store.limits.charge
            fleet.later(0.5, lambda: charge(fleet.limits, tokens(), start.kind, -300))

    fleet.limits["work"], fleet.on_start = (tokens(burst=1000),), correct
    fleet.send(200, 400, tenant="cautious")
    fleet.send(200, 100, tenant="exact")
    fleet.workers(1, 4)
    fleet.run(12)
    got = fleet.totals(after=4)
    assert got["cautious"] / 4 == pytest.approx(got["exact"], rel=0.15)
    assert got["cautious"] / 4 + got["exact"] >= 7200


@pytest.mark.parametrize("seed", range(4))
def test_random_fleets_keep_every_limit_and_the_bound(fleet, seed):
    rng = random.Random(seed)
    rule, most = tokens(burst=rng.choice([400, 1000])), rng.randint(2, 4)
    fleet.limits |= {"work": (rule,), "other": (rule, LimitRule("own", most, per_tenant=True))}
    weights = {"": 1} | {f"t{n}": rng.choice([0.5, 1, 3]) for n in range(rng.randint(1, 4))}
    queues = ["default", "more"][: rng.randint(1, 2)]
    for tenant, weight in weights.items():
        if tenant:
            fleet.store.shares.set_weight(tenant, weight)
        place = {"task": rng.choice(["work", "other"]), "queue": rng.choice(queues)}
        typical = rng.choice([50, 150, 400])
        for _ in range(20_000 // typical // 5):
            fleet.send(5, rng.uniform(0.5, 1) * typical, tenant=tenant, **place)
    for queue in queues:
        fleet.workers(rng.randint(1, 2), rng.randint(2, 4), (queue,))
    fleet.run(9)

    assert_within(fleet.starts, 1000, rule.burst)
    assert fleet.totals().total() >= 0.95 * 9000
    had, gaps = dict.fromkeys(weights, 0.0), {}
    for start in (start for start in fleet.starts if start.at > EPOCH + 1):
        had[start.kind.tenant] += start.cost / weights[start.kind.tenant]
        for one, other in ((one, other) for one in had for other in had):
            gaps.setdefault((one, other), [0.0]).append(had[one] - had[other])
    assert max(max(gap) - min(gap) for gap in gaps.values()) <= 2 * 400 / min(weights.values())


def test_both_stores_keep_tenants_accounts_at_a_limit(store):
    """The rate is so slow that only `Driver.wait` refills it."""
    jobs, limits = Driver(store), {"work": (tokens(rate=0.001, burst=6),)}
    for tenant, cost in (("", 2), ("a", 1), ("b", 6)):
        costs = json.dumps({"llm": cost})
        store.enqueue([job(f"{tenant}-{n}", tenant=tenant, costs=costs) for n in range(20)])
    got, spec = Counter(), WorkerSpec("w", limits=limits)
    with closing(Dispatcher(store, spec, Settings(), lease=100 * HOUR)) as worker:
        for step in range(21):
            worker.refresh()
            for batch in worker.claim(Capacity(8)) + worker.claim(Capacity(8)):
                got[batch.kind.tenant] += len(batch.claims) * (step > 2)
            jobs.wait(2000)
    costs = sorted([2 * got[""], got["a"], 6 * got["b"]])
    assert sum(costs) >= 30
    assert costs[-1] - costs[0] <= 6
