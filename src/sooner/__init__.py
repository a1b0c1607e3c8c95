"""Sooner: a job queue that runs short jobs first, under a bound on every wait."""

from sooner.app import App
from sooner.current import CurrentJob, current_job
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
    StoreUnavailable,
)
from sooner.job import Job
from sooner.steering import Defer, GiveUp
from sooner.task import Task

__all__ = [
    "App",
    "CurrentJob",
    "Defer",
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
    "QueueFull",
    "SoonerError",
    "StoreError",
    "StoreUnavailable",
    "Task",
    "current_job",
]
