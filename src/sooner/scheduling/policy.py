"""What a policy is told, and what it answers. Workers, simulations and forecasts all use this."""

import math
from abc import ABC, abstractmethod
from typing import Any

from msgspec import Struct

from sooner.core.kinds import Kind


class Run(Struct, eq=False, gc=False):
    """The use of a slot by one job, or by a string of tiny jobs of one kind."""

    kind: Kind
    ready_at: float
    started_at: float
    mark: int = 0  # what `take` returned, for other workers to see; always 0 for tiny jobs
    note: Any = None  # whatever the policy wants to keep from `started` until `stopped`
    earlier: float = 0.0  # seconds for which the job ran before its last pause

    def rest(self, now: float) -> "Run":
        """Return the run with which the job will go on, if it pauses now."""
        return Run(self.kind, self.ready_at, now, earlier=self.earlier + now - self.started_at)


class Policy(ABC):
    """Chooses which kind goes next. It sees only each kind's head: its oldest waiting job.

    All times are seconds on one clock. A worker may take many jobs at one instant before any of
    them starts, and a job that was taken may never start: another worker may have won it.
    """

    @abstractmethod
    def set_head(self, kind: Kind, ready_at: float | None) -> None:
        """Note when the kind's head became ready; None if it has none. It can move either way."""

    @abstractmethod
    def pick(self, now: float) -> Kind | None:
        """Name the kind that goes next, or None if nothing waits. Asking commits to nothing."""

    def reach(self, kind: Kind) -> float:
        """Return a time: the picked kind's jobs that were ready by then would be picked too."""
        return -math.inf

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> int:
        """Commit to `count` jobs of the kind just picked, which leaves `head` as its head.

        Return their mark, which tells other workers how they started: 1 if they overtook an older
        job, -1 if they went in turn, and 0 if only this worker counts them.
        """
        self.set_head(kind, head)
        return 0

    def rival(self, run: Run, now: float) -> Kind | None:
        """Name the kind that would overtake a running job, were it to pause now."""
        return None

    def started(self, run: Run) -> None:  # noqa: B027
        """Note that a slot is in use from `run.started_at`, which is now."""

    def stopped(self, run: Run, now: float, seconds: float) -> None:  # noqa: B027
        """Note that the slot is free again, and that it was really used for `seconds`.

        That is `now - run.started_at` in a simulation. A worker learns of starts and ends late,
        and reports a string of tiny jobs after the fact, as a run that starts and stops at once.
        """
