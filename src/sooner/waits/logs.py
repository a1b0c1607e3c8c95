"""Reads a ledger from newline-delimited JSON logs: Sooner's own, and Shaken Fist's."""

from array import array
from collections.abc import Iterable
from datetime import UTC, datetime
from math import inf, isnan, nan
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import replace

from sooner.waits import shakenfist
from sooner.waits.events import MAX_LINE, Event, Source, find_event, read_lines
from sooner.waits.ledger import FLOOR, NOWHERE, Attempts, Entry, Ledger, Line
from sooner.waits.slots import witnessed
from sooner.waits.spans import rows_by

__all__ = ["MAX_LINE", "Source", "read_logs"]

LOKI_PAGE = 5000  # lines: Loki's default cap on one query
_MAX_SECONDS = 1e10  # three centuries: anything greater is no time, and no duration

_Seconds = Annotated[float, msgspec.Meta(gt=-_MAX_SECONDS, lt=_MAX_SECONDS)]
_Count = Annotated[int, msgspec.Meta(gt=-(2**31), lt=2**31)]


class _Attempt(msgspec.Struct, gc=False):
    """A line of Sooner's own log. One with a field of the wrong type is no sample."""

    id: str | None = None
    task: str | None = None
    queue: str | None = None
    priority: _Count | None = None
    label: str | None = None
    size: Annotated[float, msgspec.Meta(gt=-1e300, lt=1e300)] | None = None
    attempt: _Count | None = None
    outcome: str | None = None
    enqueued_at: _Seconds | None = None
    ready_at: _Seconds | None = None
    started_at: _Seconds | None = None
    run_seconds: _Seconds | None = None
    worker: str | None = None
    slots: _Count | None = None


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


def _number(value: Any) -> float:
    """Give NaN for anything but a plausible number. To Python, `true` is one."""
    return value if type(value) in (float, int) and abs(value) < _MAX_SECONDS else nan


def _text(value: Any, default: str) -> str:
    return value if type(value) is str and value else default


def _time(value: Any) -> float:
    if type(value) is not str:
        return _number(value)
    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        return nan
    seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    return seconds if 0 <= seconds < _MAX_SECONDS else nan


class _Reader:
    def __init__(self, since: float) -> None:
        self.since = since
        self.entries = array("d")
        self.lines: list[Line] = []
        self.places: dict[Line, int] = {}
        self.known: dict[tuple[Any, ...], tuple[int, int]] = {}  # to a line and a worker
        self.workers: dict[str, int] = {}
        self.slots: dict[int, int] = {}  # of Sooner's workers
        self.seen: set[int] = set()  # hashes, since a million events' keys would fill the memory
        self.began = inf
        self.skipped = self.repeated = self.untimed = 0
        self.notes: list[str] = []

    def read(self, source: Source) -> None:
        count = 0
        for line in read_lines(source):
            count += 1
            event = find_event(line)
            if event and event.get("event") == "attempt":
                taken = self._sooner(event)
            elif event:  # whatever it says, the log was being kept by then
                if (logged := _time(event.get("ts"))) < self.began:
                    self.began = logged
                taken = event.get("message") == "execution duration" and self._shakenfist(
                    event, logged
                )
            self.skipped += not (event and taken) and not line.isspace()
        if count == LOKI_PAGE:
            name = "Standard input" if source == "-" else source
            self.notes.append(
                f"{name} has exactly {LOKI_PAGE:,} lines, so Loki may have cut it short. "
                "Fetch the window in smaller pages; they may overlap."
            )

    def _is_new(self, identity: tuple[Any, ...]) -> bool:
        before = len(self.seen)
        self.seen.add(hash(identity))
        self.repeated += len(self.seen) == before
        return len(self.seen) > before

    def _line(self, line: Line) -> int:
        if line not in self.places:
            self.places[line] = len(self.lines)
            self.lines.append(line)
        return self.places[line]

    def _worker(self, name: str) -> int:
        return self.workers.setdefault(name, len(self.workers) + 1)

    def _shakenfist(self, event: Event, ended: float) -> bool:
        extra = event.get("extra")
        if type(extra) is not dict or isnan(wait := _number(extra.get("wait_seconds"))):
            return False
        for operation in event:
            if operation.endswith("_op"):
                break
        else:
            operation = "unknown"
        queue, uuid = _text(extra.get("queue_name"), "unknown"), _text(event.get(operation), "")
        run, count = _number(extra.get("seconds")), _number(extra.get("defer_count"))
        count, timed = int(count) if count > 0 else 0, not isnan(ended)
        identity = (uuid, timed and ended, queue, wait, run > 0 and run, count)
        if ended < self.since or ((timed or uuid) and not self._is_new(identity)):
            return True
        if (queue, operation) not in self.known:
            dispatcher = self._worker(shakenfist.parse(queue).dispatcher)
            self.known[queue, operation] = self._line(shakenfist.line(queue, operation)), dispatcher
        line, worker = self.known[queue, operation]
        if not timed:  # it goes before every horizon, and takes no one's slot
            ended, worker = 0.0, NOWHERE
            self.untimed += 1
        start = ended - run if run > 0 else ended
        ready = enqueued = start - wait
        if count:
            ready += shakenfist.deferred_for(self.lines[line].group, count)
        job = len(self.entries)
        self.entries.fromlist(
            [job, line, enqueued, nan, ready, start, ended, run, nan, worker, 0, count]
        )
        return True

    def _sooner(self, event: Event) -> bool:
        try:
            told = msgspec.convert(event, _Attempt, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            return False
        run = nan if told.run_seconds is None else told.run_seconds
        start = told.started_at or _time(event.get("ts")) - run
        ready = told.ready_at or told.enqueued_at
        if not ready or isnan(start):
            return False
        enqueued, ended = told.enqueued_at or ready, start + run if run > 0 else start
        if ended < self.began:
            self.began = ended
        # An id can come again once its job is pruned. 52 bits of the hash fit a float.
        job = hash((told.id or start, enqueued)) % 2**52
        if ended < self.since or not self._is_new((job, start)):
            return True
        key = (told.queue, told.priority, told.task, told.label, told.worker)
        line, worker = self.known.get(key) or self._meet(key, told)
        untold = max((told.attempt or 1) - 1, 0)  # counted only if the log lacks those attempts
        due, size = nan if untold else ready, nan if told.size is None else told.size
        deferred = told.outcome == "deferred"
        self.entries.fromlist(
            [job, line, enqueued, due, ready, start, ended, run, size, worker, deferred, untold]
        )
        return True

    def _meet(self, key: tuple[Any, ...], told: _Attempt) -> tuple[int, int]:
        priority, worker = told.priority or 0, self._worker(told.worker or "")
        if told.slots and told.slots > 0:
            self.slots[worker] = told.slots
        queue, task = told.queue or "unknown", told.task or "unknown"
        line = Line(queue, priority, task, told.label or "", lane=str(priority))
        return self.known.setdefault(key, (self._line(line), worker))

    def ledger(self, floor: float | None) -> Ledger:
        self.seen.clear()
        attempts = Attempts.of(np.frombuffer(self.entries).reshape(-1, len(Entry._fields)))
        timed = attempts.worker != NOWHERE
        since = max(self.since, attempts.since[timed].min()) if timed.any() else 0
        until = attempts.end[timed].max() if timed.any() else 0
        if floor is None:
            floor = shakenfist.FLOOR if any(line.group for line in self.lines) else FLOOR
        ledger = Ledger(
            lines=self.lines,
            attempts=attempts,
            since=float(since),
            until=float(until),
            floor=floor,
            horizon=max(self.began, self.since),
            workers=shakenfist.workers(self.lines, self.workers, float(since), float(until)),
            skipped=self.skipped,
            repeated=self.repeated,
            notes=self.notes + shakenfist.notes(self.lines) + self._caveats(attempts),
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
            "A log does not tell a dependency from a scheduled delay; the store does.": (
                attempts.due > attempts.since
            ).any(),
        }
        return [caveat for caveat, applies in caveats.items() if applies]
