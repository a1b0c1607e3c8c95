"""Reading single jobs, by id or by claim: their rows, and what they wait for."""

from collections.abc import Collection
from typing import NamedTuple

from sooner.core.attempts import Key
from sooner.core.kinds import Kind
from sooner.core.records import State
from sooner.errors import JobNotFound
from sooner.store.engines.database import Session
from sooner.store.jobs import kinds
from sooner.store.jobs.locking import FIRST_FOR_LOCK, IS_PRIMARY
from sooner.store.queries.backlog import DEFERRED_BY, Waiting, with_kinds
from sooner.store.queries.history import TIMING_COLUMNS, Timing

MAX_NAMED = 5  # this many of the jobs that one job waits for are named

_JOB = f"""
    SELECT {kinds.COLUMNS}, state, ready_at, 1, external, costs, error,
        CASE WHEN state IN ('blocked', 'scheduled') THEN {DEFERRED_BY} ELSE '' END,
        id, pending, joining, predicted, expires_at, fold_key, lock_key, cancelling,
        progress.fraction, progress.message,
        (SELECT id FROM sooner.job AS primary_job WHERE primary_job.seq = job.folded_into),
        (
            SELECT count(*) FROM sooner.job AS folded WHERE folded.folded_into = job.seq
                AND (folded.finished_at IS NULL OR folded.state = job.state)
        ),
        batch IS NOT NULL, {TIMING_COLUMNS}
    FROM sooner.job LEFT JOIN sooner.progress ON progress.job {{is job.seq}} WHERE id = :id
"""
_CLAIMS = f"""
    SELECT {kinds.COLUMNS}, state, ready_at, started_at, finished_at, seq, token
    FROM sooner.job WHERE seq {{in :seqs BIGINT}}
"""
# A negative position marks a job that a flow has enqueued or joined, and `open` one that it awaits.
_DEPENDENCIES = f"""
    SELECT id, state FROM sooner.dependency JOIN sooner.job ON seq {{is parent}}
    WHERE child = :seq AND %s LIMIT {MAX_NAMED}
"""
_PARENTS = _DEPENDENCIES % "position >= 0 AND finished_at IS NULL ORDER BY position"
_JOINED = _DEPENDENCIES % "position < 0 AND open ORDER BY position DESC"
_HOLDER = f"SELECT id, state FROM sooner.job WHERE seq {{in {FIRST_FOR_LOCK}}} AND seq <> :seq"
_RUNNING_OF_KEY = f"""
    SELECT id, state FROM sooner.job WHERE fold_key = :key AND {IS_PRIMARY} AND (
        state = 'running'
        OR flow_since IS NOT NULL AND (state <> 'blocked' OR blocked_by = 'suspension')
    )
"""
_BLOCKERS = {"parents": _PARENTS, "suspension": _JOINED, "lock": _HOLDER, "key": _RUNNING_OF_KEY}
_SUSPENDS = """
    SELECT 1 FROM sooner.journal WHERE job = :seq AND kind IN ('sleep', 'receive', 'join') LIMIT 1
"""
_OPEN_WAITS = """
    SELECT kind, min(until) FROM sooner.journal
    WHERE job = :seq AND attempt = :attempt AND finished_at IS NULL GROUP BY kind
"""


class JobDetail(NamedTuple):
    """A job's row. It is read in one statement, so its parts agree however fast the job moves."""

    row: Waiting  # the job as a group of one, whatever its state
    id: str
    pending: int  # while it is blocked by its parents, how many of them are unfinished
    joining: int  # how many unfinished jobs its flow waits for
    predicted: float | None
    expires_at: float | None  # it expires if it has not started by then
    fold_key: str | None
    lock: str | None
    cancelling: bool
    fraction: float | None  # this and `message` are the progress that it last reported
    message: str
    folded_into: str | None
    folds: int  # how many other jobs were folded into it
    batched: bool  # it last ran in a call of a batched task
    timing: Timing


class StoredClaim(NamedTuple):
    """A claim that still holds, or whose attempt ended its job."""

    kind: Kind
    state: State
    ready_at: float
    started_at: float
    finished_at: float | None


def read_claims(session: Session, keys: Collection[Key]) -> dict[Key, StoredClaim]:
    """Look up claims by (job row id, token), since another server may have issued them."""
    rows = with_kinds(session.query(_CLAIMS, seqs=[seq for seq, _ in keys])) if keys else []
    return {row[-2:]: StoredClaim(*row[:-2]) for row in rows if row[-2:] in keys}


def find(session: Session, job_id: str) -> JobDetail:
    if not (rows := job_id.isprintable() and session.query(_JOB, id=job_id)):
        raise JobNotFound.of(job_id)
    [row], end = with_kinds(rows), -len(Timing._fields)
    start = end + 2 - len(JobDetail._fields)
    return JobDetail._make((Waiting(*row[:start]), *row[start:end], Timing._make(row[end:])))


def blockers(session: Session, job: JobDetail) -> dict[str, State]:
    """Give the ids and states of the first few jobs that this one waits for, if there are any."""
    sql = _BLOCKERS.get(job.row.deferred_by)
    names = {"seq": job.timing.seq, "key": job.fold_key, "each": [(job.lock,)]}
    return session.mapping(sql, **names) if sql else {}


def suspends(session: Session, job: JobDetail) -> bool:
    """Say whether this job has slept, or awaited a message or job."""
    return bool(session.query(_SUSPENDS, seq=job.timing.seq))


def open_waits(session: Session, job: JobDetail) -> dict[str, float | None]:
    """For each sort of wait that a suspended flow is in, such as `receive`, give its deadline."""
    if job.row.deferred_by != "suspension":
        return {}
    return session.mapping(_OPEN_WAITS, seq=job.timing.seq, attempt=job.timing.attempt)
