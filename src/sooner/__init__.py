"""Sooner: a job queue that runs short jobs first, under a bound on every wait."""

from importlib import import_module
from typing import TYPE_CHECKING

# The public names, by module. Each is imported at its first use, so that commands start quickly.
_MODULES = {
    "client.app": "App",
    "client.limits": "Limit",
    "client.context": "CurrentJob current_job",
    "client.control_flow": "ControlFlow Defer GiveUp Retry",
    "client.hooks": "FailedJob OutgoingJob",
    "client.job": "Job",
    "client.remote": "RemoteTask",
    "client.schedules": "Schedule",
    "client.task": "Task",
    "codec.secrets": "Secret",
    "errors": "IdConflict InvalidArguments InvalidInput JobCancelled JobError JobExpired JobFailed"
    " JobNotFound QueueFull SoonerError StoreError StoreLost StoreUnavailable",
    "flows.step": "Cancelled step",
    "flows.waits": "ajoin areceive areceive_any asleep join receive receive_any sleep",
}

if TYPE_CHECKING:
    from sooner.client.app import App as App
    from sooner.client.context import CurrentJob as CurrentJob
    from sooner.client.context import current_job as current_job
    from sooner.client.control_flow import ControlFlow as ControlFlow
    from sooner.client.control_flow import Defer as Defer
    from sooner.client.control_flow import GiveUp as GiveUp
    from sooner.client.control_flow import Retry as Retry
    from sooner.client.hooks import FailedJob as FailedJob
    from sooner.client.hooks import OutgoingJob as OutgoingJob
    from sooner.client.job import Job as Job
    from sooner.client.limits import Limit as Limit
    from sooner.client.remote import RemoteTask as RemoteTask
    from sooner.client.schedules import Schedule as Schedule
    from sooner.client.task import Task as Task
    from sooner.codec.secrets import Secret as Secret
    from sooner.errors import *  # noqa: F403
    from sooner.flows.step import Cancelled as Cancelled
    from sooner.flows.step import step as step
    from sooner.flows.waits import ajoin as ajoin
    from sooner.flows.waits import areceive as areceive
    from sooner.flows.waits import areceive_any as areceive_any
    from sooner.flows.waits import asleep as asleep
    from sooner.flows.waits import join as join
    from sooner.flows.waits import receive as receive
    from sooner.flows.waits import receive_any as receive_any
    from sooner.flows.waits import sleep as sleep
else:
    __all__ = sorted(" ".join(_MODULES.values()).split())

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"sooner.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'sooner' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
