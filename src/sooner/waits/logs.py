"""Reads a ledger from newline-delimited JSON logs: Sooner's own, and Shaken Fist's."""

import gzip
import io
import re
import sys
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from math import inf, isnan, nan
from os import PathLike
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
from msgspec.structs import replace

from sooner.errors import InvalidInput
from sooner.waits import shakenfist
from sooner.waits.ledger import FLOOR, NOWHERE, Attempts, Entry, Ledger, Line
from sooner.waits.slots import rows_by, witnessed

LOKI_PAGE = 5000  # lines: Loki's default cap on one query
MAX_LINE = 2**24  # characters
_MAX_SECONDS = 1e10  # three centuries: anything greater is no time, and no duration
_OBJECT = re.compile(r'\{\s*"')
_decode = msgspec.json.Decoder().decode

Event = dict[str, Any]
Source = str | PathLike[str]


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


def _lines(source: Source) -> Iterator[str]:
    with ExitStack() as stack:
        file = sys.stdin.buffer if source == "-" else stack.enter_context(Path(source).open("rb"))
        buffered = io.BufferedReader(cast(io.RawIOBase, file))
        stack.callback(buffered.detach)  # standard input is not ours to close
        magic = buffered.peek(2)[:2]
        if magic in (b"\xff\xfe", b"\xfe\xff"):
            raise InvalidInput(f"cannot read {source}: it is UTF-16; save it as UTF-8")
        stream = gzip.GzipFile(fileobj=buffered) if magic == b"\x1f\x8b" else buffered
        text = io.TextIOWrapper(stream, "utf-8", errors="replace")
        stack.callback(text.detach)
        try:
            for line in iter(partial(text.readline, MAX_LINE), ""):
                if len(line) == MAX_LINE:
                    raise InvalidInput(
                        f"cannot read {source}: a line is over {MAX_LINE:,} characters; "
                        "a log has one JSON object on each line"
                    )
                yield line
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InvalidInput(f"cannot read {source}: its gzip data is damaged: {error}") from None


def _event(line: str) -> Event | None:
    """Find the JSON object that ends a line, after any journal prefix or label set."""
    position = 0
    for _ in range(4):  # a prefix has few braces, and a broken line must not cost many passes
        if not (found := _OBJECT.search(line, position)):
            break
        try:
            event: Event = _decode(line[found.start() :])
        except (msgspec.DecodeError, RecursionError):
            position = found.end()
        else:
            return event
    return None


def _number(value: Any, most: float = _MAX_SECONDS) -> float:
    """Give NaN for anything but a plausible number. To Python, `true` is one."""
    return value if type(value) in (float, int) and abs(value) < most else nan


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
        self.known: dict[tuple[Any, ...], tuple[int, int]] = {}  # to a line and its dispatcher
        self.workers: dict[str, int] = {}
        self.slots: dict[int, int] = {}  # of Sooner's workers
        self.seen: set[int] = set()  # hashes, since a million events' keys would fill the memory
        self.began = inf
        self.skipped = self.repeated = self.untimed = 0
        self.notes: list[str] = []

    def read(self, source: Source) -> None:
        count = 0
        for line in _lines(source):
            count += 1
            if (event := _event(line)) is None:
                self.skipped += 1
                continue
            ended = _time(event.get("ts"))
            if ended < self.began:
                self.began = ended
            if event.get("message") == "execution duration":
                taken = self._shakenfist(event, ended)
            else:
                taken = event.get("event") == "attempt" and self._sooner(event, ended)
            self.skipped += not taken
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
            self.known[queue, operation] = len(self.lines), dispatcher
            self.lines.append(shakenfist.line(queue, operation))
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

    def _sooner(self, event: Event, ended: float) -> bool:
        get = event.get
        start, run = _number(get("started_at")), _number(get("run_seconds"))
        enqueued, ready = _number(get("enqueued_at")), _number(get("ready_at"))
        if isnan(start):
            start = ended - run
        enqueued, ready = (
            ready if isnan(enqueued) else enqueued,
            enqueued if isnan(ready) else ready,
        )
        if isnan(start - ready):
            return False
        ended = start + run if run > 0 else start
        # An id can come again once its job is pruned. 52 bits of the hash fit a float.
        job = hash((_text(get("id"), "") or start, enqueued)) % 2**52
        if ended < self.since or not self._is_new((job, start)):
            return True
        number, priority = _number(get("attempt")), _number(get("priority"))
        key = (
            _text(get("queue"), "unknown"),
            0 if isnan(priority) else int(priority),
            _text(get("task"), "unknown"),
            _text(get("label"), ""),
        )
        if key not in self.known:
            self.known[key] = len(self.lines), NOWHERE
            self.lines.append(Line(*key, lane=str(key[1])))
        worker = self._worker(_text(get("worker"), ""))
        if worker not in self.slots and (slots := _number(get("slots"))) >= 1:
            self.slots[worker] = int(slots)
        size = _number(get("size"), most=1e300)
        untold, deferred = number - 1 if number > 1 else 0, get("outcome") == "deferred"
        line, due = self.known[key][0], nan if untold else ready
        self.entries.fromlist(
            [job, line, enqueued, due, ready, start, ended, run, size, worker, deferred, untold]
        )
        self.began = min(self.began, ended)
        return True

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
            "duration` event with a numeric `wait_seconds`.": self.skipped
            and not self.entries
            and self.since == -inf,
            f"{self.untimed:,} samples have no readable `ts`. They count in the tables, but what "
            "ran while they waited is not known.": self.untimed,
            "A log does not tell a dependency from a scheduled delay; the store does.": (
                attempts.due > attempts.since
            ).any(),
        }
        return [caveat for caveat, applies in caveats.items() if applies]
