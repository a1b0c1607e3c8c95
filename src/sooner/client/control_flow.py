"""The exceptions that a task raises to steer its own job."""

from sooner.client import checks


class GiveUp(Exception):
    """Fail the job at once, whatever retries it has left."""


class Defer(Exception):
    """Run the job again after `delay`, without spending a retry."""

    def __init__(self, delay: checks.Seconds) -> None:
        super().__init__(delay)
        self.seconds = checks.seconds(delay, "Defer's delay")


class NotUnderstood(Exception):
    """Sooner's own: this code cannot take the call, so the job must wait for other code."""
