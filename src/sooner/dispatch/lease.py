"""A worker's lease on its jobs, and its reading of the store's clock."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from sooner.core.records import Hold, WorkerSpec
from sooner.errors import StoreError
from sooner.store import Store
from sooner.store.fleet.leases import Leases


def renewal_interval(lease: float) -> float:
    return min(1.0, lease / 5)


class Lease:
    """The dispatcher renews it, and a thread steps in whenever the dispatcher is late.

    A lease that has run out is never renewed: its worker stops its jobs and registers anew. So
    whoever has once seen it expire may take those jobs at any later time.
    """

    def __init__(
        self, store: Store, spec: WorkerSpec, seconds: float, clock: Callable[[], float]
    ) -> None:
        self._store = store
        self._spec = spec
        self._seconds = seconds
        self._clock = clock
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sooner-lease", daemon=True)
        self.interval = renewal_interval(seconds)
        self.worker = 0  # until it registers
        self.until = -math.inf  # on the monotonic clock, counted from before the last renewal
        with store.db.session() as session:
            self.offset = session.now() - clock()  # the store's clock, less the monotonic one

    @property
    def valid(self) -> bool:
        return self._clock() < self.until

    def now(self) -> float:
        return self._clock() + self.offset

    def register(self) -> None:
        before = self._clock()
        self.worker = self._store.workers.register(self._spec, self._seconds)
        self.until = before + self._seconds

    def renew(self, holds: Sequence[Hold]) -> None:
        """Renew it in the worker's row, and set `offset` right if the store's clock has stepped."""
        before = self._clock()
        if (now := self._store.workers.renew(self.worker, self._seconds, holds)) is None:
            self.until = -math.inf  # the row was pruned, or lost in a restore
            return
        self._extend(self.worker, before)
        self.offset = min(max(self.offset, now - self._clock()), now - before)

    def keep_alive(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def end(self, holds: Sequence[Hold]) -> None:
        """End it now, so that other workers need not wait it out."""
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()
        if self.worker:
            self._store.workers.renew(self.worker, 0.0, holds)

    def _extend(self, worker: int, since: float) -> None:
        if self.valid and worker == self.worker:
            self.until = max(self.until, since + self._seconds)

    def _run(self) -> None:
        with closing(self._store.db.dedicated(max(0.5, self._seconds / 4))) as db:
            leases, worker = Leases(db), self.worker
            with suppress(StoreError), db.session():
                pass  # connect now: a database in trouble may have no connection to spare
            while not self._ended.wait(self.interval / 2):
                before = self._clock()
                if self.valid and before > self.until - self._seconds + 1.25 * self.interval:
                    with suppress(StoreError):
                        if leases.renew(worker := self.worker, self._seconds):
                            self._extend(worker, before)
            leases.remove_file(worker)
