"""One run of one job: calling its task, and describing how that ended."""

import asyncio
import os
import sys
import traceback as tracebacks
from collections.abc import Coroutine
from contextlib import nullcontext, suppress
from threading import get_ident
from time import monotonic
from types import CoroutineType
from typing import Any, NoReturn

from sooner.client.context import CurrentJob, Verdict
from sooner.client.control_flow import GiveUp, NotUnderstood, failure_of, unwrapped
from sooner.client.job import running
from sooner.client.retries import classify, decide, stopped
from sooner.client.task import Task
from sooner.codec import secrets
from sooner.codec.codecs import Altered
from sooner.core import metadata
from sooner.core.attempts import Claim, Failure, Outcome, StopReason
from sooner.core.kinds import Kind
from sooner.flows.host import Host
from sooner.flows.run import Runner
from sooner.scheduling.planner import TINY
from sooner.support.threads import in_thread
from sooner.worker.child import middleware

_NO_MIDDLEWARE = nullcontext()  # Entering this costs a tiny job less than an empty stack would.


class InvalidResult(GiveUp):
    """The task returned what cannot be stored, and another attempt would do no better."""


class Attempt:
    """Call `run` or `arun` in a fresh `contextvars` context. Neither raises the task's errors."""

    __slots__ = ("_start", "claim", "is_tiny", "job", "predicted", "stop_reason", "task")

    def __init__(
        self,
        task: Task[..., Any],
        kind: Kind,
        claim: Claim,
        predicted: float | None,
        offset: float,
        runner: Runner | None = None,
    ) -> None:
        """Add `offset` to a time on the monotonic clock to get the time on the store's clock."""
        self.task = task
        self.claim = claim
        self.predicted = predicted
        # A tiny job's CPU time is not measured, as reading that clock would add much to its cost.
        self.is_tiny = predicted is not None and predicted < TINY
        self.job = CurrentJob(
            claim.id,
            claim.attempt,
            task.producer.backend,
            claim.enqueued_at,
            max(0, task.config.retries - claim.failures),
            kind,
            metadata.decode(claim.meta),
            Host(task.producer, claim, task.config.retries, offset, runner, task.config.killable),
            task.codec.arguments,
        )
        self.stop_reason: StopReason | None = None
        self._start = 0.0

    def run(self, loop: asyncio.AbstractEventLoop | None = None) -> Outcome:
        """Run a sync task. Any async middleware or coroutine runs on `loop`, in another thread."""
        job, host = self.job, self.job.host
        try:
            args, kwargs = self._begin(get_ident())
            if self.claim.flow:
                host.open(job).load()
            hooks = job.backend.hooks.middleware
            with middleware.enter(job, self._announce, loop) if hooks else _NO_MIDDLEWARE:
                value = self.task.function(*args, **kwargs)
                if type(value) is CoroutineType:  # The task is an `async def` in a sync decorator.
                    host.coroutine = value
                    value = run_on(loop, value)
                job.result = value
            outcome = self._succeeded(value)
        except BaseException as error:
            outcome = self.failed(error)
            return host.flow.conclude(outcome, error) if host.flow else outcome
        return host.flow.conclude(outcome, None) if host.flow else outcome

    async def arun(self) -> Outcome:
        job, host = self.job, self.job.host
        try:
            args, kwargs = self._begin(asyncio.current_task())
            if self.claim.flow:
                await in_thread(host.open(job).load)
            hooks = job.backend.hooks.middleware
            async with await middleware.aenter(job, self._announce) if hooks else _NO_MIDDLEWARE:
                host.coroutine = self.task.function(*args, **kwargs)
                value = job.result = await host.coroutine
            outcome = self._succeeded(value)
        except BaseException as error:
            outcome = self.failed(error)
            return await host.flow.aconclude(outcome, error) if host.flow else outcome
        return await host.flow.aconclude(outcome, None) if host.flow else outcome

    def stop(self, reason: StopReason) -> None:
        """Tell the task to stop, and let it begin no more steps. Any thread may call this."""
        self.stop_reason, self.job.cancelled = reason, True
        if self.job.host.is_flow:
            self.job.host.stop(self.job)

    def cancel_flow(self) -> None:
        """Raise a cancellation in a flow, which may still run clean-up steps. Thread-safe."""
        self.job.cancelled = True
        self.job.host.cancel(self.job)

    def failed(self, error: BaseException) -> Outcome:
        """Return the outcome of a run that raised. The store decides whether it is retried."""
        if self.job.host.forked:
            _exit_fork(error)
        config, key = self.task.config, self.claim.key
        self._start = self._start or monotonic()  # An async job can be cancelled before it begins.
        times = self._times()
        if error.__traceback__:
            error.with_traceback(error.__traceback__.tb_next)  # Leave Sooner's own frame out.
        if self.stop_reason:
            return stopped(key, config, self.stop_reason, *times, Failure.of(error).traceback)
        if self.job.host.halted:  # Sooner stopped the flow, and fills in the reason later.
            return Outcome(*key, "interrupted", *times, retry_in=0.0, predicted=self.predicted)
        ending, retry_in, policy = classify(error, config)
        text = None if ending == "deferred" else _describe(unwrapped(error)).to_json()
        return Outcome(*key, ending, *times, None, text, retry_in, policy, self.predicted)

    def _announce(self, error: BaseException | None) -> None:
        """Set `job.outcome` for middleware, as if the attempt ended with this error or none."""
        verdict: Verdict = "succeeded"
        if (error := self.job.host.verdict(error)) is not None:
            ending, retry_in = decide(error, self.task.config, self.claim.failures)
            if ending == "failed":
                verdict = "failed" if retry_in is None else "retry"
            else:
                verdict = "cancelled" if ending == "cancelled" else "deferred"
            verdict = self.stop_reason or verdict
        self.job.outcome = verdict

    def _begin(self, main: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        host = self.job.host
        self._start = host.began = monotonic()
        host.main = main
        running.set(self.job)
        if secrets.seen.get() is None:  # The jobs of a batch share this.
            secrets.seen.set({})
        try:
            return self.task.codec.decode(self.claim.payload)
        except Exception as error:
            raise NotUnderstood(error) from None

    def _succeeded(self, value: object) -> Outcome:
        if self.job.host.forked:
            _exit_fork(None)
        text, note = (None, None) if value is None else self._encode(value)
        claim, (start, end) = self.claim, self._times()
        return Outcome(
            claim.seq, claim.token, "succeeded", start, end, text, note, None, None, self.predicted
        )

    def _encode(self, value: object) -> tuple[str, str | None]:
        """Return the result as JSON, and an error to store with it if decoding would change it.

        The job still succeeds, as its work is done, but `result()` raises the error to its caller.
        """
        codec, most = self.task.codec.result, self.job.backend.max_payload
        try:
            return codec.encode(value, "its result", most, strict=False).decode(), None
        except Altered as error:
            return error.text.decode(), Failure("InvalidResult", str(error)).to_json()
        except Exception as error:
            raise InvalidResult(str(error)) from None

    def _times(self) -> tuple[float, float]:
        """Return when the run began and ended, on the store's clock."""
        start = max(self._start + self.job.host.offset, self.claim.ready_at)
        return start, start + (monotonic() - self._start)


def _describe(error: BaseException) -> Failure:
    """Describe an error. Sooner's own argument and result errors get no traceback."""
    if isinstance(error, NotUnderstood) and isinstance(error.__context__, secrets.MissingKey):
        return Failure("MissingKey", str(error))
    if isinstance(error, NotUnderstood | InvalidResult):
        return Failure(type(error).__name__, Failure.of(error).message)
    return failure_of(error)


def run_on(loop: asyncio.AbstractEventLoop | None, work: Coroutine[Any, Any, object]) -> object:
    return asyncio.run_coroutine_threadsafe(work, loop).result() if loop else asyncio.run(work)


def _exit_fork(error: BaseException | None) -> NoReturn:
    """Exit a process that the task forked, as a script would. Only the original reports the job."""
    status = error.code if isinstance(error, SystemExit) else error
    with suppress(Exception):
        if isinstance(status, BaseException):
            tracebacks.print_exception(status)
        elif not isinstance(status, int | None):
            print(status, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status & 0xFF if isinstance(status, int) else int(status is not None))
