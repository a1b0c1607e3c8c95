"""A generated workload: the background jobs of a web shop through a flash sale."""

from bisect import bisect
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from sooner.traces.trace import Recorder, Trace

SLOTS = 4  # The rates are chosen for this many slots.
SECONDS = 300.0

# After a steady start, these are when the ramp, the sale, the recovery and a shift in costs begin.
_PHASES = (60, 90, 150, 210)
_TRAFFIC = 1.8

_Draw = tuple[float, float | None]  # A job's run time in milliseconds, and its size hint.


class _Task(NamedTuple):
    name: str
    rate: float  # Jobs a second, before `_TRAFFIC` and `surge` multiply it.
    surge: tuple[float, float, float]  # The rate's factors in the ramp, the sale and the recovery.
    job: Callable[[Random, bool], _Draw]  # Its second argument says if the costs have shifted.


def _around(median: float, spread: float) -> Callable[[Random, bool], _Draw]:
    return lambda random, shifted: (median * random.lognormvariate(0, spread), None)


def _invoice(random: Random, shifted: bool) -> _Draw:
    items = 1 + int(random.expovariate(1 / 10))
    return (4 + 0.2 * items) * random.lognormvariate(0, 0.25), items


def _resize(random: Random, shifted: bool) -> _Draw:
    large = random.random() < (0.55 if shifted else 0.08)
    milliseconds, pixels = (125, 12e6) if large else (20, 0.8e6)
    scale = random.lognormvariate(0, 0.2)
    return milliseconds * scale * random.lognormvariate(0, 0.15), round(pixels * scale)


def _webhook(random: Random, shifted: bool) -> _Draw:
    luck = random.random()
    if luck < 0.02:
        return 1500, None  # The other side timed out.
    slow = luck < 0.02 + (0.35 if shifted else 0.12)
    return (300 if slow else 40) * random.lognormvariate(0, 0.35), None


def _export(random: Random, shifted: bool) -> _Draw:
    rows = random.randrange(90_000, 260_000)
    return rows / 100, rows


_ORDERS, _MESSAGES, _STEADY = (1.8, 3, 1.4), (1.5, 2.5, 1.3), (1, 1, 1)
_TASKS = (
    _Task("email", 6, _ORDERS, _around(35, 0.5)),
    _Task("invoice", 6, _ORDERS, _invoice),
    _Task("stock", 8, _ORDERS, _around(6, 0.4)),
    _Task("resize", 4, (1, 1.2, 1), _resize),
    _Task("reindex", 6, _STEADY, _around(3, 0.25)),
    _Task("push", 10, _MESSAGES, _around(9, 0.35)),
    _Task("sms", 2, _MESSAGES, _around(80, 0.4)),
    _Task("webhook", 5, (1.5, 2, 1.2), _webhook),
    _Task("export", 0.1, _STEADY, _export),
)


def shop(seconds: float = SECONDS, seed: int = 0) -> Trace:
    """Generate a web shop's jobs. Fewer `seconds` shorten the phases; rates and run times stay."""
    random, jobs = Random(seed), Recorder()
    phases = [start * seconds / SECONDS for start in _PHASES]
    for task in _TASKS:
        factors, now = (1, *task.surge, 1), 0.0
        peak = max(factors)
        # Arrivals are drawn at the peak rate, and then thinned to the rate of their phase.
        while (now := now + random.expovariate(_TRAFFIC * task.rate * peak)) < seconds:
            phase = bisect(phases, now)
            if random.random() * peak < factors[phase]:
                milliseconds, size = task.job(random, phase == len(phases))
                jobs.add(now, task.name, milliseconds / 1000, size)
    return jobs.trace()
