"""How long the next job of a kind will take."""

import math
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct, field

from sooner.core.kinds import NO_SIZE, Kind, unsized, untenanted
from sooner.scheduling.history import History
from sooner.scheduling.policy import Run

MAX_HISTORIES = 50_000  # past this, the half that was least recently updated is forgotten
WINDOW = 200  # how many runs a shared mean looks back on
DRIFT = 1.25  # by what factor a shared mean may move before the value that it lends follows
# A borrowed run time is scaled by size for at most this many doublings. Any further, and a small
# job with a fixed cost could pass for a tiny one.
DOUBLINGS = 3

# A dict and not a set: its order breaks ties between tenants, so must not vary with the hash seed.
OrderedKinds = dict[Kind, None]


class SharedMean(Struct, eq=False):
    """The mean of several kinds' recent runs, which kinds with no history borrow as their estimate.

    The lent value moves in jumps, so that the borrowers tie and seldom have to be ranked again.
    """

    runs: int = 0
    mean: float = 0.0
    lent: float = 0.0
    lent_at: int = 0  # `runs`, when `lent` last moved
    borrowers: OrderedKinds = field(default_factory=dict)

    def add(self, count: int, mean: float) -> bool:
        """Average in `count` runs. Say whether `lent`, the published copy of the mean, changed."""
        runs = self.runs = self.runs + count
        mean = self.mean = self.mean + (mean - self.mean) * count / min(runs, WINDOW + count)
        if self.lent_at and self.lent <= mean * DRIFT and mean <= self.lent * DRIFT:
            return False
        if self.lent_at and runs - self.lent_at < len(self.borrowers) / 8:
            return False  # too few new runs to justify re-sorting the jobs that use this mean
        self.lent, self.lent_at = mean, runs
        return True


class Sizes(Struct, eq=False):
    """Kinds that differ only in their size bin."""

    means: dict[int, float] = field(default_factory=dict)  # of the bins that have a history
    borrowers: OrderedKinds = field(default_factory=dict)

    def lend(self, size_bin: int) -> float:
        """Estimate run time for a size bin from the nearest bin with data, doubled per bin up."""
        _, nearest = min((abs(size_bin - other), other) for other in self.means)
        return self.means[nearest] * 2.0 ** max(-DOUBLINGS, min(size_bin - nearest, DOUBLINGS))


class KindEstimate(Struct, eq=False, gc=False):
    """All that is known of one kind."""

    task: SharedMean
    sizes: Sizes | None = None  # None if it has no size hint
    peers: SharedMean | None = None  # the same kind, over all tenants; None if it has no tenant
    history: History = field(default_factory=History)  # the store's, and then this process's runs
    running: int = 0
    used: float = 0.0  # the seconds that the running jobs had used by `used_at`
    used_at: float = 0.0
    earlier: float = 0.0  # the seconds that unfinished jobs used before their last pauses


class Estimator:
    """Learns each kind's mean run time. It is the mean, not the median, that delays others."""

    def __init__(self) -> None:
        self._entries: dict[Kind, KindEstimate] = {}  # the least recently updated first
        self._tasks: dict[str, SharedMean] = {}
        self._sizes: dict[Kind, Sizes] = {}
        self._peers: dict[Kind, SharedMean] = {}
        # A task that has never run borrows the mean of other tasks' first runs.
        self._newcomers = SharedMean()
        self._unshared: dict[Kind, History] = {}
        self._subscribers: list[Callable[[Kind], object]] = []
        self._observers: list[Callable[[Kind, Sequence[float]], object]] = []

    def subscribe(self, changed: Callable[[Kind], object]) -> None:
        """Call `changed(kind)` when a run time estimate changes, other than by time passing."""
        self._subscribers.append(changed)

    def observe(self, learned: Callable[[Kind, Sequence[float]], object]) -> None:
        """Call `learned` with the run times of successful jobs."""
        self._observers.append(learned)

    def estimate(self, kind: Kind, now: float) -> float:
        """Return the seconds that a job is expected to take, or 0 if nothing at all is known.

        Time used by unfinished jobs of the same kind is included, so a slowdown shows at once.
        """
        entry = self._entries.get(kind) or self._add(kind)
        used = entry.used + entry.earlier
        if entry.running and now > entry.used_at:
            used += entry.running * (now - entry.used_at)
        if used < 0:  # the clock was set back
            used = 0.0
        if entry.history.weight:
            return (entry.history.seconds + used) / entry.history.weight
        if entry.peers is not None and entry.peers.runs:
            return entry.peers.lent + used
        if entry.sizes is not None and entry.sizes.means:
            return entry.sizes.lend(kind.size_bin) + used
        return (entry.task if entry.task.runs else self._newcomers).lent + used

    def known(self, kind: Kind) -> bool:
        """Whether any job of this task has had a successful run."""
        task = self._tasks.get(kind.task)
        return task is not None and task.runs > 0

    def predicted(self, kind: Kind) -> float | None:
        """Return the expected run time, or None if it would only be a guess from other tasks."""
        return self.estimate(kind, 0.0) if self.known(kind) else None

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
        self._announce((run.kind,))

    def paused(self, rest: Run) -> None:
        """Keep counting a paused job's time so far, or jobs that often pause would look short."""
        self._entries[rest.kind].earlier += rest.earlier

    def call_seconds(self, kind: Kind, items: int) -> float:
        """Return the seconds that a batched task is expected to take over this many items."""
        history = (self._entries.get(kind) or self._add(kind)).history
        return history.call_seconds(items) if history.items else self.estimate(kind, 0.0)

    def learn(self, kind: Kind, seconds: Sequence[float], items: int = 0) -> None:
        """Learn from some successful runs. For a batched task, each had `items` items."""
        if seconds:
            entry = self._entries.get(kind) or self._add(kind)
            self._append(kind, entry, History.of(seconds, entry.history.mean).with_items(items))
            self._lend(entry, len(seconds), sum(seconds) / len(seconds))
            for learned in self._observers:
                learned(kind, seconds)

    def learn_bound(self, kind: Kind, seconds: float) -> None:
        """Learn from a run that was cut short: it counts only if it outlasted the estimate."""
        if seconds > self.estimate(kind, -math.inf):
            self._append(kind, self._entries[kind], History(0, 1, 1.0, seconds, seconds**2))

    def unshared(self) -> dict[Kind, History]:
        """Return the run time statistics gathered since the last call, for saving to the store."""
        unshared, self._unshared = self._unshared, {}
        return unshared

    def load(self, kind: Kind, stored: History) -> None:
        """Replace local run time statistics with `stored`, plus the local runs not yet saved."""
        entry = self._entries.get(kind) or self._add(kind)
        whole = stored.followed_by(self._unshared.get(kind) or History())
        new_runs = whole.runs - entry.history.runs
        if whole.weight:
            self._set_history(kind, entry, whole)
        if new_runs > 0 and stored.mean is not None:
            self._lend(entry, min(new_runs, math.ceil(stored.weight)), stored.mean)

    def _append(self, kind: Kind, entry: KindEstimate, runs: History) -> None:
        unshared = self._unshared.get(kind)
        self._unshared[kind] = unshared.followed_by(runs) if unshared else runs
        self._set_history(kind, entry, entry.history.followed_by(runs))

    def _set_history(self, kind: Kind, entry: KindEstimate, history: History) -> None:
        if not entry.history.weight:
            self._stop_borrowing(kind, entry)
        entry.history = history
        self._entries[kind] = self._entries.pop(kind)
        self._announce((kind,))
        if entry.sizes is not None:
            entry.sizes.means[kind.size_bin] = history.seconds / history.weight
            self._announce(entry.sizes.borrowers)

    def _lend(self, entry: KindEstimate, count: int, mean: float) -> None:
        """Add runs to the broader averages that serve as estimates for jobs with no history yet."""
        if not entry.task.runs:
            for kind in entry.task.borrowers:
                self._newcomers.borrowers.pop(kind, None)
            if self._newcomers.add(1, mean):
                self._announce(self._newcomers.borrowers)
        for lender in entry.task, entry.peers:
            if lender is not None and lender.add(count, mean):
                self._announce(lender.borrowers)

    def _announce(self, kinds: Iterable[Kind]) -> None:
        for kind in kinds:
            for changed in self._subscribers:
                changed(kind)

    def _add(self, kind: Kind) -> KindEstimate:
        if len(self._entries) >= MAX_HISTORIES:
            self._forget()
        entry = self._entries[kind] = KindEstimate(self._tasks.setdefault(kind.task, SharedMean()))
        if kind.size_bin != NO_SIZE:
            entry.sizes = self._sizes.setdefault(unsized(kind), Sizes())
        if kind.tenant:
            entry.peers = self._peers.setdefault(untenanted(kind), SharedMean())
        newcomers = None if entry.task.runs else self._newcomers
        for lender in entry.sizes, entry.peers, entry.task, newcomers:
            if lender is not None:
                lender.borrowers[kind] = None
        return entry

    def _stop_borrowing(self, kind: Kind, entry: KindEstimate) -> None:
        for lender in entry.sizes, entry.peers, entry.task, self._newcomers:
            if lender is not None:
                lender.borrowers.pop(kind, None)

    def _forget(self) -> None:
        entries = self._entries
        idle = [kind for kind, entry in entries.items() if not entry.running]
        for kind in idle[: MAX_HISTORIES // 2]:
            self._stop_borrowing(kind, entries.pop(kind))
            self._unshared.pop(kind, None)
        self._tasks = {kind.task: entry.task for kind, entry in entries.items()}
        self._sizes = {unsized(kind): entry.sizes for kind, entry in entries.items() if entry.sizes}
        self._peers = {untenanted(kind): each.peers for kind, each in entries.items() if each.peers}
