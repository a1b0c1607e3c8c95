"""The `django.tasks` backend: enqueueing, reading results, and checking settings."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, ParamSpec, TypeVar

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
from sooner.core import checks as sooner_checks
from sooner.integrations.django import results
from sooner.integrations.django.bridge import Bridge, ScratchBridge
from sooner.integrations.django.config import read_config, under_test
from sooner.integrations.django.transactions import PendingJob, awaiting_commit

APP = "sooner.integrations.django"

P = ParamSpec("P")
R = TypeVar("R")
B = TypeVar("B", bound=Bridge)

bridges: dict[tuple[str, int | None], Bridge] = {}  # by `SoonerBackend.key`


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
    def key(self) -> tuple[str, int | None]:
        """The alias and, under test, the process's id: each test process has a store of its own."""
        return self.alias, os.getpid() if under_test() else None

    @property
    def bridge(self) -> Bridge:
        # A test's jobs must never reach the real store, where a real worker would run them.
        _, tested = key = self.key
        if key not in bridges:
            bridges.setdefault(key, self.build(ScratchBridge if tested else Bridge))
        return bridges[key]

    def build(self, kind: type[B]) -> B:
        try:
            return kind(type(self), self.alias, read_config(self.options))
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
        bridge, call = self.bridge, _call(task, args, kwargs)
        # Django's default priority, 0, counts as none, so that a step's job takes its flow's.
        given = {
            "queue": sooner_checks.name(call["queue"], "queue"),
            "priority": call["priority"] or None,
        }
        batch = Enqueuer(bridge.task_for(task), given).pack([((), dict(call))])
        [job] = batch.jobs
        if job.kind.priority != task.priority:
            task = results.as_enqueued(task, task.backend, call, job.kind.priority)
        result = results.new_result(task, job.id, call, time.time())
        PendingJob(type(self), bridge, batch, result).submit()
        return result

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        bridge = self.bridge
        if found := bridge.app.store.jobs.get_many([str(result_id)]):
            [job] = found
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
            _refuse_conflicting_options(self.build(Bridge), self.alias)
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


def limit(
    name: str,
    *,
    concurrency: int | None = None,
    rate: float | str | None = None,
    burst: float | None = None,
    per_tenant: bool = False,
    backend: str | None = None,
) -> sooner.Limit:
    """Make a limit for `task_options(limits=[...])`. Its holds go to the store of `backend`."""
    return sooner.Limit.checked(
        lambda: backend_named(backend).app.store, name, concurrency, rate, burst, per_tenant
    )


def _call(task: Task[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> results.Call:
    try:
        plain_args, plain_kwargs = results.as_json((args, kwargs))
    except (TypeError, ValueError, RecursionError) as error:
        raise sooner.InvalidArguments(
            f"cannot enqueue {task.module_path}: its arguments must be JSON values: {error}"
        ) from None
    queue = str.__str__(task.queue_name)  # it may be a member of a TextChoices
    call = results.Call(
        args=plain_args, kwargs=plain_kwargs, priority=int(task.priority), queue=queue
    )
    if task.run_after:
        call["run_after"] = task.run_after.isoformat()
    return call


def _refuse_conflicting_options(bridge: Bridge, alias: str) -> None:
    """Refuse backends with one store and different options, as a job names no backend."""
    for other in takewhile(alias.__ne__, task_backends):
        if isinstance(backend := task_backends[other], SoonerBackend):
            rival = backend.build(Bridge)
            if rival.location == bridge.location and rival.worker_options != bridge.worker_options:
                raise InvalidTaskBackend(
                    f"TASKS[{other!r}] and TASKS[{alias!r}] share a store but not their OPTIONS:"
                    " give each a URL, or use one backend with QUEUES and task_options()"
                )


@receiver(setting_changed)
def _forget_bridges(*, setting: str, **_: object) -> None:
    if setting == "TASKS":
        bridges.clear()
