"""Admitting, expiring, rescuing and pruning jobs.

There is no leader: every worker does all of it, in small batches. A dispatcher hears of the results
through the store's notifications, as it would of another worker's.
"""

from collections.abc import Iterator
from time import monotonic

from sooner.core.records import Retention
from sooner.dispatch.services.rescuer import Rescuer
from sooner.dispatch.services.service import Service
from sooner.dispatch.session import renewal_interval
from sooner.dispatch.waking import FEW_WORKERS
from sooner.errors import StoreFull
from sooner.store import Store
from sooner.store.fleet.leases import LEASE
from sooner.store.jobs.locking import BATCH
from sooner.store.vacuum.upkeep import DeadRows

PRUNE_SECONDS = 60.0
MAX_SPACING = 10  # however large the fleet, each worker sweeps once in this many rounds


def sweep(store: Store) -> bool:
    """Check a batch of new jobs' dependencies, and expire overdue jobs. Say if more may remain."""
    return max(store.maintenance.admit(), store.maintenance.expire()) >= BATCH


class Maintenance(Service):
    def __init__(self, store: Store, retention: Retention | None, lease: float = LEASE) -> None:
        interval = renewal_interval(lease)
        super().__init__("maintenance", "maintenance failed, and will be tried again", interval)
        self._store = store
        self._retention = retention
        self._interval = interval
        self._rescuer = Rescuer(store, interval)
        self._dead_rows = DeadRows(store.db)
        self._rescue_at = self._sweep_at = self._follow_at = self._prune_at = 0.0
        self._spacing = 1.0  # what other workers also do is done this many times less often
        self._pruning: Iterator[None] | None = None
        self._settled = 0  # counts stored outcomes; only the dispatcher's thread writes it
        self._prune_after = 0.0  # old jobs are deleted early once `_settled` passes this

    def count_settled(self, count: int) -> None:
        """Count ended jobs, so a busy worker deletes old ones early to keep the store small."""
        self._settled += count
        if self._retention and self._settled > self._prune_after and not self._pruning:
            self.wake()

    def share_with(self, workers: int) -> None:
        """Say how many workers there are, so that their sweeps add up to those of a few."""
        self._spacing = max(1.0, workers / FEW_WORKERS)

    def wake(self) -> None:
        self._sweep_at = 0.0
        super().wake()

    def work(self) -> float:
        start, more = monotonic(), False
        try:
            if start >= self._rescue_at:
                self._rescue_at = start + (0 if self._rescuer.run() >= BATCH else self._interval)
                self._dead_rows.step_past(self._spacing)
            if start >= self._sweep_at:
                self._sweep_at = start + self._interval * (min(self._spacing, MAX_SPACING) - 1)
                if start >= self._follow_at:
                    self._follow_at = start + self._interval / 2
                    self._store.maintenance.follow_deploys()
                if more := sweep(self._store):
                    self._sweep_at = 0.0
        except StoreFull:
            self._prune_at = 0.0
            raise
        finally:  # on a full disk, the work above may fail until pruning has made room
            pruning = self._prune(start)
        # Resting for as long as a batch took leaves SQLite free for claims half of the time.
        rest = min(monotonic() - start, self._interval)
        return rest if more or pruning else max(rest, self._rescue_at - monotonic())

    def _prune(self, now: float) -> bool:
        """Delete a batch of old jobs if that is due, and say if there may be more."""
        due = now >= self._prune_at or self._settled > self._prune_after
        if due and self._pruning is None and (keep := self._retention):
            self._prune_at = now + min(PRUNE_SECONDS, keep.seconds / 2, keep.unserved / 4)
            self._prune_after = self._settled + max(100, keep.jobs / 50)
            self._pruning = self._store.maintenance.prune(keep)
        if self._pruning and next(self._pruning, False) is False:
            self._pruning = None
        return self._pruning is not None
