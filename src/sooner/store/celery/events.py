"""What Celery's processes report of a task, and how their reports merge into one history.

Each process sees a part of a task's life. Its events reach the store late and in any order.
"""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sooner.core.attempts import Ending, Failure
from sooner.core.kinds import Kind

CELERY = "celery"  # The value of `job.external` and `worker_session.system` for Celery's rows.
PREFIX = f"{CELERY}:"  # It keeps Celery's ids, task names and policies apart from Sooner's own.
MAX_ATTEMPTS = 100  # No more are kept for a job, since a task may poll by retrying for ever.
UNSEEN = Failure("Unseen", "no end was recorded: it was purged, or its process died").to_json()
_SAME_TIME = 1e-5  # Times this close are equal, since a database may round the last digit.

DeliveryEnding = Ending | Literal["expired"]


class TaskDelivery(Struct, frozen=True, gc=False):
    """One delivery of a message, as far as it was seen. `ready_at` identifies the message."""

    ready_at: float
    started_at: float | None = None
    finished_at: float | None = None
    worker: int | None = None
    ending: DeliveryEnding | None = None
    error: str | None = None

    def is_same(self, other: "TaskDelivery") -> bool:
        """Whether two reports are of one delivery.

        A Celery worker and its child process report slightly different times, so test for overlap.
        """
        if abs(self.ready_at - other.ready_at) > _SAME_TIME:
            return False
        if self.started_at is None or other.started_at is None:
            return True
        ends = (self.finished_at or self.started_at, other.finished_at or other.started_at)
        overlap = max(self.started_at, other.started_at) <= min(ends) + _SAME_TIME
        return overlap and self.worker == other.worker

    @property
    def progress(self) -> tuple[bool, bool, bool]:
        """Rank reports of one delivery: an observed end, then a start, then an end only assumed."""
        ended = self.ending is not None
        presumed = self.error == UNSEEN or self.ending == "expired"
        return ended and not presumed, self.started_at is not None, ended


class TaskEvent(Struct, gc=False):
    """A task was sent, started or ended."""

    id: str
    kind: Kind
    sent_at: float
    delivery: TaskDelivery
    size: float | None = None
    predicted: float | None = None  # Its estimated run time, if that raised its priority.
    expires_at: float | None = None
    payload: str = "{}"


def merged(deliveries: Sequence[TaskDelivery], new: TaskDelivery) -> list[TaskDelivery]:
    """Add a report to a job's deliveries. An earlier run with no reported end is marked lost."""
    known = list(deliveries)
    for at in reversed(range(len(known))):
        if known[at].is_same(new):
            known[at] = max(known[at], new, key=lambda each: each.progress)
            break
    else:
        known.append(new)
    known.sort(key=lambda each: (round(each.ready_at, 4), each.started_at or math.inf))
    if known[-1].ending == "interrupted":  # The message went back to the broker, to wait again.
        known.append(TaskDelivery(known[-1].ready_at))
    earlier = [
        run if run.ending else replace(run, finished_at=run.started_at, ending="lost", error=UNSEEN)
        for run in known[:-1]
        if run.started_at is not None
    ]
    return [*earlier[1 - MAX_ATTEMPTS :], known[-1]]
