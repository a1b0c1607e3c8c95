"""When a limit lets a job start: a count of running jobs, and a token bucket."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

EVERYONE = "\t"  # stands for the tenant in a limit that all tenants share; no name has a tab
# A worker wakes a little late for each start, which would lower a fast rate. So where starts are
# less than CATCH_UP_SPACING seconds apart, it may make up for CATCH_UP seconds of missed starts.
CATCH_UP = 0.01
CATCH_UP_SPACING = 0.05

LimitKey = tuple[str, str]  # a limit's name, and a tenant or EVERYONE


class LimitRule(Struct, frozen=True, omit_defaults=True):
    """What the jobs of some tasks may use, across all workers."""

    name: str
    concurrency: int | None = None
    rate: float | None = None  # how much cost its jobs may spend in a second
    burst: float | None = None  # how much may be spent at once; if None, starts are evenly spaced
    per_tenant: bool = False
    most: float | None = None  # the greatest cost that one job or batched call may have
    costed: bool = False  # this task's jobs carry costs; otherwise each costs 1

    def key(self, tenant: str) -> LimitKey:
        return self.name, tenant if self.per_tenant else EVERYONE

    @property
    def at_once(self) -> float:
        """About how many jobs this limit could let start at the same moment."""
        starts = int(self.burst or max(1, self.rate * CATCH_UP)) if self.rate else math.inf
        return min(self.concurrency or math.inf, starts)

    @property
    def slow(self) -> bool:
        """Whether one job's start may keep the next waiting for more than a second."""
        return self.rate is not None and (self.costed or self.rate < 1)

    @property
    def max_prefetch(self) -> float:
        """How many jobs under this limit a worker may claim before it has a free slot.

        A claim uses up rate even if the job is handed back, so this is at most a second's worth.
        """
        if not self.rate:
            return self.at_once
        if self.slow or (self.at_once < 2 and not self.per_tenant):
            return 0  # a prefetched job may start late, too close to the next start for the rate
        return min(self.at_once, int(self.rate))


TaskLimits = Mapping[str, Sequence[LimitRule]]  # by task


class Allowance(Struct, gc=False):
    """How much of a limit is in use at the time `now`, by one tenant or by everyone."""

    limit: LimitRule
    now: float
    running: int = 0
    debt: float = 0.0  # the cost of started jobs; it falls by the limit's rate each second
    held_until: float = 0.0
    # The largest cost in `debt`. It stands in for a missing burst, so that a small job need wait
    # only for its own cost to be paid off, and not for all of a large job's.
    largest: float = 0.0

    def refill(self, debt: float, since: float) -> None:
        rate = self.limit.rate or 0.0
        least = 0.0 if self.limit.burst else -rate * CATCH_UP
        self.debt = max(least, debt - rate * max(0.0, self.now - since))
        self.largest = self.largest if self.debt > 0 else 0.0

    def opens_at(self, cost: float) -> float:
        """Return when a job of this cost could start, or infinity if another must end first."""
        limit, at = self.limit, max(self.now, self.held_until)
        burst = limit.burst or self.largest
        if limit.rate and (over := self.debt - max(0.0, burst - cost)) > 1e-9:
            at = max(at, self.now + max(over / limit.rate, 1e-6))
        full = limit.concurrency is not None and self.running >= limit.concurrency
        return math.inf if full and at == self.now else at

    def take(self, cost: float) -> None:
        self.running, self.largest = self.running + 1, max(self.largest, cost)
        if rate := self.limit.rate:
            catches_up = cost < rate * CATCH_UP_SPACING
            self.debt = (self.debt if catches_up else max(0.0, self.debt)) + cost
