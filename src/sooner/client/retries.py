"""What an exception means for its job: how the attempt ends, and what retry it asks for."""

import logging

from sooner.client.control_flow import Defer, GiveUp, NotUnderstood, Retry, Suspended, unwrapped
from sooner.core.attempts import Ending, Failure, Key, Outcome, RetryPolicy, StopReason
from sooner.core.options import TaskConfig
from sooner.errors import JobError

MAX_BACKOFF = 3600.0


def retry_policy(config: TaskConfig, delay: float | None = None) -> RetryPolicy:
    cap = max(MAX_BACKOFF, config.backoff) if config.max_backoff is None else config.max_backoff
    return RetryPolicy(config.retries, config.backoff, cap, delay)


def classify(
    error: BaseException, config: TaskConfig
) -> tuple[Ending, float | None, RetryPolicy | None]:
    """For an attempt that raised, return how it ended, the delay to a rerun, and a retry policy."""
    error = unwrapped(error)
    if isinstance(error, Suspended):
        return error.ending, error.retry_in, None
    if isinstance(error, NotUnderstood):
        return "unstarted", 0.0, None
    if isinstance(error, Defer) and hasattr(error, "seconds"):  # A subclass may not set it.
        return "deferred", error.seconds, None
    final = isinstance(error, GiveUp) or (isinstance(error, JobError) and error.joined)
    if final or not _worth_a_retry(error, config):
        return "failed", None, None
    return "failed", 0.0, retry_policy(config, error.seconds if isinstance(error, Retry) else None)


def stopped(
    key: Key, config: TaskConfig, reason: StopReason, start: float, end: float, traceback: str = ""
) -> Outcome:
    """Return the outcome of a run that its worker has stopped."""
    if reason == "cancelled":
        return Outcome(*key, "cancelled", start, end)
    error = Failure("Timeout", f"stopped after its timeout of {config.timeout:g} s", traceback)
    return Outcome(*key, "timeout", start, end, None, error.to_json(), 0.0, retry_policy(config))


def decide(error: BaseException, config: TaskConfig, failures: int) -> tuple[Ending, float | None]:
    """Return how an attempt that raised ends, and the seconds until its retry (None for never).

    `failures` counts earlier failures. Middleware and Django's signals use this to predict what the
    store will decide, and steps use it for their own retries.
    """
    ending, retry_in, policy = classify(error, config)
    return ending, policy.retry_in(failures) if policy else retry_in


def _worth_a_retry(error: BaseException, config: TaskConfig) -> bool:
    """Ask the task's `retry_on`. A group of exceptions is retried if each of them would be."""
    try:
        if config.retry_on is None or isinstance(error, Retry) or config.retry_on(error):
            return True
    except BaseException:  # A bug in `retry_on` must not fail the job for good.
        logging.getLogger("sooner").exception("retry_on= raised, so the job will be retried")
        return True
    return isinstance(error, BaseExceptionGroup) and all(
        _worth_a_retry(each, config) for each in error.exceptions
    )
