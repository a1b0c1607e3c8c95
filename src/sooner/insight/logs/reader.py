"""Reads job attempts from JSON-lines logs: Sooner's, and those of the Shaken Fist VM manager."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from math import inf, nan
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from sooner.insight.logs import shakenfist
from sooner.insight.logs.events import EXACT, MAX_SECONDS, collected_at, find
from sooner.insight.logs.shakenfist_events import ShakenFistEvents
from sooner.insight.report.ledger import ENDINGS, NOWHERE, Attempts, Ledger, LedgerEntry, LedgerLine
from sooner.insight.report.spans import Columns, columns, rows_by
from sooner.support.reading import Source, name_of, open_lines

LOKI_PAGE = 5000  # By default, Loki returns at most this many lines for one query.
_WRAPPERS = ("line", "log", "MESSAGE")  # Loki, Docker and journald wrap a line under these keys.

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
    """Read job attempts from log files, plain or gzipped, or from standard input for `-`.

    Only attempts that ended at or after `since` are kept.
    """
    reader = LogReader(since)
    for source in sources:
        with open_lines(source) as lines:
            reader.read(name_of(source), lines)
    return reader.ledger(floor)


class LogReader:
    def __init__(self, since: float | None) -> None:
        self._since = -inf if since is None else since
        self._ledger = Ledger(horizon=inf)  # `horizon` is lowered to the first event's time.
        self._entries = array("d")  # Flattened `LedgerEntry` rows, with job ids hashed.
        self._lines: dict[LedgerLine, int] = {}
        self._workers: dict[str, int] = {}
        self._slots: dict[int, int] = {}  # The slots of each of Sooner's workers.
        self._known: dict[tuple[Any, ...], tuple[int, int]] = {}  # This caches `_describe`.
        self._hogged: defaultdict[str, dict[tuple[int, float], float]] = defaultdict(dict)
        self._too_early = 0
        self._shakenfist = ShakenFistEvents(self._number)

    def read(self, name: str, lines: Iterable[str]) -> None:
        count, damaged = 0, array("q")
        for count, text in enumerate(lines, 1):
            if not self._take(text):
                self._ledger.skipped += not text.isspace()
                if '"wait_seconds"' in text or '"run_seconds"' in text:
                    damaged.append(count)
        if damaged:
            self._ledger.source_notes.append(
                f"Of the lines skipped in {name}, {len(damaged):,} looked like samples, first "
                f"line {damaged[0]:,}. A sample is whole JSON on one line, with numeric times."
            )
        if count == LOKI_PAGE:
            self._ledger.source_notes.append(
                f"There are exactly {LOKI_PAGE:,} lines in {name}, so Loki may have cut it short. "
                "Fetch the window in smaller pages; they may overlap."
            )

    def _take(self, text: str, record: dict[str, Any] | None = None) -> bool:
        """Record a log line's job event, and say if it had one. `record` is any wrapping JSON."""
        if '"attempt"' in text and (attempt := find(text, _as_attempt)):
            self._take_attempt(attempt)
            return True
        event = find(text, _as_event) or {}
        return self._shakenfist.take(event, collected_at(text, record)) or any(
            type(line := event.get(key)) is str and self._take(line, event) for key in _WRAPPERS
        )

    def _number(self, line: LedgerLine, worker: str) -> tuple[int, int]:
        """Return integer ids for a group of jobs (`line`) and a worker, assigning them if new."""
        number = self._workers.setdefault(worker, len(self._workers) + 1)
        return self._lines.setdefault(line, len(self._lines)), number

    def _take_attempt(self, event: _AttemptEvent) -> None:
        enqueued, ready, start = event.enqueued_at, event.ready_at, event.started_at
        if (end := start + event.run_seconds + (event.paused_seconds or 0)) < self._ledger.horizon:
            self._ledger.horizon = end
        if end < self._since:
            self._too_early += 1
            return
        key = (event.queue, event.priority, event.task, event.label, event.tenant, event.worker)
        line, worker = self._known.get(key) or self._known.setdefault(key, self._describe(event))
        job = hash((event.id or start, enqueued)) % EXACT  # A pruned job's id can be reused.
        if event.hogged_seconds:  # Keyed by attempt, so a repeated log line counts only once.
            self._hogged[event.task or "unknown"][job, start] = event.hogged_seconds
        unlisted = (event.attempt or 1) - 1  # Earlier attempts; ignored if the log has them too.
        times = (enqueued, nan if unlisted else ready, ready, start, end, event.run_seconds)
        size, ending = nan if event.size is None else event.size, ENDINGS.get(event.outcome, nan)
        self._entries.fromlist([job, line, *times, size, worker, ending, nan, nan, unlisted, 0])

    def _describe(self, event: _AttemptEvent) -> tuple[int, int]:
        priority, task = event.priority or 0, event.task or "unknown"
        queue, label, tenant = event.queue or "unknown", event.label or "", event.tenant or ""
        line = LedgerLine(queue, priority, task, label, lane=str(priority), tenant=tenant)
        index, worker = self._number(line, event.worker or "")
        if event.slots and event.slots > 0:
            self._slots[worker] = event.slots
        return index, worker

    def ledger(self, floor: float | None = None) -> Ledger:
        """Return the record of all attempts and workers read. Do not call `read` after this."""
        ledger = self._ledger
        ledger.lines = list(self._lines)
        if floor is not None or any(line.group for line in ledger.lines):
            ledger.floor = shakenfist.FLOOR if floor is None else floor
        self._entries.frombytes(self._shakenfist.finish(ledger, self._since).tobytes())
        entries = columns(self._entries, LedgerEntry._fields)
        ledger.attempts = attempts = Attempts.of(_without_repeats(entries))
        ledger.repeated += len(entries["job"]) - len(attempts.job)
        ledger.horizon = max(ledger.horizon, self._since)
        ledger.hogged = {task: sum(each.values()) for task, each in self._hogged.items()}
        if (timed := attempts.worker != NOWHERE).any():
            ledger.since = max(self._since, float(attempts.since[timed].min()))
            ledger.until = max(ledger.since, float(attempts.end[timed].max()))
        shakenfist.add_workers(ledger, self._workers)
        ledger.workers += [
            ledger.worker_seen_in(rows, self._slots[worker])
            for worker, rows in rows_by(attempts.worker).items()
            if worker in self._slots
        ]
        if ledger.skipped and not (ledger.lines or self._too_early):
            ledger.notes.append(
                "No line is a JSON event of `sooner worker --log-format json`, or an `execution "
                "duration` event with a numeric `wait_seconds`. A log has one object on each line."
            )
        if self._too_early and not self._known:
            ledger.notes.append(f"All {self._too_early:,} of Sooner's events ended before --since.")
        if (attempts.due > attempts.since).any():
            ledger.notes.append(
                "A log does not tell a dependency from a scheduled delay; the store does."
            )
        return ledger


def _without_repeats(entries: Columns) -> Columns:
    """Drop duplicate attempts, as from overlapping log exports, and number jobs in log order."""
    _, firsts, which = np.unique(entries["job"], return_index=True, return_inverse=True)
    entries["job"][:] = firsts[which]
    rows = np.lexsort((entries["started_at"], entries["job"]))
    repeats = rows[1:][(np.diff(which[rows]) == 0) & (np.diff(entries["started_at"][rows]) == 0)]
    return {name: np.delete(c, repeats) for name, c in entries.items()} if len(repeats) else entries
