"""The way in to flows, for a worker and for `current_job()`."""

import threading
from typing import Any

from sooner.client.context import CurrentJob
from sooner.client.control_flow import Suspended
from sooner.client.task import Enqueuer
from sooner.codec.codecs import encode_message
from sooner.flows import children
from sooner.flows.flow import Flow
from sooner.flows.run import Run

_opening = threading.Lock()


class Host(Run):
    """Every job has one. Its flow is made at the first step, so other jobs pay nothing more."""

    flow: Flow | None = None

    @property
    def is_flow(self) -> bool:
        return self.claim.is_flow or (self.flow is not None and self.flow.has_calls)

    @property
    def halted(self) -> Suspended | None:
        """Why the run is ending, whatever exception its task has made of that."""
        return self.flow.halt.why if self.flow else None

    def open(self, job: CurrentJob) -> Flow:
        if self.flow is None:
            with _opening:
                self.flow = self.flow or Flow(job, self)
        return self.flow

    def verdict(self, error: BaseException | None) -> BaseException | None:
        """Return what to judge the run by, if its task ends with this error or with none."""
        return (self.flow and self.flow.verdict(error)) or error

    def cancel(self, job: CurrentJob) -> None:
        """Raise a cancel in the flow, which may then clean up. Any thread may call this."""
        self.open(job).ask_to_cancel()

    def stop(self, job: CurrentJob) -> None:
        """Let no further step begin. Any thread may call this."""
        self.open(job).halt.stop()

    def report(self, job: CurrentJob, fraction: float, message: str) -> None:
        self.open(job).reporter.report(fraction, message)

    def emit(self, job: CurrentJob, value: object) -> None:
        self.open(job).emit(encode_message("emit an event", value, job.backend.max_payload))

    def call(self, child: Enqueuer[..., Any], args: Any, kwargs: Any, *, is_async: bool) -> Any:
        return children.call(child, args, kwargs, is_async=is_async)
