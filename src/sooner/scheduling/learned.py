"""Shortest first, under the promise. docs/bounds.md has the proof."""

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
    """The jobs that run on all workers, during one plan of one of them."""

    lead: int  # the sum of their marks
    unmarked: bool  # whether some job is on its own worker's account
    own: int  # how many run on this worker

    def counts_next(self, in_debt: bool) -> bool:
        """Whether the next job goes in the fleet's count, and not on this worker's account."""
        odd_slot = self.lead == 0 and not self.unmarked and self.own % 2 == 0
        return self.lead > 0 or not (odd_slot or in_debt)

    def add(self, mark: int) -> None:
        self.lead += mark
        self.unmarked |= not mark
        self.own += 1


class Learned(Fifo):
    """The kind with the least estimate goes next, but half of the slots are owed to the oldest.

    A run overtakes if an older job is waiting when it starts. Overtakers may hold half of the
    busy slots. What cannot be halved by counting (an odd slot, or strings of tiny jobs) is halved
    by time: their debt is the slot time they have used beyond that of the runs that went in turn,
    and they stop while it is over one longest run. With no such allowance, a lone slot would give
    one short job for each long one. Credit is not kept.

    Beside other workers, slots are counted over the whole fleet: a job's mark tells the others
    whether it overtook. What cannot be counted is left unmarked, on its own worker's account.
    """

    def __init__(self, estimator: Estimator) -> None:
        super().__init__()
        self._estimate = estimator.estimate
        self._shortest: Ranking[Kind] = Ranking()
        self._stale: set[Kind] = set()  # waiting kinds to rank again
        self._lead = 0  # of unmarked runs, overtakers less others: the rate at which debt grows
        self._debt = 0.0
        self._debt_at = 0.0
        self._longest = 0.0  # the longest run of this backlog
        self._taken = 0  # what the takes at `_taken_at` will add to the lead, once they start
        self._taken_at = -math.inf
        self._free = True  # whether the last pick was free to overtake
        self._fleet: FleetCount | None = None
        self._counted = False  # whether the last pick goes in the fleet's count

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
        debt = self._debt + self._lead * (now - self._debt_at)
        self._free = lead <= 0 and debt <= self._longest
        if self._fleet is not None:
            self._counted = self._fleet.counts_next(in_debt=debt > self._longest)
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
        debt = self._debt + self._lead * (now - self._debt_at)
        if not self.heads.order or debt > max(self._longest, now - run.started_at):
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
            debt = self._debt + self._lead * (run.started_at - self._debt_at)
            self._debt = debt if debt > 0 else 0.0
            run.note = OVERTAKES if oldest[0][0] < run.ready_at else IN_TURN
        else:
            self._debt = self._longest = 0.0  # nobody is left to owe it to
            run.note = IN_TURN
        if run.mark:
            run.note = 0
        self._debt_at = run.started_at
        self._lead += run.note
        self._taken = 0

    def stopped(self, run: Run, now: float, seconds: float) -> None:
        unseen = seconds - (now - run.started_at)
        debt = self._debt + self._lead * (now - self._debt_at) + run.note * unseen
        self._debt = debt if debt > 0 else 0.0
        self._debt_at = now
        self._lead -= run.note
        if seconds > self._longest:
            self._longest = seconds

    def changed(self, kind: Kind) -> None:
        if kind in self.heads.entries:
            self._stale.add(kind)

    def _pick_shortest(self, now: float) -> Kind:
        shortest, heads = self._shortest, self.heads.entries
        for kind in self._stale:
            shortest.put(kind, self._estimate(kind, now), heads[kind][0])
        self._stale.clear()
        # Estimates grow unannounced while jobs run, so a rank is a lower bound: check the winner.
        while True:
            ranked, tie, kind = shortest.order[0]
            estimate = self._estimate(kind, now)
            if estimate <= ranked:
                return kind
            shortest.put(kind, estimate, tie)
