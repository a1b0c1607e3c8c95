"""Deleting history that has outlived its retention."""

from collections.abc import Iterator

from msgspec import Struct

from sooner.core.records import Retention, State
from sooner.store.engines.database import Database
from sooner.store.fleet.estimates import drop_oldest
from sooner.store.jobs import failures, notices
from sooner.store.jobs.deletion import delete_unneeded
from sooner.store.jobs.locking import BATCH
from sooner.store.sharing.limits import drop_full_buckets
from sooner.store.sharing.shares import drop_idle

# A job that a parent's failure cancelled is kept as long as that parent, to be retried with it.
_RESUMABLE = """
    SELECT job.seq FROM sooner.job JOIN sooner.job AS cause ON cause.seq {is job.cancelled_by}
    WHERE job.seq {in :seqs BIGINT}
        AND (cause.state NOT IN ('succeeded', 'cancelled') OR cause.finished_at >= :until)
"""
_OLDEST = """
    SELECT seq, finished_at FROM sooner.job
    WHERE state = :state AND finished_at >= :after AND finished_at < :until
        AND (CAST(:only AS TEXT) IS NULL OR external = :only)
    ORDER BY finished_at LIMIT :limit
"""
_OLDEST_KEPT = """
    SELECT finished_at FROM sooner.job WHERE state = :state AND finished_at >= :after
    ORDER BY finished_at DESC LIMIT 1 OFFSET :keep - 1
"""
# A worker that still has running jobs keeps its row, which is the lease on them. Its row can look
# old after a long wait for a lock, or after the clock has jumped.
_OLD_WORKERS = """
    DELETE FROM sooner.worker_session
    WHERE lease_until < :horizon AND (CAST(:only AS TEXT) IS NULL OR system = :only)
        AND NOT EXISTS (
            SELECT 1 FROM sooner.job
            WHERE state = 'running' AND worker = worker_session.id AND external IS NULL
        )
"""
_SEQS = """
    SELECT (SELECT min(seq) FROM sooner.job WHERE seq >= :after), (SELECT max(seq) FROM sooner.job)
"""


class Progress(Struct):
    """How far earlier prunings have got. Starting there passes over the rows that they deleted."""

    seq: int = 0
    until: dict[State, float] = {}


def prune(
    db: Database, retention: Retention, *, only: str | None = None, done: Progress | None = None
) -> Iterator[None]:
    """Delete old jobs and other history, yielding between batches so the caller can do other work.

    With `only`, such as "celery", delete the jobs and workers of that system, and not Sooner's own.
    """
    now, done = db.now(), done or Progress()
    [(first, last)] = db.query(_SEQS, after=done.seq)
    done.seq, span = (first, last - first) if first else (done.seq, 0)
    for state in ("cancelled", "succeeded", "failed", "expired"):  # dependents before parents
        seconds, jobs = retention.bounds(state)
        after, until = done.until.get(state, 0.0), now - seconds if seconds else 0.0
        if jobs and span >= jobs:
            until = max(until, db.value(_OLDEST_KEPT, state=state, after=after, keep=jobs) or 0.0)
        if until > after:
            yield from _prune_between(db, state, after, until, only)
            done.until[state] = until
    horizon = now - retention.seconds
    db.query(_OLD_WORKERS, horizon=horizon, only=only)
    if not only:
        db.query("DELETE FROM sooner.hold WHERE until < :horizon", horizon=horizon)
    for drop in (notices.drop_old, drop_oldest, drop_idle, drop_full_buckets):
        while True:
            with db.session() as session:
                if drop(session, BATCH) < BATCH:
                    break
            yield
    while failures.group_some(db):
        yield


def _prune_between(
    db: Database, state: State, after: float, until: float, only: str | None
) -> Iterator[None]:
    limit = BATCH
    while True:
        with db.session() as session:
            rows = session.query(
                _OLDEST, state=state, after=after, until=until, limit=limit, only=only
            )
            seqs = {seq for seq, _ in rows}
            if seqs and state == "cancelled":
                seqs -= {*session.column(_RESUMABLE, seqs=seqs, until=until)}
            deleted = seqs and delete_unneeded(session, seqs, (state,), pruning=True)
        if len(rows) < limit:
            return
        # If a whole batch has one `finished_at` and none was deleted, read more to get past it.
        limit = 2 * limit if rows[-1][1] == after and not deleted else BATCH
        after = rows[-1][1]
        yield
