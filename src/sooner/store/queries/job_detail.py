"""Reading one job in detail: its row, and what it waits for."""

from typing import NamedTuple

from msgspec import json

from sooner.core.kinds import Kind
from sooner.core.records import Blocker, Progress, State
from sooner.errors import JobNotFound
from sooner.store.engines.database import Session
from sooner.store.jobs import kinds
from sooner.store.jobs.locking import FIRST_FOR_LOCK, IS_PRIMARY
from sooner.store.jobs.unserved import refusal
from sooner.store.queries.backlog import Waiting
from sooner.store.queries.history import TIMING_COLUMNS, Timing

MAX_NAMED = 5

_JOB = f"""
    SELECT {kinds.COLUMNS},
        job.id, state, blocked_by, unmet, joining, predicted, ready_at, expires_at, error, costs,
        fold_key, lock_key, external, cancelling,
        (SELECT ending FROM sooner.attempt WHERE attempt.job = seq ORDER BY number DESC LIMIT 1),
        (SELECT id FROM sooner.job AS primary_job WHERE primary_job.seq = job.folded_into),
        (
            SELECT count(*) FROM sooner.job AS folded WHERE folded.folded_into = job.seq
                AND (folded.finished_at IS NULL OR folded.state = job.state)
        ),
        {TIMING_COLUMNS}
    FROM sooner.job
    WHERE job.id = :id
"""
_DEPENDENCIES = "SELECT id, state FROM sooner.dependency JOIN sooner.job ON seq {is parent}"
_PARENTS = f"""
    {_DEPENDENCIES} WHERE child = :seq AND position >= 0 AND finished_at IS NULL
    ORDER BY position LIMIT {MAX_NAMED}
"""
_JOINED = f"""
    {_DEPENDENCIES} WHERE child = :seq AND position < 0 AND open
    ORDER BY position DESC LIMIT {MAX_NAMED}
"""
_LOCK_HOLDER = f"SELECT id, state FROM sooner.job WHERE seq {{in {FIRST_FOR_LOCK}}} AND seq <> :seq"
_RUNNING_OF_KEY = f"""
    SELECT id, state FROM sooner.job WHERE fold_key = :key AND {IS_PRIMARY} AND (
        state = 'running'
        OR flow_since IS NOT NULL AND (state <> 'blocked' OR blocked_by = 'suspension')
    )
"""
_NAMES = "SELECT id, state FROM sooner.job WHERE seq {in :seqs BIGINT} ORDER BY started_at"
_SUSPENDS = """
    SELECT 1 FROM sooner.journal WHERE job = :seq AND kind IN ('sleep', 'receive', 'join')
    UNION ALL
    SELECT 1 FROM (
        SELECT job AS flow, kind AS sort FROM sooner.journal ORDER BY job DESC LIMIT 500
    ) AS latest JOIN sooner.job ON seq {is flow}
    WHERE sort IN ('sleep', 'receive', 'join') AND task = :task
    LIMIT 1
"""
_OPEN_WAITS = """
    SELECT kind, min(until) FROM sooner.journal
    WHERE job = :seq AND attempt = :attempt AND finished_at IS NULL GROUP BY kind
"""
_PROGRESS = "SELECT fraction, message FROM sooner.progress WHERE job = :seq"


class JobDetail(NamedTuple):
    """A job's row. It is read in one statement, so its parts agree however fast the job moves."""

    kind: Kind
    id: str
    state: State
    blocked_by: Blocker
    unmet: int  # its unfinished parents
    joining: int  # the unfinished jobs that its flow waits for
    predicted: float | None
    ready_at: float
    expires_at: float | None  # it expires if it has not started by then
    error: str | None
    costs: str | None
    fold_key: str | None
    lock: str | None
    external: str | None
    cancelling: bool
    last_ending: str | None  # of the attempt before this one
    folded_into: str | None
    folds: int
    timing: Timing

    @property
    def suspended(self) -> bool:
        return self.blocked_by == "suspension" and self.state in ("blocked", "scheduled")

    def as_waiting(self) -> Waiting:
        """Describe a job that has not started as a line of one."""
        deferred_by = ""
        if self.state == "blocked" or self.suspended:
            deferred_by = self.blocked_by
        elif self.state == "scheduled":
            by_ending = {None: "scheduled", "deferred": "defer"}
            deferred_by = by_ending.get(self.last_ending, "backoff")
        return Waiting(
            self.kind,
            self.state,
            jobs=1,
            oldest=self.ready_at,
            external=self.external,
            deferred_by=deferred_by,
            refusal=refusal(self.error),
            costs=[json.decode(self.costs or "{}")],
        )


def find(session: Session, job_id: str) -> JobDetail:
    if not (rows := job_id.isprintable() and session.query(_JOB, id=job_id)):
        raise JobNotFound(f"there is no job {job_id!r}: it never existed here, or it was pruned")
    row, start, end = rows[0], len(Kind._fields), -len(Timing._fields)
    return JobDetail._make((Kind._make(row[:start]), *row[start:end], Timing._make(row[end:])))


def blockers(session: Session, job: JobDetail) -> dict[str, State]:
    """Name the first few jobs that a blocked or suspended job waits for."""
    if job.blocked_by == "lock":
        return dict(session.query(_LOCK_HOLDER, each=[(job.lock,)], seq=job.timing.seq))
    if job.blocked_by == "key":
        return dict(session.query(_RUNNING_OF_KEY, key=job.fold_key))
    return dict(session.query(_JOINED if job.suspended else _PARENTS, seq=job.timing.seq))


def named(session: Session, seqs: list[int]) -> dict[str, State]:
    """Give the ids and states of the first few of these jobs."""
    return dict(session.query(_NAMES, seqs=seqs[:MAX_NAMED]))


def suspends(session: Session, job: JobDetail) -> bool:
    """Whether this job, or a recent one of its task, has slept or waited off its slot."""
    return bool(session.query(_SUSPENDS, seq=job.timing.seq, task=job.kind.task))


def open_waits(session: Session, job: JobDetail) -> dict[str, float | None]:
    """For each sort of wait that a suspended flow is in, such as `receive`, give its deadline."""
    if not job.suspended:
        return {}
    return session.mapping(_OPEN_WAITS, seq=job.timing.seq, attempt=job.timing.attempt)


def progress(session: Session, job: JobDetail) -> Progress | None:
    rows = session.query(_PROGRESS, seq=job.timing.seq)
    return Progress(*rows[0]) if rows else None
