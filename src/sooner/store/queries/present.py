"""Reading how the store stands at this moment, summed up so that few rows come back."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, json

from sooner.core.kinds import Kind
from sooner.core.records import Scope, State, WorkerRecord
from sooner.store.engines.database import Session

RECENT = 60.0  # seconds
SILENT = 5.0  # seconds; a worker renews its lease every second
SAMPLE = 2000  # failures or delayed jobs that are read, to tell which tasks they are of
HOLD_LAG = 0.25  # seconds from a worker's reading of its holds to the renewal that stores them
_RETRIED = 3.0  # seconds for which a busy worker may not try a limit again, and so not report it

# Of a running job: neither its own lease nor its worker's is in force.
ABANDONED = """
    coalesce(
        job.lease_until,
        (SELECT lease_until FROM sooner.worker_session AS holder WHERE holder.id = job.worker),
        0
    ) < {now}
"""
# Only a worker moves these on, so with no worker they never become ready. Of tenants, only the
# paused are told apart.
_DUE = """
    SELECT queue, priority, task, CASE WHEN tenant {in :paused TEXT} THEN tenant ELSE '' END,
        state, count(*), min(ready_at), max(external)
    FROM sooner.job WHERE %s AND ready_at <= :now GROUP BY 1, 2, 3, 4, 5
"""
# A worker may hold more claims than slots: it prefetches tiny jobs, which have no mark, and it
# refills a slot before it records the last end. Those past its slots are left out.
_RUNNING = f"""
    SELECT queue, task, tenant, worker, abandoned, count(*), min(started_at) FROM (
        SELECT queue, task, tenant, worker, started_at, {ABANDONED} AS abandoned,
            row_number() OVER (PARTITION BY worker ORDER BY overtook IS NULL, started_at, seq)
                AS place,
            (SELECT slots FROM sooner.worker_session AS w WHERE w.id = job.worker) AS slots
        FROM sooner.job WHERE state = 'running'
    ) AS claim
    WHERE abandoned OR place <= coalesce(slots, place) GROUP BY 1, 2, 3, 4, 5
"""
_HOLDS = f"""
    SELECT DISTINCT reason, scope, hold.name, holder.id
    FROM sooner.worker_session AS holder JOIN sooner.hold ON hold.worker {{is holder.id}}
    WHERE holder.lease_until > {{now}}
        AND until >= seen_at - CASE reason WHEN 'gate' THEN {HOLD_LAG} ELSE {_RETRIED} END
"""
_EXTERNAL = "SELECT DISTINCT tasks, system FROM sooner.worker_session WHERE system IS NOT NULL"
_PUT_OFF = f"""
    SELECT task, failures > 0, count(*), max(attempt), min(ready_at) FROM (
        SELECT task, failures, attempt, ready_at, suspended FROM sooner.job
        WHERE state = 'scheduled' AND ready_at > :now ORDER BY ready_at LIMIT {SAMPLE}
    ) AS soonest
    WHERE attempt > 0 AND NOT suspended GROUP BY 1, 2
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


class Waiting(Struct):
    """Jobs that a worker should take now."""

    kind: Kind
    state: State  # ready, or else due to become so
    jobs: int
    oldest: float
    external: str | None = None  # the other queue that runs them
    refusal: str | None = None  # a Failure, as JSON: why some worker did not understand one
    costs: str | None = None  # of one of them, as JSON
    limit: str | None = None  # the name of one that is closed to them


class Running(Struct):
    """Jobs in the slots of one worker, or left behind by it."""

    queue: str
    task: str
    tenant: str
    worker: int | None
    abandoned: bool  # its worker is gone, and no other has taken it back yet
    jobs: int
    oldest: float


class PutOff(Struct):
    """Jobs that have been tried, and are to be tried again later."""

    task: str
    failed: bool  # else they deferred
    jobs: int
    attempts: int  # the most that one has had
    next_at: float


class HoldInForce(Struct):
    reason: str
    scope: str
    name: str
    worker: int


def overdue(session: Session, paused_tenants: set[str], now: float) -> list[Waiting]:
    found = []
    for condition in ("state = 'scheduled'", "state = 'blocked' AND unmet < 0"):
        rows = session.query(_DUE % condition, paused=list(paused_tenants), now=now)
        found += [Waiting(Kind(*row[:3])._replace(tenant=row[3]), *row[4:]) for row in rows]
    return found


def external_tasks(session: Session, lines: list[Waiting]) -> dict[str, str]:
    """Name the other queue that runs each task which is only recorded here."""
    rows = session.query(_EXTERNAL)
    known = {task: system for tasks, system in rows for task in json.decode(tasks)}
    return known | {line.kind.task: line.external for line in lines if line.external}


def running(session: Session) -> list[Running]:
    return [Running(*row) for row in session.query(_RUNNING)]


def worker_state(worker: WorkerRecord, now: float) -> str:
    if now - worker.seen_at > SILENT:
        return "silent"
    return "working" if worker.stopping_at is None else "stopping"


def in_slots(running: Iterable[Running], by: Literal["queue", "task", "tenant"]) -> Counter[str]:
    jobs = Counter[str]()
    for run in running:
        if not run.abandoned:
            jobs[getattr(run, by)] += run.jobs
    return jobs


def scopes(kind: Kind) -> list[tuple[Scope, str]]:
    """The names under which a kind's jobs may be paused or held."""
    return [("queue", kind.queue), ("task", kind.task), ("tenant", kind.tenant)]


def holds(session: Session) -> list[HoldInForce]:
    """The gates and limits that live workers reported with their last renewal."""
    return [HoldInForce(*row) for row in session.query(_HOLDS)]


def put_off(session: Session, now: float) -> list[PutOff]:
    """Read those among the SAMPLE delayed jobs that are due soonest."""
    return [PutOff(*row) for row in session.query(_PUT_OFF, now=now)]


def recently_ended(session: Session, now: float) -> dict[State, int]:
    states: tuple[State, ...] = ("succeeded", "failed")
    return {state: session.value(_ENDED, state=state, since=now - RECENT) for state in states}


def recent_failures(session: Session, now: float) -> dict[str, int]:
    """Count failed attempts by task. Past SAMPLE in all, these are lower bounds."""
    return session.mapping(_FAILING, since=now - RECENT)
