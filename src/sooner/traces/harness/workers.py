"""What a replay runs on: a temporary store and real workers, all removed afterwards."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from sooner.client.app import App
from sooner.errors import SoonerError
from sooner.scheduling.policies import Settings
from sooner.store import create_temporary
from sooner.store.temporary import temporary_schema
from sooner.traces.harness.fake_tasks import fake_app

_START_SECONDS = 120.0


class Harness(NamedTuple):
    app: App
    folder: Path
    workers: list[subprocess.Popen[bytes]]

    def started(self) -> int:
        """Count the child processes that have started. Each worker starts one, unless it dies."""
        return len(list(self.folder.glob("ready-*")))

    def check(self) -> None:
        replaced = self.started() > len(self.workers)
        if replaced or any(worker.poll() is not None for worker in self.workers):
            raise self.failure("a worker of the replay stopped")

    def failure(self, what: str) -> SoonerError:
        log = (self.folder / "workers.log").read_text("utf-8", "replace").splitlines()
        return SoonerError("\n".join([f"{what}. The workers' log ends:", *log[-10:]]))


@contextmanager
def harness(
    slots: list[int], keys: int, settings: Settings, server: str | None, auto: bool
) -> Iterator[Harness]:
    """Start a worker for each of `slots`, on a SQLite file or else on a PostgreSQL `server`."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="sooner-replay-")))
        url = str(folder / "replay.db")
        if server:
            url = stack.enter_context(temporary_schema(server, "sooner_replay"))
        app = stack.enter_context(closing(fake_app(url, keys, auto)))
        create_temporary(url)
        # The URL may hold a password, so it goes in the environment, which `ps` does not show.
        env = {"SOONER_URL": url, "SOONER_REPLAY_KEYS": f"{keys} {auto:d}"}
        workers = [stack.enter_context(_worker(env, count, settings, folder)) for count in slots]
        ready, deadline = Harness(app, folder, workers), time.monotonic() + _START_SECONDS
        while ready.started() < len(workers):
            ready.check()
            if time.monotonic() > deadline:
                raise ready.failure(f"the replay's workers did not start in {_START_SECONDS:g} s")
            time.sleep(0.02)
        yield ready


@contextmanager
def _worker(
    env: dict[str, str], slots: int, settings: Settings, folder: Path
) -> Iterator[subprocess.Popen[bytes]]:
    options = {
        "slots": slots,
        "policy": settings.policy,
        "lane-share": settings.lane_share,
        "weights": ":".join(map(str, settings.weights)),
        "aging": settings.aging_seconds,
    }
    command = [sys.executable, "-m", "sooner", "worker", "sooner.traces.harness.app:app"]
    command += [f"--{name}={value}" for name, value in options.items()]
    with (folder / "workers.log").open("ab") as log:
        worker = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **env},
            stdin=subprocess.PIPE,  # The worker exits when this pipe closes.
            stdout=log,
            stderr=log,
        )
    with worker:
        try:
            yield worker
        finally:
            _kill(worker)


def _kill(worker: subprocess.Popen[bytes]) -> None:
    """Kill a worker and its children. Their jobs need not finish, as the store is to be deleted."""
    children = psutil.Process(worker.pid).children(recursive=True) if worker.poll() is None else []
    worker.kill()
    worker.wait()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
