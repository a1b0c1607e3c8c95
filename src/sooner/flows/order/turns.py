"""Handing endings to a sync flow, and in order to the threads that it calls steps from."""

import threading
from collections import deque
from time import monotonic

from sooner.flows import failures
from sooner.flows.journal.journal import position_of
from sooner.flows.journal.version_2 import is_from_a_branch
from sooner.flows.order.calls import Calls
from sooner.flows.run import PATIENCE_SECONDS
from sooner.store.flows.entries import Entry

# Nothing shows when a thread has done all that an ending lets it do. So the next ending waits until
# that thread has made another call, or for this long.
TURN_SECONDS = 0.02


class Turns:
    """The job's own thread orders its calls by itself. Those of other threads have `outside` 1."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._journal = calls, calls.journal
        self._replay: deque[Entry] | None = None  # of other threads' endings
        self._changed = threading.Condition()
        self.polling = threading.Lock()  # or two threads might receive one message
        self._turn = (0, 0.0)  # a thread, and when its turn ends

    @property
    def on_side_thread(self) -> bool:
        main = self._calls.run.main
        return isinstance(main, int) and main != threading.get_ident()

    def called(self) -> None:
        if self._turn[0] == threading.get_ident():
            self._turn = 0, 0.0
            self.wake()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def admit(self, entry: Entry) -> None:
        """Return once nothing has to happen before a step starts."""
        calls, slot = self._calls, self._calls.slot
        if not (self.on_side_thread or slot.is_wanted):
            return
        with self._changed:
            if self.on_side_thread and calls.rivals(entry):  # another thread may yet make those
                self._wait_for_replay(entry)
            if slot.is_wanted:
                self._changed.wait_for(lambda: not calls.running, PATIENCE_SECONDS)
            if slot.is_wanted and not calls.running:
                slot.give_way().result()
                slot.end_pause()

    def take(self, entry: Entry) -> None:
        """Return once it is this ending's turn to reach the flow."""
        if not self.on_side_thread:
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
        if self._replay is None:
            stored = self._journal.to_replay()
            self._replay = deque(each for each in stored if each.outside or is_from_a_branch(each))
        while self._replay and not self._journal.replays(self._replay[0]):
            self._replay.popleft()
        return self._replay[0] if self._replay else None

    def _wait_for_replay(self, entry: Entry) -> None:
        while first := self._first():
            if self._journal.replays(entry) and position_of(entry) <= position_of(first):
                return
            self._calls.halt.check()
            if not self._changed.wait(PATIENCE_SECONDS) and self._first() is first:
                self._calls.halt.changed(first, failures.UNREACHED)
