"""What a task can know about the job that it is running."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from sooner.client.backend import Backend
from sooner.client.control_flow import ControlFlow
from sooner.client.job import Job, running
from sooner.core.attempts import Outcome
from sooner.core.kinds import Kind
from sooner.errors import SoonerError
from sooner.support.threads import in_thread

Verdict = Literal["succeeded", "retry", "failed", "deferred", "timeout", "cancelled"]


class CurrentJob(Struct, eq=False):
    id: str
    attempt: int  # It starts at 1, and counts every run, even a deferred or an interrupted one.
    backend: Backend
    enqueued_at: float  # It is in seconds since the epoch.
    retries_left: int  # If this is 0, a failure of this attempt is final.
    kind: Kind
    meta: dict[str, Any]  # Each job that this one enqueues inherits a copy.
    host: Any  # A `sooner.flows.host.Host`, which this lower layer cannot import.
    read_arguments: Callable[[str], dict[str, Any]]  # It decodes the job's stored arguments.
    cancelled: bool = False  # It is set when the job should stop. A long sync task should check.
    outcome: Verdict | None = None  # Middleware reads this after its `yield`.
    result: Any = None  # What the task returned, also for middleware after its `yield`.
    batch: "Sequence[CurrentJob]" = ()  # In a batched task, the jobs of this call, in order.

    @property
    def arguments(self) -> dict[str, Any]:
        """The task's arguments by name, with its defaults. Each read decodes a new copy."""
        return self.read_arguments(self.host.claim.payload)

    @property
    def task(self) -> str:
        return self.kind.task

    @property
    def queue(self) -> str:
        return self.kind.queue

    @property
    def priority(self) -> int:
        return self.kind.priority

    @property
    def tenant(self) -> str | None:
        return self.kind.tenant or None

    def parents(self) -> list[Job[Any]]:
        """Return the jobs that this one ran `after`, in order. They have all ended."""
        records = self.backend.store.jobs.parents(self.id)
        return [Job.of(self.backend, record) for record in records]

    async def aparents(self) -> list[Job[Any]]:
        return await in_thread(self.parents)

    def report(self, fraction: float, message: str = "") -> None:
        """Say how far the job has got, from 0 to 1. This does no I/O, so call it at any rate."""
        self.host.report(self, fraction, message)

    def emit(self, value: object) -> None:
        """Send a value to readers of the job's `stream()`. A resumed flow does not resend it."""
        self.host.emit(self, value)

    def __repr__(self) -> str:
        return f"<CurrentJob {self.id} attempt {self.attempt}>"


class KilledAttempt(NamedTuple):
    """An attempt that ended with its process, so that its middleware could not report it."""

    job: CurrentJob
    outcome: Outcome


def current_job() -> CurrentJob:
    """Return the job that this task is running."""
    try:
        job: CurrentJob = running.get()
    except LookupError:
        raise SoonerError("there is no current job: the task was not called by a worker") from None
    return job


def is_error(job: CurrentJob, error: BaseException) -> bool:
    """Say whether a tracing span should be marked as failed. A `Retry` or `Defer` is no failure."""
    unasked_retry = job.outcome == "retry" and not isinstance(error, ControlFlow)
    return unasked_retry or job.outcome in ("failed", "timeout")


def job_for(call: str) -> CurrentJob:
    """Return the current job. With none, the error names `call`, the function that needed it."""
    job: CurrentJob | None = running.get(None)
    if job is None:
        raise SoonerError(
            f"{call}() suspends a job, and there is none here: enqueue the task,"
            " and in a test run it with sooner.testing.run_jobs"
        )
    return job
