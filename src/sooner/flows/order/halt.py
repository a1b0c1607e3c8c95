"""Ending a run from inside a call, in a way that the flow's code cannot catch and go on from."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn, Self

from sooner.client.control_flow import Suspended
from sooner.core.attempts import Ending, Failure
from sooner.flows import failures
from sooner.flows.journal.writer import OverLimit
from sooner.flows.run import Run
from sooner.store.flows.entries import Entry
from sooner.store.flows.journal import ClaimLost


class Halt:
    def __init__(self, run: Run, unwind: Callable[[], None]) -> None:
        """`unwind` wakes the flow's other branches, so that they find it halted."""
        self._run = run
        self._unwind = unwind
        self.why: Suspended | None = None  # once set, nothing new starts

    def stop(self) -> None:
        """Halt the flow, and leave it to the caller to unwind its task."""
        self.why = self.why or Suspended("interrupted")

    def now(self, ending: Ending, failure: Failure | None = None) -> NoReturn:
        why = self.why = self.why or Suspended(ending, failure)
        self._unwind()
        main, task = self._run.main, asyncio._get_running_loop() and asyncio.current_task()
        if task and isinstance(main, asyncio.Task) and task is not main:
            raise asyncio.CancelledError from None
        # A new exception each time, as one that was kept would keep the task's frames alive.
        raise Suspended(why.ending, why.failure) from None

    def check(self) -> None:
        if self.why:
            self.now(self.why.ending)

    def fail(self, type_: str, message: str) -> NoReturn:
        """Fail the job for good."""
        self.now("failed", Failure(type_, message))

    def changed(self, entry: Entry, how: str) -> NoReturn:
        self.fail(failures.CHANGED, failures.changed(entry, how))

    def storing(self) -> Self:
        """Use as a `with` block, in which a lost claim or a limit halts the flow."""
        return self

    def __enter__(self) -> None: ...

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, ClaimLost):
            self.now("interrupted")
        if isinstance(error, OverLimit):
            self.fail("StepLimit", str(error))

    @contextmanager
    def on_error(self) -> Iterator[None]:
        """For work in the background, whose exceptions have no caller to go to."""
        with suppress(Suspended):
            try:
                with self.storing():
                    yield
            except Exception as error:
                self.now("failed", Failure.of(error))
