"""Sharing out the starts under a limit that is reached, so that no lane or worker starves."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE
from sooner.dispatch.throttles import Throttles


class LimitSharing:
    """Lanes share slot time, but under a limit it is starts that are scarce."""

    def __init__(
        self, waiting: Callable[[str], Mapping[Kind, float]], throttles: Throttles, share: float
    ) -> None:
        self._waiting = waiting
        self._throttles = throttles
        self._share = share
        self._owed: defaultdict[str, float] = defaultdict(float)  # starts, to a limit's lower lanes
        self.won: set[str] = set()  # tasks whose last starts went to this worker

    def claimed(self, limit: str, started: list[Kind]) -> None:
        """Note a claim that left a limit closed, with the kind of each job that it won."""
        tasks = self._throttles.tasks_of[limit]
        started = [kind for kind in started if kind.task in tasks]
        (self.won.update if started else self.won.difference_update)(tasks)
        if behind := self._behind(limit, started):
            highest = max(kind.priority for kind in behind)
            lower = sum(kind.priority <= highest for kind in started)
            self._owed[limit] = max(0.0, self._owed[limit] + self._share * len(started) - lower)

    def lanes_due(self) -> dict[str, int]:
        """For each task whose limit owes its lower lanes a start, name the one to get it now."""
        lanes: dict[str, int] = {}
        for limit, owed in self._owed.items():
            if owed >= 1 and (limit, EVERYONE) not in self._throttles.limited:
                self._owed[limit] = 0.0
                if behind := self._behind(limit, ()):
                    lane = min(behind, key=lambda kind: (behind[kind], kind.priority)).priority
                    lanes |= dict.fromkeys(self._throttles.tasks_of[limit], lane)
        return lanes

    def _behind(self, limit: str, started: Iterable[Kind]) -> dict[Kind, float]:
        """The limit's kinds that wait behind a higher lane of it, and since when."""
        waiting = {
            kind: since
            for task in self._throttles.tasks_of[limit]
            for kind, since in self._waiting(task).items()
            if not self._throttles.closed(kind)
        }
        top = max((kind.priority for kind in (*waiting, *started)), default=0)
        return {kind: since for kind, since in waiting.items() if kind.priority < top}
