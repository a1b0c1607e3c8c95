"""Following a job's events. A reader holds no thread and no connection while it waits."""

import threading
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, suppress
from math import inf
from time import monotonic

from sooner.client.watcher import RECONNECT_SECONDS, Watcher
from sooner.errors import StoreUnavailable
from sooner.store.queries import flows
from sooner.store.queries.flows import Decode, Event, Head
from sooner.support.threads import in_thread, within

READ_SECONDS = 2.0  # how far the read of a page may run past a timeout
IDLE_SECONDS = 15.0  # a quiet job is read this often, and the HTTP API then sends a keep-alive


class EventReader:
    """A place in one job's events, which moves on as they are read."""

    def __init__(
        self, watcher: Watcher, job_id: str, after: int, decode: Decode, timeout: float | None
    ) -> None:
        self._watcher = watcher
        self._id = job_id
        self._after = after
        self._decode = decode
        self._timeout = timeout
        self._deadline = monotonic() + (inf if timeout is None else timeout)
        self._owed = inf  # the last event stored by the deadline: yield it before timing out
        self._pause = 0.0  # the longest wait before the next read
        self.head: Head | None = None  # as of the last read

    @property
    def done(self) -> bool:
        return self.head is not None and self.head.ended and self._after >= self.head.last_event

    def read(self) -> list[Event]:
        late = monotonic() >= self._deadline
        with self._watcher.store.db.session() as session:
            head = flows.head(session, self._id)
            page = flows.events(session, head, self._after, self._decode)
        self.head, self._after = head, page[-1].number if page else self._after
        self._pause = 0.0 if page and self._after < head.last_event else IDLE_SECONDS
        if late:
            self._owed = head.last_event if head.ended else min(self._owed, head.last_event)
        return page

    def events(self) -> Generator[Event, None, None]:
        woken = threading.Event()
        with self._watcher.follow(self._id, woken.set):
            while not self.done:
                woken.wait(self._next_pause())
                woken.clear()
                try:
                    page = within(self._patience(), self._try_read)
                except TimeoutError:
                    raise self._unanswered() from None
                yield from page

    async def aevents(self) -> AsyncGenerator[Event, None]:
        async with aclosing(self.pages()) as pages:
            async for page in pages:
                for event in page:
                    yield event

    async def pages(self) -> AsyncGenerator[list[Event], None]:
        """Yield each batch of the job's new events until the job ends. A batch may be empty."""
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        with self._watcher.follow(self._id, wake):
            while not self.done:
                pause = self._next_pause()
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await woken.wait()
                woken.clear()
                try:
                    async with asyncio.timeout(self._patience()):
                        page = await in_thread(self._try_read)
                except TimeoutError:
                    raise self._unanswered() from None
                yield page

    def _try_read(self) -> list[Event]:
        try:
            return self.read()
        except StoreUnavailable:
            if monotonic() >= self._deadline:
                raise TimeoutError from None
            self._pause = RECONNECT_SECONDS
            return []

    def _next_pause(self) -> float:
        if self.head and self._after >= self._owed:
            raise TimeoutError(
                f"job {self._id} is still {self.head.state} after {self._timeout:g} s:"
                f" go on with after={self._after}"
            )
        return max(0.0, min(self._pause, self._deadline - monotonic()))

    def _patience(self) -> float | None:
        left = max(0.0, self._deadline - monotonic())
        return None if self._timeout is None else left + READ_SECONDS

    def _unanswered(self) -> TimeoutError:
        return TimeoutError(
            f"the store did not say in {self._timeout:g} s whether job {self._id} has ended"
        )
