"""The thread that talks to the store, so that no task and no publish ever waits for it."""

import logging
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable, Iterator

import msgspec

from sooner.core.records import Retention
from sooner.errors import StoreError, StoreUnavailable
from sooner.integrations.celery.routing import TRUSTED_SECONDS, Favoured, Router
from sooner.integrations.celery.stamp import Headers, Stamp
from sooner.scheduling.estimator import Estimator
from sooner.store import Store, open_database
from sooner.store.celery import records, traffic, upkeep
from sooner.store.celery.events import TaskDelivery, TaskEvent
from sooner.store.engines.database import Database

log = logging.getLogger("sooner.celery")

MAX_WAITING = 50_000  # So many events are kept in memory while the store is away.
BATCH = 2000
BEAT = 0.5  # The usual sleep between two passes (turns) of the thread's loop, in seconds.
REST_FACTOR = 5  # After a slow turn, the thread rests for this many times as long as it took.
MAX_REST = 5.0
PAUSE = 0.05  # The rest after a turn that left work undone, or that found the store locked.
LOCK_PATIENCE = 0.1  # A fork waits for any statement on SQLite, so none may wait long for a lock.
QUIET_SECONDS = 3.0  # An outage shorter than this is not logged.
EXIT_PATIENCE = 2.0  # A process that exits waits this long for each batch to be written.
PRUNE_SECONDS = 60.0


class Sidecar:
    """The thread starts with a process's first event. A forked child starts one of its own."""

    def __init__(self, database: Database, retention: Retention, keep_arguments: bool) -> None:
        self.database, self.keep_arguments = database, keep_arguments
        database.patience = LOCK_PATIENCE
        self._retention = retention
        self._warned: set[str] = set()
        self._trying_since: float | None = None  # When the first turn since a success began.
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # Celery's pool replaces a child only after it exits. So a child forked while the store is
        # down waits only briefly at exit for its events to be written.
        self._patience = PAUSE if self._in_outage() else EXIT_PATIENCE
        self._trying_since = None
        self.router = Router()
        # Set in a worker's main process, and called on each pass with (store, is the last pass).
        self.heartbeat: Callable[[Store, bool], None] | None = None
        self._estimator = Estimator()
        self._waiting: list[TaskEvent] = []
        self._dropped = 0
        self._store: Store | None = None
        self._prune_at = 0.0
        self._cleaning: Iterator[None] | None = None
        self._failure = ""  # The error that was logged, until the store works again.
        self._unstarted = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def note(
        self, stamp: Stamp, task: str, headers: Headers, run: TaskDelivery | None = None
    ) -> None:
        """Buffer an event for the store: a message's `run`, or without one, that it was sent."""
        run = run or TaskDelivery(stamp.ready_at)
        # When the buffer is full the newest events are dropped, because the oldest ones end jobs
        # that the store believes to be running.
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(stamp.event(task, headers, run, self.keep_arguments))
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
        thread, left = self._thread, MAX_WAITING + BATCH
        if thread is None or self._stopping.is_set():
            return
        self._stopping.set()
        while thread.is_alive() and len(self._waiting) < left:
            left = len(self._waiting)
            thread.join(self._patience)
        if lost := len(self._waiting) + self._dropped:
            cause = self._failure or "the store is locked or does not answer"
            log.warning("Sooner: %d event(s) went unrecorded: %s", lost, cause)

    def _in_outage(self) -> bool:
        since = self._trying_since
        return since is not None and time.monotonic() - since >= QUIET_SECONDS

    def _run(self) -> None:
        pid, rest, last = os.getpid(), 0.0, False
        while not last:
            last = self._stopping.wait(rest)
            if os.getpid() != pid:  # Under gevent this is a greenlet, which survives a fork.
                return
            began = time.monotonic()
            self._trying_since = self._trying_since or began
            try:
                self._turn(last)
            except Exception as error:
                if isinstance(error, StoreUnavailable) and not self._in_outage():
                    time.sleep(PAUSE)  # Retry a lock or a brief outage, even when stopping.
                    rest, last = 0.0, False
                    continue
                if not self._failure:
                    message = "Sooner: cannot record tasks, which run as usual: %s"
                    log.warning(message, error, exc_info=not isinstance(error, StoreError))
                self._failure, rest = str(error) or repr(error), MAX_REST / 2
            else:
                if self._failure or self._dropped:
                    log.warning("Sooner: recording again; %d event(s) were dropped", self._dropped)
                self._failure, self._dropped = "", 0
                self._trying_since, self._patience = None, EXIT_PATIENCE
                rest = min(max(BEAT, REST_FACTOR * (time.monotonic() - began)), MAX_REST)
                rest = PAUSE if self._cleaning or len(self._waiting) >= BATCH else rest

    def _turn(self, last: bool) -> None:
        store = self._store = self._store or open_database(self.database)
        self._write(store)
        while last and self._waiting:
            self._write(store)
        if self.heartbeat:
            self.heartbeat(store, last)
        if self.router.in_use:
            saved = traffic.load(store.db, "favoured", TRUSTED_SECONDS) or "[]"
            self.router.follow(msgspec.json.decode(saved, type=list[Favoured]), time.monotonic())
        if not last:
            self._clean(store)

    def _write(self, store: Store) -> None:
        """Write the oldest buffered events and run times. If the store is down, keep them."""
        if not (batch := self._waiting[:BATCH]):
            return
        try:
            records.record(store.db, batch)
            self._learn(store, batch)
        except StoreUnavailable:
            raise
        except Exception:  # The batch may be the cause, and would then fail again.
            self._dropped += len(batch)
            del self._waiting[: len(batch)]
            raise
        del self._waiting[: len(batch)]

    def _learn(self, store: Store, batch: list[TaskEvent]) -> None:
        for event in batch:
            if (run := event.delivery).started_at and run.finished_at:
                seconds = run.finished_at - run.started_at
                if run.ending == "succeeded":
                    self._estimator.learn(event.kind, [seconds])
                elif run.ending == "timeout" or self._estimator.known(event.kind):
                    self._estimator.learn_bound(event.kind, seconds)
        if samples := self._estimator.unshared():
            store.estimates.save(samples)

    def _clean(self, store: Store) -> None:
        """Delete one batch of old records. Processes take turns to prune, about once a minute."""
        every = min(PRUNE_SECONDS, self._retention.seconds / 2)
        if not self._cleaning and time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + every
            if traffic.take_turn(store.db, "prune", every / 2):
                self._cleaning = upkeep.clean(store.db, self._retention)
        if self._cleaning and next(self._cleaning, "done"):
            self._cleaning = None
