"""Deleting history that has outlived its retention."""

from collections.abc import Iterator

from sooner.store.database import Database, Session
from sooner.store.kinds import forget_unused
from sooner.store.records import Retention

BATCH = 1000

# A dependent needs its parent until it has succeeded or been cancelled: a retry reads it again.
_DELETE = """
    DELETE FROM sooner.job
    WHERE seq {in :seqs BIGINT} AND coalesce(finished_at, 0) > 0 AND NOT EXISTS (
        SELECT 1 FROM sooner.dependency
        WHERE parent {is job.seq} AND (
            SELECT state FROM sooner.job AS dependent WHERE dependent.seq = child
        ) NOT IN ('succeeded', 'cancelled')
    )
    RETURNING seq
"""
_OLDEST = """
    SELECT seq, finished_at FROM sooner.job
    WHERE state = :state AND finished_at >= :after AND finished_at <= :until
    ORDER BY finished_at LIMIT :limit
"""
_NEWEST_SURPLUS = """
    SELECT finished_at FROM sooner.job WHERE state = :state AND finished_at IS NOT NULL
    ORDER BY finished_at DESC LIMIT 1 OFFSET :keep
"""
_SPAN = "SELECT (SELECT max(seq) FROM sooner.job) - (SELECT min(seq) FROM sooner.job)"


def delete_unneeded(session: Session, seqs: list[int]) -> int:
    deleted = session.column(_DELETE, seqs=seqs)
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
            surplus = crowded and session.value(_NEWEST_SURPLUS, state=state, keep=retention.jobs)
        yield from _prune_until(db, state, max(horizon, surplus or 0.0))
    with db.session() as session:
        session.query("DELETE FROM sooner.hold WHERE until < :horizon", horizon=horizon)
        session.query("DELETE FROM sooner.worker WHERE lease_until < :horizon", horizon=horizon)
        forget_unused(session)


def _prune_until(db: Database, state: str, until: float) -> Iterator[None]:
    after, limit = 0.0, BATCH
    while True:
        with db.session() as session:
            rows = session.query(_OLDEST, state=state, after=after, until=until, limit=limit)
            if rows:
                with session.transaction():
                    deleted = delete_unneeded(session, [seq for seq, _ in rows])
        if len(rows) < limit:
            return
        # Jobs that are still needed and that ended at one instant can fill a whole batch.
        limit = 2 * limit if rows[-1][1] == after and not deleted else BATCH
        after = rows[-1][1]
        yield
