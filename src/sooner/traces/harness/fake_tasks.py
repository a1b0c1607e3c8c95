"""Fake tasks for a replay: each sleeps, or burns CPU, for the time in its arguments."""

import hashlib
import threading
import time
from typing import Any

from sooner.client.app import App
from sooner.client.task import Enqueuer
from sooner.scheduling.auto.arguments import parse

MOST_TASKS = 1000  # Each key is a task. Further keys become labels of one last task.
# Under size="auto" the learner must not see a job's run time. So that is passed under a key which
# the learner skips, as text of a fixed length.
_SECONDS = "#seconds"
_BLOCK = bytes(32 << 10)
_MOST_OWED = 0.001  # A later sleep makes up for at most this many seconds of oversleep.
_thread = threading.local()


def fake_task(seconds: float, size: float | None, cpu: bool) -> None:
    (_burn if cpu else _sleep)(seconds)


def fake_auto_task(args: dict[str, Any], hidden: dict[str, str], cpu: bool) -> None:
    fake_task(float(hidden[_SECONDS]), None, cpu)


def _sleep(seconds: float) -> None:
    """A timer always fires a little late, so each sleep makes up for the one before."""
    due = time.monotonic() + seconds - getattr(_thread, "owed", 0.0)
    time.sleep(max(0.0, due - time.monotonic()))
    _thread.owed = min(time.monotonic() - due, _MOST_OWED)


def _burn(seconds: float) -> None:
    """Use `seconds` of CPU time. Hashing releases the GIL, so threads compete for the cores."""
    due = time.thread_time() + seconds
    while time.thread_time() < due:
        hashlib.sha256(_BLOCK)


def enqueuer(app: App, key_id: int, auto: bool, **options: Any) -> Enqueuer[..., None]:
    task = app.tasks[f"{'auto' if auto else 'key'}{min(key_id, MOST_TASKS)}"].using(**options)
    return task if key_id < MOST_TASKS else task.using(label=str(key_id))


def fake_call(seconds: float, size: float | None, args: str, cpu: bool) -> tuple[Any, ...]:
    return (parse(args), {_SECONDS: f"{seconds:.9e}"}, cpu) if args else (seconds, size, cpu)


def fake_app(url: str, keys: int, auto: bool) -> App:
    """Make an app with a task for each key, named by number since a key may be no valid name."""
    app = App(url, keep_jobs=2**31 - 1)  # Nothing is pruned, as the results are read back.
    for number in range(min(keys, MOST_TASKS + 1)):
        app.task(name=f"key{number}", retries=0, size=lambda seconds, size, cpu: size)(fake_task)
        if auto:
            app.task(name=f"auto{number}", retries=0, size="auto")(fake_auto_task)
    return app
