"""Sharing out the starts of a task that is at its limit, so that no lane or worker starves."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from sooner.dispatch.throttles import Throttles
from sooner.scheduling.kind import Kind


class LimitSharing:
    """Lanes share slot time, but under a limit it is starts that are scarce."""

    def __init__(
        self, waiting: Callable[[str], Mapping[Kind, float]], throttles: Throttles, share: float
    ) -> None:
        self._waiting = waiting
        self._throttles = throttles
        self._share = share
        self._owed: defaultdict[str, float] = defaultdict(float)  # starts, to a task's lower lanes
        self.won: set[str] = set()  # tasks whose last starts went to this worker

    def claimed(self, task: str, started: list[Kind]) -> None:
        """Note a claim that left the task at its limit, with the kind of each job that it won."""
        (self.won.add if started else self.won.discard)(task)
        if behind := self._behind(task, started):
            highest = max(kind.priority for kind in behind)
            lower = sum(kind.priority <= highest for kind in started)
            self._owed[task] = max(0.0, self._owed[task] + self._share * len(started) - lower)

    def lanes_due(self) -> dict[str, int]:
        """For each task that owes its lower lanes a start, name the one to get it now."""
        lanes = {}
        for task, owed in self._owed.items():
            if owed >= 1 and not self._throttles.at_limit(task):
                self._owed[task] = 0.0
                if behind := self._behind(task, ()):
                    lanes[task] = min(behind, key=lambda k: (behind[k], k.priority)).priority
        return lanes

    def _behind(self, task: str, started: Iterable[Kind]) -> dict[Kind, float]:
        """The task's kinds that wait behind a higher lane of it, and since when."""
        waiting = {k: at for k, at in self._waiting(task).items() if not self._throttles.closed(k)}
        top = max((kind.priority for kind in (*waiting, *started)), default=0)
        return {kind: at for kind, at in waiting.items() if kind.priority < top}
