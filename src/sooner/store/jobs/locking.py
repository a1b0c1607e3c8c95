"""Changing jobs that affect each other: lock them, change them in memory, and write them once.

A transaction takes the locks of its coalescing and `lock=` keys first, and then all of its rows
in one pass, oldest first. So two of them wait for each other only where they share a job or a key.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import starmap
from typing import NamedTuple, Self

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.core.records import Blocker, State
from sooner.store.engines.database import Row, Session
from sooner.store.jobs import kinds, notices
from sooner.store.sharing.shares import announce

BATCH = 1000  # jobs that one transaction changes
UNADMITTED = -1  # a job's `unmet` until its parents are counted, and a coalesced one's until due

# The job of a coalescing key that runs, and the one that waits. This is their index's condition.
IS_PRIMARY = "fold_key IS NOT NULL AND folded_into IS NULL AND unmet = 0 AND finished_at IS NULL"
FIRST_FOR_LOCK = """
    {each name TEXT |
        SELECT seq FROM sooner.job
        WHERE lock_key = each.name AND folded_into IS NULL AND finished_at IS NULL
        ORDER BY behind, seq LIMIT 1
    }
"""
_LOCK = f"""
    SELECT
        seq, id, token, attempt, awaited, fold_key, lock_key, {kinds.COLUMNS},
        state, blocked_by, unmet, linked, behind, cancelling, folded_into, doomed_by, failures,
        flow_since IS NOT NULL, suspended AND state IN ('blocked', 'scheduled'), joining,
        resume_at_joining, ready_at, latest_at, expires_at, finished_at, {{now}}
    FROM sooner.job WHERE (:durable OR {{unsynced}}) AND seq {{in
        SELECT seq FROM sooner.job WHERE seq {{in :seqs BIGINT}}
        UNION ALL SELECT seq FROM sooner.job WHERE fold_key {{in :keys TEXT}} AND {IS_PRIMARY}
    }}
    ORDER BY seq {{for update}}
"""
_WRITE = """
    UPDATE sooner.job
    SET kind = new.kind, priority = new.priority, size_bin = new.size_bin,
        refused_by = new.refused_by, state = new.state, blocked_by = new.blocked_by,
        unmet = new.unmet, linked = new.linked, behind = new.behind, cancelling = new.cancelling,
        folded_into = new.folded_into, doomed_by = new.doomed_by, failures = new.failures,
        ready_at = new.ready_at, expires_at = new.expires_at, finished_at = new.finished_at,
        suspended = new.suspended, joining = new.joining, error = coalesce(new.error, job.error),
        latest_at = new.latest_at,
        due_at = CASE WHEN due_at > new.ready_at OR (attempt = 0 AND new.ready_at > {now})
            THEN new.ready_at ELSE due_at END
    FROM {rows
        seq BIGINT, kind BIGINT, priority INTEGER, size_bin INTEGER, refused_by TEXT,
        state TEXT, blocked_by TEXT, unmet INTEGER,
        linked BOOLEAN, behind BOOLEAN, cancelling BOOLEAN, folded_into BIGINT, doomed_by BIGINT,
        failures INTEGER, ready_at FLOAT, latest_at FLOAT, expires_at FLOAT,
        finished_at FLOAT, error TEXT,
        suspended BOOLEAN, joining INTEGER
    } AS new
    WHERE job.seq {is new.seq}
"""
_KEYS = "SELECT fold_key, lock_key FROM sooner.job WHERE seq {in :seqs BIGINT}"


class Keys(NamedTuple):
    """The coalescing keys and the `lock=` keys of some jobs. A job's keys never change."""

    folds: frozenset[str] = frozenset()
    locks: frozenset[str] = frozenset()

    @classmethod
    def of(cls, pairs: Iterable[Row]) -> Self:
        folds, locks = zip((None, None), *pairs, strict=True)
        return cls(frozenset(folds) - {None}, frozenset(locks) - {None})

    @classmethod
    def read(cls, session: Session, seqs: Collection[int]) -> Self:
        return cls.of(session.query(_KEYS, seqs=list(seqs)))

    @property
    def names(self) -> frozenset[str]:
        return self.folds | self.locks


NO_KEYS = Keys()


class LockedJob(Struct, eq=False, gc=False):
    """A job's row. The columns are described in the migrations."""

    seq: int
    id: str
    token: int | None
    attempt: int
    awaited: bool
    fold_key: str | None
    lock_key: str | None
    kind: Kind
    state: State
    blocked_by: Blocker
    unmet: int
    linked: bool
    behind: bool
    cancelling: bool
    folded_into: int | None
    doomed_by: int | None
    failures: int
    flow: bool
    suspended: bool
    joining: int
    resume_at_joining: int
    ready_at: float
    latest_at: float | None
    expires_at: float | None
    finished_at: float | None
    now: float  # when it was locked
    error: str | None = None  # to be written; the stored one is not read
    admitted: bool = False  # by this transaction

    @property
    def waiting(self) -> bool:
        return self.finished_at is None and self.state != "running"

    @property
    def has_joined(self) -> bool:
        """Whether one of the joins that a flow is waiting in may be over."""
        return self.joining <= self.resume_at_joining

    def blocker(self) -> Blocker:
        """Return what blocks the job now, or if nothing does, what it waited for last."""
        if self.state not in ("blocked", "scheduled"):
            return self.blocked_by
        if self.suspended:
            return "suspension"
        if self.unmet == UNADMITTED:
            return "admission"
        if self.state == "scheduled":
            return ""
        if self.folded_into is not None:
            return "fold"
        return "parents" if self.unmet else "lock" if self.behind else "key"

    def end(self, state: State, error: str | None) -> None:
        if self.state == "blocked" and self.folded_into is None:  # it was blocked all its life
            self.blocked_by, self.ready_at = self.blocker(), max(self.ready_at, self.now)
        self.state, self.error, self.finished_at = state, error, self.now

    def resume(self) -> None:
        self.state, self.ready_at, self.suspended = "ready", self.now, False


@contextmanager
def locked(
    session: Session, seqs: Iterable[int], keys: Keys = NO_KEYS, *, durable: bool = True
) -> Iterator[dict[int, LockedJob]]:
    """Yield these jobs, the keys' primary jobs and the first in line for each lock, oldest first.

    A lock that nobody holds is granted. Whatever the block changes is written at its end.
    """
    with session.transaction(*keys.names):
        each = [(name,) for name in keys.locks]
        firsts = session.column(FIRST_FOR_LOCK, each=each) if each else []
        rows = session.query(_LOCK, seqs=[*seqs, *firsts], keys=[*keys.folds], durable=durable)
        jobs = {job.seq: job for job in starmap(_job, rows)}
        before = list(map(_columns, jobs.values()))
        for first in filter(None, map(jobs.get, firsts)):
            if first.behind and first.folded_into is None:
                first.behind, first.linked = False, True
        unfinished = [job for job in jobs.values() if job.finished_at is None]
        yield jobs
        changed = [j for j, old in zip(jobs.values(), before, strict=True) if _columns(j) != old]
        if changed:
            for job in changed:
                job.blocked_by = job.blocker()
            session.query(_WRITE, rows=list(map(_columns, changed)))
            if failed := [job.seq for job in unfinished if job.state in ("failed", "expired")]:
                notices.record(session, failed)
            announce(session, ((job.state, job.kind, job.ready_at) for job in changed))
            session.notification.ended.update(j.id for j in changed if j.awaited and j.finished_at)


def locked_with_primaries(
    session: Session, seqs: Collection[int]
) -> AbstractContextManager[dict[int, LockedJob]]:
    """As `locked`, with the jobs' coalescing keys but not their `lock=` keys."""
    return locked(session, seqs, Keys(Keys.read(session, seqs).folds))


def _job(*row: object) -> LockedJob:
    fields: Row = (*row[:7], Kind._make(row[7:14]), *row[14:])
    return LockedJob(*fields)


def _columns(job: LockedJob) -> Row:
    kind = job.kind
    return (
        *(job.seq, kinds.kind_id(kind), kind.priority, kind.size_bin, kind.refused_by),
        *(job.state, job.blocked_by, job.unmet),
        *(job.linked, job.behind, job.cancelling, job.folded_into, job.doomed_by, job.failures),
        *(job.ready_at, job.latest_at, job.expires_at, job.finished_at, job.error),
        *(job.suspended, job.joining),
    )
