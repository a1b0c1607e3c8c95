"""A job's events and progress: noted at once, and stored by a thread soon after.

Each event has a source, which is the step that emitted it, or else the flow's own code after one
call. An event that an earlier run has stored for the same place in that source is not stored again.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from numbers import Real

from sooner.codec.secrets import compared, scrubbed
from sooner.core.records import Progress
from sooner.errors import InvalidInput, StoreError
from sooner.flows.halt import OverLimit
from sooner.flows.journal.writer import retrying
from sooner.flows.run import Run
from sooner.store.flows.entries import Entry
from sooner.store.flows.events import EventRow

MAX_EVENTS = 1_000_000  # for each job
MAX_BYTES = 64 << 20
MAX_MESSAGE = 1000  # characters of a progress message; the rest is cut off
EVENT_SECONDS = 0.01  # between two writes of events, so that many share one commit
PROGRESS_SECONDS = 0.25


class Output:
    def __init__(self, run: Run, flush: Callable[[], None]) -> None:
        """`flush` is a callback that must write to the database the events that `take` returns."""
        self._run, self._flush = run, flush
        # Unsaved events, each with its index among its source's and whether a replay emitted it.
        self._noted: deque[tuple[EventRow, int, bool]] = deque()
        self.places: Counter[str] = Counter()  # counts the events of each step or stretch of code
        # The number and the value's hash of each saved event, by the step or code that emitted it.
        self._stored: dict[str, list[tuple[int, int]]] = {}
        self._last: tuple[int, int] | None = None  # the newest event's number, and the bytes so far
        self._had_events = False  # whether an earlier run has stored any
        self._count = self._bytes = 0  # the events that this run has emitted, and their size
        self._progress: tuple[float, str] | None = None
        self._stored_progress: tuple[float, str] | None = None
        self._lock, self._reporting = threading.RLock(), threading.Lock()
        self._wanted = threading.Event()
        self.started = self._closed = False

    def emit(self, value: str, source: str, step: Entry | None, replaying: bool) -> None:
        with self._lock:
            self._count, self._bytes = self._count + 1, self._bytes + len(value)
            _check_limits(self._count, self._bytes)
            name, call = (step.name, step.number) if step else (None, None)
            attempt, now = self._run.claim.attempt, self._run.now()
            event = EventRow(0, 0, attempt, now, source, name, call, None, value)
            self._noted.append((event, self.places[source], replaying))
            self.places[source] += 1
            self._wake()

    def report(self, fraction: float, message: str) -> None:
        if not ((type(fraction) is float or isinstance(fraction, Real)) and 0 <= fraction <= 1):
            raise InvalidInput(f"progress must be a fraction from 0 to 1, got {fraction!r:.60}")
        if not isinstance(message, str):
            raise InvalidInput(f"a progress message must be a str, got {type(message).__name__}")
        self._progress = fraction, scrubbed(message)
        if self._stored_progress is None:  # the writer thread polls for later reports
            self._wake()

    def close(self) -> None:
        """Stop the writer thread and save the last progress report. The caller saves events."""
        self._closed = True
        self._wanted.set()
        self._store_progress()

    def take(self) -> list[EventRow]:
        """Number and return the buffered events that are not yet stored. Not thread-safe."""
        if not (noted := [self._noted.popleft() for _ in range(len(self._noted))]):
            return []
        number, total = self._read({event.source for event, _, _ in noted})
        rows = []
        for event, place, replaying in noted:
            stored, replaces = self._stored.setdefault(event.source, []), None
            if place < len(stored):
                # An earlier run stored an event here. A step that runs again replaces it. Code
                # outside steps repeats on every resume, so it does so only with a new value, after
                # the replay.
                if not event.step and (replaying or stored[place][1] == _hash(event.value)):
                    continue
                replaces = stored[place][0]
                del stored[place:]
            number, total = number + 1, total + len(event.value.encode())
            _check_limits(number, total)
            stored.append((number, _hash(event.value)))
            rows.append(event._replace(number=number, total=total, replaces=replaces))
        self._last = number, total
        return rows

    def _read(self, sources: set[str]) -> tuple[int, int]:
        """Cache the events that earlier runs stored. Return the job's event count and bytes."""
        claim, unread = self._run.claim, sources - self._stored.keys()
        if self._last and not (self._had_events and unread):
            return self._last
        last, by_source = retrying(self._run.journals.emitted, claim.seq, unread)
        for source, events in by_source.items():
            self._stored[source] = [(number, _hash(value)) for number, value in events]
        self._had_events = last[0] > 0
        return self._last or last

    def _wake(self) -> None:
        with self._lock:
            if not self.started:
                self.started = True
                threading.Thread(target=self._store, name="sooner-output", daemon=True).start()
        self._wanted.set()

    def _store(self) -> None:
        report_at = 0.0
        while not self._closed:
            self._wanted.clear()
            if self._noted:
                self._flush()
            if self._progress and time.monotonic() >= report_at:
                self._store_progress()
                report_at = time.monotonic() + PROGRESS_SECONDS
            time.sleep(EVENT_SECONDS)
            self._wanted.wait(PROGRESS_SECONDS)

    def _store_progress(self) -> None:
        with self._reporting, suppress(StoreError):  # a lost report is no reason to fail a job
            if (latest := self._progress) and latest != self._stored_progress:
                text = latest[1][:MAX_MESSAGE].replace("\0", " ").encode(errors="replace").decode()
                self._run.journals.report(self._run.claim, Progress(float(latest[0]), text))
                self._stored_progress = latest


def _hash(value: str) -> int:
    return hash(compared(value))


def _check_limits(count: int, size: int) -> None:
    if count > MAX_EVENTS or size > MAX_BYTES:
        raise OverLimit(
            f"a job may emit at most {MAX_EVENTS:,} events, of {MAX_BYTES >> 20} MB in all:"
            " emit fewer, or references to the data"
        )
