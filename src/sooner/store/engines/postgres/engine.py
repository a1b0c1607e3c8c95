"""The PostgreSQL engine: sessions on our connections or a caller's, and their errors."""

import logging
import re
import socket
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TypeVar, cast

import psycopg

from sooner.errors import (
    Deadlock,
    InvalidInput,
    ServerFull,
    StoreError,
    StoreFull,
    StoreUnavailable,
)
from sooner.store.engines.callers.drivers import Driver, adapt, sqlstate_of
from sooner.store.engines.database import Database, Row, Session, Statement
from sooner.store.engines.notation import bound, for_libpq, for_postgres
from sooner.store.engines.notifications import Listener, PollingListener, Topic
from sooner.store.engines.postgres import connection as postgres_connection
from sooner.store.engines.postgres.connection import Connection, Query, StatementError
from sooner.store.engines.postgres.listener import PostgresListener
from sooner.store.engines.postgres.relay import Relay, RelayedConnection
from sooner.store.engines.postgres.url import Address

T = TypeVar("T")

MAX_MESSAGE = 8000
# A lock's name is hashed to one of this many advisory locks, as a server has only a few thousand.
LOCK_STRIPES = 256
MAX_ALIASES = 1000
WORKER_CONNECTIONS = 2  # in a worker's pool; its listener and the spare make four
BRIEF_LOCK_WAIT = "50ms"
_ALSO_IN_KEY = ("service", "hostaddr", "options")

# These SQLSTATEs, or classes of them, mean that the server is away or that its tables have changed.
_AWAY = ("08", "25006", "25P03", "25P04", "28", "40", "53", "55", "57", "58")
_NOT_OUR_SCHEMA = ("0A000", "3F000", "42703", "42P01", "42P10")
# How PostgreSQL and PgBouncer refuse a connection for lack of room. libpq gives no SQLSTATE there.
_FULL = re.compile("too many (clients|connections)|connection slots are|no more connections")

# A database's name and its server's start time tell it from any other, whatever its address.
_IDENTITY = """
    SELECT current_database()::text, (extract(epoch FROM pg_postmaster_start_time()) * 1e6)::bigint,
        pg_backend_pid()
"""
_RELATIONS = """
    SELECT relname::text, relkind = 'r' FROM pg_class
    WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = :schema)
"""
# Whoever may use the job table gets the same rights on the tables that a migration adds.
_GRANTS = """
    SELECT format('GRANT %s ON sooner.%I TO %s', privilege_type, CAST(:table AS TEXT),
        CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
    FROM pg_class, aclexplode(relacl) WHERE oid = 'sooner.job'::regclass AND grantee <> relowner
"""

_doors: dict[str, socket.socket] = {}  # in a worker's child, the way to its store, by `_key`


def use_relay(fd: int, key: str) -> None:
    """Have this process reach its worker's store through the supervisor, from any `App`."""
    _doors[key] = socket.socket(fileno=fd)
    _doors[key].set_inheritable(False)


class PostgreSQL(Database):
    on_server = True
    many_writers = True

    def __init__(self, url: str, *, allow_standby: bool = False) -> None:
        super().__init__()
        self._allow_standby = allow_standby
        self.address = Address.parse(url)
        self.location = str(self.address)
        self.schema = self.address.schema
        # The addresses of callers' connections that reach this database. True if with no pooler.
        self._aliases: dict[Hashable, bool] = {}
        # Whether the proxy at our address keeps sessions, once known. Copies share this list.
        self._proxy: list[bool] = []
        # This names the store in any process, even if each makes a password of its own.
        self._key = repr([self.location, *map(self.address.parameters.get, _ALSO_IN_KEY)])
        self._relay: Relay | None = None

    @property
    def in_worker(self) -> bool:
        return self._relay is not None or self._key in _doors

    def serve_worker(self) -> tuple[int, str]:
        self.pool.size, self.pool.wide_until = WORKER_CONNECTIONS, 0.0
        self._relay = Relay(self._lend, self.explain, self.patience)
        return self._relay.door.fileno(), self._key

    def _connect(self) -> "_Own":
        door = _doors.get(self._key)
        return _Own(self, RelayedConnection(door) if door else self._open())

    def _open(self) -> Connection:
        try:
            connection = Connection(
                self.address, self.patience, self.deadline, self._another, self._keeps_sessions
            )
        except psycopg.Error as failure:
            if _FULL.search(cause := self._cause(failure)):
                raise ServerFull(
                    f"{self.location} has no connection to spare, so close some of its clients or"
                    f" raise its limit: {cause}"
                ) from None
            raise self.explain(failure) from None  # the original's traceback holds the password
        if connection.standby and not self._allow_standby:
            connection.close()
            raise StoreUnavailable(f"{self.location} is unavailable: it is a read-only standby")
        return connection

    @contextmanager
    def _lend(self) -> Iterator[Connection]:
        with self.session() as session:
            yield cast(Connection, cast(_Own, session).connection)

    @contextmanager
    def _another(self) -> Iterator[Connection]:
        """Open the spare connection, for a question that one connection asks about itself."""
        with (
            closing(self.dedicated(postgres_connection.SILENCE_SECONDS)) as db,
            db._lend() as spare,
        ):
            yield spare

    def _keeps_sessions(self, connection: Connection) -> bool:
        """Say whether our proxy keeps sessions. Until that is known, the safe answer is no."""
        if not self._proxy and self.pool is not self._spare:
            with suppress(StoreUnavailable, StatementError):
                self._proxy[:] = [connection.keeps_its_session()]
        return any(self._proxy)

    def _subscribe(self, topic: Topic) -> Listener:
        if self.in_worker and topic != "work":  # a worker has a connection for one listener only
            return PollingListener()
        with ExitStack() as unless_used:
            connection = unless_used.enter_context(closing(self._open()))
            if connection.direct:
                channel = f'"{self.schema}.{topic}"'
                _Own(self, connection).run(f"LISTEN {channel}")
                unless_used.pop_all()
                return PostgresListener(connection, channel, self.explain)
        if not self._proxy:
            raise StoreUnavailable(f"cannot tell yet if {self.location} passes notifications")
        message = "%s is behind a pooler in transaction mode, so no notifications come; polling"
        self.say_once(logging.INFO, message, self.location)
        return PollingListener()

    def reaches(self, driver: Driver) -> bool:
        if not driver.postgres:
            return False
        theirs = _Borrowed(self, driver)
        address, _, pid = theirs.explained(lambda: driver.status)
        if (direct := self._aliases.get(address)) is None:
            [(*identity, their_pid)] = theirs.query(_IDENTITY)
            with self.session() as own:
                if [*own.query(_IDENTITY)[0][:-1]] != identity:
                    return False
            if len(self._aliases) >= MAX_ALIASES:
                self._aliases.clear()
            direct = self._aliases[address] = their_pid == pid
        driver.direct = direct
        return True

    @contextmanager
    def borrow(self, connection: object) -> Iterator[Session]:
        """Join the caller's transaction. Send no NOTIFY there, as NOTIFY serialises commits."""
        driver = adapt(connection)
        if not self.reaches(driver):
            raise InvalidInput(
                f"connection= is to another database than the store, {self.location}"
            )
        self._check_schema()
        if driver.status.transactional:
            yield _Borrowed(self, driver)
        else:  # the caller has no transaction to join
            with self.session() as session:
                yield session

    def _cause(self, failure: psycopg.Error) -> str:
        return self.address.redact(" ".join(str(failure).split()))

    def explain(self, failure: psycopg.Error) -> StoreError:
        cause, sqlstate = self._cause(failure), failure.sqlstate
        if sqlstate is None and not isinstance(failure, psycopg.OperationalError):
            sqlstate = "22000"  # psycopg itself refused a value
        if sqlstate is None:
            self.close()  # this connection was lost, so the pool's idle ones are probably dead too
        if sqlstate == "26000":  # a prepared statement is gone
            self._proxy.clear()
            self.doubt_schema(cause)  # this has the next session replace the pool's connections
            return StoreUnavailable(f"the proxy at {self.location} has stopped keeping sessions")
        if sqlstate == "40P01" or (sqlstate == "55P03" and self.in_worker):
            return Deadlock(f"{self.location} undid the call, so try it again: {cause}")
        if sqlstate == "53100":
            return StoreFull(f"{self.location} is full: {cause}")
        if sqlstate is None or sqlstate.startswith(_AWAY):
            return StoreUnavailable(f"{self.location} is unavailable: {cause}")
        if sqlstate in _NOT_OUR_SCHEMA:
            return self.doubt_schema(cause)
        if sqlstate == "42501":
            cause += (
                f"; to enqueue, a role needs USAGE on the schema {self.schema}, and SELECT, INSERT"
                " and UPDATE on its tables, and to work also DELETE"
            )
        return StoreError(f"cannot use {self.location}: {cause}")


class _PostgresSession(Session):
    def __init__(self, database: PostgreSQL, begin: str, commit: str, rollback: str) -> None:
        super().__init__()
        self._database = database
        self._begin, self._commit, self._rollback = begin, commit, rollback
        self._locks: set[int] | None = None  # in a transaction, the advisory locks that it holds

    def run(self, text: str) -> None:
        """Run statements that have no parameters."""
        for statement in filter(str.strip, text.split(";")):
            self.query(statement)

    def _locking(self, names: Sequence[str], held: set[int]) -> str:
        """Return SQL that takes the named advisory locks not yet in `held`; add them to `held`."""
        wanted = {zlib.crc32(name.encode()) % LOCK_STRIPES for name in names} - held
        held |= wanted
        space = zlib.crc32(f"sooner {self._database.schema}".encode()) >> 1
        calls = (f"pg_advisory_xact_lock({space}, {stripe})" for stripe in sorted(wanted))
        return f"SELECT {', '.join(calls)}" if wanted else ""

    @contextmanager
    def transaction(self, *locks: str) -> Iterator[None]:
        if self._locks is not None:
            if locking := self._locking(locks, self._locks):
                self.run(locking)
            yield
            return
        self._locks = set()
        try:
            self.run(f"{self._begin}; {self._locking(locks, self._locks)}")
            yield
            self.run(self._commit)
        except BaseException:
            with suppress(StoreError):
                self.run(self._rollback)
            raise
        finally:
            self._locks = None

    def _relations(self) -> dict[str, bool]:
        """Map the name of each relation in the schema to whether it is a table."""
        return self.mapping(_RELATIONS, schema=self._database.schema)

    def version(self) -> int:
        relations, location = self._relations(), self._database.location
        if "sooner_migration" in relations:
            if "job_pkey" not in relations:
                raise StoreUnavailable(f"{location} is incomplete; is it being restored?")
            return int(self.value("SELECT count(*) FROM sooner.sooner_migration"))
        if any(relations.values()):
            raise StoreError(
                f"{location} holds another program's tables:"
                " give Sooner a schema of its own with ?schema=NAME"
            )
        return 0

    def script(self, sql: str) -> None:
        schema, before = self._database.schema, self._relations()
        if not self.query("SELECT 1 FROM pg_namespace WHERE nspname = :schema", schema=schema):
            self.run(f'CREATE SCHEMA "{schema}"')  # IF NOT EXISTS always needs CREATE rights
        bookkeeping = """
            CREATE TABLE IF NOT EXISTS sooner.sooner_migration (applied_at TIMESTAMPTZ NOT NULL);
            INSERT INTO sooner.sooner_migration VALUES (now());
        """
        self.run(for_postgres(bookkeeping + sql, schema, migration=True))
        for name, is_table in self._relations().items():
            if is_table and name not in before:
                for grant in self.column(_GRANTS, table=name):
                    self.run(grant)


class _Own(_PostgresSession):
    def __init__(self, database: PostgreSQL, connection: Connection | RelayedConnection) -> None:
        super().__init__(database, "; ".join(connection.begin), "COMMIT", "ROLLBACK")
        self.connection = connection

    def run(self, text: str) -> None:
        try:
            self.connection.script(text)
        except psycopg.Error as failure:
            raise self._database.explain(failure) from failure

    def query(self, sql: str, /, **parameters: object) -> list[Row]:
        return self.queries([(sql, parameters)])[0]

    def queries(self, statements: Sequence[Statement]) -> list[list[Row]]:
        try:
            return self.connection.execute(self._bind(statements))
        except psycopg.Error as failure:
            raise self._database.explain(failure) from failure

    def commit(self, statements: Sequence[Statement], rank: int = 0) -> list[list[Row]]:
        if isinstance(self.connection, RelayedConnection) and self._locks is None:
            return self.connection.commit(self._bind(statements), rank)
        return super().commit(statements, rank)

    def limit_lock_waits(self) -> None:
        if self._database.in_worker:
            self.run(f"SET LOCAL lock_timeout = '{BRIEF_LOCK_WAIT}'")

    def _bind(self, statements: Sequence[Statement]) -> list[Query]:
        queries: list[Query] = []
        for sql, parameters in statements:
            text, names = for_libpq(sql, self._database.schema)
            queries.append((text, bound(names, parameters)))
        return queries

    def publish(self) -> None:
        if messages := self.notification.messages(MAX_MESSAGE):
            schema, notify = self._database.schema, b"SELECT pg_notify($1, $2)"
            calls = [(notify, (f"{schema}.{topic}", text.decode())) for topic, text in messages]
            try:
                self.connection.post(calls)
            except psycopg.Error as failure:
                self._log_failed_notify(failure)

    def usable(self) -> bool:
        try:
            return self.connection.usable()
        except psycopg.Error as failure:
            self._log_failed_notify(failure)
            return False

    def _log_failed_notify(self, failure: psycopg.Error) -> None:
        """Only log it. Raising would fail a call whose work has been committed."""
        if failure.sqlstate:  # no SQLSTATE means a lost connection, which the next call finds
            error = self._database.explain(failure)
            self._database.say_once(logging.WARNING, "cannot notify workers: %s", error)

    def close(self) -> None:
        self.connection.close()


class _Borrowed(_PostgresSession):
    """A session on a caller's connection, which keeps the caller's transaction and settings."""

    def __init__(self, database: PostgreSQL, driver: Driver) -> None:
        release = "RELEASE sooner"
        super().__init__(database, "SAVEPOINT sooner", release, f"ROLLBACK TO sooner; {release}")
        self._driver = driver

    def query(self, sql: str, /, **parameters: object) -> list[Row]:
        text = for_postgres(sql, self._database.schema)
        return self.explained(lambda: self._driver.execute(text, parameters))

    def explained(self, call: Callable[[], T]) -> T:
        """Run `call`, which uses the user's database driver, and raise its errors as Sooner's."""
        try:
            return call()
        except (InvalidInput, StoreError):
            raise
        except Exception as error:
            cause = str(getattr(error, "orig", error))  # SQLAlchemy's message would leak arguments
            raise self._database.explain(StatementError(cause, sqlstate_of(error))) from error
