"""The processes of a run, each replaced when it dies."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


class Member:
    def __init__(
        self, folder: Path, environment: dict[str, str], name: str, *arguments: object
    ) -> None:
        self.name = name
        self._log = folder / f"{name}.log"
        self._command = [sys.executable, "-m", *map(str, arguments)]
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._environment = {**os.environ, **environment, "PYTHONPATH": path}
        self.start()

    def start(self) -> None:
        with self._log.open("ab") as log:
            self._born_at = log.tell()
            self.process = subprocess.Popen(
                self._command, cwd=self._log.parent, env=self._environment, stdout=log, stderr=log
            )

    def last_words(self) -> str:
        return self._log.read_bytes()[self._born_at :].decode(errors="replace")

    def refused_outcomes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) outcome\(s\) were", self._log.read_text())))

    def family(self) -> list[psutil.Process]:
        """Itself, then its children from the oldest on."""
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                parent = psutil.Process(self.process.pid)
                return [parent, *sorted(parent.children(), key=psutil.Process.create_time)]
        return []

    def destroy(self) -> None:
        send(self.family(), signal.SIGKILL)
        self.process.wait()


def send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
