"""Shortest first, under the promise. docs/scheduler.md has the proof."""

import math

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.fifo import Fifo
from sooner.scheduling.kind import Kind
from sooner.scheduling.policy import Run
from sooner.scheduling.ranking import Ranking

OVERTAKES, IN_TURN = 1, -1


class Learned(Fifo):
    """The kind with the least estimate goes next, but half of the slots are owed to the oldest.

    A run overtakes if an older job is waiting when it starts. Overtakers may hold half of the
    busy slots. What cannot be halved by counting (an odd slot, or strings of tiny jobs) is halved
    by time: their debt is the slot time they have used beyond that of the runs that went in turn,
    and they stop while it is over one longest run. With no such allowance, a lone slot would give
    one short job for each long one. Credit is not kept.
    """

    def __init__(self, estimator: Estimator, priority: int) -> None:
        super().__init__()
        self._estimate = estimator.estimate
        self._shortest = Ranking()
        self._stale: set[Kind] = set()  # waiting kinds to rank again
        estimator.subscribe(priority, self._changed)
        self._lead = 0  # running overtakers less running others: the rate at which debt grows
        self._debt = 0.0
        self._debt_at = 0.0
        self._longest = 0.0  # the longest run of this backlog
        self._taken = 0  # what the takes at `_taken_at` will add to the lead, once they start
        self._taken_at = -math.inf
        self._free = True  # whether the last pick was free to overtake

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
        return self._pick_shortest(now) if self._free and len(oldest) > 1 else oldest[0][2]

    def reach(self, kind: Kind) -> float:
        return math.inf if self._free else super().reach(kind)

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> None:
        if now != self._taken_at:
            self._taken, self._taken_at = 0, now
        if count:
            self._taken += IN_TURN if kind == self.heads.order[0][2] else OVERTAKES
        self.set_head(kind, head)

    def started(self, run: Run) -> None:
        oldest = self.heads.order
        if oldest:
            debt = self._debt + self._lead * (run.started_at - self._debt_at)
            self._debt = debt if debt > 0 else 0.0
            run.note = OVERTAKES if oldest[0][0] < run.ready_at else IN_TURN
        else:
            self._debt = self._longest = 0.0  # nobody is left to owe it to
            run.note = IN_TURN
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

    def _changed(self, kind: Kind) -> None:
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
