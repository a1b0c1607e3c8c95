"""An answer that the broker's thread gives to a request on an event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class Reply(Generic[T]):
    """A result that comes when nobody waits for it any more goes to `unheard`, on any thread."""

    def __init__(self, unheard: Callable[[T], None] = lambda _: None) -> None:
        self._loop = asyncio.get_running_loop()
        self._unheard = unheard
        self.future: asyncio.Future[T] = self._loop.create_future()

    def set_result(self, result: T) -> None:
        try:
            self._loop.call_soon_threadsafe(self._resolve, result)
        except RuntimeError:  # the loop has closed
            self._unheard(result)

    def set_exception(self, error: Exception) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._fail, error)

    def _resolve(self, result: T) -> None:
        if self.future.done():
            self._unheard(result)
        else:
            self.future.set_result(result)

    def _fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)
