"""The tables of tenants and of limits in `status`."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from sooner.core.limits import EVERYONE
from sooner.insight.obstacles import Obstacle
from sooner.insight.snapshot import Snapshot
from sooner.store import Store
from sooner.store.queries.backlog import TOP_TENANTS, Waiting
from sooner.support.text import duration

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class TenantStatus(Struct):
    name: str
    running: int
    ready: int
    oldest_wait: float | None
    weight: float
    paused: bool
    limit: str | None  # a limit that some of its jobs wait for


class LimitStatus(Struct):
    name: str  # "task NAME" for a task's own `concurrency=` and `rate=`
    concurrency: int | None
    rate: float | None  # a second
    burst: float | None
    per_tenant: bool
    running: int
    ready: int
    held: int  # the ready jobs whose obstacle it is
    hold: float | None  # the seconds that are left of a hold on all its tenants

    def allows(self) -> str:
        parts = [f"{self.concurrency:,} at once"] if self.concurrency else []
        if rate := self.rate:
            unit = next((u for u, seconds in _UNITS.items() if rate * seconds >= 1), "d")
            parts.append(f"{rate * _UNITS[unit]:,.6g}/{unit}")
        if self.burst:
            parts.append(f"bursts of {self.burst:,.6g}")
        told = (", ".join(parts) or "any") + " for each tenant" * self.per_tenant
        return f"{told}; on hold for {duration(self.hold)}" if self.hold else told


def busiest_tenants(
    store: Store, snapshot: Snapshot, waiting: Sequence[tuple[Waiting, Obstacle]]
) -> list[TenantStatus]:
    """List the tenants with most jobs running or ready, unless no job names a tenant."""
    running = Counter(run.kind.tenant for run in snapshot.running)
    ready = snapshot.ready_by_tenant()
    names = {name for jobs in (running, ready) for name, _ in jobs.most_common(TOP_TENANTS)}
    if not any(names):
        return []
    weights, waits, limits = store.shares.weights(names), defaultdict(list), {}
    for line, found in waiting:
        if line.state == "ready":
            waits[line.kind.tenant].append(max(0.0, snapshot.now - line.oldest))
        if found.limit:
            limits[line.kind.tenant] = found.limit
    tenants = [
        TenantStatus(
            name=name,
            running=running[name],
            ready=ready[name],
            oldest_wait=max(waits[name], default=None),
            weight=weights.get(name, 1.0),
            paused=("tenant", name) in snapshot.paused,
            limit=limits.get(name),
        )
        for name in names
    ]
    return sorted(tenants, key=lambda tenant: (-tenant.running, -tenant.ready, tenant.name))


def limits(snapshot: Snapshot, waiting: Sequence[tuple[Waiting, Obstacle]]) -> list[LimitStatus]:
    rows = {}
    for rule in (rule for rules in snapshot.limits.values() for rule in rules):
        allowance = snapshot.allowances[rule.name, EVERYONE]
        hold = max(0.0, allowance.held_until - allowance.now) or None
        rows[rule.name] = LimitStatus(
            rule.name, rule.concurrency, rule.rate, rule.burst, rule.per_tenant, 0, 0, 0, hold
        )
    for run in snapshot.running:
        for rule in snapshot.limits.get(run.kind.task, ()):
            rows[rule.name].running += 1
    for line, found in waiting:
        for rule in snapshot.limits.get(line.kind.task, ()) if line.state == "ready" else ():
            rows[rule.name].ready += line.jobs
            rows[rule.name].held += line.jobs * (found.limit == rule.name)
    return sorted(rows.values(), key=lambda limit: (-limit.held, -limit.ready, limit.name))
