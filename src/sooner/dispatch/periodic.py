"""Work that is done at intervals, and less often if it grows slow."""

import math
import time
from collections.abc import Callable

from msgspec import Struct

REST_FACTOR = 20  # slow work rests for this many times as long as it took
MAX_REST = 10.0


class Periodic(Struct):
    work: Callable[[], object]
    every: float
    at: float = 0.0  # this and `not_before` are on the monotonic clock
    not_before: float = 0.0
    last_took: float = 0.0

    def hasten(self) -> None:
        self.at = min(self.at, self.not_before)

    def run_if_due(self) -> None:
        if (start := time.monotonic()) >= self.at:
            self.at = math.inf
            try:
                self.work()
            except BaseException:
                self.at = start
                raise
            seconds = time.monotonic() - start
            took, self.last_took = min(seconds, self.last_took), seconds  # once may be a hiccup
            self.not_before = start + min(3 * took, MAX_REST)
            rest = max(self.every, min(REST_FACTOR * took, MAX_REST))
            self.at = self.not_before if self.at < math.inf else start + rest
