"""One run of one job: calling its task, and deciding what its end means."""

import asyncio
import random
from collections.abc import Coroutine
from time import monotonic
from types import CoroutineType
from typing import Any, Literal

from sooner.client.context import CurrentJob
from sooner.client.control_flow import Defer, GiveUp
from sooner.client.job import running
from sooner.client.options import TaskConfig
from sooner.client.task import Task
from sooner.client.values import encode
from sooner.store.records import Claim, Ending, Failure, Outcome

MAX_BACKOFF = 3600.0

StopReason = Literal["timeout", "cancelled"]

_jitter = random.Random()  # the global generator is the user's


def retry_delay(rules: TaskConfig, failures: int) -> float | None:
    """After `failures` earlier failures and this one: how long to wait, or None to give up."""
    if failures >= rules.retries:
        return None
    longest = min(rules.backoff * 2.0 ** min(failures, 64), max(MAX_BACKOFF, rules.backoff))
    return _jitter.uniform(longest / 2, longest)


def stopped(
    claim: Claim,
    rules: TaskConfig,
    reason: StopReason,
    start: float,
    end: float,
    traceback: str = "",
) -> Outcome:
    """The outcome of a run that its worker has stopped."""
    if reason == "cancelled":
        return Outcome(claim.seq, claim.token, "cancelled", start, end)
    error = Failure("Timeout", f"stopped after its timeout of {rules.timeout:g} s", traceback)
    retry_in = retry_delay(rules, claim.failures)
    return Outcome(claim.seq, claim.token, "timeout", start, end, None, error.to_json(), retry_in)


def _await(work: Coroutine[Any, Any, object], loop: asyncio.AbstractEventLoop | None) -> object:
    return asyncio.run_coroutine_threadsafe(work, loop).result() if loop else asyncio.run(work)


def _steering(error: BaseException) -> BaseException:
    """A TaskGroup wraps what its tasks raise. Look inside, if all that they did was to steer."""
    if isinstance(error, BaseExceptionGroup) and error.split((Defer, GiveUp))[1] is None:
        return _steering((error.subgroup(GiveUp) or error).exceptions[0])
    return error


class _Unusable(GiveUp):
    """Arguments or a result that another attempt would not make any better."""


class Attempt:
    """Call `run` or `arun` in a context of its own. Neither raises, whatever the task does."""

    __slots__ = ("claim", "hand_back_at", "job", "offset", "predicted", "start", "stop", "task")

    def __init__(
        self, task: Task[..., Any], claim: Claim, predicted: float | None, offset: float
    ) -> None:
        self.task = task
        self.claim = claim
        self.predicted = predicted
        self.offset = offset  # from the monotonic clock to the store's
        left = max(0, task.config.retries - claim.failures)
        self.job = CurrentJob(claim.id, claim.attempt, task.app, claim.enqueued_at, left)
        self.stop: StopReason | None = None
        self.start = self.hand_back_at = 0.0

    def run(self, loop: asyncio.AbstractEventLoop | None = None) -> Outcome:
        """`loop` is the one on which async tasks run, if that is on another thread."""
        try:
            args, kwargs = self._begin()
            value = self.task.function(*args, **kwargs)
            if type(value) is CoroutineType:  # an `async def` behind a sync decorator
                value = _await(value, loop)
            return self._succeeded(value)
        except BaseException as error:
            return self.failed(error)

    async def arun(self) -> Outcome:
        try:
            args, kwargs = self._begin()
            return self._succeeded(await self.task.function(*args, **kwargs))
        except BaseException as error:
            return self.failed(error)

    def failed(self, error: BaseException) -> Outcome:
        rules, claim = self.task.config, self.claim
        self.start = self.start or monotonic()
        if error.__traceback__ and not isinstance(error, _Unusable):
            error.with_traceback(error.__traceback__.tb_next)  # begin at the task's own frame
        if self.stop:
            return stopped(claim, rules, self.stop, *self._times(), Failure.of(error).traceback)
        error = _steering(error)
        if isinstance(error, Defer) and hasattr(error, "seconds"):  # a subclass may not set it
            return self._outcome("deferred", None, None, error.seconds)
        retry_in = None if isinstance(error, GiveUp) else retry_delay(rules, claim.failures)
        failure = Failure(*error.args) if isinstance(error, _Unusable) else Failure.of(error)
        return self._outcome("failed", None, failure.to_json(), retry_in)

    def _begin(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self.start = monotonic()
        running.set(self.job)
        try:
            return self.task.codec.decode(self.claim.payload)
        except Exception as error:
            cause = f"its stored arguments no longer fit {self.task.name}: {error}"
            raise _Unusable("InvalidArguments", cause) from None

    def _succeeded(self, value: object) -> Outcome:
        if value is None:
            return self._outcome("succeeded", None, None, None)
        try:
            result = encode(value)
            text = result.decode()
        except Exception as error:
            raise _Unusable("InvalidResult", f"its result cannot be encoded: {error}") from None
        if len(result) > (most := self.task.app.max_payload):
            cause = f"its result takes {len(result):,} bytes, and the limit is {most:,}"
            raise _Unusable("InvalidResult", cause)
        # The work is done, so the job has succeeded. But nobody may be given a wrong value.
        try:
            change = self.task.codec.result_change(value, result)
        except Exception as error:
            change = f" cannot be decoded again: {Failure.of(error)}"
        note = change and Failure("InvalidResult", f"its result{change}").to_json()
        return self._outcome("succeeded", text, note, None)

    def _outcome(
        self, ending: Ending, result: str | None, error: str | None, retry_in: float | None
    ) -> Outcome:
        claim = self.claim
        start, end = self._times()
        return Outcome(
            claim.seq, claim.token, ending, start, end, result, error, retry_in, self.predicted
        )

    def _times(self) -> tuple[float, float]:
        start = max(self.start + self.offset, self.claim.ready_at)
        return start, start + (monotonic() - self.start)
