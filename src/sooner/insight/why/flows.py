"""A job's steps, and what it is suspended for, as `why` tells them."""

from collections.abc import Iterator

from msgspec import Struct

from sooner.core.records import Progress
from sooner.insight.report.tables import moment
from sooner.insight.report.terminal import labelled
from sooner.store.engines.database import Session
from sooner.store.queries import flows, job_detail
from sooner.store.queries.flows import Step
from sooner.store.queries.job_detail import JobDetail
from sooner.support import text
from sooner.support.text import count, duration

MAX_SHOWN = 50  # this many of the latest steps are read, and as many unread messages
MAX_PRINTED = 20


class FlowState(Struct):
    steps: list[Step] = []  # its latest steps, oldest first, without their values
    total: int = 0  # how many steps and waits it has begun
    messages: list[Step] = []  # the first messages that it has not received, without their values
    unread: int = 0  # how many messages it has not received
    progress: Progress | None = None
    suspended: bool = False
    joining: int = 0  # how many unfinished jobs it waits for
    deadline: float | None = None  # while suspended: when a timer such as asyncio.timeout is due

    @property
    def progress_text(self) -> str:
        return text.progress(self.progress.fraction, self.progress.message) if self.progress else ""

    @property
    def unread_text(self) -> str:
        return flows.unread_text(self.messages, self.unread)


def read(session: Session, job: JobDetail) -> FlowState | None:
    """Return None for a job that has no step, no unread message and no progress."""
    progress = None if job.fraction is None else Progress(job.fraction, job.message)
    messages, unread = flows.first_unread(session, job.timing.seq, MAX_SHOWN)
    steps, total = flows.latest_calls(session, job.timing.seq, MAX_SHOWN)
    if not (steps or messages or progress):
        return None
    deadline = job_detail.open_waits(session, job).get("timer")
    suspended = job.row.deferred_by == "suspension"
    return FlowState(steps, total, messages, unread, progress, suspended, job.joining, deadline)


def waits_text(flow: FlowState, now: float) -> str:
    """Say what a suspended flow waits for, in sentences that each begin with a space."""

    def told(wait: Step) -> str:
        left = None if wait.until is None else duration(max(0.0, wait.until - now))
        if wait.kind == "sleep":
            return f"a sleep that ends in {left}"
        if wait.kind == "join":
            return f"{count(flow.joining, 'job')} still to finish"
        return f"the message {wait.names}" + (f", which times out in {left}" if left else "")

    waits = dict.fromkeys(told(step) for step in flow.steps if step.state == "waiting")
    said = f" It waits for {' and '.join(list(waits)[:3])}." if waits else ""
    if flow.deadline is not None:
        said += f" Its own code has set a deadline in {duration(max(0.0, flow.deadline - now))}."
    return said


def lines(flow: FlowState, now: float) -> Iterator[str]:
    if steps := flow.steps[-MAX_PRINTED:]:
        yield "Steps" + (f", the last {len(steps)} of {flow.total:,}" * (flow.total > len(steps)))
    for step in steps:
        seconds = step.seconds(now)
        usual = {"succeeded": "took", "waiting": "has waited", "running": "has run for"}
        how = f"{usual.get(step.state, f'{step.outcome} after')} {duration(seconds)}"
        told = step.title if step.kind == "cancel" else f"{step.title} {how}"
        told = f"{step.title}: {step.outcome}" if seconds is None else told
        yield labelled(moment(step.started_at, "%H:%M:%S"), told, 14)
