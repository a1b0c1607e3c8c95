"""Deleting history that has outlived its retention."""

from collections.abc import Iterator

from sooner.store.engines.database import Database, Session
from sooner.store.estimates import drop_oldest
from sooner.store.records import Retention

BATCH = 1000

# A job is pinned if its child is in a caller's transaction, where `_NEEDED` cannot see it.
_FINISHED = """
    SELECT seq, finished_at IS NOT NULL FROM sooner.job WHERE seq {in :seqs BIGINT} {unpinned}
"""
# A dependent needs its parent until it has succeeded or been cancelled: a retry reads it again.
_NEEDED = """
    SELECT parent, child FROM sooner.dependency
    WHERE parent {in :seqs BIGINT}
        AND (SELECT state FROM sooner.job WHERE seq = child) NOT IN ('succeeded', 'cancelled')
"""
_OLDEST = """
    SELECT seq, finished_at FROM sooner.job
    WHERE state = :state AND finished_at >= :after AND finished_at < :until
    ORDER BY finished_at LIMIT :limit
"""
_OLDEST_KEPT = """
    SELECT finished_at FROM sooner.job WHERE state = :state AND finished_at IS NOT NULL
    ORDER BY finished_at DESC LIMIT 1 OFFSET :keep - 1
"""
_SPAN = "SELECT (SELECT max(seq) FROM sooner.job) - (SELECT min(seq) FROM sooner.job)"


def delete_unneeded(session: Session, seqs: list[int]) -> int:
    """Under the store's lock, delete those that are finished and that no job which stays needs."""
    deleted = {seq for seq, finished in session.query(_FINISHED, seqs=seqs) if finished}
    # A child is newer than its parent, so its own fate is known by the time that it is asked.
    for parent, child in sorted(session.query(_NEEDED, seqs=deleted), reverse=True):
        if child not in deleted:
            deleted.discard(parent)
    session.query("DELETE FROM sooner.job WHERE seq {in :seqs BIGINT}", seqs=deleted)
    session.query("DELETE FROM sooner.attempt WHERE job {in :seqs BIGINT}", seqs=deleted)
    session.query("DELETE FROM sooner.dependency WHERE child {in :seqs BIGINT}", seqs=deleted)
    return len(deleted)


def prune(db: Database, retention: Retention) -> Iterator[None]:
    """Prune in small steps, so that the caller can do other work after each."""
    with db.session() as session:
        horizon = session.now() - retention.seconds
        crowded = (session.value(_SPAN) or 0) >= retention.jobs
    for state in ("succeeded", "cancelled"):
        with db.session() as session:
            kept = crowded and session.value(_OLDEST_KEPT, state=state, keep=retention.jobs)
        yield from _prune_until(db, state, max(horizon, kept or 0.0))
    with db.session() as session:
        session.query("DELETE FROM sooner.hold WHERE until < :horizon", horizon=horizon)
        session.query(
            "DELETE FROM sooner.worker_session WHERE lease_until < :horizon", horizon=horizon
        )
    while True:
        with db.session() as session:
            if drop_oldest(session, BATCH) < BATCH:
                return
        yield


def _prune_until(db: Database, state: str, until: float) -> Iterator[None]:
    after, limit = 0.0, BATCH
    while True:
        with db.session() as session:
            if not session.query(_OLDEST, state=state, after=after, until=until, limit=1):
                return
            with session.transaction():  # or one of them might be retried, fail, and be deleted
                rows = session.query(_OLDEST, state=state, after=after, until=until, limit=limit)
                deleted = delete_unneeded(session, [seq for seq, _ in rows])
        if len(rows) < limit:
            return
        # Jobs that are still needed and that ended at one instant can fill a whole batch.
        limit = 2 * limit if rows[-1][1] == after and not deleted else BATCH
        after = rows[-1][1]
        yield
