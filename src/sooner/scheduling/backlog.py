"""What a forecast starts from: the waiting and running jobs, the workers and the recent past."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from statistics import median
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sooner.core.kinds import Kind
from sooner.core.limits import Allowance, LimitKey, LimitRule
from sooner.scheduling.history import History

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
    pool: int | None  # an index into `pools`; None if its worker will take no other job


class Arrival(NamedTuple):
    at: float
    kind: Kind
    jobs: int = 1  # how many it stands for, in a sample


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

    def cost(self, kind: Kind, limit: LimitRule) -> float:
        return self.costs.get(kind, {}).get(limit.name, 1.0)

    def can_start(self, kind: Kind) -> bool:
        return any(
            kind in pool.kinds and (kind.priority >= 0 or pool.slots > pool.reserve)
            for pool in self.pools
        )

    def out_of_view(self, kinds: Collection[Kind]) -> dict[str, list[Kind]]:
        """Return the tenants that workers cannot see yet, in the order in which they will.

        Of very many tenants, workers read only the least served. `kinds` are oldest first. Only
        tenants with all their jobs in the top lane are held back.
        """
        unseen: dict[str, list[Kind]] = {}
        if kinds and any(each.stands_for > 1 for each in self.shares.values()):
            top = max(kind.priority for kind in kinds)
            shown = {kind.tenant for kind in kinds if kind.priority < top} | {""}
            for kind in sorted(kinds, key=lambda kind: self.share(kind).lead):
                if kind.tenant not in shown:
                    unseen.setdefault(kind.tenant, []).append(kind)
        return unseen


class Allowances:
    """A copy of a backlog's limits, to be spent on a clock that starts at 0."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._copies: dict[LimitKey, Allowance] = {}

    def of(self, kind: Kind, now: float) -> list[tuple[LimitKey, Allowance, float]]:
        """Each limit of the kind as it stands now, and what one job costs of it."""
        backlog, found = self._backlog, []
        for limit in backlog.limits.get(kind.task, ()):
            key = limit.key(kind.tenant)
            if (allowance := self._copies.get(key)) is None:
                allowance = copy(backlog.allowances.get(key) or Allowance(limit, backlog.now))
                if limit.per_tenant:
                    allowance.limit = _together(limit, backlog.share(kind).stands_for)
                allowance.now, allowance.held_until = 0.0, allowance.held_until - backlog.now
                self._copies[key] = allowance
            since, allowance.now = allowance.now, now
            allowance.refill(allowance.debt, since)
            found.append((key, allowance, backlog.cost(kind, limit)))
        return found


def _together(limit: LimitRule, tenants: int) -> LimitRule:
    """The limits of so many tenants, as one."""
    sizes = {name: getattr(limit, name) for name in ("concurrency", "rate", "burst")}
    return replace(limit, **{name: size and size * tenants for name, size in sizes.items()})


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
