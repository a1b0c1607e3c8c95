"""Traces and schedules as CSV."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import IO, NamedTuple

import msgspec
import numpy as np

from sooner.errors import InvalidInput
from sooner.support.reading import MAX_LINE
from sooner.support.text import printable
from sooner.traces.formats.cells import (
    Dates,
    Numbers,
    excerpt,
    is_number,
    is_span,
    span,
    split_unit,
)
from sooner.traces.formats.layout import UNITS, Columns, Layout, MissingColumns, find_columns
from sooner.traces.trace import Floats, Recorder, Trace

_SAMPLE_ROWS = 1000  # these settle the decimal mark
_MAX_SECONDS = 1e11  # 3,000 years: past this the unit is wrong
# A spreadsheet would run such a cell unless a ' comes first, and in some locales a ; starts a cell.
_FORMULA = r"""(?=[\s'"]*[-=+@])"""
_UNGUARDED, _GUARDED = re.compile(f"(^|;){_FORMULA}"), re.compile(f"(^|;)'{_FORMULA}")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_ABSENT = frozenset(("", "null", "none", "nan", "na", "n/a", r"\n"))  # from SQL, pandas and R
_SHORTENED = re.compile(r"\d([.,]\d{1,5})?E\+1\d")  # how Excel saves 12 digits and more


class Header(NamedTuple):
    line: int  # counted from 1
    delimiter: str
    cells: list[str]
    columns: Columns


def find_header(head: Sequence[str], layout: Layout) -> Header:
    """Find the header among a file's first lines, below any title."""
    misses = []
    for line, text in enumerate(head, 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
            try:
                return Header(line, delimiter, cells, find_columns(cells or [""], layout))
            except MissingColumns as error:
                misses.append((-bool(text.strip()), error.count, -len(cells), line, str(error)))
    *_, line, reason = min(misses)
    if "\0" in head[line - 1] or "\0" in head[0]:
        raise InvalidInput("it is not UTF-8 text: save it as CSV in UTF-8, plain or gzipped")
    raise InvalidInput(f"{reason}. Line {line} has {excerpt(head[line - 1].strip(), 200)}")


def read_csv(lines: Iterable[str], header: Header, layout: Layout) -> Trace:
    """Read a file's lines, from its first."""
    rows = _data_rows(lines, header)
    sample = list(islice(rows, _SAMPLE_ROWS))
    jobs = Recorder()
    if not sample:
        return jobs.trace()
    at, names = header.columns, [cell.strip() for cell in header.cells]
    numeric = [place for place in (at.time, at.duration, at.size, at.step) if place is not None]
    cells = (row[place] for _, row in sample for place in numeric)
    # Spreadsheets save with semicolons where the comma is decimal, and a point groups thousands.
    number = Numbers(cells, layout.decimal, doubt_points=header.delimiter == ";")

    def mostly(place: int, test: Callable[[str], bool]) -> bool:
        return 2 * sum(test(row[place]) for _, row in sample) >= len(sample)

    def times(place: int, unit: str | None) -> tuple[Callable[[str, str], float], float]:
        """How to read a column's cells, and the seconds in each 1 that is read."""
        if mostly(place, is_span):
            return partial(span, number), 1.0
        return number, _scale(unit, names[place])

    if mostly(at.time, lambda cell: bool(_SHORTENED.fullmatch(cell.strip()))):
        raise InvalidInput(
            f"a spreadsheet has rounded {names[at.time]} to six digits, as in "
            f"{excerpt(sample[0][1][at.time])}: use the original file, or format the column as a "
            "number before saving"
        )
    # A bare 23:59:30 is no arrival: nothing would show that midnight had passed.
    dated = not mostly(at.time, lambda cell: is_number(split_unit(cell)[0]))
    dates = Dates(layout.date_order) if dated else None
    moment, time_scale = (dates, 1.0) if dates else times(at.time, at.time_unit)
    run_time, scale = times(at.duration, at.duration_unit)
    step_time, step_scale = (number, 1.0) if at.step is None else times(at.step, at.step_unit)

    for line, row in chain(sample, rows):
        try:
            time = moment(row[at.time], names[at.time]) * time_scale
            seconds = run_time(row[at.duration], names[at.duration]) * scale
            if seconds < 0:
                raise InvalidInput(f"{names[at.duration]} is negative: {row[at.duration]}")
            if seconds > _MAX_SECONDS or abs(time) > _MAX_SECONDS:
                raise InvalidInput(
                    "a time is over 3,000 years: is the unit right? Arrivals can have their own, "
                    "with --arrival-unit"
                )
            size, priority, step = None, 0.0, 0.0
            if at.size is not None and row[at.size].strip().lower() not in _ABSENT:
                size = number(row[at.size], names[at.size])
            if at.priority is not None and row[at.priority].strip().lower() not in _ABSENT:
                priority = number(row[at.priority], names[at.priority])
                if priority % 1 or not -100 <= priority <= 255:  # Celery's go as high as RabbitMQ's
                    raise InvalidInput(f"a priority is a whole number, -100 to 255: {priority:g}")
            if at.step is not None and row[at.step].strip().lower() not in _ABSENT:
                step = step_time(row[at.step], names[at.step]) * step_scale
                if step < 0:
                    raise InvalidInput(f"{names[at.step]} is negative: {row[at.step]}")
            args = "" if at.args is None else _arguments(row[at.args], names[at.args])
        except InvalidInput as error:
            raise InvalidInput(f"line {line}: {error}") from None
        key = _unguard("/".join([row[place].strip() for place in at.keys]))
        tenant = "" if at.tenant is None else _unguard(row[at.tenant].strip())
        arrival = time - seconds * at.time_is_end
        jobs.add(arrival, key, seconds, size, int(priority), tenant, args, step)

    if dates:
        np.asarray(jobs.arrivals)[:] += dates.days()
    trace = jobs.trace()
    if moment is number and at.time_unit_is_shared:
        first, last = trace.origin / time_scale, (trace.origin + trace.span) / time_scale
        _check_epoch(first, last, at.time_unit, names[at.time])
    # `line`, `row` and `seconds` are now those of the last row, where a spreadsheet has its totals.
    others = trace.durations.sum() - seconds
    once = np.bincount(trace.key_ids)[trace.key_ids[trace.rows.argmax()]] == 1
    if (
        once
        and any(_TOTAL.fullmatch(cell.strip()) for cell in row)
        and np.isclose(seconds, others, rtol=1e-3)
    ):
        raise InvalidInput(f"line {line} is a row of totals, not a job: remove it")
    return trace


def _arguments(cell: str, name: str) -> str:
    """Check that a cell is a JSON object. It may hold secrets, so the message does not quote it."""
    if cell.strip().lower() in _ABSENT:
        return ""
    try:
        msgspec.json.decode(cell, type=dict)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(
            f'{name} must be a JSON object, such as {{"pages": 3}}: {error}'
        ) from None
    return cell


def _data_rows(lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each data row with its line, as wide as the header. Empty rows are no data rows."""
    csv.field_size_limit(MAX_LINE)  # a job's arguments can be long
    below = islice(lines, header.line, None)
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    at, width, line = header.columns, len(header.cells), header.line + 1
    try:
        for row in reader:
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise csv.Error(f"{len(row)} cells under a header of {width}")
                if "".join(row).strip() and max(at.time, at.duration) < len(row) <= min(at.keys):
                    raise InvalidInput(f"line {line}: it ends before its key; is the file cut off?")
                row += [""] * (width - len(row))
            if "".join(row).strip() and row != header.cells:  # joined files repeat their header
                yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(f"line {line}: {error}; check its quotes and separators") from None


def _scale(unit: str | None, name: str) -> float:
    if unit is None:
        raise InvalidInput(f"nothing says what unit {name!r} is in: give --unit, such as s or ms")
    return UNITS[unit]


def _check_epoch(first: float, last: float, given: str | None, name: str) -> None:
    """Times since an epoch seldom have the unit of the run times beside them."""
    # Each range is about this century.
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
    """Write when each of the source's data rows started, on the source's own clock."""
    order = np.argsort(trace.rows)
    rows = zip(trace.rows[order].tolist(), _milliseconds(trace.origin + starts[order]), strict=True)
    file.write("row,start_ms\n")
    file.writelines(f"{row},{start}\n" for row, start in rows)


def _milliseconds(seconds: Floats) -> Iterator[str]:
    return (f"{value:.3f}" for value in (seconds * 1000).tolist())
