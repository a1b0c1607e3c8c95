"""How long the next job of a kind will take."""

import math
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct, field

from sooner.core.kinds import NO_SIZE, Kind, unsized, untenanted
from sooner.scheduling.history import DECAY, History
from sooner.scheduling.policy import Run

WINDOW = 200  # how many runs a shared mean looks back on
DRIFT = 1.25  # how far the mean may move before what is lent follows it
# Run time is taken to follow size for this many doublings. Any further, and a small job with a
# fixed cost could pass for a tiny one.
DOUBLINGS = 3

# Not a set: its order breaks ties between tenants, and must not vary with the hash seed.
OrderedKinds = dict[Kind, None]


class SharedMean(Struct, eq=False):
    """The mean of the recent runs of several kinds.

    What it lends moves in steps, so that its borrowers tie and need seldom be ranked again.
    """

    runs: int = 0
    mean: float = 0.0
    lent: float = 0.0
    lent_at: int = 0  # `runs`, when `lent` last moved
    borrowers: OrderedKinds = field(default_factory=dict)

    def add(self, count: int, mean: float) -> bool:
        """Take in `count` runs. Return True if that changes what is lent."""
        runs = self.runs = self.runs + count
        span = WINDOW + count
        mean = self.mean = self.mean + (mean - self.mean) * count / (runs if runs < span else span)
        if self.lent_at and self.lent <= mean * DRIFT and mean <= self.lent * DRIFT:
            return False
        if self.lent_at and runs - self.lent_at < len(self.borrowers) / 8:
            return False  # too few runs to pay for ranking every borrower again
        self.lent, self.lent_at = mean, runs
        return True


class Sizes(Struct, eq=False):
    """Kinds that differ only in their size bin."""

    means: dict[int, float] = field(default_factory=dict)  # of the bins that have a history
    borrowers: OrderedKinds = field(default_factory=dict)

    def lend(self, size_bin: int) -> float:
        """The mean of the nearest bin, scaled by size."""
        _, nearest = min((abs(size_bin - other), other) for other in self.means)
        return self.means[nearest] * 2.0 ** max(-DOUBLINGS, min(size_bin - nearest, DOUBLINGS))


MAX_HISTORIES = 50_000  # past this, the half that was least recently updated is forgotten
SCORED = 16  # how many runs of a batch its prediction is scored against


class KindEstimate(Struct, eq=False, gc=False):
    """All that is known of one kind."""

    task: SharedMean
    sizes: Sizes | None = None  # None if it has no size hint
    peers: SharedMean | None = None  # the same kind, over all tenants; None if it has no tenant
    shared: History = field(default_factory=History)  # as the store has it
    unshared: History = field(default_factory=History)  # learned here since
    weight: float = 0.0  # this and `seconds` are of the shared history followed by the unshared
    seconds: float = 0.0
    updated_at: int = 0
    running: int = 0
    used: float = 0.0  # by the running jobs, up to `used_at`
    used_at: float = 0.0
    earlier: float = 0.0  # used by unfinished jobs before their last pauses


class Estimator:
    """Learns each kind's mean run time. It is the mean, not the median, that delays others."""

    def __init__(self) -> None:
        self._entries: dict[Kind, KindEstimate] = {}
        self._tasks: dict[str, SharedMean] = {}
        self._sizes: dict[Kind, Sizes] = {}
        self._peers: dict[Kind, SharedMean] = {}
        # The mean of each task's first run, for tasks with none: new tasks are unlike common ones.
        self._newcomers = SharedMean()
        self._updates = 0  # a clock for `updated_at`
        self._unshared: dict[Kind, KindEstimate] = {}
        self._subscribers: dict[int, list[Callable[[Kind], object]]] = {}
        self._observers: list[Callable[[Kind, Sequence[float]], object]] = []

    def subscribe(self, priority: int, changed: Callable[[Kind], object]) -> None:
        """Call `changed` with each kind of a lane whose estimate changes, except by growing."""
        self._subscribers.setdefault(priority, []).append(changed)

    def observe(self, learned: Callable[[Kind, Sequence[float]], object]) -> None:
        """Call `learned` with the run times of successful jobs."""
        self._observers.append(learned)

    def estimate(self, kind: Kind, now: float) -> float:
        """Seconds; 0 while nothing at all is known.

        Running jobs add the time they have used, so a kind that turns slow shows before any ends.
        """
        entry = self._entries.get(kind) or self._add(kind)
        used = entry.used + entry.earlier
        if entry.running and now > entry.used_at:
            used += entry.running * (now - entry.used_at)
        if used < 0:  # the clock stepped back
            used = 0.0
        if entry.weight:
            return (entry.seconds + used) / entry.weight
        if entry.peers is not None and entry.peers.runs:
            return entry.peers.lent + used
        if entry.sizes is not None and entry.sizes.means:
            return entry.sizes.lend(kind.size_bin) + used
        return (entry.task if entry.task.runs else self._newcomers).lent + used

    def known(self, kind: Kind) -> bool:
        """Whether the kind or its task has had a successful run."""
        task = self._tasks.get(kind.task)
        return task is not None and task.runs > 0

    def started(self, run: Run) -> None:
        entry = self._entries.get(run.kind) or self._add(run.kind)
        entry.used += entry.running * (run.started_at - entry.used_at)
        entry.used_at = run.started_at
        entry.running += 1

    def stopped(self, run: Run) -> None:
        entry = self._entries[run.kind]
        entry.running -= 1
        entry.used = entry.used - (entry.used_at - run.started_at) if entry.running else 0.0
        if run.earlier:
            entry.earlier = max(0.0, entry.earlier - run.earlier)
        self._announce(run.kind)

    def paused(self, rest: Run) -> None:
        """Keep counting a paused job's time, or a kind that has never ended would look short."""
        self._entries[rest.kind].earlier += rest.earlier

    def learn(self, kind: Kind, seconds: Sequence[float]) -> None:
        """Learn from successful runs. Those of one batch weigh the same."""
        count = len(seconds)
        if not count:
            return
        entry = self._entries.get(kind) or self._add(kind)
        predicted = entry.seconds / entry.weight if entry.weight else None
        if count == 1:
            mean = seconds[0]
            square = mean * mean
            miss = None if predicted is None else abs(mean - predicted)
        else:
            mean = sum(seconds) / count
            square = math.hypot(*seconds) ** 2 / count
            miss = None if predicted is None else _typical_miss(seconds, mean, predicted)
        entry.unshared.runs += count
        self._record(kind, entry, count, mean, square, miss)
        self._lend(entry, count, mean)
        for learned in self._observers:
            learned(kind, seconds)

    def learn_bound(self, kind: Kind, seconds: float) -> None:
        """Learn from a run that was cut short: it counts only if it outlasted the estimate."""
        if seconds > self.estimate(kind, -math.inf):
            entry = self._entries[kind]
            entry.unshared.bounds += 1
            self._record(kind, entry, 1, seconds, seconds * seconds, None)

    def unshared(self) -> dict[Kind, History]:
        """Hand over what was learned since the last call."""
        samples = {}
        for kind, entry in self._unshared.items():
            samples[kind] = entry.unshared
            entry.shared, entry.unshared = entry.shared.followed_by(entry.unshared), History()
        self._unshared.clear()
        return samples

    def load(self, kind: Kind, history: History) -> None:
        """Take the store's history in place of the local one, keeping what is still unshared."""
        entry = self._entries.get(kind) or self._add(kind)
        new_runs = history.runs - entry.shared.runs
        entry.shared = history
        whole = history.followed_by(entry.unshared)
        if whole.weight:
            self._update(kind, entry, whole.weight, whole.seconds)
        if new_runs > 0 and history.mean is not None:
            self._lend(entry, min(new_runs, math.ceil(history.weight)), history.mean)

    def _record(
        self,
        kind: Kind,
        entry: KindEstimate,
        count: int,
        mean: float,
        square: float,
        miss: float | None,
    ) -> None:
        # `History.followed_by`, in place: this runs once for every job.
        kept = DECAY**count
        weight = (1 - kept) / (1 - DECAY)
        seconds = weight * mean
        unshared = entry.unshared
        if not unshared.weight:
            self._unshared[kind] = entry
        unshared.weight = unshared.weight * kept + weight
        unshared.seconds = unshared.seconds * kept + seconds
        unshared.squares = unshared.squares * kept + weight * square
        unshared.predicted_seconds *= kept
        unshared.missed_seconds *= kept
        if miss is not None:
            unshared.predicted_seconds += seconds
            unshared.missed_seconds += weight * miss
        self._update(kind, entry, entry.weight * kept + weight, entry.seconds * kept + seconds)

    def _update(self, kind: Kind, entry: KindEstimate, weight: float, seconds: float) -> None:
        if not entry.weight:
            self._stop_borrowing(kind, entry)
        entry.weight, entry.seconds = weight, seconds
        entry.updated_at = self._updates = self._updates + 1
        self._announce(kind)
        if (sizes := entry.sizes) is not None:
            sizes.means[kind.size_bin] = seconds / weight
            self._announce_all(sizes.borrowers)

    def _lend(self, entry: KindEstimate, count: int, mean: float) -> None:
        task = entry.task
        if not task.runs:
            for kind in task.borrowers:
                self._newcomers.borrowers.pop(kind, None)
            if self._newcomers.add(1, mean):
                self._announce_all(self._newcomers.borrowers)
        if task.add(count, mean):
            self._announce_all(task.borrowers)
        if entry.peers is not None and entry.peers.add(count, mean):
            self._announce_all(entry.peers.borrowers)

    def _announce(self, kind: Kind) -> None:
        for changed in self._subscribers.get(kind.priority, ()):
            changed(kind)

    def _announce_all(self, kinds: Iterable[Kind]) -> None:
        for kind in kinds:
            self._announce(kind)

    def _add(self, kind: Kind) -> KindEstimate:
        if len(self._entries) >= MAX_HISTORIES:
            self._forget()
        task = self._tasks.get(kind.task) or self._tasks.setdefault(kind.task, SharedMean())
        entry = self._entries[kind] = KindEstimate(task, updated_at=self._updates)
        task.borrowers[kind] = None
        if not task.runs:
            self._newcomers.borrowers[kind] = None
        if kind.size_bin != NO_SIZE:
            entry.sizes = self._sizes.setdefault(unsized(kind), Sizes())
            entry.sizes.borrowers[kind] = None
        if kind.tenant:
            key = untenanted(kind)
            entry.peers = self._peers.get(key) or self._peers.setdefault(key, SharedMean())
            entry.peers.borrowers[kind] = None
        return entry

    def _stop_borrowing(self, kind: Kind, entry: KindEstimate) -> None:
        for lender in entry.sizes, entry.peers, entry.task, self._newcomers:
            if lender is not None:
                lender.borrowers.pop(kind, None)

    def _forget(self) -> None:
        entries = self._entries
        idle = [kind for kind, entry in entries.items() if not entry.running]
        idle.sort(key=lambda kind: entries[kind].updated_at)
        for kind in idle[: MAX_HISTORIES // 2]:
            self._stop_borrowing(kind, entries.pop(kind))
            self._unshared.pop(kind, None)
        self._tasks = {kind.task: entry.task for kind, entry in entries.items()}
        self._sizes = {unsized(kind): entry.sizes for kind, entry in entries.items() if entry.sizes}
        self._peers = {untenanted(kind): each.peers for kind, each in entries.items() if each.peers}


def _typical_miss(seconds: Sequence[float], mean: float, predicted: float) -> float:
    scored = seconds[-SCORED:]
    return max(abs(mean - predicted), sum([abs(s - predicted) for s in scored]) / len(scored))
