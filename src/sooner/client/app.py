"""An app: a set of tasks, the limits that they share, and the store where their jobs are kept."""

import inspect
import os
import sys
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, timedelta, timezone
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from msgspec.structs import replace

from sooner.client.backend import Backend
from sooner.client.context import CurrentJob
from sooner.client.hooks import FailedJob, Middleware, OutgoingJob, ProcessHook, checked, name_of
from sooner.client.job import Job
from sooner.client.limits import Limit
from sooner.client.producer import Batch, Producer
from sooner.client.remote import Directory, RemoteTask
from sooner.client.task import AsyncTask, BatchedTask, Enqueuer, Task
from sooner.core import checks
from sooner.core.limits import LimitRule
from sooner.core.options import (
    BatchOptions,
    LimitOptions,
    TaskOptions,
    app_defaults,
    batch_rule,
    limit_rule,
)
from sooner.core.records import BatchRule, Retention, Scope
from sooner.errors import InvalidInput, StoreError
from sooner.store import Store, database_at
from sooner.store.engines.database import Database
from sooner.support.threads import threaded

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

    from sooner.client.schedules import Arguments, Schedule
    from sooner.core.cron import Cron

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
Results = Sequence[R | BaseException]
Hook = TypeVar("Hook", bound=Callable[[], object])
OnEnqueue = TypeVar("OnEnqueue", bound=Callable[[OutgoingJob], object])
Around = TypeVar("Around", bound=Callable[[CurrentJob], object])
OnFailure = TypeVar("OnFailure", bound=Callable[[FailedJob], object])


class TaskDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class BatchDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, Results[R]]], /
    ) -> BatchedTask[T, R]: ...
    @overload
    def __call__(self, function: Callable[[list[T]], Results[R]], /) -> BatchedTask[T, R]: ...
    @overload
    def __call__(self, function: Callable[[list[T]], object], /) -> BatchedTask[T, Any]: ...


class PauseTarget(TypedDict, total=False):
    queue: str | None
    task: Task[..., Any] | str | None
    tenant: checks.Tenant | None


class App:
    """The store is `url`, else $SOONER_URL, else sooner.db beside the module that makes the app.

    Nothing is opened or created until first use. Succeeded and cancelled jobs are kept for
    `keep_for`, and up to `keep_jobs` of each. `max_ready` caps the ready jobs of named queues.
    Failed and expired jobs stay, unless `keep_failed_for` or `keep_failed_jobs` is given. A job
    that no worker's code can take expires after `keep_unserved`. `defaults` holds options for
    every task, which a task's own options override. A worker takes the jobs of
    `dedicated_queues` only if it names their queue.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | None = None,
        *,
        defaults: TaskOptions | None = None,
        dedicated_queues: Collection[str] = (),
        max_payload: int = 1 << 20,
        max_ready: Mapping[str, int] | None = None,
        keep_for: checks.Seconds = timedelta(days=7),
        keep_jobs: int = 1_000_000,
        keep_failed_for: checks.Seconds | None = None,
        keep_failed_jobs: int | None = None,
        keep_unserved: checks.Seconds = timedelta(days=3),
    ) -> None:
        self.defaults = app_defaults({} if defaults is None else defaults)
        if isinstance(dedicated_queues, str) or not isinstance(dedicated_queues, Collection):
            raise InvalidInput(f"dedicated_queues takes a list of names, got {dedicated_queues!r}")
        self.dedicated_queues = {checks.name(q, "a dedicated queue") for q in dedicated_queues}
        checks.whole(max_payload, "max_payload", 1, 64 << 20)
        if keep_failed_for is not None:
            keep_failed_for = checks.seconds(keep_failed_for, "keep_failed_for", positive=True)
        if keep_failed_jobs is not None:
            keep_failed_jobs = checks.whole(keep_failed_jobs, "keep_failed_jobs", 1)
        self.retention = replace(
            retention(keep_for, keep_jobs),
            unserved=checks.seconds(keep_unserved, "keep_unserved", positive=True),
            failed_seconds=keep_failed_for,
            failed_jobs=keep_failed_jobs,
        )
        caps = {
            queue: checks.whole(cap, "max_ready", 1) for queue, cap in (max_ready or {}).items()
        }
        caller = sys._getframe(1).f_globals
        if url is None:
            url = default_url(caller)
        elif isinstance(url, str) and (url.isidentifier() or url == caller.get("__name__")):
            raise StoreError(f"App() takes a store, not a name: leave it out, or give '{url}.db'")
        self.backend = Backend(None if url is None else database_at(url), int(max_payload))
        self.producer = Producer(self.backend, caps)
        self.tasks: dict[str, Task[..., Any]] = {}
        self.directory = Directory(self.producer, self.tasks)
        self.limits: dict[str, LimitRule] = {}
        self.gates: dict[str, list[Callable[[], object]]] = {}
        self.crons: list[tuple[Cron, Task[..., Any]]] = []
        self.startup_hooks: list[ProcessHook] = []
        self.shutdown_hooks: list[ProcessHook] = []

    def use(self, url: str | os.PathLike[str] | Database | None) -> None:
        """Point the app at another store, as a test does."""
        self.backend.use(url if url is None or isinstance(url, Database) else database_at(url))

    @property
    def store(self) -> Store:
        return self.backend.store

    @property
    def database(self) -> Database | None:
        return self.backend.database

    def close(self) -> None:
        """Close idle connections. The app opens others if it is used again."""
        self.backend.close()

    @overload
    def task(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(
        self, function: Callable[..., Any] | None = None, /, **options: Unpack[TaskOptions]
    ) -> Any:
        """Register a function as a task: `@app.task`, or `@app.task(retries=5, ...)`."""
        if function is None:
            return partial(self.task, **options)
        if not callable(function):
            raise InvalidInput(f"app.task takes a function and keywords, got {function!r}")
        make = AsyncTask if inspect.iscoroutinefunction(function) else Task
        return self._define(make(self.producer, function, self.defaults | options))

    def batched(self, **options: Unpack[BatchOptions]) -> BatchDecorator:
        """Register a function that takes a list of items, and returns a list of their results.

        Callers enqueue one item as one job. A call gets up to `max_size` items, and a ready job
        waits up to `max_wait` seconds for others. An exception in the results fails only its job.
        """
        rule, rest = batch_rule(options)

        def register(function: Any) -> Any:
            if not callable(function) or isinstance(function, Task):
                raise InvalidInput(f"app.batched() takes a plain function, got {function!r}")
            given = self.defaults | {"size": None} | rest
            return self._define(BatchedTask(self.producer, function, given, rule))

        return register

    def _define(self, task: Task[..., Any]) -> Task[..., Any]:
        function, other = task.function, self.tasks.get(task.name)
        if other is not None and not _same_task(other.function, function):
            raise InvalidInput(f"two tasks are named {task.name}: give one another with name=")
        if other is not None and other.function != function:
            # The task is being redefined, so its old schedules go with the old function.
            self.crons = [entry for entry in self.crons if entry[1] is not other]
        return self.add(task)

    def add(self, task: Task[P, R]) -> Task[P, R]:
        """Register a task, replacing any task of the same name. Internal, for integrations."""
        for limit in task.config.limits:
            self._declare(limit.rule)
        self.backend.codecs[task.name], self.tasks[task.name] = task.codec, task
        return task

    def cron(
        self,
        expression: str,
        *,
        tz: "str | ZoneInfo | timezone" = UTC,
        **options: Unpack[TaskOptions],
    ) -> TaskDecorator:
        """Register a task without arguments that workers enqueue at each tick of a schedule."""
        from sooner.core.cron import Cron

        schedule = Cron(expression, tz)

        def register(function: Any) -> Any:
            if isinstance(function, Task) and options:
                raise InvalidInput(f"give {function.name} its options in one decorator only")
            task = function if isinstance(function, Task) else self.task(**options)(function)
            try:
                task.codec.signature.bind()
            except TypeError as error:
                raise InvalidInput(f"a tick gives {task.name} no arguments: {error}") from None
            self.crons.append((schedule, task))
            return task

        return register

    def every(self, seconds: checks.Seconds, **options: Unpack[TaskOptions]) -> TaskDecorator:
        """Like `cron`, but workers enqueue the task once in each interval of `seconds`."""
        interval = checks.seconds(seconds, "every's interval", positive=True)
        if not interval.is_integer():
            raise InvalidInput(f"every's interval must be whole seconds, got {interval}")
        return self.cron(f"@every {interval:.0f}s", **options)

    def remote(self, name: str) -> RemoteTask:
        """Refer to a task by name. Its jobs get the options that its workers have registered."""
        return RemoteTask(self.directory, checks.name(name, "a task's name"), {})

    def schedule(
        self,
        name: str,
        expression: str,
        task: Enqueuer[..., Any],
        *,
        tz: "str | ZoneInfo | timezone" = UTC,
        args: "Arguments" = (),
    ) -> None:
        """Store a schedule, replacing any of the same name. `task` may be `task.using(...)`."""
        from sooner.client.schedules import row_for
        from sooner.core.cron import Cron

        cron = Cron(expression, tz)
        self.store.schedules.save(row_for(name, cron, task, args), cron.next_after)

    def unschedule(self, name: str) -> bool:
        """Remove a schedule, but not the jobs that it has made. False if there was none."""
        return self.store.schedules.remove(checks.name(name, "a schedule's name"))

    def schedules(
        self, prefix: str = "", *, after: str = "", limit: int | None = None
    ) -> "list[Schedule]":
        """List, in name order, the schedules whose names start with `prefix` and follow `after`."""
        from sooner.client.schedules import Schedule

        rows = self.store.schedules.page(
            checks.name(prefix, "prefix", empty=True),
            checks.name(after, "after", empty=True),
            sys.maxsize if limit is None else checks.whole(limit, "limit", 1),
        )
        return [Schedule.of(row, self.tasks.get(row.task)) for row in rows]

    def limit(self, name: str, **options: Unpack[LimitOptions]) -> Limit:
        """Make a rate or concurrency limit, across all workers, for use in a task's `limits=`."""
        limit = Limit(lambda: self, limit_rule(name, options))
        self._declare(limit.rule)
        return limit

    def _declare(self, rule: LimitRule) -> None:
        rule = replace(rule, costed=False)  # tasks that share a limit may differ in `costed`
        if self.limits.setdefault(rule.name, rule) != rule:
            raise InvalidInput(f"two different limits are named {rule.name!r}")

    def task_limits(self) -> dict[str, tuple[LimitRule, ...]]:
        rules = {name: task.config.rules(name) for name, task in self.tasks.items()}
        return {name: own for name, own in rules.items() if own}

    def task_batches(self) -> dict[str, BatchRule]:
        return {name: task.batch for name, task in self.tasks.items() if task.batch}

    def gate(self, queue: str) -> Callable[[Hook], Hook]:
        """Register a check. Workers claim from `queue` only while all its checks return true."""
        gates = self.gates.setdefault(checks.name(queue, "a gate's queue"), [])

        def register(predicate: Hook) -> Hook:
            gates.append(checked(predicate, "gate"))
            return predicate

        return register

    @overload
    def on_startup(self, hook: Hook) -> Hook: ...
    @overload
    def on_startup(self, *, queue: str) -> Callable[[Hook], Hook]: ...
    def on_startup(self, hook: Any = None, *, queue: str | None = None) -> Any:
        """Call `hook`, sync or async, before the first job of each process that runs jobs.

        With `queue`, call it only in the processes that may run that queue's jobs.
        """
        return _add_hook(self.startup_hooks, "on_startup", queue, hook)

    @overload
    def on_shutdown(self, hook: Hook) -> Hook: ...
    @overload
    def on_shutdown(self, *, queue: str) -> Callable[[Hook], Hook]: ...
    def on_shutdown(self, hook: Any = None, *, queue: str | None = None) -> Any:
        """Like `on_startup`, but call `hook` when such a process ends in good order."""
        return _add_hook(self.shutdown_hooks, "on_shutdown", queue, hook)

    def on_enqueue(self, hook: OnEnqueue) -> OnEnqueue:
        """Call `hook` with each job before it is stored. If it raises, so does the enqueue."""
        if inspect.iscoroutinefunction(checked(hook, "on_enqueue")):
            raise InvalidInput(f"{name_of(hook)} cannot be async: a sync enqueue calls it too")
        self.backend.hooks.on_enqueue.append(hook)
        return hook

    def middleware(self, hook: Around) -> Around:
        """Run a generator, sync or async, around each attempt. The task runs at its `yield`."""
        generator: Any = checked(hook, "middleware", yields=True)
        is_async = inspect.isasyncgenfunction(inspect.unwrap(hook))
        manager = asynccontextmanager(generator) if is_async else contextmanager(generator)
        self.backend.hooks.middleware.append(Middleware(hook, manager, is_async))
        return hook

    def on_failure(self, hook: OnFailure) -> OnFailure:
        """Call `hook`, sync or async, at least once for each job that ends failed or expired."""
        hooks, name = self.backend.hooks.on_failure, name_of(checked(hook, "on_failure"))
        while name in hooks:  # two closures of one `def` would otherwise have the same name
            name += "'"
        hooks[name] = hook
        return hook

    def batch(self, *, connection: object = None) -> Batch:
        """Store the jobs enqueued in a `with` or `async with` block when it ends: all, or none."""
        return Batch(self.producer, connection)

    def job(self, id: str) -> Job[Any]:
        if not isinstance(id, str):
            raise InvalidInput(f"a job's id is a str, got {type(id).__name__}")
        return Job.of(self.backend, self.store.jobs.get(id))

    def pause(self, **target: Unpack[PauseTarget]) -> bool:
        """Start no more jobs of a queue, a task or a tenant. False if it was paused already."""
        return self.store.control.pause(*_target(target))

    def resume(self, **target: Unpack[PauseTarget]) -> bool:
        """Undo a pause. False if there was none."""
        return self.store.control.resume(*_target(target))

    def set_weight(self, tenant: checks.Tenant, weight: float) -> None:
        """Give a tenant `weight` times the slot time of another, whenever both have work."""
        self.store.shares.set_weight(checks.tenant(tenant), checks.weight(weight))

    aschedule = threaded(schedule)
    aunschedule = threaded(unschedule)
    aschedules = threaded(schedules)
    ajob = threaded(job)
    apause = threaded(pause)
    aresume = threaded(resume)
    aset_weight = threaded(set_weight)

    def __repr__(self) -> str:
        return f"<App {self.database.location if self.database else 'with no store'}>"


def retention(keep_for: checks.Seconds, keep_jobs: int) -> Retention:
    return Retention(
        checks.seconds(keep_for, "keep_for", positive=True), checks.whole(keep_jobs, "keep_jobs", 1)
    )


def default_url(module: Mapping[str, Any]) -> str | Path | None:
    """Return $SOONER_URL, or else sooner.db beside the module, whose globals are given.

    An installed module gets None, since site-packages is no place for data.
    """
    if url := os.environ.get("SOONER_URL"):
        return url
    file = module.get("__file__")
    folder = Path(file).resolve().parent if file else Path.cwd()
    return None if {"site-packages", "dist-packages"} & set(folder.parts) else folder / "sooner.db"


def _add_hook(hooks: list[ProcessHook], decorator: str, queue: str | None, hook: Any) -> Any:
    if queue is not None:
        checks.name(queue, "a hook's queue")
        if hook is None:
            return partial(_add_hook, hooks, decorator, queue)
    hooks.append(ProcessHook(checked(hook, decorator), queue))
    return hook


def _same_task(old: Callable[..., Any], new: Callable[..., Any]) -> bool:
    """Say whether `new` redefines `old`, as when a module or a notebook's cell runs again.

    Two closures of one `def` are different tasks.
    """
    first, second = inspect.unwrap(old), inspect.unwrap(new)
    one, other = (getattr(each, "__code__", None) for each in (first, second))
    if one is None or other is None or one is other:
        return old == new
    same_file = Path(one.co_filename).resolve() == Path(other.co_filename).resolve()
    # A notebook's cells share their globals, but each is compiled under a file name of its own.
    cell = first.__globals__ is second.__globals__ and (
        second.__globals__.get("__file__") != other.co_filename
    )
    return (same_file or cell) and one.co_qualname == other.co_qualname != "<lambda>"


def _target(target: Mapping[str, object]) -> tuple[Scope, str]:
    match [(scope, value) for scope, value in target.items() if value is not None]:
        case [("queue", queue)]:
            return "queue", checks.name(queue, "queue")
        case [("task", task)]:
            return "task", checks.name(task.name if isinstance(task, Task) else task, "task")
        case [("tenant", tenant)]:
            return "tenant", checks.tenant(tenant)
    raise InvalidInput("give either queue= or task= or tenant=")
