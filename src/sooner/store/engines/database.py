"""What the transitions need from an engine: sessions, named locks, and a way to wake others."""

import copy
import logging
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from sooner.errors import Deadlock, StoreError, StoreLost, StoreUnavailable
from sooner.store.engines.callers.drivers import Driver
from sooner.store.engines.notifications import Listener, Notification, PollingListener, Topic

log = logging.getLogger("sooner")

P = ParamSpec("P")
T = TypeVar("T")
Row = tuple[Any, ...]
Statement = tuple[str, Mapping[str, object]]  # its text, and its parameters
MAX_CONNECTIONS = 8
DEADLOCK_SECONDS = 30.0  # PostgreSQL takes about a second to find each deadlock
MISSING_SECONDS = 10.0  # how long a restore may leave the store without its tables

waiting_threads: list[int] = []  # the ids of the threads that are in a call to a store now


class _Queryable(ABC):
    @abstractmethod
    def query(self, sql: str, /, **parameters: object) -> list[Row]:
        """Run one statement, written in the notation of `notation.py`."""

    def value(self, sql: str, /, **parameters: object) -> Any:
        """Return the first column of the first row, or None."""
        rows = self.query(sql, **parameters)
        return rows[0][0] if rows else None

    def column(self, sql: str, /, **parameters: object) -> list[Any]:
        return [row[0] for row in self.query(sql, **parameters)]

    def mapping(self, sql: str, /, **parameters: object) -> dict[Any, Any]:
        return {row[0]: row[1] for row in self.query(sql, **parameters)}


class Session(_Queryable):
    """One connection. Outside a transaction, each statement commits by itself."""

    def __init__(self) -> None:
        self.notification = Notification()  # sent to other processes when the session ends

    def queries(self, statements: Sequence[Statement]) -> list[list[Row]]:
        """Run statements in order, in one round trip if the engine can.

        Outside a transaction each commits by itself, and one that fails may not stop the rest.
        """
        return [self.query(sql, **parameters) for sql, parameters in statements]

    @abstractmethod
    def transaction(self, *locks: str) -> AbstractContextManager[None]:
        """Begin a transaction, or join the open one, and hold the named locks until it ends.

        To avoid deadlocks, name all the locks in one call, before locking any row. SQLite ignores
        the names, as it has only one writer at a time.
        """

    def group(self, *, durable: bool = True) -> AbstractContextManager[None]:
        """Return a context whose statements share one commit on SQLite. By default it does nothing.

        With `durable=False`, that commit does not wait for the disk.
        """
        return nullcontext()

    def check_room(self, size: int) -> None:
        """Raise StoreFull if `size` bytes of new jobs would leave too little disk to run jobs."""

    def now(self) -> float:
        return float(self.value("SELECT {now}"))

    @abstractmethod
    def version(self) -> int:
        """Return the number of the last migration applied; 0 if there is no store here yet."""

    @abstractmethod
    def script(self, sql: str) -> None:
        """Run a migration."""

    # Only the pool calls the next three, so a session on a caller's connection needs none of them.

    def publish(self) -> None:
        """Send `self.notification` to other processes. Never raise: the work is committed."""

    def usable(self) -> bool:
        return False

    def close(self) -> None: ...


class Database(_Queryable):
    """A pool of sessions that is safe across threads and forks."""

    location: str  # the path or the URL, with no password, for use in messages
    patience = 60.0  # how long a call waits for a lock or a free connection
    deadline: float | None = None  # if set, a statement that runs for longer is cut off
    many_writers = False  # whether two sessions can write at once
    inheritable = False  # whether a fork may go ahead while a connection is in use

    def __init__(self) -> None:
        # This is called to migrate the store if a restore has brought back an older schema.
        self.upgrade: Callable[[Database], None] | None = None
        self._said: set[str] = set()
        self._start_pool()

    def _start_pool(self) -> None:
        self._idle: list[Session] = []
        self._busy = 0
        self._doubted_since: float | None = None  # when an error first suggested a restore
        self._forking = False
        self._changed = threading.Condition()
        weakref.finalize(self, _close_all, self._idle)
        _databases.add(self)

    @abstractmethod
    def _connect(self) -> Session: ...

    @abstractmethod
    def _subscribe(self, topic: Topic) -> Listener: ...

    def reaches(self, driver: Driver) -> bool:
        """Say whether the user's own connection, in `driver`, is to this same database."""
        return False

    @abstractmethod
    def borrow(self, connection: object) -> AbstractContextManager[Session]:
        """Wrap a caller's own connection, to take part in its transaction."""

    def listen(self, topic: Topic) -> Listener:
        """Subscribe to `topic`. If that fails but queries work, return a listener that polls."""
        waiting_threads.append(thread := threading.get_ident())
        try:
            return self._subscribe(topic)
        except StoreUnavailable as error:
            self.now()
            self.say_once(logging.WARNING, "%s; polling ten times a second instead", error)
            return PollingListener(lambda: self._subscribe(topic))
        finally:
            waiting_threads.remove(thread)

    def say_once(self, level: int, message: str, *details: object) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message, *details)

    def dedicated(self, deadline: float | None) -> Self:
        """Return a copy with its own connection pool, whose statements time out at `deadline`."""
        other = copy.copy(self)
        other.patience, other.deadline, other.upgrade = deadline or self.patience, deadline, None
        other._start_pool()
        return other

    @contextmanager
    def session(self) -> Iterator[Session]:
        waiting_threads.append(thread := threading.get_ident())
        counted, session = False, None
        try:
            self._check_schema()
            with self._changed:
                if not (self._has_room() or self._changed.wait_for(self._has_room, self.patience)):
                    raise StoreUnavailable(f"every connection to {self.location} is stuck or busy")
                self._busy, counted = self._busy + 1, True
                session = self._idle.pop() if self._idle else None
            if session and not session.usable():
                unusable, session = session, None
                unusable.close()
            session = session or self._connect()
            session.notification = Notification()
            yield session
            session.publish()
        finally:
            with self._changed:
                self._busy -= counted
                if session is not None:
                    self._idle.append(session)
                self._changed.notify_all()
            waiting_threads.remove(thread)

    def _has_room(self) -> bool:
        return not self._forking and self._busy < MAX_CONNECTIONS

    def doubt_schema(self, cause: str) -> StoreUnavailable:
        """Make the next session recheck the schema. Return an error for the caller to raise."""
        self._doubted_since = self._doubted_since or time.monotonic()
        return StoreUnavailable(f"{self.location} has changed, as in a restore: {cause}")

    def _check_schema(self) -> None:
        """If a query has found the schema changed, migrate an old one, or raise if it is partial.

        A missing schema is never created here, as that would wreck a restore that is under way.
        """
        if (since := self._doubted_since) is None:
            return
        self.close()
        with closing(self.dedicated(self.deadline)) as other:
            with other.session() as session:
                try:
                    missing = session.version() == 0
                except StoreError as error:
                    self._doubted_since = time.monotonic()
                    incomplete = f"{self.location} is incomplete; is it being restored?"
                    raise StoreUnavailable(incomplete) from error
            if missing and time.monotonic() < since + MISSING_SECONDS:
                raise StoreUnavailable(f"{self.location} has no tables; is it being restored?")
            if missing:
                raise StoreLost(
                    f"{self.location} was dropped: restore it, or restart to make an empty store"
                )
            if self.upgrade:
                self.upgrade(other)
        self._doubted_since = None

    def query(self, sql: str, /, **parameters: object) -> list[Row]:
        """Run one statement on a session of its own."""
        with self.session() as session:
            return session.query(sql, **parameters)

    def now(self) -> float:
        with self.session() as session:
            return session.now()

    @contextmanager
    def transaction(self, *locks: str) -> Iterator[Session]:
        with self.session() as session, session.transaction(*locks):
            yield session

    def close(self) -> None:
        """Close the idle connections. The next session opens another."""
        with self._changed:
            _close_all(self._idle)


class StorePart:
    """The base of the parts of a `Store`, such as its `claims` and its `workers`."""

    def __init__(self, db: Database) -> None:
        self._db = db


def in_session(
    function: Callable[Concatenate[Session, P], T],
) -> Callable[Concatenate[StorePart, P], T]:
    """Turn `function(session, ...)` into a method that opens a new session for each call."""

    def method(self: StorePart, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._db.session() as session:
            return function(session, *args, **kwargs)

    return method


def despite_deadlocks(call: Callable[[bool], T]) -> T:
    """Run `call(False)`. After each deadlock run `call(True)`, for up to DEADLOCK_SECONDS."""
    repeat, deadline = False, time.monotonic() + DEADLOCK_SECONDS
    while True:
        try:
            return call(repeat)
        except Deadlock:
            if time.monotonic() > deadline:
                raise
            repeat = True


def _close_all(sessions: list[Session]) -> None:
    while sessions:
        sessions.pop().close()


# No connection may cross a fork: a child that merely inherits an open SQLite file believes that it
# holds its parent's locks, even on connections of its own. So a fork first closes the idle
# connections and, on SQLite, waits for those in use.
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
fork_lock = threading.Lock()


def _before_fork() -> None:
    fork_lock.acquire()
    for database in [*_databases]:
        with database._changed:
            database._forking = True
            while database._busy and not database.inheritable:
                database._changed.wait()
            database.close()


def _after_fork(*, child: bool) -> None:
    for database in [*_databases]:
        if child:
            database._changed, database._busy = threading.Condition(), 0
            database._idle.clear()  # sessions returned during the fork belong to the parent
        with database._changed:
            database._forking = False
            database._changed.notify_all()
    fork_lock.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(child=False),
    after_in_child=lambda: _after_fork(child=True),
)
