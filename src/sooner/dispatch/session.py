"""A worker's session with the store: its row, the lease on its jobs, and the store's clock."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Literal

from sooner.core.records import Hold, WorkerSpec
from sooner.errors import StoreError
from sooner.store import Store
from sooner.store.fleet.leases import Leases

State = Literal["unregistered", "serving", "stopping", "expired"]


def renewal_interval(lease: float) -> float:
    return min(1.0, lease / 5)


class WorkerSession:
    """The dispatcher renews the lease, and a thread does so whenever the dispatcher is late.

    A lease that has expired is never renewed: its worker stops its jobs and registers anew. So
    whoever has once seen it expire may take those jobs at any later time.
    """

    def __init__(
        self, store: Store, spec: WorkerSpec, seconds: float, clock: Callable[[], float]
    ) -> None:
        self._store = store
        self._spec = spec
        self._seconds = seconds
        self._stopping = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sooner-lease", daemon=True)
        self._lock = threading.Lock()  # held to write `worker` or `until`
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
        worker = self._store.workers.register(self._spec, self._seconds)
        with self._lock:
            self.worker, self.until = worker, before + self._seconds
        self._stopping, self.renew_at = False, before + self.interval

    def renew(self, holds: Sequence[Hold]) -> bool:
        """Renew the lease unless it has expired. Say if the store's clock has jumped."""
        before, offset = self.clock(), self.offset
        if self.live:
            now = self._store.workers.renew(self.worker, self._seconds, holds)
            if now is None:  # the worker's row was pruned, or lost in a restore
                with self._lock:
                    self.until = -math.inf
            else:
                self._extend(self.worker, before)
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

    def _extend(self, worker: int, since: float) -> None:
        with self._lock:
            if self.live and worker == self.worker:
                self.until = max(self.until, since + self._seconds)

    def _run(self) -> None:
        with closing(self._store.db.dedicated(max(0.5, self._seconds / 4))) as db:
            leases, worker = Leases(db), self.worker
            with suppress(StoreError), db.session():
                pass  # connect now: a database in trouble may have no connection to spare
            while not self._ended.wait(self.interval / 2):
                before = self.clock()
                if self.live and before > self.until - self._seconds + 1.25 * self.interval:
                    with suppress(StoreError):
                        if leases.renew(worker := self.worker, self._seconds):
                            self._extend(worker, before)
            leases.remove_file(worker)
