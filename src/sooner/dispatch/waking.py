"""When a worker listens for new jobs, and how often it polls, so that a fleet costs little.

PostgreSQL sends each notification to every listener, though one job needs one worker. So in a
fleet, a worker that keeps being woken for nothing, as it is full or others are quicker, stops
listening for a while and polls instead. Those that win jobs go on listening, so pick-up is prompt.

A poll finds the jobs of callers' transactions, which send no notification. The workers of a fleet
share that duty: each polls less often, and whoever finds such jobs notifies the others.
"""

import math
import random
from collections.abc import Callable

from sooner.core.kinds import Kind
from sooner.store import Store
from sooner.store.engines.notifications import POLL_SECONDS, Listener, Notification
from sooner.store.jobs.claims import Poll

FEW_WORKERS = 4  # this many alike workers all listen, and all poll every POLL_SECONDS
ACTIVE_POLL_SECONDS = 0.25  # the longest between polls, if work has been seen lately
QUIET_SECONDS = 5.0  # that is, this recently
MAX_MISSES = 4  # a worker stops listening once it has been woken for nothing more often than this
MISSES_A_SECOND = 2  # this many are forgotten each second
MUTE_SECONDS = 2.0
MAX_IDLE_SPACING = 5.0  # a fleet's idle workers reread the store up to this many times less often


class Waking:
    def __init__(
        self, store: Store, serves: Callable[[Kind], bool], clock: Callable[[], float]
    ) -> None:
        self._store, self._serves, self._clock = store, serves, clock
        self._misses = 0.0  # how often it has been woken for nothing since it last had a job
        self._heard_at = -math.inf  # when a notification last named work for this worker
        self._polled_at = math.inf
        self._found: set[Kind | None] = set()  # by the last poll; None stands for tenants' jobs
        self._has_room = True
        self._muted_until = 0.0
        self.muted = False
        self.workers = 1  # that serve the same queues with the same code, including this one
        self.listener: Listener | None = None

    def poll_seconds(self, *, busy: bool) -> float:
        """Return how long to wait for the next poll."""
        most = self.listener.poll_seconds if self.listener else POLL_SECONDS
        if not self._store.db.many_writers:  # there, every enqueue sends a notification
            return most
        if self.workers <= FEW_WORKERS or most <= POLL_SECONDS:
            return POLL_SECONDS
        active = busy or self._clock() < self._heard_at + QUIET_SECONDS
        most = ACTIVE_POLL_SECONDS if active else most * MAX_IDLE_SPACING
        # The jitter keeps workers that one notification woke from polling all at once.
        return min(most, POLL_SECONDS * self.workers / FEW_WORKERS) * random.uniform(0.75, 1)

    def reread_seconds(self, interval: float, *, idle: bool) -> float:
        """Return how often to look for pauses and cancels, in case no notification tells of them.

        That is at least once in `interval`, unless the worker is one of a fleet's idle listeners.
        """
        if self.muted or not self.listener:
            return min(ACTIVE_POLL_SECONDS, interval)
        return interval * self.idle_spacing if idle else min(self.listener.poll_seconds, interval)

    @property
    def idle_spacing(self) -> float:
        """How many times less often this worker may reread the store, if it is idle."""
        if self.muted or not self.listener or self.listener.poll_seconds <= POLL_SECONDS:
            return 1.0
        return min(MAX_IDLE_SPACING, max(1.0, self.workers / FEW_WORKERS))

    def read(self) -> tuple[list[Notification], bool]:
        """Return new notifications, and whether the worker has just begun or ceased to listen."""
        now = self._clock()
        if changed := self.listener is None:
            self.listener, self.muted = self._store.db.listen("work"), False
        elif changed := self.muted != (now < self._muted_until):
            self.listener.mute(not self.muted)
            self.muted = not self.muted
        notifications = self.listener.read()
        for each in notifications:
            ours = any(map(self._serves, each.ready)) or each.reopened
            if (ours or not self._has_room) and not self.muted:
                forgotten = MISSES_A_SECOND * (now - self._heard_at)
                self._misses = min(MAX_MISSES, max(0, self._misses - forgotten)) + 1
                self._heard_at = now
        return notifications, changed

    def claimed(self, *, won: bool, has_room: bool) -> None:
        """Decide whether to listen, after a claim that may have `won` jobs and left free slots."""
        if has_room and (won or not self._has_room):
            self._misses = self._muted_until = 0.0
        elif won:
            self._misses = 0.0
        elif self._misses > MAX_MISSES and self.workers > FEW_WORKERS:
            self._misses, self._muted_until = MAX_MISSES, self._clock() + MUTE_SECONDS
        self._has_room = has_room

    @property
    def wake_at(self) -> float:
        """The monotonic time at which `read` is next to start or stop listening."""
        if self.muted:
            return self._muted_until
        return 0.0 if self._clock() < self._muted_until else math.inf

    def polled(self, poll: Poll) -> None:
        """If a poll has found new work that no notification named, tell the rest of the fleet."""
        ready = {kind: head.ready_at for kind, head in poll.lines.items() if self._serves(kind)}
        found: set[Kind | None] = {*ready, None} if poll.tenants else {*ready}
        silent = not self.muted and self._heard_at < self._polled_at
        if self.workers > FEW_WORKERS and silent and found - self._found:
            with self._store.db.session() as session:
                session.notification = Notification(ready, reopened=poll.tenants)
        self._found, self._polled_at = found, self._clock()

    def unsubscribe(self) -> None:
        """Close the listener. The next `read` subscribes again."""
        listener, self.listener = self.listener, None
        if listener:
            listener.close()
