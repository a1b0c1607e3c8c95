"""How a store stands right now: its jobs, its backlog, its workers and what has been learned."""

from collections import Counter, defaultdict

from msgspec import Struct

from sooner.core.kinds import NO_SIZE, Kind
from sooner.core.records import STATES, Selection, State, WorkerRecord
from sooner.insight.alerts import Alert, Facts, alerts
from sooner.insight.forecast import forecasts
from sooner.insight.tenancy import LimitStatus, TenantStatus, tenancy
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.history import History
from sooner.store import Store
from sooner.store.queries import present
from sooner.store.queries.present import PutOff, Running, Waiting, worker_state
from sooner.support.text import duration

TENANT_HISTORIES = 1000  # the newest that a kind's figures are made of


class KindStatus(Struct):
    """A kind, with all its tenants together."""

    task: str
    queue: str
    priority: int
    label: str
    sizes: tuple[int, int] | None  # of its size hints: from the first, and below the second
    ready: int
    oldest_wait: float | None
    runs: int
    estimate: float | None  # None until a job of its task has succeeded
    spread: float | None
    error: float | None  # of recent predictions, as a fraction of the time really taken


class QueueStatus(Struct):
    name: str
    running: int  # in a live worker's slot
    ready: int
    oldest_wait: float | None
    work: float | None  # of its ready jobs together; None if there are none, or one is not learned
    workers: int  # that serve it and are neither stopping nor silent
    paused: bool
    slots_needed: dict[int, int]  # by target wait, in seconds

    @property
    def work_figure(self) -> str:
        return "unknown" if self.ready and self.work is None else duration(self.work)


class WorkerStatus(Struct):
    name: str
    state: str  # working, stopping, or silent if it has missed several renewals
    queues: tuple[str, ...] | None  # None for every queue
    tasks: tuple[str, ...] | None
    policy: str
    slots: int | None
    running: int
    started_at: float
    seen_at: float


class Status(Struct):
    store: str
    now: float
    alerts: list[Alert]  # what holds jobs at this moment, worst first
    jobs: dict[State, int]
    running: int  # in a live worker's slot; `jobs` counts every claim, even a dead worker's
    last_minute: dict[State, int]  # the jobs that succeeded and failed in it
    drain: forecasts.Drain
    queues: list[QueueStatus]
    tasks: list[str]  # that have a history, a pause, or jobs that are due, running or failing
    kinds: list[KindStatus]
    tenants: list[TenantStatus]  # the busiest; none unless some job names a tenant
    limits: list[LimitStatus]
    sampled: bool  # so many tenants wait that queues', kinds' and limits' backlogs are estimates
    workers: list[WorkerStatus]
    paused_tasks: list[str]
    unserved: dict[str, int]  # by task: jobs that are due or abandoned, which no worker would take
    successes: dict[str, int]  # ever, by task
    external: dict[str, str]  # by task that is only recorded here: the other queue that runs it
    follows: dict[str, str]  # by task with size="auto": what its run time follows, in a sentence


def status(store: Store) -> Status:
    workers, paused = store.workers.live(), store.control.paused()
    paused_tenants = {name for scope, name in paused if scope == "tenant"}
    with store.db.session() as session:
        now = session.now()
        put_off = present.put_off(session, now)
        running, holds = present.running(session), present.holds(session)
        overdue = present.overdue(session, paused_tenants, now)
        ended = present.recently_ended(session, now)
        failures = present.recent_failures(session, now)
    limits = {task: own for worker in workers for task, own in worker.spec.limits.items()}
    limits |= store.workers.limits()
    ready, tenants, by_limit, sampled = tenancy(store, running, paused_tenants, limits, now)
    waiting = ready + overdue
    with store.db.session() as session:
        external = present.external_tasks(session, waiting)
    kinds = _kinds(store.estimates.load_latest(TENANT_HISTORIES), ready, now)
    jobs = {s: 0 if s == "ready" else store.jobs.count(Selection(states=(s,))) for s in STATES}
    jobs["ready"] = sum(line.jobs for line in ready)
    slowest: dict[str, float] = {}
    for kind in kinds:
        if kind.runs and kind.estimate:
            slowest[kind.task] = max(slowest.get(kind.task, 0), kind.estimate)
    facts = Facts(
        now=now,
        waiting=waiting,
        running=running,
        put_off=put_off,
        workers=workers,
        paused=paused,
        holds=holds,
        slowest=slowest,
        failures=failures,
        tenants={tenant.name: tenant.ready for tenant in tenants},
        limits=limits,
        external=external,
        used=bool(kinds or any(jobs.values())),
    )
    paused_tasks = sorted(name for scope, name in paused if scope == "task")
    active: list[Kind | KindStatus | Running | PutOff] = [*kinds, *running, *put_off]
    active += [line.kind for line in waiting]
    seen = forecasts.look(store, waiting)
    needed = forecasts.slots_needed(seen, waiting, forecasts.TARGET_WAITS)
    return Status(
        store=store.location,
        now=now,
        alerts=alerts(facts),
        jobs=jobs,
        running=present.in_slots(running, "queue").total(),
        last_minute=ended,
        drain=forecasts.drain(seen),
        queues=_queues(kinds, facts, needed),
        tasks=sorted({*failures, *paused_tasks, *(each.task for each in active)}),
        kinds=kinds,
        tenants=tenants,
        limits=by_limit,
        sampled=sampled,
        workers=[_worker(worker, now) for worker in workers],
        paused_tasks=paused_tasks,
        unserved=_unserved(facts),
        follows={task: recipe.sentence() for task, recipe in sorted(store.recipes.load().items())},
        successes={task: int(n) for task, n in store.estimates.totals("succeeded").items()},
        external=external,
    )


def mean_by_runs(weighted: list[tuple[float | None, int]]) -> float | None:
    known = [(value, runs) for value, runs in weighted if value is not None and runs]
    total = sum(runs for _, runs in known)
    return sum(value * runs for value, runs in known) / total if total else None


def _kinds(histories: dict[Kind, History], ready: list[Waiting], now: float) -> list[KindStatus]:
    estimator = Estimator()
    tenants: defaultdict[Kind, list[Kind]] = defaultdict(list)
    for kind, history in histories.items():
        estimator.load(kind, history)
        tenants[Kind(*kind[:5])].append(kind)
    lines: defaultdict[Kind, list[Waiting]] = defaultdict(list)
    for line in ready:
        lines[Kind(*line.kind[:5])].append(line)
    kinds = []
    for kind in sorted({*tenants, *lines}, key=lambda kind: (kind.task, kind)):
        own = [(each, histories[each]) for each in tenants[kind]]
        estimate = mean_by_runs([(estimator.estimate(each, now), h.runs) for each, h in own])
        if estimate is None and estimator.known(kind):
            estimate = estimator.estimate(kind, now)
        kinds.append(
            KindStatus(
                task=kind.task,
                queue=kind.queue,
                priority=kind.priority,
                label=kind.label,
                sizes=_sizes(kind),
                ready=sum(line.jobs for line in lines[kind]),
                oldest_wait=max(
                    (max(0.0, now - line.oldest) for line in lines[kind]), default=None
                ),
                runs=sum(history.runs for _, history in own),
                estimate=estimate,
                spread=mean_by_runs([(history.spread, history.runs) for _, history in own]),
                error=mean_by_runs([(history.error, history.runs) for _, history in own]),
            )
        )
    return kinds


def _sizes(kind: Kind) -> tuple[int, int] | None:
    return None if kind.size_bin == NO_SIZE else (2**kind.size_bin // 2, 2**kind.size_bin)


def _queues(
    kinds: list[KindStatus], facts: Facts, needed: dict[float, dict[str, int]]
) -> list[QueueStatus]:
    names = {name for scope, name in facts.paused if scope == "queue"}
    names |= {line.kind.queue for line in facts.waiting} | {run.queue for run in facts.running}
    members: dict[str, list[KindStatus]] = {name: [] for name in names}
    for kind in kinds:
        members.setdefault(kind.queue, []).append(kind)
    running = present.in_slots(facts.running, "queue")
    staying = [
        worker.spec for worker in facts.workers if worker_state(worker, facts.now) == "working"
    ]
    return [
        QueueStatus(
            name=name,
            running=running[name],
            ready=sum(kind.ready for kind in own),
            oldest_wait=max((k.oldest_wait for k in own if k.oldest_wait), default=None),
            work=_work([kind for kind in own if kind.ready]),
            workers=sum(name in (spec.queues or [name]) for spec in staying),
            paused=("queue", name) in facts.paused,
            slots_needed={int(wait): slots.get(name, 0) for wait, slots in needed.items()},
        )
        for name, own in sorted(members.items())
    ]


def _work(kinds: list[KindStatus]) -> float | None:
    known = [kind.ready * kind.estimate for kind in kinds if kind.estimate is not None]
    return sum(known) if kinds and len(known) == len(kinds) else None


def _unserved(facts: Facts) -> dict[str, int]:
    lines = [(line.kind, line.jobs) for line in facts.waiting]
    lines += [(Kind(run.queue, 0, run.task), run.jobs) for run in facts.running if run.abandoned]
    unserved = Counter[str]()
    for kind, jobs in lines:
        if not facts.takers(kind):
            unserved[kind.task] += jobs
    return dict(unserved)


def _worker(worker: WorkerRecord, now: float) -> WorkerStatus:
    spec = worker.spec
    return WorkerStatus(
        name=spec.name,
        state=worker_state(worker, now),
        queues=spec.queues,
        tasks=spec.tasks,
        policy=spec.policy,
        slots=spec.slots,
        running=min(worker.running, spec.slots or worker.running),
        started_at=worker.started_at,
        seen_at=worker.seen_at,
    )
