"""The thread that talks to the store, so that no task and no publish ever waits for it."""

import logging
import multiprocessing.util
import os
import threading
import time
from collections import deque
from collections.abc import Iterator

from sooner.errors import StoreError, StoreUnavailable
from sooner.integrations.celery import maintenance, records
from sooner.integrations.celery.estimate_cache import EstimateCache
from sooner.integrations.celery.events import TaskEvent
from sooner.integrations.celery.heartbeat import Heartbeat
from sooner.integrations.celery.options import InstallOptions
from sooner.store import Store, open_database

log = logging.getLogger("sooner.celery")

MAX_WAITING = 50_000  # events held for a store that is away
BATCH = 2000
BEAT = 0.5  # seconds between turns
REST_FACTOR = 5  # after a slow turn, rest for this many times as long as it took
MAX_REST = 5.0
PAUSE = 0.05  # between turns that have more to do, or that met a lock
LOCK_PATIENCE = 0.1  # a fork waits for a statement on SQLite, so none may wait long
QUIET_SECONDS = 3.0  # an outage shorter than this is not logged
EXIT_PATIENCE = 2.0  # how long an exit waits for each batch to be written
PRUNE_SECONDS = 60.0


class Sidecar:
    """Starts with the first event in each process. A forked child starts afresh."""

    def __init__(self, settings: InstallOptions) -> None:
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
        self.estimates = EstimateCache()
        self.heartbeat: Heartbeat | None = None  # only in a worker's main process
        self._waiting: deque[TaskEvent] = deque()
        self._batch: list[TaskEvent] = []
        self._written = self._dropped = 0
        self._store: Store | None = None
        self._prune_at = 0.0
        self._cleaning: Iterator[None] | None = None
        self._trouble: tuple[float, str] | None = None  # since when, and its latest cause
        self._failing = False  # the trouble has lasted, and was logged
        self._unstarted = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def note(self, event: TaskEvent) -> None:
        # Drop the newest, since the oldest end jobs that the store believes to be running.
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(event)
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
                rest = min(max(BEAT, REST_FACTOR * (time.monotonic() - began)), MAX_REST)
                rest = PAUSE if self._cleaning or len(self._waiting) >= BATCH else rest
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
        elif self._store:
            self._dropped += len(self._batch)  # it may be the cause, and would fail again
            self._batch = []
        if not self._failing:
            message = "Sooner: cannot record tasks, which run as usual: %s"
            log.warning(message, error, exc_info=not isinstance(error, StoreError))
        self._failing = True

    def _turn(self, last: bool) -> None:
        store = self._store = self._store or open_database(self._settings.database)
        self._write(store)
        while last and self._waiting:
            self._write(store)
        self.estimates.sync(store)
        if self.heartbeat:
            self.heartbeat.beat(store, self.estimates, last=last)
        if not last:
            self._clean(store)

    def _write(self, store: Store) -> None:
        while self._waiting and len(self._batch) < BATCH:
            self._batch.append(self._waiting.popleft())
        if batch := self._batch:
            records.record(store.db, batch)
            self._batch, self._written = [], self._written + len(batch)
            self.estimates.learn(batch)

    def _clean(self, store: Store) -> None:
        """Take one step of the cleaning that one process does for all, about once a minute."""
        retention = self._settings.retention
        every = min(PRUNE_SECONDS, retention.seconds / 2)
        if not self._cleaning and time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + every
            if maintenance.take_turn(store.db, "prune", every / 2):
                self._cleaning = maintenance.clean(store.db, retention)
        if self._cleaning and next(self._cleaning, "done"):
            self._cleaning = None
