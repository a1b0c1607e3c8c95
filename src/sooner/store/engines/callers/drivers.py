"""A caller's connection or session, of any library, as one thing that runs Sooner's SQL.

No library is imported until its object is seen.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

from sooner.errors import InvalidInput
from sooner.store.engines.notation import PARAMETER, bindable
from sooner.support.caching import cached_property

Rows = list[tuple[Any, ...]]
Wait = Callable[[Callable[[], Awaitable[Any]]], Any]  # runs a call on the caller's event loop


class ConnectionInfo(NamedTuple):
    database: Hashable  # the same for connections that are sure to reach the same database
    transactional: bool  # a statement would not commit by itself
    pid: int | None = None  # the server's, unless a pooler has made it up


class Driver(ABC):
    postgres = True
    placeholder = "%({name})s"
    direct = False  # known not to be behind a pooler
    wait: Wait | None = None  # set, for an async connection, by whoever has its loop

    def __init__(self, connection: Any, *, is_async: bool = False) -> None:
        self.connection = connection
        self.is_async = is_async

    @cached_property
    def status(self) -> ConnectionInfo:
        return self._status()

    @abstractmethod
    def _status(self) -> ConnectionInfo: ...

    @abstractmethod
    def _execute(self, text: str, values: dict[str, object]) -> Rows: ...

    def execute(self, sql: str, parameters: Mapping[str, object]) -> Rows:
        """Parameters are cast, as libraries infer types differently and users add codecs."""
        values = {name: _ascii(value) for name, value in parameters.items()}
        types = tuple((name, _sql_type(value)) for name, value in values.items())
        text, names = _bind(sql, self.placeholder, types)
        return self._execute(text, {name: values[name] for name in names})

    def autocommits(self) -> bool:
        """Whether it is known to send no commit that `after_commit` could wait for."""
        return False

    def after_commit(self, call: Callable[[], None]) -> bool:
        """Arrange a call for when the transaction commits. False if the library cannot tell."""
        return False

    def _call(self, function: Callable[..., Any], *args: object) -> Any:
        return self.wait(lambda: function(*args)) if self.wait else function(*args)


class _Psycopg(Driver):
    def _status(self) -> ConnectionInfo:
        server = self.connection.pgconn
        joins = not self.connection.autocommit or server.transaction_status != 0
        return ConnectionInfo((server.host, server.port, server.db), joins, server.backend_pid)

    def _execute(self, text: str, values: dict[str, object]) -> Rows:
        import psycopg
        from psycopg.rows import tuple_row

        plain: Any = psycopg.AsyncCursor if self.is_async else psycopg.Cursor
        cursor = plain(self.connection, row_factory=tuple_row)
        # Planning is most of an insert's cost, but a pooler keeps no prepared statements, and a
        # lookup that was planned on an empty table would scan a full one.
        prepare = None if self.direct and text.lstrip().startswith("INSERT") else False
        self._call(lambda: cursor.execute(text, values, prepare=prepare, binary=True))
        try:
            return list(self._call(cursor.fetchall))  # in a pipeline, only this runs the statement
        except psycopg.ProgrammingError as error:
            if error.sqlstate:
                raise
            return []  # it returns no rows


class _Psycopg2(Driver):
    def _status(self) -> ConnectionInfo:
        info = self.connection.info
        joins = not self.connection.autocommit or info.transaction_status != 0
        return ConnectionInfo((info.host, info.port, info.dbname), joins)

    def _execute(self, text: str, values: dict[str, object]) -> Rows:
        from psycopg2.extensions import cursor as plain  # type: ignore[import-untyped]

        with plain(self.connection) as cursor:
            cursor.execute(text, values)
            return list(cursor.fetchall()) if cursor.description else []


class _Asyncpg(Driver):
    placeholder = "${number}"

    def _status(self) -> ConnectionInfo:
        return ConnectionInfo(self.connection.get_settings(), self.connection.is_in_transaction())

    def _execute(self, text: str, values: dict[str, object]) -> Rows:
        return [tuple(row) for row in self._call(self.connection.fetch, text, *values.values())]


class _SQLAlchemy(Driver):
    """`connection` is a sync Session or Connection, which `proxy` wraps if the caller is async."""

    placeholder = ":{name}"

    def __init__(self, given: Any, bind: Any = None) -> None:
        inner = getattr(given, "sync_session", None) or getattr(given, "sync_connection", given)
        if inner is None:
            raise InvalidInput("connection= has not been opened: use `async with engine.connect()`")
        super().__init__(inner, is_async=inner is not given)
        self._proxy = given
        self._is_session = hasattr(inner, "get_bind")
        self._bind = bind or (_bind_for_writes(inner) if self._is_session else inner)
        self.postgres = self._bind.dialect.name == "postgresql"

    def _on_connection(self, function: Callable[[Any], Any]) -> Any:
        def call(inner: Any) -> Any:
            if self._is_session:
                inner = inner.connection(bind_arguments={"bind": self._bind})
            return function(inner)

        return self._call(self._proxy.run_sync, call) if self.is_async else call(self.connection)

    def _status(self) -> ConnectionInfo:
        pool, autocommit = self._on_connection(
            lambda each: (each.engine.pool, each.connection.dbapi_connection.autocommit)
        )
        return ConnectionInfo(pool, not autocommit)

    def _execute(self, text: str, values: dict[str, object]) -> Rows:
        import sqlalchemy

        def execute(connection: Any) -> Rows:
            result = connection.execute(sqlalchemy.text(text), values)
            return [tuple(row) for row in result] if result.returns_rows else []

        return list(self._on_connection(execute))

    def autocommits(self) -> bool:
        engines_own = self._bind.dialect._on_connect_isolation_level  # it has no public name
        options = self._on_connection(lambda each: each.get_execution_options())
        return bool(options.get("isolation_level", engines_own) == "AUTOCOMMIT")

    def after_commit(self, call: Callable[[], None]) -> bool:
        from sooner.store.engines.callers.after_commit import pending_of

        session = self.connection if self._bind is self._bind.engine else None
        self._on_connection(lambda each: pending_of(each, session).add(call))
        return True


def _bind_for_writes(session: Any) -> Any:
    """A session that sends reads to a follower knows a write by its statement, or by a flush."""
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


def adapt(given: object) -> Driver:
    """Call this in the caller's own thread or task, on which a scoped session depends."""
    if isinstance(given, Driver):
        return given
    for base in type(given).__mro__:
        library, name = base.__module__.partition(".")[0], base.__name__
        match library, name:
            case "sqlalchemy", "scoped_session" | "async_scoped_session":
                return adapt(given())  # type: ignore[operator]
            case "sqlalchemy", "Session" | "AsyncSession" | "Connection" | "AsyncConnection":
                return _SQLAlchemy(given)
            case "psycopg", "Connection" | "AsyncConnection":
                return _Psycopg(given, is_async=name == "AsyncConnection")
            case "psycopg2", "connection":
                return _Psycopg2(given)
            case "asyncpg", "Connection" | "PoolConnectionProxy":
                return _Asyncpg(given, is_async=True)
    raise InvalidInput(
        "connection= must be a SQLAlchemy session or connection, or a connection of psycopg,"
        f" psycopg2 or asyncpg, got {type(given).__name__}"
    )


def adapt_bind(given: object, bind: object) -> Driver:
    """Like `adapt`, for one of the engines or connections that a SQLAlchemy session may have."""
    return _SQLAlchemy(given, bind)


def _ascii(value: object) -> object:
    """Escape a list's text, which the connection's encoding might not be able to hold."""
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
    """Put a library's placeholders in, and return the names that they stand for, in order."""
    names = [name for name, type_ in types if type_ and name in PARAMETER.findall(sql)]
    casts = {
        name: f"CAST({placeholder.format(name=name, number=number)} AS {dict(types)[name]})"
        for number, name in enumerate(names, 1)
    }
    text = sql.replace("%", "%%") if "%" in placeholder else sql
    return PARAMETER.sub(lambda match: casts.get(match[1], "NULL"), text), names
