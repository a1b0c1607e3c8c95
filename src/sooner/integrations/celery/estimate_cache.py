"""One process's copy of the estimates and cuts, so that a publish never reads the store."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable

from sooner.core.kinds import Kind
from sooner.integrations.celery import traffic
from sooner.integrations.celery.events import PREFIX, TaskEvent
from sooner.integrations.celery.routing import Budget, Cut, cuts
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.history import History
from sooner.store import Store

TRUSTED_SECONDS = 10.0  # cuts older than this favour nothing
SHADOW, ROUTING = f"{PREFIX}shadow", f"{PREFIX}routing"  # a worker's policy


class EstimateCache:
    """Any thread may call `favour`; only the sidecar's calls the rest."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # never held across I/O
        self._estimator = Estimator()
        self._budgets: defaultdict[str, Budget] = defaultdict(Budget)
        self._cuts: dict[str, Cut] = {}
        self._cuts_at = -math.inf
        self._unsaved: dict[Kind, History] = {}  # kept while the store is busy
        self._loaded_at = 0.0
        self.wanted = False  # whether this process routes, and so needs the cuts

    def favour(self, kind: Kind) -> float | None:
        """Decide on one message. If it is favoured, return its estimate."""
        self.wanted = True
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
        if samples or self.wanted:
            with store.db.session() as session:
                now = session.now()
            for kind, history in estimates.load(self._loaded_at - 0.5).items():
                if kind.task.startswith(PREFIX):
                    with self._lock:
                        self._estimator.load(kind, history)
            self._loaded_at = now
        if self.wanted:
            self._cuts = traffic.load_cuts(store.db, TRUSTED_SECONDS)
            self._cuts_at = time.monotonic()

    def save_cuts(self, store: Store, barred: Iterable[str]) -> None:
        """Cut the queues whose workers all route, for every producer to read."""
        slots: defaultdict[str, int] = defaultdict(int)
        barred = set(barred)
        for spec in (worker.spec for worker in store.workers.live()):
            for queue in spec.queues or ():
                if spec.policy == ROUTING:
                    slots[queue] += spec.slots or 0
                elif spec.policy == SHADOW:
                    barred.add(queue)
        routed = {queue: count for queue, count in slots.items() if queue not in barred}
        found = cuts(traffic.read_traffic(store.db), routed, self._estimate)
        traffic.save_cuts(store.db, found)

    def _estimate(self, kind: Kind) -> float | None:
        """None for a task that has never succeeded: a guess is not worth a priority."""
        with self._lock:
            return self._estimator.estimate(kind, 0.0) if self._estimator.known(kind) else None
