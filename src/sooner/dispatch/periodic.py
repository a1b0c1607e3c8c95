"""Work that is done at intervals, and less often if it grows slow."""

import time
from collections.abc import Callable
from typing import TypeVar

REST_FACTOR = 20  # slow work rests for this many times as long as it took
MAX_REST = 10.0

T = TypeVar("T")


class Periodic:
    def __init__(self) -> None:
        self._earliest = 0.0  # `hasten` brings the work no further forward than this
        self._last_took = 0.0
        self.at = 0.0  # when the work is next due, on the monotonic clock

    def hasten(self) -> None:
        self.at = min(self.at, self._earliest)

    def run_if_due(self, work: Callable[[], T], every: float) -> T | None:
        if (start := time.monotonic()) < self.at:
            return None
        result = work()
        seconds = time.monotonic() - start
        took, self._last_took = min(seconds, self._last_took), seconds  # one slow run is ignored
        self._earliest = start + min(3 * took, MAX_REST)
        self.at = start + max(every, min(REST_FACTOR * took, MAX_REST))
        return result
