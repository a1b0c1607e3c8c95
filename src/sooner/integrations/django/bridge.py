"""The Sooner app that stands behind one entry of TASKS."""

from __future__ import annotations

import inspect
import shutil
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, Unpack, cast

from django.conf import settings
from django.tasks import Task
from django.utils.module_loading import import_string
from msgspec.structs import replace

import sooner
from sooner.client.control_flow import NotUnderstood
from sooner.client.limits import Limit
from sooner.client.options import TaskConfig, TaskOptions
from sooner.client.task import arguments_of
from sooner.codec.annotations import signature_of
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


class Link:
    """A Django task, and the Sooner task whose jobs run it."""

    def __init__(self, declared: Task[..., Any], sooner_task: sooner.Task[..., Any]) -> None:
        self.declared = declared
        self.sooner_task = sooner_task
        # A decorator may supply arguments of its own, so only the outermost signature binds.
        self._signature = signature_of(declared.func, follow_wrapped=False)
        self._context = [None] if declared.takes_context else []
        sooner_task.read_arguments = self._arguments

    def _arguments(self, payload: str) -> dict[str, Any]:
        """Name them as the Django task does, and not as the `Call` that holds them."""
        _, call = self.sooner_task.codec.decode(payload)
        if misfit := self.misfit(cast(Call, call)):
            raise NotUnderstood(f"it does not fit the task's signature ({misfit})")
        args = *self._context, *call.get("args", ())
        named = arguments_of(self._signature, args, call.get("kwargs", {}))
        return dict(list(named.items())[len(self._context) :])

    def check(self, call: Call) -> None:
        if misfit := self.misfit(call):
            raise sooner.InvalidArguments(f"cannot enqueue {self.sooner_task.name}: {misfit}")

    def misfit(self, call: Call) -> str | None:
        try:
            self._signature.bind(*self._context, *call.get("args", ()), **call.get("kwargs", {}))
        except TypeError as error:
            return str(error)
        return None


class Bridge:
    """Django makes a backend for each thread, request and job. They all share one of these."""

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
        # What a worker applies to every job in the store.
        defaults = TaskConfig.of(self.app.defaults)
        self.worker_options = defaults, self.app.retention, config.max_payload
        self._sender = sender
        self._alias = alias
        self._links: dict[str, Link] = {}
        self._registering = threading.Lock()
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

    def link(self, task: Task[..., Any]) -> Link:
        link = self._links.get(task.module_path)
        if link is None or link.declared.func is not task.func:
            link = self._register(task)
        return link

    def find(self, name: str) -> Task[..., Any] | None:
        if name not in self._links:
            self.discover()
        return link.declared if (link := self._links.get(name)) else None

    def discover(self) -> list[Task[..., Any]]:
        discovery.import_task_modules(self.config.modules)
        tasks = discovery.loaded_tasks()
        for task in tasks:
            link = self._links.get(task.module_path)
            if link is None or link.declared is not task:
                self._register(task)
        return tasks

    def prepare_worker(self) -> None:
        for task in self.discover():
            if task.backend == self._alias and (expression := cron_of(task)):
                link = self.link(task)
                link.check({})
                self.app.cron(expression, tz=settings.TIME_ZONE)(link.sooner_task)

    def _url(self) -> str:
        return store_url(self.config)

    def _register(self, task: Task[..., Any]) -> Link:
        options: TaskOptions = {**self.app.defaults, **options_of(task)}
        options |= TaskOptions(name=task.module_path, queue=task.queue_name)
        if task.priority:
            options["priority"] = int(task.priority)
        for option in ("size", "coalesce", "tenant", "lock"):
            if callable(function := options.get(option)):
                options[option] = _of_call(task, function)
        options["limits"] = [self._limit(task, each) for each in TaskConfig.of(options).limits]
        with self._registering:
            # The task may have been met before: as a `using` variant, or by another thread.
            self.app.tasks.pop(task.module_path, None)
            sooner_task = self.app.task(**options)(self._function(task))
            link = self._links[task.module_path] = Link(task, sooner_task)
        return link

    def _limit(self, task: Task[..., Any], limit: Any) -> Any:
        plain = replace(limit.rule, costed=False)
        if self.app.limits.setdefault(limit.name, Limit(self.app, plain)).rule != plain:
            raise sooner.InvalidInput(f"two different limits are named {limit.name!r}")
        return limit.costing(_of_call(task, limit.cost)) if limit.cost else limit

    def _function(self, task: Task[..., Any]) -> Callable[..., Any]:
        sender, alias = self._sender, self._alias
        on_loop = inspect.iscoroutinefunction(task.func) and not self.inline

        def attempt(call: Call) -> DjangoAttempt:
            link = self._links[task.module_path]
            if misfit := link.misfit(call):
                raise NotUnderstood(f"it does not fit the task's signature ({misfit})")
            return DjangoAttempt(sender, task, link.sooner_task.config, alias, call)

        def run(**call: Unpack[Call]) -> Any:
            if not self.inline:
                return attempt(call).on_thread()
            with as_in_production(partial(would_be_within, self.config)):
                return attempt(call).inline()

        async def arun(**call: Unpack[Call]) -> Any:
            return await attempt(call).on_loop()

        function = arun if on_loop else run
        vars(function)["__signature__"] = _CALL
        return function


class ScratchBridge(Bridge):
    """For tests: an empty SQLite store that lasts as long as this object."""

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


# The codec stores arguments by name, so this makes a job's payload a `Call`.
_CALL = inspect.Signature(
    [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name in Call.__annotations__
    ]
)


def _of_call(task: Task[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Give `function` the task's own arguments, with defaults filled in and without the context."""
    signature, skip = signature_of(task.func), int(task.takes_context)

    def derive(args: list[Any] | None, kwargs: dict[str, Any] | None, **_: object) -> Any:
        bound = signature.bind_partial(*[None] * skip, *args or (), **kwargs or {})
        bound.apply_defaults()
        return function(*bound.args[skip:], **bound.kwargs)

    return derive
