"""Reads a ledger from newline-delimited JSON logs: Sooner's own, and Shaken Fist's."""

from array import array
from collections.abc import Iterable
from math import inf, isnan, nan
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from sooner.reading import Source, name_of
from sooner.waits import shakenfist
from sooner.waits.events import MAX_SECONDS, find, moment, number, read_lines
from sooner.waits.ledger import FLOOR, NOWHERE, TICK, Attempts, Entry, Ledger, Line
from sooner.waits.slots import witnessed
from sooner.waits.spans import Floats, rows_by

__all__ = ["Source", "read_logs"]

LOKI_PAGE = 5000  # lines: Loki's default cap on one query
_WRAPPERS = ("line", "log", "MESSAGE")  # where Loki, Docker and journald keep a line in their JSON
_EXACT = 2**52  # so much of a hash fits a float

_Seconds = Annotated[float, msgspec.Meta(gt=-MAX_SECONDS, lt=MAX_SECONDS)]
_Count = Annotated[int, msgspec.Meta(gt=-(2**31), lt=2**31)]


class _Attempt(msgspec.Struct, gc=False):
    """A line of Sooner's own log. One that lacks a time, or has a wrong type, is no sample."""

    event: Literal["attempt"]
    enqueued_at: _Seconds
    ready_at: _Seconds
    started_at: _Seconds
    run_seconds: _Seconds
    id: str | None = None
    task: str | None = None
    queue: str | None = None
    priority: _Count | None = None
    label: str | None = None
    size: Annotated[float, msgspec.Meta(gt=-1e300, lt=1e300)] | None = None
    attempt: _Count | None = None
    outcome: str | None = None
    worker: str | None = None
    slots: _Count | None = None


_as_attempt = msgspec.json.Decoder(_Attempt, strict=False).decode
_as_event = msgspec.json.Decoder(dict[str, Any]).decode


def read_logs(
    sources: Iterable[Source], *, since: float | None = None, floor: float | None = None
) -> Ledger:
    """Read files, plain or gzipped, or `-` for standard input.

    Only attempts that ended at or after `since` are kept.
    """
    reader = _Reader(-inf if since is None else since)
    for source in sources:
        reader.read(source)
    return reader.ledger(floor)


class _Reader:
    def __init__(self, since: float) -> None:
        self.since = since
        self.entries = array("d")  # rows of Entry, in which a job is a hash
        self.lines: dict[Line, int] = {}
        self.workers: dict[str, int] = {}
        self.slots: dict[int, int] = {}  # of Sooner's workers
        self.known: dict[tuple[Any, ...], tuple[int, int]] = {}  # to a line and a worker
        self.began = inf  # from when the log was surely being kept
        self.skipped = self.untimed = self.incomplete = 0
        self.tick = 60.0  # the coarsest rounding that fits every time so far
        self.notes: list[str] = []

    def read(self, source: Source) -> None:
        name, count, damaged = name_of(source), 0, array("q")
        for text in read_lines(source):
            count += 1
            if not self._take(text):
                self.skipped += not text.isspace()
                if '"wait_seconds"' in text or '"run_seconds"' in text:
                    damaged.append(count)
        if damaged:
            self.notes.append(
                f"Of the lines skipped in {name}, {len(damaged):,} looked like samples, first "
                f"line {damaged[0]:,}. A sample is whole JSON on one line, with numeric times."
            )
        if count == LOKI_PAGE:
            self.notes.append(
                f"There are exactly {LOKI_PAGE:,} lines in {name}, so Loki may have cut it short. "
                "Fetch the window in smaller pages; they may overlap."
            )

    def _take(self, text: str) -> bool:
        """Take the line if it is a sample, or is a collector's record of one."""
        if '"attempt"' in text and (attempt := find(text, _as_attempt)):
            self._sooner(attempt)
            return True
        event = find(text, _as_event) or {}
        return self._shakenfist(event) or any(
            type(line := event.get(key)) is str and self._take(line) for key in _WRAPPERS
        )

    def _meet(self, key: tuple[Any, ...], line: Line, worker: str) -> tuple[int, int]:
        self.known[key] = (
            self.lines.setdefault(line, len(self.lines)),
            self.workers.setdefault(worker, len(self.workers) + 1),
        )
        return self.known[key]

    def _sooner(self, told: _Attempt) -> None:
        enqueued, ready, start = told.enqueued_at, told.ready_at, told.started_at
        run, self.tick = told.run_seconds, TICK
        if (end := start + run) < self.began:
            self.began = end
        if end < self.since:
            return
        key = (told.queue, told.priority, told.task, told.label, told.worker)
        line, worker = self.known.get(key) or self._meet_sooner(key, told)
        job = hash((told.id or start, enqueued)) % _EXACT  # an id can come again once pruned
        untold = (told.attempt or 1) - 1  # counted only if the log lacks those attempts
        due, size = nan if untold else ready, nan if told.size is None else told.size
        deferred = told.outcome == "deferred"
        self.entries.fromlist(
            [job, line, enqueued, due, ready, start, end, run, size, worker, deferred, untold]
        )

    def _meet_sooner(self, key: tuple[Any, ...], told: _Attempt) -> tuple[int, int]:
        queue, priority, task = told.queue or "unknown", told.priority or 0, told.task or "unknown"
        line = Line(queue, priority, task, told.label or "", lane=str(priority))
        index, worker = self._meet(key, line, told.worker or "")
        if told.slots and told.slots > 0:
            self.slots[worker] = told.slots
        return index, worker

    def _shakenfist(self, event: dict[str, Any]) -> bool:
        """Take the event if it is a sample."""
        if (end := moment(event.get("ts"))) < self.began:
            self.began = end
        extra = event.get("extra")
        if event.get("message") != "execution duration" or type(extra) is not dict:
            return False
        waited, ran = extra.get("wait_seconds"), extra.get("seconds")
        # A shipper that writes numbers as text does so for all of them.
        if (type(waited) is str and type(ran) is not str) or isnan(wait := number(waited)):
            return False
        if end < self.since:
            return True
        operation, uuid = shakenfist.operation(event)
        if type(name := extra.get("queue_name")) is not str or not name:
            name = "unknown"
        key, queue = (name, operation), shakenfist.parse(name)
        line, worker = self.known.get(key) or self._meet(
            key, shakenfist.line(name, operation), queue.dispatcher
        )
        if isnan(end):  # it goes before every horizon, and takes no one's slot
            end, worker, uuid = 0.0, NOWHERE, uuid or str(len(self.entries))
            self.untimed += 1
        run, count = number(ran), number(extra.get("defer_count"))
        if isnan(run + count):
            self.incomplete += 1
        if end % self.tick:
            self.tick = min(self.tick, TICK if end % 1 else 1.0)
        start = end - run if run > 0 else end
        ready = enqueued = start - wait
        if count := int(count) if count > 0 else 0:
            ready += shakenfist.deferred_for(queue.group, count)
        job = hash((uuid, line, end, wait, run > 0 and run, count)) % _EXACT
        self.entries.fromlist(
            [job, line, enqueued, nan, ready, start, end, run, nan, worker, 0, count]
        )
        return True

    def ledger(self, floor: float | None) -> Ledger:
        entries = np.frombuffer(self.entries).reshape(-1, len(Entry._fields))
        attempts, lines = Attempts.of(_without_repeats(entries)), list(self.lines)
        timed = attempts.worker != NOWHERE
        since = float(max(self.since, attempts.since[timed].min()) if timed.any() else 0)
        until = float(attempts.end[timed].max(initial=since))
        if floor is None:
            floor = shakenfist.FLOOR if any(line.group for line in lines) else FLOOR
        ledger = Ledger(
            lines=lines,
            attempts=attempts,
            since=since,
            until=until,
            floor=floor,
            tick=self.tick,
            incomplete=self.incomplete / max(1, len(entries)),
            horizon=max(self.began, self.since),
            workers=shakenfist.workers(lines, self.workers, since, until),
            skipped=self.skipped,
            repeated=len(entries) - len(attempts.job),
            notes=self.notes + shakenfist.notes(lines) + self._caveats(attempts),
        )
        for worker, rows in rows_by(attempts.worker).items():
            if worker in self.slots:
                seen = witnessed(ledger, worker, rows)
                ledger.workers.append(replace(seen, slots=self.slots[worker]))
        return ledger

    def _caveats(self, attempts: Attempts) -> list[str]:
        caveats = {
            "No line is a JSON event of `sooner worker --log-format json`, or an `execution "
            "duration` event with a numeric `wait_seconds`. A log has one object "
            "on each line.": self.skipped and not self.entries and self.since == -inf,
            f"{self.untimed:,} samples have no readable `ts`. They count in the tables, but what "
            "ran while they waited is not known.": self.untimed,
            f"{self.incomplete:,} samples lack a numeric `seconds` or `defer_count`, so their "
            "runs or deferrals are not known.": self.incomplete,
            "A log does not tell a dependency from a scheduled delay; the store does.": (
                attempts.due > attempts.since
            ).any(),
        }
        return [caveat for caveat, applies in caveats.items() if applies]


def _without_repeats(entries: Floats) -> Floats:
    """Drop what overlapping pages repeat, and number the jobs in the order that they came."""
    job, start = (entries[:, Entry._fields.index(name)] for name in ("job", "start"))
    _, firsts, which, counts = np.unique(
        job, return_index=True, return_inverse=True, return_counts=True
    )
    job[:] = firsts[which]
    rows = np.flatnonzero(counts[which] > 1)
    rows = rows[np.lexsort((start[rows], job[rows]))]
    repeats = rows[1:][(np.diff(job[rows]) == 0) & (np.diff(start[rows]) == 0)]
    return np.delete(entries, repeats, axis=0) if len(repeats) else entries
