"""The thread that talks to the store, so that no task and no publish ever waits for it."""

import logging
import multiprocessing.util
import os
import threading
import time
from collections import deque
from typing import Protocol

from sooner.errors import StoreError, StoreUnavailable
from sooner.integrations.celery.knowledge import Knowledge
from sooner.integrations.celery.settings import Settings
from sooner.store import open_database
from sooner.store.recorded import Recorded
from sooner.store.sightings import Sighting

log = logging.getLogger("sooner.celery")

MAX_WAITING = 50_000  # sightings held for a store that is away
BATCH = 2000
BEAT = 0.5  # seconds between turns
THRIFT = 5  # a store that has grown slow is left alone for this many times as long as it took
MAX_REST = 5.0
PAUSE = 0.05  # between turns that have more to do, or that met a lock
LOCK_PATIENCE = 0.1  # a fork waits for a statement on SQLite, so none may wait long
QUIET_SECONDS = 3.0  # a store that is busy or away for less than this is no news
EXIT_PATIENCE = 2.0  # how long an exit waits for each batch to be written
PRUNE_SECONDS = 60.0


class Duty(Protocol):
    def __call__(self, recorded: Recorded, knowledge: Knowledge, *, last: bool) -> None: ...


class Sidecar:
    """Starts with the first sighting in each process. A forked child starts afresh."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        settings.database.patience = LOCK_PATIENCE
        self._warned: set[str] = set()
        self._trying_since: float | None = None  # when the first turn without success began
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # A pool waits for a child to exit before it replaces it, so in an outage none may linger.
        since, self._trying_since = self._trying_since, None
        away = since is not None and time.monotonic() - since > QUIET_SECONDS
        self._patience = PAUSE if away else EXIT_PATIENCE
        self.knowledge = Knowledge()
        self.duty: Duty | None = None  # a worker's own part of each turn
        self._waiting: deque[Sighting] = deque()
        self._batch: list[Sighting] = []
        self._written = self._dropped = 0
        self._recorded: Recorded | None = None
        self._prune_at = 0.0
        self._pruning = False
        self._trouble: tuple[float, str] | None = None  # since when, and its latest cause
        self._failing = False  # the trouble has lasted, and was logged
        self._unstarted = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def note(self, seen: Sighting) -> None:
        # The newest go: the oldest hold the ends of jobs that the store believes to be running.
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(seen)
        else:
            self._dropped += 1
        self.start()

    def warn_once(self, topic: str, message: str, *, trace: bool = False) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("Sooner: %s", message, exc_info=trace)

    def start(self) -> None:
        if self._thread is None and self._unstarted.acquire(blocking=False):
            thread = threading.Thread(target=self._run, name="sooner-celery", daemon=True)
            thread.start()
            self._thread = thread
            # Unlike atexit, this also runs in a child of multiprocessing.
            multiprocessing.util.Finalize(None, self.stop, exitpriority=0)

    def stop(self) -> None:
        """Write what is left, for as long as that makes progress."""
        thread, written = self._thread, -1
        if thread is None or self._stopping.is_set():
            return
        self._stopping.set()
        while thread.is_alive() and written < self._written:
            written = self._written
            thread.join(self._patience)
        if lost := len(self._batch) + len(self._waiting) + self._dropped:
            cause = self._trouble[1] if self._trouble else "the store did not answer"
            log.warning("Sooner: %d event(s) went unrecorded: %s", lost, cause)

    def _run(self) -> None:
        pid, rest = os.getpid(), 0.0
        while True:
            last = self._stopping.wait(rest)
            if os.getpid() != pid:  # under gevent this is a greenlet, which survives a fork
                return
            began = time.monotonic()
            if self._try_turn(last):
                rest = min(max(BEAT, THRIFT * (time.monotonic() - began)), MAX_REST)
                rest = PAUSE if self._pruning or len(self._waiting) >= BATCH else rest
            elif self._failing:
                rest = MAX_REST / 2
            else:
                time.sleep(PAUSE)
                rest, last = 0.0, False
            if last:
                return

    def _try_turn(self, last: bool) -> bool:
        self._trying_since = self._trying_since or time.monotonic()
        try:
            self._turn(last)
        except Exception as error:
            self._fail(error)
            return False
        if self._failing or self._dropped:
            log.warning("Sooner: recording again; %d event(s) were dropped", self._dropped)
        self._trouble, self._failing, self._dropped = None, False, 0
        self._trying_since, self._patience = None, EXIT_PATIENCE
        return True

    def _fail(self, error: Exception) -> None:
        now = time.monotonic()
        self._trouble = (self._trouble[0] if self._trouble else now, str(error))
        if isinstance(error, StoreUnavailable):
            if now - self._trouble[0] < QUIET_SECONDS:
                return
        elif self._recorded:
            self._dropped += len(self._batch)  # it may be the cause, and would fail again
            self._batch = []
        if not self._failing:
            message = "Sooner: cannot record tasks, which run as usual: %s"
            log.warning(message, error, exc_info=not isinstance(error, StoreError))
        self._failing = True

    def _turn(self, last: bool) -> None:
        recorded = self._recorded = self._recorded or Recorded(
            open_database(self._settings.database)
        )
        self._write(recorded)
        while last and self._waiting:
            self._write(recorded)
        self.knowledge.share(recorded)
        if self.duty:
            self.duty(recorded, self.knowledge, last=last)
        if not last:
            self._prune(recorded)

    def _write(self, recorded: Recorded) -> None:
        while self._waiting and len(self._batch) < BATCH:
            self._batch.append(self._waiting.popleft())
        if batch := self._batch:
            recorded.record(batch)
            self._batch, self._written = [], self._written + len(batch)
            self.knowledge.learn(batch)

    def _prune(self, recorded: Recorded) -> None:
        retention = self._settings.retention
        every = min(PRUNE_SECONDS, retention.seconds / 2)
        if not self._pruning and time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + every
            self._pruning = recorded.take_turn("prune", every / 2)
        if self._pruning:
            self._pruning = recorded.prune(retention)
