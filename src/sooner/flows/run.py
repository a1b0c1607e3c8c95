"""What passes between one run of a job and whoever runs it: a worker, or a test."""

import math
import os
from asyncio import Task
from collections.abc import Coroutine
from concurrent.futures import Future
from time import monotonic
from typing import Any, Protocol

from msgspec import Struct, field

from sooner.client.producer import Producer
from sooner.core.attempts import Claim

CLEANUP_SECONDS = 60.0  # for which a cancelled flow may go on running steps
PATIENCE_SECONDS = 30.0  # for which a flow's other branches wait for one that is outside its steps

_forks = 0  # that this process descends from; cheaper to compare for each job than its pid


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


class Runner(Protocol):
    """The worker's side. A flow calls these from any thread, and none of them may block."""

    def stepping(self, run: "Run", /) -> None:
        """The run is about to begin its first new step, so it can be asked to give way."""

    def advanced(self, run: "Run", /) -> None:
        """The run has stored its first new step, which gives the job all its retries back."""

    def pause(self, run: "Run", /) -> Future[None]:
        """Lend the job's slot to others. The future is done once the job may go on."""


class Run(Struct):
    producer: Producer
    claim: Claim
    retries: int  # the task's
    offset: float  # from the monotonic clock to the store's
    runner: Runner | None = None
    killable: bool = False  # a cancel ends its process, so only the store can tell it is a flow
    began: float = 0.0
    main: Task[Any] | int | None = None  # the task, or the thread, that calls the job's function
    coroutine: Coroutine[Any, Any, Any] | None = None  # of an async job's function
    slot_wanted: bool = False  # by much shorter work
    leave_by: float = math.inf  # when a stopping worker's grace ends, on the monotonic clock
    resume_every_step: bool = False  # for tests, as is the next
    fast_forward: bool = False
    forks: int = field(default_factory=lambda: _forks)

    @property
    def forked(self) -> bool:
        """Whether this is a copy, in a process that the job has forked."""
        return self.forks != _forks

    def now(self) -> float:
        """On the store's clock."""
        return monotonic() + self.offset
