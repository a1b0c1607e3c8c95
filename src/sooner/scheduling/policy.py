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
    mark: int = 0  # 1 if it overtook an older job, -1 if not, 0 if unreported; see `take`
    note: Any = None  # whatever the policy wants to keep from `started` until `stopped`
    earlier: float = 0.0  # seconds for which the job ran before its last pause

    def rest(self, now: float) -> "Run":
        """Return the `Run` for the remainder of this job, if it pauses now and resumes later."""
        return Run(self.kind, self.ready_at, now, earlier=self.earlier + now - self.started_at)


class Policy(ABC):
    """Chooses which kind goes next. It sees only each kind's head: its oldest waiting job.

    All times are seconds on one clock. A worker may take many jobs at one instant before any of
    them starts, and a job that was taken may never start: another worker may have won it.
    """

    @abstractmethod
    def set_head(self, kind: Kind, ready_at: float | None) -> None:
        """Set when the oldest waiting job of `kind` became ready, or None if no such job waits.

        The time may be earlier or later than the one that was set before.
        """

    @abstractmethod
    def pick(self, now: float) -> Kind | None:
        """Return the kind of job to start next, or None if none waits. This reserves nothing."""

    def reach(self, kind: Kind) -> float:
        """Return a cutoff for batching: jobs of `kind` ready by then may be claimed together."""
        return -math.inf

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> int:
        """Record that `count` jobs of the kind just picked will be claimed.

        `head` is when the next job of that kind became ready, or None. Return a flag for other
        workers: 1 if the jobs overtook an older one, -1 if not, 0 if only this worker counts them.
        """
        self.set_head(kind, head)
        return 0

    def rival(self, run: Run, now: float) -> Kind | None:
        """Return the kind of job that would get this job's slot if it paused now, or None."""
        return None

    def started(self, run: Run) -> None:  # noqa: B027
        """Note that a slot is in use from `run.started_at`, which is now."""

    def stopped(self, run: Run, now: float, seconds: float) -> None:  # noqa: B027
        """Record that the slot is free again, and that it was really used for `seconds`.

        In a simulation, `seconds` is `now - run.started_at`. A real worker hears of starts and ends
        late, and reports a batch of very short jobs afterwards, as a run that starts and stops now.
        """
