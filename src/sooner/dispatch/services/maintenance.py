"""Admitting, expiring, rescuing and pruning jobs, on a thread where they hold up no claim.

There is no leader: every worker does all of it, in small batches. The thread shares nothing with
its dispatcher, which is notified of the results as it would be of another worker's.
"""

import logging
import threading
from collections.abc import Iterator
from time import monotonic

from sooner.core.records import Retention
from sooner.dispatch.services.rescuer import Rescuer
from sooner.errors import StoreError, StoreFull, StoreUnavailable
from sooner.store import Store
from sooner.store.jobs.locking import BATCH

log = logging.getLogger("sooner")

PRUNE_SECONDS = 60.0


class MaintenanceThread(threading.Thread):
    def __init__(self, store: Store, retention: Retention | None, interval: float) -> None:
        super().__init__(name="sooner-maintenance", daemon=True)
        self._store = store
        self._retention = retention
        self._interval = interval
        self._rescuer = Rescuer(store, interval)
        self._woken = threading.Event()
        self._closed = False
        self._sweep_due = False
        self._rescue_at = self._prune_at = 0.0
        self._pruning: Iterator[None] | None = None
        self._settled = 0  # since pruning last began
        self._last_error = ""
        self.error: Exception | None = None  # a bug that has ended the thread

    def hasten(self) -> None:
        self._sweep_due = True
        self._woken.set()

    def settled(self, count: int) -> None:
        """A busy worker prunes as it goes, which keeps the store near its retention's count."""
        self._settled += count
        if self._retention and self._settled > max(100, self._retention.jobs / 50):
            self._settled, self._prune_at = 0, 0.0
            self._woken.set()

    def sweep(self) -> bool:
        """Do a batch of the work that jobs wait for, and say if there may be more."""
        return max(self._store.maintenance.admit(), self._store.maintenance.expire()) >= BATCH

    def close(self) -> None:
        self._closed = True
        self._woken.set()
        if self.is_alive():
            self.join()

    def run(self) -> None:
        while not self._closed:
            self._woken.clear()
            start = monotonic()
            try:
                more = self._step(start)
            except StoreError as error:
                # The dispatch thread reports an outage, but may have nothing to write.
                outage = isinstance(error, StoreUnavailable) and not isinstance(error, StoreFull)
                if not outage and str(error) != self._last_error:
                    log.error("maintenance failed, and will be tried again: %s", error)
                self._last_error, more = str(error), False
                self._rescue_at = monotonic() + self._interval
                if isinstance(error, StoreFull):
                    self._prune_at = 0.0
            except Exception as error:
                self.error = error
                return
            # Resting for as long as a batch took leaves SQLite free for claims half the time.
            rest = min(monotonic() - start, self._interval)
            self._woken.wait(rest if more else max(rest, self._rescue_at - monotonic()))

    def _step(self, now: float) -> bool:
        """Return True if there is more to do."""
        try:
            if now >= self._rescue_at:
                self._sweep_due = True
                self._rescue_at = now if self._rescuer.run() >= BATCH else now + self._interval
                self._store.maintenance.reset_after_deaths()
            if self._sweep_due:
                self._sweep_due = False
                if self.sweep():
                    self._sweep_due = True
        finally:  # on a full disk those may fail until this has made room
            pruning = self._prune(now)
        return pruning or self._sweep_due

    def _prune(self, now: float) -> bool:
        if self._retention and self._pruning is None and now >= self._prune_at:
            self._prune_at = now + min(
                PRUNE_SECONDS, self._retention.seconds / 2, self._retention.unserved / 4
            )
            self._pruning = self._store.maintenance.prune(self._retention)
        if self._pruning and next(self._pruning, False) is False:
            self._pruning = None
        return self._pruning is not None
