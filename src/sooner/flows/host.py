"""What passes between one run of a job and whoever runs it: a worker, or a test."""

import math
import os
import threading
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct, field

from sooner.client.codec import encode_message
from sooner.client.context import CurrentJob
from sooner.client.control_flow import Suspended
from sooner.client.producer import Producer
from sooner.client.task import Enqueuer
from sooner.store.records import Claim

if TYPE_CHECKING:
    from asyncio import Task
    from concurrent.futures import Future

    from sooner.flows.flow import Flow

CLEANUP_SECONDS = 60.0  # for which a cancelled flow may go on running steps
PATIENCE_SECONDS = 30.0  # for which a flow's other branches wait for one that is outside its steps

_forks = 0  # that this process descends from; cheaper to compare for each job than its pid


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


class Runner(Protocol):
    """The worker's side. A flow calls these from any thread, and none of them may block."""

    def stepping(self, host: "Host") -> None:
        """The run is about to begin its first new step, so it can be asked to give way."""

    def advanced(self, host: "Host") -> None:
        """The run has stored its first new step, which gives the job all its retries back."""

    def pause(self, host: "Host") -> "Future[None]":
        """Lend the job's slot to others. The future is done once the job may go on."""


class Host(Struct):
    """Every job has one. Its flow is made at the first step, so other jobs pay nothing more."""

    producer: Producer
    claim: Claim
    retries: int  # the task's
    offset: float  # from the monotonic clock to the store's
    runner: Runner | None = None
    began: float = 0.0
    main: "Task[Any] | int | None" = None  # the task, or the thread, that calls the job's function
    coroutine: Coroutine[Any, Any, Any] | None = None  # of an async job's function
    slot_wanted: bool = False  # by much shorter work
    leave_by: float = math.inf  # when a stopping worker's grace ends, on the monotonic clock
    resume_every_step: bool = False  # for tests, as is the next
    fast_forward: bool = False
    flow: "Flow | None" = None
    forks: int = field(default_factory=lambda: _forks)

    @property
    def forked(self) -> bool:
        """Whether this is a copy, in a process that the job has forked."""
        return self.forks != _forks

    @property
    def is_flow(self) -> bool:
        return self.claim.is_flow or (self.flow is not None and self.flow.has_calls)

    @property
    def halted(self) -> Suspended | None:
        """Why the run is ending, whatever exception its task has made of that."""
        return self.flow.halted if self.flow else None

    def verdict(self, error: BaseException | None) -> BaseException | None:
        """Return what to judge the run by, if its task ends with this error or with none."""
        return (self.flow and self.flow.verdict(error)) or error

    def report(self, job: CurrentJob, fraction: float, message: str) -> None:
        self.open(job).reporter.report(fraction, message)

    def emit(self, job: CurrentJob, value: object) -> None:
        self.open(job).emit(encode_message("an event", value, job.backend.max_payload))

    def cancel(self, job: CurrentJob) -> None:
        """Raise a cancel in the flow, which may then clean up. Any thread may call this."""
        self.open(job).cancel()

    def stop(self, job: CurrentJob) -> None:
        """Let no further step begin. Any thread may call this."""
        self.open(job).stop()

    def open(self, job: CurrentJob) -> "Flow":
        if self.flow is None:
            from sooner.flows.flow import Flow

            with _opening:
                self.flow = self.flow or Flow(job, self)
        return self.flow

    def call(self, child: Enqueuer[..., Any], args: Any, kwargs: Any, *, is_async: bool) -> Any:
        from sooner.flows.children import call

        return call(child, args, kwargs, is_async=is_async)


_opening = threading.Lock()
