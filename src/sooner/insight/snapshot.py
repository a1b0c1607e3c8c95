"""One reading of how a store stands, from which `why`, alerts, forecasts and `status` all work."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE, Allowance, LimitKey
from sooner.core.records import Scope, WorkerRecord
from sooner.store import Store
from sooner.store.jobs.kinds import kind_id
from sooner.store.queries import backlog, present
from sooner.store.queries.backlog import TOP_TENANTS, Sampled, Waiting
from sooner.store.queries.job_detail import JobDetail
from sooner.store.queries.present import Running
from sooner.store.sharing.limits import TaskLimits

SILENT = 5.0  # seconds without a renewal; a worker renews its lease every second
ACTIVE = 3.0  # seconds for which a worker counts as active after it starts or ends a job
MAX_PAUSED = 200  # so many paused tenants have their jobs counted, however many tenants wait


class Slots(NamedTuple):
    """What the working workers have to offer one kind of job."""

    takers: list[WorkerRecord]  # the workers that serve it
    open: list[WorkerRecord]  # those of them whose gate on its queue is open
    total: int  # this and the next three count the slots of `open`
    busy: int
    usable: int  # the slots that are not reserved for higher priorities
    free: int  # the usable slots that are not busy
    consumers: bool  # one of `open` pulls for consumers, whose slots are not known
    active: bool  # one of `open` has just started or ended a job
    main_task: str | None  # the task that has most of their slots


@dataclass
class Snapshot:
    now: float
    workers: list[WorkerRecord]  # all whose lease is in force
    states: dict[int, str]  # by worker: working, stopping or silent
    active: set[int]  # the workers that have just started or ended a job
    gates: set[tuple[int, str]]  # a worker, and a queue whose gate it finds closed
    paused: set[tuple[Scope, str]]
    limits: TaskLimits
    allowances: dict[LimitKey, Allowance]
    claims: list[Running]
    running: list[Running]  # the claims that are in a live worker's slot
    sample: list[Sampled]  # of the jobs of every state
    ready: list[Waiting]
    overdue: list[Waiting]  # only a worker makes these ready, so with no worker they stay
    locked: list[Waiting]
    _slots: dict[Kind, Slots] = field(default_factory=dict)

    def in_state(self, state: str) -> list[WorkerRecord]:
        """Only a worker whose state is `working` takes jobs."""
        return [worker for worker in self.workers if self.states[worker.id] == state]

    def ready_by_tenant(self) -> Counter[str]:
        """Count the ready jobs of each tenant whose lines were counted."""
        jobs = Counter[str]()
        for line in self.ready:
            if line.counted:
                jobs[line.kind.tenant] += line.jobs
        return jobs

    def pause_of(self, kind: Kind) -> tuple[Scope, str] | None:
        scopes: dict[Scope, str] = {"queue": kind.queue, "task": kind.task, "tenant": kind.tenant}
        return next((each for each in scopes.items() if each in self.paused), None)

    def slots(self, kind: Kind) -> Slots:
        """Thousands of tenants' kinds have the same answer, so it is worked out once."""
        alike = Kind(kind.queue, -(kind.priority < 0), kind.task, refused_by=kind.refused_by)
        if alike not in self._slots:
            self._slots[alike] = self._count_slots(alike)
        return self._slots[alike]

    def _count_slots(self, kind: Kind) -> Slots:
        takers = [worker for worker in self.in_state("working") if worker.spec.serves(kind)]
        open_ = {w.id: w for w in takers if (w.id, kind.queue) not in self.gates}
        runs = [run for run in self.running if run.worker in open_]
        used = Counter(run.worker for run in runs)
        background = Counter(run.worker for run in runs if run.kind.priority < 0)
        total = busy = usable = free = 0
        for id_, worker in open_.items():
            if slots := worker.spec.slots:
                own = slots - worker.spec.reserve if kind.priority < 0 else slots
                total, busy, usable = total + slots, busy + used[id_], usable + own
                free += max(0, min(slots - used[id_], own - background[id_]))
        tasks = Counter(run.kind.task for run in runs)
        return Slots(
            takers,
            list(open_.values()),
            total,
            busy,
            usable,
            free,
            consumers=any(not worker.spec.slots for worker in open_.values()),
            active=not self.active.isdisjoint(open_),
            main_task=max(tasks, key=tasks.__getitem__, default=None),
        )


def snapshot(store: Store, job: JobDetail | None = None) -> Snapshot:
    """Read the whole store, or, in a time that no backlog raises, what bears on one job."""
    paused, workers = store.control.paused(), store.workers.live()
    paused_tenants = sorted(name for scope, name in paused if scope == "tenant")
    with store.db.session() as session:
        read_at, gates = session.now(), present.closed_gates(session)
        claims = present.running(session)
        active = present.workers_that_ended_jobs(session, read_at - ACTIVE)
    active |= {claim.worker for claim in claims if claim.started_at > read_at - ACTIVE}
    running = _in_slots(claims, workers)
    limits = {task: rules for worker in workers for task, rules in worker.spec.limits.items()}
    limits |= store.workers.limits()
    costed = {task for task, rules in limits.items() if any(rule.costed for rule in rules)}
    tenants = [job.kind.tenant] if job else _of_note(store, running, paused_tenants)
    with store.db.session() as session:
        sample, budget = backlog.sample(session), backlog.QUICK if job else backlog.EXACT
        ready = backlog.ready(session, sample, budget, tenants, costed)
        overdue = [] if job else backlog.overdue(session, paused_tenants)
        locked = [] if job else backlog.locked(session)
        now = session.now()
    # Asking for EVERYONE's allowance of each limit shows a hold on all its tenants.
    limited = [Kind("", 0, task, tenant=EVERYONE) for task in limits]
    limited += [line.kind for line in ready] + [claim.kind for claim in claims]
    limited += [job.kind] if job else []
    return Snapshot(
        now=now,
        workers=workers,
        states={worker.id: _state(worker, read_at) for worker in workers},
        active=active,
        gates=gates,
        paused=paused,
        limits=limits,
        allowances=store.limits.allowances(limits, limited) if limits else {},
        claims=claims,
        running=running,
        sample=sample,
        ready=ready,
        overdue=overdue,
        locked=locked,
    )


def _state(worker: WorkerRecord, now: float) -> str:
    if now - worker.seen_at > SILENT:
        return "silent"
    return "working" if worker.stopping_at is None else "stopping"


def _in_slots(claims: list[Running], workers: list[WorkerRecord]) -> list[Running]:
    """Leave out abandoned claims, and those of a worker that are more than its slots.

    A worker prefetches tiny jobs, and it refills a slot before it records the last job's end.
    """
    room = {worker.id: worker.spec.slots for worker in workers if worker.spec.slots}
    used, running = Counter[int](), []
    for claim in claims:
        if not claim.abandoned and used[claim.worker] < room.get(claim.worker, len(claims)):
            used[claim.worker] += 1
            running.append(claim)
    return running


def _of_note(store: Store, running: list[Running], paused: list[str]) -> list[str]:
    """Name the tenants whose jobs `status` counts exactly, however many tenants wait.

    One tenant of each task is among them, since a sample could miss a rare task.
    """
    busiest = Counter(run.kind.tenant for run in running).most_common(TOP_TENANTS)
    groups = [kind_id(group) for group in store.shares.open_groups(0)]
    one_each = [share.tenant for share in store.shares.least_served(groups, 1)] if groups else []
    return ["", *(name for name, _ in busiest), *paused[:MAX_PAUSED], *one_each]
