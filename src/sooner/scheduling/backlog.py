"""What a forecast starts from: the waiting and running jobs, the workers and the recent past."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from msgspec import Struct

from sooner.scheduling.history import History
from sooner.scheduling.kind import Kind
from sooner.scheduling.limits import Allowance, LimitKey, LimitRule

PARTS = 5  # of a window of arrivals
BURST = 2.0  # a part counts for at most this many times the median part


class Stretch(NamedTuple):
    """Jobs that follow each other in a line, and became ready evenly from `first` to `last`."""

    jobs: int
    first: float
    last: float


class RunningJob(NamedTuple):
    kind: Kind
    ready_at: float
    started_at: float
    pool: int | None  # a place in `pools`; None if its worker will take no other job


class Arrival(NamedTuple):
    at: float
    kind: Kind
    jobs: int = 1  # that it stands for, in a sample


class WorkerPool(Struct, frozen=True):
    """Workers that are alike, taken together."""

    slots: int
    kinds: frozenset[Kind]  # that they would start now: served, and neither paused nor gated
    reserve: int = 0
    policy: str = "learned"


class TenantShare(NamedTuple):
    weight: float = 1.0
    lead: float = 0.0  # its virtual time, over the lane's floor
    stands_for: int = 1  # tenants, in a sample; its lines hold the jobs of them all


class Backlog(Struct, kw_only=True):
    now: float
    lines: dict[Kind, list[Stretch]]
    running: Sequence[RunningJob]
    pools: Sequence[WorkerPool]
    histories: Mapping[Kind, History]
    arrivals: Sequence[Arrival] = ()
    shares: Mapping[tuple[int, str], TenantShare] = {}  # by priority and tenant
    limits: Mapping[str, Sequence[LimitRule]] = {}  # by task
    allowances: Mapping[LimitKey, Allowance] = {}
    costs: Mapping[Kind, Mapping[str, float]] = {}  # of a kind's mean job, by limit

    def jobs(self, kind: Kind) -> int:
        return sum(stretch.jobs for stretch in self.lines.get(kind, ()))

    def share(self, kind: Kind) -> TenantShare:
        return self.shares.get((kind.priority, kind.tenant)) or TenantShare()

    def can_start(self, kind: Kind) -> bool:
        return any(
            kind in pool.kinds and (kind.priority >= 0 or pool.slots > pool.reserve)
            for pool in self.pools
        )


def steady_rates(arrivals: Sequence[Arrival], now: float, window: float) -> dict[Kind, float]:
    """Jobs a second over the last `window` seconds. One bulk enqueue is no rate, so it is cut."""
    recent = [
        (int(max(0.0, now - each.at) / window * PARTS), each)
        for each in arrivals
        if now - each.at < window
    ]
    totals = Counter[int]()
    for part, each in recent:
        totals[part] += each.jobs
    most = BURST * median(totals[part] for part in range(PARTS))
    rates: dict[Kind, float] = {}
    for part, (_, kind, jobs) in recent if most else ():
        rates[kind] = rates.get(kind, 0.0) + jobs * min(1.0, most / totals[part]) / window
    return rates


def newcomers(arrivals: Sequence[Arrival], now: float, window: float) -> set[str]:
    """The tenants that came in the last `window` seconds, and not in as many before."""
    recent = {kind.tenant for at, kind, _ in arrivals if now - at < window}
    return recent - {kind.tenant for at, kind, _ in arrivals if 1 <= (now - at) / window < 2} - {""}
