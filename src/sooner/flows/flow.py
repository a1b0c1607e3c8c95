"""One run of a flow: loading its journal, ordering its calls, and deciding how the run ends."""

import asyncio
import inspect
import math
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from time import monotonic
from types import FrameType

from msgspec.structs import replace

from sooner.client.context import CurrentJob
from sooner.client.control_flow import Suspended
from sooner.codec.secrets import MissingKey
from sooner.core.attempts import Failure, Outcome
from sooner.core.records import NewJob
from sooner.flows.halt import CHANGED, RESTART, Halt, OverLimit, title
from sooner.flows.journal import version_2
from sooner.flows.journal.arguments import Digests
from sooner.flows.journal.stand_ins import NotStored
from sooner.flows.journal.writer import retrying
from sooner.flows.order.calls import CANCELLED, Calls, current_step, origin
from sooner.flows.order.sequencer import Sequencer
from sooner.flows.order.turns import Turns
from sooner.flows.run import Run
from sooner.store.flows.entries import Committed, Entry, EntryKind
from sooner.support.threads import in_thread

SIBLING_SECONDS = 10.0  # how long an async job that has failed waits for its running steps


class Flow(Calls):
    def __init__(self, job: CurrentJob, run: Run) -> None:
        super().__init__(job, run)
        self.turns, self.digests = Turns(self), Digests()
        self.has_calls = run.claim.is_flow  # False if it only emits events or reports progress
        # A cancel cannot see these until the user's transaction, which holds them, has committed.
        self.late_children: list[NewJob] = []
        self._sequencer: Sequencer | None = None
        self._attaching = threading.Lock()

    def load(self) -> None:
        """Read what earlier attempts of this flow stored, before the job's function is called."""
        claim = self.run.claim
        entries = retrying(self.run.journals.load, claim.seq)
        try:
            self.digests.resume(entries)
        except MissingKey as error:
            self.halt.lacks_key(error)
        self.journal.load(entries)
        if claim.cleans_up:
            self.cancel.ask()
            self.cancel.call = next((e.origin for e in entries if e.kind == "cancel"), "")
        # Finishing a step resets the job's retry count. If the last attempt stored a step in the
        # user's transaction, it could not know whether that committed, so reset the count now.
        if any(type(e) is Committed and e.attempt == claim.attempt - 1 for e in entries):
            self.advance()
            with self.halt.storing():
                self.writer.flush()
        clean_ups = (entry for entry in entries if entry.kind in ("cancel", "clean-up"))
        if not claim.cleans_up and any(e.finished for e in clean_ups):
            how = "it has run clean-up steps after a cancel or an error, so it cannot go on"
            self.halt.fail("CleanedUp", f"{how}: {RESTART}")

    def begin(
        self,
        kind: EntryKind,
        name: str,
        arguments: str | None,
        keys: Collection[str] | None = None,
        old_digest: Callable[[], str] | None = None,
    ) -> Entry:
        """Return the journal entry of a step or wait that is being called: stored, or else new.

        A call with no `arguments`, such as a sleep, is identified by the call that preceded it.
        """
        had_calls, self.has_calls = self.has_calls, True
        if not had_calls and self.job.cancelled and not self.cancel.is_due:
            self.halt.stop()  # cancelled before its first step, the job has nothing to undo
        self.halt.check()
        if (step := current_step.get()) is None:
            self._attach()
        sequencer, scope, before = self.sequencer, step.key if step else "", origin.get()
        since = sequencer.watch.isolated_since() if sequencer and sequencer.is_here else math.inf
        self.reactions.began(scope, sys.exception(), since)
        identity = before if arguments is None else arguments
        call = Entry("", kind, name, 0, None, self.run.now(), identity, scope, before)
        if self.run.on_side_thread and not sequencer:
            self.turns.wait_for_owner(call)
        early = keys is None and sequencer is not None and sequencer.may_be_early
        try:
            entry = self.journal.find(call, keys, old_digest, early=early)
        except version_2.Ambiguous as error:
            self.halt.changed(call, str(error))
        # Store a new entry, or one from Sooner 0.2 (number 0) whose outer step is only now known.
        if entry is call or (scope and not entry.number):
            with self.halt.storing():
                self.writer.note(entry)
        if not entry.finished:
            entry.error = None
            entry.started_at = call.started_at if kind == "step" else entry.started_at
            self.has_joined |= kind == "join"
        origin.set(entry.key)
        if sequencer and not sequencer.is_here:
            sequencer.poke()  # wake the flow's event loop, whose replay may await this call
        return entry

    @property
    def sequencer(self) -> Sequencer | None:
        """The object that orders an async flow's results, or None if no event loop is in use."""
        return self._sequencer if self._sequencer and not self._sequencer.closed else None

    def sequencer_here(self, entry: Entry) -> Sequencer:
        self.halt.check()
        self._attach()
        if (sequencer := self.sequencer) is None or not sequencer.is_here:
            how = "was awaited on a second event loop: await all of a flow's calls on one"
            self.halt.fail("InvalidStep", f"{title(entry)} {how}")
        return sequencer

    def _attach(self) -> None:
        if self.sequencer:
            return
        main = self.run.main
        loop = main.get_loop() if isinstance(main, asyncio.Task) else asyncio._get_running_loop()
        if loop is None:
            self.turns.end_turn()
        elif not isinstance(loop, asyncio.BaseEventLoop):
            how = "a flow needs asyncio's own event loop, and this is another, such as uvloop's"
            self.halt.fail("InvalidStep", how)
        else:
            with self._attaching:
                self._sequencer = self.sequencer or Sequencer(self, loop)

    def admit(self, entry: Entry) -> None:
        """Block until a sync step may start. A step nested in another step starts at once."""
        if entry.scope:
            entry.attempt = self.job.attempt
            return
        if entry.key == self.cancel.call:  # an earlier run was cancelled at this very call
            self.raise_if_cancelled(entry)
        if (sequencer := self.sequencer) is None:
            self.turns.admit(entry)
        # The flow cannot pause here, as that would block the event loop. It can only end its run.
        elif sequencer.is_here:
            if self.must_leave and not self.running:
                self.halt.now("yielded")
        elif sequencer.admit_from_thread(entry):
            return
        self.raise_if_cancelled(entry)
        self.start_step(entry)

    def take_turn(self, entry: Entry) -> None:
        """Block until a sync call's outcome is due, so that a resume sees outcomes in one order.

        An async flow never blocks here: its sequencer orders the task or thread that made the call.
        """
        if self.sequencer:
            self.journal.pass_over(entry)
        else:
            self.turns.take(entry)

    def raise_if_cancelled(self, entry: Entry) -> None:
        """If the job was cancelled, raise CancelledError from this sync step or wait.

        Once it has been raised, later waits raise it too, but steps run, so the flow can clean up.
        """
        cancel, is_step = self.cancel, entry.kind == "step"
        if cancel.is_due and self.sequencer and not self.sequencer.is_here:
            return  # this is not the event loop's thread; the flow's main task gets the cancel
        # If an earlier run raised the cancel at another call, leave it to that call's thread.
        is_others = self.run.on_side_thread and cancel.call not in ("", entry.key)
        if cancel.is_due and not is_others and not (is_step and cancel.must_wait(_callers())):
            with self.journal.lock:
                if cancel.is_due:  # another thread may have raised the cancel just now
                    (told := self.find("cancel")).origin = entry.key
                    self.finish(told)
                    self.note_cancelled(told, error := asyncio.CancelledError())
                    if self.sequencer:
                        self.sequencer.cancel_main()
                    raise error
        if not is_step and (cancel.raised or (cancel.is_due and is_others)):
            raise asyncio.CancelledError

    def emit(self, text: str) -> None:
        self.halt.check()
        step, journal = current_step.get(), self.journal
        replaying = self.replay_seconds is None and bool(journal.unmade or journal.replay)
        with self.halt.storing():
            self.output.emit(text, step.key if step else f"after {origin.get()}", step, replaying)

    def verdict(self, error: BaseException | None) -> Suspended | None:
        """Return an outcome that overrides the task's own `error` or result, if there is one."""
        is_cancelled = self.cancel.raised or self.run.claim.cleans_up
        if why := self.halt.why:
            return _cancelled(why.failure) if is_cancelled and why.ending == "failed" else why
        if lost := _not_stored(error):
            return Suspended("failed", replace(Failure.of(lost), type=CHANGED))
        if is_cancelled:
            is_plain = error is None or isinstance(error, asyncio.CancelledError)
            return _cancelled(Failure.of(error) if error and not is_plain else None)
        if error is None:
            return Suspended("yielded") if self.owes_resume else None
        if (cause := self.reactions.final_cause(error)) or self.reactions.cleaned_up_after(error):
            return _final(Failure.of(error), cause)
        return None

    def conclude(self, outcome: Outcome, error: BaseException | None) -> Outcome:
        """Store unsaved data, and return the run's true outcome, even if the task caught a halt."""
        return self._store_last(self._undo_last(self._close(error), error), outcome, error)

    async def aconclude(self, outcome: Outcome, error: BaseException | None) -> Outcome:
        """Store unsaved data and return the run's outcome. A failed run first awaits its steps."""
        why, until = self._close(error), monotonic() + SIBLING_SECONDS
        if sequencer := self._sequencer:
            sequencer.close()
            with suppress(asyncio.CancelledError):
                while self.running and outcome.ending == "failed" and monotonic() < until:
                    await asyncio.sleep(0.01)
            for task in sequencer.watch.in_call - {asyncio.current_task()}:
                task.cancel()
        store = partial(self._store_last, self._undo_last(why, error), outcome, error)
        if not self._has_work_left:
            return store()  # there is nothing to write, so this cannot block the loop
        storing = asyncio.ensure_future(in_thread(store))
        while not storing.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(storing)
        return storing.result()

    @property
    def _has_work_left(self) -> bool:
        return self.writer.behind or self.output.started or bool(self.late_children)

    def _close(self, error: BaseException | None) -> Suspended | None:
        """Decide how the run ends, and stop its leftover tasks and threads from starting steps."""
        why = self.verdict(error)
        if error and not self.halt.why and self.reactions.cleaned_up_after(error):
            with suppress(OverLimit):
                self.finish(self.find("clean-up"))
        self.halt.stop()
        self.turns.wake()
        return why

    def _undo_last(self, why: Suspended | None, error: BaseException | None) -> Suspended | None:
        """Erase the run's last error or cancel from the journal, if a retry may go past it."""
        if why and why.ending == "cancelled":
            self.undo(None)
        elif error and not why:
            causes = self.reactions.causes(error)
            old = (each for each in causes if version_2.raised_before(each, self.job.attempt))
            if not all(map(self.reactions.has_reacted_to, old)):
                # Requeue without using a retry: this failure already cost one under Sooner 0.2.
                why = Suspended("yielded")
            self.undo(error)
        return why

    def _store_last(
        self, why: Suspended | None, outcome: Outcome, error: BaseException | None
    ) -> Outcome:
        self.output.close()
        if self._has_work_left:
            # If the code no longer matches the journal, write no entries, so a fixed retry can run.
            changed = why and why.failure and why.failure.type == CHANGED
            with (last := Halt(self.run)).on_error():
                self.writer.flush(entries=not changed)
                self.writer.cancel_missed(self.late_children)
            why = last.why or why
        # Free the flow's data now: reference cycles would keep it until a garbage collection.
        self.digests, self._sequencer = Digests(), None
        self.journal.forget()
        if error and why and why.ending != "failed":
            error.__traceback__ = error.__context__ = None
        outcome.paused = self.paused or None
        if why is None or outcome.ending in ("timeout", "cancelled"):
            return outcome
        failure, retry_in = why.failure.to_json() if why.failure else None, why.retry_in
        return replace(outcome, ending=why.ending, result=None, error=failure, retry_in=retry_in)


def _callers() -> Iterator[FrameType]:
    """Yield the frames of this thread's stack, as far out as the job's own function."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("sooner.worker."):
        yield frame
        frame = frame.f_back


def _not_stored(error: BaseException | None) -> NotStored | None:
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_not_stored, error.exceptions)), None)
    return error if isinstance(error, NotStored) else None


def _cancelled(then: Failure | None) -> Suspended:
    message = f"{CANCELLED}, and it then raised {then}" if then else CANCELLED
    return Suspended("cancelled", Failure("Cancelled", message, then.traceback if then else ""))


def _final(failure: Failure, cause: Entry | None) -> Suspended:
    """Fail a flow for good, and add to its error why no retry can help."""
    why = (
        f"This came from {title(cause)}, and the flow has made other calls since, so no retry can"
        f" run that call again. Give the step retries= of its own, or {RESTART}"
        if cause
        else "The flow made calls while handling this, so a retry could go on as if it had not."
        f" Raise it in a step that has retries=, or {RESTART}"
    )
    message = f"{failure.message.rstrip('.')}. {why}".removeprefix(". ")
    return Suspended("failed", replace(failure, message=message))
