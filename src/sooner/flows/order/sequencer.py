"""Giving an async flow its calls' outcomes one at a time, each once it has reacted to the last.

A first run hands them over as they come, and the journal keeps the order. A resume hands them back
in that order, and new steps wait until that replay can go no further. So `gather`, races, pools and
timeouts come out the same, with no rules of their own.
"""

import asyncio
import concurrent.futures
import math
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any

from sooner.client.control_flow import Suspended
from sooner.flows.halt import title
from sooner.flows.journal.journal import began_before_end, position_of
from sooner.flows.order.calls import UNREACHED, Calls
from sooner.flows.order.pending import Pending, Wait
from sooner.flows.order.watch import Future, ThreadEnd, Timer, Watch
from sooner.flows.run import PATIENCE_SECONDS
from sooner.store.flows.entries import Entry
from sooner.support.threads import in_background

POLL_SECONDS = 0.25  # for messages and joined jobs, while other tasks keep the job on its slot
REPLAY_BATCH = 256  # results that a flow with one task replays before other jobs get the loop

ThreadFuture = concurrent.futures.Future


class Sequencer:
    """Other threads may call only `__init__`, `admit_from_thread` and `poke`."""

    def __init__(self, calls: Calls, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._calls, self._journal, self._halt = loop, calls, calls.journal, calls.halt
        self.watch = Watch(loop, calls, self._on_wait, self._on_drop, self._on_idle)
        self._pending = Pending(calls.run, calls.writer)
        self._starting: dict[Entry, Future | ThreadFuture[None]] = {}  # steps that wait to start
        self._turns: dict[Entry, Future] = {}  # calls that wait to be given their outcomes
        self._kept: dict[Entry, Wait] = {}  # timers and thread results that are held back
        self._arrived: deque[Entry] = deque()  # steps and threads that have just finished
        self._overtaken: dict[Entry, Entry] = {}  # each call the replay skipped, and its successor
        self._unrecorded: Entry | None = None  # a thread's result just delivered but not stored
        self._saving: dict[Entry, ThreadFuture[None]] = {}  # the outcomes that are being written
        self._in_order = threading.Lock()  # makes steps be delivered in the order of their writes
        self._busy = self.closed = False  # `_busy`: a poll, a write or a pause is under way
        self._poll_at = self._stuck_at = math.inf
        self._alarm: asyncio.TimerHandle | None = None
        self._halt.wakers.append(self._on_halt)
        self._on_loop(self._start)

    @property
    def is_here(self) -> bool:
        return asyncio._get_running_loop() is self._loop

    @property
    def may_be_early(self) -> bool:
        """Whether the timing of I/O or threads may have changed the order of the tasks' calls."""
        has_outside = self.watch.has_waited_outside or self._journal.has_outside
        return len(self.watch.tasks) > 1 and (has_outside or not self.is_here)

    async def admit(self, entry: Entry) -> None:
        """Wait to start a step until the flow's tasks are idle and earlier results are stored."""
        self._queue_start(entry, started := self._loop.create_future())
        try:
            await started
        except BaseException:
            self._starting.pop(entry, None)
            self._calls.end_step(entry)
            raise

    def admit_from_thread(self, entry: Entry) -> bool:
        """Block a thread until the loop starts its step. Return False at once if it need not wait.

        A step that an earlier run began never waits for stored results to be replayed, since that
        replay may itself be waiting for this thread to end.
        """
        replaying = self._journal.replay and entry.attempt is None
        if not (replaying or self._calls.must_give_way or self._calls.cancel.is_due):
            return False
        started: ThreadFuture[None] = ThreadFuture()
        self._on_loop(partial(self._queue_start, entry, started))
        try:
            started.result()
        finally:
            self._halt.check()
        return True

    def save(self, entry: Entry, ended: Entry, save: Callable[[Entry], None]) -> None:
        """Store a step's outcome on a thread, and then queue it for delivery to the flow."""

        def write() -> None:
            with self._in_order:
                with self._halt.on_error():
                    save(ended)
                self._on_loop(saved)

        def saved() -> None:
            self._saving.pop(entry, None)
            self.arrive(entry)

        ended.outside = len(self.watch.in_io)
        self._saving[entry] = in_background(write)
        if self.closed:
            self._wait_for_saves()

    def arrive(self, entry: Entry) -> None:
        self._calls.end_step(entry)
        if entry.finished:
            self._arrived.append(entry)
        self.watch.look()

    async def turn(self, entry: Entry, wait: Wait | None = None, *, ran: bool = False) -> None:
        """Wait until this call's outcome is next in order. `ran` means its step has just run."""
        journal = self._journal
        alone = len(self.watch.tasks) == 1 and not (self._kept or entry.interrupted)
        if alone and entry is journal.head and position_of(entry) % REPLAY_BATCH:
            self._calls.reach(entry)
            self._unrecorded = None
            return
        if wait and not entry.finished:
            self._pending.add(wait)
        elif entry.finished and not ran and entry not in journal.replay:
            if (other := self._overtaken.pop(entry, None)) and began_before_end(other, entry):
                how = f"ended before {title(other)} while both were under way, and now comes after"
                self._halt.changed(entry, f"{how} it. Restore their order, and retry the job")
            self._arrived.append(entry)
        # In an earlier run, a step may have been cancelled and still returned or raised. Its replay
        # must do the same, so it swallows the cancel and goes on waiting for the stored outcome.
        interrupted, cancelled = entry.interrupted, ran
        while True:
            self._halt.check()
            if self.closed:  # `asyncio.run` is cancelling the tasks that its coroutine left behind
                raise asyncio.CancelledError
            future = self._turns[entry] = self._loop.create_future()
            self.watch.look()
            try:
                await future
                break
            except asyncio.CancelledError as error:
                cancelled, handed = True, self._turns.pop(entry, None) is None
                if self.closed or handed or not interrupted or journal.is_premature(entry):
                    self._calls.abandon(entry, error)
                    if wait:
                        self._pending.remove(wait)
                    raise
        if interrupted and not cancelled:
            how = "was cancelled or timed out before, and now is not"
            self._halt.changed(entry, f"{how}. Restore that, and retry the job")

    def cancel_main(self) -> None:
        """Cancel the flow's main task too, as it may never await the task that got the cancel."""
        task: Any = asyncio.current_task()
        if task and self.watch.main and task is not self.watch.main:
            # Shield this task meanwhile: a second cancel would cut its clean-up short.
            task.cancel = lambda msg=None: True
            self.watch.main.cancel()
            del task.cancel

    def poke(self) -> None:
        self._on_loop(self.watch.look)

    def close(self) -> None:
        """Stop controlling the flow's tasks, and return held timers and callbacks to the loop."""
        if self.closed:
            return
        self.closed = True
        self._halt.wakers.remove(self._on_halt)
        self.watch.stop()
        if self._alarm:
            self._alarm.cancel()
        for future in (*self._turns.values(), *self._starting.values()):
            future.cancel()
        for wait in (*self._pending.waits.values(), *self._kept.values()):
            wait.release()
        self._turns, self._starting, self._kept, self._pending.waits = {}, {}, {}, {}
        self._wait_for_saves()

    def _wait_for_saves(self) -> None:
        """Block a sync job's own loop, which may stop before it hears that a step was stored."""
        while self._saving and not isinstance(self._calls.run.main, asyncio.Task):
            entry, write = self._saving.popitem()
            write.result()
            self._calls.end_step(entry)

    def _start(self) -> None:
        """Start tracking the flow's tasks. In a sync job's `asyncio.run`, stop when that ends."""

        def ended(task: asyncio.Task[Any]) -> None:
            tasks.remove(task)
            if not tasks:
                self.close()

        if self.closed:
            return
        self.watch.start()
        if (main := self.watch.main) and main is not self._calls.run.main:
            # `asyncio.run` ends by cancelling all the tasks that are left, and each may clean up.
            tasks = set(self.watch.tasks) if main.cancelling() else {main}
            for task in tasks:
                task.add_done_callback(ended)

    def _on_halt(self) -> None:
        """End the run by raising in its main task, as `gather` can swallow another task's error."""
        if not self.is_here:
            self._on_loop(self._on_halt)
        elif not self.closed and (why := self._halt.why):
            main: Any = self.watch.main
            if main and main._fut_waiter in (*self._turns.values(), *self._starting.values()):
                if not main._fut_waiter.done():
                    main._fut_waiter.set_exception(Suspended(why.ending, why.failure))
            elif main and main is not asyncio.current_task():
                main.cancel()
            self.close()

    def _on_wait(self, wait: Timer | ThreadEnd) -> None:
        entry, head = wait.entry, self._journal.head
        if entry in self._journal.replay:
            self._kept[entry] = wait
        elif isinstance(wait, ThreadEnd):
            self._kept[entry] = wait
            self._arrived.append(entry)
        elif head and self._journal.unmade_before(head, [wait.sleeper]):
            wait.fire()  # an earlier run finished this sleep before its first step: skip it
        else:
            seconds = max(0.0, wait.when - self.watch.true_time())
            self._calls.set_deadline(entry, 0.0 if entry.finished else seconds)
            self._pending.add(wait)
        self.watch.look()

    def _on_idle(self) -> None:
        if self.closed or self._busy:
            return
        began = monotonic()
        with self._halt.on_error():
            if self._advance():
                self._stuck_at = math.inf
                self.watch.look()
            else:
                self._set_alarm(began)

    def _advance(self) -> bool:
        """Deliver one result, start steps, poll or suspend. Return whether the flow can now run."""
        if (head := self._journal.head) and (done := self._replay(head)) is not None:
            return done
        calls, pending = self._calls, self._pending
        if calls.cancel.is_due and self._may_cancel():
            return self._hand_next(calls.find("cancel"))
        if self._arrived:
            return self._hand_next(self._arrived[0])
        if pending.needs_poll or (pending.in_store and monotonic() >= self._poll_at):
            return self._poll()
        if (first := pending.first()) and first.due_at <= calls.run.now():
            # Steps that have finished, and are still being stored, go before a wait that is due.
            return not self._saving and self._hand(first.entry)
        if self._starting:
            return self._start_steps(list(self._starting))
        if calls.running or all(entry.kind == "timer" for entry in reversed(pending.waits)):
            return False
        if (seconds := pending.stay(calls.replay_seconds)) is not None:
            self._poll_at = min(self._poll_at, monotonic() + seconds)
        elif not self.watch.outside or self._is_out_of_patience():
            self._in_background(partial(calls.suspend, list(pending.waits.values())))
        return False

    def _replay(self, head: Entry) -> bool | None:
        """Try to replay `head`, the next stored outcome. Return whether anything was done.

        Return None if the replay can go no further, so that new work may begin.
        """
        journal, watch, calls = self._journal, self.watch, self._calls
        if head in self._turns or head in self._kept or head.kind == "cancel":
            # Keep the stored order: first wait for I/O outside steps that once ended before `head`.
            late = watch.outside and journal.unmade_before(head, watch.origins_outside())
            if late or len(watch.in_io) > head.outside:
                if not self._is_out_of_patience():
                    return False
                watch.ignore_outside()
            return self._hand(head)
        # This run has not made the call `head`. Either a task is on its way, or the code changed.
        is_outside = len(watch.outside) > self._queued_threads()
        if is_outside and len(watch.tasks) > 1:
            is_blocking = (self._turns or self._starting or self._kept) and not calls.running
            if not (is_blocking and self._is_out_of_patience()):
                return False
            if head.kind not in ("timer", "thread"):
                self._halt.changed(head, UNREACHED)
            watch.ignore_outside()
            return True
        if self._arrived:
            return self._hand_next(self._arrived[0])
        if is_outside and calls.replay_seconds is None and not self._is_out_of_patience():
            return False  # wait for the I/O, or a timeout that it once beat could now expire
        # The flow may reach `head` only after a new or retried step, so start such steps.
        new = [e for e in self._starting if e.attempt is None or e in journal.retried]
        if new := [entry for entry in new if not calls.rivals(entry)]:
            return self._start_steps(new)
        stored = [entry for entry in (*self._turns, *self._kept) if entry in journal.replay]
        if calls.running and stored:
            return False
        if is_outside or not stored:
            return None
        # Assume that the code no longer makes the call `head`, and skip it. Record what is replayed
        # in its place, so that a changed order can fail the job if the call does come later.
        self._overtaken[head] = min(stored, key=position_of)
        journal.pass_over(head)
        return True

    def _hand_next(self, entry: Entry) -> bool:
        """Deliver this outcome to the flow, but let steps that are stored or saving go first."""
        entry = next((each for each in self._arrived if each.position is not None), entry)
        if entry.position is None and self._saving:
            return False
        if entry.kind != "cancel":
            self._arrived.remove(entry)
        return self._hand(entry)

    def _hand(self, entry: Entry) -> bool:
        calls, watch = self._calls, self.watch
        wait = self._kept.pop(entry, None) or self._pending.waits.get(entry)
        unrecorded, self._unrecorded = self._unrecorded, None
        if wait and entry.kind == "thread" and not entry.finished and self._is_alone():
            wait.fire()  # the flow waits for nothing else, so there is no order to store
            self._unrecorded = entry
            return True
        if unrecorded and entry.kind == "cancel" and not entry.finished:
            # Store the thread's end first, or a resume would raise the cancel before it.
            calls.finish(unrecorded)
            calls.reach(unrecorded)
        if entry not in self._journal.replay:
            calls.finish(entry, wait, len(watch.in_io))
        calls.reach(entry)
        if entry.kind == "cancel" and watch.main:
            calls.note_cancelled(entry)
            watch.main.cancel()
        elif entry.kind == "timer":
            calls.reactions.saw(entry)
        if wait:
            self._pending.remove(wait)
            wait.fire()
        if (future := self._turns.pop(entry, None)) and not future.done():
            future.set_result(None)
        return True

    def _is_alone(self) -> bool:
        return len(self.watch.tasks) == 1 and not (self._kept or self._pending.first())

    def _queued_threads(self) -> int:
        return sum(isinstance(each, ThreadFuture) for each in self._starting.values())

    def _on_drop(self, entry: Entry) -> None:
        """Stop holding back a thread's result, since the task that awaits it was cancelled."""
        if end := self._kept.pop(entry, None):
            self._journal.pass_over(entry)
            end.fire()
            if entry in self._arrived:
                self._arrived.remove(entry)

    def _queue_start(self, entry: Entry, started: Future | ThreadFuture[None]) -> None:
        if self.closed:
            started.cancel()
        self._starting[entry] = started
        self.watch.look()

    def _start_steps(self, entries: list[Entry]) -> bool:
        calls = self._calls
        if calls.must_give_way:
            if not calls.running:
                resumed, self._busy = calls.give_way(), True
                resumed.add_done_callback(lambda _: self._on_loop(self._end_pause))
                return False
            # Before a pause, let running steps end, but not for ever: one may need a queued step.
            if not self._is_out_of_patience():
                return False
        if calls.writer.behind:
            self._in_background(calls.writer.flush)
            return False
        for entry in entries:
            calls.start_step(entry)
            if not (started := self._starting.pop(entry)).done():
                started.set_result(None)
        return True

    def _end_pause(self) -> None:
        """After the flow has lent out its slot, delay its timers by the time that it was paused."""
        seconds, self._busy = self._calls.end_pause(), False
        for entry, wait in self._pending.waits.items():
            if entry.kind == "timer" and entry.until is not None:
                entry.until += seconds
                self._pending.reschedule(wait)
        self.watch.look()

    def _poll(self) -> bool:
        def polled(at: float) -> None:
            self._pending.end_poll(waits, at)
            self._poll_at = monotonic() + POLL_SECONDS

        for wait in (waits := self._pending.begin_poll()):
            self._calls.start_waiting(wait.entry)
        self._in_background(partial(self._pending.poll, waits), polled)
        return False

    def _in_background(self, work: Callable[[], Any], then: Callable[[Any], object] = id) -> None:
        """Run `work` on a thread, delivering no results meanwhile. If it raises, the run ends."""

        def run() -> None:
            with self._halt.on_error():
                self._on_loop(partial(done, work()))

        def done(result: object) -> None:
            then(result)
            self._busy = False
            self.watch.look()

        self._busy = True
        in_background(run)

    def _on_loop(self, call: Callable[[], object]) -> None:
        if self.is_here:
            call()
            return
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(call, context=Context())

    def _may_cancel(self) -> bool:
        """Whether to raise a requested cancel now. A resumed flow must finish its replay first."""
        calls, watch = self._calls, self.watch
        if calls.replay_seconds is None:
            on_its_way = self._journal.unmade and (watch.outside or self._kept)
            # A thread may be bringing back the result of a stored step.
            on_threads = len(watch.outside - watch.in_io) > self._queued_threads() or self._arrived
            if on_its_way or (on_threads and calls.run.claim.cleans_up):
                return self._is_out_of_patience()
        frames = (frame for task in watch.tasks for frame in watch.frames(task))
        return not ((calls.running or self._starting) and calls.cancel.must_wait(frames))

    def _is_out_of_patience(self) -> bool:
        self._stuck_at = min(self._stuck_at, monotonic())
        return monotonic() >= self._stuck_at + PATIENCE_SECONDS

    def _set_alarm(self, since: float) -> None:
        """Set a timer for the next deadline or poll, ignoring those that had passed by `since`."""
        times = [self._pending.next_at - self._calls.run.offset, self._stuck_at + PATIENCE_SECONDS]
        if self._pending.in_store:
            times.append(self._poll_at)
        if self._starting or self._calls.cancel.is_due:  # nothing signals when these may go ahead
            times.append(since + POLL_SECONDS)
        if self._alarm:
            self._alarm.cancel()
        if (at := min((at for at in times if at > since - 0.001), default=math.inf)) < math.inf:
            seconds = max(0.001, at - monotonic())
            self._alarm = self._loop.call_later(seconds, self.watch.look, context=Context())
