"""Counting what a trial costs its PostgreSQL server."""

import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

import psutil
import psycopg

_TOTALS = """
    SELECT blks_hit + blks_read, numbackends - 1 FROM pg_stat_database
    WHERE datname = current_database()
"""


class Reading(NamedTuple):
    at: float  # on the monotonic clock
    cpu: float  # seconds, of all the server's processes
    buffers: int  # a busy connection reports these about once a second
    connections: int


class Meter(ExitStack):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url
        self._connection = self.enter_context(psycopg.connect(url, autocommit=True))
        [(pid,)] = self._connection.execute("SELECT pg_backend_pid()")
        self._server = psutil.Process(pid).parent()

    def read(self) -> Reading:
        [(buffers, connections)] = self._connection.execute(_TOTALS)
        cpu = sum(self._server.cpu_times()[:4])  # this includes the processes that have ended
        for process in self._server.children():
            with suppress(psutil.NoSuchProcess):
                cpu += sum(process.cpu_times()[:2])
        return Reading(time.monotonic(), cpu, buffers, connections)

    def hold_vacuum_back(self) -> None:
        """Keep a snapshot open until the meter is closed, as a long report does."""
        report = self.enter_context(psycopg.connect(self._url))
        report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        report.execute("SELECT pg_current_xact_id()")


def cost_of(jobs: int, before: Reading, after: Reading) -> list[tuple[str, float]]:
    return [
        ("server's CPU, µs a job", 1e6 * (after.cpu - before.cpu) / jobs),
        ("buffers a job", (after.buffers - before.buffers) / jobs),
    ]
