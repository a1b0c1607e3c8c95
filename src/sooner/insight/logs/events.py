"""Finds the JSON events in a log file, and the numbers and times in them."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from math import nan
from typing import Any, TypeVar

import msgspec

from sooner.errors import InvalidInput
from sooner.support.reading import Source, blaming, lines, open_text

MAX_ARRAY = 2**28  # characters: an array is read whole
MAX_SECONDS = 1e10  # three centuries: anything greater is no time, and no duration
EXACT = 2**52  # a hash below this fits a float
_OBJECT = re.compile(r'\{\s*"')
_ARRAY = re.compile(rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"')
_ZONED_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:?\d\d)")
_RECORD_TIMES = ("timestamp", "time", "__REALTIME_TIMESTAMP")  # of Loki, Docker and journald

Event = TypeVar("Event")


def read_lines(source: Source) -> Iterator[str]:
    """Yield a log's lines, or its elements if it was saved as one JSON array."""
    with blaming(source), open_text(source, errors="replace") as text:
        if _ARRAY.match(text.buffer.peek(64)):
            yield from _elements(text.read(MAX_ARRAY))
        yield from lines(text)


def _elements(text: str) -> Iterable[str]:
    if len(text) == MAX_ARRAY:
        raise InvalidInput(
            f"its JSON array is over {MAX_ARRAY:,} characters; "
            "put one object on each line, as `jq -c '.[]'` does"
        )
    try:
        return (str(each, "utf-8") for each in msgspec.json.decode(text, type=list[msgspec.Raw]))
    except (msgspec.DecodeError, RecursionError):  # a log may merely begin with such a line
        return io.StringIO(text)


def find(line: str, decode: Callable[[str], Event]) -> Event | None:
    """Decode the JSON object that ends a line, after any journal prefix or label set."""
    position = tries = 0
    # A prefix has few braces, and a broken line must not cost many passes.
    while tries < 4 and (found := _OBJECT.search(line, position)):
        try:
            return decode(line[found.start() :])
        except (msgspec.DecodeError, RecursionError):
            position, tries = found.end(), tries + 1
    return None


def number(value: Any, limit: float = MAX_SECONDS) -> float:
    """Give NaN for anything but a plausible number, or its text. To Python, `true` is one."""
    if type(value) is str:
        with suppress(ValueError):
            value = float(value)
    plausible = (type(value) is float or type(value) is int) and abs(value) < limit
    return value if plausible else nan


def timestamp(value: Any) -> float:
    """Read an ISO 8601 time, in UTC unless it says otherwise, or an epoch time; else give NaN."""
    if type(value) is not str or value.replace(".", "", 1).isdigit():
        epoch = number(value, MAX_SECONDS * 1e9)
        while abs(epoch) >= MAX_SECONDS:  # milliseconds, microseconds or nanoseconds
            epoch /= 1000
        return epoch
    try:
        time = datetime.fromisoformat(value.removesuffix(" UTC"))
    except ValueError:
        return nan
    seconds = (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    return seconds if 0 <= seconds < MAX_SECONDS else nan


def collected_at(line: str, record: dict[str, Any] | None) -> float:
    """Read the time that a collector put before a line, or in its record of it; else give NaN."""
    if record:
        return timestamp(next((record[key] for key in _RECORD_TIMES if key in record), None))
    return timestamp(found[0]) if (found := _ZONED_TIME.match(line)) else nan
