"""Sooner's own options, on a Django task."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, Unpack, cast

from django.tasks import Task

from sooner.core.options import RunOptions, TaskConfig, TaskOptions

T = TypeVar("T")


def task_options(*, cron: str | None = None, **options: Unpack[RunOptions]) -> Callable[[T], T]:
    """Put this above or below `@task`. Other backends ignore it, so the task stays portable."""
    if django_own := options.keys() & {"name", "queue", "queue_name", "priority"}:
        raise TypeError(
            f"task_options() takes no {django_own.pop()}=: a task's name, queue and priority"
            " come from Django's @task"
        )
    TaskConfig.of(cast(TaskOptions, options))

    def attach(target: T) -> T:
        function: Any = target.func if isinstance(target, Task) else target
        function.sooner_options, function.sooner_cron = options, cron
        return target

    return attach


def options_of(task: Task[..., Any]) -> RunOptions:
    return cast(RunOptions, getattr(task.func, "sooner_options", {}))


def cron_of(task: Task[..., Any]) -> str | None:
    return getattr(task.func, "sooner_cron", None)
