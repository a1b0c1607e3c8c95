"""What a job emits: noted at once, and stored by a thread, less what an earlier run has stored.

An event's source is the step that emitted it, or else the stretch of the flow after one call.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sooner.flows.journal.writer import OverLimit, retrying
from sooner.flows.run import Run
from sooner.store.flows.entries import Entry
from sooner.store.flows.events import EventRow

MAX_EVENTS = 1_000_000  # for each job
MAX_BYTES = 64 << 20
GATHER_SECONDS = 0.01  # between two writes, so that many events share one commit


class _Noted(NamedTuple):
    source: str
    place: int  # among its source's events
    step: Entry | None
    replaying: bool
    at: float
    value: str


class Emitter:
    def __init__(self, run: Run, flush: Callable[[], None]) -> None:
        """`flush` must store what `take` returns."""
        self._run = run
        self._flush = flush
        self._noted: deque[_Noted] = deque()
        self._places: Counter[str] = Counter()
        self._standing: dict[str, list[tuple[int, int]]] = {}  # by source: numbers, values' hashes
        self._last: tuple[int, int] | None = None  # the newest event's number, and the bytes so far
        self._count = self._bytes = 0  # of this run
        self._lock = threading.Lock()
        self._wanted = threading.Event()
        self._thread: threading.Thread | None = None
        self._closed = False

    @property
    def started(self) -> bool:
        return self._thread is not None

    def emit(self, value: str, source: str, step: Entry | None, replaying: bool) -> None:
        with self._lock:
            self._count, self._bytes = self._count + 1, self._bytes + len(value)
            _check_limits(self._count, self._bytes)
            place = self._places[source]
            self._noted.append(_Noted(source, place, step, replaying, self._run.now(), value))
            self._places[source] += 1
            if self._thread is None:
                target = self._store_now_and_then
                self._thread = threading.Thread(target=target, name="sooner-events", daemon=True)
                self._thread.start()
        self._wanted.set()

    def begin_again(self, step: Entry) -> None:
        self._places.pop(step.key, None)

    def close(self) -> None:
        self._closed = True
        self._wanted.set()

    def take(self) -> list[EventRow]:
        """Number the noted events that are new. Only one thread at a time may call this."""
        if not (noted := [self._noted.popleft() for _ in range(len(self._noted))]):
            return []
        number, total = self._read({each.source for each in noted})
        rows = []
        for source, place, step, replaying, at, value in noted:
            standing, replaces = self._standing.setdefault(source, []), None
            if place < len(standing):
                # A step that runs again starts its events afresh. The flow's own code repeats its
                # events on every resume, and has changed one only if it goes on to something new.
                if not step and (replaying or standing[place][1] == hash(value)):
                    continue
                replaces = standing[place][0]
                del standing[place:]
            number, total = number + 1, total + len(value.encode())
            _check_limits(number, total)
            standing.append((number, hash(value)))
            name, call = (step.name, step.number) if step else (None, None)
            attempt = self._run.claim.attempt
            rows.append(EventRow(number, total, attempt, at, source, name, call, replaces, value))
        self._last = number, total
        return rows

    def _read(self, sources: set[str]) -> tuple[int, int]:
        claim, unread = self._run.claim, sources - self._standing.keys()
        if self._last and (claim.attempt == 1 or not unread):
            return self._last
        journals = self._run.producer.backend.store.journals
        stored = retrying(partial(journals.emitted, claim, unread))
        for source, events in stored.standing.items():
            self._standing[source] = [(number, hash(value)) for number, value in events]
        return self._last or (stored.last, stored.total)

    def _store_now_and_then(self) -> None:
        while self._wanted.wait() and not self._closed:
            self._wanted.clear()
            self._flush()
            time.sleep(GATHER_SECONDS)
            if self._closed:  # which may have been said before the flag was cleared
                return


def _check_limits(count: int, size: int) -> None:
    if count > MAX_EVENTS or size > MAX_BYTES:
        raise OverLimit(
            f"a job may emit at most {MAX_EVENTS:,} events, of {MAX_BYTES >> 20} MB in all:"
            " emit fewer, or references to the data"
        )
