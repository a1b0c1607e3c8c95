"""One measurement's surroundings: an empty store, a worker's processes and its jobs' stamps."""

import os
import secrets
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import psycopg

from benchmarks.harness.distant import distant
from tests.brokers import Redis
from tests.servers import Postgres

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 30.0  # seconds in which no job runs, before a trial counts as stalled


class Failed(Exception):
    """A trial gave no figure."""


class Servers(ExitStack):
    """Hands out empty stores, and starts PostgreSQL when it is first needed."""

    def __init__(self, *, far: bool = False) -> None:
        super().__init__()
        self._far = far
        self._postgres = ""  # its URL
        self._starting = threading.Lock()

    @contextmanager
    def store(self, engine: str, folder: Path) -> Iterator[str]:
        if engine == "sqlite":
            yield str(folder / "jobs.db")
        elif engine == "redis":
            with Redis() as redis:
                yield redis.url
        else:
            with self._starting:
                self._postgres = self._postgres or self._start_postgres()
            name, url = f"trial_{secrets.token_hex(4)}", self._postgres
            with psycopg.connect(url, autocommit=True) as admin:
                admin.execute(f"CREATE DATABASE {name}")
                yield f"{url.rpartition('/')[0]}/{name}"
                # This also makes a checkpoint, so that no trial pays for the last one's writes.
                admin.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def _start_postgres(self) -> str:
        server = self.enter_context(Postgres())
        return self.enter_context(distant(server.url, server.port)) if self._far else server.url


class Trial(ExitStack):
    def __init__(
        self, servers: Servers, engine: str, jobs: int, python: Path = Path(sys.executable)
    ) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="sooner-trial-")))
        self.url = self.enter_context(servers.store(engine, self.folder))
        self.engine, self.python = engine, python
        self.stamps = np.memmap(self.folder / "stamps", np.float64, "w+", shape=jobs)
        self.stamps[:] = 0  # now, so that no job waits for the file system to find a block
        self.stamps.flush()
        self.env = os.environ | {
            "BENCHMARK_URL": self.url,
            "BENCHMARK_STAMPS": str(self.folder / "stamps"),
            "SOONER_URL": self.url,
            "PYTHONPATH": str(ROOT),
        }
        self._log = self.enter_context((self.folder / "log").open("ab"))
        self._started: list[subprocess.Popen[bytes]] = []
        self._workers: list[psutil.Process] = []

    def spawn(self, arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
        """Run Python with these arguments, until the trial ends."""
        process = subprocess.Popen(
            [self.python, *shlex.split(arguments)],
            cwd=self.folder,
            env=self.env,
            start_new_session=True,
            **{"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log, **options},
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def start_worker(self, arguments: str) -> None:
        process = self.spawn(arguments)
        self._started.append(process)
        self._workers.append(psutil.Process(process.pid))
        self.callback(kill_tree, self._workers[-1])

    def tree(self) -> list[psutil.Process]:
        return [p for worker in self._workers for p in (worker, *worker.children(recursive=True))]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:4]) for process in self.tree())

    def memory(self) -> float:
        """The workers' resident megabytes. A page that processes share counts for each.

        The stamps are left out: they are the benchmark's, and grow by 8 bytes a job.
        """
        maps = (each for process in self.tree() for each in process.memory_maps())
        return sum(each.rss for each in maps if each.path != str(self.stamps.filename)) / 1e6

    def wait(self, done: Callable[[], object], every: float = 0.005) -> None:
        ran, deadline = 0, time.monotonic() + PATIENCE
        while not done():
            if any(process.poll() is not None for process in self._started):
                raise self.failure("a worker ended")
            if time.monotonic() > deadline:
                if ran == (ran := int(np.count_nonzero(self.stamps))):
                    raise self.failure(f"stalled after {ran:,} jobs")
                deadline += PATIENCE
            time.sleep(every)

    def wait_for_job(self, number: int) -> float:
        self.wait(lambda: self.stamps[number])
        return float(self.stamps[number])

    def wait_for_all(self, start: int = 0, stop: int | None = None) -> None:
        """Watch one job at a time, the last that has not run, so that watching costs nothing."""
        while (missing := np.flatnonzero(self.stamps[start:stop] == 0)).size:
            self.wait_for_job(start + missing[-1])

    def drain(self, unsettled: Callable[[], int], start: int = 0) -> float:
        """Jobs a second, from the first one's start until the store has recorded every end."""
        self.wait_for_all(start)
        self.wait(lambda: not unsettled(), every=0.002)
        ended, stamps = time.monotonic(), self.stamps[start:]
        return len(stamps) / (ended - float(stamps.min()))

    def gap(self) -> float:
        """The median milliseconds from one `span` job's last line to the next one's first."""
        self.wait_for_all()
        ordered = np.sort(self.stamps).reshape(-1, 2)
        if not np.array_equal(ordered[:, 0], np.sort(self.stamps[::2])):
            raise self.failure("two jobs ran at once")
        return 1000 * float(np.median(ordered[1:, 0] - ordered[:-1, 1]))

    def failure(self, cause: str) -> Failed:
        log = (self.folder / "log").read_text(errors="replace")
        return Failed(f"{cause}; the log ends:\n{log[-3000:]}")


def kill_tree(root: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
