"""How a store stands right now: its jobs, its backlog, its workers and what has been learned."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from sooner.core.kinds import NO_SIZE, Kind
from sooner.core.limits import EVERYONE
from sooner.core.records import STATES, Selection, State, WorkerRecord
from sooner.insight.alerts import Alert, alerts, longest_wait
from sooner.insight.forecast import forecasts
from sooner.insight.forecast.backlog import backlog_of
from sooner.insight.forecast.run_times import RunTimes
from sooner.insight.forecast.slots import slots_needed
from sooner.insight.obstacles import obstacle
from sooner.scheduling.history import History
from sooner.store import Store
from sooner.store.queries.backlog import TOP_TENANTS, by_tenant, jobs_in
from sooner.store.queries.present import Snapshot, tenant_holds
from sooner.support.grouping import grouped
from sooner.support.text import duration

TENANT_HISTORIES = 1000  # a kind's figures are made from this many of the newest tenants' histories
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class KindStatus(Struct):
    """Jobs of one task, queue, priority, label and size range, over all tenants."""

    task: str
    queue: str
    priority: int
    label: str
    sizes: tuple[int, int] | None  # its jobs' sizes are at least the first, and below the second
    ready: int
    oldest_wait: float | None
    runs: int
    estimate: float | None  # this is None until a job of its task has succeeded
    spread: float | None
    error: float | None  # how far off recent predictions were, as a fraction of the real time
    suspends: bool  # its jobs are flows that wait, so a run is only the part between two waits


class QueueStatus(Struct):
    name: str
    running: int  # the jobs that are in a live worker's slot
    ready: int
    oldest_wait: float | None
    work: float | None  # the ready jobs' run time; None if there are none, or it is not known
    workers: int  # those that serve it, and are neither stopping nor silent
    paused: bool
    slots_needed: dict[int, int]  # by target wait, in seconds

    @property
    def work_figure(self) -> str:
        return "unknown" if self.ready and self.work is None else duration(self.work)


class TenantStatus(Struct):
    name: str
    running: int
    ready: int
    oldest_wait: float | None
    weight: float
    paused: bool
    limit: str | None  # a limit that some of its jobs wait for


class LimitStatus(Struct):
    name: str  # this is "task NAME" for a task's own `concurrency=` and `rate=`
    concurrency: int | None
    rate: float | None  # per second
    burst: float | None
    per_tenant: bool
    running: int
    ready: int
    held: int  # the ready jobs that wait for this limit, and not for something else
    hold: float | None  # the seconds left of a `Limit.hold` that closes it to all tenants
    tenant_holds: dict[str, float]  # the same for the few tenants with the longest holds

    def allows(self) -> str:
        parts = [f"{self.concurrency:,} at once"] if self.concurrency else []
        if rate := self.rate:
            unit = next((u for u, seconds in _UNITS.items() if rate * seconds >= 1), "d")
            parts.append(f"{rate * _UNITS[unit]:,.6g}/{unit}")
        if self.burst:
            parts.append(f"bursts of {self.burst:,.6g}")
        told = (", ".join(parts) or "any") + " for each tenant" * self.per_tenant
        holds = [f"on hold for {duration(self.hold)}"] if self.hold else []
        holds += (f"tenant {t} on hold for {duration(s)}" for t, s in self.tenant_holds.items())
        return "; ".join([told, *holds])


class WorkerStatus(Struct):
    name: str
    state: str  # working, stopping, or silent if it has missed several renewals of its lease
    queues: tuple[str, ...] | None  # None means every queue but those in `avoids`
    avoids: tuple[str, ...]
    tasks: tuple[str, ...] | None
    policy: str
    slots: int | None
    running: int
    started_at: float
    seen_at: float


class Status(Struct):
    store: str
    now: float
    alerts: list[Alert]  # what keeps jobs from starting or ending now, worst first
    jobs: dict[State, int]
    running: int  # the jobs in live workers' slots; `jobs` also counts those of dead workers
    last_minute: dict[State, int]  # how many jobs succeeded and failed in the last minute
    drain: forecasts.Drain
    queues: list[QueueStatus]
    tasks: list[str]  # those with a history, a pause, or jobs that wait, run or fail
    kinds: list[KindStatus]
    tenants: list[TenantStatus]  # the busiest ones, if any job names a tenant
    limits: list[LimitStatus]
    sampled: bool  # so many tenants wait that queues', kinds' and limits' backlogs are estimates
    workers: list[WorkerStatus]
    paused_tasks: list[str]
    unserved: dict[str, int]  # by task: jobs that are due or abandoned, which no worker would take
    successes: dict[str, int]  # by task: how many jobs have ever succeeded
    external: dict[str, str]  # by task that is only recorded here: the other queue that runs it
    follows: dict[str, str]  # by task with size="auto": what its run time follows, in a sentence


def status(store: Store) -> Status:
    seen = Snapshot(store)
    backlog, waiting = backlog_of(store, seen), seen.ready + seen.deferred
    kinds = list(_kinds(seen, store.estimates.load_latest(TENANT_HISTORIES)))
    jobs = {s: 0 if s == "ready" else store.jobs.count(Selection(states=(s,))) for s in STATES}
    jobs["ready"] = jobs_in(seen.ready)
    learned = grouped((kind for kind in kinds if kind.runs), lambda kind: kind.task)
    slowest = {task: max(kind.estimate or 0 for kind in own) for task, own in learned.items()}
    paused_tasks = sorted(name for scope, name in seen.paused if scope == "task")
    tasks = {line.kind.task for line in waiting} | {claim.kind.task for claim in seen.claims}
    needed = {wait: slots_needed(backlog, wait) for wait in forecasts.TARGET_WAITS}
    return Status(
        store=store.location,
        now=seen.now,
        alerts=alerts(seen, slowest, needed[forecasts.USUAL_WAIT]),
        jobs=jobs,
        running=len(seen.running),
        last_minute={"succeeded": 0, "failed": 0, **seen.ended},
        drain=forecasts.drain(seen, backlog),
        queues=list(_queues(seen, kinds, needed)),
        tasks=sorted(tasks.union(seen.failures, paused_tasks, (kind.task for kind in kinds))),
        kinds=kinds,
        tenants=sorted(_tenants(store, seen), key=lambda t: (-t.running, -t.ready, t.name)),
        limits=sorted(_limits(store, seen), key=lambda it: (-it.held, -it.ready, it.name)),
        sampled=not all(line.counted for line in seen.ready),
        workers=[_worker(worker, seen.states[worker.id]) for worker in seen.workers],
        paused_tasks=paused_tasks,
        unserved=_unserved(seen),
        follows={task: recipe.sentence() for task, recipe in sorted(store.recipes.load().items())},
        successes={task: int(n) for task, n in store.estimates.totals("succeeded").items()},
        external=seen.external,
    )


def mean_by_runs(rows: Sequence[History | KindStatus], figure: str) -> float | None:
    """Average one figure over the rows that have it, weighting each row by its runs."""
    known = [row for row in rows if row.runs and getattr(row, figure) is not None]
    total = sum(row.runs for row in known)
    return sum(getattr(row, figure) * row.runs for row in known) / total if total else None


def _kinds(seen: Snapshot, histories: dict[Kind, History]) -> Iterator[KindStatus]:
    times = RunTimes(histories)
    tenants = grouped(histories, lambda kind: Kind(*kind[:5]))
    lines = grouped(seen.ready, lambda line: Kind(*line.kind[:5]))
    for kind in sorted({*tenants, *lines}, key=lambda kind: (kind.task, kind)):
        own = [histories[each] for each in tenants[kind]]
        yield KindStatus(
            task=kind.task,
            queue=kind.queue,
            priority=kind.priority,
            label=kind.label,
            sizes=None if kind.size_bin == NO_SIZE else (2**kind.size_bin // 2, 2**kind.size_bin),
            ready=jobs_in(lines[kind]),
            oldest_wait=longest_wait(seen, lines[kind]) or None,
            runs=sum(history.runs for history in own),
            estimate=mean_by_runs(own, "mean") or times.predicted(kind),
            spread=mean_by_runs(own, "spread"),
            error=mean_by_runs(own, "error"),
            suspends=kind.task in seen.suspending,
        )


def _queues(
    seen: Snapshot, kinds: list[KindStatus], needed: dict[int, dict[str, int]]
) -> Iterator[QueueStatus]:
    members = grouped(kinds, lambda kind: kind.queue)
    names = {name for scope, name in seen.paused if scope == "queue"}
    names |= {line.kind.queue for line in seen.due} | {claim.kind.queue for claim in seen.claims}
    running = Counter(run.kind.queue for run in seen.running)
    for name in sorted(names.union(members)):
        ready = [kind for kind in members[name] if kind.ready]
        work = [
            kind.ready * kind.estimate
            for kind in ready
            if kind.estimate is not None and not kind.suspends
        ]
        yield QueueStatus(
            name=name,
            running=running[name],
            ready=sum(kind.ready for kind in ready),
            oldest_wait=max((kind.oldest_wait or 0.0 for kind in ready), default=None),
            work=sum(work) if ready and len(work) == len(ready) else None,
            workers=sum(each.spec.takes_queue(name) for each in seen.in_state("working")),
            paused=("queue", name) in seen.paused,
            slots_needed={wait: slots.get(name, 0) for wait, slots in needed.items()},
        )


def _tenants(store: Store, seen: Snapshot) -> Iterator[TenantStatus]:
    """Describe the tenants with most jobs running or ready, unless no job names a tenant."""
    running, ready = Counter(run.kind.tenant for run in seen.running), by_tenant(seen.ready)
    names = {name for jobs in (running, ready) for name, _ in jobs.most_common(TOP_TENANTS)}
    weights, lines = store.shares.weights(names), grouped(seen.ready, lambda line: line.kind.tenant)
    for name in names if any(names) else ():
        yield TenantStatus(
            name=name,
            running=running[name],
            ready=ready[name],
            oldest_wait=longest_wait(seen, lines[name]) or None,
            weight=weights.get(name, 1.0),
            paused=("tenant", name) in seen.paused,
            limit=next(filter(None, (obstacle(seen, line).limit for line in lines[name])), None),
        )


def _limits(store: Store, seen: Snapshot) -> Iterable[LimitStatus]:
    rows, holds = {}, tenant_holds(store) if seen.limits else {}
    for rule in (rule for rules in seen.limits.values() for rule in rules):
        allowance = seen.allowances[rule.name, EVERYONE]
        hold = max(0.0, allowance.held_until - allowance.now) or None
        sizes = rule.concurrency, rule.rate, rule.burst
        own = holds.get(rule.name, {})
        rows[rule.name] = LimitStatus(rule.name, *sizes, rule.per_tenant, 0, 0, 0, hold, own)
    for run in seen.running:
        for rule in seen.limits.get(run.kind.task, ()):
            rows[rule.name].running += 1
    for line in seen.ready:
        for rule in seen.limits.get(line.kind.task, ()):
            rows[rule.name].ready += line.jobs
            rows[rule.name].held += line.jobs * (obstacle(seen, line).limit == rule.name)
    return rows.values()


def _unserved(seen: Snapshot) -> dict[str, int]:
    lines = [(line.kind, line.jobs) for line in seen.due]
    lines += [(claim.kind, 1) for claim in seen.claims if claim.abandoned]
    unserved = Counter[str]()
    for kind, jobs in lines:
        if not seen.slots(kind).takers:
            unserved[kind.task] += jobs
    return dict(unserved)


def _worker(worker: WorkerRecord, state: str) -> WorkerStatus:
    spec, times = worker.spec, (worker.started_at, worker.seen_at)
    running = min(worker.running, spec.slots or worker.running)
    serves = spec.queues, spec.avoids, spec.tasks
    return WorkerStatus(spec.name, state, *serves, spec.policy, spec.slots, running, *times)
