"""What a task can know about the job that it is running."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from sooner.client.job import Job, running
from sooner.client.threads import in_thread
from sooner.errors import SoonerError

if TYPE_CHECKING:
    from sooner.client.app import App


class CurrentJob(Struct, eq=False, gc=False):
    id: str
    attempt: int  # from 1; every run counts, a deferred or an interrupted one too
    app: "App"
    enqueued_at: float  # seconds since the epoch
    retries_left: int  # at 0, a failure of this attempt is final
    cancelled: bool = False  # set when the job should stop; a long sync task should look

    def parents(self) -> list[Job[Any]]:
        """Return the jobs that this one ran `after`, in order. Their results need no waiting."""
        return [Job.of(self.app, record) for record in self.app.store.jobs.parents(self.id)]

    async def aparents(self) -> list[Job[Any]]:
        return await in_thread(self.parents)

    def __repr__(self) -> str:
        return f"<CurrentJob {self.id} attempt {self.attempt}>"


def current_job() -> CurrentJob:
    """Return the job that this task is running."""
    try:
        return running.get()
    except LookupError:
        raise SoonerError("there is no current job: the task was not called by a worker") from None
