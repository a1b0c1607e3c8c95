"""Keeping the order of a sync flow's results, when it calls steps from threads of its own."""

import threading
from collections import deque
from time import monotonic, sleep

from sooner.flows.journal.journal import position_of
from sooner.flows.journal.version_2 import is_from_a_branch
from sooner.flows.order.calls import UNREACHED, Calls
from sooner.flows.run import PATIENCE_SECONDS
from sooner.store.flows.entries import Entry

# Nothing shows when a thread has finished reacting to a result. So the next result waits until that
# thread has made another call, or for this long.
TURN_SECONDS = 0.02
OWNER_SECONDS = 2.0  # how long a stored call is left for the thread that first made it


class Turns:
    """Orders the calls of threads that the job has started. Their entries have `outside` set."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._journal = calls, calls.journal
        self._replay: deque[Entry] | None = None  # stored outcomes of threads that the job started
        self._changed = threading.Condition()
        self.polling = threading.Lock()  # keeps two threads from receiving one message
        self._turn = (0, 0.0)  # the thread that last got a result, and until when others wait
        calls.halt.wakers.append(self.wake)

    def end_turn(self) -> None:
        if self._turn[0] == threading.get_ident():
            self._turn = 0, 0.0
            self.wake()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_for_owner(self, call: Entry) -> None:
        """Wait briefly if this call matches a stored result that another thread has yet to take."""
        until = monotonic() + OWNER_SECONDS
        while self._journal.is_another_threads(call) and monotonic() < until:
            sleep(0.002)

    def admit(self, entry: Entry) -> None:
        """Block until a step may start, first pausing the flow if the worker wants its slot."""
        calls, on_side_thread = self._calls, self._calls.run.on_side_thread
        if not (on_side_thread or calls.must_give_way):
            return
        with self._changed:
            # If the step has unused stored calls, first let other threads replay them.
            if on_side_thread and calls.rivals(entry):
                self._wait_for_replay(entry)
            if calls.must_give_way:
                self._changed.wait_for(lambda: not calls.running, PATIENCE_SECONDS)
            if calls.must_give_way and not calls.running:
                calls.give_way().result()
                calls.end_pause()

    def take(self, entry: Entry) -> None:
        """Block until this thread may see its call's outcome, in the order of any earlier run."""
        if not self._calls.run.on_side_thread:
            self._calls.reach(entry)
            return
        with self._changed:
            self._wait_for_replay(entry)
            while (left := self._turn[1] - monotonic()) > 0:
                self._changed.wait(left)
            self._calls.reach(entry)
            self._turn = threading.get_ident(), monotonic() + TURN_SECONDS
            self._changed.notify_all()

    def _first(self) -> Entry | None:
        with self._journal.lock:
            stored = self._journal.replay
            if self._replay is None:
                self._replay = deque(e for e in stored if e.outside or is_from_a_branch(e))
            while self._replay and self._replay[0] not in stored:
                self._replay.popleft()
            return self._replay[0] if self._replay else None

    def _wait_for_replay(self, entry: Entry) -> None:
        while first := self._first():
            if entry in self._journal.replay and position_of(entry) <= position_of(first):
                return
            self._calls.halt.check()
            if not self._changed.wait(PATIENCE_SECONDS) and self._first() is first:
                self._calls.halt.changed(first, UNREACHED)
