"""The PostgreSQL engine: sessions on our connections or a caller's, and their errors."""

import logging
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TypeVar

import psycopg

from sooner.errors import Deadlock, InvalidInput, StoreError, StoreFull, StoreUnavailable
from sooner.store.engines.callers.drivers import Driver, adapt, sqlstate_of
from sooner.store.engines.database import Database, Row, Session, Statement
from sooner.store.engines.notation import bindable, for_libpq, for_postgres
from sooner.store.engines.notifications import Listener, PollingListener, Topic
from sooner.store.engines.postgres.connection import Connection, StatementError
from sooner.store.engines.postgres.listener import PostgresListener
from sooner.store.engines.postgres.url import Address

T = TypeVar("T")

MAX_MESSAGE = 8000
# A lock's name is hashed to one of this many advisory locks, as a server has only a few thousand.
LOCK_STRIPES = 256
MAX_ALIASES = 1000

# These SQLSTATEs, or classes of them, mean that the server is away or that its tables have changed.
_AWAY = ("08", "25006", "25P03", "25P04", "28", "40", "53", "55", "57", "58")
_NOT_OUR_SCHEMA = ("0A000", "3F000", "42703", "42P01", "42P10")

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


class PostgreSQL(Database):
    inheritable = True
    many_writers = True

    def __init__(self, url: str, *, allow_standby: bool = False) -> None:
        super().__init__()
        self._allow_standby = allow_standby
        self.address = Address.parse(url)
        self.location = str(self.address)
        self.schema = self.address.schema
        # The addresses of callers' connections that reach this database. True if with no pooler.
        self._aliases: dict[Hashable, bool] = {}

    def _connect(self) -> "_Own":
        try:
            connection = Connection(self.address, self.patience, self.deadline)
        except psycopg.Error as failure:
            raise self.explain(failure) from None  # the original's traceback holds the password
        if connection.standby and not self._allow_standby:
            connection.close()
            raise StoreUnavailable(f"{self.location} is unavailable: it is a read-only standby")
        return _Own(self, connection)

    def _subscribe(self, topic: Topic) -> Listener:
        with ExitStack() as unless_used:
            session = unless_used.enter_context(closing(self._connect()))
            if session.connection.direct:
                session.run(f'LISTEN "{self.schema}.{topic}"')
                unless_used.pop_all()
                return PostgresListener(session.connection, self.explain)
        message = "%s is behind a pooler, which passes no notifications; polling instead"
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

    def explain(self, failure: psycopg.Error) -> StoreError:
        cause, sqlstate = self.address.redact(" ".join(str(failure).split())), failure.sqlstate
        if sqlstate is None and not isinstance(failure, psycopg.OperationalError):
            sqlstate = "22000"  # psycopg itself refused a value
        if sqlstate is None:
            self.close()  # this connection was lost, so the pool's idle ones are probably dead too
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
        self.run(for_postgres(bookkeeping + sql, schema))
        for name, is_table in self._relations().items():
            if is_table and name not in before:
                for grant in self.column(_GRANTS, table=name):
                    self.run(grant)


class _Own(_PostgresSession):
    def __init__(self, database: PostgreSQL, connection: Connection) -> None:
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
        bound = []
        for sql, parameters in statements:
            text, names = for_libpq(sql, self._database.schema)
            bound.append((text, [bindable(parameters[name]) for name in names]))
        try:
            return self.connection.execute(bound)
        except psycopg.Error as failure:
            raise self._database.explain(failure) from failure

    def publish(self) -> None:
        if messages := self.notification.messages(MAX_MESSAGE):
            schema, notify = self._database.schema, b"SELECT pg_notify($1, $2)"
            calls = [(notify, (f"{schema}.{topic}", text.decode())) for topic, text in messages]
            with self._only_a_hint():
                self.connection.post(calls)

    def usable(self) -> bool:
        with self._only_a_hint():
            return self.connection.usable()
        return False

    @contextmanager
    def _only_a_hint(self) -> Iterator[None]:
        """Only log a failed NOTIFY. Raising would fail a call whose work has been committed."""
        try:
            yield
        except psycopg.Error as failure:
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
