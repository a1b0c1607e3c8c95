"""Running a Django project's jobs inside its tests."""

from __future__ import annotations

from typing import Any, Self

from django.tasks import TaskResult

from sooner.core.checks import Seconds
from sooner.errors import SoonerError
from sooner.integrations.django.backend import backend_named, bridges
from sooner.integrations.django.bridge import ScratchBridge
from sooner.integrations.django.config import under_test
from sooner.integrations.django.transactions import awaiting_commit
from sooner.testing import Drain, run_all

__all__ = ["InlineWorker"]


class InlineWorker:
    """Gives a `with` block an empty store, and runs its jobs when asked to."""

    def __init__(self, backend: str | None = None) -> None:
        self._alias = backend

    def __enter__(self) -> Self:
        if not under_test():
            raise SoonerError("InlineWorker needs Django's test runner, or pytest-django")
        self._backend = backend_named(self._alias)
        self._before = self._backend.bridge
        self._bridge = bridges[self._backend.key] = self._backend.build(ScratchBridge)
        return self

    def __exit__(self, *_: object) -> None:
        bridges[self._backend.key] = self._before
        self._bridge.close()

    def run(
        self, *, fast_forward: bool | Seconds = False, resume_every_step: bool = False
    ) -> list[TaskResult[..., Any]]:
        """Run the jobs that are due and those that they enqueue, and return their results.

        They run on this thread, so they see the test's transaction. With `fast_forward`,
        `run_after` and the waits between retries are skipped: all, or so many seconds of them.
        With `resume_every_step`, a flow is resumed from its top after every step.
        """
        if self._backend.bridge is not self._bridge:
            raise SoonerError("enter InlineWorker after overriding TASKS, and run it in its block")
        app = self._bridge.app
        drain = Drain(app, fast_forward, False, resume_every_step, self._commit)
        return [self._backend.get_result(job.id) for job in run_all(app, drain)]

    def _commit(self) -> None:
        for pending in awaiting_commit(self._bridge):  # a TestCase never commits
            pending()
