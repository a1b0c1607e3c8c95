"""One run of a flow: the calls under way in it, and how it ends."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import NoReturn

from msgspec.structs import replace

from sooner.client.context import CurrentJob
from sooner.client.control_flow import Suspended
from sooner.client.threads import in_thread
from sooner.errors import InvalidInput
from sooner.flows import exceptions, mismatches
from sooner.flows.arguments import Digests
from sooner.flows.branches import callers, current_step, is_cleaning_up, origin
from sooner.flows.events import Emitter
from sooner.flows.exceptions import NotStored
from sooner.flows.host import CLEANUP_SECONDS, Host
from sooner.flows.journal import Journal
from sooner.flows.pending import Wait
from sooner.flows.progress import Reporter
from sooner.flows.reactions import Reactions
from sooner.flows.sequencer import Sequencer
from sooner.flows.threads import Turns
from sooner.flows.version_2 import Ambiguous
from sooner.flows.writer import OverLimit, Writer, retrying
from sooner.store.flows.entries import Entry, EntryKind
from sooner.store.flows.journal import ClaimLost
from sooner.store.records import Ending, Failure, Outcome

SIBLING_SECONDS = 10.0  # that an async job which has failed waits for its running steps
LEAVE_SECONDS = 1.0  # the least that must be left of a stopping worker's grace, for a step to start

_CHANGED = "StepChanged"


class Flow:
    def __init__(self, job: CurrentJob, host: Host) -> None:
        self.job, self.host = job, host
        self.backend = host.producer.backend
        self.store = self.backend.store
        self.digests = Digests()
        self.reporter = Reporter(partial(self.store.journals.report, host.claim))
        self.emitter = Emitter(host, self._store_events)
        self.sequencer: Sequencer | None = None  # while the flow has calls on an event loop
        self.halted: Suspended | None = None  # once set, nothing new starts
        self.running: dict[Entry, float] = {}  # steps, and when each started
        self.has_calls = self.has_threads = False
        self.replay_seconds = 0.0  # until the first thing that was not stored
        self._caught_up = self._announced = self._advanced = self._joined = False
        self._stored_step = False
        self._longest_step = self._paused = 0.0
        self._cancelled_at = monotonic() if host.claim.cleans_up else None
        self._told_of_cancel = False
        self._lock = threading.Lock()
        self._use([])

    def load(self) -> None:
        """Read the journal, before the job's function is called."""
        self._use(entries := retrying(partial(self.store.journals.load, self.host.claim)))
        self.host.began = monotonic()
        if not self.host.claim.cleans_up and any(e.kind == "cancel" and e.finished for e in entries):
            self.fail("Cancelled", mismatches.CLEANED_UP)

    def _use(self, entries: list[Entry]) -> None:
        self.journal = Journal(entries)
        self.writer = Writer(self.host, self.journal, self.emitter.take)
        self.reactions = Reactions(self.journal)
        self.turns = Turns(self)

    def now(self) -> float:
        return monotonic() + self.host.offset

    def begin(
        self,
        kind: EntryKind,
        name: str,
        arguments: str | None,
        keys: Collection[str] | None = None,
        old_digest: Callable[[], str] | None = None,
    ) -> Entry:
        """Every step and wait begins here. With no `arguments`, it is known by the call before."""
        self.check_halted()
        step, self.has_calls = current_step.get(), True
        if step is None:
            self._attach()
        before, scope = origin.get(), step.key if step else ""
        call = Entry("", kind, name, 0, None, 0.0, before if arguments is None else arguments)
        call.scope, call.origin = scope, before
        try:
            entry = self.journal.find(call, keys, old_digest)
        except Ambiguous:
            self.changed(call, mismatches.AMBIGUOUS)
        if entry is call:
            entry.started_at = self.now()
            with self.storing():
                self.writer.note(entry)
        self._joined |= kind == "join" and not entry.finished
        self.reactions.began(scope)
        origin.set(entry.key)
        return entry

    def find(self, kind: EntryKind, name: str, identity: str) -> Entry:
        """As `begin`, for what is not a call. A new entry is stored only if it comes to matter."""
        return self.journal.find(Entry("", kind, name, 0, None, self.now(), identity))

    def _attach(self) -> None:
        """Have a sequencer watch the loop that the flow's code runs on, if there is one."""
        main, here = self.host.main, asyncio._get_running_loop()
        if here is None and isinstance(main, int):
            self.has_threads |= threading.get_ident() != main
            return self.turns.called()
        if self.sequencer and not self.sequencer.closed:
            return None
        loop = main.get_loop() if isinstance(main, asyncio.Task) else here
        if not isinstance(loop, asyncio.BaseEventLoop):
            self.fail("InvalidStep", mismatches.FOREIGN_LOOP)
        with self._lock:
            if not self.sequencer or self.sequencer.closed:
                self.sequencer = sequencer = Sequencer(self, loop)
                sequencer.start() if here is loop else loop.call_soon_threadsafe(sequencer.start)
        return None

    def sequencer_here(self, call: str) -> Sequencer:
        self._attach()
        if not self.sequencer or self.sequencer.loop is not asyncio.get_running_loop():
            self.fail("InvalidStep", f"{call} {mismatches.SECOND_LOOP}")
        return self.sequencer

    @property
    def _on_loop(self) -> Sequencer | None:
        return self.sequencer if self.sequencer and not self.sequencer.closed else None

    def admit(self, entry: Entry) -> None:
        """Return once a sync step may start."""
        self.raise_if_cancelled(entry)
        if (sequencer := self._on_loop) is None:
            self.turns.admit(entry)
            if self.cancel_is_due:  # it came during a pause
                self.end_step(entry)
                self.raise_if_cancelled(entry)
                self.start_step(entry)
        elif asyncio._get_running_loop() is sequencer.loop:  # nothing may wait here
            if self.should_leave and not self.running:
                self.halt("yielded")
            self.start_step(entry)
        elif self.is_wanted or (self.journal.head and entry.attempt is None):
            try:
                sequencer.admit_from_thread(entry)
            finally:
                self.check_halted()
        else:
            self.start_step(entry)

    def take_turn(self, entry: Entry) -> None:
        """Let a sync call's ending reach the flow. On a loop, it is the caller's that is ordered."""
        if self._on_loop:
            self.journal.pass_over(entry)
        else:
            self.turns.take(entry)

    @property
    def is_on_side_thread(self) -> bool:
        return self.has_threads and threading.get_ident() != self.host.main

    async def unordered(self, work: Awaitable[None]) -> None:
        """Await Sooner's own I/O, whose end takes no place among the flow's endings."""
        inside = current_step.set(Entry("", "step", "", 0, None, 0.0))
        try:
            await work
        finally:
            current_step.reset(inside)

    def raising(self, entry: Entry, error: BaseException | None) -> BaseException:
        """Return the exception that an ending raises in the flow: `error`, or else the stored one."""
        try:
            error = error or (exceptions.decode(entry.error) if entry.error else None)
        except NotStored as lost:
            self.changed(entry, f"raised what cannot be raised again: {lost}")
        self.reactions.saw(entry, error := error or asyncio.CancelledError())
        origin.set(f"{entry.key} raised")
        return error

    def rivals(self, entry: Entry) -> list[Entry]:
        """Return the stored calls of which a new call may be a changed copy."""
        known_by_key = entry.name in self.journal.keyed
        return [e for e in self.journal.left_over(entry.name) if not (known_by_key and e.number)]

    def start_step(self, entry: Entry) -> None:
        self.check_halted()
        if entry.attempt is None and (rivals := self.rivals(entry)):
            self.changed(entry, mismatches.other_arguments(entry, rivals))
        if self._told_of_cancel and not self.spares(True):
            self.halt("cancelled", Failure("Cancelled", mismatches.OUT_OF_TIME))
        self._catch_up()
        if not self._announced and self.host.runner:
            self._announced = True
            self.host.runner.stepping(self.host)
        self.running[entry] = monotonic()
        entry.attempt, entry.started_at = self.job.attempt, self.now()
        self.writer.note(entry)

    def end_step(self, entry: Entry) -> None:
        if (began := self.running.pop(entry, None)) is not None:
            self._longest_step = max(self._longest_step, monotonic() - began)
            if self.has_threads:
                self.turns.wake()

    def stored_step(self, *, advances: bool) -> None:
        self._stored_step = True
        if advances:
            self._advance()

    def set_deadline(self, entry: Entry, seconds: float | None) -> None:
        """A wait keeps the deadline that it had, unless the code now asks for a later one."""
        if entry.until is None and entry.attempt is None:
            entry.started_at = self.now()
        asked = None if seconds is None else entry.started_at + seconds
        if asked is None or entry.until is None or asked > entry.until + 0.001:
            entry.until = asked

    def start_waiting(self, entry: Entry) -> None:
        self._catch_up()
        if entry.attempt != self.job.attempt:
            entry.attempt = self.job.attempt
            self.writer.note(entry)

    def stop_waiting(self, entry: Entry) -> None:
        if entry.attempt == self.job.attempt and not entry.finished:
            entry.attempt = None
            self.writer.note(entry)

    def finish(self, entry: Entry, wait: Wait | None, outside: int) -> None:
        """Complete an ending that is about to reach the flow for the first time."""
        self._catch_up()
        with self.journal.lock:
            if not entry.finished:
                if wait:
                    wait.finish()
                entry.attempt, entry.finished_at = self.job.attempt, self.now()
                self.writer.count(entry)
                self.writer.note(entry, wait and wait.message)
                if entry.kind in ("sleep", "receive", "join") and not entry.error:
                    self.writer.resets_retries |= self.job.retries_left < self.host.retries
                    self._advance()
            if entry.outside != outside:
                entry.outside = outside
                self.writer.note(entry)

    def reach(self, entry: Entry) -> None:
        with self.journal.lock:
            if self.journal.reach(entry):
                self.writer.note(entry)

    def check_order(self, entry: Entry) -> None:
        if other := self.journal.overtaken_by(entry):
            self.changed(entry, mismatches.overtaken(other))

    def emit(self, text: str) -> None:
        self.check_halted()
        step, journal = current_step.get(), self.journal
        replaying = not self._caught_up and bool(journal.unasked or journal.head)
        with self.storing():
            self.emitter.emit(text, step.key if step else f"after {origin.get()}", step, replaying)

    def _store_events(self) -> None:
        with suppress(Suspended), self.storing():
            self.writer.flush()

    def _catch_up(self) -> None:
        if not self._caught_up:
            self._caught_up = True
            self.replay_seconds = (monotonic() - self.host.began) * self.host.claim.is_flow

    def _advance(self) -> None:
        """A job that gets further has all its retries again, or a long one would run out of them."""
        claim, runner = self.host.claim, self.host.runner
        self.writer.resets_retries |= claim.failures + claim.crashes + claim.losses > 0
        self.job.retries_left = self.host.retries
        claim.failures = claim.crashes = claim.losses = 0
        if runner and not self._advanced:
            self._advanced = True
            runner.advanced(self.host)

    @property
    def is_wanted(self) -> bool:
        """Whether anything is to happen before the next step."""
        return self.host.slot_wanted or self.should_leave or self.cancel_is_due

    @property
    def should_leave(self) -> bool:
        needed = max(LEAVE_SECONDS, 2 * self._longest_step)
        return monotonic() + needed >= self.host.leave_by or self._owes_resume

    @property
    def _owes_resume(self) -> bool:
        return self.host.resume_every_step and self._stored_step

    def give_way(self) -> Future[None]:
        if self.should_leave or not self.host.runner:
            self.halt("yielded")
        return self.host.runner.pause(self.host)

    def end_pause(self, began: float) -> float:
        self._paused += (seconds := monotonic() - began)
        return seconds

    def cancel(self) -> None:
        self._cancelled_at = self._cancelled_at or monotonic()
        if self.sequencer:
            self.sequencer.poke()

    @property
    def cancel_is_due(self) -> bool:
        return self._cancelled_at is not None and not self._told_of_cancel

    @property
    def is_cleaning_up(self) -> bool:
        return self._told_of_cancel

    def spares(self, cleaning_up: bool) -> bool:
        """Whether a cancelled flow may run a step."""
        return cleaning_up and monotonic() < (self._cancelled_at or 0.0) + CLEANUP_SECONDS

    def cancel_entry(self) -> Entry:
        return self.find("cancel", "", "")

    def note_cancelled(self, entry: Entry, error: BaseException | None = None) -> None:
        self._told_of_cancel, self._cancelled_at, self.job.cancelled = True, monotonic(), True
        self.reactions.saw(entry, error)

    def raise_if_cancelled(self, entry: Entry) -> None:
        """Raise a cancel at a sync call. Once it has been raised, so does every wait."""
        if self._told_of_cancel and entry.kind != "step":
            raise asyncio.CancelledError
        beside_loop = self._on_loop and asyncio._get_running_loop() is None
        if not self.cancel_is_due or beside_loop:
            return
        if entry.kind != "step" or not self.spares(is_cleaning_up(callers())):
            self.finish(cancel := self.cancel_entry(), None, 0)
            self.note_cancelled(cancel, error := asyncio.CancelledError())
            raise error

    def suspend(self, waits: list[Wait]) -> NoReturn:
        """Store what the flow is waiting for, and leave the slot. This blocks."""
        if self._told_of_cancel:
            self.halt("cancelled", Failure("Cancelled", mismatches.CANCELLED))
        for wait in waits:
            if not wait.abandoned:
                self.start_waiting(wait.entry)
                self.writer.note(wait.entry)
        self.writer.flush()
        if self._joined:
            groups = [wait.unfinished for wait in waits if wait.unfinished]
            try:
                retrying(partial(self.store.journals.watch, self.host.claim, groups))
            except InvalidInput as error:
                self.fail("InvalidJoin", str(error))
        self.halt("suspended")

    @contextmanager
    def storing(self) -> Iterator[None]:
        try:
            yield
        except ClaimLost:
            self.halt("interrupted")
        except OverLimit as error:
            self.fail("StepLimit", str(error))

    def changed(self, entry: Entry, how: str) -> NoReturn:
        self.fail(_CHANGED, mismatches.changed(entry, how))

    def fail_unreached(self, entry: Entry) -> NoReturn:
        self.changed(entry, mismatches.UNREACHED)

    def fail(self, type_: str, message: str) -> NoReturn:
        """Fail the job for good, in a way that its code cannot catch and go on from."""
        self.halt("failed", Failure(type_, message))

    def stop(self) -> None:
        self.halted = self.halted or Suspended("interrupted")

    def halt(self, ending: Ending, failure: Failure | None = None) -> NoReturn:
        self.halted = self.halted or Suspended(ending, failure)
        if sequencer := self._on_loop:
            here = asyncio._get_running_loop() is sequencer.loop
            sequencer.abort() if here else sequencer.close_soon()
        self.turns.wake()
        raise self._unwinding()

    def check_halted(self) -> None:
        if self.halted:
            self.halt(self.halted.ending)

    def _unwinding(self) -> BaseException:
        """A new exception each time, as one that was kept would keep the task's frames alive."""
        assert self.halted
        task = asyncio._get_running_loop() and asyncio.current_task()
        if task and isinstance(self.host.main, asyncio.Task) and task is not self.host.main:
            return asyncio.CancelledError()
        return Suspended(self.halted.ending, self.halted.failure)

    def verdict(self, error: BaseException | None) -> Suspended | None:
        """Say how the run ends, if that is not as its task's return or exception would have it."""
        if self.halted:
            return self.halted
        lost = error.subgroup(NotStored) if isinstance(error, BaseExceptionGroup) else error
        while isinstance(lost, BaseExceptionGroup):
            lost = lost.exceptions[0]
        if isinstance(lost, NotStored):
            return Suspended("failed", replace(Failure.of(lost), type=_CHANGED))
        if self._told_of_cancel or self.host.claim.cleans_up:
            return Suspended("cancelled", mismatches.cancelled(error))
        if error and (entry := self.reactions.answered(error)):
            return Suspended("failed", mismatches.reacted(error, entry))
        return Suspended("yielded") if self._owes_resume and error is None else None

    def conclude(self, outcome: Outcome, error: BaseException | None) -> Outcome:
        """Store what is left, and return how the run really ended, whatever its code caught."""
        return self._conclude(self._close(error), outcome, error)

    async def aconclude(self, outcome: Outcome, error: BaseException | None) -> Outcome:
        """A step that raises under `gather` leaves its siblings running. Let them be stored."""
        why, until = self._close(error), monotonic() + SIBLING_SECONDS
        if sequencer := self.sequencer:
            sequencer.close()
            with suppress(asyncio.CancelledError):
                while self.running and outcome.ending == "failed" and monotonic() < until:
                    await asyncio.sleep(0.01)
            sequencer.cancel_steps()
        conclude = partial(self._conclude, why, outcome, error)
        if not (error or self.writer.behind or self.reporter.started or self.emitter.started):
            return conclude()
        concluding = asyncio.ensure_future(in_thread(conclude))
        while not concluding.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(concluding)
        return concluding.result()

    def _close(self, error: BaseException | None) -> Suspended | None:
        """Keep branches that outlive the task from starting steps."""
        why = self.verdict(error)
        self.stop()
        return why

    def _conclude(
        self, why: Suspended | None, outcome: Outcome, error: BaseException | None
    ) -> Outcome:
        self.reporter.close()
        self.emitter.close()
        if why is None and error:
            timers = (e for e in self.journal.entries.values() if e.kind == "timer")
            self.undo([*self.reactions.to_undo(error), *(e for e in timers if not e.finished)])
        elif why and why.ending == "cancelled":
            self.undo(self.reactions.to_undo(None))
        try:
            if error or self.writer.behind or self.emitter.started:
                # After a mismatch the journal stays as it was, for a retry with the code mended.
                self.writer.flush(entries=not (why and why.failure and why.failure.type == _CHANGED))
        except ClaimLost:
            why = Suspended("interrupted")
        except OverLimit as over:
            why = Suspended("failed", Failure("StepLimit", str(over)))
        self.digests, self.sequencer = Digests(), None
        self.journal.clear()
        outcome.paused = self._paused or None
        if why is None or outcome.ending in ("timeout", "cancelled"):
            return outcome
        failure, retry_in = (why.failure.to_json(), None) if why.failure else (None, 0.0)
        return replace(outcome, ending=why.ending, result=None, error=failure, retry_in=retry_in)

    def undo(self, entries: list[Entry]) -> None:
        """Have these calls run again, unless they returned."""
        with self.journal.lock:
            for entry in entries:
                if entry.result is None or entry.error:
                    entry.finished_at = entry.position = entry.error = entry.result = None
                    entry.until, entry.attempt = None, entry.attempt if entry.kind == "step" else None
                entry.interrupted = False
                if entry.key in self.journal.entries:
                    self.writer.note(entry)
