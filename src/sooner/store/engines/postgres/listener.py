"""Receiving PostgreSQL's notifications, on a connection that is checked for silence."""

import time
from collections.abc import Callable
from contextlib import suppress

import psycopg

from sooner.errors import StoreError
from sooner.store.engines.notifications import Listener
from sooner.store.engines.postgres import connection as postgres_connection
from sooner.store.engines.postgres.connection import Connection, StatementError


class PostgresListener(Listener):
    def __init__(
        self, connection: Connection, channel: str, explain: Callable[[psycopg.Error], StoreError]
    ) -> None:
        self._connection, self._channel, self._explain = connection, channel, explain
        self._pinged_at = time.monotonic()

    def fileno(self) -> int:
        return self._connection.fd

    def catch_up(self) -> None:
        # The server delivers our notifications before it answers any query, even an empty one.
        with suppress(psycopg.Error):  # if the connection has failed, the next read will say so
            self._run("")

    def mute(self, muted: bool) -> None:
        try:
            self._run(f"{'UNLISTEN' if muted else 'LISTEN'} {self._channel}")
        except psycopg.Error as error:
            raise self._explain(error) from error

    def _run(self, statement: str) -> None:
        self._connection.results()  # a ping may be under way
        self._connection.script(statement)

    def _receive(self) -> bytes:
        """Return new notifications. Ping every few seconds; raise if the last ping got no reply."""
        server, now = self._connection.server, time.monotonic()
        try:
            server.consume_input()
            while not server.is_busy() and server.get_result():
                pass
            if now > self._pinged_at + postgres_connection.SILENCE_SECONDS:
                if not self._connection.idle:
                    raise StatementError("its notifications have gone silent")
                server.send_query(b"")
                self._pinged_at = now
            return b"\n".join(notice.extra for notice in iter(server.notifies, None))
        except psycopg.Error as error:
            raise self._explain(error) from error

    def close(self) -> None:
        self._connection.close()
