"""Splits each wait into parts that add up to it, and finds what used the slots meanwhile."""

from collections import defaultdict

import numpy as np
from msgspec import Struct

from sooner.insight.causes import Cause
from sooner.insight.report.ledger import Ledger, Worker
from sooner.insight.report.slots import SlotTimeline
from sooner.insight.report.spans import Floats, Ints, Spans, StepFunction, area, edges_of, rows_by
from sooner.insight.report.tenant_limits import time_at_limit

_BRIEFEST = 1e-5  # the length given to a run that is too short for the clock
_BUSY = (Cause.QUEUED, Cause.UNSEEN)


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
        self.slots = SlotTimeline(ledger)
        attempts = ledger.attempts
        self.parts = parts = np.zeros((len(Cause), len(attempts.job)))
        parts[Cause.SCHEDULED] = attempts.due - attempts.since
        parts[attempts.gap, np.arange(len(attempts.job))] = attempts.ready - attempts.due

        groups = self.slots.groups()
        self._constraints = list(groups)
        self._group_of = np.zeros(len(ledger.lines), int)
        for index, lines in enumerate(groups.values()):
            self._group_of[lines] = index
        self._causes: dict[int, StepFunction] = {}
        self.guessed = np.zeros(len(attempts.job))  # seconds that may or may not be deferral
        handovers = np.zeros(len(attempts.job))
        for index, rows in rows_by(self._group_of[attempts.line]).items():
            ready, start = attempts.ready[rows], attempts.start[rows]
            self._causes[index] = self.slots.causes(self._constraints[index], Spans(ready, start))
            for cause, seconds in self._causes[index].seconds(ready, start).items():
                parts[cause, rows] = seconds
            handovers[rows] = self._handovers(self._causes[index], ready, start)
            if ledger.margins is not None:
                self._note_guesses(self._causes[index], rows, ledger.margins)
        self._split_free_time(handovers)

    def _handovers(self, causes: StepFunction, ready: Floats, start: Floats) -> Floats:
        """Total, for each wait, the moments in which a slot was free but soon went to another."""
        edges, floor = causes.edges, self.ledger.floor
        free = causes.at(edges[:-1]) == Cause.PICKUP
        stretch = np.cumsum(free != np.roll(free, 1))
        seconds = np.bincount(stretch, np.diff(edges))[stretch]
        brief = free & (seconds <= (floor if self.ledger.recorded else floor / 4))
        return area(edges, brief.astype(float), ready, start)

    def _note_guesses(self, causes: StepFunction, rows: Ints, margins: Floats) -> None:
        """A deferral that may have been shorter matters only if no slot was free meanwhile."""
        rows = rows[margins[rows] != 0]
        attempts, margin = self.ledger.attempts, margins[rows]
        ready, start = attempts.ready[rows], attempts.start[rows]
        busy = causes.seconds(ready - np.maximum(margin, 0), ready).get(Cause.QUEUED, 0.0)
        self.guessed[rows] = np.where(margin > 0, busy, np.minimum(-margin, start - ready))

    def _split_free_time(self, handovers: Floats) -> None:
        """Time beside a free slot is pick-up only as far as the floor."""
        parts, attempts = self.parts, self.ledger.attempts
        allowance = self.ledger.floor * (1 + attempts.unlisted)

        def move(source: Cause, target: Cause, seconds: Floats) -> None:
            parts[target] += seconds
            parts[source] -= seconds

        prompt = attempts.start - attempts.ready <= allowance
        move(Cause.UNSEEN, Cause.PICKUP, parts[Cause.UNSEEN] * prompt)
        move(Cause.PICKUP, Cause.QUEUED, np.clip(parts[Cause.PICKUP] - allowance, 0, handovers))
        move(Cause.PICKUP, Cause.IDLE, np.maximum(parts[Cause.PICKUP] - allowance, 0))
        if (margins := self.ledger.margins) is not None:
            # Where a deferral's length is a guess, a job that left a slot free was likely not due.
            late = parts[Cause.IDLE] * (margins != 0)
            move(Cause.IDLE, Cause.DEFER, late)
            self.guessed = np.maximum(self.guessed, late)
        if self.ledger.recorded:  # there was a worker and nothing held the job, so it was queued
            move(Cause.UNSEEN, Cause.QUEUED, parts[Cause.UNSEEN].copy())
        # Under a per-tenant limit, that limit is what left a slot free.
        under, at_limit = time_at_limit(self.ledger)
        move(Cause.IDLE, Cause.LIMIT, parts[Cause.IDLE] * under)
        unexplained = at_limit - parts[[Cause.LIMIT, Cause.PAUSED, Cause.PICKUP]].sum(axis=0)
        move(Cause.QUEUED, Cause.LIMIT, np.clip(unexplained, 0, parts[Cause.QUEUED]))

    def occupants(self, rows: Ints) -> list[Occupant]:
        """Say what ran while these attempts were queued, the greatest share first."""
        lines = self.ledger.lines
        seconds = np.zeros(len(lines))
        for workers, waits in self._by_workers(rows).items():
            used = self._slot_time(workers, waits)
            queued = sum(self.parts[Cause.QUEUED, each].sum() for each in waits.values())
            seconds += used / (used.sum() or 1) * queued
        shares: defaultdict[tuple[str, int, str], float] = defaultdict(float)
        for line, share in zip(lines, (seconds / (seconds.sum() or 1)).tolist(), strict=True):
            if share > 0:
                shares[line.lane, line.priority, line.task] += share
        return [Occupant(*key, shares[key]) for key in sorted(shares, key=lambda k: -shares[k])]

    def occupancy(self, rows: Ints) -> float:
        """Give the share of the slots that really ran jobs while these attempts were queued."""
        used = offered = 0.0
        for workers, waits in self._by_workers(rows).items():
            queued = sum(self.parts[Cause.QUEUED, each].sum() for each in waits.values())
            used += self._slot_time(workers, waits).sum()
            offered += queued * sum(worker.slots or 1 for worker in workers)
        return used / offered if offered else 1.0

    def workers_of(self, rows: Ints) -> set[Worker]:
        """Give the workers that these attempts were queued for."""
        return {worker for workers in self._by_workers(rows) for worker in workers}

    def _by_workers(self, rows: Ints) -> dict[tuple[Worker, ...], dict[int, Ints]]:
        """Sort the queued attempts by the workers that could take them, and then by group."""
        rows = rows[self.parts[Cause.QUEUED, rows] > 0]
        found: dict[tuple[Worker, ...], dict[int, Ints]] = defaultdict(dict)
        for group, chosen in rows_by(self._group_of[self.ledger.attempts.line[rows]]).items():
            found[self._constraints[group].pool.workers][group] = rows[chosen]
        return found

    def _slot_time(self, workers: tuple[Worker, ...], waits: dict[int, Ints]) -> Floats:
        """Total each line's running time, counted once for each wait that was queued meanwhile."""
        attempts = self.ledger.attempts
        times, changes = np.hstack([self._queueing(group, rows) for group, rows in waits.items()])
        order = np.argsort(times)
        runs = np.sort(self.slots.runs(*workers))  # roughly by time, which makes look-ups quick
        began = attempts.start[runs]
        ended = np.maximum(attempts.end[runs], began + _BRIEFEST)
        overlap = area(times[order], np.cumsum(changes[order])[:-1], began, ended)
        overlap *= attempts.held(runs)
        return np.bincount(attempts.line[runs], overlap, len(self.ledger.lines)).astype(float)

    def _queueing(self, group: int, rows: Ints) -> Floats:
        """Give the times at which the number of these attempts in the queue changed, and how."""
        waits = Spans(self.ledger.attempts.ready[rows], self.ledger.attempts.start[rows])
        causes = self._causes[group]
        edges = np.union1d(edges_of(waits), causes.edges[waits.cover(causes.edges)])
        queued = waits.depth(edges) * np.isin(causes.at(edges), _BUSY)
        return np.array([edges, np.diff(queued, prepend=0)])
