"""Translating between Sooner's jobs and Django's calls, results and errors."""

from __future__ import annotations

import builtins
import dataclasses
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, ParamSpec, TypedDict, TypeVar

import msgspec
from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils.json import normalize_json

from sooner.core.attempts import Failure
from sooner.core.records import JobRecord
from sooner.errors import InvalidArguments
from sooner.store import Store

P = ParamSpec("P")
R = TypeVar("R")

_STATUSES = {
    **dict.fromkeys(("scheduled", "blocked", "ready"), TaskResultStatus.READY),
    "running": TaskResultStatus.RUNNING,
    "succeeded": TaskResultStatus.SUCCESSFUL,
    **dict.fromkeys(("failed", "cancelled", "expired"), TaskResultStatus.FAILED),
}
# Each error must name a class that Django can import, even these, for which nothing was raised.
_EXCEPTION_CLASSES = {
    "Timeout": "builtins.TimeoutError",
    "Cancelled": "sooner.errors.JobCancelled",
    "Expired": "sooner.errors.JobExpired",
}
_to_json = json.JSONEncoder(allow_nan=False).encode


class Call(TypedDict, total=False):
    """The payload of a Django task's job. A cron job's payload has none of these keys."""

    args: list[Any]
    kwargs: dict[str, Any]
    priority: int
    queue: str
    run_after: str


def call_of(task: Task[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    try:
        plain_args, plain_kwargs = as_json((args, kwargs))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArguments(
            f"cannot enqueue {task.module_path}: its arguments must be JSON values: {error}"
        ) from None
    queue = str.__str__(task.queue_name)  # it may be a member of a TextChoices
    call = Call(args=plain_args, kwargs=plain_kwargs, priority=int(task.priority), queue=queue)
    if task.run_after:
        call["run_after"] = task.run_after.isoformat()
    return call


def as_json(value: object) -> Any:
    """Return a value as it would come back from JSON, with a list for a tuple, as Django asks."""
    return json.loads(_to_json(normalize_json(value)))


def moment(timestamp: float | None) -> datetime | None:
    if timestamp is None:
        return None
    return datetime.fromtimestamp(timestamp, UTC if settings.USE_TZ else None)


def update(frozen: Task[..., Any] | TaskResult[..., Any], **fields: object) -> None:
    """Set fields of one of Django's frozen dataclasses, as it expects a backend to do."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)


def as_enqueued(declared: Task[P, R], backend: str, call: Call, priority: int) -> Task[P, R]:
    """Return a copy of the task with the options that this call was enqueued with.

    `Task.using` would not do, as it refuses a queue that has since been taken out of QUEUES.
    """
    run_after = call.get("run_after")
    changes = {
        "backend": backend,
        "priority": priority,
        "queue_name": call.get("queue", declared.queue_name),
        "run_after": datetime.fromisoformat(run_after) if run_after else None,
    }
    if all(getattr(declared, name) == value for name, value in changes.items()):
        return declared
    task = object.__new__(type(declared))
    update(task, **{f.name: getattr(declared, f.name) for f in dataclasses.fields(task)} | changes)
    return task


def new_result(task: Task[P, R], id: str, call: Call, enqueued_at: float) -> TaskResult[P, R]:
    return TaskResult(
        task=task,
        id=id,
        status=TaskResultStatus.READY,
        enqueued_at=moment(enqueued_at),
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=call.get("args", []),
        kwargs=call.get("kwargs", {}),
        backend=task.backend,
        errors=[],
        worker_ids=[],
    )


def stored_result(
    store: Store, job: JobRecord, declared: Task[..., Any], backend: str
) -> TaskResult[..., Any]:
    call: Call = msgspec.json.decode(job.arguments)
    task = as_enqueued(declared, backend, call, job.priority)
    result = new_result(task, job.id, call, job.enqueued_at)
    # Ignore attempts that ended after `job` was read, so that the result is consistent.
    settled = job.attempt - (job.started_at is not None)
    earlier = [a for a in store.jobs.attempts(job.id) if a.number <= settled] if settled > 0 else []
    workers = store.jobs.workers(job.id) if job.attempt else {}
    starts = [attempt.started_at for attempt in earlier]
    starts += [] if job.started_at is None else [job.started_at]
    status = _STATUSES[job.state]
    failures = [attempt.error for attempt in earlier]
    failures += [job.error] if status == TaskResultStatus.FAILED else []
    update(
        result,
        status=status,
        started_at=moment(min(starts, default=None)),
        last_attempted_at=moment(max(starts, default=None)),
        finished_at=moment(job.finished_at),
        errors=[task_error(failure) for failure in failures if failure],
        worker_ids=[workers.get(number + 1, "") for number in range(job.attempt)],
        _return_value=msgspec.json.decode(job.result),
    )
    return result


def task_error(failure: Failure) -> TaskError:
    if "." in failure.type:
        path = failure.type
    elif hasattr(builtins, failure.type):
        path = f"builtins.{failure.type}"
    else:
        path = _EXCEPTION_CLASSES.get(failure.type, "sooner.errors.JobFailed")
    return TaskError(exception_class_path=path, traceback=failure.traceback or str(failure))
