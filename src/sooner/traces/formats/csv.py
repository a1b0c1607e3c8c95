"""Reads and writes traces as CSV, and writes the start times of a simulation or a replay."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, TypeVar

import msgspec
import numpy as np

from sooner.errors import InvalidInput
from sooner.support.reading import MAX_LINE
from sooner.support.text import UNITS, excerpt, printable
from sooner.traces.formats.cells import Dates, Numbers, is_number, is_span, span, split_unit
from sooner.traces.formats.layout import Header
from sooner.traces.trace import Floats, Recorder, Trace

T = TypeVar("T")
Row = list[str]

_SAMPLE_ROWS = 1000  # The first rows decide how each column's cells are read.
_MAX_SECONDS = 1e11  # A time of over 3,000 years must be in the wrong unit.
# A spreadsheet runs a cell that starts with one of -=+@ as a formula, unless a ' comes first.
# In some locales, a ; starts a new cell.
_FORMULA = r"""(?=[\s'"]*[-=+@])"""
_UNGUARDED, _GUARDED = re.compile(f"(^|;){_FORMULA}"), re.compile(f"(^|;)'{_FORMULA}")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
# SQL, pandas and R write these for a missing value.
_ABSENT = frozenset(("", "null", "none", "nan", "na", "n/a", r"\n"))
_SHORTENED = re.compile(r"\d([.,]\d{1,5})?E\+1\d")  # Excel rounds long numbers: 1.73833E+12.


def read_csv(lines: Iterable[str], header: Header) -> Trace:
    """Read the jobs below `header`. `lines` starts at the top of the file."""
    rows, jobs = _data_rows(lines, header), Recorder()
    if not (sample := list(islice(rows, _SAMPLE_ROWS))):
        return jobs.trace()
    columns, layout = header.columns, header.layout
    cells = {role: [row[column.at] for _, row in sample] for role, column in columns.items()}
    _check_columns(header, cells["arrival"])
    numeric = chain(*(cells.get(role, ()) for role in ("arrival", "duration", "size", "step")))
    # Spreadsheets save with semicolons in locales where 1.250 may mean 1250.
    number = Numbers(numeric, layout.decimal, doubt_points=header.delimiter == ";")

    def times(role: str, unit: str | None = None) -> Callable[[str, str], float]:
        if role not in columns or _mostly(is_span, cells[role]):
            return partial(span, number)
        _, name, stated = columns[role]
        if not (unit := unit or stated or layout.unit):
            raise InvalidInput(f"nothing says what unit {name!r} is in: give --unit, such as ms")
        scale = UNITS[unit]
        return lambda cell, name: number(cell, name) * scale

    def optional(role: str, read: Callable[[str, str], T], default: T) -> Callable[[Row], T]:
        if role not in columns:
            return lambda row: default
        at, name, _ = columns[role]
        return lambda row: default if row[at].strip().lower() in _ABSENT else read(row[at], name)

    # An arrival like 23:59:30 is not read as elapsed time, as it would wrap unseen at midnight.
    dated = not _mostly(lambda cell: is_number(split_unit(cell)[0]), cells["arrival"])
    dates = Dates(layout.date_order) if dated else None
    moment, run_time = dates or times("arrival", layout.arrival_unit), times("duration")
    size, priority = optional("size", number, math.nan), optional("priority", number, 0.0)
    step, args = optional("step", times("step"), 0.0), optional("args", _arguments, "")
    arrival, duration, tenant = columns["arrival"], columns["duration"], columns.get("tenant")

    for line, row in chain(sample, rows):
        try:
            time = moment(row[arrival.at], arrival.name)
            seconds = run_time(row[duration.at], duration.name)
            lane, between = priority(row), step(row)
            if seconds < 0 or between < 0:
                at, name, _ = duration if seconds < 0 else columns["step"]
                raise InvalidInput(f"{name} is negative: {row[at]}")
            if seconds > _MAX_SECONDS or abs(time) > _MAX_SECONDS:
                raise InvalidInput(
                    "a time is over 3,000 years: is the unit right? Arrivals can have their own, "
                    "with --arrival-unit"
                )
            if lane % 1 or not -100 <= lane <= 255:  # RabbitMQ's priorities go as high as 255.
                raise InvalidInput(f"a priority is a whole number, -100 to 255: {lane:g}")
            key = _unguard("/".join([row[at].strip() for at in header.keys]))
            owner = _unguard(row[tenant.at].strip()) if tenant else ""
            time -= seconds if layout.end_column else 0.0
            jobs.add(time, key, seconds, size(row), int(lane), owner, args(row), between)
        except InvalidInput as error:
            raise InvalidInput(f"line {line}: {error}") from None

    trace = jobs.trace(dates.days() if dates else 0.0)
    unit_is_shared = not (dates or layout.arrival_unit or arrival.unit)
    if layout.unit and unit_is_shared and not _mostly(is_span, cells["arrival"]):
        _check_epoch(trace, layout.unit, arrival.name)
    if _is_totals(row, trace):
        raise InvalidInput(f"line {line} is a row of totals, not a job: remove it")
    return trace


def _mostly(test: Callable[[str], object], cells: list[str]) -> bool:
    return 2 * sum(bool(test(cell.strip())) for cell in cells) >= len(cells)


def _check_columns(header: Header, arrivals: list[str]) -> None:
    arrival, duration = header.columns["arrival"], header.columns["duration"]
    if (unit := header.layout.unit) and arrival.unit and duration.unit not in (None, unit):
        raise InvalidInput(f"--unit {unit} contradicts the column {duration.name!r}")
    if _mostly(_SHORTENED.fullmatch, arrivals):
        raise InvalidInput(
            f"a spreadsheet has rounded {arrival.name} to six digits, as in "
            f"{excerpt(arrivals[0])}: use the original file, or format the column as a number "
            "before saving"
        )


def _is_totals(last_row: Row, trace: Trace) -> bool:
    """Whether the last row is a total: it says so, has a unique key, and sums the run times."""
    last = trace.rows.argmax()
    return bool(
        any(_TOTAL.fullmatch(cell.strip()) for cell in last_row)
        and np.count_nonzero(trace.key_ids == trace.key_ids[last]) == 1
        and np.isclose(2 * trace.durations[last], trace.durations.sum(), rtol=5e-4)
    )


def _arguments(cell: str, name: str) -> str:
    """Check that a cell is a JSON object. It may hold secrets, so the message does not quote it."""
    try:
        msgspec.json.decode(cell, type=dict)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(
            f'{name} must be a JSON object, such as {{"pages": 3}}: {error}'
        ) from None
    return cell


def _data_rows(lines: Iterable[str], header: Header) -> Iterator[tuple[int, Row]]:
    """Yield (line number, row) for each non-empty data row, padded to the header's width."""
    csv.field_size_limit(MAX_LINE)  # A job's arguments can be long.
    below = islice(lines, header.line, None)
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width, line = len(header.cells), header.line + 1
    last_time = max(header.columns["arrival"].at, header.columns["duration"].at)
    try:
        for row in reader:
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise csv.Error(f"{len(row)} cells under a header of {width}")
                if "".join(row).strip() and last_time < len(row) <= min(header.keys):
                    raise InvalidInput(f"line {line}: it ends before its key; is the file cut off?")
                row += [""] * (width - len(row))
            if "".join(row).strip() and row != header.cells:  # Joined files repeat the header.
                yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(f"line {line}: {error}; check its quotes and separators") from None


def _check_epoch(trace: Trace, given: str, name: str) -> None:
    """Raise if arrivals look like timestamps in a unit other than `given`, which is --unit."""
    first, last = trace.origin / UNITS[given], (trace.origin + trace.span) / UNITS[given]
    # The ranges here and below match dates from about the year 2000 to 2100.
    epochs = {
        u: f"Unix time in {u}" for u in ("s", "ms", "us", "ns") if 1e9 <= first * UNITS[u] < 4e9
    }
    if first >= 36_500 and last < 73_000:
        epochs["d"] = "a spreadsheet's dates"
    for unit, what in epochs.items():
        if unit != given:
            raise InvalidInput(
                f"{name!r} looks like {what}, but --unit says {given}: "
                f"give --arrival-unit {unit}, or --arrival-unit {given} if that is right"
            )


def _guard(name: str) -> str:
    return _UNGUARDED.sub(r"\1'", printable(name))


def _unguard(cell: str) -> str:
    return _GUARDED.sub(r"\1", cell) if "'" in cell else cell


def write_csv(trace: Trace, file: IO[str]) -> None:
    keys, tenants = list(map(_guard, trace.keys)), list(map(_guard, trace.tenants))
    writer = csv.writer(file, lineterminator="\n")
    columns: dict[str, Iterable[object]] = {
        "arrival_ms": _milliseconds(trace.origin + trace.arrivals),
        "key": (keys[key_id] for key_id in trace.key_ids),
        "duration_ms": _milliseconds(trace.durations),
        "size": ("" if size is None else repr(size).removesuffix(".0") for size in trace.hints()),
        "priority": trace.priorities.tolist(),
    }
    if any(tenants):
        columns["tenant"] = (tenants[tenant_id] for tenant_id in trace.tenant_ids)
    if trace.steps.any():
        columns["step_ms"] = _milliseconds(trace.steps)
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))


def write_schedule(trace: Trace, starts: Floats, file: IO[str]) -> None:
    """Write each job's row number in the input file and its start time, on that file's clock.

    Rows count from 0, without the header and empty rows.
    """
    order = np.argsort(trace.rows)
    rows = zip(trace.rows[order].tolist(), _milliseconds(trace.origin + starts[order]), strict=True)
    file.write("row,start_ms\n")
    file.writelines(f"{row},{start}\n" for row, start in rows)


def _milliseconds(seconds: Floats) -> Iterator[str]:
    return (f"{value:.3f}" for value in (seconds * 1000).tolist())
