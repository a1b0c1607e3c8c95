"""What happens to each of a run's calls, from its beginning until its ending reaches the flow.

A call is a step or a wait. Its ending is a result or an exception. Each asyncio task and each
thread of a flow is a branch, and a branch's origin stands for the last call that it made.
"""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import NoReturn

from sooner.client.context import CurrentJob
from sooner.codec.secrets import MissingKey
from sooner.core.attempts import Failure
from sooner.errors import InvalidInput
from sooner.flows.halt import Halt
from sooner.flows.journal import exceptions
from sooner.flows.journal.arguments import differing
from sooner.flows.journal.journal import Journal
from sooner.flows.journal.output import Output
from sooner.flows.journal.stand_ins import NotStored
from sooner.flows.journal.writer import Writer, retrying
from sooner.flows.order.cancel import Cancel
from sooner.flows.order.pending import Wait
from sooner.flows.order.reactions import Reactions
from sooner.flows.run import CLEANUP_SECONDS, PATIENCE_SECONDS, Run
from sooner.store.flows.entries import Entry, EntryKind

LEAVE_SECONDS = 1.0  # a stopping worker starts no step with less of its grace period left

CANCELLED = "a caller stopped it as it ran"
UNREACHED = (
    f"has not been made again, and for {PATIENCE_SECONDS:g} s the flow has waited for something"
    " outside its steps. Move that work into a step, or bring the call back, and retry the job"
)

current_step: ContextVar[Entry | None] = ContextVar("sooner.step", default=None)
origin: ContextVar[str] = ContextVar("sooner.origin", default="")


@contextmanager
def within(step: Entry) -> Iterator[None]:
    """Run a block as part of a step, so that its timers and threads are not recorded for replay."""
    outer, before = current_step.set(step), origin.set(step.key)
    try:
        yield
    finally:
        origin.reset(before)
        current_step.reset(outer)


class Calls:
    """The bookkeeping of calls. Their order is kept by `Sequencer` or, on threads, by `Turns`."""

    def __init__(self, job: CurrentJob, run: Run) -> None:
        self.job, self.run, self.backend = job, run, run.producer.backend
        self.halt, self.cancel, self.journal = Halt(run), Cancel(), Journal()
        self.output = Output(run, self._store_events)
        self.writer = Writer(run, self.journal, self.output.take)
        self.reactions = Reactions(self.journal)
        self.running: dict[Entry, float] = {}  # the steps that are running, and when each started
        self.replay_seconds: float | None = None  # how long the replay took; None until it ends
        self.has_stored_step = self.has_joined = self._is_announced = False
        self.paused = self._paused_at = self._resumed_at = self._longest_step = 0.0

    def find(self, kind: EntryKind, name: str = "", identity: str = "") -> Entry:
        """Return the journal entry of a timer, finished thread or cancel: stored, or else new."""
        return self.journal.find(Entry("", kind, name, 0, None, self.run.now(), identity))

    def rivals(self, step: Entry) -> list[Entry]:
        """For a new call of a step, return its unused stored calls, which had other arguments."""
        if step.attempt is not None:
            return []
        # If the step declares key=, a new key is a new call. Only Sooner 0.2's calls had no key.
        has_key = self.journal.keys.get(step.name) is not None
        return [each for each in self.journal.left_over(step.name) if not (has_key and each.number)]

    def start_step(self, entry: Entry) -> None:
        self.halt.check()
        if rivals := self.rivals(entry):
            self.halt.changed(entry, _other_arguments(entry, rivals))
        if entry.attempt is not None and self.journal.committed_later(entry):
            self.halt.changed(
                entry,
                "was rolled back, and an equal call after it was committed, so running it again"
                " could repeat its writes. Leave a failed transaction to the job's retries, not to"
                " a loop in the flow",
            )
        if self.cancel.raised and self.cancel.is_out_of_time:
            why = f"a caller stopped it, and its clean-up steps took over {CLEANUP_SECONDS:g} s"
            self.halt.now("cancelled", Failure("Cancelled", why))
        self._end_replay()
        self._announce()
        self.running[entry] = monotonic()
        # If the flow paused for other jobs before this step, count the step from the pause's end.
        entry.attempt, entry.started_at = self.job.attempt, max(entry.started_at, self._resumed_at)
        self.writer.note(entry)

    def end_step(self, entry: Entry) -> None:
        if (began := self.running.pop(entry, None)) is not None:
            self._longest_step = max(self._longest_step, monotonic() - began)

    def advance(self) -> None:
        """Reset the job's retry count after progress, or a long flow would run out of retries."""
        self.writer.reset_retries()
        claim, self.job.retries_left = self.run.claim, self.run.retries
        claim.failures = claim.crashes = claim.losses = 0
        self._announce()

    def set_deadline(self, entry: Entry, seconds: float | None) -> None:
        """Set a wait's deadline. A resume keeps the stored one, unless `seconds` extends it."""
        if entry.until is None and entry.attempt is None:
            entry.started_at = self.run.now()
        asked = None if seconds is None else entry.started_at + seconds
        if asked is None or entry.until is None or asked > entry.until + 0.001:
            entry.until = asked

    def start_waiting(self, entry: Entry) -> None:
        """Mark a wait as this attempt's, since only such waits can wake a suspended flow."""
        self._end_replay()
        if entry.attempt != self.job.attempt:
            entry.attempt = self.job.attempt
            self.writer.note(entry)

    def suspend(self, waits: list[Wait]) -> NoReturn:
        """Store what the flow is waiting for, and leave the slot. This blocks."""
        if self.cancel.raised:
            self.halt.now("cancelled", Failure("Cancelled", CANCELLED))
        for wait in waits:
            if not wait.cancelled():
                self.start_waiting(wait.entry)
                self.writer.note(wait.entry)
        self.writer.flush()
        if self.has_joined:
            groups = [wait.unfinished for wait in waits if wait.unfinished]
            try:
                retrying(self.run.journals.watch, self.run.claim, groups)
            except InvalidInput as error:
                self.halt.fail("InvalidJoin", str(error))
        self.halt.now("suspended")

    def finish(self, entry: Entry, wait: Wait | None = None, outside: int = 0) -> None:
        """Record a step's or wait's outcome, just before the flow sees it for the first time."""
        self._end_replay()
        with self.journal.lock:
            if not entry.finished:
                if wait:
                    wait.finish()
                entry.attempt, entry.finished_at = self.job.attempt, self.run.now()
                self.writer.count(entry)
                self.writer.note(entry, wait.message if wait else None)
                if entry.kind in ("sleep", "receive", "join") and not entry.error:
                    self.advance()
            if entry.outside != outside:
                entry.outside = outside
                self.writer.note(entry)

    def reach(self, entry: Entry) -> None:
        """Record that the flow now sees a call's outcome, so that a resume keeps the same order."""
        with self.journal.lock:
            if self.journal.reach(entry):
                self.writer.note(entry)

    def raising(self, entry: Entry, error: BaseException | None) -> BaseException:
        """Return what a failed call raises: `error` if given, or else its stored exception."""
        try:
            if error is None:
                error = exceptions.decode(entry.error) if entry.error else asyncio.CancelledError()
        except NotStored as lost:
            self.halt.changed(entry, f"raised what cannot be raised again: {lost}")
        except MissingKey as missing:
            self.halt.lacks_key(missing)
        self.reactions.saw(entry, error)
        origin.set(entry.origin if entry.interrupted else f"{entry.key} raised")
        return error

    def abandon(self, entry: Entry, error: BaseException) -> None:
        """Note that the flow has cancelled a wait, or a step that was not running.

        A call is identified partly by `origin`, the call before it. Another run may be cancelled
        before it gets here, so `origin` is set back, and the next call matches in both runs.
        """
        if self.halt.why:
            return
        if self.journal.is_premature(entry):
            origin.set(self.journal.give_back(entry))
        else:
            self.journal.pass_over(entry)
            origin.set(entry.origin)
        self.reactions.saw(entry, error)
        if entry.kind != "step" and entry.attempt == self.job.attempt and not entry.finished:
            entry.attempt = None  # so that the store does not wake the flow for this wait
            self.writer.note(entry)

    def note_cancelled(self, entry: Entry, error: BaseException | None = None) -> None:
        self.cancel.note_raised()
        self.job.cancelled = True
        self.reactions.saw(entry, error)

    def undo(self, error: BaseException | None, scope: str = "") -> None:
        """Erase the stored errors that ended the flow or a step, so a retry repeats the calls."""
        entries = self.reactions.to_undo(error, scope)
        if not scope and self.cancel.raised and all(each.kind != "cancel" for each in entries):
            return  # a flow that has cleaned up after a cancel cannot be retried, so erase nothing
        with self.journal.lock:
            if not scope:
                # Reset unfinished timers too, or the retry's timeouts would keep old deadlines.
                timers = (each for each in self.journal.entries.values() if each.kind == "timer")
                entries += [each for each in timers if not each.finished]
                self.writer.behind |= bool(self.journal.entries)
            for entry in entries:
                if entry.result is None or entry.error:
                    entry.finished_at = entry.position = entry.until = entry.result = None
                    entry.attempt = entry.attempt if entry.kind == "step" else None
                entry.interrupted = False
                if entry.key in self.journal.entries:
                    self.writer.note(entry)

    @property
    def must_leave(self) -> bool:
        """Whether to end the run now: the worker may stop mid-step, or a test forces a resume."""
        needed = max(LEAVE_SECONDS, 2 * self._longest_step)
        return monotonic() + needed >= self.run.leave_by or self.owes_resume

    @property
    def owes_resume(self) -> bool:
        return self.run.resume_every_step and self.has_stored_step

    @property
    def must_give_way(self) -> bool:
        return self.run.slot_wanted or self.must_leave

    def give_way(self) -> Future[None]:
        """Pause the flow and lend its slot until the future is done, or else end the run."""
        if self.must_leave or not self.run.runner:
            self.halt.now("yielded")
        self._paused_at = self.run.now()
        return self.run.runner.pause(self.run)

    def end_pause(self) -> float:
        """Note that the flow has its slot back, and return for how many seconds it was paused."""
        self._resumed_at = self.run.now()
        self.paused += (seconds := self._resumed_at - self._paused_at)
        return seconds

    def _announce(self) -> None:
        if self.run.runner and not self._is_announced:
            self._is_announced = True
            self.run.runner.stepping(self.run)

    def _end_replay(self) -> None:
        if self.replay_seconds is None:
            self.replay_seconds = monotonic() - self.run.began if self.run.claim.is_flow else 0.0

    def _store_events(self) -> None:
        with self.halt.on_error():
            self.writer.flush()


def _other_arguments(entry: Entry, rivals: list[Entry]) -> str:
    differences = [differing(entry.arguments or "", e.arguments or "") for e in rivals if e.number]
    if not differences:
        return (
            "has other arguments than a call that Sooner 0.2 stored, which this run has not made."
            " Pass the same arguments, and retry the job"
        )
    if not (fewest := min(differences, key=len)):
        return (
            "equals a stored call that another branch may have made. Pass an argument that tells"
            " the branches' calls apart"
        )
    names = ", ".join(map(repr, fewest))
    return (
        f"has another value for {names} than a stored call that this run has not made. Pass the"
        " same value, as by getting it from a step, or name the parameters that tell calls apart"
        " with @sooner.step(key=[...]), and retry the job"
    )
