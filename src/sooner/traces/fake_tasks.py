"""Fake tasks for a replay: each sleeps, or burns CPU, for the time in its arguments."""

import hashlib
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from sooner.client.app import App
from sooner.client.task import Enqueuer, Task

MOST_TASKS = 1000  # one for each key; any further keys become labels of one last task
_BLOCK = bytes(32 << 10)
_MOST_OWED = 0.001  # seconds of oversleep that later sleeps make up for; more must show
_thread = threading.local()


def fake_task(seconds: float, size: float | None, cpu: bool) -> None:
    (_burn if cpu else _sleep)(seconds)


def _sleep(seconds: float) -> None:
    """A timer always fires a little late, so each sleep makes up for the one before."""
    due = time.monotonic() + seconds - getattr(_thread, "owed", 0.0)
    time.sleep(max(0.0, due - time.monotonic()))
    _thread.owed = min(time.monotonic() - due, _MOST_OWED)


def _burn(seconds: float) -> None:
    """Use so much CPU time. Hashing lets go of the GIL, so threads compete for the cores."""
    due = time.thread_time() + seconds
    while time.thread_time() < due:
        hashlib.sha256(_BLOCK)


class FakeTasks(NamedTuple):
    app: App
    tasks: Sequence[Task[[float, float | None, bool], None]]

    def line(self, key_id: int, priority: int) -> Enqueuer[[float, float | None, bool], None]:
        if key_id < MOST_TASKS:
            return self.tasks[key_id].using(priority=priority)
        return self.tasks[MOST_TASKS].using(priority=priority, label=str(key_id))


def fake_tasks(url: str, keys: int) -> FakeTasks:
    """Tasks are named by number, since a trace's key may not be a valid name."""
    app = App(url, keep_jobs=2**31 - 1)  # results are read from the history
    tasks = [
        app.task(name=f"key{number}", retries=0, size=lambda seconds, size, cpu: size)(fake_task)
        for number in range(min(keys, MOST_TASKS + 1))
    ]
    return FakeTasks(app, tasks)
