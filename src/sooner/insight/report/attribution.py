"""Splits each wait into parts that add up to it, and finds what used the slots meanwhile."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from sooner.insight.causes import Cause
from sooner.insight.report.ledger import Ledger, Worker
from sooner.insight.report.slots import Constraints, SlotTimeline
from sooner.insight.report.spans import Floats, Ints, Spans, StepFunction, area, edges_of, rows_by
from sooner.insight.report.tenant_limits import time_at_limit

_BRIEFEST = 1e-5  # A run that was too short for the clock is taken to last this many seconds.


class Occupant(Struct):
    """A task's share of the slots while some jobs were queued for them."""

    lane: str
    priority: int
    task: str
    share: float


class Attribution:
    """`parts[cause, row]` is the seconds that the attempt in `row` waited for that cause."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.slots = slots = SlotTimeline(ledger)
        attempts = ledger.attempts
        self.parts = parts = np.zeros((len(Cause), len(attempts.job)))
        parts[attempts.gap, np.arange(len(attempts.job))] = attempts.ready - attempts.due
        parts[Cause.SCHEDULED] += attempts.due - attempts.since
        # The seconds of each wait for which the log cannot tell deferral from queueing.
        self.guessed = np.clip(-attempts.margin, 0, attempts.start - attempts.ready)

        numbers: dict[Constraints, int] = {}  # Group ids: equal constraints share one.
        of_lines = [numbers.setdefault(slots.constraints(x), len(numbers)) for x in ledger.lines]
        self._group_of, self._constraints = np.array(of_lines)[attempts.line], list(numbers)
        self._causes: dict[int, StepFunction] = {}
        for group, rows in rows_by(self._group_of).items():
            ready, start = attempts.ready[rows], attempts.start[rows]
            causes = slots.causes(self._constraints[group], Spans(ready, start))
            self._causes[group] = causes
            for cause in np.unique(causes.values).tolist():
                parts[cause, rows] = causes.seconds_at(cause, ready, start)
            # If a deferral may be overestimated, the excess is in doubt only where slots were full.
            if (margin := np.maximum(attempts.margin[rows], 0)).any():
                self.guessed[rows] += causes.seconds_at(Cause.QUEUED, ready - margin, ready)
        self._explain_free_slots()

    def _explain_free_slots(self) -> None:
        """Move the time that a job spent beside a seemingly free slot to its likeliest cause."""
        parts, attempts = self.parts, self.ledger.attempts
        allowance = self.ledger.floor * (1 + attempts.unlisted)

        def move(source: Cause, target: Cause, most: Floats | float = np.inf) -> Floats:
            seconds = np.clip(most, 0, parts[source])
            parts[target] += seconds
            parts[source] -= seconds
            return np.asarray(seconds)

        if max_waits := self.ledger.max_waits:
            most = np.array([max_waits.get(x.task, 0.0) for x in self.ledger.lines])[attempts.line]
            most *= attempts.first | (attempts.ready > attempts.since)  # A split waits for nobody.
            move(Cause.PICKUP, Cause.BATCH, most - move(Cause.IDLE, Cause.BATCH, most))
        # Up to `allowance` seconds count as normal pick-up delay. PICKUP time beyond that counts
        # as QUEUED, since the free slots were going to other jobs.
        prompt = attempts.start - attempts.ready <= allowance
        move(Cause.UNSEEN, Cause.PICKUP, allowance * prompt)
        move(Cause.IDLE, Cause.PICKUP, allowance)
        move(Cause.PICKUP, Cause.QUEUED, parts[Cause.PICKUP] - allowance)
        # If a deferral's length is a guess, a job that ignored a free slot was likely not yet due.
        late = move(Cause.IDLE, Cause.DEFER, np.where(attempts.margin, np.inf, 0))
        self.guessed = np.maximum(self.guessed, late)
        if self.ledger.recorded:  # A store would show any pause, limit or missing worker.
            move(Cause.UNSEEN, Cause.QUEUED)
        # Nothing records when a per-tenant limit was hit, so blame it for waits beside a free slot.
        under, at_limit = time_at_limit(self.ledger)
        move(Cause.IDLE, Cause.LIMIT, np.where(under, np.inf, 0))
        explained = parts[[Cause.LIMIT, Cause.PAUSED, Cause.PICKUP]].sum(axis=0)
        explained += move(Cause.BATCH, Cause.LIMIT, at_limit - explained)
        move(Cause.QUEUED, Cause.LIMIT, at_limit - explained)

    def occupants(self, rows: Ints) -> list[Occupant]:
        """List the tasks that ran while these attempts were queued, by share of slot time."""
        lines = self.ledger.lines
        seconds = np.zeros(len(lines))
        for _, queued, used in self._slot_use(rows):
            seconds += used / (used.sum() or 1) * queued
        shares: defaultdict[tuple[str, int, str], float] = defaultdict(float)
        for line, share in zip(lines, (seconds / (seconds.sum() or 1)).tolist(), strict=True):
            if share > 0:
                shares[line.lane, line.priority, line.task] += share
        return [Occupant(*key, shares[key]) for key in sorted(shares, key=lambda k: -shares[k])]

    def occupancy(self, rows: Ints) -> float:
        """Give the fraction of slot time spent running jobs while these attempts were queued."""
        uses = list(self._slot_use(rows))
        offered = sum(slots * queued for slots, queued, _ in uses)
        return float(sum(used.sum() for *_, used in uses) / offered) if offered else 1.0

    def _slot_use(self, rows: Ints) -> Iterator[tuple[int, float, Floats]]:
        """For each set of workers that these attempts were queued for, yield three figures.

        These are the set's slots, the seconds queued, and each job group's seconds of running in
        that time. A second of running counts once for each attempt that was queued during it.
        """
        attempts, rows = self.ledger.attempts, rows[self.parts[Cause.QUEUED, rows] > 0]
        pools: defaultdict[tuple[Worker, ...], list[Ints]] = defaultdict(list)
        for group, chosen in rows_by(self._group_of[rows]).items():
            pools[self._constraints[group].workers].append(rows[chosen])
        for workers, groups in pools.items():
            times, changes = np.hstack([self._queueing(group) for group in groups])
            order = np.argsort(times)
            runs = np.sort(self.slots.runs(*workers))  # Look-ups are quicker in order of time.
            began = attempts.start[runs]
            ended = np.maximum(attempts.end[runs], began + _BRIEFEST)
            overlap = area(times[order], np.cumsum(changes[order])[:-1], began, ended)
            overlap *= attempts.held(runs)
            used = np.bincount(attempts.line[runs], overlap, len(self.ledger.lines)).astype(float)
            queued = self.parts[Cause.QUEUED, np.concatenate(groups)].sum()
            yield sum(worker.slots or 1 for worker in workers), queued, used

    def _queueing(self, rows: Ints) -> Floats:
        """Give the times at which the count of these attempts queued changed, and by how much."""
        waits = Spans(self.ledger.attempts.ready[rows], self.ledger.attempts.start[rows])
        causes = self._causes[self._group_of[rows[0]]]
        edges = np.union1d(edges_of(waits), causes.edges[waits.cover(causes.edges)])
        queued = waits.depth(edges) * np.isin(causes.at(edges), (Cause.QUEUED, Cause.UNSEEN))
        return np.array([edges, np.diff(queued, prepend=0)])
