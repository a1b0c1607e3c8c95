"""Every exception that Sooner raises."""


class SoonerError(Exception):
    """The base of Sooner's errors. The message names the thing, the cause and the way out."""


class InvalidInput(SoonerError, ValueError):
    """A value, option or file that Sooner cannot accept. Nothing was stored."""


class InvalidArguments(InvalidInput, TypeError):
    """A job's arguments do not fit its task, or would not arrive as they were sent."""


class IdConflict(InvalidInput):
    """The id belongs to a job with another task or other arguments."""


class QueueFull(SoonerError):
    """The queue has reached its cap."""


class JobNotFound(SoonerError, LookupError):
    """No job has this id: it never existed, or it was pruned."""

    @classmethod
    def of(cls, job_id: str) -> "JobNotFound":
        return cls(f"there is no job {job_id!r}: it never existed, or it was pruned")


class StoreError(SoonerError):
    """The store cannot be used as it is: a wrong URL, a foreign file or a newer schema."""


class StoreUnavailable(StoreError):
    """The store is away, locked or full. The call may have taken effect; retry with an `id`."""


class StoreFull(StoreUnavailable):
    """The store's disk has no room for the call."""


class ServerFull(StoreUnavailable):
    """The store's server takes no more connections. Nothing was stored."""


class StoreLost(StoreError):
    """The store was deleted, replaced or upgraded under this process, which has to start again."""


class Deadlock(StoreUnavailable):
    """The store rolled a transaction back, as it and another were waiting for each other."""


class JobError(SoonerError):
    """A job ended without a result."""

    joined = False  # True if `sooner.join` raised it; the joining job is then not retried


class JobFailed(JobError):
    """The job's last attempt raised `error_type`, with `traceback`, on its worker."""

    def __init__(self, message: str, error_type: str = "", traceback: str = "") -> None:
        super().__init__(message)
        self.error_type = error_type
        self.traceback = traceback


class JobCancelled(JobError):
    """The job was cancelled, by a caller or because a job that it depends on did not succeed."""


class JobExpired(JobError):
    """The job did not start in time."""
