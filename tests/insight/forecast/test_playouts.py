"""The pure forecaster, against the simulator and against sums done by hand."""

import math
from random import Random

import pytest

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE, Allowance, LimitRule
from sooner.insight.forecast import starts
from sooner.insight.forecast.backlog import Backlog, Pool, Segment
from sooner.insight.forecast.playout import Playout, Target
from sooner.insight.forecast.run_times import RunTimes
from sooner.insight.forecast.slots import slots_needed
from sooner.scheduling.history import History
from sooner.scheduling.policies import Settings
from sooner.store.queries.backlog import Sampled
from sooner.store.queries.present import Running
from sooner.traces.simulation.simulator import simulate

NOW = 1.8e9
MAIL, VIDEO, NEW = (Kind("default", 0, task) for task in ("mail", "video", "new"))
SECONDS = {"mail": 1.0, "video": 40.0}


def backlog(lines, slots=4, running=(), **more):
    """Lines are given oldest first. `running` holds kinds, and for how long each has run."""
    kinds = {*lines, MAIL, VIDEO, *(kind for kind, _ in running)}
    known = {kind: SECONDS[kind.task] for kind in kinds if kind.task in SECONDS}
    more.setdefault("pools", [Pool(kinds, [0], slots)])
    return Backlog(
        now=NOW,
        times=RunTimes({kind: History(20, 0, 1, s, s * s) for kind, s in known.items()}),
        lines={k: [Segment(at / 1e3, at / 1e3, n)] for at, (k, n) in enumerate(lines.items())},
        running=[Running(kind, "", -1.0, NOW - age, 0) for kind, age in running],
        **more,
    )


def likely(made, kind, ahead=0):
    return starts.start(made, Target(kind, ahead)).likely


def mail_sent(ages):
    return [Sampled(MAIL, 0, NOW - age) for age in ages]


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
    simulated = simulate(arrivals, [SECONDS[k.task] for k in order], order, slots, Settings())
    # With about one slot for each tenant, the lower lane's order turns on ties: mail is left out.
    for kind in random.sample([k for k in kinds if k.priority or k.task == "video"], 2):
        real = (
            max(start for start, each in zip(simulated, order, strict=True) if each == kind) - 1e4
        )
        start = starts.start(backlog(lines, slots), Target(kind, lines[kind] - 1))
        assert start.likely == pytest.approx(real, rel=0.2, abs=40) and real < start.latest + 40


@pytest.mark.parametrize("slots", [1, 16, 1000])
def test_a_thousand_times_the_jobs_take_few_more_moves(slots):
    moves = []
    for jobs in 10**5, 10**8:
        made = backlog({MAIL: jobs}, slots)
        playout = Playout(made)
        assert playout.start_of(Target(MAIL, jobs - 1)) == about(jobs / slots)
        assert starts.drain(made) == about(jobs / slots)
        moves.append(playout.moves)
    assert moves[1] < moves[0] + 1500 < 4000


def test_running_jobs_count_for_what_is_left_of_them():
    def start(age):
        return likely(backlog({MAIL: 1}, 1, [(VIDEO, age)]), MAIL)

    assert (start(0), start(30)) == (about(40), about(10))
    assert start(1000) > 300


def test_an_unlearned_job_makes_a_start_unknown_only_if_it_matters():
    assert likely(backlog({MAIL: 9}, 1, [(NEW, 5)]), MAIL, 8) == math.inf
    assert likely(backlog({MAIL: 900}, 30, [(NEW, 5)]), MAIL, 899) == about(30)
    assert likely(backlog({NEW: 1}), NEW) == 0


def test_tenants_share_by_weight_and_one_that_leads_waits():
    a, b = (MAIL._replace(tenant=name) for name in "ab")

    def start(weight=1, lead=0):
        made = backlog({a: 9000, b: 401}, weights={"b": weight}, leads={(0, "b"): lead})
        return likely(made, b, 400)

    assert (start(), start(weight=4), start(lead=800)) == (about(200), about(125), about(400))


@pytest.mark.parametrize("jobs", [50, 50_000])
@pytest.mark.parametrize(
    ("limit", "cost", "each"),
    [({"concurrency": 2}, 1, 0.5), ({"rate": 0.25}, 1, 4), ({"rate": 2}, 6, 3)],
)
def test_a_limit_sets_the_pace(jobs, limit, cost, each):
    limits, costs = {"mail": [LimitRule("api", **limit)]}, {(MAIL, "api"): cost}
    made = backlog({MAIL: jobs}, 40, limits=limits, costs=costs)
    assert likely(made, MAIL, jobs - 1) == about(jobs * each)
    assert starts.drain(made) == about(jobs * each)


def test_a_hold_on_a_limit_is_waited_out_and_delays_no_other_job():
    limit = LimitRule("api", concurrency=9)
    held = {("api", EVERYONE): Allowance(limit, NOW, held_until=NOW + 500)}
    made = backlog({VIDEO: 9, MAIL: 1}, limits={"video": [limit]}, allowances=held)
    assert (likely(made, VIDEO), likely(made, MAIL)) == (500, 0)


def test_each_pool_takes_only_what_it_serves():
    pools = [Pool({VIDEO, MAIL}, [1], 1), Pool({MAIL}, [2], 50)]
    assert starts.drain(backlog({VIDEO: 10, MAIL: 500}, pools=pools)) == about(400)


def test_steady_arrivals_that_overtake_delay_a_start_and_a_bulk_enqueue_does_not():
    def start(times):
        arrivals = mail_sent(times)
        return likely(backlog({VIDEO: 41}, arrivals=arrivals), VIDEO, 40)

    assert start([1] * 5000) == about(400)
    assert start(range(5000)) == about(400 / 0.75)
    assert backlog({}, arrivals=mail_sent(range(99))).rates(50) == {MAIL: about(1)}


def test_slots_needed_follow_work_and_not_the_number_of_jobs():
    def needed(*arguments, wait=10, **more):
        return slots_needed(backlog(*arguments, **more), wait)["default"]

    assert needed({MAIL: 995}) == 100 and needed({MAIL: 995}, wait=1000) == 1
    assert needed({VIDEO: 7}, 4, [(VIDEO, 0), (VIDEO, 0)]) == 9
    assert needed({}, arrivals=mail_sent(n / 5.8 for n in range(2000))) == 6
    surge = mail_sent(n / 20 for n in range(1200))  # of one minute, after silence
    assert needed({}, wait=60, arrivals=surge) == 20
    assert needed({MAIL: 995}, limits={"mail": [LimitRule("api", concurrency=3)]}) == 3
    assert needed({MAIL: 995}, limits={"mail": [LimitRule("api", rate=4.9)]}) == 5
    assert needed({NEW: 10**6}) == 8
