"""When a job will start, and when a backlog will be gone, judged from several simulations.

Answers are in seconds from the backlog's `now`. The same backlog always gets the same answers.
"""

import math
from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple

from sooner.core.kinds import Kind
from sooner.insight.forecast.backlog import PARTS, Backlog
from sooner.insight.forecast.playout import Playout, Target, TooComplex, Traffic

PLAYOUTS = 9
MOVES = 1000  # once one forecast's simulations total this many picks and arrivals, no more begin
TOLERANCE = 1.25  # a start is unknown if jobs of unknown length could delay it by over this factor
TURNAROUND = 0.002  # about the seconds that a worker takes to refill a slot; run times omit them
LOOK_BACK = 5  # arrivals are averaged over this many times the wait
MOST_LOAD = 0.9  # in the long run, arrivals are taken to fill at most this fraction of the slots
RUSH = 2.0  # for the latest start, light traffic is taken to come this many times as fast
MARGINS = 1.25, 1.5  # `latest` is the worst wait times the first, or the second if jobs arrive


class Start(NamedTuple):
    likely: float  # this is inf if it depends on jobs whose run time is not learned
    latest: float
    ahead: Mapping[Kind, int]  # the jobs that are waiting now and go first


def start(backlog: Backlog, target: Target) -> Start:
    """Forecast a job's start by simulating no new arrivals, the usual rate, and then a surge."""
    times, quiet = backlog.times, Playout(backlog)
    wait, due = quiet.start_of(target), (target.due or backlog.now) - backlog.now
    if quiet.guessed and wait > due:
        hopeful = Playout(backlog, unlearned=1e-6)
        if wait > TOLERANCE * hopeful.start_of(target):
            return Start(math.inf, math.inf, hopeful.started)
    if wait in (0, math.inf):
        return Start(wait, wait, quiet.started)
    busy = [target.kind, *(job.kind for job in backlog.running)]
    window = LOOK_BACK * max(wait - due, *map(times.mean, busy))
    usual, starts = _usual(backlog, window), [wait]
    if wait == due > window:  # the job is due so far ahead that recent arrivals are no guide
        return Start(due, math.inf if usual.rates else due, {})
    if usual.rates or quiet.moves < MOVES:
        starts = _play(backlog, lambda playout: playout.start_of(target, usual))
    rush, worst = _rush(backlog, window, target), max(starts)
    try:
        worst = max(worst, Playout(backlog).start_of(target, rush) if rush.rates else 0.0)
    except TooComplex:
        worst = math.inf
    return Start(median(starts), due + (worst - due) * MARGINS[bool(rush.rates)], quiet.started)


def drain(backlog: Backlog) -> float:
    """Return the seconds until all startable jobs end if no more arrive, or inf if unknown."""
    return median(_play(backlog, Playout.drain))


def turnaround(backlog: Backlog) -> float:
    """Return about how long the backlog's slots could stand empty between its jobs, in all."""
    slots = sum(pool.slots for pool in backlog.pools)

    def at_once(kind: Kind) -> int:
        return min([slots, *(rule.concurrency or slots for rule, _ in backlog.limits_of(kind))])

    startable = filter(backlog.can_start, backlog.lines)
    return TURNAROUND * sum(backlog.jobs(kind) / at_once(kind) for kind in startable)


def _play(backlog: Backlog, ask: Callable[[Playout], float]) -> list[float]:
    answers, moves = list[float](), 0
    while len(answers) < PLAYOUTS and moves < MOVES:
        answers.append(ask(playout := Playout(backlog, seed=len(answers))))
        moves += playout.moves
    return answers


def _usual(backlog: Backlog, window: float) -> Traffic:
    """Assume that jobs go on arriving as they have, but never enough to fill every slot.

    A tenant active in the last `window` seconds but not in the `window` before is taken as a sign
    that new tenants keep appearing, so its future jobs come from a series of made-up tenants.
    """
    load, rates = _recent(backlog, window)
    rates = {kind: rate * min(1.0, MOST_LOAD / load) for kind, rate in rates.items()}
    earlier = (job for job in backlog.arrivals if 1 <= (backlog.now - job.enqueued_at) / window < 2)
    newcomers = {kind.tenant for kind in rates} - {"", *(job.kind.tenant for job in earlier)}
    return Traffic(rates, math.inf, newcomers, stay=window)


def _rush(backlog: Backlog, window: float, target: Target) -> Traffic:
    """Model a bad case: the heaviest recent arrivals recur, from new tenants, who go first."""
    recent = (_recent(backlog, window / PARTS**n) for n in range(3))
    load, rates = max(recent, key=lambda traffic: traffic[0])
    rates = {kind: rate * max(1.0, min(RUSH, MOST_LOAD / load)) for kind, rate in rates.items()}
    newcomers = {kind.tenant for kind in rates} - {""}
    return Traffic(rates, window, newcomers, stay=backlog.times.mean(target.kind))


def _recent(backlog: Backlog, window: float) -> tuple[float, dict[Kind, float]]:
    """Return the fraction of the slots that recent arrivals would fill, and their rates."""
    rates = {kind: rate for kind, rate in backlog.rates(window).items() if backlog.can_start(kind)}
    work = sum(rate * backlog.times.mean(kind) for kind, rate in rates.items())
    return work / sum(pool.slots for pool in backlog.pools), rates
