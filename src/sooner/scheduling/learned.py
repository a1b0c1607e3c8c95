"""Shortest first, with a bound on every job's wait. docs/scheduler.md has the proof."""

import math
from collections.abc import Collection

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.fifo import Fifo
from sooner.scheduling.policy import Run
from sooner.scheduling.ranking import Ranking

OVERTAKES, IN_TURN = 1, -1


class FleetCount(Struct, gc=False):
    """A count of the jobs that all workers run, which one worker keeps while it makes a plan."""

    lead: int  # the sum of their marks: how many more overtook than went in turn
    unmarked: bool  # some job is left out of `lead`, and counts toward its own worker's debt
    own: int  # how many run on this worker

    def counts_next(self, in_debt: bool) -> bool:
        """Whether the next job counts in the all-worker tally of jobs that overtook older ones.

        If not, this worker alone accounts for it, by run time. `lead` is the tally: running jobs
        that overtook, less those that did not. `in_debt`: overtakers have had too much time here.
        """
        odd_slot = self.lead == 0 and not self.unmarked and self.own % 2 == 0
        return self.lead > 0 or not (odd_slot or in_debt)

    def add(self, mark: int) -> None:
        self.lead += mark
        self.unmarked |= not mark
        self.own += 1


class Learned(Fifo):
    """The kind with the least estimate goes next, but half of the slots are owed to the oldest.

    A run overtakes if an older job is waiting when it starts. Overtakers may hold half of the
    busy slots. An odd slot and batches of tiny jobs cannot be halved by counting, so they are
    halved by time. The overtakers' debt is the slot time that they have used beyond that of the
    other runs, and they stop while it exceeds the longest run. Without that allowance, a lone slot
    would run only one short job for each long one.

    With several workers, slots are counted over the whole fleet: a job's mark tells the others
    whether it overtook. A job in an odd slot has no mark, and counts toward its worker's debt.
    """

    def __init__(self, estimator: Estimator) -> None:
        super().__init__()
        self._estimate = estimator.estimate
        self._shortest: Ranking[Kind] = Ranking()
        self._stale: set[Kind] = set()  # waiting kinds to rank again
        self._lead = 0  # unmarked runs that overtook, less those that did not; debt per second
        self._debt = 0.0
        self._debt_at = 0.0
        self._longest = 0.0  # the longest run since a job last started with none waiting
        self._taken = 0  # what the jobs taken at `_taken_at` will add to `_lead` when they start
        self._taken_at = -math.inf
        self._free = True  # whether the last pick was allowed to overtake older jobs
        self._fleet: FleetCount | None = None
        self._counted = False  # whether the last pick is counted in `_fleet`

    def set_head(self, kind: Kind, ready_at: float | None) -> None:
        self.heads.put(kind, ready_at)
        if ready_at is None:
            self._shortest.put(kind, None)
            self._stale.discard(kind)
        elif kind not in self._shortest.entries:
            self._stale.add(kind)

    def pick(self, now: float) -> Kind | None:
        oldest = self.heads.order
        if not oldest:
            return None
        lead = self._lead + self._taken if now == self._taken_at else self._lead
        in_debt = self._debt_by(now) > self._longest
        self._free = lead <= 0 and not in_debt
        if self._fleet is not None:
            self._counted = self._fleet.counts_next(in_debt)
            if self._counted:
                self._free = self._fleet.lead < 0
        return self._pick_shortest(now) if self._free and len(oldest) > 1 else oldest[0][2]

    def reach(self, kind: Kind) -> float:
        return math.inf if self._free else super().reach(kind)

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> int:
        if now != self._taken_at:
            self._taken, self._taken_at = 0, now
        mark = 0
        if count:
            turn = IN_TURN if kind == self.heads.order[0][2] else OVERTAKES
            if self._fleet is not None:
                mark = turn if self._counted else 0
                self._fleet.add(mark)
            self._taken += turn - mark
        self.set_head(kind, head)
        return mark

    def rival(self, run: Run, now: float) -> Kind | None:
        if not self.heads.order or self._debt_by(now) > max(self._longest, now - run.started_at):
            return None
        if self._fleet is None:
            free = self._lead - run.note <= 0
        else:
            free = self._fleet.lead - run.mark <= (-1 if run.mark else 0)
        return self._pick_shortest(now) if free else None

    def set_others(self, others: Collection[Run], own: Collection[Run], now: float) -> None:
        marks = [run.mark for runs in (others, own) for run in runs]
        self._fleet = FleetCount(sum(marks), 0 in marks, len(own)) if others else None

    def started(self, run: Run) -> None:
        oldest = self.heads.order
        if oldest:
            self._debt = max(0.0, self._debt_by(run.started_at))
            run.note = OVERTAKES if oldest[0][0] < run.ready_at else IN_TURN
        else:
            self._debt = self._longest = 0.0  # nothing waits, so forget past overtaking
            run.note = IN_TURN
        if run.mark:
            run.note = 0
        self._debt_at = run.started_at
        self._lead += run.note
        self._taken = 0

    def stopped(self, run: Run, now: float, seconds: float) -> None:
        unseen = seconds - (now - run.started_at)
        self._debt = max(0.0, self._debt_by(now) + run.note * unseen)
        self._debt_at = now
        self._lead -= run.note
        self._longest = max(self._longest, seconds)

    def changed(self, kind: Kind) -> None:
        if kind in self.heads.entries:
            self._stale.add(kind)

    def _debt_by(self, now: float) -> float:
        return self._debt + self._lead * (now - self._debt_at)

    def _pick_shortest(self, now: float) -> Kind:
        shortest, heads = self._shortest, self.heads.entries
        for kind in self._stale:
            shortest.put(kind, self._estimate(kind, now), heads[kind][0])
        self._stale.clear()
        # Estimates grow while jobs run, so re-sort the first entry if its stored one is too low.
        while True:
            ranked, tie, kind = shortest.order[0]
            estimate = self._estimate(kind, now)
            if estimate <= ranked:
                return kind
            shortest.put(kind, estimate, tie)
