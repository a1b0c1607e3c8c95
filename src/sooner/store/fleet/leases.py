"""Workers' leases: renewing one without waiting for a lock, and taking back expired ones' jobs.

On SQLite a long write by another process can keep a worker from updating its row. The worker then
touches its lease file, and a lease counts as renewed when the row or the file has changed.
"""

import os
from collections.abc import Collection
from typing import NamedTuple

from sooner.core.attempts import lost
from sooner.errors import StoreUnavailable
from sooner.store.engines.database import StorePart
from sooner.store.fleet.lease_files import LeaseFile
from sooner.store.fleet.workers import Workers
from sooner.store.jobs.locking import BATCH
from sooner.store.jobs.outcomes import settle
from sooner.store.vacuum.bookmarks import RUNNING

LEASE = 10.0
MAX_LEASE = 180.0  # A managed database takes up to two minutes to fail over.

_IN_USE = f"""
    SELECT holder.worker, coalesce(seen_at, 0), lease_until - seen_at
    FROM (SELECT DISTINCT worker FROM sooner.job WHERE {RUNNING} AND external IS NULL) AS holder
    LEFT JOIN sooner.worker_session ON worker_session.id {{is holder.worker}}
"""
# The last column is when the job's worker was last seen. That says nothing about a job with a lease
# of its own, whose worker is an HTTP server that outlives the consumer, so there it is 0.
_ABANDONED = f"""
    SELECT job.seq, token, job.started_at,
        CASE WHEN job.lease_until IS NULL THEN coalesce(seen_at, 0) ELSE 0 END
    FROM sooner.job LEFT JOIN sooner.worker_session ON worker_session.id {{is job.worker}}
    WHERE {RUNNING} AND external IS NULL
        AND coalesce(job.lease_until < :now, coalesce(job.worker, 0) {{in :dead BIGINT}})
    LIMIT :batch
"""
# A worker that is known to be dead must not be shown as live for the rest of a long lease.
_END = """
    UPDATE sooner.worker_session SET lease_until = {now}
    WHERE {current worker_session} AND id = :id AND lease_until > {now}
"""


class LeaseRecord(NamedTuple):
    worker: int
    seconds: float  # 0 if its worker has ended it, or is known to be dead
    renewals: tuple[float, float]  # when the row was last renewed, and when the file was


def lease_for(work: float, least: float) -> float:
    """Return how long a job may outlast a silence, if stopping it would lose `work` seconds."""
    return max(least, min(work, MAX_LEASE))


class Leases(StorePart):
    def renew(self, worker: int) -> bool:
        """Renew a lease for its present length, and say if that worked. This waits for no lock.

        On PostgreSQL, give this a connection of its own.
        """
        if self._db.many_writers:
            return Workers(self._db).renew(worker, None) is not None
        file = LeaseFile(self._db, worker).path
        try:
            os.utime(file)  # This creates no file: an unlocked one would say that we are dead.
        except OSError as error:
            raise StoreUnavailable(f"cannot renew the lease in {file}: {error}") from error
        return True

    def in_use(self) -> tuple[list[LeaseRecord], float]:
        """Return the lease of each worker that has running jobs, and the database's time."""
        with self._db.session() as session:
            rows, [(now,)] = session.queries([(_IN_USE, {}), ("SELECT {now}", {})])
        return [self._record(*row) for row in rows], now

    def rescue(self, dead: Collection[int], now: float) -> int:
        """Record as lost the running jobs of `dead` workers, and jobs whose own lease has ended."""
        with self._db.session() as session:
            rows = session.query(_ABANDONED, dead=list(dead), now=now, batch=BATCH)
            cause = "its worker died, or stopped renewing its lease"
            outcomes = [
                lost((seq, token), started_at, max(started_at, seen_at), cause)
                for seq, token, started_at, seen_at in rows
            ]
            count = len(settle(session, outcomes)) if outcomes else 0
        for worker in dead if len(rows) < BATCH else ():  # until then, the next batch needs them
            self._db.query(_END, id=worker)
            LeaseFile(self._db, worker).remove()
        return count

    def _record(self, worker: int | None, seen_at: float, seconds: float | None) -> LeaseRecord:
        file = LeaseFile(self._db, worker or 0)
        seconds = 0.0 if file.proves_death() else LEASE if seconds is None else seconds
        return LeaseRecord(worker or 0, seconds, (seen_at, file.touched_at()))
