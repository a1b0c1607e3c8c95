"""Gathering all that a forecast starts from."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec import json

from sooner.core.kinds import Kind
from sooner.core.records import Scope, WorkerRecord
from sooner.scheduling.backlog import Backlog, RunningJob, TenantShare, WorkerPool
from sooner.scheduling.history import History
from sooner.scheduling.policies import LIVE_POLICIES
from sooner.store import Store
from sooner.store.engines.database import Session
from sooner.store.jobs import kinds
from sooner.store.jobs.kinds import kind_id
from sooner.store.queries import present, ready_jobs
from sooner.store.queries.ready_jobs import Position
from sooner.store.sharing.limits import TaskLimits

RELATIVES = 200  # histories that are read for the kinds that have none
COSTED = 20  # jobs of a line whose costs are read

_RUNNING = f"""
    SELECT {kinds.COLUMNS}, ready_at, started_at, worker, {present.ABANDONED}, seq
    FROM sooner.job WHERE state = 'running'
"""
_HISTORIES = f"SELECT {kinds.COLUMNS}, history FROM sooner.estimate WHERE "
_OF_KINDS = _HISTORIES + "kind {in :ids BIGINT}"
_OF_TASKS = _HISTORIES + f"task {{in :tasks TEXT}} ORDER BY saved_at DESC LIMIT {RELATIVES}"
_USED = """
    SELECT priority, tenant, max(used) FROM sooner.share WHERE tenant {in :tenants TEXT}
    GROUP BY priority, tenant
"""
_LANES = "SELECT queues, priority, floor, untenanted FROM sooner.lane"
_COSTS = f"""
    {{each tenant TEXT, kind BIGINT |
        SELECT kind, costs FROM sooner.job
        WHERE state = 'ready' AND tenant = each.tenant AND kind = each.kind
        ORDER BY ready_at, seq LIMIT {COSTED}
    }}
"""
_SUSPENDS = """
    SELECT 1 FROM sooner.journal WHERE job = :seq AND kind IN ('sleep', 'receive', 'join')
    UNION ALL
    SELECT 1 FROM (
        SELECT job AS flow, kind AS sort FROM sooner.journal ORDER BY job DESC LIMIT 500
    ) AS latest JOIN sooner.job ON seq {is flow}
    WHERE sort IN ('sleep', 'receive', 'join') AND task = :task
    LIMIT 1
"""
_AWAITS_EVENT = """
    SELECT 1 FROM sooner.job
    JOIN sooner.journal ON journal.job = seq AND journal.attempt = job.attempt
    WHERE seq = :seq AND state = 'scheduled' AND journal.finished_at IS NULL
        AND journal.kind IN ('receive', 'join')
"""


class Snapshot(NamedTuple):
    backlog: Backlog
    ahead: int  # of the job that was asked about, in its own line
    abandoned: set[int]  # the seqs of running jobs whose worker is gone
    silent: set[int]  # the ids of workers that have missed several renewals
    workers: list[WorkerRecord]  # that are neither stopping nor silent
    paused: set[tuple[Scope, str]]
    gated: set[tuple[int, str]]  # a worker, and a queue whose gate it finds closed

    def pause_of(self, kind: Kind) -> tuple[Scope, str] | None:
        return _pause_of(kind, self.paused)

    def takers(self, kind: Kind) -> list[WorkerRecord]:
        return [worker for worker in self.workers if worker.spec.serves(kind)]

    def is_gated(self, kind: Kind) -> bool:
        takers = self.takers(kind)
        return bool(takers) and all((worker.id, kind.queue) in self.gated for worker in takers)


def snapshot(store: Store, job: Position | None = None, also: Collection[Kind] = ()) -> Snapshot:
    """The kinds in `also` are looked up even if none of their jobs is ready."""
    live, paused = store.workers.live(), store.control.paused()
    limits = {task: rules for worker in live for task, rules in worker.spec.limits.items()}
    limits |= store.workers.limits()
    with store.db.session() as session:
        read_at = session.now()
        ready = ready_jobs.read(session, job)
        rows = session.query(_RUNNING)
        running = [(Kind._make(row[:-5]), row[-5], row[-4], row[-3]) for row in rows]
        gated = {(h.worker, h.name) for h in present.holds(session) if h.reason == "gate"}
        met = {*ready.lines, *also, *(each.kind for each in ready.arrivals)}
        met.update(kind for kind, *_ in running)
        histories, costs = _histories(session, met), _costs(session, limits, ready.lines)
        leads, now = _leads(session, met), session.now()
    states = {worker.id: present.worker_state(worker, read_at) for worker in live}
    workers = [worker for worker in live if states[worker.id] == "working"]
    weights = store.shares.weights({tenant for _, tenant in leads}) if leads else {}
    pools, places = _pools(workers, [kind for kind in met if not _pause_of(kind, paused)], gated)
    backlog = Backlog(
        now=now,
        lines=ready.lines,
        running=[
            RunningJob(kind, ready_at, min(now, started_at or now), places.get(worker))
            for kind, ready_at, started_at, worker in running
        ],
        pools=pools,
        histories=histories,
        arrivals=ready.arrivals,
        shares={
            (lane, name): TenantShare(weights.get(name, 1.0), lead, ready.stands_for.get(name, 1))
            for (lane, name), lead in sorted(leads.items())
        },
        limits=limits,
        allowances=store.limits.allowances(limits, met) if limits and met else {},
        costs=costs,
    )
    abandoned = {seq for *_, gone, seq in rows if gone}
    silent = {id_ for id_, state in states.items() if state == "silent"}
    return Snapshot(backlog, ready.ahead, abandoned, silent, workers, paused, gated)


def suspends(store: Store, seq: int, task: str) -> bool:
    """Whether this job, or a recent one of its task, has slept or waited off its slot."""
    with store.db.session() as session:
        return bool(session.query(_SUSPENDS, seq=seq, task=task))


def awaits_event(store: Store, seq: int) -> bool:
    """Whether a job is scheduled only for the timeout of its wait for a message or a child."""
    with store.db.session() as session:
        return bool(session.query(_AWAITS_EVENT, seq=seq))


def _pause_of(kind: Kind, paused: set[tuple[Scope, str]]) -> tuple[Scope, str] | None:
    return next((name for name in present.scopes(kind) if name in paused), None)


def _pools(
    workers: list[WorkerRecord], unpaused: list[Kind], gated: set[tuple[int, str]]
) -> tuple[list[WorkerPool], dict[int, int]]:
    """Group the workers that would take the same jobs, and give each worker's place."""
    alike: defaultdict[tuple[frozenset[Kind], str], list[WorkerRecord]] = defaultdict(list)
    served: dict[object, frozenset[Kind]] = {}
    for worker in workers:
        spec = worker.spec
        closed = frozenset(queue for id_, queue in gated if id_ == worker.id)
        if (key := (spec.queues, spec.tasks, spec.code, closed)) not in served:
            served[key] = frozenset(k for k in unpaused if spec.serves(k) and k.queue not in closed)
        if served[key]:
            alike[served[key], spec.policy if spec.policy in LIVE_POLICIES else "fifo"].append(
                worker
            )
    pools = [
        WorkerPool(
            # A consumer over HTTP has as many slots as it holds jobs.
            sum(worker.spec.slots or worker.running or 1 for worker in members),
            taken,
            sum(worker.spec.reserve for worker in members),
            policy,
        )
        for (taken, policy), members in alike.items()
    ]
    return pools, {w.id: place for place, members in enumerate(alike.values()) for w in members}


def _histories(session: Session, wanted: set[Kind]) -> dict[Kind, History]:
    rows = session.query(_OF_KINDS, ids=[kind_id(kind) for kind in wanted])
    tasks = {kind.task for kind in wanted - {Kind._make(row[:-1]) for row in rows}}
    while tasks:  # one task's histories may crowd out another's
        rows += (more := session.query(_OF_TASKS, tasks=list(tasks)))
        crowded = len(more) == RELATIVES
        tasks = tasks - {Kind._make(row[:-1]).task for row in more} if crowded else set()
    return {Kind._make(row[:-1]): json.decode(row[-1], type=History) for row in sorted(rows)}


def _leads(session: Session, met: set[Kind]) -> dict[tuple[int, str], float]:
    """How far each tenant's virtual time is over its lane's floor, in the lanes with tenants."""
    if not (lanes := {kind.priority for kind in met if kind.tenant}):
        return {}
    queues = {(kind.priority, kind.tenant): kind.queue for kind in met if kind.priority in lanes}
    rows = session.query(_USED, tenants=list({tenant for _, tenant in queues}))
    used, accounts = {(lane, tenant): each for lane, tenant, each in rows}, session.query(_LANES)
    leads = {}
    for (lane, tenant), queue in queues.items():
        served = (a[2:] for a in accounts if a[1] == lane and queue in (a[0] or queue).split("\t"))
        floor, untenanted = max(served, default=(0.0, 0.0))
        leads[lane, tenant] = max(
            0.0, used.get((lane, tenant), 0.0 if tenant else untenanted) - floor
        )
    return leads


def _costs(
    session: Session, limits: TaskLimits, lines: Collection[Kind]
) -> Mapping[Kind, Mapping[str, float]]:
    costed = {kind_id(k): k for k in lines if any(rule.costed for rule in limits.get(k.task, ()))}
    each = [(kind.tenant, id_) for id_, kind in costed.items()]
    rows = session.query(_COSTS, each=each) if each else []
    jobs = Counter(id_ for id_, _ in rows)
    means: defaultdict[Kind, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for id_, text in rows:
        costs = json.decode(text or "{}", type=dict[str, float])
        for rule in limits[costed[id_].task]:
            means[costed[id_]][rule.name] += costs.get(rule.name, 1.0) / jobs[id_]
    return means
