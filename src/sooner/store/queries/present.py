"""Reading what workers are doing and have just done, and what a forecast needs of their past."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import json

from sooner.core.kinds import Kind
from sooner.core.records import State
from sooner.scheduling.history import History
from sooner.store.engines.database import Session
from sooner.store.jobs import kinds
from sooner.store.jobs.kinds import kind_id

RECENT = 60.0  # seconds
SAMPLE = 2000  # so many failures or delayed jobs are read, to tell which tasks they are of
HOLD_LAG = 0.25  # seconds from a worker's reading of its gates to the renewal that stores them
RELATIVES = 200  # so many histories of a task are read for its kinds that have none

# A running job is abandoned if neither its own lease nor its worker's is in force.
ABANDONED = """
    coalesce(
        job.lease_until,
        (SELECT lease_until FROM sooner.worker_session AS holder WHERE holder.id = job.worker),
        0
    ) < {now}
"""
# Prefetched jobs have no `overtook`, and come last.
_RUNNING = f"""
    SELECT {kinds.COLUMNS}, seq, ready_at, coalesce(started_at, {{now}}), worker, {ABANDONED}
    FROM sooner.job WHERE state = 'running' ORDER BY overtook IS NULL, started_at, seq
"""
_CLOSED_GATES = f"""
    SELECT holder.id, hold.name
    FROM sooner.worker_session AS holder JOIN sooner.hold ON hold.worker {{is holder.id}}
    WHERE holder.lease_until > {{now}} AND reason = 'gate' AND until >= seen_at - {HOLD_LAG}
"""
_JUST_ENDED = """
    SELECT worker FROM (
        SELECT worker FROM sooner.job WHERE state = 'succeeded' AND finished_at >= :since
        ORDER BY finished_at DESC LIMIT 500
    ) AS succeeded
    UNION SELECT worker FROM (
        SELECT worker FROM sooner.attempt WHERE finished_at >= :since
        ORDER BY finished_at DESC LIMIT 500
    ) AS retried
"""
_EXTERNAL = "SELECT DISTINCT tasks, system FROM sooner.worker_session WHERE system IS NOT NULL"
_PUT_OFF = f"""
    SELECT task, failures > 0, count(*), max(attempt), min(ready_at) FROM (
        SELECT task, failures, attempt, ready_at, blocked_by FROM sooner.job
        WHERE state = 'scheduled' AND ready_at > :now ORDER BY ready_at LIMIT {SAMPLE}
    ) AS soonest
    WHERE attempt > 0 AND blocked_by <> 'suspension' GROUP BY 1, 2
"""
_ENDED = "SELECT count(*) FROM sooner.job WHERE state = :state AND finished_at >= :since"
_FAILING = f"""
    SELECT task, count(*) FROM sooner.job JOIN (
        SELECT * FROM (
            SELECT job AS failed FROM sooner.attempt
            WHERE finished_at >= :since AND ending IN ('failed', 'timeout', 'crashed')
            LIMIT {SAMPLE}
        ) AS retried
        UNION ALL SELECT * FROM (
            SELECT seq FROM sooner.job
            WHERE state = 'failed' AND finished_at >= :since AND folded_into IS NULL
            LIMIT {SAMPLE}
        ) AS final
    ) AS failure ON job.seq {{is failure.failed}}
    GROUP BY task
"""
_HISTORIES = f"SELECT {kinds.COLUMNS}, history FROM sooner.estimate WHERE "
_OF_KINDS = _HISTORIES + "kind {in :ids BIGINT}"
_OF_TASKS = _HISTORIES + f"task {{in :tasks TEXT}} ORDER BY saved_at DESC LIMIT {RELATIVES}"
_USED = """
    SELECT priority, tenant, max(used) FROM sooner.share WHERE tenant {in :tenants TEXT}
    GROUP BY priority, tenant
"""
_LANES = "SELECT queues, priority, floor, untenanted FROM sooner.lane"


class Running(NamedTuple):
    """A job that a worker has claimed."""

    kind: Kind
    seq: int
    ready_at: float
    started_at: float
    worker: int
    abandoned: bool  # its worker is gone, and no other has taken it back yet


class PutOff(NamedTuple):
    """The jobs of one task that have been tried, and are to be tried again later."""

    task: str
    failed: bool  # otherwise they deferred
    jobs: int
    attempts: int  # the most that one has had
    next_at: float


def running(session: Session) -> list[Running]:
    """List the claimed jobs, with those that are most likely in a slot first."""
    width = len(Kind._fields)
    return [Running(Kind._make(row[:width]), *row[width:]) for row in session.query(_RUNNING)]


def closed_gates(session: Session) -> set[tuple[int, str]]:
    """Return each live worker and queue whose gate was closed at that worker's last renewal."""
    return {(worker, queue) for worker, queue in session.query(_CLOSED_GATES)}


def workers_that_ended_jobs(session: Session, since: float) -> set[int]:
    """Name the workers of the last few hundred attempts that have ended since then."""
    return set(session.column(_JUST_ENDED, since=since))


def external_tasks(session: Session) -> dict[str, str]:
    """For each task of another queue's workers, such as Celery's, name that queue."""
    rows = session.query(_EXTERNAL)
    return {task: system for tasks, system in rows for task in json.decode(tasks)}


def put_off(session: Session, now: float) -> list[PutOff]:
    """Find the jobs that will be tried again, among the SAMPLE delayed jobs that are due first."""
    return [PutOff(*row) for row in session.query(_PUT_OFF, now=now)]


def recently_ended(session: Session, now: float) -> dict[State, int]:
    states: tuple[State, ...] = ("succeeded", "failed")
    return {state: session.value(_ENDED, state=state, since=now - RECENT) for state in states}


def recent_failures(session: Session, now: float) -> dict[str, int]:
    """Count failed attempts by task. Past SAMPLE in all, these are lower bounds."""
    return session.mapping(_FAILING, since=now - RECENT)


def histories(session: Session, wanted: set[Kind]) -> dict[Kind, History]:
    """Read these kinds' histories, and for a kind that has none, others of its task."""
    rows = session.query(_OF_KINDS, ids=[kind_id(kind) for kind in wanted])
    tasks = {kind.task for kind in wanted - {Kind._make(row[:-1]) for row in rows}}
    while tasks:  # one task's histories may crowd out another's
        rows += (more := session.query(_OF_TASKS, tasks=list(tasks)))
        crowded = len(more) == RELATIVES
        tasks = tasks - {Kind._make(row[:-1]).task for row in more} if crowded else set()
    return {Kind._make(row[:-1]): json.decode(row[-1], type=History) for row in sorted(rows)}


def leads(session: Session, wanted: Collection[Kind]) -> dict[tuple[int, str], float]:
    """By priority and tenant, say how far a tenant's virtual time is ahead of a newcomer's.

    Lanes in which none of these kinds has a tenant are left out.
    """
    if not (lanes := {kind.priority for kind in wanted if kind.tenant}):
        return {}
    queues = {(kind.priority, kind.tenant): kind.queue for kind in wanted if kind.priority in lanes}
    rows = session.query(_USED, tenants=list({tenant for _, tenant in queues}))
    used, accounts = {(lane, tenant): each for lane, tenant, each in rows}, session.query(_LANES)
    found = {}
    for (lane, tenant), queue in queues.items():
        served = (a[2:] for a in accounts if a[1] == lane and queue in (a[0] or queue).split("\t"))
        newcomer, untenanted = max(served, default=(0.0, 0.0))
        own = used.get((lane, tenant), 0.0 if tenant else untenanted)
        found[lane, tenant] = max(0.0, own - newcomer)
    return found
