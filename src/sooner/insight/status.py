"""How a store stands right now: its jobs, its backlog, its workers and what has been learned."""

from collections import Counter, defaultdict

from msgspec import Struct

from sooner.core.kinds import NO_SIZE, Kind
from sooner.core.records import STATES, Selection, State, WorkerRecord
from sooner.insight import tenancy
from sooner.insight.alerts import Alert, Past, alerts
from sooner.insight.forecast import forecasts
from sooner.insight.forecast.model import backlog_of
from sooner.insight.obstacles import obstacle
from sooner.insight.snapshot import Snapshot, snapshot
from sooner.insight.tenancy import LimitStatus, TenantStatus
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.history import History
from sooner.store import Store
from sooner.store.queries import present
from sooner.store.queries.backlog import Waiting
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
    seen = snapshot(store)
    now, lines = seen.now, seen.ready + seen.overdue + seen.locked
    waiting = [(line, obstacle(seen, line)) for line in lines]
    with store.db.session() as session:
        put_off, failures = present.put_off(session, now), present.recent_failures(session, now)
        ended, external = present.recently_ended(session, now), present.external_tasks(session)
    external |= {line.kind.task: line.external for line in lines if line.external}
    kinds = _kinds(store.estimates.load_latest(TENANT_HISTORIES), seen.ready, now)
    jobs = {s: 0 if s == "ready" else store.jobs.count(Selection(states=(s,))) for s in STATES}
    jobs["ready"] = sum(line.jobs for line in seen.ready)
    slowest: dict[str, float] = {}
    for kind in kinds:
        if kind.runs and kind.estimate:
            slowest[kind.task] = max(slowest.get(kind.task, 0), kind.estimate)
    past = Past(put_off, failures, slowest, external, used=bool(kinds or any(jobs.values())))
    paused_tasks = sorted(name for scope, name in seen.paused if scope == "task")
    tasks = {*failures, *paused_tasks, *(kind.task for kind in kinds)}
    tasks |= {each.task for each in put_off} | {line.kind.task for line in lines}
    tasks |= {claim.kind.task for claim in seen.claims}
    backlog = backlog_of(store, seen)
    return Status(
        store=store.location,
        now=now,
        alerts=alerts(seen, waiting, past),
        jobs=jobs,
        running=len(seen.running),
        last_minute=ended,
        drain=forecasts.drain(seen, backlog),
        queues=_queues(seen, kinds, forecasts.slots_needed(seen, backlog, forecasts.TARGET_WAITS)),
        tasks=sorted(tasks),
        kinds=kinds,
        tenants=tenancy.busiest_tenants(store, seen, waiting),
        limits=tenancy.limits(seen, waiting),
        sampled=not all(line.counted for line in seen.ready),
        workers=[_worker(worker, seen.states[worker.id]) for worker in seen.workers],
        paused_tasks=paused_tasks,
        unserved=_unserved(seen),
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
    seen: Snapshot, kinds: list[KindStatus], needed: dict[float, dict[str, int]]
) -> list[QueueStatus]:
    names = {name for scope, name in seen.paused if scope == "queue"}
    names |= {line.kind.queue for line in seen.overdue} | {c.kind.queue for c in seen.claims}
    members: dict[str, list[KindStatus]] = {name: [] for name in names}
    for kind in kinds:
        members.setdefault(kind.queue, []).append(kind)
    running = Counter(run.kind.queue for run in seen.running)
    working = seen.in_state("working")
    return [
        QueueStatus(
            name=name,
            running=running[name],
            ready=sum(kind.ready for kind in own),
            oldest_wait=max((k.oldest_wait for k in own if k.oldest_wait), default=None),
            work=_work([kind for kind in own if kind.ready]),
            workers=sum(name in (worker.spec.queues or [name]) for worker in working),
            paused=("queue", name) in seen.paused,
            slots_needed={int(wait): slots.get(name, 0) for wait, slots in needed.items()},
        )
        for name, own in sorted(members.items())
    ]


def _work(kinds: list[KindStatus]) -> float | None:
    known = [kind.ready * kind.estimate for kind in kinds if kind.estimate is not None]
    return sum(known) if kinds and len(known) == len(kinds) else None


def _unserved(seen: Snapshot) -> dict[str, int]:
    lines = [(line.kind, line.jobs) for line in seen.ready + seen.overdue]
    lines += [(claim.kind, 1) for claim in seen.claims if claim.abandoned]
    unserved = Counter[str]()
    for kind, jobs in lines:
        if not seen.slots(kind).takers:
            unserved[kind.task] += jobs
    return dict(unserved)


def _worker(worker: WorkerRecord, state: str) -> WorkerStatus:
    spec = worker.spec
    return WorkerStatus(
        name=spec.name,
        state=state,
        queues=spec.queues,
        tasks=spec.tasks,
        policy=spec.policy,
        slots=spec.slots,
        running=min(worker.running, spec.slots or worker.running),
        started_at=worker.started_at,
        seen_at=worker.seen_at,
    )
