"""One run of a flow: where each of its calls waits for its turn, and how the run ends."""

import asyncio
import math
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from time import monotonic

from msgspec.structs import replace

from sooner.client.context import CurrentJob
from sooner.client.control_flow import Suspended
from sooner.core.attempts import Outcome
from sooner.flows import failures
from sooner.flows.journal.arguments import Digests
from sooner.flows.journal.events import Emitter
from sooner.flows.journal.journal import Journal
from sooner.flows.journal.progress import Reporter
from sooner.flows.journal.writer import OverLimit, Writer, retrying
from sooner.flows.order.branches import callers, current_step, origin
from sooner.flows.order.calls import Calls
from sooner.flows.order.halt import Halt
from sooner.flows.order.sequencer import Sequencer
from sooner.flows.order.turns import Turns
from sooner.flows.run import Run
from sooner.store.flows.entries import Committed, Entry, EntryKind
from sooner.support.threads import in_thread

SIBLING_SECONDS = 10.0  # that an async job which has failed waits for its running steps


class Flow:
    def __init__(self, job: CurrentJob, run: Run) -> None:
        self.run, self.backend = run, run.producer.backend
        self.halt = Halt(run, self._unwind)
        self.journal = Journal()
        self.emitter = Emitter(run, self._store_events)
        self.writer = Writer(run, self.journal, self.emitter.take)
        self.reporter = Reporter(partial(self.backend.store.journals.report, run.claim))
        self.calls = Calls(job, run, self.journal, self.writer, self.halt)
        self.turns = Turns(self.calls)
        self.digests = Digests()
        self.has_calls = False
        self._sequencer: Sequencer | None = None
        self._attaching = threading.Lock()

    def load(self) -> None:
        """Read the journal, before the job's function is called."""
        entries = retrying(partial(self.backend.store.journals.load, self.run.claim))
        self.journal.load(entries)
        # Only now is it known that the last attempt committed these, and so got further.
        if any(type(e) is Committed and e.attempt == self.run.claim.attempt - 1 for e in entries):
            self.calls.advance()
        if self.run.claim.cleans_up:
            self.calls.cancel.ask()
            self.calls.cancel.call = next((e.origin for e in entries if e.kind == "cancel"), "")
        elif any(entry.kind in ("cancel", "clean-up") and entry.finished for entry in entries):
            self.halt.fail("CleanedUp", failures.CLEANED_UP)

    def begin(
        self,
        kind: EntryKind,
        name: str,
        arguments: str | None,
        keys: Collection[str] | None = None,
        old_digest: Callable[[], str] | None = None,
    ) -> Entry:
        """Every step and wait begins here, so none goes on in a run that has halted."""
        was_flow, self.has_calls = self.has_calls or self.run.claim.is_flow, True
        if not was_flow and self.calls.job.cancelled and not self.calls.cancel.is_due:
            self.halt.stop()  # it was stopped as a plain job
        self.halt.check()
        if current_step.get() is None:
            self._attach()
        early = bool((sequencer := self.sequencer) and sequencer.may_be_early)
        step, leaf_since = current_step.get(), math.inf
        if sequencer and sequencer.is_here and step is None:
            leaf_since = sequencer.leaf_since()
        self.calls.reactions.began(step.key if step else "", sys.exception(), leaf_since)
        entry = self.calls.begin(kind, name, arguments, keys, old_digest, early=early)
        if sequencer and not sequencer.is_here:
            sequencer.poke()  # its replay may be waiting for this call
        return entry

    @property
    def sequencer(self) -> Sequencer | None:
        """There is one while the flow has code on an event loop."""
        return self._sequencer if self._sequencer and not self._sequencer.closed else None

    def sequencer_here(self, entry: Entry) -> Sequencer:
        self.halt.check()
        self._attach()
        if (sequencer := self.sequencer) is None or not sequencer.is_here:
            self.halt.fail("InvalidStep", f"{failures.title(entry)} {failures.SECOND_LOOP}")
        return sequencer

    def _attach(self) -> None:
        if self.sequencer:
            return
        main = self.run.main
        loop = main.get_loop() if isinstance(main, asyncio.Task) else asyncio._get_running_loop()
        if loop is None:
            self.turns.called()
        elif not isinstance(loop, asyncio.BaseEventLoop):
            self.halt.fail("InvalidStep", failures.FOREIGN_LOOP)
        else:
            with self._attaching:
                self._sequencer = self.sequencer or Sequencer(self.calls, loop)

    def admit(self, entry: Entry) -> None:
        """Start a sync step, once it may."""
        calls, sequencer = self.calls, self.sequencer
        if entry.key == calls.cancel.call:  # the stored calls that follow are its clean-up
            self.raise_if_cancelled(entry)
        if sequencer is None:
            self.turns.admit(entry)
        elif sequencer.is_here:  # nothing may wait on the loop
            if calls.slot.must_leave and not calls.running:
                self.halt.now("yielded")
        elif sequencer.admit_from_thread(entry):
            return
        self.raise_if_cancelled(entry)
        calls.start_step(entry)

    def take_turn(self, entry: Entry) -> None:
        """Let a sync call's ending reach the flow. Beside a loop, it is its caller that waits."""
        if self.sequencer:
            self.journal.pass_over(entry)
        else:
            self.turns.take(entry)

    def ask_to_cancel(self) -> None:
        self.calls.cancel.ask()
        if sequencer := self.sequencer:
            sequencer.poke()

    def raise_if_cancelled(self, entry: Entry) -> None:
        """Raise a cancel at a sync call. Once it has been raised, so does every wait."""
        calls, cancel, is_step = self.calls, self.calls.cancel, entry.kind == "step"
        if cancel.raised and not is_step:
            raise asyncio.CancelledError
        if not cancel.is_due or (self.sequencer and not self.sequencer.is_here):
            return
        if self.turns.on_side_thread and cancel.call not in ("", entry.key):
            if not is_step:  # the cancel is another thread's, and has been raised before
                raise asyncio.CancelledError
        elif not (is_step and cancel.spares(callers())):
            error = asyncio.CancelledError()
            with self.journal.lock:
                if is_first := cancel.is_due:  # another thread may have raised it just now
                    (told := calls.find("cancel")).origin = entry.key
                    calls.finish(told)
                    calls.note_cancelled(told, error)
            if is_first or not is_step:
                raise error

    def emit(self, text: str) -> None:
        self.halt.check()
        step, journal = current_step.get(), self.journal
        replaying = self.calls.replay_seconds is None and bool(journal.unasked or journal.head)
        with self.halt.storing():
            self.emitter.emit(text, step.key if step else f"after {origin.get()}", step, replaying)

    def verdict(self, error: BaseException | None) -> Suspended | None:
        """Say how the run ends, if that is not as its task's return or exception would have it."""
        is_cancelled = self.calls.cancel.raised or self.run.claim.cleans_up
        if why := self.halt.why:
            if why.ending == "failed" and why.failure and is_cancelled:
                return Suspended("cancelled", failures.cancelled_then(why.failure))
            return why
        if failure := failures.not_stored(error):
            return Suspended("failed", failure)
        if is_cancelled:
            return Suspended("cancelled", failures.cancelled(error))
        if error and (entry := self.calls.reactions.answered(error)):
            return Suspended("failed", failures.reacted(error, entry))
        if error and self.calls.reactions.cleaned_up_after(error):
            return Suspended("failed", failures.reacted(error, None))
        return Suspended("yielded") if self.calls.slot.owes_resume and error is None else None

    def conclude(self, outcome: Outcome, error: BaseException | None) -> Outcome:
        """Store what is left, and return how the run really ended, whatever its code caught."""
        return self._conclude(self._close(error), outcome, error)

    async def aconclude(self, outcome: Outcome, error: BaseException | None) -> Outcome:
        """A step that raises under `gather` leaves its siblings running. Let them be stored."""
        why, until = self._close(error), monotonic() + SIBLING_SECONDS
        if sequencer := self._sequencer:
            sequencer.close()
            with suppress(asyncio.CancelledError):
                while self.calls.running and outcome.ending == "failed" and monotonic() < until:
                    await asyncio.sleep(0.01)
            sequencer.cancel_steps()
        conclude = partial(self._conclude, why, outcome, error)
        if not (self._has_more_to_store(why, error) or self.reporter.started):
            return conclude()
        concluding = asyncio.ensure_future(in_thread(conclude))
        while not concluding.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(concluding)
        return concluding.result()

    def _close(self, error: BaseException | None) -> Suspended | None:
        """Keep branches that outlive the task from starting steps."""
        why = self.verdict(error)
        if error and not self.halt.why and self.calls.reactions.cleaned_up_after(error):
            with suppress(OverLimit):
                self.calls.finish(self.calls.find("clean-up"))
        self.halt.stop()
        self.turns.wake()
        return why

    def _has_more_to_store(self, why: Suspended | None, error: BaseException | None) -> bool:
        undoes = why.ending == "cancelled" if why else error is not None
        return (undoes and self.has_calls) or self.writer.behind or self.emitter.started

    def _conclude(
        self, why: Suspended | None, outcome: Outcome, error: BaseException | None
    ) -> Outcome:
        self.reporter.close()
        self.emitter.close()
        if self._has_more_to_store(why, error):
            is_old = error and self.calls.reactions.raised_under_0_2(error, self.calls.job.attempt)
            if why.ending == "cancelled" if why else error:
                self.calls.undo(None if why else error)
            if is_old and not why:  # that failure has cost a retry already
                why = Suspended("yielded")
            # After a mismatch the journal stays as it was, for a retry with the code mended.
            changed = why and why.failure and why.failure.type == failures.CHANGED
            with (last := Halt(self.run, lambda: None)).on_error():
                self.writer.flush(entries=not changed)
            why = last.why or why
        self.digests, self._sequencer = Digests(), None
        self.journal.clear()
        if error and why and why.ending != "failed":  # or its locals would await a collection
            error.__traceback__ = error.__context__ = None
        outcome.paused = self.calls.slot.paused or None
        if why is None or outcome.ending in ("timeout", "cancelled"):
            return outcome
        failure, retry_in = (why.failure.to_json(), None) if why.failure else (None, 0.0)
        return replace(outcome, ending=why.ending, result=None, error=failure, retry_in=retry_in)

    def _store_events(self) -> None:
        with self.halt.on_error():
            self.writer.flush()

    def _unwind(self) -> None:
        if sequencer := self.sequencer:
            sequencer.unwind()
        self.turns.wake()
