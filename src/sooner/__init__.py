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
_MODULES = {
    "client.app": "App",
    "client.context": "CurrentJob current_job",
    "client.control_flow": "ControlFlow Defer GiveUp Retry",
    "client.hooks": "FailedJob OutgoingJob",
    "client.job": "Job",
    "client.limits": "Limit",
    "client.remote": "RemoteTask",
    "client.schedules": "Schedule",
    "client.task": "Task",
    "flows.step": "Cancelled step",
    "flows.waits": "ajoin areceive areceive_any asleep join receive receive_any sleep",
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
    from sooner.client.task import Task
    from sooner.flows.step import Cancelled, step
    from sooner.flows.waits import (
        ajoin,
        areceive,
        areceive_any,
        asleep,
        join,
        receive,
        receive_any,
        sleep,
    )
else:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"sooner.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'sooner' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "App",
    "Cancelled",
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
    "areceive_any",
    "asleep",
    "current_job",
    "join",
    "receive",
    "receive_any",
    "sleep",
    "step",
]
