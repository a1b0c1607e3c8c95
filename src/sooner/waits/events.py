"""Finds the JSON events in a log file, and the numbers and times in them."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import partial
from math import nan
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from sooner.errors import InvalidInput

MAX_LINE = 2**24  # characters
MAX_ARRAY = 2**28  # characters: an array is read whole
MAX_SECONDS = 1e10  # three centuries: anything greater is no time, and no duration
_OBJECT = re.compile(r'\{\s*"')
_ARRAY = re.compile(rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"')

Event = TypeVar("Event")
Source = str | PathLike[str]


def read_lines(source: Source) -> Iterator[str]:
    """Yield a log's lines, or its elements if it was saved as one JSON array."""
    with ExitStack() as stack:
        file = sys.stdin.buffer if source == "-" else stack.enter_context(Path(source).open("rb"))
        buffered = io.BufferedReader(cast(io.RawIOBase, file))
        stack.callback(buffered.detach)  # standard input is not ours to close
        magic = buffered.peek(2)[:2]
        if magic in (b"\xff\xfe", b"\xfe\xff"):
            raise InvalidInput(f"cannot read {source}: it is UTF-16; save it as UTF-8")
        stream = gzip.GzipFile(fileobj=buffered) if magic == b"\x1f\x8b" else buffered
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="replace")
        stack.callback(text.detach)
        try:
            if _ARRAY.match(stream.peek(64)):
                yield from _elements(text.read(MAX_ARRAY), source)
            for line in iter(partial(text.readline, MAX_LINE), ""):
                if len(line) == MAX_LINE:
                    raise InvalidInput(
                        f"cannot read {source}: a line is over {MAX_LINE:,} characters; "
                        "a log has one JSON object on each line"
                    )
                yield line
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InvalidInput(f"cannot read {source}: its gzip data is damaged: {error}") from None


def _elements(text: str, source: Source) -> Iterable[str]:
    if len(text) == MAX_ARRAY:
        raise InvalidInput(
            f"cannot read {source}: its JSON array is over {MAX_ARRAY:,} characters; "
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


def moment(value: Any) -> float:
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
