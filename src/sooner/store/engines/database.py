"""What the transitions need from an engine: sessions, named locks, and a way to wake others."""

import copy
import logging
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from sooner.errors import Deadlock, ServerFull, StoreError, StoreLost, StoreUnavailable
from sooner.store.engines.callers.drivers import Driver
from sooner.store.engines.notifications import Listener, Notification, PollingListener, Topic
from sooner.store.engines.pool import Pool
from sooner.support.backoff import doubled

log = logging.getLogger("sooner")

P = ParamSpec("P")
T = TypeVar("T")
Row = tuple[Any, ...]
Statement = tuple[str, Mapping[str, object]]  # its text, and its parameters
MAX_CONNECTIONS = 8
DEADLOCK_SECONDS = 60.0  # PostgreSQL takes about a second to find each deadlock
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

    owner: "Database | None" = None  # the copy of the database whose timeouts it has

    def __init__(self) -> None:
        self.notification = Notification()  # sent to other processes when the session ends

    def queries(self, statements: Sequence[Statement]) -> list[list[Row]]:
        """Run statements in order, in one round trip if the engine can.

        Outside a transaction each commits by itself, and one that fails may not stop the rest.
        """
        return [self.query(sql, **parameters) for sql, parameters in statements]

    def commit(self, statements: Sequence[Statement], rank: int = 0) -> list[list[Row]]:
        """Run statements all or not at all. Outside a transaction, others may share the commit.

        Those that share one run in the order of `rank`, which is the seq of the job that they lock.
        """
        if len(statements) == 1:
            return self.queries(statements)
        with self.transaction():
            return self.queries(statements)

    def limit_lock_waits(self) -> None:
        """If the connection is scarce, have this transaction raise Deadlock and not wait long."""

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
    """A pool of sessions, and one spare connection for what must not wait for the pool."""

    location: str  # the path or the URL, with no password, for use in messages
    patience = 60.0  # how long a call waits for a lock or a free connection
    deadline: float | None = None  # if set, a statement that runs for longer is cut off
    many_writers = False  # whether two sessions can write at once
    on_server = False  # whether its connections are to a server, and not to a file

    def __init__(self) -> None:
        # This is called to migrate the store if a restore has brought back an older schema.
        self.upgrade: Callable[[Database], None] | None = None
        self._said: set[str] = set()
        self._doubted_since: float | None = None  # when an error first suggested a restore
        self.pool = Pool[Session](MAX_CONNECTIONS, to_server=self.on_server)
        self._spare = Pool[Session](1, to_server=self.on_server, brief=True)
        weakref.finalize(self, self.pool.close)

    @abstractmethod
    def _connect(self) -> Session: ...

    @abstractmethod
    def _subscribe(self, topic: Topic) -> Listener: ...

    def serve_worker(self) -> tuple[int, str] | None:
        """Keep to a worker's connections. Return a descriptor and a key for its children, if any.

        A child gives those to `use_relay`.
        """
        return None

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

    def dedicated(self, deadline: float) -> Self:
        """Return a copy whose statements time out at `deadline`. Such copies share the spare."""
        other = self._copy()
        other.patience, other.deadline, other.pool = deadline, deadline, self._spare
        return other

    def _copy(self) -> Self:
        other = copy.copy(self)
        other.upgrade = other._doubted_since = None
        return other

    @contextmanager
    def session(self) -> Iterator[Session]:
        """Lend a connection. Open no other session inside this one, as the pool may be small."""
        waiting_threads.append(thread := threading.get_ident())
        borrower, session = object(), None
        try:
            self._check_schema()
            session = self._take(borrower)
            session.notification = Notification()
            yield session
            session.publish()
        finally:
            self.pool.put(borrower, session)
            waiting_threads.remove(thread)

    def _take(self, borrower: object) -> Session:
        until = time.monotonic() + self.patience
        while True:
            try:
                session = self.pool.take(borrower, until)
            except TimeoutError:
                stuck = f"every connection to {self.location} is stuck or busy"
                raise StoreUnavailable(stuck) from None
            if session and session.owner is self and session.usable():
                return session
            if session:
                session.close()
            try:
                session = self._connect()
            except ServerFull:
                if not self.pool.make_do(borrower):
                    raise
            else:
                session.owner = self
                return session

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
        with (other := self._copy()).session() as session:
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
        self.pool.close()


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
    failures, deadline = 0, time.monotonic() + DEADLOCK_SECONDS
    while True:
        try:
            return call(failures > 0)
        except Deadlock:
            if time.monotonic() > deadline:
                raise
            time.sleep(doubled(0.01, failures, 1.0))
            failures += 1
