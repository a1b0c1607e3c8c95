"""What a worker does by the clock, or when it hears that it should. There is no leader."""

import logging
import math
import time
from collections.abc import Callable, Iterator

from msgspec import Struct

from sooner.dispatch.dispatcher import Dispatcher
from sooner.errors import StoreError
from sooner.store.engines.notifications import Listener
from sooner.store.maintenance import BATCH
from sooner.store.records import Key, Retention, unstarted

log = logging.getLogger("sooner")

THRIFT = 20  # a chore that has grown slow rests for this many times as long as it took
MAX_REST = 10.0
PRUNE_SECONDS = 60.0


class Chore(Struct):
    work: Callable[[], object]
    every: float
    at: float = 0.0  # this and `not_before` are on the monotonic clock
    not_before: float = 0.0

    def hasten(self) -> None:
        self.at = min(self.at, self.not_before)

    def run_if_due(self) -> None:
        if (start := time.monotonic()) >= self.at:
            self.at = math.inf
            try:
                self.work()
            except BaseException:
                self.at = start
                raise
            took = time.monotonic() - start
            self.not_before = start + min(3 * took, MAX_REST)
            rest = max(self.every, min(THRIFT * took, MAX_REST))
            self.at = self.not_before if self.at < math.inf else start + rest


class Chores:
    """Keeps a dispatcher's lease alive and its view true. Call `run` by `wake_at`, and on news."""

    def __init__(self, dispatcher: Dispatcher, retention: Retention | None) -> None:
        self._dispatcher = dispatcher
        self._store = dispatcher.store
        self._retention = retention
        self.listener: Listener | None = None
        self.stops: set[Key] = set()  # held jobs that were cancelled, or are no longer ours
        self._beat = min(1.0, dispatcher.lease / 5)
        self._renew_at = 0.0
        self._renewed = (-math.inf, 0.0)  # on our clock and on the store's
        self._steady_since = time.monotonic()
        self._shared_at = dispatcher.now()
        self._pruning: Iterator[None] | None = None
        self._settled = 0
        self._warned: set[str] = set()
        self._look = Chore(self.look, self._beat)
        self._prune = Chore(self._start_pruning, PRUNE_SECONDS)
        self._chores = [self._look, Chore(self.share, 1.0)]
        if retention:
            self._prune.every = min(PRUNE_SECONDS, retention.seconds / 2)
            self._chores.append(self._prune)

    @property
    def wake_at(self) -> float:
        """On the monotonic clock."""
        due = self._dispatcher.next_due - self._dispatcher.offset
        if self._pruning or self._dispatcher.holds.untold:
            return 0.0
        return min(self._renew_at, due, *(chore.at for chore in self._chores))

    def run(self) -> None:
        dispatcher = self._dispatcher
        if time.monotonic() >= self._renew_at or dispatcher.holds.untold:
            self._renew()
        self._listen()
        if dispatcher.now() >= dispatcher.next_due:
            self._promote()
        for chore in self._chores:
            chore.run_if_due()
        if self._pruning and next(self._pruning, False) is False:
            self._pruning = None

    def settled(self, count: int) -> None:
        """A busy worker prunes as it goes, which keeps the store near its retention's count."""
        self._settled += count
        if self._retention and self._settled > max(100, self._retention.jobs / 50):
            self._prune.hasten()

    def close(self) -> None:
        """Drop the subscription, as after a StoreError. The next `run` catches up on everything."""
        listener, self.listener = self.listener, None
        if listener:
            listener.close()

    def leave(self) -> None:
        """Share the last lessons and end the lease, so that others need not wait it out."""
        self.close()
        if self._dispatcher.id:
            self.share()
            self._dispatcher.renew(lease=0.0)

    def look(self) -> None:
        """Check everything that news would have told of."""
        dispatcher, upkeep = self._dispatcher, self._store.maintenance
        if max(upkeep.admit(), upkeep.expire(), self._rescue()) >= BATCH:
            self._look.hasten()
        self._promote()
        self._reconcile()
        dispatcher.holds.set_paused(self._store.control.paused())
        dispatcher.holds.lift(dispatcher.now(), freed=None)
        dispatcher.lookout.scan()
        for task in {kind.task for kind in dispatcher.planner.fronts} - self._warned:
            # A consumer over HTTP, which has no slots, asks for some tasks on purpose.
            if dispatcher.spec.slots and not dispatcher.holds.knows(task):
                self._warned.add(task)
                log.warning("jobs of %s are waiting for a worker that knows that task", task)

    def share(self) -> None:
        """Add what this worker has learned to the store, and adopt what all have."""
        dispatcher, estimates = self._dispatcher, self._store.estimates
        now = dispatcher.now()
        # If this fails the samples are dropped: to send them again might count them twice.
        if samples := dispatcher.estimator.unshared():
            estimates.save(samples)
        for kind, history in estimates.load(self._shared_at - 0.5).items():
            dispatcher.estimator.adopt(kind, history)
        self._shared_at = now

    def _renew(self) -> None:
        store_now, now = self._dispatcher.renew(), time.monotonic()
        if now - self._renewed[0] > self._dispatcher.lease / 2:
            self._steady_since = now
        self._renewed, self._renew_at = (now, store_now), now + self._beat

    def _listen(self) -> None:
        if self.listener is None:
            self.listener = self._store.db.listen("work")
            self._look.every = min(self._beat, self.listener.poll_seconds)
            self._look.at = 0.0
        try:
            heard = self.listener.read()
        except StoreError:
            self.close()
            raise
        for news in heard:
            self._dispatcher.hear(news)
            if news.look:
                self._look.hasten()

    def _promote(self) -> None:
        news = self._store.maintenance.promote()
        self._dispatcher.next_due = math.inf
        self._dispatcher.hear(news)

    def _rescue(self) -> int:
        """After an outage or a long lock every lease looks dead, so first let others renew."""
        renewed_at, store_now = self._renewed
        if renewed_at - self._steady_since < self._dispatcher.lease / 4:
            return 0
        rescued = self._store.maintenance.rescue(store_now)
        if rescued:
            log.warning("took back %d job(s) whose lease had run out", len(rescued))
        for job in rescued:
            self._dispatcher.estimator.learn_bound(job.kind, job.seconds)
        return len(rescued)

    def _reconcile(self) -> None:
        """Make what we hold and what the store says we hold the same."""
        dispatcher = self._dispatcher
        stored = {(j.seq, j.token): j.cancelling for j in self._store.workers.held(dispatcher.id)}
        ours = dispatcher.ledger.held.keys()
        self.stops = {key for key in ours if stored.get(key, True)}
        ended = {(o.seq, o.token) for group in dispatcher.unsettled.values() for o in group}
        # A claim whose reply never reached us would be kept alive by our renewals for ever.
        if strays := stored.keys() - ours - ended:
            outcomes = [unstarted(*key) for key in strays]
            dispatcher.hear(self._store.claims.settle(outcomes)[1])

    def _start_pruning(self) -> None:
        if self._pruning is None and self._retention:
            self._pruning, self._settled = self._store.maintenance.prune(self._retention), 0
