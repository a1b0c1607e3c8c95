"""Job bodies that note the time in shared memory, which costs every queue the same 0.1 us.

The monotonic clock is one for all processes of a machine. Peers' environments import this
module, so it uses the standard library only.
"""

import mmap
import os
import time
from pathlib import Path

SPAN = 0.01

if path := os.environ.get("BENCHMARK_STAMPS"):
    with Path(path).open("r+b") as file:
        times = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def mark(number: int) -> None:
    times[number] = time.monotonic()


async def amark(number: int) -> None:
    times[number] = time.monotonic()


def span(number: int) -> None:
    """Stamp both the first line and the last, of a job that is too long to be prefetched."""
    times[2 * number] = time.monotonic()
    time.sleep(SPAN)
    times[2 * number + 1] = time.monotonic()


def nap(number: int, seconds: float, size: float | None) -> None:
    time.sleep(seconds)
    times[number] = time.monotonic()
