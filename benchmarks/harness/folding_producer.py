"""A producer that enqueues coalesced jobs one at a time, from when the file `go` exists."""

import sys
import time
from pathlib import Path

from benchmarks.harness import stamps
from benchmarks.harness.apps import mark

KEYS = 100

if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    mark.using(coalesce="warm-up").enqueue(-1)
    Path(f"ready-{first}").touch()
    while not Path("go").exists():
        time.sleep(0.001)
    for number in range(first, first + count):
        mark.using(coalesce=str(number * 37 % KEYS)).enqueue(-1)
        stamps.mark(number)
