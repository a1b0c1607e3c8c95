"""How many slots each queue needs, for its jobs to start within a target wait."""

import math
from collections import Counter, defaultdict
from statistics import fmean

from sooner.core.kinds import Kind
from sooner.core.limits import LimitKey
from sooner.insight.forecast.backlog import PARTS, Backlog

MAX_WINDOW = 300.0  # arrivals are averaged over five target waits, or at most this many seconds
PROBES = 8  # the waiting jobs of a task that has never finished get this many slots
SPARE = 0.1  # a need for less than this part of a slot is rounded down
QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)  # the run times at these stand for a whole distribution


def slots_needed(backlog: Backlog, wait: float) -> dict[str, int]:
    """Count the slots each queue needs to start its jobs within `wait`. Omit those needing none.

    Each job that is running, waiting or expected counts for the part of the next `wait` seconds in
    which it would use a slot. So a long job counts as one slot, and no more.
    """
    times = backlog.times

    def part(kind: Kind, elapsed: float = 0.0) -> float:
        return fmean(min(1.0, times.remainder(kind, elapsed, q) / wait) for q in QUANTILES)

    busy = defaultdict[Kind, float](float)
    for job in backlog.running:
        elapsed = backlog.now - job.started_at
        busy[job.kind] += part(job.kind, elapsed) if times.known(job.kind) else 1.0
    rates = _expected(backlog, min(5 * wait, MAX_WINDOW))
    wanted, probes = busy.copy(), Counter[str]()
    for kind in {**backlog.lines, **rates}:
        if times.known(kind):
            short = times.quantile(kind, QUANTILES[-1]) < wait
            each = times.mean(kind) / wait if short else part(kind)
            # A job that arrives partway through `wait` can use only the rest, so it counts less.
            wanted[kind] += each * (backlog.jobs(kind) + rates.get(kind, 0) * wait * (1 - each / 2))
        else:
            more = min(backlog.jobs(kind), PROBES - probes[kind.task])
            probes[kind.task] += more
            wanted[kind] += more
    needed = defaultdict[str, float](float)
    for kind, slots in _within_limits(backlog, wanted, wait).items():
        needed[kind.queue] += max(slots, busy[kind])
    # A queue with any job needs at least one slot. So does a queue that is shut by a `gate`
    # condition, since only a running worker can notice that the condition has cleared.
    least = {kind.queue for kind in (*backlog.lines, *(job.kind for job in backlog.running))}
    counts = {queue: math.ceil(slots - SPARE) for queue, slots in needed.items() if slots > SPARE}
    return dict.fromkeys(sorted(least.union(backlog.gated)), 1) | counts


def _expected(backlog: Backlog, window: float) -> dict[Kind, float]:
    """Give arrival rates over `window` seconds, or only its last part if a queue got busier."""
    usual, lately = backlog.rates(window), backlog.rates(window / PARTS)
    growth = defaultdict[str, float](float)
    for kind in {**usual, **lately}:
        growth[kind.queue] += (lately.get(kind, 0) - usual.get(kind, 0)) * backlog.times.mean(kind)
    calm = {kind: rate for kind, rate in usual.items() if growth[kind.queue] <= 0}
    return calm | {kind: rate for kind, rate in lately.items() if growth[kind.queue] > 0}


def _within_limits(backlog: Backlog, wanted: dict[Kind, float], wait: float) -> dict[Kind, float]:
    """Reduce each count of wanted slots to what concurrency and rate limits would allow."""
    # The demand on each limit's concurrency and on its rate, as a fraction of what it allows.
    at_once, starts = defaultdict[LimitKey, float](float), defaultdict[LimitKey, float](float)
    for kind, slots in wanted.items():
        rate = slots / backlog.times.mean(kind) if backlog.times.known(kind) else 0.0
        for rule, cost in backlog.limits_of(kind):
            at_once[rule.key(kind.tenant)] += slots / (rule.concurrency or math.inf)
            stored = backlog.allowances.get(rule.key(kind.tenant))
            unspent = max(0.0, rule.burst - stored.debt) if rule.burst and stored else 0.0
            allowed = (rule.rate or math.inf) + unspent / wait
            starts[rule.key(kind.tenant)] += rate * cost / allowed

    def excess(kind: Kind) -> float:
        keys = (rule.key(kind.tenant) for rule in backlog.limits.get(kind.task, ()))
        return max([1.0, *(max(at_once[key], starts[key]) for key in keys)])

    return {kind: slots / excess(kind) for kind, slots in wanted.items()}
