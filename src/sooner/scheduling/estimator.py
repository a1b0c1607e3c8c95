"""How long the next job of a kind will take."""

import math
from collections.abc import Callable, Sequence

from msgspec import Struct, field

from sooner.scheduling.borrowing import SharedMean, Sizes
from sooner.scheduling.history import DECAY, History
from sooner.scheduling.kind import NO_SIZE, Kind, unsized, untenanted
from sooner.scheduling.policy import Run

__all__ = ["Estimator", "History"]

MAX_HISTORIES = 50_000  # past this, the half that was least recently updated is forgotten
SCORED = 16  # how many runs of a batch its prediction is scored against


class KindEstimate(Struct, eq=False, gc=False):
    """All that is known of one kind."""

    task: SharedMean
    sizes: Sizes | None = None  # None if it has no size hint
    peers: SharedMean | None = None  # the same kind, over all tenants; None if it has no tenant
    shared: History = field(default_factory=History)
    unshared: History = field(default_factory=History)
    weight: float = 0.0  # this and `seconds` are of the shared history followed by the unshared
    seconds: float = 0.0
    updated_at: int = 0
    running: int = 0
    used: float = 0.0  # by the running jobs, up to `used_at`
    used_at: float = 0.0


class Estimator:
    """Learns each kind's mean run time. It is the mean, not the median, that delays others."""

    def __init__(self) -> None:
        self._tallies: dict[Kind, KindEstimate] = {}
        self._tasks: dict[str, SharedMean] = {}
        self._sizes: dict[Kind, Sizes] = {}
        self._peers: dict[Kind, SharedMean] = {}
        self._newcomers = (
            SharedMean()
        )  # of each task's first run: new tasks are not like common ones
        self._updates = 0  # a clock for `updated_at`
        self._unshared: dict[Kind, KindEstimate] = {}
        self._subscribers: dict[int, list[Callable[[Kind], object]]] = {}
        self._observers: list[Callable[[Kind, Sequence[float]], object]] = []

    def subscribe(self, priority: int, changed: Callable[[Kind], object]) -> None:
        """Hear of each kind in a lane whose estimate has changed, other than by growing."""
        self._subscribers.setdefault(priority, []).append(changed)

    def observe(self, learned: Callable[[Kind, Sequence[float]], object]) -> None:
        """Hear the run times of successful jobs."""
        self._observers.append(learned)

    def estimate(self, kind: Kind, now: float) -> float:
        """Seconds; 0 while nothing at all is known.

        Running jobs add the time they have used, so a kind that turns slow shows before any ends.
        """
        tally = self._tallies.get(kind) or self._add(kind)
        used = tally.used
        if tally.running and now > tally.used_at:
            used += tally.running * (now - tally.used_at)
        if used < 0:  # the clock stepped back
            used = 0.0
        if tally.weight:
            return (tally.seconds + used) / tally.weight
        if tally.peers is not None and tally.peers.runs:
            return tally.peers.lent + used
        if tally.sizes is not None and tally.sizes.means:
            return tally.sizes.lend(kind.size_bin) + used
        return (tally.task if tally.task.runs else self._newcomers).lent + used

    def known(self, kind: Kind) -> bool:
        """Whether the kind or its task has had a successful run."""
        task = self._tasks.get(kind.task)
        return task is not None and task.runs > 0

    def started(self, run: Run) -> None:
        tally = self._tallies.get(run.kind) or self._add(run.kind)
        tally.used += tally.running * (run.started_at - tally.used_at)
        tally.used_at = run.started_at
        tally.running += 1

    def stopped(self, run: Run) -> None:
        tally = self._tallies[run.kind]
        tally.running -= 1
        tally.used = tally.used - (tally.used_at - run.started_at) if tally.running else 0.0
        self._announce(run.kind)

    def learn(self, kind: Kind, seconds: Sequence[float]) -> None:
        """Learn from successful runs. Those of one batch weigh the same."""
        count = len(seconds)
        if not count:
            return
        tally = self._tallies.get(kind) or self._add(kind)
        predicted = tally.seconds / tally.weight if tally.weight else None
        if count == 1:
            mean = seconds[0]
            square = mean * mean
            miss = None if predicted is None else abs(mean - predicted)
        else:
            mean = sum(seconds) / count
            square = math.hypot(*seconds) ** 2 / count
            miss = None if predicted is None else _typical_miss(seconds, mean, predicted)
        tally.unshared.runs += count
        self._record(kind, tally, count, mean, square, miss)
        self._lend(tally, count, mean)
        for learned in self._observers:
            learned(kind, seconds)

    def learn_bound(self, kind: Kind, seconds: float) -> None:
        """Learn from a run that was cut short: it counts only if it outlasted the estimate."""
        if seconds > self.estimate(kind, -math.inf):
            tally = self._tallies[kind]
            tally.unshared.bounds += 1
            self._record(kind, tally, 1, seconds, seconds * seconds, None)

    def unshared(self) -> dict[Kind, History]:
        """Hand over what was learned since the last call."""
        news = {}
        for kind, tally in self._unshared.items():
            news[kind] = tally.unshared
            tally.shared, tally.unshared = tally.shared.followed_by(tally.unshared), History()
        self._unshared.clear()
        return news

    def load(self, kind: Kind, history: History) -> None:
        """Take the store's history in place of the local one, keeping what is still unshared."""
        tally = self._tallies.get(kind) or self._add(kind)
        new_runs = history.runs - tally.shared.runs
        tally.shared = history
        whole = history.followed_by(tally.unshared)
        if whole.weight:
            self._update(kind, tally, whole.weight, whole.seconds)
        if new_runs > 0 and history.mean is not None:
            self._lend(tally, min(new_runs, math.ceil(history.weight)), history.mean)

    def _record(
        self,
        kind: Kind,
        tally: KindEstimate,
        count: int,
        mean: float,
        square: float,
        miss: float | None,
    ) -> None:
        # `History.followed_by`, in place: this runs once for every job.
        kept = DECAY**count
        weight = (1 - kept) / (1 - DECAY)
        seconds = weight * mean
        news = tally.unshared
        if not news.weight:
            self._unshared[kind] = tally
        news.weight = news.weight * kept + weight
        news.seconds = news.seconds * kept + seconds
        news.squares = news.squares * kept + weight * square
        news.predicted_seconds *= kept
        news.missed_seconds *= kept
        if miss is not None:
            news.predicted_seconds += seconds
            news.missed_seconds += weight * miss
        self._update(kind, tally, tally.weight * kept + weight, tally.seconds * kept + seconds)

    def _update(self, kind: Kind, tally: KindEstimate, weight: float, seconds: float) -> None:
        if not tally.weight:
            self._stop_borrowing(kind, tally)
        tally.weight, tally.seconds = weight, seconds
        tally.updated_at = self._updates = self._updates + 1
        self._announce(kind)
        if (sizes := tally.sizes) is not None:
            sizes.means[kind.size_bin] = seconds / weight
            for borrower in sizes.borrowers:
                self._announce(borrower)

    def _lend(self, tally: KindEstimate, count: int, mean: float) -> None:
        task = tally.task
        if not task.runs:
            self._newcomers.borrowers -= task.borrowers
            if self._newcomers.add(1, mean):
                for borrower in self._newcomers.borrowers:
                    self._announce(borrower)
        if task.add(count, mean):
            for borrower in task.borrowers:
                self._announce(borrower)
        if tally.peers is not None and tally.peers.add(count, mean):
            for borrower in tally.peers.borrowers:
                self._announce(borrower)

    def _announce(self, kind: Kind) -> None:
        for changed in self._subscribers.get(kind.priority, ()):
            changed(kind)

    def _add(self, kind: Kind) -> KindEstimate:
        if len(self._tallies) >= MAX_HISTORIES:
            self._forget()
        task = self._tasks.get(kind.task) or self._tasks.setdefault(kind.task, SharedMean())
        tally = self._tallies[kind] = KindEstimate(task, updated_at=self._updates)
        task.borrowers.add(kind)
        if not task.runs:
            self._newcomers.borrowers.add(kind)
        if kind.size_bin != NO_SIZE:
            tally.sizes = self._sizes.setdefault(unsized(kind), Sizes())
            tally.sizes.borrowers.add(kind)
        if kind.tenant:
            key = untenanted(kind)
            tally.peers = self._peers.get(key) or self._peers.setdefault(key, SharedMean())
            tally.peers.borrowers.add(kind)
        return tally

    def _stop_borrowing(self, kind: Kind, tally: KindEstimate) -> None:
        for lender in tally.sizes, tally.peers, tally.task, self._newcomers:
            if lender is not None:
                lender.borrowers.discard(kind)

    def _forget(self) -> None:
        tallies = self._tallies
        idle = [kind for kind, tally in tallies.items() if not tally.running]
        idle.sort(key=lambda kind: tallies[kind].updated_at)
        for kind in idle[: MAX_HISTORIES // 2]:
            self._stop_borrowing(kind, tallies.pop(kind))
            self._unshared.pop(kind, None)
        self._tasks = {kind.task: tally.task for kind, tally in tallies.items()}
        self._sizes = {unsized(kind): tally.sizes for kind, tally in tallies.items() if tally.sizes}
        self._peers = {untenanted(kind): each.peers for kind, each in tallies.items() if each.peers}


def _typical_miss(seconds: Sequence[float], mean: float, predicted: float) -> float:
    scored = seconds[-SCORED:]
    return max(abs(mean - predicted), sum([abs(s - predicted) for s in scored]) / len(scored))
