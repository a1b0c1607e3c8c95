"""What a waiting job shares with others: a limit, or the slots, with other tenants."""

from typing import NamedTuple

from sooner.core.limits import Allowance
from sooner.core.records import State
from sooner.store import Store
from sooner.store.queries import history, job_detail, present
from sooner.store.queries.job_detail import JobDetail
from sooner.store.sharing.limits import TaskLimits
from sooner.support.text import count, duration, limit_name


class AtLimit(NamedTuple):
    name: str
    summary: str
    filled_by: dict[str, State]  # the first few, if a job must end for it to open


def at_limit(store: Store, job: JobDetail, limits: TaskLimits) -> AtLimit | None:
    """Name the limit that is closed to a ready job now; of several, the last to open."""
    if not limits.get(job.task):
        return None
    with store.db.session() as session:
        costs = history.costs(session, [job.timing.seq]).get(job.timing.seq, {})
    opens_at, allowance = max(
        (
            (each.opens_at(costs.get(name, 1.0)), each)
            for (name, _), each in store.limits.allowances(limits, [job.kind]).items()
        ),
        key=lambda pair: pair[0],
    )
    if opens_at <= allowance.now:
        return None
    rule, filled_by = allowance.limit, {}
    if rule.concurrency and allowance.running >= rule.concurrency:
        tasks = [task for task, own in limits.items() if rule.name in (each.name for each in own)]
        with store.db.session() as session:
            filled_by = job_detail.running_of(
                session, tasks, job.tenant if rule.per_tenant else None
            )
    whose = f" for tenant {job.tenant!r}" if rule.per_tenant and job.tenant else ""
    summary = f"It is held: {limit_name(rule.name)}{whose} {_state(allowance, opens_at)}"
    return AtLimit(rule.name, summary, filled_by)


def _state(allowance: Allowance, opens_at: float) -> str:
    if opens_at == float("inf"):
        running = count(allowance.running, "job")
        return f"is full, with {running} running. It opens when one ends."
    state = "is on hold" if allowance.held_until >= opens_at else "has used up its rate"
    return f"{state}, and opens in {duration(opens_at - allowance.now)}."


def tenants_share(store: Store, job: JobDetail) -> str:
    """Say how the slots stand between a queued job's tenant and the others, if there are any."""
    with store.db.session() as session:
        runs = [run for run in present.running(session) if run.queue == job.queue]
    running = present.in_slots(runs, "tenant")
    if not job.tenant and not any(running):
        return ""
    weight = store.shares.weights([job.tenant]).get(job.tenant, 1)
    who = (
        f"tenant {job.tenant!r}, of weight {weight:g}, has"
        if job.tenant
        else "those with none have"
    )
    own, total = running.pop(job.tenant, 0), sum(running.values())
    told = f" Tenants share slot time: {who} {own:,} of the {count(own + total, 'running job')}"
    if most := max(filter(None, running), key=running.__getitem__, default=None):
        told += f", and {most!r} has {running[most]:,}"
    return f"{told}."
