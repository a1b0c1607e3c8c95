"""How tenants and limits stand right now, in a time and a space that do not grow with tenants."""

from collections import Counter, defaultdict
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE
from sooner.store import Store
from sooner.store.jobs.kinds import kind_id
from sooner.store.queries import ready_counts
from sooner.store.queries.present import Running, Waiting, in_slots
from sooner.store.queries.ready_counts import TOP_TENANTS
from sooner.store.sharing.limits import TaskLimits
from sooner.support.text import duration

MAX_PAUSED = 200  # tenants whose jobs are counted exactly even in a sample
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class TenantStatus(Struct):
    name: str
    running: int
    ready: int
    oldest_wait: float | None
    weight: float
    paused: bool
    limit: str | None  # one that is closed to some of its jobs


class LimitStatus(Struct):
    name: str  # "task NAME" for a task's own `concurrency=` and `rate=`
    concurrency: int | None
    rate: float | None  # a second
    burst: float | None
    per_tenant: bool
    running: int
    ready: int
    held: int  # those ready jobs that it is closed to
    hold: float | None  # seconds left of a hold on everyone

    def allows(self) -> str:
        parts = [f"{self.concurrency:,} at once"] if self.concurrency else []
        if rate := self.rate:
            unit = next((u for u, seconds in _UNITS.items() if rate * seconds >= 1), "d")
            parts.append(f"{rate * _UNITS[unit]:,.6g}/{unit}")
        if self.burst:
            parts.append(f"bursts of {self.burst:,.6g}")
        told = (", ".join(parts) or "any") + " for each tenant" * self.per_tenant
        return f"{told}; on hold for {duration(self.hold)}" if self.hold else told


class Tenancy(NamedTuple):
    ready: list[Waiting]  # all tenants count as one in these, but for paused ones
    tenants: list[TenantStatus]
    limits: list[LimitStatus]
    sampled: bool


def tenancy(
    store: Store, running: list[Running], paused: set[str], limits: TaskLimits, now: float
) -> Tenancy:
    busy = in_slots(running, "tenant")
    busiest = [name for name, _ in busy.most_common(TOP_TENANTS)]
    # One tenant of each task keeps a sample from missing a rare task.
    groups = [kind_id(group) for group in store.shares.open_groups(0)]
    others = [share.tenant for share in store.shares.least_served(groups, 1)] if groups else []
    with store.db.session() as session:
        lines, exact = ready_counts.ready(
            session, [*busiest, *sorted(paused)[:MAX_PAUSED], *others]
        )
    holds = _mark_limited(store, lines, limits)

    waiting = ready_counts.by_tenant(
        [ln for ln in lines if exact is None or ln.kind.tenant in exact]
    )
    top = {*busiest, *(name for name, _ in waiting.most_common(TOP_TENANTS))}
    tenants = _tenants(store, top, busy, lines, paused, now) if any(top) else []
    statuses = _limits(limits, running, lines, holds)
    return Tenancy(_merged(lines, paused), tenants, statuses, exact is not None)


def _mark_limited(store: Store, lines: list[Waiting], limits: TaskLimits) -> dict[str, float]:
    """Note on each line a limit that is closed to it. Return what is left of holds on everyone."""
    if not limits:
        return {}
    limited = [line for line in lines if line.kind.task in limits]
    anyone = [Kind("", 0, task, tenant=EVERYONE) for task in limits]
    allowances = store.limits.allowances(limits, [*anyone, *(line.kind for line in limited)])
    for line in limited:
        costs = msgspec.json.decode(line.costs) if line.costs else {}
        for rule in limits[line.kind.task]:
            allowance = allowances[rule.key(line.kind.tenant)]
            if allowance.opens_at(costs.get(rule.name, 1.0)) > allowance.now:
                line.limit = rule.name
    return {
        name: each.held_until - each.now
        for (name, tenant), each in allowances.items()
        if tenant == EVERYONE and each.held_until > each.now
    }


def _tenants(
    store: Store,
    names: set[str],
    busy: Counter[str],
    lines: list[Waiting],
    paused: set[str],
    now: float,
) -> list[TenantStatus]:
    weights, own = store.shares.weights(names), defaultdict(list)
    for line in lines:
        own[line.kind.tenant].append(line)
    tenants = [
        TenantStatus(
            name=name,
            running=busy[name],
            ready=sum(line.jobs for line in own[name]),
            oldest_wait=max((max(0.0, now - line.oldest) for line in own[name]), default=None),
            weight=weights.get(name, 1.0),
            paused=name in paused,
            limit=next((line.limit for line in own[name] if line.limit), None),
        )
        for name in names
    ]
    return sorted(tenants, key=lambda tenant: (-tenant.running, -tenant.ready, tenant.name))


def _limits(
    limits: TaskLimits, running: list[Running], lines: list[Waiting], holds: dict[str, float]
) -> list[LimitStatus]:
    found = {
        r.name: LimitStatus(
            r.name, r.concurrency, r.rate, r.burst, r.per_tenant, 0, 0, 0, holds.get(r.name)
        )
        for own in limits.values()
        for r in own
    }
    for task, jobs in in_slots(running, "task").items():
        for rule in limits.get(task, ()):
            found[rule.name].running += jobs
    for line in lines:
        for rule in limits.get(line.kind.task, ()):
            found[rule.name].ready += line.jobs
            found[rule.name].held += line.jobs * (line.limit == rule.name)
    return sorted(found.values(), key=lambda limit: (-limit.held, -limit.ready, limit.name))


def _merged(lines: list[Waiting], paused: set[str]) -> list[Waiting]:
    merged: dict[object, Waiting] = {}
    for line in lines:
        kind = line.kind if line.kind.tenant in paused else line.kind._replace(tenant="")
        if same := merged.get((kind, line.limit)):
            same.jobs, same.oldest = same.jobs + line.jobs, min(same.oldest, line.oldest)
        else:
            merged[kind, line.limit] = replace(line, kind=kind)
    return list(merged.values())
