"""Reads each value in a job's arguments as a category and as an amount, to predict run time."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any
from zlib import crc32

import msgspec

from sooner.codec.secrets import SEALED

Path = tuple[str | int, ...]  # The keys that lead to one value. () means the whole call.

MAX_PATHS = 100  # This many of a job's values are read, the shallowest first.
MAX_DEPTH = 5
MAX_KEYS = 64  # Of a larger mapping, only the length is read.
MAX_ITEMS = 8  # Of a longer list, only the length is read.
MAX_CATEGORY = 200  # Of text with more characters, only the length is read.

_PRIME = 2**32 - 5
# This matches a key that looks like a field's name: unlike an id, it has at most one short number.
_NAME = re.compile(r"(?!.*\d(\D+\d|\d{4}))[^\W\d][\w-]{0,39}")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class Reading(msgspec.Struct, frozen=True, gc=False):
    """One value as the learner sees it. A field is 0 if it does not apply to the value."""

    category: int  # A checksum of the value. It is never stored.
    amount: float  # A number's magnitude, or the length of text or of a collection.
    is_length: bool = False


NOTHING = Reading(0, 0.0)


def read(value: Any) -> Reading:
    """Reduce a JSON value to a category (a checksum) and an amount (its magnitude or length)."""
    kind = type(value)
    if kind is str:
        length = len(value)
        if (value[4:5] == "-" and _DATE.match(value)) or (value[:1] == "$" and SEALED.match(value)):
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
    """Decode a job's arguments. Bad JSON counts as empty, so that prediction never fails a job."""
    try:
        return msgspec.json.decode(payload, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {}


def read_all(payload: str) -> dict[Path, Reading]:
    """Summarize each nested value in a job's JSON arguments, by path, up to the `MAX_*` limits."""
    found: dict[Path, Reading] = {(): Reading(0, len(payload), True)}
    holders: deque[tuple[Path, Any]] = deque([((), parse(payload))])
    while holders:
        above, holder = holders.popleft()
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if len(found) > MAX_PATHS:
                return found
            if isinstance(key, str) and not _NAME.fullmatch(key):
                continue  # A key unlike a field name may be user data, and paths get stored.
            path = (*above, key)
            found[path] = read(value)
            most = MAX_KEYS if isinstance(value, dict) else MAX_ITEMS
            if type(value) in (dict, list) and len(value) <= most and len(path) < MAX_DEPTH:
                holders.append((path, value))
    return found


def reader(payload: str) -> Callable[[Path], Reading]:
    """Return a function that reads one value of the arguments, as `read_all` would.

    The path ("page", 0) leads to `arguments["page"][0]`. The empty path reads the JSON's length.
    """
    parsed = parse(payload)

    def read_at(path: Path) -> Reading:
        value: Any = parsed
        for depth, key in enumerate(path):
            if type(value) is dict and (not depth or len(value) <= MAX_KEYS):
                value = value.get(key)
            elif type(value) is list and type(key) is int and key < len(value) <= MAX_ITEMS:
                value = value[key]
            else:
                return NOTHING
        return read(value) if path else Reading(0, len(payload), True)

    return read_at
