"""Which columns of a CSV trace hold what, and in which units."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sooner.errors import InvalidInput

UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
UNIT_WORDS = {
    word: unit
    for unit, words in {
        "ns": "ns nanos nanoseconds",
        "us": "us μs usec micros microseconds",
        "ms": "ms msec millis milliseconds",
        "s": "s sec secs seconds",
        "min": "min mins minutes",
        "h": "h hours",
        "d": "days",
    }.items()
    for word in words.split()
}
_USUAL_NAMES = {
    "arrival": ("arrival", "arrival_time", "arrived_at", "enqueued_at", "submit_time"),
    "duration": ("duration", "runtime", "run_time"),
    "key": ("key", "task", "task_name"),
    "size": ("size",),
    "priority": ("priority",),
    "tenant": ("tenant",),
    "step": ("step",),
}
_AZURE = {"app", "func", "end_timestamp", "duration"}


class Layout(NamedTuple):
    """What the user says of a file. Whatever is None is read off the file; "" means no column."""

    arrival_column: str | None = None
    end_column: str | None = None  # in place of arrivals, which are then end minus duration
    duration_column: str | None = None
    key_column: tuple[str, ...] = ()
    size_column: str | None = None
    priority_column: str | None = None
    tenant_column: str | None = None
    step_column: str | None = None
    args_column: str | None = None  # read only if it is named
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


class Columns(NamedTuple):
    """The index of each column in a row."""

    time: int
    duration: int
    keys: list[int]
    size: int | None
    priority: int | None
    tenant: int | None
    step: int | None
    args: int | None
    time_is_end: bool
    time_unit: str | None  # None if unstated; dates need none
    time_unit_is_shared: bool  # it comes from --unit, which may have been meant for durations
    duration_unit: str | None
    step_unit: str | None


class MissingColumns(InvalidInput):
    """The row is not the header, or the header lacks these."""

    def __init__(self, missing: list[str]) -> None:
        super().__init__("; ".join(missing))
        self.count = len(missing)


def find_columns(header: Sequence[str], layout: Layout) -> Columns:
    names = [_plain(cell) for cell in header]
    if set(names) >= _AZURE and not layout.arrival_column:
        layout = layout._replace(
            end_column=layout.end_column or "end_timestamp",
            key_column=layout.key_column or ("app", "func"),
            unit=layout.unit or "s",
        )
    stems, units = zip(*map(_split_unit, names), strict=True)
    missing: list[str] = []

    def find(role: str, named: str | None, required: bool = True) -> int | None:
        if named:
            found = [at for at, name in enumerate(names) if name == _plain(named)]
        else:
            usual = _USUAL_NAMES[role] if required or named is None else ()
            matches = ([at for at, stem in enumerate(stems) if stem == name] for name in usual)
            found = next(filter(None, matches), [])
        if len(found) > 1:
            missing.append(f"{len(found)} columns could be the {role}: rename all but one")
        elif not found and named:
            missing.append(f"no column is named {named!r}")
        elif not found and required:
            missing.append(f"no {role} column: name it with --{role}-column")
        return found[0] if found else None

    time = find("arrival", layout.end_column or layout.arrival_column)
    duration = find("duration", layout.duration_column)
    keys = [find("key", name) for name in layout.key_column or [None]]
    size = find("size", layout.size_column, required=False)
    priority = find("priority", layout.priority_column, required=False)
    tenant = find("tenant", layout.tenant_column, required=False)
    # A bare `step` column is more often a name or a number than a time, so it must have a unit.
    timed = any(stem == "step" and unit for stem, unit in zip(stems, units, strict=True))
    named = "" if layout.step_column is None and not timed else layout.step_column
    step = find("step", named, required=False)
    args = find("args", layout.args_column or "", required=False)
    if missing or time is None or duration is None:
        raise MissingColumns(missing)
    if layout.unit and units[time] and units[duration] not in (None, layout.unit):
        raise InvalidInput(f"--unit {layout.unit} contradicts the column {header[duration]!r}")
    return Columns(
        time=time,
        duration=duration,
        keys=[key for key in keys if key is not None],
        size=size,
        priority=priority,
        tenant=tenant,
        step=step,
        args=args,
        time_is_end=bool(layout.end_column),
        time_unit=layout.arrival_unit or units[time] or layout.unit,
        time_unit_is_shared=not (layout.arrival_unit or units[time]),
        duration_unit=units[duration] or layout.unit,
        step_unit=None if step is None else units[step] or layout.unit,
    )


def _plain(name: str) -> str:
    """`Duration (ms)`, `durationMs` and `DURATION_MS` are one name."""
    return "_".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _split_unit(name: str) -> tuple[str, str | None]:
    stem, _, last = name.rpartition("_")
    return (stem, UNIT_WORDS[last]) if last in UNIT_WORDS else (name, None)
