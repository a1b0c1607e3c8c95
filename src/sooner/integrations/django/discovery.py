"""Finding a project's tasks. What is imported depends on settings alone, never on the store."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from typing import Any

from django.apps import apps
from django.conf import settings
from django.tasks import Task
from django.tasks.exceptions import InvalidTaskBackend
from django.urls import get_resolver
from django.utils.module_loading import module_has_submodule


def import_task_modules(extra: Iterable[str]) -> None:
    """Import each installed app's `tasks`, the `extra` modules, and whatever the views import."""
    usual = [f"{app.name}.tasks" for app in apps.get_app_configs() if _has_tasks(app.module)]
    for name in [*usual, *extra]:
        try:
            _import_tree(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the module exists, but imports one that does not
            raise InvalidTaskBackend(f"MODULES names {name!r}: {error}") from None
    if getattr(settings, "ROOT_URLCONF", None):
        get_resolver().url_patterns  # noqa: B018


def loaded_tasks() -> list[Task[..., Any]]:
    """Return the tasks of every imported module, whichever backend each names.

    Any of them can be sent here with `using(backend=...)`.
    """
    found: dict[str, Task[..., Any]] = {}
    for module in list(sys.modules.values()):
        # `isinstance` would ask each lazy object for its class, and so evaluate it.
        names = vars(module).copy() if type(module) is ModuleType else {}
        for name, value in names.items():
            if issubclass(type(value), Task):
                declared = f"{names.get('__name__')}.{name}" == value.module_path
                # Prefer `send` itself to a variant such as `urgent = send.using(priority=9)`.
                if declared or value.module_path not in found:
                    found[value.module_path] = value
    return list(found.values())


def _has_tasks(package: ModuleType | None) -> bool:
    return package is not None and module_has_submodule(package, "tasks")


def _import_tree(name: str) -> None:
    for child in pkgutil.iter_modules(getattr(import_module(name), "__path__", [])):
        if not child.name.startswith(("__", "test_")) and child.name not in ("tests", "conftest"):
            _import_tree(f"{name}.{child.name}")
