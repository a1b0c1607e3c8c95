"""Adds up a ledger's attempts for each job."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from sooner.insight.causes import DEFERRED, Cause
from sooner.insight.report.attribution import Attribution
from sooner.insight.report.ledger import LedgerLine
from sooner.insight.report.spans import Bools, Floats, Ints, ranks, rows_by


class Percentiles(Struct):
    """Values in seconds. Of n values in order, percentile q is the one at `round(q * (n - 1))`."""

    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    max: float | None = None


def percentiles(values: Floats) -> Percentiles:
    known = np.sort(values[~np.isnan(values)])
    if not len(known):
        return Percentiles()
    # Differences of epoch times are good to a microsecond, and the further digits are noise.
    picked = (known[round(q * (len(known) - 1))] for q in (0.5, 0.9, 0.99, 1))
    return Percentiles(*(round(float(value), 6) for value in picked))


def by_cause(seconds: Floats) -> dict[str, float]:
    """Name the causes that took any time, the greatest first."""
    named = {cause.key: round(float(seconds[cause]), 6) for cause in Cause}
    return {key: named[key] for key in sorted(named, key=lambda k: -named[k]) if named[key] > 0}


class JobWaits:
    """Arrays with one entry for each job. Its wait is all the time that it did not run."""

    def __init__(self, attribution: Attribution) -> None:
        self.attribution = attribution
        self.ledger = attribution.ledger
        attempts = attribution.ledger.attempts
        firsts = np.flatnonzero(attempts.first)
        self._counts = np.diff(firsts, append=len(attempts.job))
        self.line: Ints = attempts.line[firsts]
        self.enqueued: Floats = attempts.since[firsts]
        self.last_started: Bools = attempts.started[firsts + self._counts - 1]
        # A job's run time is that of the last attempt that it has started.
        last_run = np.roll(attempts.first | ~attempts.started, -1) & attempts.started
        self.run: Floats = np.fmax.reduceat(np.where(last_run, attempts.run, np.nan), firsts)
        self.wait: Floats = np.add.reduceat(attempts.start - attempts.since, firsts)
        self.parts = attribution.parts  # Large, so copied only if some job has several attempts.
        if len(firsts) < len(attempts.job):
            self.parts = np.add.reduceat(attribution.parts, firsts, axis=1)
        self.put_off: Floats = self.parts[DEFERRED].sum(axis=0)
        deferrals = np.maximum(attempts.unlisted, attempts.ready > attempts.since)
        self.deferrals: Ints = np.add.reduceat(deferrals, firsts)

    def grouped(self, key: Callable[[LedgerLine], Any]) -> list[tuple[Any, Ints]]:
        """Group the jobs by `key`, such as their task. Return sorted (key, job indices) pairs."""
        keys, numbers = ranks([key(line) for line in self.ledger.lines])
        return [(keys[number], jobs) for number, jobs in rows_by(numbers[self.line]).items()]

    def waits_by(self, name: Literal["queue", "task"], jobs: Ints) -> dict[str, float]:
        """Total these jobs' waits for each queue or task, the greatest first."""
        totals = defaultdict[str, float](float)
        seconds = np.bincount(self.line[jobs], self.wait[jobs])
        for line in np.flatnonzero(np.bincount(self.line[jobs])):
            totals[getattr(self.ledger.lines[line], name)] += float(seconds[line])
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def rows(self, jobs: Ints) -> Ints:
        """Give the row indices of all the attempts of these jobs."""
        chosen = np.zeros(len(self.line), bool)
        chosen[jobs] = True
        return np.flatnonzero(np.repeat(chosen, self._counts))
