"""The `django.tasks` backend: enqueueing, reading results, and checking settings."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, ParamSpec, TypeVar, Unpack

from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.tasks import Task, TaskResult, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, InvalidTaskBackend, TaskResultDoesNotExist

import sooner
from sooner.client.task import Enqueuer
from sooner.core.options import JOB_OPTIONS, LimitOptions, RunOptions, limit_rule, reusable
from sooner.integrations.django import results
from sooner.integrations.django.bridge import Bridge
from sooner.integrations.django.config import under_test
from sooner.integrations.django.transactions import PendingJob, awaiting_commit

APP = "sooner.integrations.django"

P = ParamSpec("P")
R = TypeVar("R")

# By alias and, under test, by process id, since each test process has a store of its own.
_bridges: dict[tuple[str, int | None], Bridge] = {}


class SoonerBackend(BaseTaskBackend):
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    @property
    def app(self) -> sooner.App:
        """The Sooner app, for what Django's API lacks, such as `app.job(result.id).cancel()`."""
        return self.bridge.app

    @property
    def bridge(self) -> Bridge:
        """The state shared by this alias's backends, of which Django makes one for each thread."""
        key = self.alias, os.getpid() if under_test() else None
        return _bridges.get(key) or _bridges.setdefault(key, self.build(testing=under_test()))

    def build(self, *, testing: bool = False) -> Bridge:
        try:
            return Bridge(self, testing)
        except sooner.SoonerError as error:
            raise InvalidTaskBackend(f"TASKS[{self.alias!r}]: {error}") from None

    def validate_task(self, task: Task[..., Any]) -> None:
        super().validate_task(task)
        if not task.name.isidentifier():
            raise InvalidTask(f"{task.module_path} has no name that a worker could know it by.")

    def enqueue(
        self, task: Task[P, R], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> TaskResult[P, R]:
        self.validate_task(task)
        bridge, call = self.bridge, results.call_of(task, args, kwargs)
        given = JOB_OPTIONS.check({"queue": call["queue"]})
        # Django's default priority, 0, is left unset, so a flow's child job inherits the flow's.
        given["priority"] = call["priority"] or None
        batch = Enqueuer(bridge.task_for(task), given).pack([((), dict(call))])
        [job] = batch.jobs
        if job.kind.priority != task.priority:
            task = results.as_enqueued(task, task.backend, call, job.kind.priority)
        result = results.new_result(task, job.id, call, time.time())
        PendingJob(type(self), bridge, batch, result).submit()
        return result

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        bridge = self.bridge
        for job in bridge.app.store.jobs.get_many([str(result_id)]):
            if declared := bridge.find(job.task):
                return results.stored_result(bridge.app.store, job, declared, self.alias)
            raise TaskResultDoesNotExist(f"{job.id} is a job of {job.task}, an unknown task")
        for pending in awaiting_commit(bridge):
            if pending.result.id == result_id:
                return pending.result
        raise TaskResultDoesNotExist(result_id)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        messages: list[checks.CheckMessage] = []
        try:
            bridge = self.build()
            for other in takewhile(self.alias.__ne__, task_backends):
                if isinstance(backend := task_backends[other], SoonerBackend):
                    backend.build().refuse_conflict(bridge)
        except ImproperlyConfigured as error:
            messages.append(checks.Error(str(error), id="sooner.E001"))
        if not apps.is_installed(APP):
            hint = f"Add {APP!r} to INSTALLED_APPS."
            messages.append(checks.Warning("manage.py sooner is missing.", hint, id="sooner.W001"))
        return messages


def backend_named(alias: str | None) -> SoonerBackend:
    """Without an alias, return the project's first Sooner backend, looking at `default` first."""
    aliases = [alias] if alias else sorted(task_backends, key=lambda each: each != "default")
    for each in aliases:
        if isinstance(backend := task_backends[each], SoonerBackend):
            return backend
    which = f"TASKS[{alias!r}] does not have" if alias else "no entry of TASKS has"
    raise InvalidTaskBackend(f"{which} the BACKEND '{APP}.SoonerBackend'")


def task_options(*, cron: str | None = None, **options: Unpack[RunOptions]) -> Callable[[R], R]:
    """Give a Django task Sooner's options, above or below `@task`. Other backends ignore them."""
    if django_own := options.keys() & {"name", "queue", "queue_name", "priority"}:
        raise TypeError(
            f"task_options() takes no {django_own.pop()}=: a task's name, queue and priority"
            " come from Django's @task"
        )
    kept = reusable(options)

    def attach(target: R) -> R:
        function: Any = target.func if isinstance(target, Task) else target
        function.sooner_options, function.sooner_cron = kept, cron
        return target

    return attach


def limit(name: str, *, backend: str | None = None, **rule: Unpack[LimitOptions]) -> sooner.Limit:
    """Make a rate or concurrency limit for `task_options(limits=[...])`, in `backend`'s store."""
    return sooner.Limit(lambda: backend_named(backend).app, limit_rule(name, rule))


@receiver(setting_changed)
def _forget_bridges(*, setting: str, **_: object) -> None:
    if setting == "TASKS":
        _bridges.clear()
