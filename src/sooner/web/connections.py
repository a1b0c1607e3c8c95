"""Drops connections whose clients keep the server waiting, so that they cannot fill it."""

import asyncio
import resource
import time
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

REQUEST_SECONDS = 10.0  # A client has this long to send a request, and more for a large body.
MIN_RATE = 10_000  # A body earns one more second for each this many bytes.
KEEP_ALIVE = 75  # Common proxies and clients close an idle connection in fewer seconds.
MAX_DESCRIPTORS = 65_536

_FULL = b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n"


def raise_descriptor_limit() -> None:
    """Allow more open files than the usual 1,024, since each long poll takes a descriptor."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MAX_DESCRIPTORS)
    if 0 <= soft < most:
        with suppress(ValueError):  # The real limit on macOS is lower than the one that it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


class TimedConnection(HttpToolsProtocol):
    """A connection with a deadline for each request. Uvicorn itself times only idle ones."""

    connections: set[Any]  # The server has only connections of this class.
    waiting_since = deadline_for_client = 0.0

    def waits_for_client(self) -> bool:
        """Say whether the client has yet to send or finish a request, or to read a response."""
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

    def drop_if_overdue(self) -> None:
        if self.waits_for_client() and self.deadline_for_client < time.monotonic():
            self.drop()

    def drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()

    def _allow(self, seconds: float) -> None:
        self.waiting_since = time.monotonic()
        self.deadline_for_client = self.waiting_since + seconds

    def _make_room(self, count: int) -> None:
        """Drop the `count` connections stalled longest by their clients. If none is, reply 503."""
        others = [each for each in self.connections if each is not self and each.waits_for_client()]
        for connection in sorted(others, key=lambda each: each.waiting_since)[:count]:
            connection.drop()
        if not others:
            self.transport.write(_FULL)
            self.transport.close()
