"""Dropping connections whose clients keep the server waiting, so that they cannot fill it."""

import asyncio
import resource
import time
from collections.abc import Iterable
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

REQUEST_SECONDS = 10.0  # to send a request, plus the time that its body takes at MIN_RATE
MIN_RATE = 10_000  # bytes a second
KEEP_ALIVE = 75  # longer than common proxies and clients keep an idle connection
MAX_DESCRIPTORS = 65_536

_FULL = b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n"


def raise_descriptor_limit() -> None:
    """Allow more open files than the usual 1,024, since each long poll takes a descriptor."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MAX_DESCRIPTORS)
    if 0 <= soft < most:
        with suppress(ValueError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


class TimedConnection(HttpToolsProtocol):
    """A connection with a deadline for each request. Uvicorn itself times only idle ones."""

    waiting_since = deadline_for_client = 0.0

    @property
    def waits_for_client(self) -> bool:
        """Whether the client has yet to send a request, to finish one, or to read a response."""
        cycle = self.cycle
        return not cycle or cycle.more_body or cycle.response_complete or self.flow.write_paused

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(REQUEST_SECONDS)
        # A quarter of the descriptors is left for the store, and for a burst of accepts.
        capacity = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4
        if len(self.connections) > capacity > 0:
            self._make_room(capacity // 10 + 1)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._allow(REQUEST_SECONDS)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self.deadline_for_client += len(body) / MIN_RATE

    def pause_writing(self) -> None:
        super().pause_writing()
        self._allow(KEEP_ALIVE)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._allow(KEEP_ALIVE)

    def drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()

    def _allow(self, seconds: float) -> None:
        self.waiting_since = time.monotonic()
        self.deadline_for_client = self.waiting_since + seconds

    def _make_room(self, count: int) -> None:
        others = [each for each in _waiting(self.connections) if each is not self]
        for connection in sorted(others, key=lambda each: each.waiting_since)[:count]:
            connection.drop()
        if not others:
            self.transport.write(_FULL)
            self.transport.close()


def drop_overdue(connections: Iterable[object]) -> None:
    now = time.monotonic()
    for connection in _waiting(connections):
        if connection.deadline_for_client < now:
            connection.drop()


def _waiting(connections: Iterable[object]) -> list[TimedConnection]:
    return [
        each for each in connections if isinstance(each, TimedConnection) and each.waits_for_client
    ]
