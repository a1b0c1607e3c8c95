"""Reads a ledger from newline-delimited JSON logs: Sooner's own, and Shaken Fist's."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from math import inf, nan
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from sooner.insight.logs import shakenfist
from sooner.insight.logs.events import EXACT, MAX_SECONDS, collected_at, find
from sooner.insight.logs.shakenfist_events import ShakenFistEvents
from sooner.insight.report.ledger import (
    FLOOR,
    NOWHERE,
    TICK,
    Attempts,
    Ledger,
    LedgerEntry,
    LedgerLine,
)
from sooner.insight.report.slots import inferred_worker
from sooner.insight.report.spans import Floats, rows_by
from sooner.support.reading import Source, name_of, open_lines

LOKI_PAGE = 5000  # By default, Loki returns at most this many lines for one query.
_WRAPPERS = ("line", "log", "MESSAGE")  # Loki, Docker and journald wrap a line under these keys.
_DEFERRALS: dict[str | None, int] = {"deferred": 1, "suspended": 2}  # `LedgerEntry.deferred`.

_Seconds = Annotated[float, msgspec.Meta(gt=-MAX_SECONDS, lt=MAX_SECONDS)]
_Count = Annotated[int, msgspec.Meta(gt=-(2**31), lt=2**31)]


class _AttemptEvent(msgspec.Struct, gc=False):
    """An attempt in Sooner's own log. A line that lacks a time, or has a wrong type, is skipped."""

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
    tenant: str | None = None
    size: Annotated[float, msgspec.Meta(gt=-1e300, lt=1e300)] | None = None
    paused_seconds: _Seconds | None = None
    hogged_seconds: _Seconds | None = None
    attempt: _Count | None = None
    outcome: str | None = None
    worker: str | None = None
    slots: _Count | None = None


_as_attempt = msgspec.json.Decoder(_AttemptEvent, strict=False).decode
_as_event = msgspec.json.Decoder(dict[str, Any]).decode


def read_logs(
    sources: Iterable[Source], *, since: float | None = None, floor: float | None = None
) -> Ledger:
    """Read files, plain or gzipped, or `-` for standard input.

    Only attempts that ended at or after `since` are kept.
    """
    reader = LogReader(since)
    for source in sources:
        with open_lines(source) as lines:
            reader.read(name_of(source), lines)
    return reader.ledger(floor)


class LogReader:
    def __init__(self, since: float | None) -> None:
        self.since = -inf if since is None else since
        self.entries = array("d")  # These are rows of `LedgerEntry`, with a hash for each job.
        self.lines: dict[LedgerLine, int] = {}
        self.workers: dict[str, int] = {}
        self.slots: dict[int, int] = {}  # The slots of each of Sooner's workers.
        self.known: dict[tuple[Any, ...], tuple[int, int]] = {}  # This caches `_describe`.
        self.began = inf  # The log covers only the time after this, its first event.
        self.skipped = self.too_early = 0
        self.shakenfist = ShakenFistEvents(self._number)
        self.notes: list[str] = []
        self.hogged: defaultdict[str, dict[tuple[int, float], float]] = defaultdict(dict)

    def read(self, name: str, lines: Iterable[str]) -> None:
        count, damaged = 0, array("q")
        for text in lines:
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

    def _take(self, text: str, record: dict[str, Any] | None = None) -> bool:
        """Add a line's event, and say if it had one. `record` is any JSON that wrapped it."""
        if '"attempt"' in text and (attempt := find(text, _as_attempt)):
            self._sooner(attempt)
            return True
        event = find(text, _as_event) or {}
        return self.shakenfist.take(event, collected_at(text, record)) or any(
            type(line := event.get(key)) is str and self._take(line, event) for key in _WRAPPERS
        )

    def _number(self, line: LedgerLine, worker: str) -> tuple[int, int]:
        return (
            self.lines.setdefault(line, len(self.lines)),
            self.workers.setdefault(worker, len(self.workers) + 1),
        )

    def _sooner(self, event: _AttemptEvent) -> None:
        enqueued, ready, start = event.enqueued_at, event.ready_at, event.started_at
        run = event.run_seconds
        if (end := start + run + (event.paused_seconds or 0.0)) < self.began:
            self.began = end
        if end < self.since:
            self.too_early += 1
            return
        key = (event.queue, event.priority, event.task, event.label, event.tenant, event.worker)
        line, worker = self.known.get(key) or self.known.setdefault(key, self._describe(event))
        job = hash((event.id or start, enqueued)) % EXACT  # A pruned job's id can be reused.
        if event.hogged_seconds:  # This is kept for each attempt, since a log may repeat one.
            self.hogged[event.task or "unknown"][job, start] = event.hogged_seconds
        unlisted = (event.attempt or 1) - 1  # Earlier attempts count only if the log lacks them.
        due, size = nan if unlisted else ready, nan if event.size is None else event.size
        deferred = _DEFERRALS.get(event.outcome, 0)
        self.entries.fromlist(
            [job, line, enqueued, due, ready, start, end, run, size, worker, deferred, unlisted]
        )

    def _describe(self, event: _AttemptEvent) -> tuple[int, int]:
        priority, task = event.priority or 0, event.task or "unknown"
        queue, label, tenant = event.queue or "unknown", event.label or "", event.tenant or ""
        line = LedgerLine(queue, priority, task, label, lane=str(priority), tenant=tenant)
        index, worker = self._number(line, event.worker or "")
        if event.slots and event.slots > 0:
            self.slots[worker] = event.slots
        return index, worker

    def ledger(self, floor: float | None = None) -> Ledger:
        lines = list(self.lines)
        if floor is None:
            floor = shakenfist.FLOOR if any(line.group for line in lines) else FLOOR
        own = np.frombuffer(self.entries).reshape(-1, len(LedgerEntry._fields))
        other = self.shakenfist.samples(lines, self.since, floor)
        entries = np.concatenate([other.entries, own]) if len(other.entries) else own
        attempts = Attempts.of(_without_repeats(entries))
        timed = attempts.worker != NOWHERE
        since = float(max(self.since, attempts.since[timed].min()) if timed.any() else 0)
        until = float(attempts.end[timed].max(initial=since))
        ledger = Ledger(
            lines=lines,
            attempts=attempts,
            since=since,
            until=until,
            floor=floor,
            tick=TICK if len(own) else other.tick,
            incomplete=other.incomplete / max(1, len(entries)),
            # A job's number is the row of its first entry.
            margins=np.append(other.margins, np.zeros(len(own)))[attempts.job],
            horizon=max(min(self.began, other.began), self.since),
            workers=shakenfist.workers(lines, self.workers, since, until),
            folds=other.folds,
            hogged={task: sum(each.values()) for task, each in self.hogged.items()},
            skipped=self.skipped,
            repeated=other.repeated + len(entries) - len(attempts.job),
            source_notes=self.notes + other.zone_notes,
            notes=shakenfist.notes(lines) + other.notes + self._caveats(attempts),
        )
        for worker, rows in rows_by(attempts.worker).items():
            if worker in self.slots:
                seen = inferred_worker(ledger, worker, rows)
                ledger.workers.append(replace(seen, slots=self.slots[worker]))
        return ledger

    def _caveats(self, attempts: Attempts) -> list[str]:
        caveats = {
            "No line is a JSON event of `sooner worker --log-format json`, or an `execution "
            "duration` event with a numeric `wait_seconds`. A log has one object "
            "on each line.": self.skipped and not (self.lines or self.too_early),
            f"All {self.too_early:,} of Sooner's events ended before --since.": (
                self.too_early and not self.entries
            ),
            "A log does not tell a dependency from a scheduled delay; the store does.": (
                attempts.due > attempts.since
            ).any(),
        }
        return [caveat for caveat, applies in caveats.items() if applies]


def _without_repeats(entries: Floats) -> Floats:
    """Drop what overlapping pages repeat, and number the jobs in the order that they came."""
    job, start = (entries[:, LedgerEntry._fields.index(name)] for name in ("job", "start"))
    _, firsts, which, counts = np.unique(
        job, return_index=True, return_inverse=True, return_counts=True
    )
    job[:] = firsts[which]
    rows = np.flatnonzero(counts[which] > 1)
    rows = rows[np.lexsort((start[rows], job[rows]))]
    repeats = rows[1:][(np.diff(job[rows]) == 0) & (np.diff(start[rows]) == 0)]
    return np.delete(entries, repeats, axis=0) if len(repeats) else entries
