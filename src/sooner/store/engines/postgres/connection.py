"""One connection of Sooner's own to PostgreSQL: its settings, and its deadlines.

It drives libpq through `psycopg.pq`, since a cursor can only wait for its answer without limit.
"""

import math
import os
import selectors
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import psycopg
from psycopg import abc
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import DiagnosticField, ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

from sooner.errors import StoreError
from sooner.store.engines.database import Row
from sooner.store.engines.postgres.url import Address

SILENCE_SECONDS = 5.0  # after this long with no answer, we ask whether the server is still working
MAX_PREPARED = 512

# Sooner's statements assume these, whatever the server, the role or a pooler's last client set.
_SETTINGS = {
    "default_transaction_isolation": "'read committed'",
    "default_transaction_read_only": "'off'",
    "synchronous_commit": "coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on')",
    "search_path": "'pg_catalog, public'",
    "standard_conforming_strings": "'on'",
    "transform_null_equals": "'off'",
    "extra_float_digits": "'3'",
    "idle_session_timeout": "'0'",
    # This frees a transaction's locks if its client freezes or loses its network.
    "idle_in_transaction_session_timeout": "'5s'",
    # A queue's tables swing between empty and huge faster than statistics follow. Allowing only
    # index scans makes a plan that was cached on an empty table right for a full one.
    "plan_cache_mode": "'force_generic_plan'",
    "enable_indexscan": "'on'",
    "enable_nestloop": "'on'",
    "enable_seqscan": "'off'",
    "enable_bitmapscan": "'off'",
    "jit": "'off'",
}
# Our own row shows whether this role can see what connections are doing.
_IS_WORKING = b"""
    SELECT
        bool_or(starts_with(query, $1) AND wait_event_type IS DISTINCT FROM 'Client'),
        bool_or(pid = pg_backend_pid())
    FROM pg_stat_activity WHERE state = 'active'
"""


class StatementError(psycopg.OperationalError):
    """A statement failed, or if there is no SQLSTATE, its connection did."""

    def __init__(self, message: str, sqlstate: str | None = None) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


class Connection:
    """A statement may wait for a lock for `patience`, and run for `deadline` if there is one.

    Every method raises `psycopg.Error`, which the engine turns into one of Sooner's errors.
    """

    def __init__(self, address: Address, patience: float, deadline: float | None) -> None:
        self._address, self._patience = address, patience
        self._tag = f"/* {os.urandom(6).hex()} */ ".encode()  # names us in pg_stat_activity
        self._prepared: dict[tuple[bytes, object], bytes] = {}
        parameters = address.parameters
        if deadline is not None:
            parameters = parameters | {"connect_timeout": math.ceil(deadline)}
        try:
            self._psycopg = _connect(parameters)
        except psycopg.Error as error:
            raise StatementError(str(error)) from None  # the chain would hold the password
        self._server = self._psycopg.pgconn
        self._adapter = Transformer(self._psycopg)
        self._notifying = False  # the server's answer to our last NOTIFY is still unread
        self._selector = selectors.DefaultSelector()
        self.fd = self._server.socket
        self._selector.register(self.fd, selectors.EVENT_READ)
        self._deadline: float | None = deadline or max(patience, SILENCE_SECONDS)
        try:
            self._set_up(deadline)
        except BaseException:
            self.close()
            raise
        self._deadline = deadline

    def _set_up(self, deadline: float | None) -> None:
        info = self._psycopg.info
        if info.parameter_status("server_encoding") not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"{self._address} cannot hold all text: use a database in UTF8")
        [(pid, self.standby)] = self.script(b"SELECT pg_backend_pid(), pg_is_in_recovery()")
        self.direct = pid == info.backend_pid  # a pooler gives its clients a made-up process id
        settings = _SETTINGS | {
            "lock_timeout": f"'{math.ceil(1000 * self._patience)}'",
            "statement_timeout": f"'{math.ceil(1000 * (deadline or 0))}'",
        }
        if info.server_version >= 170000:
            settings["transaction_timeout"] = "'0'"
        # A pooler keeps nothing for us between transactions, so there each one sets them all.
        calls = (f"set_config('{name}', {to}, {not self.direct})" for name, to in settings.items())
        configure = f"SELECT {', '.join(calls)}"
        self.begin = ["BEGIN"]
        if self.direct:
            self.script(configure.encode())
        else:
            access = "" if self.standby else ", READ WRITE"
            self.begin = [f"BEGIN ISOLATION LEVEL READ COMMITTED{access}", configure]

    def script(self, text: bytes) -> list[Row]:
        """Run statements that have no parameters, and return the rows of the last."""
        self._finish_notifying()
        self._server.send_query(self._tag + text)
        return self._rows(_checked(self._results())[-1], self._adapter)

    def execute(self, text: bytes, values: Sequence[object]) -> list[Row]:
        """Run one statement, in the open transaction or else in one of its own."""
        server, adapter = self._server, self._adapter
        dumped = adapter.dump_sequence(values, [PyFormat.AUTO] * len(values))
        types, formats = adapter.types, adapter.formats
        if self._notifying and (name := self._prepared.get((text, types))):
            self._notifying = False
            server.send_query_prepared(name, dumped, formats, Format.BINARY)
            server.pipeline_sync()
            return self._rows(_checked(self._end_pipeline(2)[1:])[0], adapter)
        self._finish_notifying()
        if self.direct and (name := self._prepare(text, types)):
            server.send_query_prepared(name, dumped, formats, Format.BINARY)
        elif self.direct or not self.idle:
            server.send_query_params(self._tag + text, dumped, types, formats, Format.BINARY)
        else:  # behind a pooler, the settings travel with the statement in one round trip
            server.enter_pipeline_mode()
            for statement in self.begin:
                server.send_query_params(self._tag + statement.encode(), None)
            server.send_query_params(self._tag + text, dumped, types, formats, Format.BINARY)
            server.send_query_params(self._tag + b"COMMIT", None)
            server.pipeline_sync()
            return self._rows(_checked(self._end_pipeline(1))[len(self.begin)], adapter)
        return self._rows(_checked(self._results())[-1], adapter)

    def execute_all(self, statements: Sequence[tuple[bytes, Sequence[object]]]) -> list[list[Row]]:
        """Run several statements, sending each without waiting for the answer to the last."""
        if not self.direct or len(self._prepared) + len(statements) > MAX_PREPARED:
            return [self.execute(*each) for each in statements]
        server, adapter, calls = self._server, self._adapter, []
        self._finish_notifying()
        for text, values in statements:
            dumped = adapter.dump_sequence(values, [PyFormat.AUTO] * len(values))
            calls.append((self._prepare(text, adapter.types) or b"", dumped, adapter.formats))
        server.enter_pipeline_mode()
        for call in calls:
            server.send_query_prepared(*call, Format.BINARY)
            server.pipeline_sync()
        return [self._rows(each, adapter) for each in _checked(self._end_pipeline(len(calls)))]

    def notify(self, messages: Sequence[tuple[str, bytes]]) -> None:
        """Send notifications and go on. The next statement can follow before they are answered."""
        calls = (f"pg_notify(${2 * n + 1}, ${2 * n + 2})" for n in range(len(messages)))
        text = f"SELECT {', '.join(calls)}".encode()
        values = [part for channel, message in messages for part in (channel.encode(), message)]
        self._finish_notifying()
        name = self.direct and self._prepare(text, None)
        self._server.enter_pipeline_mode()
        if name:
            self._server.send_query_prepared(name, values)
        else:
            self._server.send_query_params(self._tag + text, values)
        self._server.pipeline_sync()
        self._notifying = True

    def _finish_notifying(self) -> list[PGresult]:
        notifying, self._notifying = self._notifying, False
        return self._end_pipeline(1) if notifying else []

    def _prepare(self, text: bytes, types: Sequence[int] | None) -> bytes | None:
        name = self._prepared.get((text, types))
        if name is None and len(self._prepared) < MAX_PREPARED:
            name = b"sooner_" + os.urandom(6).hex().encode()
            self._server.send_prepare(name, self._tag + text, types)
            _checked(self._results())
            self._prepared[text, types] = name
        return name

    def _end_pipeline(self, syncs: int) -> list[PGresult]:
        results: list[PGresult] = []
        while syncs and (more := self._results()):
            answers = [result for result in more if result.status != ExecStatus.PIPELINE_SYNC]
            syncs -= len(more) - len(answers)
            results += answers
        if syncs:
            _checked(results)
            raise StatementError("it hung up before it had answered")
        self._server.exit_pipeline_mode()
        if self._server.transaction_status == TransactionStatus.INERROR:
            self.script(b"ROLLBACK")
        return results

    def _rows(self, result: PGresult, adapter: abc.Transformer) -> list[Row]:
        if not result.ntuples:
            return []
        adapter.set_pgresult(result)
        return adapter.load_rows(0, result.ntuples, tuple)

    def _results(self) -> list[PGresult]:
        """Finish sending, and collect the answer to one query."""
        server, results = self._server, list[PGresult]()
        until = math.inf if self._deadline is None else time.monotonic() + self._deadline
        while server.flush():
            self._selector.modify(self.fd, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._receive(until)
            self._selector.modify(self.fd, selectors.EVENT_READ)
        while True:
            while server.is_busy():
                try:
                    self._receive(until)
                except psycopg.Error:
                    _checked(results)  # the server may have said why it hung up
                    raise
            if (result := server.get_result()) is None:
                return results
            results.append(result)

    def _receive(self, until: float) -> None:
        if until == math.inf:
            answered = bool(self._selector.select(SILENCE_SECONDS)) or self._outwait_work()
        else:
            answered = bool(self._selector.select(until - time.monotonic()))
        if not answered:
            self.close()
            raise StatementError("it did not answer in time, so the connection was dropped")
        self._server.consume_input()

    def _outwait_work(self) -> bool:
        """Wait for as long as the server is seen to work, and for `patience` if it cannot be."""
        until = time.monotonic() + self._patience
        while (working := self._is_working()) is not False:
            if working:
                until = time.monotonic() + self._patience
            elif time.monotonic() > until:
                break
            if self._selector.select(SILENCE_SECONDS):
                return True
        return bool(self._selector.select(SILENCE_SECONDS / 5))  # it may have just finished

    def _is_working(self) -> bool | None:
        """Ask, on another connection, if the server is running our statement. None is unknown."""
        seconds = SILENCE_SECONDS
        with (
            suppress(psycopg.Error),
            closing(Connection(self._address, seconds, seconds)) as other,
        ):
            [(working, visible)] = other.execute(_IS_WORKING, [self._tag.decode()])
            return bool(working) if visible else None
        return None

    def ping(self) -> None:
        """Ask for an answer without waiting for it. `idle` is false until `notices` has read it."""
        self._server.send_query(b"")

    def notices(self) -> list[bytes]:
        """Return the notifications that have arrived, without waiting for any."""
        self._server.consume_input()
        while not self._server.is_busy() and self._server.get_result():
            pass
        return [notice.extra for notice in iter(self._server.notifies, None)]

    @property
    def idle(self) -> bool:
        return self._server.transaction_status == TransactionStatus.IDLE

    def usable(self) -> bool:
        """Say whether the pool can hand it out again. Raise if the last NOTIFY was refused."""
        if self._notifying and not self._selector.select(0):
            return not self.standby
        _checked(self._finish_notifying())
        # A server says nothing to an idle connection, except goodbye. And a standby's connection
        # would still be the standby's once the address leads to the primary again.
        clean = self.idle and not self._server.pipeline_status
        return clean and not self.standby and not self._selector.select(0)

    def close(self) -> None:
        self._selector.close()
        self._psycopg.close()


def _connect(parameters: Mapping[str, Any]) -> psycopg.Connection[Any]:
    """psycopg yields to gevent as it connects, but would stop all of eventlet's green threads."""
    eventlet: Any = sys.modules.get("eventlet")
    if eventlet and eventlet.patcher.is_monkey_patched("select"):
        from eventlet import tpool  # type: ignore[import-untyped, import-not-found, unused-ignore]

        connection: psycopg.Connection[Any] = tpool.execute(psycopg.connect, **parameters)
        return connection
    return psycopg.connect(**parameters)


def _checked(results: list[PGresult]) -> list[PGresult]:
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            sqlstate = result.error_field(DiagnosticField.SQLSTATE)
            message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
            raise StatementError(
                message.decode(errors="replace"), sqlstate.decode() if sqlstate else None
            )
    return results
