"""Reading one job in detail: its row, and the jobs that it waits for."""

from typing import NamedTuple

from sooner.core.kinds import Kind
from sooner.core.records import State
from sooner.errors import JobNotFound
from sooner.store.engines.database import Session
from sooner.store.jobs.locking import FIRST_FOR_LOCK, IS_PRIMARY
from sooner.store.queries.history import TIMING_COLUMNS, Timing

MAX_NAMED = 5

_JOB = f"""
    SELECT job.id, task, queue, priority, label, size_bin, tenant, refused_by,
        state, unmet, predicted, ready_at, expires_at, error, fold_key, lock_key, behind, external,
        cancelling,
        (SELECT id FROM sooner.job AS primary_job WHERE primary_job.seq = job.folded_into),
        (
            SELECT count(*) FROM sooner.job AS folded WHERE folded.folded_into = job.seq
                AND (folded.finished_at IS NULL OR folded.state = job.state)
        ),
        {TIMING_COLUMNS}
    FROM sooner.job
    WHERE job.id = :id
"""
_PARENTS = f"""
    SELECT id, state FROM sooner.dependency JOIN sooner.job ON seq {{is parent}}
    WHERE child = :seq AND position >= 0 AND finished_at IS NULL ORDER BY position LIMIT {MAX_NAMED}
"""
_LOCK_HOLDER = f"SELECT id, state FROM sooner.job WHERE seq {{in {FIRST_FOR_LOCK}}} AND seq <> :seq"
_RUNNING_UNDER = f"""
    SELECT id, state FROM sooner.job
    WHERE state = 'running' AND task {{in :tasks TEXT}} AND (:everyone OR tenant = :tenant || '')
    ORDER BY started_at LIMIT {MAX_NAMED}
"""
_JOINED = f"""
    SELECT id, state FROM sooner.dependency JOIN sooner.job ON seq {{is parent}}
    WHERE child = :seq AND position < 0 AND open ORDER BY position DESC LIMIT {MAX_NAMED}
"""
_RUNNING_OF_KEY = f"""
    SELECT id, state FROM sooner.job WHERE fold_key = :key AND {IS_PRIMARY}
        AND (state = 'running' OR flow_since IS NOT NULL AND (state <> 'blocked' OR suspended))
"""


class JobDetail(NamedTuple):
    """Read in one statement, so that its parts agree however fast the job moves on."""

    id: str
    task: str
    queue: str
    priority: int
    label: str
    size_bin: int
    tenant: str
    refused_by: str
    state: State
    unmet: int
    predicted: float | None
    ready_at: float
    expires_at: float | None  # if it has not started by then
    error: str | None
    fold_key: str | None
    lock: str | None
    behind: bool  # another job holds its lock
    external: str | None
    cancelling: bool
    folded_into: str | None
    folds: int
    timing: Timing

    @property
    def kind(self) -> Kind:
        return Kind._make(getattr(self, name) for name in Kind._fields)


def find(session: Session, job_id: str) -> JobDetail:
    if not (rows := job_id.isprintable() and session.query(_JOB, id=job_id)):
        raise JobNotFound(f"there is no job {job_id!r}: it never existed here, or it was pruned")
    own = len(JobDetail._fields) - 1
    return JobDetail._make((*rows[0][:own], Timing(*rows[0][own:])))


def running_of(session: Session, tasks: list[str], tenant: str | None) -> dict[str, State]:
    """Name the first few running jobs of these tasks: one tenant's, or anyone's."""
    rows = session.query(_RUNNING_UNDER, tasks=tasks, everyone=tenant is None, tenant=tenant or "")
    return dict(rows)


def blockers(session: Session, job: JobDetail) -> dict[str, State]:
    """Name the first few jobs that a blocked job waits for."""
    if job.unmet:
        return dict(session.query(_PARENTS, seq=job.timing.seq))
    if job.behind:
        return dict(session.query(_LOCK_HOLDER, each=[(job.lock,)], seq=job.timing.seq))
    return dict(session.query(_RUNNING_OF_KEY, key=job.fold_key))


def joined(session: Session, job: JobDetail) -> dict[str, State]:
    """Name the first few jobs that a suspended flow waits for."""
    return dict(session.query(_JOINED, seq=job.timing.seq))
