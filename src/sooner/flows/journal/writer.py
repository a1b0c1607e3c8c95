"""Writing a run's entries and events to the store.

A step's outcome is stored before the flow sees it. Everything else is buffered until the next
write. That is soon enough, as long as each outcome is stored before any later step begins.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import ParamSpec, TypeVar

from sooner.client.producer import InsertBatch
from sooner.core.records import NewJob, Selection
from sooner.errors import StoreUnavailable
from sooner.flows.halt import OverLimit
from sooner.flows.journal.journal import Journal
from sooner.flows.run import Run
from sooner.store.engines.callers.drivers import Driver
from sooner.store.engines.callers.open_transactions import OnCommit
from sooner.store.engines.database import Session
from sooner.store.flows import joins
from sooner.store.flows.entries import Entry
from sooner.store.flows.events import EventRow
from sooner.store.flows.journal import Checkpoint
from sooner.store.flows.messages import Message
from sooner.support.backoff import doubled

P = ParamSpec("P")
T = TypeVar("T")

MAX_ENTRIES = 100_000  # for each job
MAX_BYTES = 64 << 20  # of results and exceptions, for each job


class Writer:
    """Each write blocks, and outlasts an outage of the store so that no finished work is lost."""

    def __init__(self, run: Run, journal: Journal, events: Callable[[], list[EventRow]]) -> None:
        self._producer, self._claim = run.producer, run.claim
        # A process opens its store when it first needs it, which may be during an outage.
        self._store = retrying(lambda: run.journals)
        self._adopt = partial(joins.adopt, run.claim.seq)
        self._journal = journal
        self._take_events = events
        self._writing = threading.Lock()
        self._noted: dict[Entry, None] = {}
        self._received: list[Message] = []
        self._uncommitted: set[Entry] = set()  # steps that are saved in the user's transactions
        self._last: Entry | None = None  # the latest result that this run has stored
        self._bytes: int | None = None
        self._resets_retries = False
        self.has_journal = run.claim.is_flow  # whether the store knows that the job is a flow
        self.behind = False  # whether buffered changes must be stored before another step begins

    def note(self, entry: Entry, received: Message | None = None) -> None:
        """Buffer a journal entry for the next write, which also deletes the `received` message."""
        with self._journal.lock:
            if entry.key not in self._journal.entries:
                if len(self._journal.entries) >= MAX_ENTRIES:
                    raise OverLimit(
                        f"a job may have at most {MAX_ENTRIES:,} steps, waits and timers:"
                        " make each step do more, or enqueue the rest as another job"
                    )
                self._journal.add(entry)
            if entry not in self._uncommitted:
                self._noted[entry] = None
                self.behind |= entry.finished
            if received:
                self._received.append(received)

    def reset_retries(self) -> None:
        """Have the next write give the job all its retries back."""
        with self._journal.lock:
            if self._has_failed():
                self._resets_retries = self.behind = True

    def count(self, entry: Entry) -> None:
        """Add a call's result or exception to the job's stored bytes, and raise past the limit."""
        with self._journal.lock:
            if self._bytes is None:
                others = (each for each in self._journal.entries.values() if each is not entry)
                self._bytes = sum(map(_size, others))
            self._bytes += _size(entry)
        if self._bytes > MAX_BYTES:
            raise OverLimit(
                f"{entry.name or entry.kind} would take the job's stored steps past their limit of"
                f" {MAX_BYTES >> 20} MB: return a reference to the data instead"
            )

    def flush(self, *, entries: bool = True, unless_only: Entry | None = None) -> None:
        """Store what is buffered, unless it is only an entry that the caller is about to save."""
        with self._writing:
            checkpoint = self._take() if entries else Checkpoint([], events=self._take_events())
            others = any(not unless_only or e.key != unless_only.key for e in checkpoint.entries)
            if others or checkpoint.events or checkpoint.resets_retries:
                retrying(self._store.save, self._claim, checkpoint)
                self._stored(checkpoint)

    def check_not_undone(self) -> None:
        """Raise ClaimLost if a restore of the database has undone what this run stored."""
        if self._last:
            self.note(self._last)
            self.flush()

    def save(self, entry: Entry, ended: Entry, jobs: InsertBatch, *, advances: bool) -> bool:
        """Store a step's outcome, `ended`, with the jobs that it enqueued. Then update `entry`.

        Return True if a cancel of the flow has missed those jobs, as it came before they existed.
        """
        missed = False

        def save_first(session: Session) -> bool:
            nonlocal missed
            is_new, missed = self._store.save_with_children(self._claim, checkpoint, session)
            return is_new

        if jobs.jobs:
            self.flush(unless_only=entry)  # write the others separately: an enqueue may be refused
        with self._writing:
            with self._journal.lock:
                self._noted.pop(entry, None)
                ended.position = None if ended.scope else self._journal.next_position()
            checkpoint = Checkpoint([]) if jobs.jobs else self._take()
            checkpoint.entries.append(ended)
            checkpoint.follows, checkpoint.begins = self._follows(), not self.has_journal
            checkpoint.resets_retries |= advances and self._has_failed()
            if jobs.jobs:
                retrying(self._producer.store, jobs, only_if=save_first, then=self._adopt)
            else:
                retrying(self._store.save, self._claim, checkpoint)
            self._stored(checkpoint)
            self._end(entry, ended)
        return missed

    def save_within(
        self, entry: Entry, ended: Entry, jobs: InsertBatch, driver: Driver | OnCommit
    ) -> None:
        """Store a step's outcome and new jobs in the user's transaction, to roll back with it."""
        self.flush()
        with self._journal.lock:
            self._uncommitted.add(entry)
            ended.position = None if ended.scope else self._journal.next_position()
        before = partial(self._store.save_once, self._claim, ended)
        store = partial(self._producer.store, jobs, only_if=before, then=self._adopt)
        store(driver) if isinstance(driver, Driver) else driver(store)
        self._end(entry, ended)

    def cancel_missed(self, jobs: list[NewJob]) -> None:
        """Cancel these children if the flow is cancelled, as the cancel may not have seen them."""
        if jobs and bool(retrying(self._store.cancelled, self._claim)):
            children = Selection(ids=tuple(job.id for job in jobs if not job.existed))
            retrying(self._producer.backend.store.control.cancel, children)

    def _has_failed(self) -> bool:
        return self._claim.failures + self._claim.crashes + self._claim.losses > 0

    def _follows(self) -> str | None:
        return self._last.key if self._last else None

    def _take(self) -> Checkpoint:
        events = self._take_events()
        with self._journal.lock:
            noted, received = [copy(entry) for entry in self._noted], self._received
            resets, self._resets_retries = self._resets_retries, False
            self._noted, self._received = {}, []
        begins = bool(noted) and not self.has_journal
        return Checkpoint(noted, received, events, self._follows(), begins, resets)

    def _stored(self, checkpoint: Checkpoint) -> None:
        with self._journal.lock:
            self.has_journal |= checkpoint.begins
            self.behind = self._resets_retries or any(entry.finished for entry in self._noted)
            for entry in checkpoint.entries:
                if entry.result is not None and entry.error is None:  # an error may be erased later
                    self._last = self._journal.entries.get(entry.key)

    def _end(self, entry: Entry, ended: Entry) -> None:
        with self._journal.lock:
            entry.result, entry.error, entry.position = ended.result, ended.error, ended.position
            entry.interrupted, entry.outside = ended.interrupted, ended.outside
            entry.finished_at = ended.finished_at


def retrying(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Repeat a call until the store answers. If the lease runs out, the worker stops the job."""
    failures = 0
    while True:
        with suppress(StoreUnavailable):
            return call(*args, **kwargs)
        time.sleep(doubled(0.02, failures, 1.0))
        failures += 1


def _size(entry: Entry) -> int:
    text = entry.error or entry.result or ""
    return len(text) if text.isascii() else len(text.encode())
