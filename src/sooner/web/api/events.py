"""Answers that take long: waits that end when the site closes, and server-sent events."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import Future, InvalidStateError
from contextlib import aclosing, suppress
from typing import Any

from msgspec import json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sooner.client.stream import EventReader
from sooner.errors import SoonerError
from sooner.store.queries.flows import Event


async def hangs_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Waits:
    """The long polls and streams in progress, so that they can be ended at shutdown."""

    def __init__(self) -> None:
        self.open: set[Future[None]] = set()
        self.closed = False

    def close(self) -> None:
        """End every waiting request, as if it had timed out. Any thread may call this."""
        self.closed = True
        for closed in list(self.open):
            with suppress(InvalidStateError):
                closed.set_result(None)

    async def first(self, *waits: Awaitable[Any], seconds: float | None = None) -> Any:
        """Return the result of the first wait to end, and cancel the others.

        Ties go to the earlier argument. After `seconds`, or once the server closes, return None.
        """
        self.open.add(closed := Future[None]())
        futures = [*map(asyncio.ensure_future, waits), asyncio.wrap_future(closed)]
        try:
            timeout = 0 if self.closed else seconds
            await asyncio.wait(futures, timeout=timeout, return_when="FIRST_COMPLETED")
            return next((future.result() for future in futures if future.done()), None)
        finally:
            self.open.remove(closed)
            for future in futures:
                future.cancel()


class EventStream(Response):
    """A response that lasts until the job's events end, the client leaves or the site closes."""

    media_type = "text/event-stream"

    def __init__(self, reader: EventReader, first: list[Event], waits: Waits) -> None:
        self._reader, self._first, self._waits = reader, first, waits
        self.status_code = 204 if reader.done and not first else 200
        # The second header stops nginx from holding events back.
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        if self.status_code == 200 and scope["method"] == "GET":
            # After an error the client gets no `end` event, so it reconnects, and learns what is
            # wrong from the HTTP status of the new response.
            with suppress(SoonerError, OSError):
                await self._waits.first(self._write(send), hangs_up(receive))
        await send({"type": "http.response.body"})

    async def _write(self, send: Send) -> None:
        async def write(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        await write(_frames(self._first))
        self._first = []
        async with aclosing(self._reader.pages()) as pages:
            async for page in pages:
                await write(_frames(page))
        assert self._reader.head
        await write(b"event: end\ndata: %b\n\n" % json.encode({"state": self._reader.head.state}))


def _frames(page: list[Event]) -> bytes:
    """Format server-sent events. Line breaks in JSON are mere whitespace, so they are dropped."""
    lines = ((event.number, json.encode(event).translate(None, b"\r\n")) for event in page)
    return b"".join(b"id: %d\ndata: %b\n\n" % line for line in lines) or b": keep-alive\n\n"
