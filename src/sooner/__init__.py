"""Sooner: a job queue that runs short jobs first, under a bound on every wait."""

from importlib import import_module
from typing import TYPE_CHECKING

from sooner.errors import (
    IdConflict,
    InvalidArguments,
    InvalidInput,
    JobCancelled,
    JobError,
    JobExpired,
    JobFailed,
    JobNotFound,
    QueueFull,
    SoonerError,
    StoreError,
    StoreLost,
    StoreUnavailable,
)

# A name's module is imported when the name is first used: most commands need none of them.
_IN_CLIENT = {
    "app": "App",
    "context": "CurrentJob current_job",
    "control_flow": "ControlFlow Defer GiveUp Retry",
    "hooks": "FailedJob OutgoingJob",
    "job": "Job",
    "limits": "Limit",
    "remote": "RemoteTask",
    "schedules": "Schedule",
    "steps": "step",
    "task": "Task",
    "waiting": "ajoin areceive asleep join receive sleep",
}

if TYPE_CHECKING:
    from sooner.client.app import App
    from sooner.client.context import CurrentJob, current_job
    from sooner.client.control_flow import ControlFlow, Defer, GiveUp, Retry
    from sooner.client.hooks import FailedJob, OutgoingJob
    from sooner.client.job import Job
    from sooner.client.limits import Limit
    from sooner.client.remote import RemoteTask
    from sooner.client.schedules import Schedule
    from sooner.client.steps import step
    from sooner.client.task import Task
    from sooner.client.waiting import ajoin, areceive, asleep, join, receive, sleep
else:

    def __getattr__(name: str) -> object:
        for module, names in _IN_CLIENT.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"sooner.client.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'sooner' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "App",
    "ControlFlow",
    "CurrentJob",
    "Defer",
    "FailedJob",
    "GiveUp",
    "IdConflict",
    "InvalidArguments",
    "InvalidInput",
    "Job",
    "JobCancelled",
    "JobError",
    "JobExpired",
    "JobFailed",
    "JobNotFound",
    "Limit",
    "OutgoingJob",
    "QueueFull",
    "RemoteTask",
    "Retry",
    "Schedule",
    "SoonerError",
    "StoreError",
    "StoreLost",
    "StoreUnavailable",
    "Task",
    "ajoin",
    "areceive",
    "asleep",
    "current_job",
    "join",
    "receive",
    "sleep",
    "step",
]
