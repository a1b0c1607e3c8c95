"""The thread that talks to the store, so that no task and no publish ever waits for it."""

import logging
import multiprocessing.util
import os
import threading
import time
from collections import deque
from collections.abc import Iterator

from sooner.core.records import Retention
from sooner.errors import StoreError, StoreUnavailable
from sooner.integrations.celery.estimate_cache import EstimateCache
from sooner.integrations.celery.heartbeat import Heartbeat
from sooner.store import Store, open_database
from sooner.store.celery import records, traffic, upkeep
from sooner.store.celery.events import TaskEvent
from sooner.store.engines.database import Database

log = logging.getLogger("sooner.celery")

MAX_WAITING = 50_000  # So many events are kept in memory while the store is away.
BATCH = 2000
BEAT = 0.5  # The usual rest between two turns, in seconds.
REST_FACTOR = 5  # After a slow turn, the thread rests for this many times as long as it took.
MAX_REST = 5.0
PAUSE = 0.05  # The rest after a turn that left work undone, or that found the store locked.
LOCK_PATIENCE = 0.1  # A fork waits for any statement on SQLite, so none may wait long for a lock.
QUIET_SECONDS = 3.0  # An outage shorter than this is not logged.
EXIT_PATIENCE = 2.0  # A process that exits waits this long for each batch to be written.
PRUNE_SECONDS = 60.0


class Sidecar:
    """The thread starts with a process's first event. A forked child starts one of its own."""

    def __init__(self, database: Database, retention: Retention) -> None:
        self.database = database
        database.patience = LOCK_PATIENCE
        self._retention = retention
        self._warned: set[str] = set()
        self._trying_since: float | None = None  # When the first turn since a success began.
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # A pool replaces a child only once it has exited, so a child that is forked during an
        # outage does not wait for the store at its exit.
        self._patience = PAUSE if self._in_outage() else EXIT_PATIENCE
        self._trying_since = None
        self.estimates = EstimateCache()
        self.heartbeat: Heartbeat | None = None  # Only a worker's main process has one.
        self._waiting: deque[TaskEvent] = deque()
        self._batch: list[TaskEvent] = []
        self._written = self._dropped = 0
        self._store: Store | None = None
        self._prune_at = 0.0
        self._cleaning: Iterator[None] | None = None
        self._cause = ""  # Why the last turn failed, if it did.
        self._failure_logged = False
        self._unstarted = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def note(self, event: TaskEvent) -> None:
        # When the buffer is full the newest events are dropped, because the oldest ones end jobs
        # that the store believes to be running.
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
        """Wait for the thread to write the remaining events, for as long as it makes progress."""
        thread, written = self._thread, -1
        if thread is None or self._stopping.is_set():
            return
        self._stopping.set()
        while thread.is_alive() and written < self._written:
            written = self._written
            thread.join(self._patience)
        if lost := len(self._batch) + len(self._waiting) + self._dropped:
            cause = self._cause or "the store did not answer"
            log.warning("Sooner: %d event(s) went unrecorded: %s", lost, cause)

    def _in_outage(self) -> bool:
        since = self._trying_since
        return since is not None and time.monotonic() - since >= QUIET_SECONDS

    def _run(self) -> None:
        pid, rest = os.getpid(), 0.0
        while True:
            last = self._stopping.wait(rest)
            if os.getpid() != pid:  # Under gevent this is a greenlet, which survives a fork.
                return
            began = time.monotonic()
            self._trying_since = self._trying_since or began
            try:
                self._turn(last)
            except Exception as error:
                self._cause = str(error)
                if isinstance(error, StoreUnavailable) and not self._in_outage():
                    time.sleep(PAUSE)  # A lock or a blip is tried again, even by a last turn.
                    rest = 0.0
                    continue
                self._failed(error)
                rest = MAX_REST / 2
            else:
                self._succeeded()
                rest = min(max(BEAT, REST_FACTOR * (time.monotonic() - began)), MAX_REST)
                rest = PAUSE if self._cleaning or len(self._waiting) >= BATCH else rest
            if last:
                return

    def _failed(self, error: Exception) -> None:
        if self._store and not isinstance(error, StoreUnavailable):
            self._dropped += len(self._batch)  # The batch may be the cause, and would fail again.
            self._batch = []
        if not self._failure_logged:
            message = "Sooner: cannot record tasks, which run as usual: %s"
            log.warning(message, error, exc_info=not isinstance(error, StoreError))
        self._failure_logged = True

    def _succeeded(self) -> None:
        if self._failure_logged or self._dropped:
            log.warning("Sooner: recording again; %d event(s) were dropped", self._dropped)
        self._cause, self._failure_logged, self._dropped = "", False, 0
        self._trying_since, self._patience = None, EXIT_PATIENCE

    def _turn(self, last: bool) -> None:
        store = self._store = self._store or open_database(self.database)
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
        """Prune one batch. About once a minute, one process does the pruning for all the others."""
        every = min(PRUNE_SECONDS, self._retention.seconds / 2)
        if not self._cleaning and time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + every
            if traffic.take_turn(store.db, "prune", every / 2):
                self._cleaning = upkeep.clean(store.db, self._retention)
        if self._cleaning and next(self._cleaning, "done"):
            self._cleaning = None
