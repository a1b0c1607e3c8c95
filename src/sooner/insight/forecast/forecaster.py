"""When a job will start, when a backlog will be gone, and how many slots it needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from statistics import fmean, median
from typing import NamedTuple

from msgspec.structs import replace

from sooner.core.kinds import Kind
from sooner.core.limits import LimitKey
from sooner.insight.forecast.backlog import PARTS, Backlog, newcomers, steady_rates
from sooner.insight.forecast.playout import Assumptions, Playout, Target
from sooner.insight.forecast.run_times import RunTimes

PLAYOUTS = 9
STEPS = 1000  # once the playouts of one question have taken this many, no more are begun
TOLERANCE = 1.25  # how far jobs of unknown length may move a start that is still given
INSTANT = 1e-6  # seconds
LOOK_BACK = 5  # arrivals are averaged over this many times the wait
MOST_LOAD = 0.9  # of the slots, that arrivals are taken to fill in the long run
RUSH = 2.0  # how much faster light traffic comes, for the latest start
MARGINS = 1.25, 1.5  # over the worst playout, without arrivals and with them
PROBES = 8  # slots for the waiting jobs of a task that has never finished
RECENT = 300.0  # seconds of arrivals, at most, that slots are kept for
SPARE = 0.1  # a need of less than this part of a slot gets none
QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)  # these stand for a distribution


class Start(NamedTuple):
    likely: float
    latest: float
    ahead: Mapping[Kind, int]  # the jobs that are waiting now and go first


class Forecaster:
    """Answers are in seconds from the backlog's `now`, and the same for the same backlog."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self.times = RunTimes(backlog.histories)
        self.gave_up = False  # some playout was cut off for taking too many steps

    def start(self, target: Target) -> Start | None:
        """None if it depends on jobs whose run time is unknown, or if the forecaster gave up."""
        backlog, times = self._backlog, self.times
        quiet = Playout(backlog, times, Assumptions())
        wait = quiet.start_of(target)
        self.gave_up |= quiet.cut_off
        if wait == math.inf:
            return None
        due = max(0.0, (target.due or 0.0) - backlog.now)
        if quiet.guessed and wait > due:
            least = Playout(backlog, times, Assumptions(unknown_seconds=INSTANT)).start_of(target)
            if wait > TOLERANCE * least:
                return None
        if not wait:
            return Start(0.0, 0.0, quiet.started)
        busy = [target.kind, *(job.kind for job in backlog.running)]
        window = LOOK_BACK * max(wait - due, *map(times.mean, busy))
        usual, starts = self._usual(window), [wait]
        if wait == due > window:  # today's traffic says little of the queue by then
            return Start(due, math.inf if usual.rates else due, {})
        if usual.rates or quiet.steps < STEPS:
            starts = self._play(lambda playout: playout.start_of(target), usual)
        if (likely := median(starts)) == math.inf:
            return None
        if (rush := self._rush(window, target)).rates:
            starts.append(Playout(backlog, times, rush).start_of(target))
        latest = due + (max(starts) - due) * MARGINS[bool(rush.rates)]
        return Start(likely, latest, quiet.started)

    def ahead(self, target: Target) -> Mapping[Kind, int]:
        """The jobs that go first, were the unknown ones to take as long as this one."""
        assumed = Assumptions(unknown_seconds=self.times.mean(target.kind))
        playout = Playout(self._backlog, self.times, assumed)
        return playout.started if playout.start_of(target) < math.inf else {}

    def drain(self) -> float | None:
        """Until the jobs that can start have ended, if no more arrive. None if it is unknown."""
        seconds = median(self._play(Playout.drain, Assumptions()))
        return seconds if seconds < math.inf else None

    def slots_needed(self, wait: float, held: Collection[Kind] = ()) -> dict[str, int]:
        """By queue, the slots that would start its jobs within `wait` seconds.

        Each job that is running, waiting or expected claims the slot time that it would use in
        those seconds, so a long job counts as one slot and no more.
        """
        backlog, times = self._backlog, self.times

        def claim(kind: Kind, elapsed: float = 0.0) -> float:
            return fmean(min(1.0, times.remainder(kind, elapsed, q) / wait) for q in QUANTILES)

        busy: defaultdict[Kind, float] = defaultdict(float)
        for kind, _, started_at, _ in backlog.running:
            busy[kind] += claim(kind, backlog.now - started_at) if times.known(kind) else 1.0
        rates = self._expected(min(LOOK_BACK * wait, RECENT))
        wanted, probes = busy.copy(), Counter[str]()
        for kind in [kind for kind in {**backlog.lines, **rates} if kind not in held]:
            jobs = backlog.jobs(kind)
            if times.known(kind):
                short = times.quantile(kind, QUANTILES[-1]) < wait
                each = times.mean(kind) / wait if short else claim(kind)
                # A job yet to come has only the rest of the time to use.
                wanted[kind] += (jobs + rates.get(kind, 0.0) * wait * (1 - each / 2)) * each
            else:
                more = min(jobs, PROBES - probes[kind.task])
                probes[kind.task] += more
                wanted[kind] += more
        needed: defaultdict[str, float] = defaultdict(float)
        for kind, slots in self._within_limits(wanted).items():
            needed[kind.queue] += max(slots, busy.get(kind, 0.0))
        present = {kind.queue for kind in (*busy, *backlog.lines.keys() - set(held))}
        counts = {q: max(q in present, math.ceil(slots - SPARE)) for q, slots in needed.items()}
        return {queue: int(slots) for queue, slots in counts.items() if slots}

    def _within_limits(self, wanted: Mapping[Kind, float]) -> dict[Kind, float]:
        """Cut the slots of kinds to what their limits would let them use."""
        backlog, allowed = self._backlog, dict(wanted)
        loads: defaultdict[LimitKey, dict[Kind, tuple[float, float]]] = defaultdict(dict)
        for kind, slots in wanted.items():
            for limit in backlog.limits_of(kind):
                cost = backlog.cost(kind, limit)
                rate = slots / self.times.mean(kind) * cost if self.times.known(kind) else 0.0
                load = slots / (limit.concurrency or math.inf), rate / (limit.rate or math.inf)
                loads[limit.key(kind.tenant)][kind] = load
        for members in loads.values():
            over = max(1.0, *map(sum, zip(*members.values(), strict=True)))
            for kind in members:
                allowed[kind] = min(allowed[kind], wanted[kind] / over)
        return allowed

    def _play(self, ask: Callable[[Playout], float], assumed: Assumptions) -> list[float]:
        answers: list[float] = []
        steps = 0
        while len(answers) < PLAYOUTS and steps < STEPS:
            playout = Playout(self._backlog, self.times, replace(assumed, seed=len(answers)))
            answers.append(ask(playout))
            steps += playout.steps
            self.gave_up |= playout.cut_off
        return answers

    def _usual(self, window: float) -> Assumptions:
        """Jobs go on arriving as they have, short of filling every slot."""
        backlog = self._backlog
        load, rates = self._traffic(window)
        rates = {kind: rate * min(1.0, MOST_LOAD / load) for kind, rate in rates.items()}
        passing = newcomers(backlog.arrivals, backlog.now, window)
        return Assumptions(rates=rates, passing=passing, stay=window)

    def _rush(self, window: float, target: Target) -> Assumptions:
        """The heaviest recent traffic comes again, from new tenants, who go before all others."""
        recent = (self._traffic(window / PARTS**n) for n in range(3))
        load, rates = max(recent, key=lambda traffic: traffic[0])
        rates = {k: rate * max(1.0, min(RUSH, MOST_LOAD / load)) for k, rate in rates.items()}
        return Assumptions(
            rates=rates,
            until=window,
            passing={kind.tenant for kind in rates} - {""},
            stay=self.times.mean(target.kind),
        )

    def _traffic(self, window: float) -> tuple[float, dict[Kind, float]]:
        """The share of the slots that recent arrivals would fill, and their rates."""
        backlog = self._backlog
        rates = {k: rate for k, rate in self._rates(window).items() if backlog.can_start(k)}
        work = sum(rate * self.times.mean(kind) for kind, rate in rates.items())
        return work / sum(pool.slots for pool in backlog.pools), rates

    def _expected(self, window: float) -> dict[Kind, float]:
        """Each queue's rates over the window, or over its last part if that brought a surge."""
        usual, lately = self._rates(window), self._rates(window / PARTS)
        growth: defaultdict[str, float] = defaultdict(float)
        for kind in {**usual, **lately}:
            growth[kind.queue] += (lately.get(kind, 0) - usual.get(kind, 0)) * self.times.mean(kind)
        calm = {kind: rate for kind, rate in usual.items() if growth[kind.queue] <= 0}
        return calm | {kind: rate for kind, rate in lately.items() if growth[kind.queue] > 0}

    def _rates(self, window: float) -> dict[Kind, float]:
        rates = steady_rates(self._backlog.arrivals, self._backlog.now, window)
        return {kind: rate for kind, rate in rates.items() if self.times.known(kind)}
