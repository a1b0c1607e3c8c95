"""Changing jobs that affect each other: lock them, change them in memory, and write them once.

A transaction first takes the locks of its jobs' coalescing and `lock=` keys, and then locks all of
its rows in one pass, oldest first. That fixed order keeps two transactions from deadlocking.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import NamedTuple, Self

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.core.records import Blocker, State
from sooner.store.engines.database import Row, Session
from sooner.store.engines.notation import columns
from sooner.store.jobs import kinds, notices
from sooner.store.sharing.shares import announce
from sooner.store.vacuum.bookmarks import BEHIND, HOLDERS, PRIMARIES

BATCH = 1000  # one transaction changes about this many jobs at most

# A coalescing key has at most two primary jobs: one that runs, and one that waits. Its other calls
# are folded into them. This condition must match that of the index `job_twins`.
IS_PRIMARY = """
    fold_key IS NOT NULL AND folded_into IS NULL AND finished_at IS NULL
    AND pending = 0 AND blocked_by <> 'admission'
"""
# For each `lock=` key, this finds the job that holds it or, if none does, the oldest that waits.
FIRST_FOR_LOCK = f"""
    {{each name TEXT |
        SELECT seq FROM (
            SELECT coalesce({HOLDERS.first("each.name")}, {BEHIND.first("each.name")}) AS seq
            LIMIT 1
        ) AS first WHERE seq IS NOT NULL
    }}
"""
# These columns are read into the fields of a `LockedJob`, in this order, and are written back.
_CHANGING = """
    state TEXT, blocked_by TEXT, pending INTEGER, linked BOOLEAN, behind BOOLEAN,
    cancelling BOOLEAN, folded_into BIGINT, cancelled_by BIGINT, failures INTEGER, joining INTEGER,
    ready_at FLOAT, latest_at FLOAT, expires_at FLOAT, finished_at FLOAT
"""
_NAMES = [name for name, _ in columns(_CHANGING)]
_LOCK = f"""
    SELECT {kinds.COLUMNS}, seq, id, token, attempt, awaited, fold_key, lock_key,
        flow_since IS NOT NULL, resume_at_joining, {{now}}, {", ".join(_NAMES)}
    FROM sooner.job WHERE (:durable OR {{unsynced}}) AND seq {{in
        SELECT seq FROM sooner.job WHERE seq {{in :seqs BIGINT}}
        UNION ALL SELECT seq FROM {{either
            sooner.job WHERE fold_key {{in :keys TEXT}} AND {IS_PRIMARY} |
            jsonb_array_elements_text(:keys::jsonb) AS wanted (name),
            LATERAL (SELECT seq FROM {PRIMARIES.live("wanted.name")} OFFSET 0) AS primaries
        }}
    }}
    ORDER BY seq {{for update}}
"""
_WRITE = f"""
    UPDATE sooner.job
    SET kind = new.kind, priority = new.priority, size_bin = new.size_bin,
        refused_by = new.refused_by, error = coalesce(new.error, job.error),
        suspended = new.blocked_by = 'suspension' AND new.state IN ('blocked', 'scheduled'),
        due_at = CASE WHEN due_at > new.ready_at OR (attempt = 0 AND new.ready_at > {{now}})
            THEN new.ready_at ELSE due_at END,
        {", ".join(f"{name} = new.{name}" for name in _NAMES)}
    FROM {{rows
        kind BIGINT, seq BIGINT, priority INTEGER, size_bin INTEGER, refused_by TEXT, error TEXT,
        {_CHANGING}
    }} AS new
    WHERE job.seq {{is new.seq}}
"""
_written = attrgetter("seq", "kind.priority", "kind.size_bin", "kind.refused_by", "error", *_NAMES)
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
    """A job's row, as `locked` yields it. The migrations describe the columns."""

    kind: Kind
    seq: int
    id: str
    token: int | None
    attempt: int
    awaited: bool
    fold_key: str | None
    lock_key: str | None
    flow: bool
    resume_at_joining: int
    now: float  # the store's time when the row was locked
    state: State
    blocked_by: Blocker
    pending: int
    linked: bool
    behind: bool
    cancelling: bool
    folded_into: int | None
    cancelled_by: int | None
    failures: int
    joining: int
    ready_at: float
    latest_at: float | None
    expires_at: float | None
    finished_at: float | None
    error: str | None = None  # a new error to write; the stored one is not read
    just_admitted: bool = False  # this transaction has admitted it

    @property
    def waiting(self) -> bool:
        return self.finished_at is None and self.state != "running"

    @property
    def suspended(self) -> bool:
        return self.blocked_by == "suspension" and self.state in ("blocked", "scheduled")

    @property
    def is_unconfirmed(self) -> bool:
        return self.blocked_by == "confirmation" and self.state == "blocked"

    @property
    def is_admitted(self) -> bool:
        return self.blocked_by not in ("confirmation", "admission")

    @property
    def has_joined(self) -> bool:
        """Whether enough of the jobs that this flow waits for have ended for it to resume."""
        return self.joining <= self.resume_at_joining

    def blocker(self) -> Blocker:
        """Return what blocks the job now or, if nothing does, what it waited for last."""
        if self.state != "blocked" or self.suspended or not self.is_admitted:
            return self.blocked_by
        if self.folded_into is not None:
            return "fold"
        return "parents" if self.pending else "lock" if self.behind else "key"

    def end(self, state: State, error: str | None) -> None:
        if self.state == "blocked" and self.folded_into is None:  # so it shows no time as ready
            self.ready_at = max(self.ready_at, self.now)
        self.state, self.error, self.finished_at = state, error, self.now

    def resume(self) -> None:
        self.state, self.ready_at = "ready", self.now


@contextmanager
def locked(
    session: Session, seqs: Iterable[int], keys: Keys = NO_KEYS, *, durable: bool = True
) -> Iterator[dict[int, LockedJob]]:
    """Lock rows and yield them by `seq`. On exit, write back any changes and notify workers.

    Besides `seqs`, lock the running and the waiting job of each coalescing key in `keys`, and the
    holder of each `lock=` key. A `lock=` key with no holder goes to the oldest job that wants it.
    """
    with session.transaction(*keys.names):
        each = [(name,) for name in keys.locks]
        firsts = session.column(FIRST_FOR_LOCK, each=each) if each else []
        rows = session.query(_LOCK, seqs=[*seqs, *firsts], keys=[*keys.folds], durable=durable)
        jobs = {row[7]: LockedJob(Kind._make(row[:7]), *row[7:]) for row in rows}
        before = list(map(_written, jobs.values()))
        for first in filter(None, map(jobs.get, firsts)):
            if first.behind and first.folded_into is None:
                first.behind, first.linked = False, True
        unfinished = [job for job in jobs.values() if job.finished_at is None]
        yield jobs
        changed = [j for j, old in zip(jobs.values(), before, strict=True) if _written(j) != old]
        if changed:
            for job in changed:
                job.blocked_by = job.blocker()
            session.query(_WRITE, rows=[(kinds.kind_id(j.kind), *_written(j)) for j in changed])
            if failed := [job.seq for job in unfinished if job.state in ("failed", "expired")]:
                notices.record(session, failed)
            announce(session, ((job.state, job.kind, job.ready_at) for job in changed))
            session.notification.ended.update(j.id for j in changed if j.awaited and j.finished_at)
