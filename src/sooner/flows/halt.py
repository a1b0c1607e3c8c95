"""Ending a run from inside one of its calls, so that the flow's code cannot catch it and go on."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from sooner.client.control_flow import Suspended
from sooner.codec.secrets import MissingKey
from sooner.core.attempts import Ending, Failure
from sooner.flows.run import Run
from sooner.store.flows.entries import Entry
from sooner.store.flows.journal import ClaimLost

CHANGED = "StepChanged"
RESTART = "start the job afresh with retry(restart=True)"


class OverLimit(Exception):
    """The job has stored all that one job may."""


class Halt:
    """Once a flow has halted, each of its later calls raises, always for the first reason."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.why: Suspended | None = None
        self.wakers: list[Callable[[], None]] = []  # these wake waiting tasks and threads

    def stop(self) -> None:
        """Make the flow's later steps and waits raise. The caller must end the job's task."""
        self.why = self.why or Suspended("interrupted")

    def now(self, ending: Ending, failure: Failure | None = None) -> NoReturn:
        why = self.why = self.why or Suspended(ending, failure)
        for wake in list(self.wakers):
            wake()
        main, task = self._run.main, asyncio._get_running_loop() and asyncio.current_task()
        # A branch ends as cancelled, or asyncio would log its exception as unhandled.
        if task and task is not main and (isinstance(main, asyncio.Task) or task.cancelling()):
            raise asyncio.CancelledError from None
        # Raise a copy, because the traceback of `self.why` would keep the task's frames alive.
        raise Suspended(why.ending, why.failure) from None

    def check(self) -> None:
        if self.why:
            self.now(self.why.ending)

    def fail(self, type_: str, message: str) -> NoReturn:
        """Fail the job, with no retry."""
        self.now("failed", Failure(type_, message))

    def lacks_key(self, error: MissingKey) -> NoReturn:
        """Hand the job back, for a worker that can decrypt its secrets."""
        self.now("unstarted", Failure("MissingKey", str(error)))

    def changed(self, entry: Entry, how: str) -> NoReturn:
        """Fail the job because a step or wait does not match what an earlier run stored."""
        self.fail(CHANGED, f"a call of {title(entry)} {how}. Or else {RESTART}")

    @contextmanager
    def storing(self) -> Iterator[None]:
        """End the run if the block finds that the job's claim is lost or a storage limit is hit."""
        try:
            yield
        except ClaimLost:
            self.now("interrupted")
        except OverLimit as error:
            self.fail("StepLimit", str(error))

    @contextmanager
    def on_error(self) -> Iterator[None]:
        """End the run if this background work raises, since no caller could catch the exception."""
        with suppress(Suspended):
            try:
                with self.storing():
                    yield
            except Exception as error:
                self.now("failed", Failure.of(error))


def title(entry: Entry) -> str:
    if entry.kind == "step":
        return f"the step {entry.name}"
    names = ", ".join(map(repr, entry.name.split("\n"))) if entry.kind == "receive" else ""
    return f"{entry.kind}({names})"
