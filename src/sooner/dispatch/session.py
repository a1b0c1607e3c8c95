"""A worker's session with the store: its row, the lease on its jobs, and the store's clock."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Literal

from sooner.core.records import Hold, WorkerSpec
from sooner.errors import StoreError
from sooner.store import Store
from sooner.store.fleet.lease_files import LeaseFile, remove_stale
from sooner.store.fleet.leases import Leases, lease_for

State = Literal["unregistered", "serving", "stopping", "expired"]


def renewal_interval(lease: float) -> float:
    return min(1.0, lease / 5)


class WorkerSession:
    """The dispatcher renews the lease, and a thread does so whenever the dispatcher is late.

    A lease that has expired is never renewed: its worker stops its jobs and registers anew. So
    whoever has once seen it expire may take those jobs at any later time.

    The lease grows with the work that its end would lose, so long jobs outlast a failover. All of a
    worker's jobs have the same lease, as a job on a thread cannot be stopped without its process.
    """

    def __init__(
        self, store: Store, spec: WorkerSpec, seconds: float, clock: Callable[[], float]
    ) -> None:
        self._store = store
        self._spec = spec
        self._least = seconds
        self._seconds = seconds  # the lease in the worker's row is at least this long
        self._file: LeaseFile | None = None
        self._stopping = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sooner-lease", daemon=True)
        self._lock = threading.Lock()  # held to write `worker`, `until` or `_seconds`
        self.clock = clock  # the monotonic clock; `until` and `renew_at` are times on it
        self.interval = renewal_interval(seconds)
        self.worker = 0  # the id of its row, once it has registered
        self.until = -math.inf  # when the lease expires, timed from the start of the last renewal
        self.renew_at = 0.0
        with store.db.session() as session:
            self.offset = session.now() - clock()  # the store's clock, less the monotonic one

    @property
    def state(self) -> State:
        if self.clock() >= self.until:
            return "expired" if self.worker else "unregistered"
        return "stopping" if self._stopping else "serving"

    @property
    def live(self) -> bool:
        return self.state in ("serving", "stopping")

    def now(self) -> float:
        """Return the time on the store's clock."""
        return self.clock() + self.offset

    def register(self) -> None:
        before = self.clock()
        worker = self._store.workers.register(self._spec, self._least)
        self._remove_file()
        if self._spec.slots:
            self._file = LeaseFile(self._store.db, worker)
            self._file.lock()
        with self._lock:
            self.worker, self.until, self._seconds = worker, before + self._least, self._least
        self._stopping, self.renew_at = False, before + self.interval

    def renew(self, holds: Sequence[Hold], busy_since: float) -> bool:
        """Renew the lease unless it has expired. Say if the store's clock has jumped.

        `busy_since` is when the oldest of the jobs in hand was claimed.
        """
        before, offset = self.clock(), self.offset
        if self.live:
            seconds = lease_for(before - busy_since if self._spec.slots else 0.0, self._least)
            with self._lock:  # a shorter lease holds at once: a write that fails may yet be stored
                self._seconds = min(self._seconds, seconds)
                self.until = min(self.until, before + seconds)
            now = self._store.workers.renew(self.worker, seconds, holds)
            if now is None:  # the worker's row was pruned, or lost in a restore
                with self._lock:
                    self.until = -math.inf
            else:
                self._extend(self.worker, before, seconds)
                self.offset = min(max(offset, now - self.clock()), now - before)
        self.renew_at = self.clock() + self.interval / (1 if self.live else 10)
        return abs(self.offset - offset) > self.interval

    def keep_alive(self) -> None:
        """Start the thread that renews the worker's lease, if it has slots.

        A worker without slots (an HTTP consumer) needs none, as each of its jobs has its own lease.
        """
        if self._spec.slots and self._thread.ident is None:
            self._thread.start()

    def mark_stopping(self) -> None:
        if self.state == "serving":
            self._store.workers.mark_stopping(self.worker)
            self._stopping = True

    def end(self, holds: Sequence[Hold]) -> None:
        """End the lease now, so that other workers need not wait for it to expire."""
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()
        if self.worker:
            self._store.workers.renew(self.worker, 0.0, holds)
        self._remove_file()  # if that write fails, the file stays, to show others when we have died

    def _remove_file(self) -> None:
        if self._file:
            self._file.remove()

    def _extend(self, worker: int, since: float, seconds: float | None = None) -> None:
        with self._lock:
            if self.live and worker == self.worker:
                self._seconds = seconds or self._seconds
                self.until = max(self.until, since + self._seconds)

    def _run(self) -> None:
        remove_stale(self._store.db)
        with closing(self._store.db.dedicated(max(0.5, self._least / 4))) as db:
            leases = Leases(db)
            while not self._ended.wait(self.interval / 2):
                before = self.clock()
                if self.live and before > self.until - self._seconds + 1.25 * self.interval:
                    with suppress(StoreError):
                        if leases.renew(worker := self.worker):
                            self._extend(worker, before)
