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
        self._connection, self._explain = connection, explain
        self._pinged_at = time.monotonic()
        try:
            connection.script(f'LISTEN "{channel}"'.encode())
        except psycopg.Error as failure:
            self.close()
            raise explain(failure) from failure

    def fileno(self) -> int:
        return self._connection.fd

    def catch_up(self) -> None:
        # The server delivers what it has for us before it answers, even an empty query.
        with suppress(psycopg.Error):  # the next read raises it again
            self._connection.script(b"")

    def _receive(self) -> bytes:
        connection, now = self._connection, time.monotonic()
        try:
            notices = connection.notices()
            if now > self._pinged_at + postgres_connection.SILENCE_SECONDS:
                if not connection.idle:
                    raise StatementError("its notifications have gone silent")
                connection.ping()
                self._pinged_at = now
        except psycopg.Error as error:
            raise self._explain(error) from error
        return b"\n".join(notices)

    def close(self) -> None:
        self._connection.close()
