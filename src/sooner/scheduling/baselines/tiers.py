"""Two policies of the Harbinger broker, which sorts jobs into short, middle and long tiers."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from sooner.core.kinds import Kind, unsized
from sooner.scheduling.estimator import MAX_HISTORIES, Estimator
from sooner.scheduling.fifo import Fifo
from sooner.scheduling.policy import Run
from sooner.scheduling.ranking import Ranking

SHORT, MIDDLE, LONG = range(3)
BINS, LOWEST, HIGHEST = 48, 0.001, 600.0
BIN_WIDTH = math.log(HIGHEST / LOWEST) / BINS
DECAY = 0.995
ENOUGH_RUNS = 20
WIDEST = 16  # A key whose p99 is over this many times its median is unpredictable.
IDLE = 1800.0  # A key that has been idle for this many seconds is no longer predicted.
PROMOTION_GAP = 0.5  # Under `weighted`, each tier promotes at most one job in this many seconds.


class Histogram:
    """Run times in geometric bins. Each run weighs more than the last, so old ones fade."""

    def __init__(self) -> None:
        self.runs = 0
        self.active_at = -math.inf
        self.usable_at = math.inf  # Only jobs that become ready after this are predicted from it.
        self._bins = [0.0] * BINS
        self._weight = 1.0

    def add(self, seconds: float) -> None:
        index = int(math.log(max(seconds, LOWEST) / LOWEST) / BIN_WIDTH)
        self._bins[min(index, BINS - 1)] += self._weight
        self._weight /= DECAY
        self.runs += 1
        if self._weight > 1e100:
            self._bins = [weight / self._weight for weight in self._bins]
            self._weight = 1.0

    def quantiles(self, *fractions: float) -> list[float]:
        sums = list(accumulate(self._bins))
        return [
            LOWEST * math.exp(BIN_WIDTH * (bisect_left(sums, sums[-1] * fraction) + 0.5))
            for fraction in fractions
        ]


class Predictor:
    """Predicts tiers as Harbinger does: from histograms in memory, and without size hints."""

    def __init__(self, estimator: Estimator) -> None:
        self.now = -math.inf  # The policy sets this to the end time of the run being learned.
        self._keys: dict[Kind, Histogram] = {}
        self._all = Histogram()
        estimator.observe(self._learn)

    def predict(self, kind: Kind, ready_at: float) -> tuple[int, float]:
        """Predict a job's tier (SHORT, MIDDLE or LONG) and run time, given when it became ready."""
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


class Tiers(Fifo):
    """Strict priority over the tiers. A job moves up one tier for each `aging` seconds it waits.

    Harbinger gives a job its tier at enqueue. Here, a job gets its tier when it becomes the oldest
    waiting job of its kind.
    """

    def __init__(self, predictor: Predictor, aging: float) -> None:
        super().__init__()
        self._predictor = predictor
        self._aging = aging
        self._tiers = [Ranking[Kind]() for _ in range(3)]  # Each ranks kinds by oldest job.
        self._placed: dict[Kind, tuple[int, float]] = {}  # Next job's tier and estimated seconds.
        self._unplaced: dict[Kind, float] = {}

    def set_head(self, kind: Kind, ready_at: float | None) -> None:
        head = self.heads.entries.get(kind)
        if head is None or head[0] != ready_at:
            self._replace_head(kind, ready_at)

    def pick(self, now: float) -> Kind | None:
        for kind, ready_at in self._unplaced.items():
            tier, _ = self._placed[kind] = self._predictor.predict(kind, ready_at)
            self._tiers[tier].put(kind, ready_at)
        self._unplaced.clear()
        return self._choose(now) if self.heads.order else None

    def reach(self, kind: Kind) -> float:
        return super().reach(kind) if len(self.heads.order) == 1 else -math.inf

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> int:
        self._replace_head(kind, head)
        return 0

    def stopped(self, run: Run, now: float, seconds: float) -> None:
        self._predictor.now = now

    def _replace_head(self, kind: Kind, ready_at: float | None) -> None:
        self.heads.put(kind, ready_at)
        if placed := self._placed.pop(kind, None):
            self._tiers[placed[0]].put(kind, None)
        self._unplaced.pop(kind, None)
        if ready_at is not None:
            self._unplaced[kind] = ready_at

    def _choose(self, now: float) -> Kind:
        fronts = []
        for tier, line in enumerate(self._tiers):
            if line.order:
                ready_at, _, kind = line.order[0]
                risen = min(tier, max(0.0, now - ready_at) // self._aging)
                entered_at = ready_at + risen * self._aging if risen else ready_at
                fronts.append((tier - risen, entered_at, kind))
        return min(fronts)[2]


class Promotion(NamedTuple):
    """A place in a higher tier's line. When it comes up, the oldest job of tier `origin` runs.

    Harbinger moves the job itself up a tier. Here a job cannot leave its kind's line, so this
    stands in for it.
    """

    entered_at: float
    origin: int


class Weighted(Tiers):
    """The tier that has had the least predicted run time, divided by its weight, goes next."""

    def __init__(self, predictor: Predictor, aging: float, weights: Sequence[float]) -> None:
        super().__init__(predictor, aging)
        self._weights = weights
        self._clocks: dict[int, float] = {}  # Only a tier that has jobs has a clock.
        self._promotions: list[list[Promotion]] = [[], [], []]
        self._promoted_at = [-math.inf] * 3
        self._turn = SHORT

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> int:
        tier, seconds = self._placed[kind]
        self._clocks[self._turn] += count * seconds / self._weights[self._turn]
        if count and tier != self._turn:
            del self._promotions[self._turn][0]
        return super().take(kind, count, head, now)

    def _choose(self, now: float) -> Kind:
        for promotions in self._promotions:
            if promotions:
                promotions[:] = [each for each in promotions if self._tiers[each.origin].order]
        for tier in MIDDLE, LONG:
            self._promote(tier, now)
        active = [tier for tier in (SHORT, MIDDLE, LONG) if self._has_jobs(tier)]
        if active != list(self._clocks):
            lowest = min((self._clocks[t] for t in active if t in self._clocks), default=0.0)
            self._clocks = {tier: self._clocks.get(tier, lowest) for tier in active}
        self._turn = min(active, key=self._clocks.__getitem__)
        return self._tiers[self._front(self._turn).origin].order[0][2]

    def _has_jobs(self, tier: int) -> bool:
        return bool(self._tiers[tier].order or self._promotions[tier])

    def _front(self, tier: int) -> Promotion:
        own, promotions = self._tiers[tier].order, self._promotions[tier]
        if promotions and (not own or promotions[0].entered_at < own[0][0]):
            return promotions[0]
        return Promotion(own[0][0], tier)

    def _promote(self, tier: int, now: float) -> None:
        if not self._has_jobs(tier) or now - self._promoted_at[tier] < PROMOTION_GAP:
            return
        front, above = self._front(tier), self._promotions[tier - 1]
        if now - front.entered_at < self._aging:
            return
        if above and now - self._tiers[self._front(tier - 1).origin].order[0][0] >= self._aging:
            return
        if front.origin != tier:
            del self._promotions[tier][0]
        above.append(Promotion(now, front.origin))
        self._promoted_at[tier] = now
