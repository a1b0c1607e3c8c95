"""What stands in for a subscription where notifications cannot arrive: a short poll."""

import os
import time
from collections.abc import Callable

from sooner.errors import StoreUnavailable
from sooner.store.engines.notifications import Listener

POLL_SECONDS = 0.1
RETRY_SECONDS = 30.0


class PollingListener(Listener):
    """Receives nothing. Once `can_subscribe` holds, a read fails, so its owner resubscribes."""

    poll_seconds = POLL_SECONDS

    def __init__(self, can_subscribe: Callable[[], bool] = lambda: False) -> None:
        self._can_subscribe = can_subscribe
        self._retry_at = time.monotonic() + RETRY_SECONDS
        self._pipe = os.pipe()

    def fileno(self) -> int:
        return self._pipe[0]

    def _receive(self) -> bytes:
        if time.monotonic() > self._retry_at:
            self._retry_at = time.monotonic() + RETRY_SECONDS
            if self._can_subscribe():
                raise StoreUnavailable("reconnecting to the store, whose notifications work again")
        return b""

    def close(self) -> None:
        for fd in self._pipe:
            os.close(fd)
