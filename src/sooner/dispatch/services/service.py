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
        """If `work()` raises, `problem` is logged, and it is called again in `retry_seconds`."""
        super().__init__(name=f"sooner-{name}", daemon=True)
        self._problem = problem
        self._retry_seconds = retry_seconds
        self._woken = threading.Event()
        self._stopping = threading.Event()
        self._last_error = ""
        self.looped_at = math.inf  # the monotonic time when the current `work()` call began

    @abstractmethod
    def work(self) -> float:
        """Do one round of background work, and return the seconds to wait before the next."""

    def finish(self) -> None:
        """Tidy up after the last round."""

    def wake(self) -> None:
        """Make the service's thread call `work()` now, without its usual wait. Thread-safe."""
        self._woken.set()

    def close(self, seconds: float | None = None) -> None:
        """Tell the service's thread to stop, and wait for it, for at most `seconds` if given."""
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
        """Log an error, except a repeat of the last, or a store outage (logged elsewhere)."""
        outage = isinstance(error, StoreUnavailable) and not isinstance(error, StoreFull)
        ours = isinstance(error, SoonerError)
        cause = str(error) if ours else type(error).__name__
        if not outage and cause != self._last_error:
            log.error("%s: %s", self._problem, cause, exc_info=None if ours else error)
        self._last_error = cause
