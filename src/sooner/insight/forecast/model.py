"""Turning a snapshot into a backlog that is small enough to be played many times.

Past MAX_LINES, the short lines of each task are merged into one, under a single made-up tenant
whose weight is the number of tenants that it stands for.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from statistics import fmean, median

from sooner.core.kinds import NO_SIZE, Kind
from sooner.core.limits import EVERYONE
from sooner.core.records import WorkerRecord
from sooner.insight.forecast.backlog import (
    Arrival,
    Backlog,
    RunningJob,
    TenantShare,
    WorkerPool,
    of_few_kinds,
)
from sooner.insight.forecast.run_times import RunTimes
from sooner.insight.snapshot import Snapshot
from sooner.scheduling.policies import LIVE_POLICIES
from sooner.store import Store
from sooner.store.queries import present
from sooner.store.queries.backlog import Segment, Waiting

MAX_LINES = 150
LONG_LINE = 1 / 64  # a line with this fraction of all the jobs is never merged


def backlog_of(store: Store, snapshot: Snapshot, job: Waiting | None = None) -> Backlog:
    """Paused jobs are left out. `job` is the one whose start will be asked for."""
    waiting = [a for a in snapshot.ready + snapshot.overdue if not snapshot.pause_of(a.kind)]
    merged = _to_merge(waiting, job)
    lines: defaultdict[Kind, list[Segment]] = defaultdict(list)
    costs: defaultdict[Kind, list[dict[str, float]]] = defaultdict(list)
    for line in waiting:
        kind = _coarse(line.kind) if line.kind in merged else line.kind
        lines[kind] += line.segments or [Segment(line.jobs, line.oldest, line.oldest)]
        costs[kind] += line.costs
    arrivals = of_few_kinds([Arrival(a.enqueued_at, a.kind, a.jobs) for a in snapshot.sample])
    arrivals = [each for each in arrivals if not snapshot.pause_of(each.kind)]
    met = {*lines, *(each.kind for each in arrivals), *(claim.kind for claim in snapshot.claims)}
    met |= {job.kind} if job else set()
    with store.db.session() as session:
        histories, leads = present.histories(session, met), present.leads(session, met)
    weights = store.shares.weights({tenant for _, tenant in leads}) if leads else {}
    shares = {key: TenantShare(weights.get(key[1], 1.0), leads[key]) for key in sorted(leads)}
    for lane in {kind.priority for kind in merged if kind.tenant}:
        crowd = [a for a in waiting if a.kind in merged and a.kind.priority == lane]
        tenants = _tenants_in(crowd)
        shares[lane, EVERYONE] = TenantShare(tenants, 0.0, tenants)
        if job and job.kind.priority == lane:
            # Tenants that are level take turns as they came, so the job's own waits for its turn.
            own = shares[lane, job.kind.tenant]
            turn = RunTimes(histories).mean(job.kind) * _older(crowd, job)
            shares[lane, job.kind.tenant] = own._replace(lead=own.lead + turn)
    pools, places = _pools(snapshot, met)
    return Backlog(
        now=snapshot.now,
        lines={kind: sorted(line, key=lambda part: part.first) for kind, line in lines.items()},
        running=[
            RunningJob(c.kind, c.ready_at, min(snapshot.now, c.started_at), places.get(c.worker))
            for c in snapshot.claims
        ],
        pools=pools,
        histories=histories,
        arrivals=arrivals,
        shares=shares,
        limits=snapshot.limits,
        allowances=snapshot.allowances,
        costs={kind: _mean_costs(jobs) for kind, jobs in costs.items()},
    )


def _to_merge(waiting: list[Waiting], job: Waiting | None) -> set[Kind]:
    """The job's own line is never merged, and nor are its tenant's other lines."""
    if len(waiting) <= MAX_LINES:
        return set()
    long = LONG_LINE * sum(line.jobs for line in waiting)
    short = {line.kind for line in waiting if line.jobs < long or not line.counted}
    if job and job.kind.tenant:
        return {kind for kind in short if kind.tenant != job.kind.tenant}
    return short - {job.kind} if job else short


def _coarse(kind: Kind) -> Kind:
    return kind._replace(label="", size_bin=NO_SIZE, tenant=kind.tenant and EVERYONE)


def _tenants_in(lines: list[Waiting]) -> int:
    """The tenants that were not counted are taken to have as many jobs each as the others."""
    counted = Counter[str]()
    for line in lines:
        if line.counted:
            counted[line.kind.tenant] += line.jobs
    rest = sum(line.jobs for line in lines) - counted.total()
    return max(1, len(counted) + round(rest / median(counted.values() or [1])))


def _older(lines: list[Waiting], job: Waiting) -> float:
    """Give the fraction of these lines' jobs whose line began before the job. Ties count half."""
    older = (
        line.jobs * ((line.oldest < job.oldest) + (line.oldest <= job.oldest)) for line in lines
    )
    return sum(older) / 2 / sum(line.jobs for line in lines)


def _mean_costs(jobs: list[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(job.get(name, 1.0) for job in jobs) for name in set().union(*jobs)}


def _pools(snapshot: Snapshot, kinds: Collection[Kind]) -> tuple[list[WorkerPool], dict[int, int]]:
    """Group the workers that would take the same jobs, and give the index of each one's pool."""
    taken: defaultdict[int, set[Kind]] = defaultdict(set)
    for kind in kinds:
        for worker in snapshot.slots(kind).open:
            taken[worker.id].add(kind)
    alike: defaultdict[tuple[frozenset[Kind], str], list[WorkerRecord]] = defaultdict(list)
    for worker in snapshot.workers:
        if worker.id in taken:
            policy = worker.spec.policy if worker.spec.policy in LIVE_POLICIES else "fifo"
            alike[frozenset(taken[worker.id]), policy].append(worker)
    pools = [
        WorkerPool(
            # A consumer over HTTP has as many slots as it has jobs running.
            sum(worker.spec.slots or worker.running or 1 for worker in members),
            served,
            sum(worker.spec.reserve for worker in members),
            policy,
        )
        for (served, policy), members in alike.items()
    ]
    return pools, {w.id: place for place, members in enumerate(alike.values()) for w in members}
