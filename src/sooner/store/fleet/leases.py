"""Workers' leases: renewing one without waiting for a lock, and taking back expired ones' jobs.

On SQLite a long write by another process can keep a worker from updating its row. The worker then
touches a file beside the store, and a lease counts as renewed when the row or the file has changed.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sooner.core.attempts import lost
from sooner.errors import StoreUnavailable
from sooner.store.engines.database import StorePart
from sooner.store.fleet.workers import Workers
from sooner.store.jobs.locking import BATCH
from sooner.store.jobs.outcomes import settle

LEASE = 10.0

_IN_USE = """
    SELECT holder.worker, coalesce(seen_at, 0), lease_until - seen_at
    FROM (
        SELECT DISTINCT worker FROM sooner.job
        WHERE state = 'running' AND lease_until IS NULL AND external IS NULL
    ) AS holder
    LEFT JOIN sooner.worker_session ON worker_session.id {is holder.worker}
"""
# The last column is when the job's worker was last seen. That says nothing about a job with a lease
# of its own, whose worker is an HTTP server that outlives the consumer, so there it is 0.
_ABANDONED = """
    SELECT job.seq, token, job.started_at,
        CASE WHEN job.lease_until IS NULL THEN coalesce(seen_at, 0) ELSE 0 END
    FROM sooner.job LEFT JOIN sooner.worker_session ON worker_session.id {is job.worker}
    WHERE state = 'running' AND external IS NULL
        AND coalesce(job.lease_until < :now, coalesce(job.worker, 0) {in :dead BIGINT})
    LIMIT :batch
"""


class LeaseRecord(NamedTuple):
    worker: int
    seconds: float
    renewals: tuple[float, float]  # when the row was last renewed, and when the file was


class Leases(StorePart):
    def renew(self, worker: int, seconds: float) -> bool:
        """Renew a worker's lease; say if it worked. On PostgreSQL, give this its own connection."""
        if (file := self._file(worker)) is None:
            return Workers(self._db).renew(worker, seconds) is not None
        try:
            file.touch()
        except OSError as error:
            raise StoreUnavailable(f"cannot renew the lease in {file}: {error}") from error
        return True

    def remove_file(self, worker: int) -> None:
        if file := self._file(worker):
            with suppress(OSError):
                file.unlink()

    def in_use(self) -> tuple[list[LeaseRecord], float]:
        """Return the lease of each worker that has running jobs, and the database's time."""
        rows, now = self._db.query(_IN_USE), self._db.now()
        return [
            LeaseRecord(id_ or 0, LEASE if seconds is None else seconds, (seen, self._touched(id_)))
            for id_, seen, seconds in rows
        ], now

    def rescue(self, dead: Collection[int], now: float) -> int:
        """Record as lost the running jobs of `dead` workers, and jobs whose own lease has ended."""
        with self._db.session() as session:
            rows = session.query(_ABANDONED, dead=list(dead), now=now, batch=BATCH)
            cause = "its worker stopped renewing its lease"
            outcomes = [
                lost((seq, token), started_at, max(started_at, seen_at), cause)
                for seq, token, started_at, seen_at in rows
            ]
            count = len(settle(session, outcomes)) if outcomes else 0
        for worker in dead:
            self.remove_file(worker)
        return count

    def _file(self, worker: int) -> Path | None:
        return None if self._db.many_writers else Path(f"{self._db.location}-lease-{worker}")

    def _touched(self, worker: int) -> float:
        with suppress(OSError):
            if file := self._file(worker):
                return file.stat().st_mtime
        return 0.0
