"""What the transitions need from an engine: sessions, one lock, and a way to wake others."""

import copy
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Self

from sooner.store.engines.notifications import Listener, Notification, Topic

Row = tuple[Any, ...]
MAX_CONNECTIONS = 8


class OnLoop(NamedTuple):
    """A caller's connection, with the event loop that it belongs to if it is an async one."""

    connection: object
    loop: Any


class Session(ABC):
    """One connection. Outside a transaction, each statement commits by itself."""

    notification: Notification  # sent when the session ends, so after its commits

    @abstractmethod
    def query(self, sql: str, /, **parameters: object) -> list[Row]:
        """Run one statement, written in the notation of `sooner.store.sql`."""

    @abstractmethod
    def transaction(self, *, lock: bool = True) -> AbstractContextManager[None]:
        """Commit all or nothing, holding the store's lock. Inside another, it joins that one.

        Whatever touches several jobs at once (dependencies, folds, limits, cancels) holds the
        lock, so it is as easy to reason about on PostgreSQL as under SQLite's single writer.
        Plain enqueues, claims and outcomes never take it.
        """

    def group(self, *, durable: bool = True) -> AbstractContextManager[None]:
        """Let independent statements share one commit, on an engine where that is cheaper."""
        return nullcontext()

    def value(self, sql: str, /, **parameters: object) -> Any:
        """Return the first column of the first row, or None."""
        rows = self.query(sql, **parameters)
        return rows[0][0] if rows else None

    def column(self, sql: str, /, **parameters: object) -> list[Any]:
        return [row[0] for row in self.query(sql, **parameters)]

    def mapping(self, sql: str, /, **parameters: object) -> dict[Any, Any]:
        return {row[0]: row[1] for row in self.query(sql, **parameters)}

    def now(self) -> float:
        return float(self.value("SELECT {now}"))

    @abstractmethod
    def version(self) -> int:
        """Return the number of the last migration applied; 0 if there is no store here yet."""

    @abstractmethod
    def script(self, sql: str) -> None:
        """Run a migration."""

    @abstractmethod
    def publish(self) -> None:
        """Send `news`, or fail to without an error: the work that it tells of is committed."""

    @abstractmethod
    def usable(self) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...


class Database(ABC):
    """A pool of sessions that is safe across threads and forks."""

    location: str  # for people to read; never holds a password
    patience = 60.0  # how long a statement waits for a locked file, and so a fork for it
    deadline: float | None = None  # for each statement, however legitimate its work
    many_writers = False  # two sessions can write at once
    inheritable = False  # a child process is none the worse for a connection that it never uses

    def __init__(self) -> None:
        self._start_pool()

    def _start_pool(self) -> None:
        self._idle: list[Session] = []
        self._busy = 0
        self._forking = False
        self._changed = threading.Condition()
        weakref.finalize(self, _close_all, self._idle)
        _databases.add(self)

    @abstractmethod
    def _connect(self) -> Session: ...

    @abstractmethod
    def listen(self, topic: Topic) -> Listener: ...

    @abstractmethod
    def borrow(self, connection: object) -> AbstractContextManager[Session]:
        """Wrap a caller's own connection, to take part in its transaction."""

    def dedicated(self, deadline: float) -> Self:
        """Return the same store on connections of its own, where no statement takes longer."""
        other = copy.copy(self)
        other.patience = other.deadline = deadline
        other._start_pool()
        return other

    @contextmanager
    def session(self) -> Iterator[Session]:
        with self._changed:
            while self._forking or self._busy >= MAX_CONNECTIONS:
                self._changed.wait()
            self._busy += 1
            session = self._idle.pop() if self._idle else None
        try:
            if session is not None and not session.usable():
                session.close()
                session = None
            session = session or self._connect()
            session.notification = Notification()
            yield session
            session.publish()
        finally:
            with self._changed:
                self._busy -= 1
                if session is not None:
                    self._idle.append(session)
                self._changed.notify_all()

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        with self.session() as session, session.transaction():
            yield session

    def close(self) -> None:
        """Close the idle connections. The next session opens another."""
        with self._changed:
            _close_all(self._idle)


def _close_all(sessions: list[Session]) -> None:
    while sessions:
        sessions.pop().close()


# No connection may cross a fork. A child that merely inherits an open SQLite file believes that
# it holds its parent's locks, even on connections of its own. So a fork closes the idle
# connections, and first waits for those in use if it must.
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_quieted: list[Database] = []
_fork_lock = threading.Lock()


def _before_fork() -> None:
    _fork_lock.acquire()
    _quieted.extend(_databases)
    for database in _quieted:
        with database._changed:
            database._forking = True
            while database._busy and not database.inheritable:
                database._changed.wait()
            database.close()


def _after_fork(*, child: bool) -> None:
    while _quieted:
        database = _quieted.pop()
        if child:
            database._changed, database._busy = threading.Condition(), 0
            database._idle.clear()  # what came back as the parent forked is the parent's
        with database._changed:
            database._forking = False
            database._changed.notify_all()
    _fork_lock.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(child=False),
    after_in_child=lambda: _after_fork(child=True),
)
