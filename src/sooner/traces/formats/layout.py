"""Which columns of a CSV trace hold what, and in which units."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from sooner.errors import InvalidInput
from sooner.support.text import UNIT_WORDS, excerpt

_USUAL_NAMES = {
    "arrival": ("arrival", "arrival_time", "arrived_at", "enqueued_at", "submit_time"),
    "duration": ("duration", "runtime", "run_time"),
    "key": ("key", "task", "task_name"),
    "size": ("size",),
    "priority": ("priority",),
    "tenant": ("tenant",),
    "step": ("step",),
}
_AZURE = {"app", "func", "end_timestamp", "duration"}  # The columns of the Azure Functions trace.


class Layout(NamedTuple):
    """The user's options for a CSV file. None lets the file decide; "" means no column."""

    arrival_column: str | None = None
    end_column: str | None = None  # With it, a job's arrival is its end minus its duration.
    duration_column: str | None = None
    key_column: tuple[str, ...] = ()
    size_column: str | None = None
    priority_column: str | None = None
    tenant_column: str | None = None
    step_column: str | None = None
    args_column: str | None = None  # Arguments are read only if their column is named.
    unit: str | None = None
    arrival_unit: str | None = None
    decimal: str | None = None
    date_order: str | None = None

    def refuse_for(self, source: str) -> None:
        """Raise if CSV options were given for a source that is not CSV."""
        if self.args_column:
            raise InvalidInput(f"--size auto needs the jobs' arguments, which {source} lacks")
        for name, value in self._asdict().items():
            if value not in (None, ()):
                raise InvalidInput(
                    f"--{name.replace('_', '-')} is for a CSV file, not for {source}; "
                    "`sooner export` makes one of it"
                )


class Column(NamedTuple):
    at: int
    name: str
    unit: str | None  # The unit that the name states, as `duration_ms` does.


class Header(NamedTuple):
    line: int  # Lines count from 1.
    delimiter: str
    cells: list[str]
    columns: dict[str, Column]  # By role, such as "duration". The "arrival" may hold end times.
    keys: list[int]
    layout: Layout  # The user's options, and those that a known format implies.


def find_header(head: Sequence[str], layout: Layout) -> Header:
    """Find the header among a file's first lines, below any title."""
    misses = []
    for line, text in enumerate(head, 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True)) or [""]
            header, missing = _as_header(line, delimiter, cells, layout)
            if not missing:
                return header
            misses.append((-bool(text.strip()), len(missing), -len(cells), line, missing))
    *_, line, missing = min(misses)  # The error is about the line that came closest.
    if "\0" in head[line - 1] or "\0" in head[0]:
        raise InvalidInput("it is not UTF-8 text: save it as CSV in UTF-8, plain or gzipped")
    found = excerpt(head[line - 1].strip(), 200)
    raise InvalidInput(f"{'; '.join(missing)}. Line {line} has {found}")


def _as_header(
    line: int, delimiter: str, cells: list[str], layout: Layout
) -> tuple[Header, list[str]]:
    """Try a row as the CSV header. Also return the problems, such as missing columns, if any."""
    names = [_plain(cell) for cell in cells]
    if set(names) >= _AZURE and not layout.arrival_column:
        layout = layout._replace(
            end_column=layout.end_column or "end_timestamp",
            key_column=layout.key_column or ("app", "func"),
            unit=layout.unit or "s",
        )
    stems, units = zip(*map(_split_unit, names), strict=True)
    # A bare `step` column is more often a name or a number than a time, so it must have a unit.
    timed = any(stem == "step" and unit for stem, unit in zip(stems, units, strict=True))
    wanted = [
        ("arrival", layout.end_column or layout.arrival_column),
        ("duration", layout.duration_column),
        *(("key", name) for name in layout.key_column or [None]),
        ("size", layout.size_column),
        ("priority", layout.priority_column),
        ("tenant", layout.tenant_column),
        ("step", layout.step_column if timed else layout.step_column or ""),
        ("args", layout.args_column or ""),
    ]
    header, missing = Header(line, delimiter, cells, {}, [], layout), []
    for role, named in wanted:
        required = role in ("arrival", "duration", "key")
        if named:
            found = [at for at, name in enumerate(names) if name == _plain(named)]
        else:
            usual = _USUAL_NAMES[role] if required or named is None else ()
            matches = ([at for at, stem in enumerate(stems) if stem == name] for name in usual)
            found = next(filter(None, matches), [])
        if len(found) > 1:
            missing.append(f"{len(found)} columns could be the {role}: rename all but one")
        elif found and role == "key":
            header.keys.append(found[0])
        elif found:
            header.columns[role] = Column(found[0], cells[found[0]].strip(), units[found[0]])
        elif named:
            missing.append(f"no column is named {named!r}")
        elif required:
            missing.append(f"no {role} column: name it with --{role}-column")
    return header, missing


def _plain(name: str) -> str:
    """Normalize a name, so that `Duration (ms)`, `durationMs` and `DURATION_MS` are equal."""
    return "_".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _split_unit(name: str) -> tuple[str, str | None]:
    stem, _, last = name.rpartition("_")
    return (stem, UNIT_WORDS[last]) if last in UNIT_WORDS else (name, None)
