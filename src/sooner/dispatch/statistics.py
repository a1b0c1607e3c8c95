"""What a worker learns about run times, and shares with the others through the store."""

from collections import Counter, defaultdict
from collections.abc import Collection

from sooner.core.attempts import Outcome
from sooner.core.kinds import Kind
from sooner.scheduling.estimator import Estimator
from sooner.store import Store
from sooner.store.fleet.counters import histograms

OVERLAP = 0.5  # seconds by which a load overlaps the last, to catch a save that committed late


def run_seconds(outcome: Outcome) -> float:
    """Return for how long the attempt held a slot."""
    if outcome.reported is not None:
        return outcome.reported
    seconds = outcome.finished_at - outcome.started_at
    return max(0.0, seconds - outcome.paused) if outcome.paused else seconds


class Statistics:
    def __init__(self, store: Store, batched: Collection[str] = ()) -> None:
        self._batched = batched
        self._estimates = store.estimates
        self._loaded_at = 0.0
        # These two hold what is not saved yet, by task and by the name of a counter.
        self._seconds: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        self._counts: Counter[tuple[str, str]] = Counter()
        self.estimator = Estimator()

    def record_call(self, kind: Kind, call: Outcome, items: int) -> None:
        """Learn from a call of a batched task. Its jobs are counted by `record`, but not timed."""
        if call.ending == "succeeded":
            self.estimator.learn(kind, [run_seconds(call)], items)
            self._counts[kind.task, "succeeded"] -= 1

    def record(self, kind: Kind, outcomes: list[Outcome], waits: list[float]) -> None:
        """Learn from outcomes that the store has accepted, and count them with their waits.

        Nothing is learned from a run that ended with its process: a kill can come at any time.
        """
        runs = []
        for outcome in outcomes:
            if kind.task in self._batched:
                self._counts[kind.task, "succeeded"] += outcome.ending == "succeeded"
            elif outcome.ending == "succeeded":
                runs.append(run_seconds(outcome))
            elif outcome.ending in ("suspended", "yielded"):
                runs.append(run_seconds(outcome))
                self._counts[kind.task, "succeeded"] -= 1  # timed, but the job has not ended yet
                self._counts[kind.task, "suspended"] += outcome.ending == "suspended"
            elif outcome.ending == "timeout":
                self.estimator.learn_bound(kind, run_seconds(outcome))
        self.estimator.learn(kind, runs)
        if len(runs) < len(outcomes):
            runs = [run_seconds(o) for o in outcomes if o.ending != "unstarted"]
            waits = [w for w, o in zip(waits, outcomes, strict=True) if o.ending != "unstarted"]
        if runs:
            self._seconds[kind.task, "wait"] += waits
            self._seconds[kind.task, "run"] += runs

    def save(self) -> None:
        """Save run time statistics. On failure they are dropped, as a retry might count twice."""
        counts = {**histograms(self._seconds), **self._counts}
        self._seconds.clear()
        self._counts.clear()
        if counts:
            self._estimates.save(self.estimator.unshared(), counts)

    def load(self, now: float, fresh_for: float = 0.0) -> None:
        """Read what other workers have saved, unless that was done within `fresh_for` seconds."""
        if 0 <= now - self._loaded_at < fresh_for:
            return
        for kind, history in self._estimates.load(self._loaded_at - OVERLAP).items():
            self.estimator.load(kind, history)
        self._loaded_at = now
