"""The Sooner app that stands behind one entry of TASKS, with a task for each of Django's."""

from __future__ import annotations

import inspect
import shutil
import sys
import tempfile
from collections.abc import Callable
from inspect import BoundArguments
from multiprocessing.util import Finalize
from typing import Any, Unpack

from django.conf import settings
from django.tasks import Task
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTaskBackend
from django.utils.module_loading import import_string

import sooner
from sooner.codec.annotations import signature_of
from sooner.codec.calls import Codec
from sooner.core.options import TaskConfig, TaskOptions
from sooner.integrations.django import discovery
from sooner.integrations.django.config import is_within, read_config, refuse_django_file, store_url
from sooner.integrations.django.inline import as_in_production
from sooner.integrations.django.results import Call
from sooner.integrations.django.running import DjangoAttempt
from sooner.store import create_temporary


class CallCodec(Codec):
    """Stores a Django task's call as a `Call`, and checks it against the task's signature."""

    def __init__(self, declared: Task[..., Any]) -> None:
        def call(*, args=None, kwargs=None, priority=None, queue=None, run_after=None): ...  # type: ignore[no-untyped-def]

        super().__init__(call, declared.module_path)
        self._context = [None] if declared.takes_context else []
        # A decorator may supply arguments of its own, so a call must fit the outermost signature.
        self._fit = signature_of(declared.func, follow_wrapped=False).bind
        inner = signature_of(declared.func)
        self._own = inner.replace(parameters=[*inner.parameters.values()][len(self._context) :])

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any], most: int = sys.maxsize) -> str:
        _bind(self._fit, self._context, kwargs, f"cannot enqueue {self._task}")
        return super().encode(args, kwargs, most)

    def decode(self, payload: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        _bind(self._fit, self._context, call := self._fields(payload))
        return (), call

    def bound(self, payload: str) -> BoundArguments:
        return _bind(self._own.bind_partial, [], self._fields(payload))

    def arguments(self, payload: str) -> dict[str, Any]:
        try:
            return super().arguments(payload)
        except sooner.InvalidArguments:  # the call has an argument that only a decorator takes
            named = _bind(self._fit, self._context, self._fields(payload)).arguments
            return dict([*named.items()][len(self._context) :])


def _bind(
    bind: Callable[..., BoundArguments],
    first: list[None],
    call: dict[str, Any],
    refusal: str = "it does not fit the task's signature",
) -> BoundArguments:
    try:
        bound = bind(*first, *call.get("args") or (), **call.get("kwargs") or {})
    except TypeError as error:
        raise sooner.InvalidArguments(f"{refusal}: {error}") from None
    bound.apply_defaults()
    return bound


class Bridge:
    """One backend's Sooner app. If `testing`, it has a temporary store and runs tasks inline."""

    def __init__(self, backend: BaseTaskBackend, testing: bool) -> None:
        self._backend, self._testing = backend, testing
        self._declared: dict[str, Task[..., Any]] = {}  # Django's tasks, by their jobs' task name
        self.config = config = read_config(backend.options)
        # A test's jobs must never reach the real store, where a real worker would run them.
        self.url = self._temporary_url() if testing else store_url(config)
        self.app = sooner.App(
            self.url,
            defaults={"retries": config.retries, "timeout": config.timeout},
            dedicated_queues=config.dedicated_queues,
            max_payload=config.max_payload,
            keep_for=config.keep_for,
            keep_unserved=config.keep_unserved,
            keep_jobs=config.keep_jobs,
        )
        database = self.app.database
        assert database is not None
        refuse_django_file(database)
        self._location = database.location
        self._joinable = database if is_within(database, config.database) else None
        self._options = TaskConfig.of(self.app.defaults), self.app.retention, config.max_payload
        if config.configure:
            try:
                configure = import_string(config.configure)
            except ImportError as error:
                raise sooner.InvalidInput(f"CONFIGURE names no function: {error}") from error
            configure(self.app)

    @property
    def joins(self) -> bool:
        """Whether an enqueue can be part of Django's own transaction."""
        return self.app.database is self._joinable

    def refuse_conflict(self, other: Bridge) -> None:
        """Raise if two backends share a store but not options, as a worker applies only its own."""
        if self._location == other._location and self._options != other._options:
            raise InvalidTaskBackend(
                f"TASKS[{self._backend.alias!r}] and TASKS[{other._backend.alias!r}] share a store"
                " but not their OPTIONS: give each a URL, or use one backend with QUEUES and"
                " task_options()"
            )

    def task_for(self, task: Task[..., Any]) -> sooner.Task[..., Any]:
        """Return the Sooner task whose jobs run a Django task, or a `using` variant of it."""
        known = self._declared.get(task.module_path)
        if known is None or known.func is not task.func:
            self._register(task)
        return self.app.tasks[task.module_path]

    def find(self, name: str) -> Task[..., Any] | None:
        if name not in self.app.tasks:
            self.discover()
        return self._declared.get(name)

    def discover(self) -> list[Task[..., Any]]:
        discovery.import_task_modules(self.config.modules)
        tasks = discovery.loaded_tasks()
        for task in tasks:
            if self._declared.get(task.module_path) is not task:
                self._register(task)
        return tasks

    def prepare_worker(self) -> None:
        for task in self.discover():
            expression = getattr(task.func, "sooner_cron", None)
            if expression and task.backend == self._backend.alias:
                sooner_task = self.task_for(task)
                sooner_task.codec.encode((), {})  # this refuses a task that needs arguments
                self.app.cron(expression, tz=settings.TIME_ZONE)(sooner_task)

    def _temporary_url(self) -> str:
        folder = tempfile.mkdtemp(prefix="sooner-")
        # Unlike `atexit`, this also runs at the end of a process of `manage.py test --parallel`.
        Finalize(self, shutil.rmtree, (folder, True), exitpriority=0)
        create_temporary(url := f"{folder}/sooner.db")
        return url

    def _register(self, task: Task[..., Any]) -> None:
        def run(**call: Unpack[Call]) -> Any:
            attempt = DjangoAttempt(self._backend, task, made.config, call)
            if not self._testing:
                return attempt.on_thread()
            with as_in_production(self.config):
                return attempt.inline()

        async def arun(**call: Unpack[Call]) -> Any:
            return await DjangoAttempt(self._backend, task, made.config, call).on_loop()

        function = arun if inspect.iscoroutinefunction(task.func) and not self._testing else run
        options: TaskOptions = self.app.defaults.copy()
        options |= getattr(task.func, "sooner_options", TaskOptions())
        options |= TaskOptions(name=task.module_path, queue=task.queue_name)
        if task.priority:
            options["priority"] = int(task.priority)
        made: sooner.Task[..., Any]
        made = self.app.add(sooner.Task(self.app.producer, function, options, CallCodec(task)))
        self._declared[task.module_path] = task  # set last: other threads take it as "registered"
