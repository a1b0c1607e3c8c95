"""Handing endings to an async flow one at a time, each once it has done all that it can.

A first run hands them over as they come, and the journal keeps the order. A resume hands them back
in that order, and holds new calls until it can go no further. So `gather`, races, pools and
timeouts come out the same, with no rules of their own.
"""

import asyncio
import concurrent.futures
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from sooner.client.control_flow import Suspended
from sooner.client.threads import in_background
from sooner.flows.branches import is_cleaning_up
from sooner.flows.host import PATIENCE_SECONDS
from sooner.flows.journal import position_of
from sooner.flows.loop import Future, Task, ThreadEnd, Timer, Watch
from sooner.flows.pending import Pending, Wait
from sooner.store.flows.entries import Entry

if TYPE_CHECKING:
    from sooner.flows.flow import Flow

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
    """Only `poke`, `close_soon` and `admit_from_thread` may be called off the loop."""

    def __init__(self, flow: "Flow", loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.closed = False
        self._flow, self._journal = flow, flow.journal
        self._context = Context()  # for our own callbacks, which are no part of the flow
        self._watch = Watch(loop, flow.job, self)
        self._pending = Pending(flow)
        self._turns: dict[Entry, tuple[Future, Task | None]] = {}  # calls that await their endings
        self._held: dict[Entry, Timer | ThreadEnd] = {}  # stored timers, and threads that are done
        self._arrived: deque[Entry] = deque()  # new endings, but for those of waits
        self._gates: dict[Entry, tuple[Gate, Task | None]] = {}  # steps that have yet to start
        self._saving = 0
        self._busy = False  # with a poll, a write or a pause
        self._poll_at = self._stuck_at = math.inf
        self._alarm: asyncio.TimerHandle | None = None
        self._pumping = False
        self._spins = 0

    def start(self) -> None:
        if not self.closed:
            self._watch.start()
            if (main := self._watch.main) and main is not self._flow.host.main:
                main.add_done_callback(lambda _: self.close(), context=self._context)

    @contextmanager
    def calling(self) -> Iterator[None]:
        self._watch.in_call.add(task := asyncio.current_task())  # type: ignore[arg-type]
        try:
            yield
        finally:
            self._watch.in_call.discard(task)  # type: ignore[arg-type]

    @property
    def lets_steps_start(self) -> bool:
        """Whether a step need not pass a gate."""
        flow = self._flow
        held = self._journal.head or self._gates or self._busy or flow.writer.behind
        return not (held or flow.is_wanted or self._pending.next_at <= flow.now())

    async def admit(self, entry: Entry) -> None:
        """Return once a step may start."""
        if self.lets_steps_start:
            return self._flow.start_step(entry)
        self._add_gate(entry, gate := self.loop.create_future(), asyncio.current_task())
        try:
            await gate
        except BaseException:
            self._gates.pop(entry, None)
            self._flow.end_step(entry)
            raise

    def admit_from_thread(self, entry: Entry) -> None:
        gate: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.loop.call_soon_threadsafe(self._add_gate, entry, gate, None, context=self._context)
        gate.result()

    def save(self, entry: Entry, save: Callable[[], None]) -> None:
        """Store a step's ending on a thread, and then put it in line."""

        def saved(_: object) -> None:
            self._saving -= 1
            self.arrive(entry)

        self._saving += 1
        self._in_background(save, saved)

    def arrive(self, entry: Entry) -> None:
        self._flow.end_step(entry)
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
            return self._flow.reach(entry)
        if wait and not entry.finished:
            self._pending.add(wait)
        elif entry.finished and not ran and not journal.replays(entry):
            self._flow.check_order(entry)
            self._arrived.append(entry)
        interrupted, cancelled = entry.interrupted, ran
        while True:
            self._flow.check_halted()
            self._turns[entry] = (future := self.loop.create_future()), asyncio.current_task()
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
            self._flow.changed(entry, "was cancelled or timed out before, and now is not")

    def poke(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.on_move, context=self._context)

    def close_soon(self) -> None:
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self.abort, context=self._context)

    def abort(self) -> None:
        """Unwind a flow that has halted. `gather` might make a value of an exception in a branch."""
        if self.closed or not (why := self._flow.halted):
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
                self.loop.call_at(each.when, each.fire, context=self._context)
        self._turns, self._gates, self._held, self._pending.waits = {}, {}, {}, {}

    def cancel_steps(self) -> None:
        for task in self._watch.in_call - {asyncio.current_task()}:
            task.cancel()

    # The next three are called by the watch.

    def on_move(self) -> None:
        if not (self._pumping or self.closed):
            self._pumping = True
            self.loop.call_soon(self._pump, context=self._context)

    def on_timer(self, timer: Timer) -> None:
        seconds = max(0.0, timer.when - self.loop.time())
        entry = self._flow.find("timer", timer.name, timer.identity)
        if self._journal.replays(entry):
            self._held[entry] = timer
        else:
            self._flow.set_deadline(entry, 0.0 if entry.finished else seconds)
            self._pending.add(_TimerWait(entry, timer))
        self.on_move()

    def on_thread(self, end: ThreadEnd) -> None:
        self._held[entry := self._flow.find("thread", "", end.identity)] = end
        if not self._journal.replays(entry):
            self._arrived.append(entry)
        self.on_move()

    def _pump(self) -> None:
        self._pumping, watch = False, self._watch
        moved, watch.moved = watch.moved, False
        self._spins = self._spins + 1 if moved else 0
        if 0 < self._spins < MAX_TURNS:
            return self.on_move()
        if self.closed or self._busy:
            return None
        self._spins = 0
        watch.settle()
        with suppress(Suspended), self._flow.storing():  # it has halted, and will be unwound
            if self._drop_cancelled() or self._advance():
                self._stuck_at = math.inf
                self.on_move()
            else:
                self._set_alarm()

    def _advance(self) -> bool:
        """Do one thing that lets the flow go on, and return whether there was any."""
        if (head := self._journal.head) and (done := self._replay(head)) is not None:
            return done
        flow, pending = self._flow, self._pending
        if flow.cancel_is_due and not self._is_cleaning_up():
            return self._hand(flow.cancel_entry())
        if self._arrived:
            return self._hand(self._arrived.popleft())
        if pending.needs_poll or (pending.in_store and monotonic() >= self._poll_at):
            return self._poll()
        if (first := pending.first()) and first.due_at <= flow.now():
            return not self._saving and self._hand(first.entry)  # a step that has ended goes first
        if self._gates:
            return self._open_gates(list(self._gates))
        idle = pending.calls and not flow.running and not pending.ends_soon
        if idle and (not self._watch.outside or self._is_out_of_patience()):
            self._busy = True
            self._in_background(partial(flow.suspend, list(pending.waits.values())), id)
        return False

    def _replay(self, head: Entry) -> bool | None:
        """As `_advance`, for the stored endings. Return None if they can take the flow no further."""
        journal, watch = self._journal, self._watch
        new_threads = sum(entry.kind == "thread" for entry in self._arrived)
        if head in self._turns or head in self._held or head.kind == "cancel":
            # I/O outside steps that came before this ending must do so again.
            if len(watch.outside) - new_threads > head.outside:
                if not self._is_out_of_patience():
                    return False
                watch.ignore_outside()
            return self._hand(head)
        # Its call has not been made. Either a branch is on its way there, or the code has changed.
        stored = [entry for entry in (*self._turns, *self._held) if journal.replays(entry)]
        threads = sum(entry.kind == "thread" for entry in self._held)
        threads += sum(task is None for _, task in self._gates.values())
        if len(watch.outside) > threads and len(watch.tasks) > 1:
            if not (self._turns or self._gates or self._held) or self._flow.running:
                return False
            if not self._is_out_of_patience():
                return False
            if head.kind not in ("timer", "thread"):
                self._flow.fail_unreached(head)
            watch.ignore_outside()
            return True
        if self._arrived:
            return self._hand(self._arrived.popleft())
        if added := [e for e in self._gates if e.attempt is None and not self._flow.rivals(e)]:
            return self._open_gates(added)
        if self._flow.running and stored:
            return False
        if len(watch.outside) > threads or not stored:
            return None
        journal.skip_to(min(stored, key=position_of))
        return True

    def _hand(self, entry: Entry) -> bool:
        flow, watch = self._flow, self._watch
        wait, held = self._pending.waits.get(entry), self._held.pop(entry, None)
        future, _ = self._turns.pop(entry, (None, None))
        if entry.kind == "thread" and not entry.finished and self._is_alone():
            assert held
            held.fire()  # nothing could have come before it, so there is no order to keep
            return True
        if not self._journal.replays(entry):
            flow.finish(entry, wait, len(watch.outside))
        if wait:
            self._pending.remove(wait)
            held = wait.timer if isinstance(wait, _TimerWait) else None
        flow.reach(entry)
        if entry.kind == "cancel" and watch.main:
            flow.note_cancelled(entry)
            watch.main.cancel()
        elif entry.kind == "timer":
            flow.reactions.saw(entry)
        if held:
            held.fire()
        elif future and not future.done():
            future.set_result(None)
        return True

    def _is_alone(self) -> bool:
        return len(self._watch.tasks) == 1 and not (self._held or self._pending.first())

    def _abandon(self, entry: Entry, wait: Wait | None, error: BaseException) -> None:
        """The flow has cancelled a call that was not running, which then takes no turn."""
        if not self._flow.halted:
            self._journal.pass_over(entry)
            self._flow.reactions.saw(entry, error)
            if wait:
                self._pending.remove(wait)
                self._flow.stop_waiting(entry)

    def _drop_cancelled(self) -> bool:
        dropped = [
            entry
            for entry, held in self._held.items()
            if (held.cancelled() if isinstance(held, Timer) else held.cancelled)
        ]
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
        flow = self._flow
        if flow.should_leave or flow.host.slot_wanted:
            if not flow.running:
                return self._give_way()
            if not self._is_out_of_patience():  # a running step may be waiting for one of these
                return False
        if flow.writer.behind:
            self._busy = True
            self._in_background(flow.writer.flush, self._done)
            return False
        for entry in entries:
            flow.start_step(entry)
            if not (gate := self._gates.pop(entry)[0]).done():
                gate.set_result(None)
        return True

    def _give_way(self) -> bool:
        def go_on() -> None:
            seconds = self._flow.end_pause(began)
            for wait in self._pending.waits.values():
                if isinstance(wait, _TimerWait) and wait.entry.until is not None:
                    wait.entry.until += seconds
                    self._pending.reschedule(wait)
            self._done(None)

        began, resumed, self._busy = monotonic(), self._flow.give_way(), True
        resumed.add_done_callback(lambda _: self._from_thread(go_on))
        return False

    def _poll(self) -> bool:
        def polled(at: float | None) -> None:
            self._pending.end_poll(waits, at or 0.0)
            self._poll_at = monotonic() + POLL_SECONDS
            self._done(None)

        waits, self._busy = self._pending.begin_poll(), True
        for wait in waits:
            self._flow.start_waiting(wait.entry)
        self._in_background(partial(self._pending.poll, waits), polled)
        return False

    def _done(self, _: object) -> None:
        self._busy = False
        self.on_move()

    def _in_background(self, work: Callable[[], Any], then: Callable[[Any], object]) -> None:
        """Whatever goes wrong in `work` halts the flow."""

        def run() -> None:
            result = None
            with suppress(Suspended), self._flow.storing():
                result = work()
            self._from_thread(partial(then, result))

        in_background(run)

    def _from_thread(self, call: Callable[[], object]) -> None:
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(call, context=self._context)

    def _is_cleaning_up(self) -> bool:
        frames = (frame for task in self._watch.tasks for frame in self._watch.frames(task))
        return bool(self._flow.running or self._gates) and self._flow.spares(is_cleaning_up(frames))

    def _is_out_of_patience(self) -> bool:
        self._stuck_at = min(self._stuck_at, monotonic())
        return monotonic() >= self._stuck_at + PATIENCE_SECONDS

    def _set_alarm(self) -> None:
        """Look again at the next deadline. One that has passed is waiting for something else."""
        now, pending = monotonic(), self._pending
        times = [pending.next_at - self._flow.host.offset, self._stuck_at + PATIENCE_SECONDS]
        times += [self._poll_at if pending.in_store else math.inf]
        times += [now + POLL_SECONDS] * (self._flow.cancel_is_due or bool(self._gates))
        at = min((at if at > now else now + 0.001 for at in times), default=math.inf)
        if self._alarm:
            self._alarm.cancel()
        if at < math.inf:
            self._alarm = self.loop.call_later(at - now, self.on_move, context=self._context)
