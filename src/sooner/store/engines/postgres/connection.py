"""One connection of Sooner's own to PostgreSQL, with its settings and its deadlines.

It drives libpq through `psycopg.pq`, since a cursor can only wait for its answer without limit.
"""

import math
import os
import selectors
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import DiagnosticField, ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

from sooner.errors import StoreError
from sooner.store.engines.database import Row
from sooner.store.engines.postgres.url import Address

SILENCE_SECONDS = 5.0  # after this long with no answer, we ask whether the server is still working
MAX_PREPARED = 512
ECHO_SECONDS = 1.0  # how long a notification may take to come through a proxy

Query = tuple[bytes, Sequence[object]]  # a statement with numbered parameters, and their values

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
# The first column says whether the server is busy with a statement that starts with $1. The second
# says whether this role can see that at all, which it can if it sees this very statement.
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

    def __init__(
        self,
        address: Address,
        patience: float,
        deadline: float | None,
        another: Callable[[], AbstractContextManager["Connection"]],
        proxy_keeps_sessions: Callable[["Connection"], bool],
    ) -> None:
        self._address, self._patience, self._another = address, patience, another
        # Each statement starts with this SQL comment, so that we can find it in pg_stat_activity.
        self._tag = f"/* {os.urandom(6).hex()} */ ".encode()
        self._prepared: dict[tuple[bytes, object], bytes] = {}
        self._unanswered = 0  # pipelined batches whose results have not been read yet
        timeout = {"connect_timeout": math.ceil(deadline)} if deadline else {}
        self._psycopg = _connect(address.parameters | timeout)
        self.server = self._psycopg.pgconn
        self._adapter = Transformer(self._psycopg)
        self._selector = selectors.DefaultSelector()
        self.fd = self.server.socket
        self._selector.register(self.fd, selectors.EVENT_READ)
        self._deadline: float | None = deadline or max(patience, SILENCE_SECONDS)
        try:
            self._set_up(deadline, proxy_keeps_sessions)
        except BaseException:
            self.close()
            raise
        self._deadline = deadline

    def _set_up(self, deadline: float | None, keeps: Callable[["Connection"], bool]) -> None:
        info = self._psycopg.info
        if info.parameter_status("server_encoding") not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"{self._address} cannot hold all text: use a database in UTF8")
        [(pid, self.standby)] = self.script("SELECT pg_backend_pid(), pg_is_in_recovery()")
        # A direct connection has one server process to itself. A proxy makes up a process id.
        self.direct = pid == info.backend_pid or keeps(self)
        settings = _SETTINGS | {
            "lock_timeout": f"'{math.ceil(1000 * self._patience)}'",
            "statement_timeout": f"'{math.ceil(1000 * (deadline or 0))}'",
        }
        if info.server_version >= 170000:
            settings["transaction_timeout"] = "'0'"
        calls = (f"set_config('{name}', {to}, {not self.direct})" for name, to in settings.items())
        configure = f"SELECT {', '.join(calls)}"
        if self.direct:
            self.begin = ["BEGIN"]
            self.script(configure)
        else:  # a pooler keeps no settings between transactions, so each transaction sets them
            access = "" if self.standby else ", READ WRITE"
            self.begin = [f"BEGIN ISOLATION LEVEL READ COMMITTED{access}", configure]

    def keeps_its_session(self) -> bool:
        """Find out if a proxy leaves us one server process, even between transactions.

        A notification that reaches us while we are idle proves that. The process ids are compared
        first, which catches most poolers without leaving a LISTEN on a connection that they share.
        """
        with self._another() as other:
            ask, channel = "SELECT pg_backend_pid()", f"sooner_{os.urandom(6).hex()}"
            ours, theirs, *later = [each.script(ask) for each in (self, other, other, self, self)]
            if ours == theirs or later != [theirs, ours, ours]:
                return False
            self.script(f"LISTEN {channel}")
            other.script(f"NOTIFY {channel}")
            woken = bool(self._selector.select(ECHO_SECONDS))
            same = self.script(f"UNLISTEN {channel}; {ask}") == ours
            return woken and same and bool(list(iter(self.server.notifies, None)))

    def script(self, text: str) -> list[Row]:
        """Run statements that have no parameters, and return the rows of the last."""
        self._answers()
        self.server.send_query(self._tag + text.encode())
        return self._rows(self.results())

    def execute(self, queries: Sequence[Query]) -> list[list[Row]]:
        """Run statements, sending each without waiting for the answer to the one before."""
        if not self.direct:
            return [self.commit([query])[0] for query in queries]
        senders = list(map(self._sender, queries))
        posted = self._unanswered
        if len(senders) == 1 and not posted:  # a pipeline would hold the GIL while it sends
            senders[0]()
            return [self._rows(self.results())]
        for send in senders:
            self._send(send)
        return list(map(self._rows, self._answers()[posted:]))

    def commit(self, queries: Sequence[Query]) -> list[list[Row]]:
        """Run statements in one round trip, and in one transaction: the open one, or a new one."""
        if self.direct and len(queries) == 1:
            return self.execute(queries)
        self._answers()
        if opens := self.idle and not self.direct:  # only a transaction has our settings
            begin = [(text.encode(), ()) for text in self.begin]
            self.post([*begin, *queries, (b"COMMIT", ())])
        else:
            self.post(queries)
        [results] = self._answers()
        if opens and not self.idle:  # a statement has failed, so the COMMIT was skipped
            self.script("ROLLBACK")
        own = _checked(results)[len(self.begin) : -1] if opens else _checked(results)
        return [self._rows([result]) for result in own]

    def post(self, queries: Sequence[Query]) -> None:
        """Send statements without waiting. A later query discards any results still unread."""
        self._send(*map(self._sender, queries))

    def _sender(self, query: Query) -> Callable[[], None]:
        """Return a function that sends the query. Prepare a new query on the server if possible."""
        (text, values), server, adapter = query, self.server, self._adapter
        dumped = adapter.dump_sequence(values, [PyFormat.AUTO] * len(values))
        types, formats = adapter.types, adapter.formats
        name = self._prepared.get((text, types))
        if name is None and self.direct and len(self._prepared) < MAX_PREPARED:
            self._answers()
            name = f"sooner_{os.urandom(6).hex()}".encode()
            server.send_prepare(name, self._tag + text, types)
            _checked(self.results())
            self._prepared[text, types] = name
        if name:
            return partial(server.send_query_prepared, name, dumped, formats, Format.BINARY)
        text = self._tag + text
        return partial(server.send_query_params, text, dumped, types, formats, Format.BINARY)

    def _send(self, *senders: Callable[[], None]) -> None:
        self.server.enter_pipeline_mode()
        for send in senders:
            send()
        self.server.pipeline_sync()
        self._unanswered += 1

    def _answers(self) -> list[list[PGresult]]:
        """Wait for the results of every call of `_send`, and return a list for each call."""
        # If this is interrupted, libpq stays in pipeline mode, and the pool drops the connection.
        expected, self._unanswered = self._unanswered, 0
        answers: list[list[PGresult]] = [[]]
        while len(answers) <= expected:
            if not (results := self.results()):
                _checked(answers[-1])
                raise StatementError("it hung up before it had answered")
            for result in results:
                if result.status == ExecStatus.PIPELINE_SYNC:
                    answers.append([])
                else:
                    answers[-1].append(result)
        self.server.exit_pipeline_mode()
        return answers[:-1]

    def _rows(self, results: list[PGresult]) -> list[Row]:
        result = _checked(results)[-1]
        if not result.ntuples:
            return []
        self._adapter.set_pgresult(result)
        return self._adapter.load_rows(0, result.ntuples, tuple)

    def results(self) -> list[PGresult]:
        """Finish sending, and wait for the results of one statement."""
        server, results = self.server, list[PGresult]()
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
        self.server.consume_input()

    def _outwait_work(self) -> bool:
        """Wait for an answer while the server works on our statement, and say whether one came.

        If we cannot find out what the server is doing, wait for `patience` seconds.
        """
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
        with suppress(psycopg.Error, StoreError), self._another() as other:
            [[(working, visible)]] = other.execute([(_IS_WORKING, [self._tag.decode()])])
            return bool(working) if visible else None
        return None

    @property
    def idle(self) -> bool:
        return self.server.transaction_status == TransactionStatus.IDLE

    def usable(self) -> bool:
        """Say whether this connection can be reused. Raise if an unread result is an error."""
        if self.standby:  # reconnect each time, as the address may lead to the primary by now
            return False
        if self._unanswered and not self._selector.select(0):
            return True
        for results in self._answers() if self._unanswered else ():
            _checked(results)
        # A server sends nothing to an idle connection, except to say that it is closing it.
        return self.idle and not self.server.pipeline_status and not self._selector.select(0)

    def close(self) -> None:
        self._selector.close()
        self._psycopg.close()


def _connect(parameters: Mapping[str, Any]) -> psycopg.Connection[Any]:
    """Connect. Under eventlet that takes a real thread, or psycopg would block every green one."""
    connect: Callable[..., psycopg.Connection[Any]] = psycopg.connect
    eventlet: Any = sys.modules.get("eventlet")
    if eventlet and eventlet.patcher.is_monkey_patched("select"):
        from eventlet import tpool  # type: ignore[import-untyped, import-not-found, unused-ignore]

        connect = partial(tpool.execute, psycopg.connect)
    try:
        return connect(**parameters)
    except psycopg.Error as error:
        raise StatementError(str(error)) from None  # the original's traceback holds the password


def _checked(results: list[PGresult]) -> list[PGresult]:
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            sqlstate = result.error_field(DiagnosticField.SQLSTATE)
            message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
            raise StatementError(
                message.decode(errors="replace"), sqlstate.decode() if sqlstate else None
            )
    return results
