"""The PostgreSQL engine: sessions on our connections or a caller's, and their errors."""

import logging
import zlib
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psycopg

from sooner.errors import (
    Deadlock,
    InvalidInput,
    SoonerError,
    StoreError,
    StoreFull,
    StoreUnavailable,
)
from sooner.store.engines.callers.drivers import Driver, adapt, sqlstate_of
from sooner.store.engines.database import Database, Row, Session, Statement
from sooner.store.engines.notation import bindable, for_libpq, for_postgres
from sooner.store.engines.notifications import Listener, Notification, PollingListener, Topic
from sooner.store.engines.postgres.connection import Connection, StatementError
from sooner.store.engines.postgres.listener import PostgresListener
from sooner.store.engines.postgres.url import Address

MAX_MESSAGE = 8000
LOCK_STRIPES = 256  # names share this many locks, as the server has room for only a few thousand
MAX_ALIASES = 1000

# These SQLSTATEs, or classes of them, mean that the server is away or that its tables have changed.
_AWAY = ("08", "25006", "25P03", "25P04", "28", "40", "53", "55", "57", "58")
_NOT_OUR_SCHEMA = ("0A000", "3F000", "42703", "42P01", "42P10")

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


class PostgreSQL(Database):
    inheritable = True
    many_writers = True

    def __init__(self, url: str, *, allow_standby: bool = False) -> None:
        super().__init__()
        self._allow_standby = allow_standby
        self.address = Address.parse(url)
        self.location = str(self.address)
        self.schema = self.address.schema
        # Callers' addresses that are known to reach this database, and whether directly.
        self._aliases: dict[Hashable, bool] = {}
        self.lock_space = zlib.crc32(f"sooner {self.schema}".encode()) >> 1

    def _open(self) -> Connection:
        try:
            connection = Connection(self.address, self.patience, self.deadline)
        except psycopg.Error as failure:
            raise self.explain(failure) from None  # the chain would hold the password
        if connection.standby and not self._allow_standby:
            connection.close()
            raise StoreUnavailable(f"{self.location} is unavailable: it is a read-only standby")
        return connection

    def _connect(self) -> Session:
        return _Own(self, self._open())

    def _subscribe(self, topic: Topic) -> Listener:
        connection = self._open()
        if connection.direct:
            return PostgresListener(connection, f"{self.schema}.{topic}", self.explain)
        connection.close()  # a pooler would pass our notifications to its next client
        message = "%s is behind a pooler, which passes no notifications; polling instead"
        self.say_once(logging.INFO, message, self.location)
        return PollingListener()

    def reaches(self, driver: Driver) -> bool:
        if not driver.postgres:
            return False
        theirs = _Borrowed(self, driver)
        with theirs.explained():
            address, _, pid = driver.status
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
        """A borrowed session notifies nobody: that would make all a server's commits take turns."""
        driver = adapt(connection)
        if not self.reaches(driver):
            raise InvalidInput(
                f"connection= is to another database than the store, {self.location}"
            )
        if self._doubted_since is not None:
            self._check_schema(self._doubted_since)
        if driver.status.transactional:
            yield _Borrowed(self, driver)
        else:  # the caller has no transaction to join
            with self.session() as session:
                yield session

    def explain(self, failure: psycopg.Error) -> StoreError:
        cause, sqlstate = self.address.redact(" ".join(str(failure).split())), failure.sqlstate
        if sqlstate is None and not isinstance(failure, psycopg.OperationalError):
            sqlstate = "22000"  # psycopg itself refused a value
        if sqlstate is None:
            self.close()  # whatever ended one connection has probably silenced the others
        if sqlstate == "40P01":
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
    def __init__(self, database: PostgreSQL) -> None:
        self._database = database
        self._in_transaction = False
        self._locks: set[int] = set()  # the advisory locks that the transaction holds
        self.notification = Notification()

    @abstractmethod
    def run(self, text: str) -> None:
        """Run statements that have no parameters."""

    @abstractmethod
    def _brackets(self) -> tuple[str, str, str]:
        """Return what begins, commits and rolls back a transaction."""

    @contextmanager
    def transaction(self, *locks: str) -> Iterator[None]:
        if not self._in_transaction:
            self._locks.clear()
        wanted = {zlib.crc32(name.encode()) % LOCK_STRIPES for name in locks} - self._locks
        calls = (f"pg_advisory_xact_lock({self._database.lock_space}, {n})" for n in sorted(wanted))
        locking = f"SELECT {', '.join(calls)}" if wanted else ""
        self._locks |= wanted
        if self._in_transaction:
            if locking:
                self.run(locking)
            yield
            return
        begin, commit, rollback = self._brackets()
        self._in_transaction = True
        try:
            self.run(begin + locking)
            yield
            self.run(commit)
        except BaseException:
            with suppress(StoreError):
                self.run(rollback)
            raise
        finally:
            self._in_transaction = False

    def _relations(self) -> dict[str, bool]:
        """Return the names in the schema, and for each whether it is a table's."""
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
            self.run(f'CREATE SCHEMA "{schema}"')  # IF NOT EXISTS would need the privilege too
        bookkeeping = """
            CREATE TABLE IF NOT EXISTS sooner.sooner_migration (applied_at TIMESTAMPTZ NOT NULL);
            INSERT INTO sooner.sooner_migration VALUES (now());
        """
        self.run(for_postgres(bookkeeping + sql, schema))
        for name, is_table in self._relations().items():
            if is_table and name not in before:
                for grant in self.column(_GRANTS, table=name):
                    self.run(grant)


class _Own(_PostgresSession):
    def __init__(self, database: PostgreSQL, connection: Connection) -> None:
        super().__init__(database)
        self._connection = connection

    def run(self, text: str) -> None:
        try:
            self._connection.script(text.encode())
        except psycopg.Error as failure:
            raise self._database.explain(failure) from failure

    def query(self, sql: str, /, **parameters: object) -> list[Row]:
        text, names = for_libpq(sql, self._database.schema)
        try:
            return self._connection.execute(text, [bindable(parameters[name]) for name in names])
        except psycopg.Error as failure:
            raise self._database.explain(failure) from failure

    def queries(self, statements: Sequence[Statement]) -> list[list[Row]]:
        bound = []
        for sql, parameters in statements:
            text, names = for_libpq(sql, self._database.schema)
            bound.append((text, [bindable(parameters[name]) for name in names]))
        try:
            return self._connection.execute_all(bound)
        except psycopg.Error as failure:
            raise self._database.explain(failure) from failure

    def _brackets(self) -> tuple[str, str, str]:
        return "; ".join(self._connection.begin) + "; ", "COMMIT", "ROLLBACK"

    def publish(self) -> None:
        if messages := self.notification.messages(MAX_MESSAGE):
            with self._only_a_hint():
                schema = self._database.schema
                self._connection.notify([(f"{schema}.{topic}", text) for topic, text in messages])

    def usable(self) -> bool:
        with self._only_a_hint():
            return self._connection.usable()
        return False

    @contextmanager
    def _only_a_hint(self) -> Iterator[None]:
        """A notification that fails must not fail the call, whose work has been committed."""
        try:
            yield
        except psycopg.Error as failure:
            if failure.sqlstate:  # or else the connection is gone, which the next call finds out
                error = self._database.explain(failure)
                self._database.say_once(logging.WARNING, "cannot notify workers: %s", error)

    def close(self) -> None:
        self._connection.close()


class _Borrowed(_PostgresSession):
    """A caller's connection. Its transaction and its settings are the caller's."""

    def __init__(self, database: PostgreSQL, driver: Driver) -> None:
        super().__init__(database)
        self._driver = driver

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except SoonerError:
            raise
        except Exception as error:
            cause = str(getattr(error, "orig", error))  # SQLAlchemy's would show the arguments
            raise self._database.explain(StatementError(cause, sqlstate_of(error))) from error

    def run(self, text: str) -> None:
        for statement in filter(str.strip, text.split(";")):
            self.query(statement)

    def query(self, sql: str, /, **parameters: object) -> list[Row]:
        with self.explained():
            return self._driver.execute(for_postgres(sql, self._database.schema), parameters)

    def _brackets(self) -> tuple[str, str, str]:
        return "SAVEPOINT sooner; ", "RELEASE sooner", "ROLLBACK TO sooner; RELEASE sooner"
