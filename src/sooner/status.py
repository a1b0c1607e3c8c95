"""How a store stands right now: its jobs, its backlog, its workers and what has been learned."""

from collections import defaultdict

from msgspec import Struct

from sooner.scheduling.estimator import Estimator, History
from sooner.scheduling.kind import NO_SIZE, Kind
from sooner.store import Store
from sooner.store.records import STATES, Scope, Selection, State, WorkerRecord


class KindStatus(Struct):
    task: str
    queue: str
    priority: int
    label: str
    sizes: tuple[int, int] | None  # of its size hints: from the first, and below the second
    ready: int
    oldest_wait: float | None
    runs: int
    estimate: float | None  # None until some job has succeeded
    spread: float | None
    error: float | None  # of recent predictions, as a fraction of the time really taken


class QueueStatus(Struct):
    name: str
    ready: int
    oldest_wait: float | None
    work: float | None  # the predicted run time of its ready jobs, together
    workers: int
    paused: bool


class WorkerStatus(Struct):
    name: str
    queues: tuple[str, ...] | None  # None for every queue
    policy: str
    slots: int | None
    running: int
    started_at: float
    seen_at: float


class Status(Struct):
    store: str
    now: float
    jobs: dict[State, int]
    queues: list[QueueStatus]
    kinds: list[KindStatus]
    workers: list[WorkerStatus]
    paused_tasks: list[str]
    unserved: dict[str, int]  # ready jobs that no live worker would take, by task
    successes: dict[str, int]  # ever, by task


def status(store: Store) -> Status:
    with store.db.session() as session:
        now = session.now()
    backlog = {line.kind: line for line in store.jobs.backlog()}
    histories, workers, paused = (
        store.estimates.load(),
        store.workers.live(),
        store.control.paused(),
    )
    estimator = Estimator()
    for kind, history in histories.items():
        estimator.adopt(kind, history)

    kinds = []
    unserved: defaultdict[str, int] = defaultdict(int)
    for kind in sorted({*histories, *backlog}, key=lambda kind: (kind.task, kind)):
        history, line = histories.get(kind) or History(), backlog.get(kind)
        kinds.append(
            KindStatus(
                task=kind.task,
                queue=kind.queue,
                priority=kind.priority,
                label=kind.label,
                sizes=_sizes(kind),
                ready=line.jobs if line else 0,
                oldest_wait=max(0.0, now - line.oldest) if line else None,
                runs=history.runs,
                estimate=estimator.estimate(kind, now) or None,
                spread=history.spread,
                error=history.error,
            )
        )
        if line and not any(worker.spec.serves(kind) for worker in workers):
            unserved[kind.task] += line.jobs
    ready = sum(line.jobs for line in backlog.values())
    return Status(
        store=store.location,
        now=now,
        jobs={
            state: ready if state == "ready" else store.jobs.count(Selection(states=(state,)))
            for state in STATES
        },
        queues=_queues(kinds, workers, paused),
        kinds=kinds,
        workers=[_worker(worker) for worker in workers],
        paused_tasks=sorted(name for scope, name in paused if scope == "task"),
        unserved=dict(unserved),
        successes={task: int(n) for task, n in store.estimates.totals("succeeded").items()},
    )


def _sizes(kind: Kind) -> tuple[int, int] | None:
    return None if kind.size_bin == NO_SIZE else (2**kind.size_bin // 2, 2**kind.size_bin)


def _queues(
    kinds: list[KindStatus], workers: list[WorkerRecord], paused: set[tuple[Scope, str]]
) -> list[QueueStatus]:
    members: dict[str, list[KindStatus]] = {name: [] for scope, name in paused if scope == "queue"}
    for kind in kinds:
        members.setdefault(kind.queue, []).append(kind)
    return [
        QueueStatus(
            name=name,
            ready=sum(kind.ready for kind in own),
            oldest_wait=max((k.oldest_wait for k in own if k.oldest_wait), default=None),
            work=sum(kind.ready * (kind.estimate or 0) for kind in own) or None,
            workers=sum(name in (worker.spec.queues or [name]) for worker in workers),
            paused=("queue", name) in paused,
        )
        for name, own in sorted(members.items())
    ]


def _worker(worker: WorkerRecord) -> WorkerStatus:
    spec = worker.spec
    return WorkerStatus(
        name=spec.name,
        queues=spec.queues,
        policy=spec.policy,
        slots=spec.slots,
        running=worker.running,
        started_at=worker.started_at,
        seen_at=worker.seen_at,
    )
