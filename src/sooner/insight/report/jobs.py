"""A ledger's attempts, added up for each job."""

from collections import defaultdict
from typing import Literal

import numpy as np
from msgspec import Struct

from sooner.insight.causes import DEFERRED, Cause
from sooner.insight.report.attribution import Attribution
from sooner.insight.report.spans import Bools, Floats, Ints


class Percentiles(Struct):
    """Observed values, in seconds: of n in order, the one at `round(q * (n - 1))`."""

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
    """A job's wait is all of its time so far that it did not spend running."""

    def __init__(self, attribution: Attribution) -> None:
        self.attribution = attribution
        attempts = attribution.ledger.attempts
        self._firsts = firsts = np.flatnonzero(attempts.first)
        self._counts = np.diff(firsts, append=len(attempts.job))
        self.line: Ints = attempts.line[firsts]
        self.enqueued: Floats = attempts.since[firsts]
        self.started: Bools = attempts.started[firsts + self._counts - 1]  # its latest attempt
        self.run: Floats = np.fmax.reduceat(
            np.where(self._is_last_run(), attempts.run, np.nan), firsts
        )
        self.wait: Floats = np.add.reduceat(attempts.start - attempts.since, firsts)
        self.parts: Floats = np.add.reduceat(attribution.parts, firsts, axis=1)
        self.put_off: Floats = self.parts[DEFERRED].sum(axis=0)
        deferrals = np.maximum(attempts.unlisted, attempts.ready > attempts.since)
        self.deferrals: Ints = np.add.reduceat(deferrals, firsts)

    def _is_last_run(self) -> Bools:
        attempts = self.attribution.ledger.attempts
        return np.asarray(np.roll(attempts.first | ~attempts.started, -1) & attempts.started)

    def waits_by(self, name: Literal["queue", "task"], jobs: Ints) -> dict[str, float]:
        """Total these jobs' waits for each queue or task, the greatest first."""
        lines, totals = self.attribution.ledger.lines, defaultdict[str, float](float)
        seconds = np.bincount(self.line[jobs], self.wait[jobs])
        for line in np.flatnonzero(np.bincount(self.line[jobs])):
            totals[getattr(lines[line], name)] += float(seconds[line])
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def rows(self, jobs: Ints) -> Ints:
        """Give the attempts of these jobs."""
        counts = self._counts[jobs]
        before = np.cumsum(counts) - counts
        return np.asarray(np.repeat(self._firsts[jobs] - before, counts) + np.arange(counts.sum()))
