"""Tasks that stand in for a trace's jobs: each only takes the time that it is told to."""

import hashlib
import threading
import time
from typing import NamedTuple

from sooner.app import App
from sooner.task import Task

_BLOCK = bytes(32 << 10)
_MOST_OWED = 0.001  # seconds: a longer overrun is the machine's doing, and should show
_thread = threading.local()


def sleep(seconds: float, size: float | None) -> None:
    """A timer always fires a little late, so each sleep makes up for the one before."""
    due = time.monotonic() + seconds - getattr(_thread, "owed", 0.0)
    time.sleep(max(0.0, due - time.monotonic()))
    _thread.owed = min(time.monotonic() - due, _MOST_OWED)


def burn(seconds: float, size: float | None) -> None:
    """Use so much CPU time. Hashing lets go of the GIL, so threads compete for the cores."""
    due = time.thread_time() + seconds
    while time.thread_time() < due:
        hashlib.sha256(_BLOCK)


class StandIns(NamedTuple):
    app: App
    sleep: Task[[float, float | None], None]
    burn: Task[[float, float | None], None]


def stand_ins(url: str) -> StandIns:
    app = App(url, keep_jobs=2**31 - 1)  # the history is the result
    task = app.task(retries=0, size=lambda seconds, size: size)
    return StandIns(app, task(sleep), task(burn))
