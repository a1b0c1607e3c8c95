"""A wall clock that a run can step, inside its own processes only. The machine's is never set."""

import os
import time
from pathlib import Path

from tests.servers import NotInstalled

VARIABLE = "FAKETIME_TIMESTAMP_FILE"
true_time = time.time


class Clock:
    def __init__(self, file: Path) -> None:
        self._file = file
        self.environment = {VARIABLE: str(file)}
        file.touch(0o644)
        self.set(0)

    def set(self, offset: int) -> None:
        with self._file.open("r+") as file:  # in place and of one length, as it is being read
            file.write(f"{offset:+06d}\n")

    def command(self) -> list[str]:
        """What to put before a server's command, for it to follow this clock."""
        if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)):
            raise NotInstalled("libfaketime is not installed")
        options = ["FAKETIME_NO_CACHE=1", "DONT_FAKE_MONOTONIC=1", f"{VARIABLE}={self._file}"]
        return ["env", f"LD_PRELOAD={library}", *options]


def follow() -> None:
    """Have this process follow the clock of the run that started it, if one did."""
    if path := os.environ.get(VARIABLE):
        file = os.open(path, os.O_RDONLY)
        time.time = lambda: true_time() + int(os.pread(file, 6, 0))
        time.time_ns = lambda: int(time.time() * 1e9)
