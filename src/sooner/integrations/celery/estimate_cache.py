"""One process's copy of the estimates and cuts, so that a publish never reads the store.

A queue's cut is the run time under which its tasks are favoured.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from sooner.core.kinds import Kind
from sooner.integrations.celery.routing import Budget, Cut, cuts
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.history import History
from sooner.store import Store
from sooner.store.celery import traffic
from sooner.store.celery.events import PREFIX, TaskEvent

TRUSTED_SECONDS = 10.0  # Once the cuts are older than this, nothing is favoured.
SHADOW, ROUTING = (
    f"{PREFIX}shadow",
    f"{PREFIX}routing",
)  # A Celery worker registers one as its policy.


class EstimateCache:
    """Any thread may call `favour`; only the sidecar's thread calls the other methods."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # It is never held during I/O.
        self._estimator = Estimator()
        self._budgets: defaultdict[str, Budget] = defaultdict(Budget)
        self._cuts: dict[str, Cut] = {}
        self._cuts_at = -math.inf
        self._unsaved: dict[Kind, History] = {}  # Samples wait here while the store is busy.
        self._loaded_at = 0.0
        self.routing = False  # Only a process that routes loads the cuts.

    def favour(self, kind: Kind) -> float | None:
        """Return a message's estimated run time if it is to be favoured, and otherwise None."""
        self.routing = True
        cut, now = self._cuts.get(kind.queue), time.monotonic()
        if cut is None or now - self._cuts_at > TRUSTED_SECONDS:
            return None
        with self._lock:
            seconds = self._estimate(kind)
            admitted = seconds and self._budgets[kind.queue].admits(seconds, cut, now)
        return seconds if admitted else None

    def learn(self, events: Iterable[TaskEvent]) -> None:
        for event in events:
            if (run := event.delivery).started_at and run.finished_at:
                seconds = run.finished_at - run.started_at
                with self._lock:
                    if run.ending == "succeeded":
                        self._estimator.learn(event.kind, [seconds])
                    else:
                        self._estimator.learn_bound(event.kind, seconds)

    def sync(self, store: Store) -> None:
        """Save this process's samples to the store, and load everyone's estimates and cuts."""
        estimates = store.estimates
        with self._lock:
            new = self._estimator.unshared()
        samples = self._unsaved
        samples |= {kind: samples.get(kind, History()).followed_by(new[kind]) for kind in new}
        if samples:
            estimates.save(samples)
            self._unsaved = {}
        if samples or self.routing:
            with store.db.session() as session:
                now = session.now()
            for kind, history in estimates.load(self._loaded_at - 0.5).items():
                if kind.task.startswith(PREFIX):
                    with self._lock:
                        self._estimator.load(kind, history)
            self._loaded_at = now
        if self.routing:
            saved = traffic.load(store.db, "cuts", TRUSTED_SECONDS) or "{}"
            self._cuts = msgspec.json.decode(saved, type=dict[str, Cut])
            self._cuts_at = time.monotonic()

    def save_cuts(self, store: Store, unrouted: Iterable[str]) -> None:
        """Work out and store a cut for each queue whose workers all route."""
        slots: defaultdict[str, int] = defaultdict(int)
        unrouted = set(unrouted)
        for spec in (worker.spec for worker in store.workers.live()):
            for queue in spec.queues or ():
                if spec.policy == ROUTING:
                    slots[queue] += spec.slots or 0
                elif spec.policy == SHADOW:
                    unrouted.add(queue)
        routed = {queue: count for queue, count in slots.items() if queue not in unrouted}
        found = cuts(traffic.read_traffic(store.db), routed, self._estimate)
        traffic.save(store.db, "cuts", msgspec.json.encode(found).decode())

    def _estimate(self, kind: Kind) -> float | None:
        """Return None for a task that has never succeeded, since a guess earns no priority."""
        with self._lock:
            return self._estimator.estimate(kind, 0.0) if self._estimator.known(kind) else None
