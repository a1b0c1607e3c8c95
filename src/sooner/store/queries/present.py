"""One reading of how a store stands, from which `why`, alerts, forecasts and `status` all work."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from msgspec import Struct, json

from sooner.core.attempts import DRAIN_SECONDS, SUSPECT_LOSSES, max_crowd
from sooner.core.kinds import Kind, untenanted
from sooner.core.limits import EVERYONE, LimitKey, LimitRule
from sooner.core.records import WorkerRecord
from sooner.scheduling.history import History
from sooner.store import Store
from sooner.store.engines.database import Row, Session
from sooner.store.jobs import kinds
from sooner.store.jobs.kinds import kind_id
from sooner.store.queries import backlog
from sooner.store.queries.backlog import TOP_TENANTS, Waiting, cost_of, with_kinds
from sooner.store.vacuum.bookmarks import RUNNING
from sooner.store.vacuum.upkeep import old_transaction

SILENT = 5.0  # seconds without a renewal of its lease, after which a worker counts as silent
ACTIVE = 3.0  # the use of slots and limits is averaged over this many seconds
MAX_ENDED = 500  # or over fewer seconds, if more runs than this have ended in them
HOLD_LAG = 0.25  # seconds from a worker's reading of its gates to the renewal that stores them
MAX_PAUSED = 200  # this many paused tenants have their jobs counted, however many tenants wait
MAX_FAILURES = 2000  # this many recent failures are read, to tell which tasks they belong to

# A running job is abandoned if neither its own lease nor its worker's is in force.
ABANDONED = """
    coalesce(
        job.lease_until,
        (SELECT lease_until FROM sooner.worker_session AS holder WHERE holder.id = job.worker),
        0
    ) < {now}
"""
_RIDES = "coalesce(batch, job.seq) <> job.seq"
# `overtook` is NULL for a job that a worker has only prefetched, so such jobs sort last.
_CLAIMS = f"""
    SELECT {kinds.COLUMNS}, id, ready_at, coalesce(started_at, {{now}}), worker, {ABANDONED}, costs,
        {_RIDES}, losses
    FROM sooner.job WHERE {RUNNING} ORDER BY overtook IS NULL, started_at, seq
"""
_HOLDS = f"""
    SELECT DISTINCT reason, holder.id, hold.name
    FROM sooner.worker_session AS holder JOIN sooner.hold ON hold.worker {{is holder.id}}
    WHERE holder.lease_until > {{now}}
        AND until >= seen_at - CASE reason WHEN 'gate' THEN {HOLD_LAG} ELSE {ACTIVE} END
"""
_LATEST = f"finished_at >= :since ORDER BY finished_at DESC LIMIT {MAX_ENDED}"
_JUST_ENDED = f"""
    SELECT task, tenant, run.worker, run.started_at, run.finished_at, costs, {_RIDES} FROM (
        SELECT * FROM (SELECT seq, worker, started_at, finished_at FROM sooner.job
            WHERE state = 'succeeded' AND {_LATEST}) AS succeeded
        UNION ALL SELECT * FROM (SELECT seq, worker, started_at, finished_at FROM sooner.job
            WHERE state = 'failed' AND {_LATEST}) AS failed
        UNION ALL SELECT * FROM (SELECT job, worker, started_at, finished_at FROM sooner.attempt
            WHERE {_LATEST}) AS retried
    ) AS run JOIN sooner.job ON job.seq {{is run.seq}}
    WHERE run.started_at IS NOT NULL AND folded_into IS NULL
    ORDER BY run.finished_at DESC LIMIT {MAX_ENDED}
"""
_EXTERNAL = "SELECT DISTINCT tasks, system FROM sooner.worker_session WHERE system IS NOT NULL"
_ENDED = """
    SELECT state, count(*) FROM sooner.job
    WHERE state IN ('succeeded', 'failed') AND finished_at >= :since GROUP BY state
"""
_FAILURES = f"""
    SELECT task, count(*) FROM sooner.job JOIN (
        SELECT * FROM (
            SELECT job AS failed FROM sooner.attempt
            WHERE finished_at >= :since AND ending IN ('failed', 'timeout', 'crashed')
            LIMIT {MAX_FAILURES}
        ) AS retried
        UNION ALL SELECT * FROM (
            SELECT seq FROM sooner.job
            WHERE state = 'failed' AND finished_at >= :since AND folded_into IS NULL
            LIMIT {MAX_FAILURES}
        ) AS final
    ) AS failure ON job.seq {{is failure.failed}}
    GROUP BY task
"""
_HISTORIES = f"SELECT {kinds.COLUMNS}, history FROM sooner.estimate WHERE kind {{in %s}}"
_OF_KINDS = _HISTORIES % ":ids BIGINT"
_OF_TASKS = (
    _HISTORIES
    % """
    SELECT kind FROM (
        SELECT kind, row_number() OVER (PARTITION BY task ORDER BY saved_at DESC) AS age
        FROM sooner.estimate WHERE task {in :tasks TEXT}
    ) AS ranked WHERE age <= 200
"""
)
_USED = """
    SELECT priority, tenant, max(used) FROM sooner.share WHERE tenant {in :tenants TEXT}
    GROUP BY priority, tenant
"""
_TENANT_HOLDS = """
    SELECT name, tenant, held_until - {now} FROM (
        SELECT name, tenant, held_until,
            row_number() OVER (PARTITION BY name ORDER BY held_until DESC, tenant) AS place
        FROM sooner.bucket WHERE held_until > {now} AND tenant <> :everyone
    ) AS held WHERE place <= 5 ORDER BY place
"""
_LANES = "SELECT queues, priority, floor, untenanted FROM sooner.lane"


class Running(NamedTuple):
    """A job that a worker has claimed."""

    kind: Kind
    id: str
    ready_at: float
    started_at: float
    worker: int
    abandoned: bool = False  # its worker is gone, and no other worker has requeued it yet
    costs: str | None = None
    rides: bool = False  # it is in a batched call for which another job stands
    losses: int = 0


class Use(Struct):
    """How much a worker or a limit has lately been used. One instant could be between two jobs."""

    slots: float = 0.0  # the mean number of jobs that ran
    rate: float = 0.0  # the jobs that started in a second; for a limit, their cost
    ended: int = 0


class Snapshot:
    """The workers, pauses, limits and jobs of a store at one moment. Only `__init__` does I/O."""

    def __init__(self, store: Store, job: Kind | None = None) -> None:
        """Read workers, limits and jobs. To explain one `job`, skip what only `status` needs."""
        self.paused = store.control.paused()
        self.workers = store.workers.live()  # this includes the stopping and the silent ones
        self.limits = {t: rules for w in self.workers for t, rules in w.spec.limits.items()}
        self.limits |= store.workers.limits()
        self.batches = {t: rule for w in self.workers for t, rule in w.spec.batches.items()}
        with store.db.session() as session:
            read_at = session.now()
            holds = session.query(_HOLDS)
            self.claims = [Running(*row) for row in with_kinds(session.query(_CLAIMS))]
            just_ended = session.query(_JUST_ENDED, since=read_at - ACTIVE)
        # These are the (worker, queue) of each closed gate, and the tasks that just met a limit.
        self.closed_gates = {(id_, queue) for reason, id_, queue in holds if reason == "gate"}
        self.lately_limited = {task for reason, _, task in holds if reason == "limit"}
        self.states = {worker.id: _state(worker, read_at) for worker in self.workers}
        self.running = _in_slots(self.claims, self.workers)
        self.use = self._use(just_ended, read_at)

        paused = sorted(name for scope, name in self.paused if scope == "tenant")
        tenants = [job.tenant] if job else _tenants_to_count(store, self.running, paused)
        with store.db.session() as session:
            self.sample = backlog.sample(session)
            budget = backlog.QUICK if job else backlog.EXACT
            self.ready = backlog.ready(session, self.sample, budget, tenants)
            self.deferred = [] if job else backlog.deferred(session, paused)
            # These count the last minute's failed attempts by task, and its ended jobs by state.
            self.failures = {} if job else session.mapping(_FAILURES, since=read_at - 60)
            self.ended = {} if job else session.mapping(_ENDED, since=read_at - 60)
            longest = {x.kind.task: x.kind for x in sorted(self.ready, key=lambda x: x.jobs)}
            learned = histories(session, [longest[task] for task in self.limits.keys() & longest])
            others = session.query(_EXTERNAL)
            self.now = session.now()
        # The ready jobs, and those that are due but that no worker has marked ready yet.
        self.due = self.ready + [line for line in self.deferred if line.overdue(self.now)]
        # For each task run by another system, such as Celery, this gives that system's name.
        self.external = {task: system for tasks, system in others for task in json.decode(tasks)}
        self.external |= {line.kind.task: line.external for line in self.due if line.external}
        # For each task with a limit, this is the run time of the jobs in its longest line.
        self.mean_runs = {kind.task: each.mean for kind, each in learned.items() if each.mean}
        self.lines = {line.kind: line for line in self.ready}

        # Also read each limit for the pseudo-tenant EVERYONE, which records a block on all tenants.
        limited = [Kind("", 0, task, tenant=EVERYONE) for task in self.limits]
        limited += [*self.lines, *(claim.kind for claim in self.claims), *([job] if job else [])]
        self.allowances = store.limits.allowances(self.limits, limited) if self.limits else {}
        # These tasks are flows that sleep, or wait for messages or jobs, more than rarely.
        suspended, succeeded = map(store.estimates.totals, ("suspended", "succeeded"))
        self.suspending = {task for task, n in suspended.items() if n > succeeded.get(task, 0) / 10}
        self.next_ticks = {} if job else store.schedules.next_ticks()
        self.old_transaction = None if job else old_transaction(store.db)
        self._slots: dict[Kind, Slots] = {}

    def _use(self, ended: list[Row], now: float) -> defaultdict[int | LimitKey, Use]:
        """Average the latest runs, for each worker's id and for each limit."""
        since = ended[-1][4] if len(ended) == MAX_ENDED else now - ACTIVE
        held = [*self.running, *(claim for claim in self.claims if claim.rides)]
        runs = [
            (r.kind.task, r.kind.tenant, r.worker, r.started_at, 0, r.costs, r.rides) for r in held
        ]
        window, uses = max(now - since, 1e-3), defaultdict[int | LimitKey, Use](Use)
        for task, tenant, worker, start, end, costs, rides in (*ended, *runs):
            rules = (rule for rule in self.limits.get(task, ()) if rule.costed or not rides)
            spent = {rule.key(tenant): cost_of(costs, rule.name) for rule in rules}
            seconds = 0.0 if rides else max(0.0, min(end or now, now) - max(start, since))
            for key, cost in [(worker, 1.0), *spent.items()]:
                uses[key].slots += seconds / window
                uses[key].rate += cost * (start > since) / window
                uses[key].ended += bool(end)
        return uses

    def fills_at(self, line: Waiting) -> float:
        """Return until when these batched jobs wait for others, or 0 if they have no need to."""
        if not (rule := self.batches.get(line.kind.task)):
            return 0.0
        alike = (x for x in self.ready if untenanted(x.kind) == untenanted(line.kind))
        lines = (list(alike) if rule.mix_tenants else []) or [self.lines.get(line.kind, line)]
        due = min(each.oldest for each in lines) + rule.max_wait
        jobs, size = backlog.jobs_in(lines), self.call_size(line.kind, partial(cost_of, line.costs))
        return due if due > self.now and jobs < rule.max_size and jobs <= size else 0.0

    def call_size(self, kind: Kind, cost: Callable[[str], float]) -> int:
        """Return how many batched jobs fit in a call, given what each costs of a named limit."""
        size: float = self.batches[kind.task].max_size
        for rule in self.limits.get(kind.task, ()):
            own = self.allowances.get(rule.key(kind.tenant))
            if rule.costed and (most := own.limit.most if own else rule.most):
                size = min(size, most // max(1e-9, cost(rule.name)))
        return max(1, int(size))

    def next_cost(self, line: Waiting, rule: LimitRule) -> float:
        """Estimate what this line's next job, or batched call, will spend of a rate."""
        cost, summed = partial(cost_of, line.costs), rule.costed and line.kind.task in self.batches
        return cost(rule.name) * (min(line.jobs, self.call_size(line.kind, cost)) if summed else 1)

    def draining_for(self, job_id: str) -> int:
        """Count the jobs that must end before this claimed suspect starts. 0 if it has started."""
        slots = {worker.id: worker.spec.slots for worker in self.workers}
        for claim in self.claims:
            if claim.id == job_id and claim.losses >= SUSPECT_LOSSES and slots.get(claim.worker):
                held = sum(each.worker == claim.worker and not each.rides for each in self.claims)
                excess = held - max_crowd(slots[claim.worker] or 0, claim.losses)
                return max(0, excess) if self.now < claim.started_at + DRAIN_SECONDS else 0
        return 0

    def in_state(self, state: str) -> list[WorkerRecord]:
        """List the workers in `state`: `working` (taking jobs), `stopping` or `silent`."""
        return [worker for worker in self.workers if self.states[worker.id] == state]

    def slots(self, kind: Kind) -> "Slots":
        """Count the slots that can run such jobs. The count is cached across tenants and sizes."""
        alike = Kind(kind.queue, -(kind.priority < 0), kind.task, refused_by=kind.refused_by)
        if alike not in self._slots:
            self._slots[alike] = Slots(self, alike)
        return self._slots[alike]


class Slots:
    """What the working workers can offer to one kind of job."""

    def __init__(self, seen: Snapshot, kind: Kind) -> None:
        self.takers = [worker for worker in seen.in_state("working") if worker.spec.serves(kind)]
        # The fields below omit workers whose `gate` condition now stops them taking this queue.
        self.open = {w.id: w for w in self.takers if (w.id, kind.queue) not in seen.closed_gates}
        uses = [seen.use[id_] for id_ in self.open]
        self.active = any(use.rate or use.ended for use in uses)
        self.mean_busy = sum(use.slots for use in uses)
        self.pace = sum(use.rate for use in uses)  # the jobs that start in a second
        self.consumers = any(not w.spec.slots for w in self.open.values())  # HTTP job clients
        runs = [run for run in seen.running if run.worker in self.open]
        self.tasks = Counter(run.kind.task for run in runs)
        used = Counter(run.worker for run in runs)
        background = Counter(run.worker for run in runs if run.kind.priority < 0)
        lost = sorted((run for run in runs if run.losses >= SUSPECT_LOSSES), key=lambda r: r.losses)
        suspects = {run.worker: run for run in lost}  # each worker's job that was lost most often
        self.suspect: str | None = None  # the id of a job beside which free slots must stay empty
        self.total = self.busy = self.usable = self.free = 0
        for id_, worker in self.open.items():
            if slots := worker.spec.slots:
                usable = slots - worker.spec.reserve if kind.priority < 0 else slots
                self.total += slots
                self.busy += used[id_]
                self.usable += usable
                free = min(slots - used[id_], usable - background[id_])
                if (run := suspects.get(id_)) and free > 0:
                    free, self.suspect = min(free, max_crowd(slots, run.losses) - used[id_]), run.id
                self.free += max(0, free)


def _state(worker: WorkerRecord, now: float) -> str:
    if now - worker.seen_at > SILENT:
        return "silent"
    return "working" if worker.stopping_at is None else "stopping"


def _in_slots(claims: list[Running], workers: list[WorkerRecord]) -> list[Running]:
    """Keep the claims that fill a live worker's slot.

    A worker may hold more claims than it has slots: it prefetches tiny jobs, and it refills a slot
    before it records the end of the last job.
    """
    room = {worker.id: worker.spec.slots for worker in workers if worker.spec.slots}
    used, running = Counter[int](), []
    for claim in (each for each in claims if not each.rides):
        if not claim.abandoned and used[claim.worker] < room.get(claim.worker, len(claims)):
            used[claim.worker] += 1
            running.append(claim)
    return running


def _tenants_to_count(store: Store, running: list[Running], paused: list[str]) -> list[str]:
    """Name the tenants whose jobs `status` counts exactly, however many tenants wait.

    The list includes one tenant of each task, since sampling could miss a rare task.
    """
    busiest = Counter(run.kind.tenant for run in running).most_common(TOP_TENANTS)
    groups = [kind_id(group) for group in store.shares.open_groups(0)]
    one_each = [share.tenant for share in store.shares.least_served(groups, 1)] if groups else []
    return ["", *dict(busiest), *paused[:MAX_PAUSED], *one_each]


def tenant_holds(store: Store) -> dict[str, dict[str, float]]:
    """For each limit, give the seconds left of its five longest holds on single tenants."""
    holds = defaultdict[str, dict[str, float]](dict)
    for name, tenant, seconds in store.db.query(_TENANT_HOLDS, everyone=EVERYONE):
        holds[name][tenant] = seconds
    return holds


def histories(session: Session, wanted: Collection[Kind]) -> dict[Kind, History]:
    """Read run-time statistics for each kind of job, or if it has none, its task's newest ones."""
    rows = with_kinds(session.query(_OF_KINDS, ids=list(map(kind_id, wanted))))
    if tasks := {kind.task for kind in set(wanted) - dict(rows).keys()}:
        rows += with_kinds(session.query(_OF_TASKS, tasks=tasks))
    return {kind: json.decode(history, type=History) for kind, history in sorted(rows)}


def leads(session: Session, wanted: Collection[Kind]) -> dict[tuple[int, str], float]:
    """By priority and tenant, say how much more slot time a tenant has had than a newcomer.

    A priority is left out if none of `wanted` at that priority has a tenant.
    """
    lanes = {kind.priority for kind in wanted if kind.tenant}
    queues = {(kind.priority, kind.tenant): kind.queue for kind in wanted if kind.priority in lanes}
    rows = session.query(_USED, tenants={tenant for _, tenant in queues})
    used, accounts = {(lane, tenant): each for lane, tenant, each in rows}, session.query(_LANES)
    found = {}
    for (lane, tenant), queue in queues.items():
        served = (a[2:] for a in accounts if a[1] == lane and queue in (a[0] or queue).split("\t"))
        newcomer, untenanted = max(served, default=(0.0, 0.0))
        own = used.get((lane, tenant), 0.0 if tenant else untenanted)
        found[lane, tenant] = max(0.0, own - newcomer)
    return found
