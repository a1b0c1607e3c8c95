"""What a worker learns about run times, and shares with the others through the store."""

from sooner.core.attempts import Outcome
from sooner.core.kinds import Kind
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policy import Run
from sooner.store import Store
from sooner.store.fleet.counters import Tally

OVERLAP = 0.5  # between two loads, for a save that committed late


def run_seconds(outcome: Outcome) -> float:
    """For how long the attempt held a slot."""
    if outcome.reported is not None:
        return outcome.reported
    seconds = outcome.finished_at - outcome.started_at
    return max(0.0, seconds - outcome.paused) if outcome.paused else seconds


class Statistics:
    """The only one to change its estimator. Policies and the planner read it."""

    def __init__(self, store: Store) -> None:
        self._estimates = store.estimates
        self._tally = Tally(store.db)
        self._loaded_at = 0.0
        self._unfinished: list[str] = []
        self.estimator = Estimator()

    def started(self, run: Run) -> None:
        self.estimator.started(run)

    def stopped(self, run: Run) -> None:
        self.estimator.stopped(run)

    def paused(self, run: Run) -> None:
        self.estimator.paused(run)

    def record(self, kind: Kind, outcomes: list[Outcome], waits: list[float]) -> None:
        """Learn from outcomes that the store has accepted, and count them with their waits.

        Nothing is learned from a run that ended with its process: a kill can come at any time.
        """
        learned = []
        for outcome in outcomes:
            if outcome.ending == "succeeded":
                learned.append(run_seconds(outcome))
            elif outcome.ending in ("suspended", "yielded"):  # a flow's stretch on a slot
                learned.append(run_seconds(outcome))
                self._unfinished.append(kind.task)
            elif outcome.ending == "timeout":
                self.estimator.learn_bound(kind, run_seconds(outcome))
        self.estimator.learn(kind, learned)
        runs = learned
        if len(runs) < len(outcomes):
            runs = [run_seconds(o) for o in outcomes if o.ending != "unstarted"]
            waits = [w for w, o in zip(waits, outcomes, strict=True) if o.ending != "unstarted"]
        self._tally.observe(kind.task, "wait", waits)
        self._tally.observe(kind.task, "run", runs)

    def save(self) -> None:
        # If this fails the samples are dropped: to send them again might count them twice.
        if samples := self.estimator.unshared():
            unfinished, self._unfinished = self._unfinished, []
            self._estimates.save(samples, unfinished)
        self._tally.save()

    def load(self, now: float) -> None:
        for kind, history in self._estimates.load(self._loaded_at - OVERLAP).items():
            self.estimator.load(kind, history)
        self._loaded_at = now
