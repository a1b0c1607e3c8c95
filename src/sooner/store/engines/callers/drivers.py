"""Running Sooner's SQL on a caller's connection or session, whichever library it is from.

A library is imported only once one of its objects has been given.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

from sooner.errors import InvalidInput
from sooner.store.engines.notation import PARAMETER, bindable
from sooner.support.caching import cached_property

# These are libpq's transaction states. In its others, the transaction or the connection is broken.
_IDLE, ACTIVE, _IN_TRANSACTION = 0, 1, 2

T = TypeVar("T")
Rows = list[tuple[Any, ...]]
Wait = Callable[[Callable[[], Awaitable[Any]]], Any]  # runs a call on the caller's event loop


class ConnectionInfo(NamedTuple):
    database: Hashable  # it is equal for connections that are sure to reach the same database
    transactional: bool  # whether a statement would be part of a transaction, and not autocommit
    pid: int | None = None  # the server process's id as libpq knows it, which a pooler makes up


class Driver(ABC):
    postgres = True
    is_async = False
    placeholder = "%({name})s"
    direct = False  # whether the connection is known not to be behind a pooler
    wait: Wait | None = None  # for an async connection, whoever has its event loop sets this

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    def in_transaction(self) -> bool:
        """Say, with no I/O, whether a transaction has begun that can still commit."""
        raise NotImplementedError

    @cached_property
    def status(self) -> ConnectionInfo:
        return self._status()

    @abstractmethod
    def _status(self) -> ConnectionInfo: ...

    @abstractmethod
    def _execute(self, text: str, values: dict[str, object]) -> Rows: ...

    def execute(self, sql: str, parameters: Mapping[str, object]) -> Rows:
        """Run a statement. Each parameter is cast, as libraries infer their types differently."""
        values = {name: _ascii(value) for name, value in parameters.items()}
        types = tuple((name, _sql_type(value)) for name, value in values.items())
        text, names = _bind(sql, self.placeholder, types)
        return self._execute(text, {name: values[name] for name in names})

    def _call(self, function: Callable[..., Any], *args: object) -> Any:
        return self.wait(lambda: function(*args)) if self.wait else function(*args)


class _Psycopg(Driver):
    def __init__(self, connection: Any) -> None:
        self.connection, self.is_async = connection, hasattr(connection, "__aenter__")

    def in_transaction(self) -> bool:
        connection, server = self.connection, self.connection.pgconn
        if server.transaction_status != ACTIVE:
            return bool(server.transaction_status == _IN_TRANSACTION)
        # While a statement runs, libpq does not say whether it is part of a transaction.
        in_block = connection._num_transactions or server.pipeline_status
        return bool(in_block or not connection.autocommit)

    def _status(self) -> ConnectionInfo:
        server = self.connection.pgconn
        joins = not self.connection.autocommit or server.transaction_status != _IDLE
        return ConnectionInfo((server.host, server.port, server.db), joins, server.backend_pid)

    def _execute(self, text: str, values: dict[str, object]) -> Rows:
        import psycopg
        from psycopg.rows import tuple_row

        plain: Any = psycopg.AsyncCursor if self.is_async else psycopg.Cursor
        cursor = plain(self.connection, row_factory=tuple_row)
        # Let psycopg prepare an INSERT, as planning is most of its cost, unless a pooler would lose
        # the statement. Never prepare a SELECT: a plan made on an empty table scans a full one.
        prepare = None if self.direct and "INSERT" in text.partition("SELECT")[0] else False
        self._call(lambda: cursor.execute(text, values, prepare=prepare, binary=True))
        try:
            return list(self._call(cursor.fetchall))  # in a pipeline, only this runs the statement
        except psycopg.ProgrammingError as error:
            if error.sqlstate:
                raise
            return []  # psycopg raises for a statement that returns no rows


class _Psycopg2(Driver):
    def in_transaction(self) -> bool:
        state = self.connection.info.transaction_status
        return state == _IN_TRANSACTION or (state == ACTIVE and not self.connection.autocommit)

    def _status(self) -> ConnectionInfo:
        info = self.connection.info
        joins = not self.connection.autocommit or info.transaction_status != _IDLE
        return ConnectionInfo((info.host, info.port, info.dbname), joins)

    def _execute(self, text: str, values: dict[str, object]) -> Rows:
        from psycopg2.extensions import cursor as plain  # type: ignore[import-untyped]

        with plain(self.connection) as cursor:
            cursor.execute(text, values)
            return list(cursor.fetchall()) if cursor.description else []


class _Asyncpg(Driver):
    placeholder = "${number}"
    is_async = True

    def in_transaction(self) -> bool:
        return not self.connection.is_closed() and self.connection.is_in_transaction()

    def _status(self) -> ConnectionInfo:
        return ConnectionInfo(self.connection.get_settings(), self.connection.is_in_transaction())

    def _execute(self, text: str, values: dict[str, object]) -> Rows:
        return [tuple(row) for row in self._call(self.connection.fetch, text, *values.values())]


class SQLAlchemy(Driver):
    """`connection` is always a sync Session or Connection. `_proxy` is the async one around it."""

    placeholder = ":{name}"

    def __init__(self, given: Any, bind: Any = None) -> None:
        inner = getattr(given, "sync_session", None) or getattr(given, "sync_connection", given)
        if inner is None:
            raise InvalidInput("connection= has not been opened: use `async with engine.connect()`")
        self.connection, self._proxy, self.is_async = inner, given, inner is not given
        self._is_session = hasattr(inner, "get_bind")
        self.bind = bind or (_bind_for_writes(inner) if self._is_session else inner)
        self.postgres = self.bind.dialect.name == "postgresql"

    def on_connection(self, function: Callable[[Any], Any]) -> Any:
        """Call `function` with the sync SQLAlchemy Connection that carries the user's writes."""

        def call(inner: Any) -> Any:
            if self._is_session:
                inner = inner.connection(bind_arguments={"bind": self.bind})
            return function(inner)

        return self._call(self._proxy.run_sync, call) if self.is_async else call(self.connection)

    def _status(self) -> ConnectionInfo:
        pool, autocommit = self.on_connection(
            lambda each: (each.engine.pool, each.connection.dbapi_connection.autocommit)
        )
        return ConnectionInfo(pool, not autocommit)

    def _execute(self, text: str, values: dict[str, object]) -> Rows:
        import sqlalchemy

        def execute(connection: Any) -> Rows:
            result = connection.execute(sqlalchemy.text(text), values)
            return [tuple(row) for row in result] if result.returns_rows else []

        return list(self.on_connection(execute))


def _bind_for_writes(session: Any) -> Any:
    """Return the engine or the connection to which a session would send a write.

    A session that routes reads to a replica may decide by the statement, or by whether it is
    flushing. So ask where an UPDATE would go, and pretend to be flushing.
    """
    from sqlalchemy.exc import UnboundExecutionError

    flushing, session._flushing = session._flushing, True
    try:
        return session.get_bind(clause=_a_write())
    except (UnboundExecutionError, TypeError) as error:  # a sharded session wants a mapper
        raise InvalidInput(
            "connection= is a session with no default bind: give the connection that the job"
            " should follow, such as session.connection(bind_arguments={'mapper': Order})"
        ) from error
    finally:
        session._flushing = flushing


@cache
def _a_write() -> object:
    from sqlalchemy import MetaData, Table

    return Table("sooner_job", MetaData()).update()


def by_class(table: Mapping[str, T]) -> Callable[[Any], T | None]:
    """Return a function that looks a class, or else its bases, up in the table.

    Each key lists classes as `library.Class`, so that no library has to be imported.
    """
    flat = {name: value for names, value in table.items() for name in names.split()}

    @lru_cache(maxsize=1024)
    def look_up(kind: type) -> T | None:
        names = (f"{str(c.__module__).partition('.')[0]}.{c.__name__}" for c in kind.__mro__)
        return next(filter(None, map(flat.get, names)), None)

    return look_up


_DRIVERS: dict[str, Callable[[Any], Driver]] = {
    "sqlalchemy.Session sqlalchemy.AsyncSession": SQLAlchemy,
    "sqlalchemy.Connection sqlalchemy.AsyncConnection": SQLAlchemy,
    "sqlalchemy.scoped_session sqlalchemy.async_scoped_session": lambda scoped: adapt(scoped()),
    "psycopg.Connection psycopg.AsyncConnection": _Psycopg,
    "psycopg2.connection": _Psycopg2,
    "asyncpg.Connection asyncpg.PoolConnectionProxy": _Asyncpg,
}
_driver_for = by_class(_DRIVERS)


def adapt(given: Any) -> Driver:
    """Wrap a connection. A scoped session must be wrapped in the caller's own thread or task."""
    if isinstance(given, Driver):
        return given
    if driver := _driver_for(kind := type(given)):
        return driver(given)
    raise InvalidInput(
        "connection= must be a SQLAlchemy session or connection, or a connection of psycopg,"
        f" psycopg2 or asyncpg, got {kind.__name__}"
    )


def sqlstate_of(error: BaseException) -> str:
    """Return an error's SQLSTATE. If it has none: 08006 for a lost connection, or else XX000."""
    error = getattr(error, "orig", None) or error
    fields = error.args[0] if error.args and isinstance(error.args[0], dict) else {}  # pg8000
    found = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or fields.get("C")
    disconnected = isinstance(error, OSError) or type(error).__name__ == "OperationalError"
    return found or ("08006" if disconnected else "XX000")


def false_if_aborted(ask: Callable[[], object]) -> bool:
    """Return `bool(ask())`, or False if its query fails because the transaction is aborted."""
    try:
        return bool(ask())
    except Exception as error:
        if sqlstate_of(error) != "25P02":
            raise
        return False


def _ascii(value: object) -> object:
    """Turn a list into JSON that is pure ASCII, as the caller's encoding may hold nothing else."""
    bound = bindable(value)
    if bound is value or not isinstance(bound, str) or bound.isascii():
        return bound
    import json

    return json.dumps(json.loads(bound))


def _sql_type(value: object) -> str | None:
    if isinstance(value, int) and not isinstance(value, bool):
        return "INTEGER" if abs(value) < 1 << 31 else "BIGINT"
    return {bool: "BOOLEAN", float: "FLOAT", type(None): None}.get(type(value), "TEXT")


@lru_cache(maxsize=128)
def _bind(
    sql: str, placeholder: str, types: tuple[tuple[str, str | None], ...]
) -> tuple[str, list[str]]:
    """Replace each `:name` with the driver's placeholder in a CAST. Also return the names used."""
    names = [name for name, type_ in types if type_ and name in PARAMETER.findall(sql)]
    casts = {
        name: f"CAST({placeholder.format(name=name, number=number)} AS {dict(types)[name]})"
        for number, name in enumerate(names, 1)
    }
    text = sql.replace("%", "%%") if "%" in placeholder else sql
    return PARAMETER.sub(lambda match: casts.get(match[1], "NULL"), text), names
