"""The pure forecaster, against the simulator and against sums done by hand."""

from random import Random

import pytest

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE, Allowance, LimitRule
from sooner.insight.forecast.backlog import (
    Arrival,
    Backlog,
    RunningJob,
    TenantShare,
    WorkerPool,
    steady_rates,
)
from sooner.insight.forecast.forecaster import Forecaster
from sooner.insight.forecast.playout import Assumptions, Playout, Target
from sooner.scheduling.history import History
from sooner.scheduling.policies import Settings
from sooner.store.queries.backlog import Segment
from sooner.traces.simulation.simulator import simulate

NOW = 1e6
MAIL, VIDEO, NEW = (Kind("default", 0, task) for task in ("mail", "video", "new"))
SECONDS = {"mail": 1.0, "video": 40.0}


def forecaster(lines, slots=4, running=(), **more):
    """Lines are given oldest first. `running` holds kinds, and for how long each has run."""
    kinds = frozenset({*lines, MAIL, VIDEO, *(kind for kind, _ in running)})
    known = {kind: SECONDS[kind.task] for kind in kinds if kind.task in SECONDS}
    more.setdefault("pools", [WorkerPool(slots, kinds)])
    backlog = Backlog(
        now=NOW,
        lines={k: [Segment(n, at / 1e3, at / 1e3)] for at, (k, n) in enumerate(lines.items())},
        running=[RunningJob(kind, -1.0, NOW - age, 0) for kind, age in running],
        histories={kind: History(20, 0, 1, s, s * s) for kind, s in known.items()},
        **more,
    )
    return Forecaster(backlog)


def about(seconds):
    return pytest.approx(seconds, rel=0.1)


@pytest.mark.parametrize("seed", range(6))
def test_a_start_is_close_to_the_simulators(seed):
    random = Random(seed)
    slots, tenants = random.choice([2, 8, 40]), ["a", "b", "c"] if seed % 2 else [""]
    kinds = [
        k._replace(tenant=t, priority=p) for k in (VIDEO, MAIL) for t in tenants for p in (0, 1)
    ]
    lines = {kind: random.randrange(300, 1500) for kind in kinds}
    jobs = [(at / 1e3 + 1e4, kind) for at, kind in enumerate(kinds) for _ in range(lines[kind])]
    jobs = [(100.0 * n, kind) for n, kind in enumerate(kinds)] + jobs
    arrivals, order = zip(*jobs, strict=True)
    starts = simulate(arrivals, [SECONDS[k.task] for k in order], order, slots, Settings())
    # With about one slot for each tenant, the lower lane's order turns on ties: mail is left out.
    for kind in random.sample([k for k in kinds if k.priority or k.task == "video"], 2):
        real = max(start for start, each in zip(starts, order, strict=True) if each == kind) - 1e4
        start = forecaster(lines, slots).start(Target(kind, lines[kind] - 1))
        assert start.likely == pytest.approx(real, rel=0.2, abs=40) and real < start.latest + 40


@pytest.mark.parametrize("slots", [1, 16, 1000])
def test_a_thousand_times_the_jobs_take_few_more_steps(slots):
    steps = []
    for jobs in 10**5, 10**8:
        made = forecaster({MAIL: jobs}, slots)
        playout = Playout(made._backlog, made.times, Assumptions())
        assert playout.start_of(Target(MAIL, jobs - 1)) == about(jobs / slots)
        assert made.drain() == about(jobs / slots)
        steps.append(playout.steps)
    assert steps[1] < steps[0] + 1500 < 4000


def test_running_jobs_count_for_what_is_left_of_them():
    def start(age):
        return forecaster({MAIL: 1}, 1, [(VIDEO, age)]).start(Target(MAIL)).likely

    assert (start(0), start(30)) == (about(40), about(10))
    assert start(1000) > 300


def test_an_unlearned_job_makes_a_start_unknown_only_if_it_matters():
    assert forecaster({MAIL: 9}, 1, [(NEW, 5)]).start(Target(MAIL, 8)) is None
    assert forecaster({MAIL: 900}, 30, [(NEW, 5)]).start(Target(MAIL, 899)).likely == about(30)
    assert forecaster({NEW: 1}).start(Target(NEW)).likely == 0


def test_tenants_share_by_weight_and_one_that_leads_waits():
    a, b = (MAIL._replace(tenant=name) for name in "ab")

    def start(share):
        return forecaster({a: 9000, b: 401}, shares={(0, "b"): share}).start(Target(b, 400)).likely

    assert start(TenantShare()) == about(200)
    assert start(TenantShare(weight=4)) == about(125)
    assert start(TenantShare(lead=800)) == about(400)


@pytest.mark.parametrize("jobs", [50, 50_000])
@pytest.mark.parametrize(
    ("limit", "cost", "each"),
    [({"concurrency": 2}, 1, 0.5), ({"rate": 0.25}, 1, 4), ({"rate": 2}, 6, 3)],
)
def test_a_limit_sets_the_pace(jobs, limit, cost, each):
    limits, costs = {"mail": [LimitRule("api", **limit)]}, {MAIL: {"api": cost}}
    made = forecaster({MAIL: jobs}, 40, limits=limits, costs=costs)
    assert made.start(Target(MAIL, jobs - 1)).likely == about(jobs * each)
    assert made.drain() == about(jobs * each)


def test_a_hold_on_a_limit_is_waited_out_and_delays_no_other_job():
    limit = LimitRule("api", concurrency=9)
    held = {("api", EVERYONE): Allowance(limit, NOW, held_until=NOW + 500)}
    made = forecaster({VIDEO: 9, MAIL: 1}, limits={"video": [limit]}, allowances=held)
    assert (made.start(Target(VIDEO)).likely, made.start(Target(MAIL)).likely) == (500, 0)


def test_each_pool_takes_only_what_it_serves():
    pools = [WorkerPool(1, frozenset({VIDEO, MAIL})), WorkerPool(50, frozenset({MAIL}))]
    assert forecaster({VIDEO: 10, MAIL: 500}, pools=pools).drain() == about(400)


def test_steady_arrivals_that_overtake_delay_a_start_and_a_bulk_enqueue_does_not():
    def start(times):
        arrivals = [Arrival(NOW - ago, MAIL) for ago in times]
        return forecaster({VIDEO: 41}, arrivals=arrivals).start(Target(VIDEO, 40)).likely

    assert start([1] * 5000) == about(400)
    assert start(range(5000)) == about(400 / 0.75)
    assert steady_rates([Arrival(-ago, MAIL) for ago in range(99)], 0, 50) == {MAIL: about(1)}


def test_slots_needed_follow_work_and_not_the_number_of_jobs():
    def needed(*arguments, wait=10, **more):
        return forecaster(*arguments, **more).slots_needed(wait)["default"]

    assert needed({MAIL: 995}) == 100 and needed({MAIL: 995}, wait=1000) == 1
    assert needed({VIDEO: 7}, 4, [(VIDEO, 0), (VIDEO, 0)]) == 9
    assert needed({}, arrivals=[Arrival(NOW - n / 5.8, MAIL) for n in range(2000)]) == 6
    surge = [Arrival(NOW - n / 20, MAIL) for n in range(1200)]  # of one minute, after silence
    assert needed({}, wait=60, arrivals=surge) == 20
    assert needed({MAIL: 995}, limits={"mail": [LimitRule("api", concurrency=3)]}) == 3
    assert needed({MAIL: 995}, limits={"mail": [LimitRule("api", rate=4.9)]}) == 5
    assert needed({NEW: 10**6}) == 8
