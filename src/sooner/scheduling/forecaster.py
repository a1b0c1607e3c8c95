"""When a job will start, when a backlog will be gone, and how many slots it needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from statistics import fmean, median
from typing import NamedTuple

from msgspec.structs import replace

from sooner.scheduling.backlog import PARTS, Backlog, newcomers, steady_rates
from sooner.scheduling.kind import Kind
from sooner.scheduling.limits import LimitKey
from sooner.scheduling.playout import Place, Playout, Scenario
from sooner.scheduling.run_times import RunTimes

PLAYOUTS = 9
STEPS = 1000  # once the playouts of one question have taken this many, no more are begun
TOLERANCE = 1.25  # how far jobs of unknown length may move a start that is still given
INSTANT = 1e-6  # seconds
LOOK_BACK = 5  # arrivals are averaged over this many times the wait
MOST_LOAD = 0.9  # of the slots, that arrivals are taken to keep up: a rush does not last
RUSH = 2.0  # how much faster jobs arrive, for the latest start
MARGINS = 1.25, 1.75  # over the worst playout, without arrivals and with them
PROBES = 8  # slots for the waiting jobs of a task that has never finished
SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)  # the quantiles that stand for a distribution


class Start(NamedTuple):
    likely: float
    latest: float
    ahead: Mapping[Kind, int]  # the jobs that are waiting now and go first


class Forecaster:
    """Answers are in seconds from the backlog's `now`, and the same for the same backlog."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self.times = RunTimes(backlog.histories)

    def start(self, place: Place) -> Start | None:
        """None if it depends on jobs whose run time is unknown."""
        backlog, times = self._backlog, self.times
        quiet = Playout(backlog, times, Scenario())
        wait = quiet.start_of(place)
        if wait == math.inf:
            return None
        due = max(0.0, (place.due or 0.0) - backlog.now)
        if quiet.guessed and wait > due:
            least = Playout(backlog, times, Scenario(unknown_seconds=INSTANT)).start_of(place)
            if wait > TOLERANCE * least:
                return None
        if not wait:
            return Start(0.0, 0.0, quiet.started)
        window = LOOK_BACK * max(wait - due, *map(times.mean, self._busy(place)))
        usual = self._traffic(window, 1.0)
        starts = [wait]
        if usual.rates or quiet.steps < STEPS:
            starts = self._play(lambda playout: playout.start_of(place), usual)
        if (likely := median(starts)) == math.inf:
            return None
        worst = max(starts)
        rush = self._traffic(window, RUSH) if usual.rates else self._traffic(window / PARTS, RUSH)
        if rush.rates:  # new tenants, who have used nothing, go before one that has
            strangers = {kind.tenant for kind in rush.rates} - {""}
            rush = replace(rush, passing=strangers, stay=times.mean(place.kind))
            worst = max(worst, Playout(backlog, times, rush).start_of(place))
        margin = MARGINS[bool(rush.rates)]
        return Start(likely, due + (worst - due) * margin, quiet.started)

    def drain(self) -> float | None:
        """Until the jobs that can start have ended, if no more arrive. None if it is unknown."""
        seconds = median(self._play(Playout.drain, Scenario()))
        return seconds if seconds < math.inf else None

    def slots_needed(self, wait: float, held: Collection[Kind] = ()) -> dict[str, int]:
        """By queue, the slots that would start its jobs within `wait` seconds.

        Each job that is running, waiting or expected claims the slot time that it would use in
        those seconds, so a long job counts as one slot and no more.
        """
        backlog, times = self._backlog, self.times

        def claim(kind: Kind, elapsed: float = 0.0) -> float:
            return fmean(min(1.0, times.remainder(kind, elapsed, q) / wait) for q in SHARES)

        busy: defaultdict[Kind, float] = defaultdict(float)
        for kind, _, started_at, _ in backlog.running:
            busy[kind] += claim(kind, backlog.now - started_at) if times.known(kind) else 1.0
        rates = self._rates(LOOK_BACK * wait)
        wanted, probes = busy.copy(), Counter[str]()
        for kind in [kind for kind in {**backlog.lines, **rates} if kind not in held]:
            jobs = backlog.jobs(kind)
            if times.known(kind):
                short = times.quantile(kind, SHARES[-1]) < wait
                each = times.mean(kind) / wait if short else claim(kind)
                wanted[kind] += (jobs + rates.get(kind, 0.0) * wait) * each
            else:
                more = min(jobs, PROBES - probes[kind.task])
                probes[kind.task] += more
                wanted[kind] += more
        needed: defaultdict[str, float] = defaultdict(float)
        for kind, slots in self._within_limits(wanted).items():
            needed[kind.queue] += max(slots, busy[kind])
        return {queue: max(1, math.ceil(round(slots, 6))) for queue, slots in needed.items()}

    def _within_limits(self, wanted: Mapping[Kind, float]) -> dict[Kind, float]:
        """Cut the slots of kinds to what their limits would let them use."""
        backlog, allowed = self._backlog, dict(wanted)
        loads: defaultdict[LimitKey, dict[Kind, tuple[float, float]]] = defaultdict(dict)
        for kind, slots in wanted.items():
            for limit in backlog.limits.get(kind.task, ()):
                each = slots / (backlog.share(kind).stands_for if limit.per_tenant else 1)
                cost = backlog.costs.get(kind, {}).get(limit.name, 1.0)
                rate = each / self.times.mean(kind) * cost if self.times.known(kind) else 0.0
                load = each / (limit.concurrency or math.inf), rate / (limit.rate or math.inf)
                loads[limit.key(kind.tenant)][kind] = load
        for members in loads.values():
            over = max(1.0, *map(sum, zip(*members.values(), strict=True)))
            for kind in members:
                allowed[kind] = min(allowed[kind], wanted[kind] / over)
        return allowed

    def _play(self, ask: Callable[[Playout], float], scenario: Scenario) -> list[float]:
        answers: list[float] = []
        steps = 0
        while len(answers) < PLAYOUTS and steps < STEPS:
            playout = Playout(self._backlog, self.times, replace(scenario, seed=len(answers)))
            answers.append(ask(playout))
            steps += playout.steps
        return answers

    def _traffic(self, window: float, factor: float) -> Scenario:
        """Jobs go on arriving as they have, times `factor`, up to a share of the slots."""
        backlog = self._backlog
        rates = {k: rate for k, rate in self._rates(window).items() if backlog.can_start(k)}
        if work := sum(rate * self.times.mean(kind) for kind, rate in rates.items()):
            factor = min(factor, MOST_LOAD * sum(pool.slots for pool in backlog.pools) / work)
        rates = {kind: rate * factor for kind, rate in rates.items()}
        return Scenario(0, rates, newcomers(backlog.arrivals, backlog.now, window), window)

    def _busy(self, place: Place) -> list[Kind]:
        return [place.kind, *(job.kind for job in self._backlog.running)]

    def _rates(self, window: float) -> dict[Kind, float]:
        rates = steady_rates(self._backlog.arrivals, self._backlog.now, window)
        return {kind: rate for kind, rate in rates.items() if self.times.known(kind)}
