"""First in, first out."""

import math
from collections.abc import Collection

from sooner.core.kinds import Kind
from sooner.scheduling.policy import Policy, Run
from sooner.scheduling.ranking import Ranking


class Fifo(Policy):
    """The oldest waiting job goes next. The other policies for one priority extend this class."""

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

    def changed(self, kind: Kind) -> None:
        """Hook: the run time estimate for jobs of `kind` changed, other than by time passing."""

    def set_others(self, others: Collection[Run], own: Collection[Run], now: float) -> None:
        """Hook: before jobs are picked, receive the jobs running on other workers and here."""
