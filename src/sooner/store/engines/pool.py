"""Deciding when a connection is opened, who gets it next, and when it is closed."""

import math
import os
import threading
import weakref
from collections import deque
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

IDLE_SECONDS = 20.0  # a connection to a server is closed once it has been unused for this long
BRIEF_SECONDS = 2.0  # how long a connection is kept if only a stall called for it
NARROW_WAIT = 0.25  # a narrow pool widens once a caller has waited this long for its connection
FULL_SECONDS = 5.0  # a server that was full is not asked for a further connection for this long


class _Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)


class Pool(Generic[C]):
    """Up to `size` connections, lent in the order of asking. Safe across threads and forks.

    After `wide_until` the pool is narrow: it keeps one connection, and its callers take turns.
    """

    def __init__(self, size: int, *, to_server: bool, brief: bool = False) -> None:
        self.size = size
        self.wide_until = math.inf
        self._to_server = to_server
        self._keep_for = BRIEF_SECONDS if brief else IDLE_SECONDS
        self._full_until = -math.inf
        self._forking = False
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._idle: list[tuple[C, float]] = []  # each with the time of its last use, oldest first
        self._borrowers: set[object] = set()
        self._line: deque[object] = deque()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._timer: threading.Timer | None = None

    def take(self, borrower: object, until: float) -> C | None:
        """Return an idle connection, or None if the caller is to open one. Always call `put` after.

        Raise TimeoutError if there is no room by the monotonic time `until`.
        """
        with self._lock:
            if self._line or not self._has_room():
                self._wait(borrower, until)
            self._borrowers.add(borrower)
            return self._idle.pop()[0] if self._idle else None

    def put(self, borrower: object, connection: C | None) -> None:
        with self._lock:
            self._borrowers.discard(borrower)
            now, others = monotonic(), len(self._idle) + len(self._borrowers)
            if connection and others >= (self.size if now < self.wide_until else 1):
                connection.close()
            elif connection:
                self._idle.append((connection, now))
            if self._line or self._forking:
                self._changed.notify_all()
        if connection and self._to_server and not self._timer:
            self._set_timer()

    def widen(self, seconds: float) -> None:
        self.wide_until = max(self.wide_until, monotonic() + seconds)

    def make_do(self, borrower: object) -> bool:
        """Note that the server refused `borrower` as full. Say if another connection may serve."""
        with self._lock:
            self._full_until = monotonic() + FULL_SECONDS
            self.put(borrower, None)
            return bool(self._idle or self._borrowers)

    def close(self) -> None:
        """Close the idle connections."""
        with self._lock:
            while self._idle:
                self._idle.pop()[0].close()
            if self._timer:
                self._timer.cancel()
                self._timer = None

    def _has_room(self) -> bool:
        if self._forking or len(self._borrowers) >= self.size:
            return False
        may_open = not self._borrowers or self._full_until < monotonic() < self.wide_until
        return bool(self._idle) or may_open

    def _wait(self, borrower: object, until: float) -> None:
        try:
            self._line.append(borrower)
            while not self._changed.wait_for(
                lambda: self._line[0] is borrower and self._has_room(),
                min(NARROW_WAIT, until - monotonic()),
            ):
                if monotonic() >= until:
                    raise TimeoutError
                self.widen(BRIEF_SECONDS)
        finally:
            self._line.remove(borrower)
            self._changed.notify_all()

    def _set_timer(self) -> None:
        with self._lock:
            if self._timer or self._forking or not self._idle:
                return
            seconds = self._idle[0][1] + self._keep_for - monotonic()
            timer = self._timer = threading.Timer(seconds, self._close_unused)
        timer.name, timer.daemon = "sooner-idle", True
        # Starting a thread switches greenlets, so it must happen outside the lock: a lock that was
        # made before gevent patched the process does not keep greenlets apart.
        try:
            timer.start()
        except RuntimeError:  # no thread can start while the interpreter exits
            self._timer = None

    def _close_unused(self) -> None:
        """Close the connections that have been idle too long, and set a timer for the next."""
        with self._lock:
            while self._idle and monotonic() >= self._idle[0][1] + self._keep_for:
                self._idle.pop(0)[0].close()
            self._timer = None
        self._set_timer()

    # No connection may cross a fork: a child that merely inherits an open SQLite file believes that
    # it holds its parent's locks, even on connections of its own. So a fork first closes the idle
    # connections and, on SQLite, waits for those in use.

    def before_fork(self) -> None:
        with self._lock:
            self._forking, timer = True, self._timer
            self._changed.wait_for(lambda: self._to_server or not self._borrowers)
            self.close()
        if timer and timer.is_alive():
            timer.join(1.0)  # Python warns of a fork in a process that has other threads

    def after_fork(self, *, child: bool) -> None:
        if child:
            self._reset()  # connections that were returned during the fork belong to the parent
        with self._lock:
            self._forking = False
            self._changed.notify_all()


_pools: "weakref.WeakSet[Pool[Any]]" = weakref.WeakSet()
fork_lock = threading.Lock()


def _before_fork() -> None:
    fork_lock.acquire()
    for pool in [*_pools]:
        pool.before_fork()


def _after_fork(*, child: bool) -> None:
    for pool in [*_pools]:
        pool.after_fork(child=child)
    fork_lock.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(child=False),
    after_in_child=lambda: _after_fork(child=True),
)
