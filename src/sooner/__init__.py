"""Sooner: a job queue that runs short jobs first, under a bound on every wait."""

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
