"""Harbinger's two policies: three tiers in strict order, or sharing slot time by weight."""

import math
from collections import deque
from collections.abc import Sequence

from sooner.scheduling.fifo import Fifo
from sooner.scheduling.kind import Kind
from sooner.scheduling.policy import Run
from sooner.scheduling.predictor import LONG, MIDDLE, SHORT, Predictor
from sooner.scheduling.ranking import Entry, Ranking

PROMOTION_GAP = 0.5


class Tiers(Fifo):
    """Strict priority over the tiers. A job moves up one tier for each `aging` seconds it waits.

    Harbinger gives a job its tier at enqueue. Here it gets it on becoming its kind's head.
    """

    def __init__(self, predictor: Predictor, aging: float) -> None:
        super().__init__()
        self._predictor = predictor
        self._aging = aging
        self._tiers = Ranking(), Ranking(), Ranking()  # the heads of each, by age
        self._placed: dict[Kind, tuple[int, float]] = {}  # each head's tier and predicted seconds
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

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> None:
        self._replace_head(kind, head)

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
                steps = min(tier, max(0.0, now - ready_at) // self._aging)
                entered_at = ready_at + steps * self._aging if steps else ready_at
                fronts.append((tier - steps, entered_at, kind))
        return min(fronts)[2]


class Weighted(Tiers):
    """The tier with the lowest virtual clock goes next, and is charged the predicted run time.

    A kind's line cannot be split, so a promotion is a place at the back of the tier above, which
    the oldest job of the tier below takes when its turn comes.
    """

    def __init__(self, predictor: Predictor, aging: float, weights: Sequence[float]) -> None:
        super().__init__(predictor, aging)
        self._weights = weights
        self._clocks: dict[int, float] = {}  # of the tiers that hold jobs
        self._places: tuple[deque[float], ...] = deque(), deque(), deque()  # when each was made
        self._promoted_at = [-math.inf] * 3
        self._turn = SHORT

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> None:
        tier, seconds = self._placed[kind]
        self._clocks[self._turn] += count * seconds / self._weights[self._turn]
        if tier != self._turn:
            self._places[self._turn].popleft()
        super().take(kind, count, head, now)

    def _choose(self, now: float) -> Kind:
        for tier in SHORT, MIDDLE:
            self._promote_into(tier, now)
        active = [t for t in (SHORT, MIDDLE, LONG) if self._tiers[t].order or self._places[t]]
        if active != list(self._clocks):
            lowest = min((self._clocks[t] for t in active if t in self._clocks), default=0.0)
            self._clocks = {tier: self._clocks.get(tier, lowest) for tier in active}
        self._turn = min(active, key=self._clocks.__getitem__)
        return self._front(self._turn)[2]

    def _front(self, tier: int) -> Entry:
        own, places = self._tiers[tier].order, self._places[tier]
        promoted = places and (not own or places[0] < own[0][0])
        return self._tiers[tier + 1].order[0] if promoted else own[0]

    def _promote_into(self, tier: int, now: float) -> None:
        below, places = self._tiers[tier + 1].order, self._places[tier]
        if not below:
            places.clear()
        elif (
            now - below[0][0] >= self._aging
            and now - self._promoted_at[tier] >= PROMOTION_GAP
            and not (places and now - self._front(tier)[0] >= self._aging)
        ):
            places.append(now)
            self._promoted_at[tier] = now
