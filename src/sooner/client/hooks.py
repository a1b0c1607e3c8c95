"""The hooks that an app runs around its jobs, and what each is given."""

import inspect
from collections.abc import Callable
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple

from msgspec import Struct

from sooner.core import metadata
from sooner.core.attempts import Failure
from sooner.core.records import NewJob, State
from sooner.errors import InvalidInput


class OutgoingJob(Struct, frozen=True):
    """A job that is being enqueued. An `on_enqueue` hook may change what `meta` holds."""

    id: str
    task: str
    queue: str
    priority: int
    tenant: str | None
    meta: dict[str, Any]


class FailedJob(Struct, frozen=True):
    """A job as it was when it ended failed or expired. It may since have been retried."""

    id: str
    task: str
    queue: str
    tenant: str | None
    state: State
    attempts: int
    folded_into: str | None  # the job whose run failed for this one too
    error: Failure
    meta: dict[str, Any]


class Middleware(NamedTuple):
    hook: Callable[..., Any]
    manager: Callable[..., Any]  # the hook, as a context manager
    is_async: bool


class Hooks:
    def __init__(self) -> None:
        self.on_enqueue: list[Callable[[OutgoingJob], object]] = []
        self.middleware: list[Middleware] = []
        self.on_failure: dict[str, Callable[[FailedJob], object]] = {}  # as the store names them

    def add_on_enqueue(self, hook: Callable[[OutgoingJob], object]) -> None:
        _check(hook, "on_enqueue", yields=False)
        if inspect.iscoroutinefunction(hook):
            raise InvalidInput(f"{name_of(hook)} cannot be async: a sync enqueue calls it too")
        self.on_enqueue.append(hook)

    def add_middleware(self, hook: Callable[..., Any]) -> None:
        _check(hook, "middleware", yields=True)
        is_async = inspect.isasyncgenfunction(inspect.unwrap(hook))
        manager = asynccontextmanager(hook) if is_async else contextmanager(hook)
        self.middleware.append(Middleware(hook, manager, is_async))

    def add_on_failure(self, hook: Callable[[FailedJob], object]) -> None:
        _check(hook, "on_failure", yields=False)
        name = name_of(hook)
        while name in self.on_failure:  # closures of one `def`
            name += "'"
        self.on_failure[name] = hook

    def stamp(self, job: NewJob) -> None:
        """Pass a job through the `on_enqueue` hooks, and keep the metadata that they leave."""
        kind, tenant, meta = job.kind, job.kind.tenant or None, metadata.decode(job.meta)
        outgoing = OutgoingJob(job.id, kind.task, kind.queue, kind.priority, tenant, meta)
        for hook in self.on_enqueue:
            hook(outgoing)
        job.meta = metadata.encode(meta)


def name_of(hook: object) -> str:
    named = hook if hasattr(hook, "__qualname__") else type(hook)
    return f"{named.__module__}.{getattr(named, '__qualname__', '')}"


def _check(hook: Callable[..., Any], decorator: str, *, yields: bool) -> None:
    if not callable(hook):
        raise InvalidInput(f"app.{decorator} takes a function of one job, got {hook!r}")
    plain = inspect.unwrap(hook)
    if yields != (inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain)):
        rule = "must yield once, where the task runs" if yields else "cannot yield"
        raise InvalidInput(f"{name_of(hook)} is given to app.{decorator}, so it {rule}")
