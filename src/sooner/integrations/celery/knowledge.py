"""One process's copy of the estimates and cuts, so that a publish never reads the store."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable

from sooner.integrations.celery.routing import Budget, Cut, cuts
from sooner.scheduling.estimator import Estimator, History
from sooner.scheduling.kind import Kind
from sooner.store.recorded import Recorded
from sooner.store.records import RECORDED
from sooner.store.sightings import Sighting

TRUSTED_SECONDS = 10.0  # without news from the store for this long, nothing is favoured
SHADOW, ROUTING = f"{RECORDED}shadow", f"{RECORDED}routing"  # a worker's policy


class Knowledge:
    """Any thread may call `favour`; only the sidecar's calls the rest."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # never held across I/O
        self._estimator = Estimator()
        self._budgets: defaultdict[str, Budget] = defaultdict(Budget)
        self._cuts: dict[str, Cut] = {}
        self._cuts_at = -math.inf
        self._untaught: dict[Kind, History] = {}  # kept while the store is busy
        self._adopted_at = 0.0
        self.wanted = False  # whether this process needs to hear of cuts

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

    def learn(self, sightings: Iterable[Sighting]) -> None:
        for seen in sightings:
            if (run := seen.run).started_at and run.finished_at:
                seconds = run.finished_at - run.started_at
                with self._lock:
                    if run.ending == "succeeded":
                        self._estimator.learn(seen.kind, [seconds])
                    else:
                        self._estimator.learn_bound(seen.kind, seconds)

    def share(self, recorded: Recorded) -> None:
        """Add what was learned here to the store, and adopt what all have."""
        estimates = recorded.store.estimates
        with self._lock:
            news = self._estimator.unshared()
        lessons = self._untaught
        lessons |= {kind: lessons.get(kind, History()).followed_by(news[kind]) for kind in news}
        if lessons:
            estimates.save(lessons)
            self._untaught = {}
        if lessons or self.wanted:
            with recorded.store.db.session() as session:
                now = session.now()
            for kind, history in estimates.load(self._adopted_at - 0.5).items():
                if kind.task.startswith(RECORDED):
                    with self._lock:
                        self._estimator.adopt(kind, history)
            self._adopted_at = now
        if self.wanted:
            figures = recorded.figures(TRUSTED_SECONDS)
            queues = {name.partition(" ")[2] for name in figures}
            self._cuts = {q: Cut(*(figures[f"{f} {q}"] for f in Cut._fields)) for q in queues}
            self._cuts_at = time.monotonic()

    def post_cuts(self, recorded: Recorded, barred: Iterable[str]) -> None:
        """Cut the queues whose workers all route, for every producer to read."""
        slots: defaultdict[str, int] = defaultdict(int)
        barred = set(barred)
        for spec in (worker.spec for worker in recorded.store.workers.live()):
            for queue in spec.queues or ():
                if spec.policy == ROUTING:
                    slots[queue] += spec.slots or 0
                elif spec.policy == SHADOW:
                    barred.add(queue)
        routed = {queue: count for queue, count in slots.items() if queue not in barred}
        found = cuts(recorded.traffic(), routed, self._estimate)
        recorded.post({f"{f} {q}": v for q, cut in found.items() for f, v in cut._asdict().items()})

    def _estimate(self, kind: Kind) -> float | None:
        """None for a task that has never succeeded: a guess is not worth a priority."""
        with self._lock:
            return self._estimator.estimate(kind, 0.0) if self._estimator.known(kind) else None
