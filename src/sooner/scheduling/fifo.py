"""First in, first out."""

import math

from sooner.core.kinds import Kind
from sooner.scheduling.policy import LanePolicy
from sooner.scheduling.ranking import Ranking


class Fifo(LanePolicy):
    """The oldest head goes next. The other policies build on its list of heads."""

    def __init__(self) -> None:
        self.heads: Ranking[Kind] = Ranking()

    def waiting(self) -> bool:
        return bool(self.heads.order)

    def oldest(self) -> float:
        return self.heads.order[0][0]

    def set_head(self, kind: Kind, ready_at: float | None) -> None:
        self.heads.put(kind, ready_at)

    def pick(self, now: float) -> Kind | None:
        order = self.heads.order
        return order[0][2] if order else None

    def reach(self, kind: Kind) -> float:
        order = self.heads.order
        return order[1][0] if len(order) > 1 else math.inf
