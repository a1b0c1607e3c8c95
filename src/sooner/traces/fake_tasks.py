"""The app that a replay's workers load. Each task sleeps, or burns CPU, for the time it is told."""

import hashlib
import os
import stat
import threading
import time
from typing import Any

from sooner.client.app import App
from sooner.client.task import Enqueuer
from sooner.scheduling.auto.arguments import parse

MOST_TASKS = 1000  # Each key of a trace is a task. Further keys become labels of one last task.
TASKS_VARIABLE = "SOONER_REPLAY_TASKS"  # A replay passes `keys` and `auto` to its workers in this.
STARTED = b"A process of the replay has started.\n"
# Under size="auto" the learner must not see a job's run time. So that is passed under a key which
# the learner skips, as text of a fixed length.
_SECONDS = "#seconds"
_BLOCK = bytes(32 << 10)
_MOST_OWED = 0.001  # A sleep ends a little late, so the next is cut by up to this many seconds.
_thread = threading.local()


def fake_task(seconds: float, size: float | None, cpu: bool) -> None:
    if cpu:
        due = time.thread_time() + seconds
        while time.thread_time() < due:
            hashlib.sha256(_BLOCK)  # Hashing releases the GIL, so threads compete for the cores.
    else:
        due = time.monotonic() + seconds - getattr(_thread, "owed", 0.0)
        time.sleep(max(0.0, due - time.monotonic()))
        _thread.owed = min(time.monotonic() - due, _MOST_OWED)


def fake_auto_task(args: dict[str, Any], hidden: dict[str, str], cpu: bool) -> None:
    fake_task(float(hidden[_SECONDS]), None, cpu)


def enqueuer(app: App, key_id: int, auto: bool, **options: Any) -> Enqueuer[..., None]:
    task = app.tasks[f"{'auto' if auto else 'key'}{min(key_id, MOST_TASKS)}"].using(**options)
    return task if key_id < MOST_TASKS else task.using(label=str(key_id))


def fake_call(seconds: float, size: float | None, args: str, cpu: bool) -> tuple[Any, ...]:
    return (parse(args), {_SECONDS: f"{seconds:.9e}"}, cpu) if args else (seconds, size, cpu)


def fake_app(url: str, keys: int, auto: bool) -> App:
    """Make an app with a fake task per job type (key), numbered since a key may be a bad name."""
    app = App(url, keep_jobs=2**31 - 1)  # Nothing is pruned, as the results are read back.
    for number in range(min(keys, MOST_TASKS + 1)):
        app.task(name=f"key{number}", retries=0, size=lambda seconds, size, cpu: size)(fake_task)
        if auto:
            app.task(name=f"auto{number}", retries=0, size="auto")(fake_auto_task)
    return app


def _exit_with_the_replay() -> None:
    """Exit once stdin, a pipe from the parent, closes, as it does even if the parent is killed."""
    os.read(0, 1)
    os._exit(1)


if TASKS_VARIABLE in os.environ:
    _keys, _auto = map(int, os.environ[TASKS_VARIABLE].split())
    app = fake_app(os.environ["SOONER_URL"], _keys, bool(_auto))
    app.on_startup(lambda: os.write(2, STARTED))
    if stat.S_ISFIFO(os.fstat(0).st_mode):  # Only a worker's main process has the replay's pipe.
        threading.Thread(target=_exit_with_the_replay, daemon=True).start()
