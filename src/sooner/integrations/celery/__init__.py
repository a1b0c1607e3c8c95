"""Sooner beside Celery: record its traffic, and if asked, send the shortest tasks first."""

import os
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Literal

from celery import Celery

from sooner.client.app import default_url, retention
from sooner.core import checks
from sooner.errors import InvalidInput, StoreError
from sooner.integrations.celery.publishing import Publisher
from sooner.integrations.celery.sidecar import Sidecar
from sooner.integrations.celery.signal_handlers import SignalHandlers, installed
from sooner.store import database_at

__all__ = ["install"]


def install(
    app: Celery,
    url: str | os.PathLike[str] | None = None,
    *,
    mode: Literal["shadow", "routing"] = "shadow",
    sizes: Mapping[str, Callable[..., float | None]] | None = None,
    labels: Mapping[str, Callable[..., str]] | None = None,
    keep_arguments: bool = False,
    keep_for: checks.Seconds = timedelta(days=7),
    keep_jobs: int = 1_000_000,
) -> None:
    """Record the app's tasks in a store. Call it where producers and workers both import it.

    The store is `url`, else $SOONER_URL, else sooner.db beside the calling module; nothing is
    opened until the first task. `sizes` and `labels` map a task's name to a function of its
    arguments, which returns a number or a category that predicts the call's run time. Arguments,
    and the error messages that may quote them, are stored only with `keep_arguments`.
    """
    if not isinstance(app, Celery):
        raise InvalidInput(f"install() takes a Celery app, got {type(app).__name__}")
    if app in installed:
        raise InvalidInput("Sooner is already installed in this Celery app")
    if mode not in ("shadow", "routing"):
        raise InvalidInput(f"mode must be 'shadow' or 'routing', got {mode!r}")
    if url in ("shadow", "routing"):
        raise InvalidInput(f"install() takes a store after the app: write mode={url!r}")
    if url is None and (url := default_url(sys._getframe(1).f_globals)) is None:
        raise StoreError(
            "this app is inside site-packages, which is no place for its data:"
            " pass a URL to install(), or set $SOONER_URL"
        )
    hints = _by_task(sizes, "sizes"), _by_task(labels, "labels")
    sidecar = Sidecar(database_at(url), retention(keep_for, keep_jobs), bool(keep_arguments))
    publisher = Publisher(sidecar, mode == "routing", *hints)
    publisher.attach(app)
    SignalHandlers(app, sidecar, publisher).connect()


def _by_task(functions: object, option: str) -> dict[str, Callable[..., object]]:
    functions = {} if functions is None else functions
    if not isinstance(functions, Mapping) or not all(
        isinstance(task, str) and callable(function) for task, function in functions.items()
    ):
        raise InvalidInput(f"{option} must map task names to functions of the task's arguments")
    return dict(functions)
