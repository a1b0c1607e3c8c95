"""Whether an exception is worth another attempt, and after how long."""

import logging
import random

from sooner.client.control_flow import Defer, GiveUp, Retry, Suspended, unwrapped
from sooner.client.options import TaskConfig
from sooner.core.attempts import Ending
from sooner.errors import JobError
from sooner.support.backoff import doubled

MAX_BACKOFF = 3600.0

_jitter = random.Random()  # the global generator is the user's


def retry_delay(config: TaskConfig, failures: int) -> float | None:
    """After `failures` earlier failures and this one: how long to wait, or None to give up."""
    if failures >= config.retries:
        return None
    cap = max(MAX_BACKOFF, config.backoff) if config.max_backoff is None else config.max_backoff
    longest = doubled(config.backoff, failures, cap)
    return _jitter.uniform(longest / 2, longest)


def decide(error: BaseException, config: TaskConfig, failures: int) -> tuple[Ending, float | None]:
    """Say how an attempt that raised `error` ends, and in how long its job runs again, if ever.

    Workers, steps, HTTP consumers and Django's signals all go by this.
    """
    error = unwrapped(error)
    if isinstance(error, Suspended):
        return error.ending, None if error.failure else 0.0
    if isinstance(error, Defer) and hasattr(error, "seconds"):  # a subclass may not set it
        return "deferred", error.seconds
    final = isinstance(error, GiveUp) or (isinstance(error, JobError) and error.joined)
    if final or (backoff := retry_delay(config, failures)) is None:
        return "failed", None
    if isinstance(error, Retry):
        return "failed", backoff if error.seconds is None else error.seconds
    return "failed", backoff if _worth_a_retry(error, config) else None


def _worth_a_retry(error: BaseException, config: TaskConfig) -> bool:
    """A group of exceptions is worth one if each of them is."""
    try:
        if config.retry_on is None or isinstance(error, Retry) or config.retry_on(error):
            return True
    except BaseException:  # a bug in it must not fail the job for good
        logging.getLogger("sooner").exception("retry_on= raised, so the job will be retried")
        return True
    return isinstance(error, BaseExceptionGroup) and all(
        _worth_a_retry(each, config) for each in error.exceptions
    )
