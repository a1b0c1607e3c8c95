"""Handing endings to a sync flow in order, when it calls steps from several threads at once."""

import threading
from time import monotonic
from typing import TYPE_CHECKING

from sooner.flows.host import PATIENCE_SECONDS
from sooner.store.flows.entries import Entry

if TYPE_CHECKING:
    from sooner.flows.flow import Flow

# Nothing shows when a thread has done all that an ending lets it do. So the next ending waits until
# that thread has made another call, or for this long.
TURN_SECONDS = 0.02


class Turns:
    """An entry's `outside` is 1 if its call was made on another thread than the job's own."""

    def __init__(self, flow: "Flow") -> None:
        self._flow, self._journal = flow, flow.journal
        self._changed = threading.Condition()
        self._turn = (0, 0.0)  # a thread, and when its turn ends

    def called(self) -> None:
        if self._turn[0] == threading.get_ident():
            self._turn = 0, 0.0
            self.wake()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def admit(self, entry: Entry) -> None:
        """Return once a step may start."""
        flow = self._flow
        with self._changed:
            if entry.attempt is None and flow.rivals(entry):  # another thread may yet make those
                self._wait_for_replay(entry)
            if flow.should_leave or flow.host.slot_wanted:
                self._changed.wait_for(lambda: not flow.running, PATIENCE_SECONDS)
                if not flow.running and (flow.should_leave or flow.host.slot_wanted):
                    began = monotonic()
                    flow.give_way().result()
                    flow.end_pause(began)
            flow.start_step(entry)

    def take(self, entry: Entry) -> None:
        """Return once it is this ending's turn to reach the flow."""
        flow, thread = self._flow, threading.get_ident()
        if thread == flow.host.main and entry is self._journal.head and not self._turn[0]:
            if entry.outside == 0 and not flow.has_threads:
                return flow.reach(entry)
        with self._changed:
            self._wait_for_replay(entry)
            while self._turn[0] != thread and (left := self._turn[1] - monotonic()) > 0:
                self._changed.wait(left)
            if self._journal.replays(entry):
                self._journal.skip_to(entry)
            elif flow.has_threads:
                flow.check_order(entry)
            flow.reach(entry)
            if flow.has_threads:
                self._turn = thread, monotonic() + TURN_SECONDS
            self._changed.notify_all()
        return None

    def _wait_for_replay(self, entry: Entry) -> None:
        own_thread = threading.get_ident() == self._flow.host.main
        while (head := self._journal.head) and head is not entry:
            self._flow.check_halted()
            if own_thread and not head.outside:
                return  # only this thread could have made that call, so the code has changed
            if not self._changed.wait(PATIENCE_SECONDS) and self._journal.head is head:
                self._flow.fail_unreached(head)
