"""The exceptions that a task raises to steer its own job."""

from msgspec.structs import replace

from sooner.core import checks
from sooner.core.attempts import Ending, Failure


class ControlFlow(BaseException):
    """Tells the worker what to do with the job. Middleware can replace it only with another."""


class GiveUp(ControlFlow, Exception):
    """Fail the job at once, whatever retries it has left."""

    __module__ = "sooner"  # A job's `error.type` then reads "sooner.GiveUp".


class Defer(ControlFlow, Exception):
    """Run the job again after `delay`, without spending a retry."""

    def __init__(self, delay: checks.Seconds) -> None:
        super().__init__(delay)
        self.seconds = checks.seconds(delay, "Defer's delay")


class Retry(ControlFlow, Exception):
    """Run the job again after `delay`, and spend a retry. With none left, the job fails.

    `delay` may be the text of a Retry-After header. With none, or one that cannot be read, the
    task's backoff applies. The job's error is the one that this was raised from, if any.
    """

    __module__ = "sooner"
    seconds: float | None = None

    def __init__(self, delay: checks.RetryAfter = None) -> None:
        super().__init__(*[] if delay is None else [delay])
        self.seconds = checks.retry_after(delay)


class NotUnderstood(ControlFlow, Exception):
    """The stored arguments do not fit the task. The job waits for a worker with other code."""


def unwrapped(error: BaseException) -> BaseException:
    """Unwrap an exception group that holds only `ControlFlow`, as a TaskGroup may raise.

    If there are several, a `GiveUp` wins, and then a `Retry`. Any other error is returned as it is.
    """
    if isinstance(error, BaseExceptionGroup) and error.split(ControlFlow)[1] is None:
        return unwrapped((error.subgroup(GiveUp) or error.subgroup(Retry) or error).exceptions[0])
    return error


def cause_of(error: BaseException) -> BaseException:
    """For a `Retry`, return the error that it was raised from, if any. Else return `error`."""
    if not isinstance(error, Retry):
        return error
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    return cause if isinstance(cause, Exception) else error


def failure_of(error: BaseException) -> Failure:
    """Describe an error. A `Retry` takes its cause's type and message, but keeps its traceback."""
    failure, cause = Failure.of(error), cause_of(error)
    return failure if cause is error else replace(Failure.of(cause), traceback=failure.traceback)


class Suspended(ControlFlow):
    """Sooner raises this to unwind a task at a step or a wait. If caught, later steps re-raise."""

    def __init__(self, ending: Ending, failure: Failure | None = None) -> None:
        super().__init__(failure or ending)
        self.ending = ending
        self.failure = failure
        self.retry_in = None if failure and ending != "unstarted" else 0.0
