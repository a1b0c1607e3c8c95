"""Handing endings to an async flow one at a time, each once it has done all that it can.

A first run hands them over as they come, and the journal keeps the order. A resume hands them back
in that order, and holds new calls until it can go no further. So `gather`, races, pools and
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
from sooner.flows import failures
from sooner.flows.journal.journal import position_of
from sooner.flows.order.calls import Calls
from sooner.flows.order.loop import Future, Task, ThreadEnd, Timer, Watch
from sooner.flows.order.pending import Wait
from sooner.flows.run import PATIENCE_SECONDS
from sooner.store.flows.entries import Entry
from sooner.support.threads import in_background

POLL_SECONDS = 0.25  # for messages and children, while other branches keep the job on its slot
MAX_TURNS = 1000  # of the loop between two endings, for a flow that spins on `sleep(0)`
REPLAY_BATCH = 256  # endings that a lone task is handed before other jobs get the loop

Gate = Future | concurrent.futures.Future[None]


class _TimerWait(Wait):
    def __init__(self, entry: Entry, timer: Timer) -> None:
        super().__init__(entry)
        self.timer = timer

    @property
    def abandoned(self) -> bool:
        return self.timer.cancelled()


class Sequencer:
    def __init__(self, calls: Calls, loop: asyncio.AbstractEventLoop) -> None:
        """This, `admit_from_thread`, `poke` and `unwind` may be called off the loop."""
        self._loop = loop
        self._calls, self._journal, self._halt = calls, calls.journal, calls.halt
        self._context = Context()  # for our own callbacks, which are no part of the flow
        self._watch = Watch(loop, calls.job, self)
        self._pending = calls.new_pending()
        self._turns: dict[Entry, tuple[Future, Task | None]] = {}  # calls that await their endings
        self._held: dict[Entry, Timer | ThreadEnd] = {}  # stored timers, and threads that are done
        self._arrived: deque[Entry] = deque()  # new endings, but for those of waits
        self._gates: dict[Entry, tuple[Gate, Task | None]] = {}  # steps that have yet to start
        self._unrecorded: Entry | None = None  # the latest ending, if a thread's with no position
        self._ended_at = math.inf  # of the latest ending to reach the flow
        self._saving = 0
        self._in_order = threading.Lock()  # so that steps arrive in the order of their positions
        self._busy = False  # with a poll, a write or a pause
        self._poll_at = self._stuck_at = math.inf
        self._alarm: asyncio.TimerHandle | None = None
        self._pumping = False
        self._spins = 0
        self.closed = False
        self.calling, self.leaf_since = self._watch.calling, self._watch.leaf_since
        self._on_loop(self._start)

    @property
    def is_here(self) -> bool:
        return asyncio._get_running_loop() is self._loop

    @property
    def may_be_early(self) -> bool:
        """Whether a call may be ahead of other branches' calls that it once came after."""
        has_outside = self._watch.has_waited_outside or self._journal.has_outside
        return len(self._watch.tasks) > 1 and (has_outside or not self.is_here)

    def _start(self) -> None:
        if not self.closed:
            self._watch.start()
            if (main := self._watch.main) and main is not self._calls.run.main:
                main.add_done_callback(lambda _: self.close(), context=self._context)

    async def admit(self, entry: Entry) -> None:
        """Start a step, once it may."""
        calls = self._calls
        held = self._journal.head or self._gates or self._busy or calls.writer.behind
        overdue = self._pending.next_at <= calls.run.now()
        if not (held or overdue or calls.slot.is_wanted or calls.cancel.is_due):
            calls.start_step(entry)
            return
        self._add_gate(entry, gate := self._loop.create_future(), asyncio.current_task())
        try:
            await gate
        except BaseException:
            self._gates.pop(entry, None)
            self._calls.end_step(entry)
            raise

    def admit_from_thread(self, entry: Entry) -> bool:
        """Start a step on a thread that has to wait its turn. Return False if it need not wait.

        One that was cut off goes on at once, as the replay may need the thread that it holds.
        """
        calls = self._calls
        replaying = self._journal.head and entry.attempt is None
        if not (replaying or calls.slot.is_wanted or calls.cancel.is_due):
            return False
        gate: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._on_loop(partial(self._add_gate, entry, gate, None))
        try:
            gate.result()
        finally:
            self._halt.check()
        return True

    def save(self, entry: Entry, ended: Entry, save: Callable[[Entry], None]) -> None:
        """Store a step's ending on a thread, and then put it in line."""

        def write() -> None:
            with self._in_order:
                with self._halt.on_error():
                    save(ended)
                self._on_loop(saved)

        def saved() -> None:
            self._saving -= 1
            self.arrive(entry)

        self._saving += 1
        ended.outside = len(self._watch.in_io)
        in_background(write)

    def arrive(self, entry: Entry) -> None:
        self._calls.end_step(entry)
        if entry.finished:
            self._arrived.append(entry)
        self.on_move()

    async def turn(self, entry: Entry, wait: Wait | None = None, *, ran: bool = False) -> None:
        """Return once it is this ending's turn to reach the flow.

        With `ran`, it is a step of this run, whose ending will arrive. One that the flow cancelled
        as it ran has an ending like any other, so on a replay it waits through the cancel.
        """
        journal, watch = self._journal, self._watch
        alone = len(watch.tasks) == 1 and not (self._held or entry.interrupted)
        if entry is journal.head and alone and position_of(entry) % REPLAY_BATCH:
            self._calls.reach(entry)
            self._unrecorded = None
            return
        if wait and not entry.finished:
            self._pending.add(wait)
        elif entry.finished and not ran and not journal.replays(entry):
            if other := journal.overtaken_by(entry):
                self._halt.changed(entry, failures.overtaken(other))
            self._arrived.append(entry)
        interrupted, cancelled = entry.interrupted, ran
        while True:
            self._halt.check()
            if self.closed:  # `asyncio.run` is cancelling the tasks that its coroutine left behind
                raise asyncio.CancelledError
            self._turns[entry] = (future := self._loop.create_future()), asyncio.current_task()
            self.on_move()
            try:
                await future
                break
            except asyncio.CancelledError as error:
                cancelled, handed = True, self._turns.pop(entry, None) is None
                if self.closed or handed or not interrupted:
                    self._abandon(entry, wait, error)
                    raise
        if interrupted and not cancelled:
            self._halt.changed(entry, failures.NOT_CANCELLED)

    def poke(self) -> None:
        self._on_loop(self.on_move)

    def unwind(self) -> None:
        self._on_loop(self._unwind)

    def _unwind(self) -> None:
        """Only the main task gets the exception, as `gather` might make a value of a branch's."""
        if self.closed or not (why := self._halt.why):
            return
        main, waiting = self._watch.main, [*self._turns.values(), *self._gates.values()]
        for future, task in waiting:
            if task is main and not future.done():
                future.set_exception(Suspended(why.ending, why.failure))
        if main and main is not asyncio.current_task() and all(t is not main for _, t in waiting):
            main.cancel()
        self.close()

    def close(self) -> None:
        """Give the loop back whatever the flow has left running."""
        if self.closed:
            return
        self.closed = True
        self._watch.stop()
        if self._alarm:
            self._alarm.cancel()
        for future, _ in (*self._turns.values(), *self._gates.values()):
            future.cancel()
        timers = [w.timer for w in self._pending.waits.values() if isinstance(w, _TimerWait)]
        for each in (*timers, *self._held.values()):
            if isinstance(each, ThreadEnd):
                each.fire()
            elif not each.cancelled():
                self._loop.call_at(each.due_at, each.fire, context=self._context)
        self._turns, self._gates, self._held, self._pending.waits = {}, {}, {}, {}

    def cancel_steps(self) -> None:
        for task in self._watch.in_call - {asyncio.current_task()}:
            task.cancel()

    # The next three are called by the watch.

    def on_move(self) -> None:
        if not (self._pumping or self.closed):
            self._pumping = True
            self._loop.call_soon(self._pump, context=self._context)

    def on_timer(self, timer: Timer, asleep: str | None) -> None:
        seconds = max(0.0, timer.due_at - self._watch.true_time())
        entry, head = self._calls.find("timer", timer.name, timer.identity), self._journal.head
        if self._journal.replays(entry):
            self._held[entry] = timer
        elif asleep and head and self._journal.unmade_before(head, [asleep]):
            timer.fire()  # in the first run it had woken by now, and so it has no entry
        else:
            self._calls.set_deadline(entry, 0.0 if entry.finished else seconds)
            self._pending.add(_TimerWait(entry, timer))
        self.on_move()

    def on_thread(self, end: ThreadEnd) -> None:
        self._held[entry := self._calls.find("thread", "", end.identity)] = end
        if not self._journal.replays(entry):
            self._arrived.append(entry)
        self.on_move()

    def _pump(self) -> None:
        self._pumping, watch = False, self._watch
        moved, watch.moved = watch.moved, False
        self._spins = self._spins + 1 if moved else 0
        if 0 < self._spins < MAX_TURNS:
            self.on_move()
        elif not (self.closed or self._busy):
            self._spins, began = 0, monotonic()
            watch.settle()
            with self._halt.on_error():
                if self._drop_cancelled() or self._advance():
                    self._stuck_at = math.inf
                    self.on_move()
                else:
                    self._set_alarm(began)

    def _advance(self) -> bool:
        """Do one thing that lets the flow go on, and return whether there was any."""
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
            return not self._saving and self._hand(first.entry)  # a step that has ended goes first
        if self._gates:
            return self._open_gates(list(self._gates))
        if not pending.calls or calls.running:
            return False
        if (seconds := pending.stay(calls.replay_seconds)) is not None:
            self._poll_at = min(self._poll_at, monotonic() + seconds)
        elif not self._watch.outside or self._is_out_of_patience():
            self._busy = True
            self._in_background(partial(calls.suspend, list(pending.waits.values())), self._done)
        return False

    def _replay(self, head: Entry) -> bool | None:
        """As `_advance`, for the stored endings. None means that they take the flow no further."""
        journal, watch = self._journal, self._watch
        if head in self._turns or head in self._held or head.kind == "cancel":
            # I/O outside steps that came before this ending must do so again.
            late = watch.outside and journal.unmade_before(head, watch.origins_outside())
            if late or len(watch.in_io) > head.outside:
                if not self._is_out_of_patience():
                    return False
                watch.ignore_outside()
            return self._hand(head)
        # Its call has not been made. Either a branch is on its way there, or the code has changed.
        stored = [entry for entry in (*self._turns, *self._held) if journal.replays(entry)]
        threads = sum(task is None for _, task in self._gates.values())
        if len(watch.outside) > threads and len(watch.tasks) > 1:
            if not (self._turns or self._gates or self._held) or self._calls.running:
                return False
            if not self._is_out_of_patience():
                return False
            if head.kind not in ("timer", "thread"):
                self._halt.changed(head, failures.UNREACHED)
            watch.ignore_outside()
            return True
        if self._arrived:
            return self._hand_next(self._arrived[0])
        on_its_way = len(watch.outside) > threads and self._calls.replay_seconds is None
        if on_its_way and not self._is_out_of_patience():
            return False  # or a timeout that it once beat might now run out
        # A step that is new, or is being retried, may be what that call waits for.
        new = [entry for entry in self._gates if entry.attempt is None or entry in journal.retried]
        if new := [entry for entry in new if not self._calls.rivals(entry)]:
            return self._open_gates(new)
        if self._calls.running and stored:
            return False
        if len(watch.outside) > threads or not stored:
            return None
        if head.kind == "timer":  # one that has woken its branch before the first call
            journal.pass_over(head)
        else:
            journal.skip_to(min(stored, key=position_of))
        return True

    def _hand_next(self, entry: Entry) -> bool:
        """Hand over a new ending, unless a step has been stored with a position before it."""
        entry = next((each for each in self._arrived if each.position is not None), entry)
        if entry.position is None and self._saving:
            return False
        if entry.kind != "cancel":
            self._arrived.remove(entry)
        return self._hand(entry)

    def _hand(self, entry: Entry) -> bool:
        calls, watch = self._calls, self._watch
        wait, held = self._pending.waits.get(entry), self._held.pop(entry, None)
        future, _ = self._turns.pop(entry, (None, None))
        if entry.kind == "thread" and not entry.finished and self._is_alone():
            assert held
            held.fire()  # nothing could have come before it, so there is no order to keep
            self._unrecorded = entry
            return True
        unrecorded, self._unrecorded = self._unrecorded, None
        if unrecorded and entry.kind == "cancel" and not entry.finished:
            calls.finish(unrecorded)  # or a replay would raise the cancel before that thread's end
            calls.reach(unrecorded)
        if not self._journal.replays(entry):
            calls.finish(entry, wait, len(watch.in_io))
        if wait:
            self._pending.remove(wait)
            held = wait.timer if isinstance(wait, _TimerWait) else None
        calls.reach(entry)
        self._ended_at = entry.finished_at or math.inf
        if entry.kind == "cancel" and watch.main:
            calls.note_cancelled(entry)
            watch.main.cancel()
        elif entry.kind == "timer":
            calls.reactions.saw(entry)
        if held:
            held.fire()
        elif future and not future.done():
            future.set_result(None)
        return True

    def _is_alone(self) -> bool:
        return len(self._watch.tasks) == 1 and not (self._held or self._pending.first())

    def _abandon(self, entry: Entry, wait: Wait | None, error: BaseException) -> None:
        """The flow has cancelled a call that was not running, which then takes no turn."""
        if not self._halt.why:
            journal = self._journal
            # I/O that is faster than it was may bring a branch to a call that it never made before.
            if journal.has_outside and journal.replays(entry) and entry.started_at > self._ended_at:
                journal.give_back(entry)
            else:
                journal.pass_over(entry)
            self._calls.abandoned(entry, error)
            if wait:
                self._pending.remove(wait)
                self._calls.stop_waiting(entry)

    def _drop_cancelled(self) -> bool:
        """Wake the tasks that were cancelled as they waited for a thread's turn."""
        dropped = [e for e, end in self._held.items() if e.kind == "thread" and end.cancelled()]
        for entry in dropped:
            self._journal.pass_over(entry)
            self._held.pop(entry).fire()
            if entry in self._arrived:
                self._arrived.remove(entry)
        return bool(dropped)

    def _add_gate(self, entry: Entry, gate: Gate, task: Task | None) -> None:
        if self.closed:
            gate.cancel()
        self._gates[entry] = gate, task
        self.on_move()

    def _open_gates(self, entries: list[Entry]) -> bool:
        calls = self._calls
        if calls.slot.is_wanted:
            if not calls.running:
                return self._give_way()
            if not self._is_out_of_patience():  # a running step may be waiting for one of these
                return False
        if calls.writer.behind:
            self._busy = True
            self._in_background(calls.writer.flush, self._done)
            return False
        for entry in entries:
            calls.start_step(entry)
            if not (gate := self._gates.pop(entry)[0]).done():
                gate.set_result(None)
        return True

    def _give_way(self) -> bool:
        def go_on() -> None:
            seconds = self._calls.slot.end_pause()
            for wait in self._pending.waits.values():
                if isinstance(wait, _TimerWait) and wait.entry.until is not None:
                    wait.entry.until += seconds
                    self._pending.reschedule(wait)
            self._done(None)

        resumed, self._busy = self._calls.slot.give_way(), True
        resumed.add_done_callback(lambda _: self._on_loop(go_on))
        return False

    def _poll(self) -> bool:
        def polled(at: float | None) -> None:
            self._pending.end_poll(waits, at or 0.0)
            self._poll_at = monotonic() + POLL_SECONDS
            self._done(None)

        waits, self._busy = self._pending.begin_poll(), True
        for wait in waits:
            self._calls.start_waiting(wait.entry)
        self._in_background(partial(self._pending.poll, waits), polled)
        return False

    def _done(self, _: object) -> None:
        self._busy = False
        self.on_move()

    def _in_background(self, work: Callable[[], Any], then: Callable[[Any], object]) -> None:
        """Whatever goes wrong in `work` halts the flow."""

        def run() -> None:
            result = None
            with self._halt.on_error():
                result = work()
            self._on_loop(partial(then, result))

        in_background(run)

    def _on_loop(self, call: Callable[[], object]) -> None:
        if self.is_here:
            call()
            return
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(call, context=self._context)

    def _may_cancel(self) -> bool:
        """A resumed flow must first get back to where it was, perhaps through I/O of its own."""
        calls, watch = self._calls, self._watch
        if calls.replay_seconds is None and self._journal.unasked and (watch.outside or self._held):
            return self._is_out_of_patience()
        gated = sum(task is None for _, task in self._gates.values())
        on_threads = len(watch.outside - watch.in_io) > gated or self._arrived
        if calls.replay_seconds is None and calls.run.claim.cleans_up and on_threads:
            return self._is_out_of_patience()  # a thread may be bringing back a stored result
        frames = (frame for task in watch.tasks for frame in watch.frames(task))
        return not ((calls.running or self._gates) and calls.cancel.spares(frames))

    def _is_out_of_patience(self) -> bool:
        self._stuck_at = min(self._stuck_at, monotonic())
        return monotonic() >= self._stuck_at + PATIENCE_SECONDS

    def _set_alarm(self, since: float) -> None:
        """Look again at the next deadline. One that had passed is waiting for something else."""
        times = [self._pending.next_at - self._calls.run.offset, self._stuck_at + PATIENCE_SECONDS]
        if self._pending.in_store:
            times.append(self._poll_at)
        if self._gates or self._calls.cancel.is_due:  # nothing says when a slot is no longer wanted
            times.append(since + POLL_SECONDS)
        if self._alarm:
            self._alarm.cancel()
        if (at := min((at for at in times if at > since - 0.001), default=math.inf)) < math.inf:
            seconds = max(0.001, at - monotonic())
            self._alarm = self._loop.call_later(seconds, self.on_move, context=self._context)
