"""Running a Django project's jobs inside its tests."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Self

from django.tasks import TaskResult

from sooner.core.checks import Seconds
from sooner.errors import SoonerError
from sooner.integrations.django.backend import backend_named
from sooner.integrations.django.config import under_test
from sooner.integrations.django.transactions import awaiting_commit
from sooner.testing import run_jobs, temporary_store

__all__ = ["InlineWorker"]


class InlineWorker(ExitStack):
    """Gives a `with` block an empty store, and runs its jobs when asked to."""

    def __init__(self, backend: str | None = None) -> None:
        super().__init__()
        self._alias = backend

    def __enter__(self) -> Self:
        if not under_test():
            raise SoonerError("InlineWorker needs Django's test runner, or pytest-django")
        self._backend = backend_named(self._alias)
        self._earlier = set(awaiting_commit(self._backend.bridge))
        self._database = self.enter_context(temporary_store(self._backend.app)).database
        return self

    def run(
        self, *, fast_forward: bool | Seconds = False, resume_every_step: bool = False
    ) -> list[TaskResult[..., Any]]:
        """Run the jobs that are due and those that they enqueue, and return their results.

        They run on this thread, so they see the test's transaction. The options go to `run_jobs`.
        """
        app = self._backend.app
        if app.database is not self._database:
            raise SoonerError("enter InlineWorker after overriding TASKS, and run it in its block")
        for pending in awaiting_commit(self._backend.bridge):  # a TestCase never commits
            if pending not in self._earlier:
                pending()
        jobs = run_jobs(app, fast_forward=fast_forward, resume_every_step=resume_every_step)
        return [self._backend.get_result(job.id) for job in jobs]
