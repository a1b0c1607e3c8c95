"""The way in to flows, for a worker and for `current_job()`."""

import threading
from typing import Any

from sooner.client.context import CurrentJob
from sooner.client.control_flow import Suspended
from sooner.client.task import Enqueuer
from sooner.codec.codecs import MESSAGES
from sooner.flows import waits
from sooner.flows.flow import Flow
from sooner.flows.run import Run

_opening = threading.Lock()


class Host(Run):
    """Every job has a host. It makes a `Flow` at the first step, so plain jobs pay no more."""

    flow: Flow | None = None

    @property
    def is_flow(self) -> bool:
        return self.flow.has_calls if self.flow else self.claim.is_flow

    @property
    def halted(self) -> Suspended | None:
        """Why Sooner ended this run early, if it did, whatever the task raised afterwards."""
        return self.flow.halt.why if self.flow else None

    def open(self, job: CurrentJob) -> Flow:
        if self.flow is None:
            with _opening:
                self.flow = self.flow or Flow(job, self)
        return self.flow

    def verdict(self, error: BaseException | None) -> BaseException | None:
        """Return the exception that decides the run's outcome: the flow's own, or else `error`."""
        return (self.flow and self.flow.verdict(error)) or error

    def cancel(self, job: CurrentJob) -> None:
        """Raise a cancel in the flow, which may then clean up. Any thread may call this."""
        (flow := self.open(job)).cancel.ask()
        if sequencer := flow.sequencer:
            sequencer.poke()

    def stop(self, job: CurrentJob) -> None:
        """Let no further step begin. Any thread may call this."""
        self.open(job).halt.stop()

    def report(self, job: CurrentJob, fraction: float, message: str) -> None:
        self.open(job).output.report(fraction, message)

    def emit(self, job: CurrentJob, value: object) -> None:
        self.open(job).emit(MESSAGES.encode(value, "the event", job.backend.max_payload).decode())

    def call(self, child: Enqueuer[..., Any], args: Any, kwargs: Any, *, is_async: bool) -> Any:
        return waits.call(child, args, kwargs, is_async=is_async)
