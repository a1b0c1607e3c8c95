"""What a job's arguments tell of it: each value, as a category and as an amount."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any
from zlib import crc32

import msgspec

Path = tuple[str | int, ...]  # from the arguments down to one value; empty for all of them

MAX_PATHS = 100  # of one job, the shallowest first
MAX_DEPTH = 5
MAX_KEYS = 64  # a larger mapping is data, not a record: it has a length and no fields
MAX_ITEMS = 8  # a longer list is not a tuple: it has a length and no fields
MAX_CATEGORY = 200  # characters; longer text only has a length

_PRIME = 2**32 - 5
# A field's name has at most one short number in it. Ids and tokens have more.
_NAME = re.compile(r"(?!.*\d(\D+\d|\d{4}))[^\W\d][\w-]{0,39}")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class Reading(msgspec.Struct, frozen=True, gc=False):
    """Each part is 0 where the value is no such thing."""

    category: int  # a checksum of the value, which is never stored
    amount: float  # a number's magnitude, or a length
    is_length: bool = False


NOTHING = Reading(0, 0.0)


def read(value: Any) -> Reading:
    """Read a JSON value."""
    kind = type(value)
    if kind is str:
        length = len(value)
        if value[4:5] == "-" and _DATE.match(value):
            return NOTHING
        short = length <= MAX_CATEGORY
        return Reading(crc32(value.encode("utf-8", "replace"), 1) if short else 0, length, True)
    if kind is int or kind is float:
        amount = abs(value)
        return Reading(hash(value) % _PRIME + 3, amount if amount < 1e300 else 1e300)
    if kind is bool:
        return Reading(1 + value, 0.0)
    return Reading(0, len(value), True) if kind is list or kind is dict else NOTHING


def parse(payload: str) -> dict[str, Any]:
    """A job's arguments as JSON values. Hints must fail no job, so what is unreadable is empty."""
    try:
        return msgspec.json.decode(payload, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {}


def read_all(payload: str) -> dict[Path, Reading]:
    """Read every value within the limits."""
    found: dict[Path, Reading] = {(): Reading(0, len(payload), True)}
    holders: deque[tuple[Path, Any]] = deque([((), parse(payload))])
    while holders:
        above, holder = holders.popleft()
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if len(found) > MAX_PATHS:
                return found
            if isinstance(key, str) and not _NAME.fullmatch(key):
                continue  # such a key is itself a value, and paths are stored and shown
            path = (*above, key)
            found[path] = read(value)
            most = MAX_KEYS if isinstance(value, dict) else MAX_ITEMS
            if type(value) in (dict, list) and len(value) <= most and len(path) < MAX_DEPTH:
                holders.append((path, value))
    return found


def reader(payload: str) -> Callable[[Path], Reading]:
    readings = read_all(payload)
    return lambda path: readings.get(path, NOTHING)
