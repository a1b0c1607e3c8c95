"""Sharing out the starts of a task that is at its limit, so that no lane or worker starves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sooner.dispatch.queue_cache import QueueCache
from sooner.dispatch.throttles import Throttles
from sooner.scheduling.kind import Kind
from sooner.scheduling.planner import Planner


class LimitSharing:
    """Lanes share slot time, but under a limit it is starts that are scarce."""

    def __init__(
        self, planner: Planner, lookout: QueueCache, holds: Throttles, share: float
    ) -> None:
        self._planner = planner
        self._lookout = lookout
        self._holds = holds
        self._share = share
        self._owed: defaultdict[str, float] = defaultdict(float)  # starts, to a task's lower lanes
        self.won: set[str] = set()  # tasks whose last starts went to this worker

    def claimed(self, task: str, started: list[Kind]) -> None:
        """Note a claim that left the task at its limit, with the kind of each job that it won."""
        (self.won.add if started else self.won.discard)(task)
        if behind := self._behind(task, started):
            lower = sum(kind.priority <= behind[-1].priority for kind in started)
            self._owed[task] = max(0.0, self._owed[task] + self._share * len(started) - lower)

    @contextmanager
    def lower_lanes_first(self) -> Iterator[bool]:
        """For one plan, hide all but one lower lane of each task that owes them a start."""
        hidden: list[Kind] = []
        for task, owed in self._owed.items():
            if owed >= 1 and not self._holds.limits(task):
                self._owed[task] = 0.0
                if behind := self._behind(task, ()):
                    oldest = min(behind, key=lambda kind: self._planner.fronts[kind].head)
                    kinds = self._lookout.kinds_of("task", task)
                    hidden += [kind for kind in kinds if kind.priority != oldest.priority]
        for kind in hidden:
            self._planner.hide(kind, True)
        try:
            yield bool(hidden)
        finally:
            self._holds.apply(hidden)

    def _behind(self, task: str, started: Iterable[Kind]) -> list[Kind]:
        """The task's kinds that wait behind a higher lane of it, lowest first."""
        kinds, fronts = self._lookout.kinds_of("task", task), self._planner.fronts
        waiting = [kind for kind in kinds if kind in fronts and not self._holds.bars(kind)]
        top = max((kind.priority for kind in (*waiting, *started)), default=0)
        return sorted((k for k in waiting if k.priority < top), key=lambda k: k.priority)
