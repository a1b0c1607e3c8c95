"""What a forecast starts from: the waiting and running jobs, the workers and the recent past."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from statistics import median
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sooner.core.kinds import Kind
from sooner.core.limits import Allowance, LimitKey, LimitRule
from sooner.scheduling.history import History
from sooner.store.queries.backlog import Segment

PARTS = 5  # a window of arrivals is cut into so many
BURST = 2.0  # a part counts for at most this many times the median part
ARRIVING_KINDS = 200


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
    kinds: frozenset[Kind]  # those that they serve, and that are neither paused nor gated
    reserve: int = 0
    policy: str = "learned"


class TenantShare(NamedTuple):
    weight: float = 1.0
    lead: float = 0.0  # how far its virtual time is ahead of a newcomer's
    tenants: int = 1  # more than one if it is made of many tenants' jobs


class Backlog(Struct, kw_only=True):
    now: float
    lines: dict[Kind, list[Segment]]
    running: Sequence[RunningJob]
    pools: Sequence[WorkerPool]
    histories: Mapping[Kind, History]
    arrivals: Sequence[Arrival] = ()
    shares: Mapping[tuple[int, str], TenantShare] = {}  # by priority and tenant
    limits: Mapping[str, Sequence[LimitRule]] = {}  # by task
    allowances: Mapping[LimitKey, Allowance] = {}
    costs: Mapping[Kind, Mapping[str, float]] = {}  # of a kind's mean job, by limit

    def jobs(self, kind: Kind) -> int:
        return sum(segment.jobs for segment in self.lines.get(kind, ()))

    def share(self, kind: Kind) -> TenantShare:
        return self.shares.get((kind.priority, kind.tenant)) or TenantShare()

    def cost(self, kind: Kind, limit: LimitRule) -> float:
        return self.costs.get(kind, {}).get(limit.name, 1.0)

    def limits_of(self, kind: Kind) -> Sequence[LimitRule]:
        """Where a kind stands for many tenants, their own limits are added up."""
        tenants = self.share(kind).tenants
        return [
            _times(limit, tenants) if limit.per_tenant and tenants > 1 else limit
            for limit in self.limits.get(kind.task, ())
        ]

    def can_start(self, kind: Kind) -> bool:
        return any(
            kind in pool.kinds and (kind.priority >= 0 or pool.slots > pool.reserve)
            for pool in self.pools
        )


class Allowances:
    """A copy of a backlog's limits, to be spent on a clock that starts at 0."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._copies: dict[LimitKey, Allowance] = {}

    def of(self, kind: Kind, now: float) -> list[tuple[LimitKey, Allowance, float]]:
        """Give each limit of the kind as it stands now, and what one job costs of it."""
        backlog, found = self._backlog, []
        for limit in backlog.limits_of(kind):
            key = limit.key(kind.tenant)
            if (allowance := self._copies.get(key)) is None:
                allowance = copy(backlog.allowances.get(key) or Allowance(limit, backlog.now))
                allowance.limit, allowance.now = limit, 0.0
                allowance.held_until -= backlog.now
                self._copies[key] = allowance
            since, allowance.now = allowance.now, now
            allowance.refill(allowance.debt, since)
            found.append((key, allowance, backlog.cost(kind, limit)))
        return found


def _times(limit: LimitRule, factor: int) -> LimitRule:
    sizes = {name: getattr(limit, name) for name in ("concurrency", "rate", "burst")}
    return replace(limit, **{name: size and size * factor for name, size in sizes.items()})


def of_few_kinds(arrivals: list[Arrival]) -> list[Arrival]:
    """Keep the kinds that arrived last, and give each other arrival one of those kinds in turn.

    `arrivals` has the newest first.
    """
    kept = set(list(dict.fromkeys(each.kind for each in arrivals))[:ARRIVING_KINDS])
    models = [each.kind for each in arrivals if each.kind in kept]
    return [
        each if each.kind in kept else each._replace(kind=models[n % len(models)])
        for n, each in enumerate(arrivals)
    ]


def steady_rates(arrivals: Sequence[Arrival], now: float, window: float) -> dict[Kind, float]:
    """Give each kind's jobs a second over the last `window` seconds, with bulk enqueues cut."""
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
    """Name the tenants that sent jobs in the last `window` seconds, but not in the one before."""
    recent = {kind.tenant for at, kind, _ in arrivals if now - at < window}
    return recent - {kind.tenant for at, kind, _ in arrivals if 1 <= (now - at) / window < 2} - {""}
