"""Harbinger's predictor, which sorts keys into three tiers by their median run time."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from sooner.scheduling.estimator import MAX_HISTORIES, Estimator
from sooner.scheduling.kind import Kind, unsized

SHORT, MIDDLE, LONG = range(3)
BINS, LOWEST, HIGHEST = 48, 0.001, 600.0
STEP = math.log(HIGHEST / LOWEST) / BINS
DECAY = 0.995
ENOUGH_RUNS = 20
WIDEST = 16  # a key whose p99 is over this many medians is unpredictable
IDLE = 1800.0


class Histogram:
    """Geometric bins. Each run weighs more than the last, which is the same as decaying them."""

    def __init__(self) -> None:
        self.runs = 0
        self.active_at = -math.inf
        self.usable_at = math.inf  # when it last came to have enough runs, and recent ones
        self._bins = [0.0] * BINS
        self._weight = 1.0

    def add(self, seconds: float) -> None:
        index = int(math.log(max(seconds, LOWEST) / LOWEST) / STEP)
        self._bins[min(index, BINS - 1)] += self._weight
        self._weight /= DECAY
        self.runs += 1
        if self._weight > 1e100:
            self._bins = [weight / self._weight for weight in self._bins]
            self._weight = 1.0

    def quantiles(self, *fractions: float) -> list[float]:
        sums = list(accumulate(self._bins))
        return [
            LOWEST * math.exp(STEP * (bisect_left(sums, sums[-1] * fraction) + 0.5))
            for fraction in fractions
        ]


class Predictor:
    """Like Harbinger's, it is kept in memory only, and its keys have no size hints."""

    def __init__(self, estimator: Estimator) -> None:
        self.now = -math.inf  # when the runs that it hears of ended
        self._keys: dict[Kind, Histogram] = {}
        self._all = Histogram()
        estimator.observe(self._learn)

    def predict(self, kind: Kind, ready_at: float) -> tuple[int, float]:
        """The tier and the run time of a job that became ready at `ready_at`."""
        key = self._keys.get(unsized(kind))
        low, typical, high = self._all.quantiles(1 / 3, 1 / 2, 2 / 3)
        if key is None or not key.usable_at <= ready_at < key.active_at + IDLE:
            return MIDDLE, typical
        key.active_at = max(key.active_at, ready_at)
        median, p99 = key.quantiles(0.5, 0.99)
        if p99 > WIDEST * median:
            return MIDDLE, median
        return SHORT if median <= low else MIDDLE if median <= high else LONG, median

    def _learn(self, kind: Kind, seconds: Sequence[float]) -> None:
        if len(self._keys) >= MAX_HISTORIES:
            recent = sorted(self._keys.items(), key=lambda item: item[1].active_at)
            self._keys = dict(recent[MAX_HISTORIES // 2 :])
        name = unsized(kind)
        key = self._keys.get(name) or self._keys.setdefault(name, Histogram())
        for one in seconds:
            key.add(one)
            self._all.add(one)
        unusable = key.usable_at == math.inf or self.now >= key.active_at + IDLE
        if unusable and key.runs >= ENOUGH_RUNS:
            key.usable_at = self.now
        key.active_at = self.now
