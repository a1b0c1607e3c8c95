"""A job's events as server-sent events."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

from msgspec import json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sooner.client.stream import EventReader
from sooner.errors import SoonerError
from sooner.store.queries.flows import Event


class EventStream(Response):
    """It lasts until the job's events end, or until `interrupted` returns."""

    media_type = "text/event-stream"

    def __init__(
        self, reader: EventReader, first: list[Event], interrupted: Callable[[], Awaitable[None]]
    ) -> None:
        self._reader, self._first, self._interrupted = reader, first, interrupted
        self.status_code = 204 if reader.done and not first else 200
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})  # for nginx

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        if self.status_code == 200 and scope["method"] == "GET":
            tasks = [asyncio.ensure_future(c) for c in (self._write(send), self._interrupted())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            # With no `end`, the client comes back, and that answer's status says what is wrong.
            with suppress(SoonerError, OSError):
                done.pop().result()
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
    """JSON escapes the line breaks in strings, so any others are white space, and can go."""
    lines = ((event.number, json.encode(event).translate(None, b"\r\n")) for event in page)
    return b"".join(b"id: %d\ndata: %b\n\n" % line for line in lines) or b": keep-alive\n\n"
