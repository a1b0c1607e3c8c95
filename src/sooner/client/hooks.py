"""The hooks that an app runs around its jobs, and what each is given."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from sooner.core import metadata
from sooner.core.attempts import Failure
from sooner.core.records import NewJob, State
from sooner.errors import InvalidInput

H = TypeVar("H", bound=Callable[..., Any])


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
    folded_into: str | None  # if this job was coalesced, the job that ran in its place
    error: Failure
    meta: dict[str, Any]


class Middleware(NamedTuple):
    hook: Callable[..., Any]
    manager: Callable[..., Any]  # the hook, as a context manager
    is_async: bool


class ProcessHook(NamedTuple):
    """An `on_startup` or `on_shutdown` hook."""

    call: Callable[[], object]
    queue: str | None  # if set, it runs only in processes that may get this queue's jobs


class Hooks(Struct):
    on_enqueue: list[Callable[[OutgoingJob], object]] = []
    middleware: list[Middleware] = []
    on_failure: dict[str, Callable[[FailedJob], object]] = {}  # by the hook's module and name
    on_killed: list[Callable[[Any], object]] = []  # the supervisor gives each a `KilledAttempt`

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


def checked(hook: H, decorator: str, *, yields: bool = False) -> H:
    """Return a hook that was given to `app.<decorator>`, if it is the right sort of function."""
    if not callable(hook):
        raise InvalidInput(f"app.{decorator} takes a function, got {hook!r}")
    plain = inspect.unwrap(hook)
    if yields != (inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain)):
        rule = "must yield once, where the task runs" if yields else "cannot yield"
        if decorator in ("on_startup", "on_shutdown"):
            rule += ": split it into on_startup and on_shutdown"
        raise InvalidInput(f"{name_of(hook)} is given to app.{decorator}, so it {rule}")
    return hook
