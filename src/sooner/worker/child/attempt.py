"""One run of one job: calling its task, and deciding what its end means."""

import asyncio
import os
import sys
import traceback as tracebacks
from contextlib import suppress
from threading import get_ident
from time import monotonic
from types import CoroutineType
from typing import Any, Literal, NoReturn

from sooner.client.context import CurrentJob, Verdict
from sooner.client.control_flow import GiveUp, NotUnderstood, failure_of, unwrapped
from sooner.client.job import running
from sooner.client.options import TaskConfig
from sooner.client.retries import decide, retry_delay
from sooner.client.task import Task
from sooner.codec.codecs import unwrap
from sooner.core import metadata
from sooner.core.attempts import Claim, Ending, Failure, Outcome
from sooner.core.kinds import Kind
from sooner.flows.host import Host
from sooner.flows.run import Runner
from sooner.support.threads import in_thread
from sooner.worker.child import middleware

StopReason = Literal["timeout", "cancelled"]


def stopped(
    claim: Claim,
    config: TaskConfig,
    reason: StopReason,
    start: float,
    end: float,
    traceback: str = "",
) -> Outcome:
    """The outcome of a run that its worker has stopped."""
    if reason == "cancelled":
        return Outcome(claim.seq, claim.token, "cancelled", start, end)
    error = Failure("Timeout", f"stopped after its timeout of {config.timeout:g} s", traceback)
    retry_in = retry_delay(config, claim.failures)
    return Outcome(claim.seq, claim.token, "timeout", start, end, None, error.to_json(), retry_in)


def _awaited(work: object, host: Host, loop: asyncio.AbstractEventLoop | None) -> object:
    """A sync task returns a coroutine if it is an `async def` behind a sync decorator."""
    if type(work) is not CoroutineType:
        return work
    host.coroutine = work
    return asyncio.run_coroutine_threadsafe(work, loop).result() if loop else asyncio.run(work)


def _exit_fork(error: BaseException | None) -> NoReturn:
    """End a forked copy that has left its task, as a script would. Only the original reports."""
    status = error.code if isinstance(error, SystemExit) else error
    with suppress(Exception):
        if isinstance(status, BaseException):
            tracebacks.print_exception(status)
        elif not isinstance(status, int | None):
            print(status, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status & 0xFF if isinstance(status, int) else int(status is not None))


class _Unusable(GiveUp):
    """A result that another attempt would not make any better."""


class Attempt:
    """Call `run` or `arun` in a context of its own. Neither raises, whatever the task does."""

    __slots__ = ("claim", "job", "offset", "predicted", "start", "stop", "task")

    def __init__(
        self,
        task: Task[..., Any],
        kind: Kind,
        claim: Claim,
        predicted: float | None,
        offset: float,
        runner: Runner | None = None,
    ) -> None:
        self.task = task
        self.claim = claim
        self.predicted = predicted
        self.offset = offset  # from the monotonic clock to the store's
        left = max(0, task.config.retries - claim.failures)
        self.job = CurrentJob(
            claim.id,
            claim.attempt,
            task.producer.backend,
            claim.enqueued_at,
            left,
            kind,
            metadata.decode(claim.meta),
            Host(task.producer, claim, task.config.retries, offset, runner, task.config.killable),
            task.read_arguments,
        )
        self.stop: StopReason | None = None
        self.start = 0.0

    def run(self, loop: asyncio.AbstractEventLoop | None = None) -> Outcome:
        """`loop` is the one on which async tasks run, if that is on another thread."""
        job, host = self.job, self.job.host
        try:
            args, kwargs = self._begin(get_ident())
            if self.claim.flow:
                host.open(job).load()
            if hooks := job.backend.hooks.middleware:
                with middleware.enter(hooks, job, self.judge, loop):
                    value = job.result = _awaited(self.task.function(*args, **kwargs), host, loop)
            else:
                value = _awaited(self.task.function(*args, **kwargs), host, loop)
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
            if hooks := job.backend.hooks.middleware:
                async with await middleware.aenter(hooks, job, self.judge):
                    host.coroutine = self.task.function(*args, **kwargs)
                    value = job.result = await host.coroutine
            else:
                host.coroutine = self.task.function(*args, **kwargs)
                value = await host.coroutine
            outcome = self._succeeded(value)
        except BaseException as error:
            outcome = self.failed(error)
            return await host.flow.aconclude(outcome, error) if host.flow else outcome
        return await host.flow.aconclude(outcome, None) if host.flow else outcome

    def judge(self, error: BaseException | None) -> Verdict:
        """Say what would become of the job, if the attempt ended with this error or with none."""
        error = self.job.host.verdict(error)
        if error is None:
            return "succeeded"
        if self.stop:
            return self.stop
        if isinstance(unwrapped(error), NotUnderstood):
            return "deferred"
        ending, retry_in = decide(error, self.task.config, self.claim.failures)
        if ending == "cancelled":
            return ending
        return "deferred" if ending != "failed" else "failed" if retry_in is None else "retry"

    def failed(self, error: BaseException) -> Outcome:
        if self.job.host.forked:
            _exit_fork(error)
        config, claim = self.task.config, self.claim
        self.start = self.start or monotonic()
        if error.__traceback__ and not isinstance(error, _Unusable):
            error.with_traceback(error.__traceback__.tb_next)  # begin at the task's own frame
        if self.stop:
            return stopped(claim, config, self.stop, *self._times(), Failure.of(error).traceback)
        if self.job.host.halted:  # its flow knows how the run has ended
            return self._outcome("interrupted", None, None, 0.0)
        if isinstance(error, NotUnderstood):
            refusal = Failure("NotUnderstood", Failure.of(error).message).to_json()
            return self._outcome("unstarted", None, refusal, 0.0)
        ending, retry_in = decide(error, config, claim.failures)
        if ending == "deferred":
            return self._outcome(ending, None, None, retry_in)
        error = unwrapped(error)
        failure = Failure(*error.args) if isinstance(error, _Unusable) else failure_of(error)
        return self._outcome(ending, None, failure.to_json(), retry_in)

    def _begin(self, main: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        host = self.job.host
        self.start = host.began = monotonic()
        host.main = main
        running.set(self.job)
        try:
            return self.task.codec.decode(self.claim.payload)
        except Exception as error:
            raise NotUnderstood(error) from None

    def _succeeded(self, value: object) -> Outcome:
        if self.job.host.forked:
            _exit_fork(None)
        if value is None:
            return self._outcome("succeeded", None, None, None)
        try:
            result, change = self.task.codec.encode_result(value)
            text = result.decode()
        except Exception as error:
            raise _Unusable("InvalidResult", f"its result cannot be encoded: {error}") from None
        most = self.job.backend.max_payload
        if len(result) > most and (size := len(unwrap(result)[0])) > most:
            cause = f"its result takes {size:,} bytes, and the limit is {most:,}"
            raise _Unusable("InvalidResult", cause)
        # The work is done, so the job has succeeded. But nobody may be given a wrong value.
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
