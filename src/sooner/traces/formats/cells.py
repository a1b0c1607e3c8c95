"""Numbers, spans and dates as people and spreadsheets write them. What is ambiguous is refused."""

import math
import re
from array import array
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from sooner.errors import InvalidInput
from sooner.support.text import UNIT_WORDS, UNITS, excerpt
from sooner.traces.trace import Floats

_GROUPING = {".": ",", ",": "."}
_NUMBER = r"[-+]?([1-9]\d?\d?([%s\s']\d{3})+|\d*)([%s]\d*)?([eE][-+]?\d+)?"
_NUMBERS = {point: re.compile(_NUMBER % (group, point)) for point, group in _GROUPING.items()}

_WITH_UNIT = re.compile(r"([^a-z]*\d)\s?([^\W\d]+)", re.IGNORECASE)
_INTERVAL = re.compile(r"(?:(\d+) days?,? )?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")

_MOMENT = re.compile(
    r"(?P<day>.{6,30}?),?(?:[T\s]\s?(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?\s?(?P<half>[AP]M)?\s?"
    r"(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?(?: [A-Z]+)?)?)?",
    re.IGNORECASE,
)
_DAY_PATTERNS = (
    *("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
    *("%d %b %y", "%a %d %b %Y"),
)
_YEAR_FIRST = "%y %m %d"  # This is tried only if asked for, since most short dates would fit it.
_ORDERED_DAY_PATTERNS = {
    "dmy": ("%d %m %Y", "%d %m %y"),
    "mdy": ("%m %d %Y", "%m %d %y"),
    "ymd": (_YEAR_FIRST,),
}


class Numbers:
    """Parses a file's numbers. The decimal separator is given, or else inferred from a sample."""

    def __init__(
        self, sample: Iterable[str], decimal: str | None, doubt_points: bool = False
    ) -> None:
        """If the decimal separator stays unknown, refuse 1,250, and 1.250 too if `doubt_points`."""
        self._decimal = decimal or _find_decimal([split_unit(cell)[0] for cell in sample])
        self._doubted = "" if self._decimal else ",." if doubt_points else ","
        self._plain = self._decimal != "," and "." not in self._doubted

    def __call__(self, cell: str, name: str) -> float:
        try:
            value = float(cell) if self._plain else self._normalized(cell, name)
        except ValueError:
            value = self._normalized(cell, name)
        if not math.isfinite(value):
            raise InvalidInput(f"{name} must be a finite number, got {excerpt(cell)}")
        return value

    def _normalized(self, cell: str, name: str) -> float:
        decimal, text = self._decimal or ".", cell.strip().replace("\N{MINUS SIGN}", "-")
        if any(doubted in text for doubted in self._doubted) and is_number(text):
            raise InvalidInput(
                f"the separator in {name} {excerpt(cell)} may be for decimals or for thousands: "
                "give --decimal , or --decimal ."
            )
        if _NUMBERS[decimal].fullmatch(text):
            with suppress(ValueError):
                return float(re.sub(rf"[{_GROUPING[decimal]}\s']", "", text).replace(decimal, "."))
        hint = f" where other numbers have {decimal!r} for decimals" if is_number(text) else ""
        raise InvalidInput(f"{name} must be a plain number, got {excerpt(cell)}{hint}")


def _find_decimal(sample: list[str]) -> str | None:
    """Return the decimal separator of the first number that can be read in only one way."""
    for cell in sample:
        fitting = [decimal for decimal, pattern in _NUMBERS.items() if pattern.fullmatch(cell)]
        if len(fitting) == 1:
            return fitting[0]
    return None


def is_number(cell: str) -> bool:
    return any(map(str.isdigit, cell)) and any(p.fullmatch(cell) for p in _NUMBERS.values())


def split_unit(cell: str) -> tuple[str, str | None]:
    match = _WITH_UNIT.fullmatch(cell.strip())
    unit = UNIT_WORDS.get(match[2].casefold()) if match else None
    return match[1] if match and unit else cell.strip(), unit


def is_span(cell: str) -> bool:
    return bool(split_unit(cell)[1] or _INTERVAL.fullmatch(cell.strip()))


def span(number: Numbers, cell: str, name: str) -> float:
    """Read the seconds in a cell that states its own unit, such as `35 ms` or `0:01:02.5`."""
    if match := _INTERVAL.fullmatch(cell.strip()):
        days, hours, minutes, seconds = (float(n.replace(",", ".")) for n in match.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    amount, unit = split_unit(cell)
    if unit is None:
        raise InvalidInput(f"{name} must be a time such as 35 ms or 0:01:02, got {excerpt(cell)}")
    return number(amount, name) * UNITS[unit]


class Dates:
    """Reads a column of dates. A date with no zone is in UTC.

    Only the whole column can tell whether 03/04 is in March or in April. So calling this with a
    cell returns only its time of day, and `days` gives the days once every cell has been read.
    """

    def __init__(self, order: str | None) -> None:
        self._patterns = list(_DAY_PATTERNS)
        for name in [order] if order else ["dmy", "mdy"]:
            self._patterns += _ORDERED_DAY_PATTERNS[name]
        self._order = order
        self._days: dict[str, int] = {}
        self._day_ids = array("q")

    def __call__(self, cell: str, name: str) -> float:
        match = _MOMENT.fullmatch(cell.strip())
        if not match or not (match["day"] in self._days or self._admit(match["day"])):
            like = "a date like those above" if self._days else "a number or a date"
            raise InvalidInput(
                f"{name} must be {like}, such as 2025-01-31 14:30:05, got {excerpt(cell)}"
            )
        day, hour, minute, second, half, sign, zone_hours, zone_minutes = match.groups("0")
        self._day_ids.append(self._days[day])
        hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half[0] in "Pp")
        zone = (int(zone_hours) * 60 + int(zone_minutes)) * (-1 if sign == "-" else 1)
        return (hours * 60 + int(minute) - zone) * 60 + float(second.replace(",", "."))

    def days(self) -> Floats:
        """Return the start of each cell's day, in seconds since the epoch."""
        for day in self._days:
            if len({_midnight(day, pattern) for pattern in self._patterns}) > 1:
                raise InvalidInput(
                    f"the date {day!r} may have its day or its month first: "
                    "give --date-order dmy, mdy or ymd"
                )
        starts, year_first = (
            np.array([_midnight(day, pattern) for day in self._days], np.float64)
            for pattern in (self._patterns[0], _YEAR_FIRST)
        )
        if not self._order and np.ptp(year_first) < np.ptp(starts) / 2:
            raise InvalidInput(
                f"the date {next(iter(self._days))!r} may have its year first: "
                "give --date-order ymd, dmy or mdy"
            )
        return np.take(starts, self._day_ids)

    def _admit(self, day: str) -> bool:
        self._patterns = [p for p in self._patterns if _midnight(day, p) is not None]
        if self._patterns:
            self._days[day] = len(self._days)
        return bool(self._patterns)


def _midnight(day: str, pattern: str) -> float | None:
    words = " ".join(re.findall(r"\w+", day))
    try:
        return datetime.strptime(words, pattern).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None
