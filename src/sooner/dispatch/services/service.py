"""The one loop that runs a process's background work, and handles its errors.

A service only says what one round of its work is. Each runs the loop on a thread of its own, since
any round may block, on a user's hook or on a row lock, and must hold up no claim and no other
service.
"""

import logging
import math
import threading
from abc import ABC, abstractmethod
from time import monotonic

from sooner.errors import SoonerError, StoreFull, StoreUnavailable

log = logging.getLogger("sooner")


class Service(threading.Thread, ABC):
    def __init__(self, name: str, problem: str, retry_seconds: float) -> None:
        """When a round raises, `problem` is logged, and the next comes in `retry_seconds`."""
        super().__init__(name=f"sooner-{name}", daemon=True)
        self._problem = problem
        self._retry_seconds = retry_seconds
        self._woken = threading.Event()
        self._stopping = threading.Event()
        self._last_error = ""
        self.looped_at = math.inf  # when the round under way began, on the monotonic clock

    @abstractmethod
    def work(self) -> float:
        """Do one round, and return the seconds until the next."""

    def finish(self) -> None:
        """Tidy up after the last round."""

    def wake(self) -> None:
        """Begin the next round now. Any thread may call this."""
        self._woken.set()

    def close(self, seconds: float | None = None) -> None:
        """Begin no more rounds, and wait for the service to finish, or for so many seconds."""
        self._stopping.set()
        self.wake()
        if self.is_alive():
            self.join(seconds)

    def run(self) -> None:
        while not self._stopping.is_set():
            self.looped_at = monotonic()
            try:
                rest, self._last_error = self.work(), ""
            except BaseException as error:  # a user's hook may raise anything, even SystemExit
                rest = self._retry_seconds
                self._log(error)
            self.looped_at = math.inf
            self._woken.wait(rest)
            self._woken.clear()
        try:
            self.finish()
        except Exception as error:
            self._log(error)

    def _log(self, error: BaseException) -> None:
        """Log an error unless it repeats the last. The dispatch thread logs outages itself."""
        outage = isinstance(error, StoreUnavailable) and not isinstance(error, StoreFull)
        ours = isinstance(error, SoonerError)
        cause = str(error) if ours else type(error).__name__
        if not outage and cause != self._last_error:
            log.error("%s: %s", self._problem, cause, exc_info=None if ours else error)
        self._last_error = cause
