"""What passes between one run of a job and whoever runs it: a worker, or a test."""

import math
import os
from collections.abc import Coroutine
from concurrent.futures import Future
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct, field

from sooner.client.producer import Producer
from sooner.core.attempts import Claim
from sooner.store.flows.journal import Journals

if TYPE_CHECKING:  # a supervisor imports this module, and starts sooner without asyncio
    from asyncio import Task

CLEANUP_SECONDS = 60.0  # how long a cancelled flow may go on running steps
PATIENCE_SECONDS = 30.0  # how long a flow waits for a branch that is in I/O outside its steps

_forks: list[None] = []  # grows in each forked child; its length is cheaper than os.getpid()
os.register_at_fork(after_in_child=lambda: _forks.append(None))


class Runner(Protocol):
    """What a flow asks of its worker. Any thread may call these, and none of them may block."""

    def stepping(self, run: "Run", /) -> None:
        """Note that this job is running steps, so it can be asked to pause between them."""

    def pause(self, run: "Run", /) -> Future[None]:
        """Lend the job's slot to others. The future is done once the job may go on."""


class Run(Struct):
    producer: Producer
    claim: Claim
    retries: int  # as many as the task allows
    offset: float  # add this to the monotonic clock to get the store's time
    runner: Runner | None = None
    killable: bool = False  # a cancel kills its process, so only a resume can clean up
    began: float = 0.0
    main: "Task[Any] | int | None" = None  # the task, or the thread, that calls the job's function
    coroutine: Coroutine[Any, Any, Any] | None = None  # of an async job's function
    slot_wanted: bool = False  # the worker asks the flow to lend its slot to shorter work
    leave_by: float = math.inf  # when a stopping worker's grace ends, on the monotonic clock
    resume_every_step: bool = False  # this and `fast_forward` are options of `run_jobs`
    fast_forward: bool = False
    forks: int = field(default_factory=_forks.__len__)

    @property
    def forked(self) -> bool:
        """Whether the caller is in a child process that the job has forked."""
        return self.forks != len(_forks)

    @property
    def on_side_thread(self) -> bool:
        """Whether the caller is on a thread that a sync job started, not on the job's own."""
        return isinstance(self.main, int) and self.main != get_ident()

    @property
    def journals(self) -> Journals:
        return self.producer.backend.store.journals

    def now(self) -> float:
        """Return the current time by the database's clock."""
        return monotonic() + self.offset
