"""What happens to each of a run's calls, from its beginning until its ending reaches the flow."""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from time import monotonic
from typing import NoReturn

from sooner.client.context import CurrentJob
from sooner.core.attempts import Failure
from sooner.errors import InvalidInput
from sooner.flows import failures
from sooner.flows.journal import exceptions
from sooner.flows.journal.journal import Journal
from sooner.flows.journal.version_2 import Ambiguous
from sooner.flows.journal.writer import Writer, retrying
from sooner.flows.order.branches import current_step, origin
from sooner.flows.order.cancel import Cancel
from sooner.flows.order.halt import Halt
from sooner.flows.order.pending import Pending, Wait
from sooner.flows.order.reactions import Reactions
from sooner.flows.order.slot import Slot
from sooner.flows.run import Run
from sooner.store.flows.entries import Entry, EntryKind


class Calls:
    """It never waits for a turn. That is for `Sequencer` on a loop, and for `Turns` on threads."""

    def __init__(
        self, job: CurrentJob, run: Run, journal: Journal, writer: Writer, halt: Halt
    ) -> None:
        self.job, self.run, self.journal, self.writer, self.halt = job, run, journal, writer, halt
        self.slot, self.cancel, self.reactions = Slot(run, halt), Cancel(), Reactions(journal)
        self.running: dict[Entry, float] = {}  # steps, and when each started
        self.replay_seconds: float | None = None  # until the first thing that was not stored
        self._announced = self._advanced = self._joined = False

    def begin(
        self,
        kind: EntryKind,
        name: str,
        arguments: str | None,
        keys: Collection[str] | None,
        old_digest: Callable[[], str] | None,
        *,
        early: bool,
    ) -> Entry:
        """Return a call's entry. With no `arguments`, it is known by the call before it."""
        step, before = current_step.get(), origin.get()
        identity, scope = before if arguments is None else arguments, step.key if step else ""
        call = Entry("", kind, name, 0, None, 0.0, identity, scope, before)
        try:
            entry = self.journal.find(call, keys, old_digest, early=early and keys is None)
        except Ambiguous:
            self.halt.changed(call, failures.AMBIGUOUS)
        if entry is call:
            entry.started_at = self.run.now()
            with self.halt.storing():
                self.writer.note(entry)
        elif scope and not entry.number:  # store whose it is, or a later step could get it too
            self.writer.note(entry)
        if not entry.finished:
            entry.error = None
            self._joined |= kind == "join"
        origin.set(entry.key)
        return entry

    def find(self, kind: EntryKind, name: str = "", identity: str = "") -> Entry:
        """As `begin`, for what is not a call. A new entry is stored only if it comes to matter."""
        return self.journal.find(Entry("", kind, name, 0, None, self.run.now(), identity))

    def rivals(self, step: Entry) -> list[Entry]:
        """Return the stored calls of which one that has never started may be a changed copy."""
        if step.attempt is not None:
            return []
        keyed = step.name in self.journal.keyed  # then a new key is a new call; 0.2 stored no keys
        return [each for each in self.journal.left_over(step.name) if not (keyed and each.number)]

    def start_step(self, entry: Entry) -> None:
        self.halt.check()
        if rivals := self.rivals(entry):
            self.halt.changed(entry, failures.other_arguments(entry, rivals))
        if entry.attempt is not None and self.journal.committed_later(entry):
            self.halt.changed(entry, failures.REPEATED)
        if self.cancel.raised and self.cancel.is_out_of_time:
            self.halt.now("cancelled", Failure("Cancelled", failures.OUT_OF_TIME))
        self._catch_up()
        if not self._announced and self.run.runner:
            self._announced = True
            self.run.runner.stepping(self.run)
        self.running[entry] = monotonic()
        entry.attempt, entry.started_at = self.job.attempt, self.run.now()
        self.writer.note(entry)

    def end_step(self, entry: Entry) -> None:
        if (began := self.running.pop(entry, None)) is not None:
            self.slot.longest_step = max(self.slot.longest_step, monotonic() - began)

    def advance(self) -> None:
        """A job that gets further has all its retries again, or a long one would run out."""
        claim, self.job.retries_left = self.run.claim, self.run.retries
        self.writer.resets_retries |= claim.failures + claim.crashes + claim.losses > 0
        claim.failures = claim.crashes = claim.losses = 0
        if self.run.runner and not self._advanced:
            self._advanced = True
            self.run.runner.advanced(self.run)

    def new_pending(self) -> Pending:
        return Pending(self.run, self.writer)

    def set_deadline(self, entry: Entry, seconds: float | None) -> None:
        """A wait keeps the deadline that it had, unless the code now asks for a later one."""
        if entry.until is None and entry.attempt is None:
            entry.started_at = self.run.now()
        asked = None if seconds is None else entry.started_at + seconds
        if asked is None or entry.until is None or asked > entry.until + 0.001:
            entry.until = asked

    def start_waiting(self, entry: Entry) -> None:
        """The store wakes a suspended flow for the waits that carry its latest attempt."""
        self._catch_up()
        if entry.attempt != self.job.attempt:
            entry.attempt = self.job.attempt
            self.writer.note(entry)

    def stop_waiting(self, entry: Entry) -> None:
        if entry.attempt == self.job.attempt and not entry.finished:
            entry.attempt = None
            self.writer.note(entry)

    def suspend(self, waits: list[Wait]) -> NoReturn:
        """Store what the flow is waiting for, and leave the slot. This blocks."""
        if self.cancel.raised:
            self.halt.now("cancelled", failures.cancelled(None))
        for wait in waits:
            if not wait.abandoned:
                self.start_waiting(wait.entry)
                self.writer.note(wait.entry)
        self.writer.flush()
        if self._joined:
            journals = self.run.producer.backend.store.journals
            groups = [wait.unfinished for wait in waits if wait.unfinished]
            try:
                retrying(partial(journals.watch, self.run.claim, groups))
            except InvalidInput as error:
                self.halt.fail("InvalidJoin", str(error))
        self.halt.now("suspended")

    def finish(self, entry: Entry, wait: Wait | None = None, outside: int = 0) -> None:
        """Complete an ending that is about to reach the flow for the first time."""
        self._catch_up()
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
        """Note that an ending reaches the flow now."""
        with self.journal.lock:
            if self.journal.reach(entry):
                self.writer.note(entry)

    def raising(self, entry: Entry, error: BaseException | None) -> BaseException:
        """Return what an ending raises in the flow: `error`, or else what is stored."""
        try:
            if error is None:
                error = exceptions.decode(entry.error) if entry.error else asyncio.CancelledError()
        except exceptions.NotStored as lost:
            self.halt.changed(entry, f"raised what cannot be raised again: {lost}")
        self.reactions.saw(entry, error)
        origin.set(entry.origin if entry.interrupted else f"{entry.key} raised")
        return error

    def abandoned(self, entry: Entry, error: BaseException) -> None:
        """Note a call that the flow has cancelled. What follows it is known by the call before.

        After I/O outside steps, one run may get as far as the call and another may not.
        """
        self.reactions.saw(entry, error)
        origin.set(entry.origin)

    def note_cancelled(self, entry: Entry, error: BaseException | None = None) -> None:
        self.cancel.note_raised()
        self.job.cancelled = True
        self.reactions.saw(entry, error)

    def undo(self, error: BaseException | None, scope: str = "") -> None:
        """Have the calls whose exceptions end a scope run again, if nothing has reacted to them."""
        entries = self.reactions.to_undo(error, scope)
        if not scope and self.cancel.raised and all(each.kind != "cancel" for each in entries):
            return  # it has cleaned up, so it has no retry; and a crash here must replay the same
        with self.journal.lock:
            if not scope:  # or the retry would begin with its timeouts spent
                everything = self.journal.entries.values()
                entries += [
                    each for each in everything if each.kind == "timer" and not each.finished
                ]
            for entry in entries:
                if entry.result is None or entry.error:
                    entry.finished_at = entry.position = entry.until = entry.result = None
                    entry.attempt = entry.attempt if entry.kind == "step" else None
                entry.interrupted = False
                if entry.key in self.journal.entries:
                    self.writer.note(entry)

    def _catch_up(self) -> None:
        if self.replay_seconds is None:
            self.replay_seconds = (monotonic() - self.run.began) * self.run.claim.is_flow
