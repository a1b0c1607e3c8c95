"""A simulation's waiting jobs, in order of arrival within each kind."""

import math
from array import array
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import accumulate

from sooner.core.kinds import Kind
from sooner.scheduling.policy import Policy, Run


class Lines:
    """Keeps waiting jobs by row, which is their order of arrival, and tells a policy the oldest."""

    def __init__(self, policy: Policy, arrivals: Sequence[float]) -> None:
        self._policy = policy
        # Tied arrival times are nudged one float apart, so that a policy sees them in row order.
        apart = accumulate(arrivals, lambda last, at: max(at, math.nextafter(last, math.inf)))
        self._ready = array("d", apart)
        # A heap of waiting job indexes per kind, so that a preempted job regains its old place.
        self.rows: dict[Kind, list[int]] = {}

    def add(self, kind: Kind, row: int) -> None:
        line = self.rows.setdefault(kind, [])
        heappush(line, row)
        if line[0] == row:
            self._policy.set_head(kind, self._ready[row])

    def take(self, now: float) -> tuple[int, Run]:
        """Remove the waiting job that the policy picks to run next. Return its index and run."""
        kind = self._policy.pick(now)
        assert kind is not None
        line = self.rows[kind]
        row = heappop(line)
        if not line:
            del self.rows[kind]
        mark = self._policy.take(kind, 1, self._ready[line[0]] if line else None, now)
        return row, Run(kind, self._ready[row], now, mark)

    def remove(self, task: str) -> list[int]:
        """Remove all waiting jobs of a task, and return their indexes in order of arrival."""
        rows = []
        for kind in [kind for kind in self.rows if kind.task == task]:
            rows += self.rows.pop(kind)
            self._policy.set_head(kind, None)
        return sorted(rows)
