"""Promoting, expiring, admitting and pruning jobs. Any worker may do it, in small batches."""

import math
import sys
from collections.abc import Iterator

from msgspec.structs import replace

from sooner.core.attempts import EXPIRED
from sooner.core.kinds import Kind
from sooner.core.records import Retention
from sooner.store.engines.database import Database, Session
from sooner.store.engines.notifications import Notification
from sooner.store.fleet.leases import LEASE
from sooner.store.fleet.workers import Workers
from sooner.store.jobs import dependencies, kinds, unserved
from sooner.store.jobs.control import Control
from sooner.store.jobs.dependencies import PROMPT_BATCHES
from sooner.store.jobs.locking import BATCH, LockedJob
from sooner.store.maintenance import pruning
from sooner.store.sharing import shares
from sooner.store.transactions import outbox
from sooner.store.vacuum.bookmarks import ENDED, EXPIRING, NO_BOOKMARK, SCHEDULED, UNADMITTED

_NEXT_DUE = f"SELECT {SCHEDULED.first()}, {shares.NEXT_OPENING}, {{now}}"
_PROMOTE = f"""
    UPDATE sooner.job SET state = CASE WHEN blocked_by = 'admission' THEN 'blocked' ELSE 'ready' END
    WHERE {{unsynced}} AND seq {{in
        SELECT seq FROM {SCHEDULED.live()} AND ready_at <= {{now}}
        ORDER BY ready_at, seq LIMIT :batch {{skip locked}}
    }}
    RETURNING external, state, ready_at, {kinds.COLUMNS}
"""
_SKIPPED = "state = 'scheduled' AND ready_at <= :last"
_AGE_WAITS = f"""
    UPDATE sooner.journal SET started_at = started_at - :seconds, until = until - :seconds
    WHERE finished_at IS NULL AND until IS NOT NULL
        AND job {{in SELECT seq FROM sooner.job WHERE {_SKIPPED}}}
"""
_FAST_FORWARD = f"UPDATE sooner.job SET ready_at = ready_at - :seconds WHERE {_SKIPPED}"
_OVERDUE = f"""
    SELECT seq, expires_at FROM {EXPIRING.live()} AND expires_at >= :after AND expires_at <= {{now}}
    ORDER BY expires_at LIMIT :batch
"""
_UNADMITTED = f"SELECT seq, fold_key, lock_key FROM {UNADMITTED} ORDER BY seq LIMIT :batch"
_ENDED = f"SELECT seq FROM {ENDED.live()} ORDER BY seq LIMIT :batch"


class Maintenance:
    def __init__(self, db: Database) -> None:
        self._db = db
        # `expire` resumes at this expiry time, to skip the dead index entries of its last batch.
        self._expired_until = 0.0
        self._followed_at = 0.0
        self._pruned = pruning.Progress()

    def promote(self) -> Notification:
        """Make due jobs ready, and resume tenants whose limits have room. Say when more is due."""
        with self._db.session() as session:
            notification = session.notification
            [(due, opening, now)] = session.query(_NEXT_DUE)
            if due is not None and due <= now:
                with session.group(durable=False), session.transaction():
                    rows = session.query(_PROMOTE, batch=BATCH)
                    ours = (row for row in rows if not row[0])
                    shares.announce(session, ((r[1], Kind._make(r[3:]), r[2]) for r in ours))
                if any(row[1] == "blocked" for row in rows):  # these must coalesce before they run
                    _admit(session)
            if opening is not None and opening <= now:
                with session.group(durable=False):
                    shares.reopen(session, now)
                notification.reopened = True
            if min(due or math.inf, opening or math.inf) <= now:
                [(due, opening, now)] = session.query(_NEXT_DUE)
            return replace(notification, due=min(filter(None, (due, opening)), default=None))

    def fast_forward(self, most: float = math.inf) -> float | None:
        """For tests: skip time until the next scheduled job is due. Return the seconds, or None.

        With `most`, skip at most that long, for all scheduled jobs. Without, move only the next.
        """
        with self._db.transaction() as session:
            [(due, _, now)] = session.query(_NEXT_DUE)
            if due is None:
                return None
            seconds: float = min(most, max(0.0, due - now))
            last = due if most == math.inf else sys.float_info.max
            for statement in (_AGE_WAITS, _FAST_FORWARD):  # flows' sleep deadlines, then the jobs
                session.query(statement, seconds=seconds, last=last)
            return seconds

    def expire(self) -> int:
        """End a batch of jobs that expired unstarted, or whose caller never reported its commit."""
        with self._db.session() as session:
            rows = session.query(_OVERDUE, after=self._expired_until, batch=BATCH)
            self._expired_until = rows[-1][1] if len(rows) == BATCH else 0.0
            expired = dependencies.end_waiting(session, dict(rows), "expired", _error_if_overdue)
            return expired + outbox.fail_unconfirmed(session)

    def admit(self) -> int:
        """Unblock jobs enqueued in callers' own transactions, and the dependents of finished jobs.

        Return BATCH or more if there may be more to do.
        """
        with self._db.session() as session:
            admitted = _admit(session)
            ended = session.column(_ENDED, batch=BATCH)
            unfinished = dependencies.propagate(session, ended, PROMPT_BATCHES)
            arrivals = shares.take_arrivals(session)
            return BATCH if unfinished else max(admitted, len(ended), arrivals)

    def follow_deploys(self) -> None:
        """When a deploy may have changed limits or queues, let the tenants that wait try again."""
        now = self._db.now()
        for queues, tasks in Workers(self._db).deployed(self._followed_at or now - 2 * LEASE, now):
            shares.Shares(self._db).reopen_all(tasks)
            shares.Shares(self._db).level(queues or ())
        self._followed_at = now

    def prune(self, retention: Retention) -> Iterator[None]:
        # Starting afresh finds the jobs that had to be kept last time, but passes each dead row.
        if self._db.value(f"SELECT {NO_BOOKMARK}"):
            self._pruned = pruning.Progress()
        # This comes first, as only this works on a full disk.
        yield from pruning.prune(self._db, retention, done=self._pruned)
        workers = [worker.spec for worker in Workers(self._db).live()]
        paused = Control(self._db).paused()
        yield from unserved.expire(self._db, workers, paused, retention.unserved)


def _admit(session: Session) -> int:
    dependencies.admit_stored(session, rows := session.query(_UNADMITTED, batch=BATCH))
    return len(rows)


def _error_if_overdue(job: LockedJob) -> str | None:
    late = job.expires_at is not None and job.expires_at <= job.now
    return EXPIRED if late and not job.attempt and job.folded_into is None else None
