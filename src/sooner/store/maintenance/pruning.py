"""Deleting history that has outlived its retention."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from sooner.core.records import Retention, State
from sooner.store.engines.database import Database, Session
from sooner.store.fleet.estimates import drop_oldest
from sooner.store.jobs import failures, notices
from sooner.store.jobs.locking import BATCH
from sooner.store.sharing.limits import drop_full_buckets
from sooner.store.sharing.shares import drop_idle

# The lock skips a job whose child is still in a caller's transaction, out of `_NEEDED`'s sight.
_FINISHED = """
    SELECT seq, state FROM sooner.job
    WHERE seq {in :seqs BIGINT} AND CASE WHEN finished_at > 0 THEN NOT linked END {for delete}
"""
# A dependent needs its parents until it has succeeded, as a retry reads them again, and so does
# a flow its children. A duplicate needs the job that holds its result.
_NEEDED = """
    SELECT parent, child, state FROM sooner.dependency JOIN sooner.job ON seq {is child}
    WHERE parent {in :seqs BIGINT} AND state <> 'succeeded'
    UNION ALL
    SELECT folded_into, seq, state FROM sooner.job
    WHERE folded_into {in :seqs BIGINT} AND state = 'succeeded'
"""
# What a failure has cancelled stays as long as that does, so that the graph can be resumed.
_RESUMABLE = """
    SELECT job.seq FROM sooner.job JOIN sooner.job AS cause ON cause.seq {is job.doomed_by}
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
    SELECT finished_at FROM sooner.job WHERE state = :state AND finished_at IS NOT NULL
    ORDER BY finished_at DESC LIMIT 1 OFFSET :keep - 1
"""
# The row is the lease on a worker's jobs. A long lock or a step of the clock can make it look old.
_OLD_WORKERS = """
    DELETE FROM sooner.worker_session
    WHERE lease_until < :horizon AND (CAST(:only AS TEXT) IS NULL OR system = :only)
        AND NOT EXISTS (
            SELECT 1 FROM sooner.job
            WHERE state = 'running' AND worker = worker_session.id AND external IS NULL
        )
"""
# The tables that hold a job's rows, each with the column that has its seq.
_PARTS = {"job": "seq", "dependency": "child"}
_PARTS |= dict.fromkeys(("attempt", "journal", "message", "progress", "event"), "job")
_SPAN = "SELECT (SELECT max(seq) FROM sooner.job) - (SELECT min(seq) FROM sooner.job)"


def delete_unneeded(
    session: Session, seqs: Collection[int], states: Collection[State], *, pruning: bool = False
) -> int:
    """Delete those that have finished in one of these states, and that no job which stays needs.

    A cancelled dependent keeps its parents from being pruned, but not from being deleted by hand.
    """
    with session.transaction():
        deleted = {seq for seq, state in session.query(_FINISHED, seqs=seqs) if state in states}
        needs: defaultdict[int, list[int]] = defaultdict(list)
        for parent, child, state in session.query(_NEEDED, seqs=deleted):
            if pruning or state != "cancelled":
                needs[child].append(parent)
        staying = [child for child in needs if child not in deleted]
        for child in staying:  # the loop also visits what it appends
            kept = deleted.intersection(needs[child])
            deleted -= kept
            staying += kept
        for table, column in _PARTS.items():
            sql = f"DELETE FROM sooner.{table} WHERE {column} {{in :seqs BIGINT}}"
            session.query(sql, seqs=deleted)
    return len(deleted)


def prune(db: Database, retention: Retention, *, only: str | None = None) -> Iterator[None]:
    """Prune in small steps, so that the caller can do other work after each.

    `only` names an external queue, whose retention must not touch Sooner's own history.
    """
    with db.session() as session:
        now, span = session.now(), session.value(_SPAN) or 0
    for state in ("cancelled", "succeeded", "failed", "expired"):  # dependents before parents
        seconds, jobs = retention.bounds(state)
        until = now - seconds if seconds else 0.0
        if jobs and span >= jobs:
            with db.session() as session:
                until = max(until, session.value(_OLDEST_KEPT, state=state, keep=jobs) or 0.0)
        if until:
            yield from _prune_until(db, state, until, only)
    horizon = now - retention.seconds
    with db.session() as session:
        session.query(_OLD_WORKERS, horizon=horizon, only=only)
        if not only:
            session.query("DELETE FROM sooner.hold WHERE until < :horizon", horizon=horizon)
    for drop in (notices.drop_old, drop_oldest, drop_idle, drop_full_buckets):
        while True:
            with db.session() as session:
                if drop(session, BATCH) < BATCH:
                    break
            yield
    while failures.group_some(db):
        yield


def _prune_until(db: Database, state: State, until: float, only: str | None) -> Iterator[None]:
    after, limit = 0.0, BATCH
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
        # Jobs that are still needed and that ended at one instant can fill a whole batch.
        limit = 2 * limit if rows[-1][1] == after and not deleted else BATCH
        after = rows[-1][1]
        yield
