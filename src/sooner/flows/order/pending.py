"""The waits and timers that a flow is in, and which of them ends next."""

import heapq
import math
from collections import Counter, defaultdict, deque
from itertools import count

from sooner.flows.journal.writer import Writer, retrying
from sooner.flows.run import Run
from sooner.store.flows.entries import Entry
from sooner.store.flows.messages import Message

MAX_STAY_SECONDS = 0.25  # the longest that a flow keeps its slot for a wait
STAY_PER_REPLAY = 4  # a flow keeps its slot for a message for this many times its replay's time
CLOCK_SECONDS = 0.005  # how far a worker's idea of the time may lag behind the store's
LOOK_SECONDS = 0.002  # the shortest time between polls while a flow keeps its slot for a message


class Wait:
    """Something that a flow waits for, other than a step. This base class is a sleep."""

    names: tuple[str, ...] = ()  # of the messages that would end it
    ids: tuple[str, ...] = ()  # of the jobs that it joins

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.came_at: float | None = None  # when the message was sent, or the last job ended
        self.message: Message | None = None
        self.unfinished: list[str] = []  # the joined jobs that had not ended at the last poll

    @property
    def due_at(self) -> float:
        until = math.inf if self.entry.until is None else self.entry.until
        return until if self.came_at is None else min(self.came_at, until)

    def cancelled(self) -> bool:
        return False

    def read_jobs(self) -> None:
        """Read the jobs that a join waits for. If all have ended, set `came_at` to when. Blocks."""

    def finish(self) -> None:
        """Copy the wait's result or exception into its journal entry."""

    def fire(self) -> None:
        """Run the asyncio callback that was delayed until the flow may see this wait end."""

    def release(self) -> None:
        """Hand this wait's delayed callback back to the event loop, as the flow's run is over."""


class Pending:
    """Waits end in the order in which things happened, even if the flow was suspended meanwhile."""

    def __init__(self, run: Run, writer: Writer) -> None:
        self._run, self._writer = run, writer
        self._heap: list[tuple[float, int, Wait]] = []  # by due time; `first` drops stale items
        self._numbers = count()
        self._polled_at = self._added_at = -math.inf
        self._changed = False  # whether the waits have changed since the database was polled
        self.waits: dict[Entry, Wait] = {}
        self.in_store: dict[Wait, None] = {}  # the waits for a message or for other jobs

    def add(self, wait: Wait) -> None:
        self.waits[wait.entry] = wait
        if wait.names or wait.ids:
            self.in_store[wait], self._changed, self._added_at = None, True, self._run.now()
        self.reschedule(wait)

    def remove(self, wait: Wait) -> None:
        if self.waits.pop(wait.entry, None):
            self.in_store.pop(wait, None)
            # If a cancelled receive was matched with a message, poll again so another can take it.
            self._changed |= wait.message is not None and not wait.entry.finished

    def reschedule(self, wait: Wait) -> None:
        if wait.due_at < math.inf:
            heapq.heappush(self._heap, (wait.due_at, next(self._numbers), wait))

    def first(self) -> Wait | None:
        while self._heap:
            due_at, _, wait = self._heap[0]
            if wait.cancelled():
                self.remove(wait)
            elif self.waits.get(wait.entry) is wait and wait.due_at == due_at:
                return wait
            heapq.heappop(self._heap)
        return None

    @property
    def next_at(self) -> float:
        return first.due_at if (first := self.first()) else math.inf

    @property
    def needs_poll(self) -> bool:
        """Whether to poll now: the waits changed, or one is due but a message may precede it."""
        due = self._polled_at < self.next_at <= self._run.now()
        return bool(self.in_store) and (self._changed or due)

    def stay(self, replay_seconds: float | None) -> float | None:
        """Return how soon a waiting flow should poll again, or None if it should free its slot.

        A resume costs about `replay_seconds`. So the flow keeps its slot if a wait ends sooner than
        that, and on a worker it also keeps it briefly in case a message comes.
        """
        now, replay = self._run.now(), replay_seconds or 0.0
        left, idle = self.next_at - now, now - self._added_at
        if left <= (min(MAX_STAY_SECONDS, replay + CLOCK_SECONDS) if replay else 0.0):
            return max(0.0, left)
        listening = self._run.runner and any(wait.names for wait in self.in_store)
        worth = min(MAX_STAY_SECONDS, STAY_PER_REPLAY * (replay - LOOK_SECONDS))
        if listening and idle < worth and not self._run.slot_wanted:
            return max(LOOK_SECONDS, idle / 2)
        return None

    def poll(self, waits: list[Wait]) -> float:
        """Look up the messages and jobs that these waits need, and return when. This blocks."""
        store, claim, now = self._run.producer.backend.store, self._run.claim, self._run.now()
        if wanted := Counter(name for wait in waits for name in wait.names):
            if self._writer.behind:  # first delete the messages that were already received
                self._writer.flush()
            found = retrying(store.journals.messages, claim.seq, wanted)
            _assign(found, [wait for wait in waits if wait.names], now)
        if joins := [wait for wait in waits if wait.ids and wait.came_at is None]:
            if new := [id_ for wait in joins if not wait.unfinished for id_ in wait.ids]:
                retrying(store.journals.keep, claim, new)
            ids = {id_ for wait in joins for id_ in wait.unfinished or wait.ids}
            unfinished = retrying(store.jobs.unfinished, ids)
            for wait in joins:
                wait.unfinished = [id_ for id_ in wait.ids if id_ in unfinished]
                if not wait.unfinished:
                    wait.read_jobs()
                    wait.came_at = wait.came_at and min(wait.came_at, now)
        return now

    def begin_poll(self) -> list[Wait]:
        self._changed = False
        return list(self.in_store)

    def end_poll(self, waits: list[Wait], polled_at: float) -> None:
        self._polled_at = polled_at
        for wait in waits:
            if wait.came_at is not None:
                self.reschedule(wait)


def _assign(messages: list[Message], waits: list[Wait], now: float) -> None:
    """Give each waiting `receive`, in order, the oldest matching message sent by its deadline."""
    by_name: defaultdict[str, deque[Message]] = defaultdict(deque)
    for message in messages:
        by_name[message.name].append(message)
    for wait in waits:
        wait.message = wait.came_at = None
        first = min((by_name[name][0] for name in wait.names if by_name[name]), default=None)
        if first and first.sent_at <= wait.due_at:
            wait.message, wait.came_at = by_name[first.name].popleft(), min(first.sent_at, now)
