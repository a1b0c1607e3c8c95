"""Finds the JSON events in a log's lines, and the numbers and times in them."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from math import nan
from typing import Any, TypeVar

import msgspec

MAX_SECONDS = 1e10  # This is three centuries. A greater number is neither a time nor a duration.
EXACT = 2**52  # A hash is reduced below this, so that a float holds it exactly.
_OBJECT = re.compile(r'\{\s*"')
_ZONED_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:?\d\d)")
_RECORD_TIMES = ("timestamp", "time", "__REALTIME_TIMESTAMP")  # Loki's, Docker's and journald's.

Event = TypeVar("Event")


def find(line: str, decode: Callable[[str], Event]) -> Event | None:
    """Decode the JSON object that ends a log line, skipping any prefix such as journald's."""
    position = tries = 0
    # Try only four opening braces: a prefix has few, and a broken line must not cost many parses.
    while tries < 4 and (found := _OBJECT.search(line, position)):
        try:
            return decode(line[found.start() :])
        except (msgspec.DecodeError, RecursionError):
            position, tries = found.end(), tries + 1
    return None


def number(value: Any, limit: float = MAX_SECONDS) -> float:
    """Read a JSON number, or one written as text. Give NaN for a boolean or any other value."""
    if type(value) is str:
        with suppress(ValueError):
            value = float(value)
    plausible = (type(value) is float or type(value) is int) and abs(value) < limit
    return value if plausible else nan


def timestamp(value: Any) -> float:
    """Read an ISO 8601 time, in UTC unless it says otherwise, or an epoch time; else give NaN."""
    if type(value) is not str or value.replace(".", "", 1).isdigit():
        epoch = number(value, MAX_SECONDS * 1e9)
        while abs(epoch) >= MAX_SECONDS:  # The time is in milliseconds, or in a finer unit.
            epoch /= 1000
        return epoch
    try:
        time = datetime.fromisoformat(value.removesuffix(" UTC"))
    except ValueError:
        return nan
    seconds = (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    return seconds if 0 <= seconds < MAX_SECONDS else nan


def collected_at(line: str, record: dict[str, Any] | None) -> float:
    """Read the time a log collector added, as a line prefix or in its JSON `record`; else NaN."""
    if record:
        return timestamp(next((record[key] for key in _RECORD_TIMES if key in record), None))
    return timestamp(found[0]) if (found := _ZONED_TIME.match(line)) else nan
