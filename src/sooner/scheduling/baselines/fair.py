"""Gives each key an equal share of slot time. A key is a kind without its size bin."""

import math

from sooner.core.kinds import Kind, unsized
from sooner.scheduling.estimator import MAX_HISTORIES, Estimator
from sooner.scheduling.fifo import Fifo
from sooner.scheduling.policy import Run
from sooner.scheduling.ranking import Ranking


class Fair(Fifo):
    """The waiting key that has had the least slot time goes next.

    A job is charged its estimate when it is taken, and the difference when it ends.
    """

    def __init__(self, estimator: Estimator) -> None:
        super().__init__()
        self._estimate = estimator.estimate
        self._lines: dict[Kind, Ranking[Kind]] = {}  # For each waiting key, its kinds by age.
        self._turns: Ranking[Kind] = Ranking()  # The waiting keys, by the slot time used.
        self._clocks: dict[Kind, float] = {}  # The slot time that each key has used.
        self._least_clock = 0.0  # An idle key's slot time is raised to this, so it saves no credit.
        self._advances: dict[Kind, float] = {}  # The charges for jobs that have not started yet.
        self._planned_at = -math.inf

    def set_head(self, kind: Kind, ready_at: float | None) -> None:
        self.heads.put(kind, ready_at)
        key = unsized(kind)
        line = self._lines.get(key) or self._lines.setdefault(key, Ranking())
        line.put(kind, ready_at)
        if not line.order:
            del self._lines[key]
        self._charge(key, 0.0)

    def pick(self, now: float) -> Kind | None:
        if now != self._planned_at:  # Refund time charged for jobs picked but never started.
            self._planned_at = now
            while self._advances:
                key, advance = self._advances.popitem()
                self._charge(key, -advance)
        turns = self._turns.order
        return self._lines[turns[0][2]].order[0][2] if turns else None

    def reach(self, kind: Kind) -> float:
        return super().reach(kind) if len(self._lines) == 1 else -math.inf

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> int:
        key = unsized(kind)
        advance = count * self._estimate(kind, -math.inf)
        self._advances[key] = self._advances.get(key, 0.0) + advance
        self._clocks[key] += advance
        return super().take(kind, count, head, now)

    def started(self, run: Run) -> None:
        key = unsized(run.kind)
        run.note = self._advances.pop(key, 0.0)
        self._least_clock = max(self._least_clock, self._clocks.get(key, 0.0) - run.note)

    def stopped(self, run: Run, now: float, seconds: float) -> None:
        self._charge(unsized(run.kind), seconds - run.note)
        if len(self._clocks) > len(self._lines) + MAX_HISTORIES:
            self._clocks = {key: self._clocks[key] for key in self._lines}

    def _charge(self, key: Kind, seconds: float) -> None:
        clock = self._clocks.get(key, self._least_clock) + seconds
        if key not in self._turns.entries:
            clock = max(clock, self._least_clock)
        self._clocks[key] = clock
        line = self._lines.get(key)
        self._turns.put(key, clock if line else None, line.order[0][0] if line else 0.0)
