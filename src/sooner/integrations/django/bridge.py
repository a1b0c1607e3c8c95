"""The Sooner app that stands behind one entry of TASKS."""

from __future__ import annotations

import inspect
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, Unpack

from django.conf import settings
from django.tasks import Task
from django.utils.module_loading import import_string

import sooner
from sooner.codec.annotations import signature_of
from sooner.codec.codecs import Codec
from sooner.core.options import TaskConfig, TaskOptions
from sooner.integrations.django import discovery
from sooner.integrations.django.config import (
    BackendOptions,
    is_within,
    refuse_django_file,
    store_url,
    would_be_within,
)
from sooner.integrations.django.inline import as_in_production
from sooner.integrations.django.options import cron_of, options_of
from sooner.integrations.django.results import Call
from sooner.integrations.django.running import DjangoAttempt
from sooner.store import create_temporary


class CallCodec(Codec):
    """Stores a Django task's call as a `Call`, and shows it as the task's own arguments."""

    def __init__(self, declared: Task[..., Any]) -> None:
        def call(*, args=None, kwargs=None, priority=None, queue=None, run_after=None): ...  # type: ignore[no-untyped-def]

        super().__init__(call, declared.module_path)
        self.declared = declared
        # A decorator may supply arguments of its own, so a call must fit the outermost signature.
        self._outer = signature_of(declared.func, follow_wrapped=False)
        self._inner = signature_of(declared.func)
        self._context = [None] if declared.takes_context else []

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any], most: int = sys.maxsize) -> str:
        self._bound(self._outer.bind, kwargs, f"cannot enqueue {self._task}")
        return super().encode(args, kwargs, most)

    def decode(self, payload: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self._bound(self._outer.bind, call := self._fields(payload))
        return (), call

    def arguments(self, payload: str) -> dict[str, Any]:
        named = self._bound(self._outer.bind, self._fields(payload)).arguments
        return dict(list(named.items())[len(self._context) :])

    def whole_call(self, payload: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = self._bound(self._inner.bind_partial, self._fields(payload))
        return bound.args[len(self._context) :], bound.kwargs

    def _bound(
        self,
        bind: Callable[..., inspect.BoundArguments],
        call: dict[str, Any],
        refusal: str = "it does not fit the task's signature",
    ) -> inspect.BoundArguments:
        try:
            bound = bind(*self._context, *call.get("args") or (), **call.get("kwargs") or {})
        except TypeError as error:
            raise sooner.InvalidArguments(f"{refusal}: {error}") from None
        bound.apply_defaults()
        return bound


class Bridge:
    """The app of one entry of TASKS, shared by the backends that Django makes for each thread."""

    inline = False  # run jobs on the caller's thread, as a test does

    def __init__(self, sender: type, alias: str, config: BackendOptions) -> None:
        self.config = config
        self.url = self._url()
        self.app = sooner.App(
            self.url,
            defaults={"retries": config.retries, "timeout": config.timeout},
            max_payload=config.max_payload,
            keep_for=config.keep_for,
            keep_unserved=config.keep_unserved,
            keep_jobs=config.keep_jobs,
        )
        database = self.app.database
        assert database is not None
        refuse_django_file(database)
        self.location = database.location
        self._joinable = database if is_within(database, config.database) else None
        # A worker applies these to every job in the store, whichever backend enqueued it.
        defaults = TaskConfig.of(self.app.defaults)
        self.worker_options = defaults, self.app.retention, config.max_payload
        self._sender = sender
        self._alias = alias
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

    def task_for(self, task: Task[..., Any]) -> sooner.Task[..., Any]:
        """Return the Sooner task whose jobs run a Django task, or a `using` variant of it."""
        known = self._declared(task.module_path)
        if known is None or known.func is not task.func:
            return self._register(task)
        return self.app.tasks[task.module_path]

    def find(self, name: str) -> Task[..., Any] | None:
        if name not in self.app.tasks:
            self.discover()
        return self._declared(name)

    def discover(self) -> list[Task[..., Any]]:
        discovery.import_task_modules(self.config.modules)
        tasks = discovery.loaded_tasks()
        for task in tasks:
            if self._declared(task.module_path) is not task:
                self._register(task)
        return tasks

    def prepare_worker(self) -> None:
        for task in self.discover():
            if task.backend == self._alias and (expression := cron_of(task)):
                sooner_task = self.task_for(task)
                sooner_task.codec.encode((), {})  # this refuses a task that needs arguments
                self.app.cron(expression, tz=settings.TIME_ZONE)(sooner_task)

    def _declared(self, name: str) -> Task[..., Any] | None:
        codec = self.app.backend.codecs.get(name) if name in self.app.tasks else None
        return codec.declared if isinstance(codec, CallCodec) else None

    def _url(self) -> str:
        return store_url(self.config)

    def _register(self, task: Task[..., Any]) -> sooner.Task[..., Any]:
        options: TaskOptions = {**self.app.defaults, **options_of(task)}
        options |= TaskOptions(name=task.module_path, queue=task.queue_name)
        if task.priority:
            options["priority"] = int(task.priority)

        def attempt(call: Call) -> DjangoAttempt:
            return DjangoAttempt(self._sender, task, made.config, self._alias, call)

        def run(**call: Unpack[Call]) -> Any:
            if not self.inline:
                return attempt(call).on_thread()
            with as_in_production(partial(would_be_within, self.config)):
                return attempt(call).inline()

        async def arun(**call: Unpack[Call]) -> Any:
            return await attempt(call).on_loop()

        function = arun if inspect.iscoroutinefunction(task.func) and not self.inline else run
        made: sooner.Task[..., Any]
        made = sooner.Task(self.app.producer, function, options, CallCodec(task))
        return self.app.add(made)


class ScratchBridge(Bridge):
    """A bridge for tests, with an empty SQLite store that lasts as long as this object."""

    inline = True

    def __init__(self, sender: type, alias: str, config: BackendOptions) -> None:
        self._folder = tempfile.mkdtemp(prefix="sooner-")
        # Unlike `atexit`, this also runs at the end of a process of `manage.py test --parallel`.
        self._remove = Finalize(self, shutil.rmtree, (self._folder, True), exitpriority=0)
        super().__init__(sender, alias, config)
        create_temporary(self.url)

    def close(self) -> None:
        self.app.close()
        self._remove()

    def _url(self) -> str:
        return f"{self._folder}/sooner.db"
