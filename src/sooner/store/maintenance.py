"""What time does to jobs. Any worker may do any of it, at any moment, in small batches."""

from collections.abc import Iterator

from msgspec import Struct

from sooner.scheduling.kind import Kind
from sooner.store import dependencies, kinds, pruning, unserved
from sooner.store.control import Control
from sooner.store.engines.database import Database, Session
from sooner.store.engines.notifications import Notification
from sooner.store.locking import BATCH as BATCH
from sooner.store.locking import UNADMITTED, Keys, LockedJob, locked
from sooner.store.outcomes import PROMPT_BATCHES, settle
from sooner.store.records import Failure, Outcome, Retention
from sooner.store.workers import Workers

# A job that is lost with its worker is seldom to blame, so this is generous. It is there for the
# job that takes down a whole machine; one that merely kills its process is caught much sooner.
MAX_LOST = 10

_EXPIRED = Failure("Expired", "it did not start in time").to_json()

_NEXT_DUE = "SELECT min(ready_at), {now} FROM sooner.job WHERE state = 'scheduled'"
_PROMOTE = (
    """
    UPDATE sooner.job SET state = 'ready'
    WHERE {unsynced} AND seq {in
        SELECT seq FROM sooner.job WHERE state = 'scheduled' AND ready_at <= {now}
        ORDER BY ready_at, seq LIMIT :batch {skip locked}
    }
    RETURNING external, ready_at,
"""
    + kinds.COLUMNS
)
_FAST_FORWARD = """
    UPDATE sooner.job SET ready_at = {now}
    WHERE state = 'scheduled'
        AND ready_at = (SELECT min(ready_at) FROM sooner.job WHERE state = 'scheduled')
    RETURNING 1
"""
_OVERDUE = """
    SELECT seq, expires_at, fold_key, lock_key FROM sooner.job
    WHERE expires_at >= :after AND expires_at <= {now}
        AND attempt = 0 AND folded_into IS NULL AND finished_at IS NULL
    ORDER BY expires_at LIMIT :batch
"""
_UNADMITTED = f"""
    SELECT seq, fold_key, lock_key FROM sooner.job
    WHERE state = 'blocked' AND unmet = {UNADMITTED} ORDER BY seq LIMIT :batch
"""
# A job with a lease of its own was last known to run when it started: its worker outlives it.
_ABANDONED = f"""
    SELECT job.seq, token, losses, job.started_at,
        CASE WHEN job.lease_until IS NULL THEN coalesce(seen_at, 0) ELSE 0 END, {kinds.COLUMNS}
    FROM sooner.job LEFT JOIN sooner.worker_session AS worker ON worker.id {{is job.worker}}
    WHERE state = 'running' AND coalesce(job.lease_until, worker.lease_until, 0) < :now
        AND external IS NULL
    LIMIT :batch
"""
_START_MARK = """
    INSERT INTO sooner.mark (name, at) VALUES (:name, {now})
    ON CONFLICT (name) DO UPDATE SET at = mark.at RETURNING at
"""
_PASS_MARK = "UPDATE sooner.mark SET at = :at WHERE name = :name AND at < :at RETURNING 1"


class Rescued(Struct):
    kind: Kind
    seconds: float  # it ran for at least this long


class Maintenance:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._expired_until = 0.0  # PostgreSQL would walk over all that a long run has expired

    def promote(self) -> Notification:
        """Make due jobs ready. The news says which kinds, and when the next job is due."""
        with self._db.session() as session:
            [(due, now)] = session.query(_NEXT_DUE)
            if due is not None and due <= now:
                with session.group(durable=False):
                    for external, ready_at, *names in session.query(_PROMOTE, batch=BATCH):
                        if not external:
                            session.notification.add_ready(Kind._make(names), ready_at)
                due = session.value(_NEXT_DUE)
            return Notification(session.notification.ready, due)

    def fast_forward(self) -> bool:
        """Make the next scheduled jobs due now, and say if there were any. For tests."""
        with self._db.transaction() as session:
            return bool(session.query(_FAST_FORWARD))

    def expire(self) -> int:
        """End a batch of the jobs that did not start in time, and count them."""
        with self._db.session() as session:
            rows = session.query(_OVERDUE, after=self._expired_until, batch=BATCH)
            self._expired_until = rows[-1][1] if len(rows) == BATCH else 0.0
            if not rows:
                return 0
            seqs, keys = {row[0] for row in rows}, Keys(Keys.of(row[2:] for row in rows).folds)
            with locked(session, seqs, keys) as jobs:
                overdue = [job for job in jobs.values() if job.seq in seqs and _is_overdue(job)]
                for job in overdue:
                    job.end("expired", _EXPIRED)
            dependencies.propagate(session, dependencies.ended_among(overdue), PROMPT_BATCHES)
            return len(overdue)

    def admit(self) -> int:
        """Take in jobs from callers' own transactions, and go on passing on other jobs' ends.

        Return BATCH or more if there may be more to do.
        """
        with self._db.session() as session:
            if rows := session.query(_UNADMITTED, batch=BATCH):
                seqs, keys = [row[0] for row in rows], Keys.of(row[1:] for row in rows)
                dependencies.admit(session, seqs, dependencies.parents_of(session, seqs), keys)
            ended = dependencies.ended_earlier(session)
            unfinished = dependencies.propagate(session, ended, PROMPT_BATCHES)
            return BATCH if unfinished else max(len(rows), len(ended))

    def rescue(self, now: float) -> list[Rescued]:
        """Take back the jobs whose leases had run out by `now`.

        The time is the caller's last renewal, not the present: whatever has kept the caller
        waiting since then may have kept others from renewing.
        """
        with self._db.session() as session:
            outcomes, rescued = [], {}
            for row in session.query(_ABANDONED, now=now, batch=BATCH):
                seq, token, losses, started_at, seen_at, *names = row
                end = max(started_at, seen_at)
                error, retry_in = lost("its worker stopped renewing its lease", losses)
                outcomes.append(Outcome(seq, token, "lost", started_at, end, None, error, retry_in))
                rescued[seq, token] = Rescued(Kind._make(names), end - started_at)
            return [rescued[key] for key in sorted(settle(session, outcomes))] if outcomes else []

    def prune(self, retention: Retention) -> Iterator[None]:
        workers = [worker.spec for worker in Workers(self._db).live()]
        paused = Control(self._db).paused()
        yield from unserved.expire(self._db, workers, paused, retention.unserved)
        yield from pruning.prune(self._db, retention)

    def mark(self, name: str) -> float:
        """Return how far a fleet-wide clock has got. A new one starts now."""
        with self._db.session() as session:
            return float(session.value(_START_MARK, name=name))

    def marks(self) -> dict[str, float]:
        with self._db.session() as session:
            return session.mapping("SELECT name, at FROM sooner.mark")


def _is_overdue(job: LockedJob) -> bool:
    late = job.expires_at is not None and job.expires_at <= job.now
    return late and job.waiting and not job.attempt and job.folded_into is None


def pass_mark(session: Session, name: str, at: float) -> bool:
    """Move a clock on to `at`. Of all who try, one gets True."""
    return bool(session.query(_PASS_MARK, name=name, at=at))


def lost(cause: str, losses: int) -> tuple[str, float | None]:
    """Return the error and the retry delay for a job that was lost with its worker."""
    if losses + 1 < MAX_LOST:
        return Failure("WorkerLost", cause).to_json(), 0.0
    return Failure("WorkerLost", f"{cause}; that makes {MAX_LOST} attempts lost").to_json(), None
