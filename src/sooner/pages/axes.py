"""A plot's axes: where a value falls, and which round values get a tick."""

import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from sooner.support.text import duration

_DAY = 86400
_CLOCK_GAPS = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_MOST_GAPS = 5  # A phone has room to label this many gaps between ticks.


class Unit(NamedTuple):
    format: Callable[[float], str]
    is_time: bool = False  # For a time, the round values are whole minutes, hours and days.


NUMBER = Unit(lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}")
SECONDS = Unit(duration, is_time=True)


def utc(span: float) -> Unit:
    """Return a unit that writes epoch times in UTC, as finely as a plot of `span` seconds needs."""
    pattern = "%H:%M:%S" if span < 300 else "%H:%M" if span < 2.5 * _DAY else "%b %d"
    return Unit(lambda value: time.strftime(pattern, time.gmtime(value)), is_time=True)


class Axis(NamedTuple):
    low: float
    high: float
    unit: Unit

    @classmethod
    def from_zero(cls, values: Iterable[float | None], unit: Unit) -> "Axis":
        """Make an axis from 0 to the first round number at or above the greatest of `values`."""
        top = max(filter(None, values), default=1.0)
        gap = _gap(top, unit)
        return cls(0, math.ceil(top / gap) * gap, unit)

    def place(self, value: float) -> float:
        """Return how far along the axis a value falls, in percent."""
        span = self.high - self.low
        return round(100 * (value - self.low) / span, 2) if span else 50

    def ticks(self) -> list[tuple[float, str]]:
        values = [self.low]
        if self.high > self.low:
            gap = _gap(self.high - self.low, self.unit)
            first, last = math.ceil(self.low / gap - 1e-6), math.floor(self.high / gap + 1e-6)
            values = [index * gap for index in range(first, last + 1)]
        return [(self.place(value), self.unit.format(value)) for value in values]


def _gap(span: float, unit: Unit) -> float:
    least = span / _MOST_GAPS * (1 - 1e-9)
    if unit.is_time and least > _CLOCK_GAPS[-1]:
        return _DAY * _gap(span / _DAY, NUMBER)
    if unit.is_time and least > 10:
        return next(gap for gap in _CLOCK_GAPS if gap >= least)
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
