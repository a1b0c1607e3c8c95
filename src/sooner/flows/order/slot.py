"""When a flow lends its slot, or leaves it, between two steps."""

from concurrent.futures import Future
from time import monotonic

from sooner.flows.order.halt import Halt
from sooner.flows.run import Run

LEAVE_SECONDS = 1.0  # the least that must be left of a stopping worker's grace, for a step to start


class Slot:
    def __init__(self, run: Run, halt: Halt) -> None:
        self._run = run
        self._halt = halt
        self._paused_at = 0.0
        self.longest_step = 0.0  # of this run
        self.has_stored = False  # a step, in this run
        self.paused = 0.0  # seconds in all

    @property
    def is_wanted(self) -> bool:
        return self._run.slot_wanted or self.must_leave

    @property
    def must_leave(self) -> bool:
        """Whether the next step might not end within the grace, or a test asks for a resume."""
        needed = max(LEAVE_SECONDS, 2 * self.longest_step)
        return monotonic() + needed >= self._run.leave_by or self.owes_resume

    @property
    def owes_resume(self) -> bool:
        return self._run.resume_every_step and self.has_stored

    def give_way(self) -> Future[None]:
        """Leave, or else pause until the future is done. No step may be running."""
        if self.must_leave or not self._run.runner:
            self._halt.now("yielded")
        self._paused_at = monotonic()
        return self._run.runner.pause(self._run)

    def end_pause(self) -> float:
        """Return how long it lasted."""
        self.paused += (seconds := monotonic() - self._paused_at)
        return seconds
