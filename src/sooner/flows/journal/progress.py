"""A job's progress: a report is only noted, and a thread stores the latest now and then."""

import threading
from collections.abc import Callable
from contextlib import suppress
from numbers import Real

from sooner.core.records import Progress
from sooner.errors import InvalidInput, StoreError

SAVE_SECONDS = 0.25
MAX_MESSAGE = 1000  # characters; the rest is cut off


class Reporter:
    def __init__(self, save: Callable[[Progress], None]) -> None:
        self._save = save
        self._latest: tuple[float, str] | None = None
        self._saved: tuple[float, str] | None = None
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    @property
    def started(self) -> bool:
        return self._thread is not None

    def report(self, fraction: float, message: str) -> None:
        if not ((type(fraction) is float or isinstance(fraction, Real)) and 0 <= fraction <= 1):
            raise InvalidInput(f"progress must be a fraction from 0 to 1, got {fraction!r:.60}")
        if not isinstance(message, str):
            raise InvalidInput(f"a progress message must be a str, got {type(message).__name__}")
        self._latest = fraction, message
        if self._thread is None and self._starting.acquire(blocking=False):
            thread = threading.Thread(target=self._run, name="sooner-progress", daemon=True)
            thread.start()
            self._thread = thread

    def close(self) -> None:
        """Return once the last report is stored."""
        self._closed.set()
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        self._flush()
        while not self._closed.wait(SAVE_SECONDS):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        if (latest := self._latest) and latest != self._saved:
            text = latest[1][:MAX_MESSAGE].replace("\0", " ").encode(errors="replace").decode()
            with suppress(StoreError):  # it is tried again, and is no reason to fail a job
                self._save(Progress(float(latest[0]), text))
                self._saved = latest
