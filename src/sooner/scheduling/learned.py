"""Shortest first, under the promise."""

import math

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.fifo import Fifo
from sooner.scheduling.kind import Kind
from sooner.scheduling.policy import Run
from sooner.scheduling.ranking import Ranking


class Learned(Fifo):
    """The kind with the least estimate goes next, but half of slot time is owed to the oldest."""

    def __init__(self, estimator: Estimator, priority: int) -> None:
        super().__init__()
        self._estimate = estimator.estimate
        self._shortest = Ranking()
        self._stale: set[Kind] = set()
        estimator.subscribe(priority, self._stale.add)
        self._debt = 0.0
        self._rate = 0
        self._now = -math.inf

    def set_head(self, kind: Kind, ready_at: float | None) -> None:
        self.heads.put(kind, ready_at)
        if ready_at is None:
            self._shortest.put(kind, None)
        elif kind not in self._shortest.entries:
            self._stale.add(kind)

    def pick(self, now: float) -> Kind | None:
        self._advance(now)
        heads, shortest = self.heads, self._shortest
        for kind in self._stale:
            if head := heads.entries.get(kind):
                shortest.put(kind, self._estimate(kind, now), head[0])
        self._stale.clear()
        if not heads.order or self._debt > 0:
            return super().pick(now)
        while True:
            ranked, tie, kind = shortest.order[0]
            estimate = self._estimate(kind, now)
            if estimate <= ranked:
                return kind
            shortest.put(kind, estimate, tie)

    def reach(self, kind: Kind) -> float:
        return super().reach(kind) if self._debt > 0 else math.inf

    def started(self, run: Run) -> None:
        self._advance(run.started_at)
        order = self.heads.order
        run.note = 1 if order and order[0][0] < run.ready_at else -1
        self._rate += run.note

    def stopped(self, run: Run, now: float, seconds: float) -> None:
        self._advance(now)
        self._rate -= run.note
        self._debt = max(0.0, self._debt + run.note * (seconds - (now - run.started_at)))

    def _advance(self, now: float) -> None:
        if self._rate:
            self._debt = max(0.0, self._debt + self._rate * max(0.0, now - self._now))
        self._now = max(now, self._now)
