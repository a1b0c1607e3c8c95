"""The waits and timers that a flow is in, and which of them ends next."""

import heapq
import math
from collections import Counter, defaultdict, deque
from functools import partial
from itertools import count

from sooner.flows.journal.writer import Writer, retrying
from sooner.flows.run import Run
from sooner.store.flows.entries import Entry
from sooner.store.flows.messages import Message

MAX_STAY_SECONDS = 0.25
STAY_PER_REPLAY = 4
CLOCK_SECONDS = 0.005  # by which a worker may think it earlier than the store that woke its job
LOOK_SECONDS = 0.002  # the least between two looks for a message, while a flow stays for it


class Wait:
    """By itself it is a sleep or a timer, which ends at its entry's `until`."""

    names: tuple[str, ...] = ()  # of the messages that would end it
    ids: tuple[str, ...] = ()  # of the jobs that it joins

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.came_at: float | None = None  # when what it waits for happened
        self.message: Message | None = None
        self.unfinished: list[str] = []

    @property
    def due_at(self) -> float:
        until = math.inf if self.entry.until is None else self.entry.until
        return until if self.came_at is None else min(self.came_at, until)

    @property
    def abandoned(self) -> bool:
        return False

    def read_jobs(self) -> None:
        """Set `came_at`, once no joined job is unfinished. This blocks."""

    def finish(self) -> None:
        """Write how it ended in its entry."""


class Pending:
    """Waits end in the order in which things happened, even if the flow was away at the time."""

    def __init__(self, run: Run, writer: Writer) -> None:
        self._run, self._writer = run, writer
        self._heap: list[tuple[float, int, Wait]] = []
        self._numbers = count()
        self._tidy_at = 64  # waits
        self._polled_at = self._added_at = -math.inf
        self.waits: dict[Entry, Wait] = {}
        self.in_store: dict[Wait, None] = {}  # those that wait for a message or for jobs
        self.calls = 0  # how many are not timers
        self.changed = False  # since the last poll began

    def add(self, wait: Wait) -> None:
        if len(self._heap) + len(self.waits) > self._tidy_at:  # most timers are cancelled
            self.waits = {entry: w for entry, w in self.waits.items() if not w.abandoned}
            self._heap = sorted(item for item in self._heap if self._is_current(item))
            self._tidy_at = 64 + 4 * len(self.waits)
        self.waits[wait.entry] = wait
        self.calls += wait.entry.kind != "timer"
        if wait.names or wait.ids:
            self.in_store[wait], self.changed, self._added_at = None, True, self._run.now()
        self.reschedule(wait)

    def remove(self, wait: Wait) -> None:
        if self.waits.pop(wait.entry, None):
            self.calls -= wait.entry.kind != "timer"
            self.in_store.pop(wait, None)
            self.changed |= wait.message is not None and not wait.entry.finished  # it is free again

    def reschedule(self, wait: Wait) -> None:
        if wait.due_at < math.inf:
            heapq.heappush(self._heap, (wait.due_at, next(self._numbers), wait))

    def first(self) -> Wait | None:
        while self._heap and not self._is_current(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0][2] if self._heap else None

    @property
    def next_at(self) -> float:
        return first.due_at if (first := self.first()) else math.inf

    @property
    def needs_poll(self) -> bool:
        """No wait may end until the store has been asked what happened before then."""
        due = self._polled_at < self.next_at <= self._run.now()
        return bool(self.in_store) and (self.changed or due)

    def stay(self, replay_seconds: float | None) -> float | None:
        """Return how soon to look again, or None if the flow should leave its slot now.

        The longer its journal, the more a resume costs. So a flow stays for a deadline that comes
        sooner than a resume would end, and on a worker it stays a little for a message.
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

    def begin_poll(self) -> list[Wait]:
        self.changed = False
        return list(self.in_store)

    def poll(self, waits: list[Wait]) -> float:
        """Ask the store about these waits, and return when it was asked. This blocks."""
        store, claim, now = self._run.producer.backend.store, self._run.claim, self._run.now()
        if wanted := Counter(name for wait in waits for name in wait.names):
            if self._writer.behind:  # or the mailbox would still hold what has been received
                self._writer.flush()
            found = retrying(partial(store.journals.messages, claim, wanted))
            _deal(found, [wait for wait in waits if wait.names], now)
        if joins := [wait for wait in waits if wait.ids and wait.came_at is None]:
            if new := [id_ for wait in joins if not wait.unfinished for id_ in wait.ids]:
                retrying(partial(store.journals.keep, claim, new))
            ids = {id_ for wait in joins for id_ in wait.unfinished or wait.ids}
            unfinished = retrying(partial(store.jobs.unfinished, ids))
            for wait in joins:
                wait.unfinished = [id_ for id_ in wait.ids if id_ in unfinished]
                if not wait.unfinished:
                    wait.read_jobs()
                    wait.came_at = wait.came_at and min(wait.came_at, now)
        return now

    def end_poll(self, waits: list[Wait], polled_at: float) -> None:
        self._polled_at = polled_at
        for wait in waits:
            if wait.came_at is not None:
                self.reschedule(wait)

    def _is_current(self, item: tuple[float, int, Wait]) -> bool:
        due_at, _, wait = item
        return self.waits.get(wait.entry) is wait and wait.due_at == due_at and not wait.abandoned


def _deal(messages: list[Message], waits: list[Wait], now: float) -> None:
    """Give each receive, oldest first, the oldest message that was sent in time for it."""
    by_name: defaultdict[str, deque[Message]] = defaultdict(deque)
    for message in messages:
        by_name[message.name].append(message)
    for wait in waits:
        wait.message = wait.came_at = None
        first = min((by_name[name][0] for name in wait.names if by_name[name]), default=None)
        if first and first.sent_at <= wait.due_at:
            wait.message, wait.came_at = by_name[first.name].popleft(), min(first.sent_at, now)
