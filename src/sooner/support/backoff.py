"""Pauses that double while something keeps failing."""

import time


class Backoff:
    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self.failures = 0  # This counts failures in a row.
        self.until = 0.0  # When to try again, on the monotonic clock.

    @property
    def waiting(self) -> bool:
        return time.monotonic() < self.until

    def failed(self) -> None:
        self.until = time.monotonic() + doubled(self._first, self.failures, self._longest)
        self.failures += 1

    def reset(self) -> None:
        self.failures, self.until = 0, 0.0


def doubled(first: float, times: int, longest: float) -> float:
    return min(first * 2.0 ** min(times, 64), longest)
