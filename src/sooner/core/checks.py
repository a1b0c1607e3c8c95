"""Checking the options that users give, with errors that name the option."""

import math
import re
import sys
import time
from datetime import UTC, datetime, timedelta
from numbers import Integral, Real
from typing import Any, TypeGuard
from uuid import UUID

import msgspec

from sooner.codec import secrets
from sooner.codec.values import holds_secret, is_model, to_plain
from sooner.core.records import Due
from sooner.errors import InvalidInput

Seconds = float | timedelta
When = datetime | Seconds
RetryAfter = When | str | bytes | None
Tenant = str | int | UUID

MAX_NAME = 255
MAX_SECONDS = 100 * 366 * 86400
_TIMESTAMPS = 1e9  # as a delay this is 31 years, so such a number is surely a timestamp
_UNITS = {
    0.001: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_PERIODS = {unit: length for length, units in _UNITS.items() for unit in units.split()}


def _is_number(value: object) -> TypeGuard[float]:
    """Accept real numbers, but not a bool, nor a NumPy `timedelta64`, whose unit would be lost."""
    return issubclass(type(value), Real) and type(value).__name__ not in ("bool", "timedelta64")


def seconds(value: Any, option: str, *, positive: bool = False) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not _is_number(value):
        raise InvalidInput(f"{option} must be seconds or a timedelta, got {type(value).__name__}")
    if not 0 <= value <= MAX_SECONDS or (positive and not value):
        least = "more than 0" if positive else "from 0"
        raise InvalidInput(f"{option} must be {least} seconds up to 100 years, got {value}")
    return float(value)


def when(value: object, option: str) -> datetime | float:
    """Check an aware datetime, or seconds from now. A time in the past means now."""
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise InvalidInput(
                f"{option} got {value}, which has no time zone: give it a tzinfo, or use"
                " datetime.now(UTC)"
            )
        if value.timestamp() - time.time() > MAX_SECONDS:
            raise InvalidInput(f"{option} must be within 100 years, got {value}")
        return value
    if isinstance(value, timedelta):
        return seconds(max(value, timedelta()), option)
    if not _is_number(value):
        raise InvalidInput(
            f"{option} must be a datetime with a time zone, a timedelta or seconds from now,"
            f" got {type(value).__name__}"
        )
    if (delay := seconds(0.0 if value < 0 else value, option)) >= _TIMESTAMPS:
        raise InvalidInput(
            f"{option} takes seconds from now, and {value} looks like a timestamp:"
            " give datetime.fromtimestamp(value, UTC)"
        )
    return delay


def due(moment: datetime | float) -> Due:
    if isinstance(moment, datetime):
        return Due(max(0.0, moment.timestamp() - time.time()), moment.timestamp())
    return Due(moment)


def retry_after(value: RetryAfter) -> float | None:
    """Return a delay in seconds. Text comes from a server's header, so bad text only gives None."""
    if not isinstance(value, str | bytes):
        return None if value is None else due(when(value, "Retry's delay")).delay
    from email.utils import parsedate_to_datetime

    text = value if isinstance(value, str) else value.decode("latin-1")
    try:
        try:
            return due(when(float(text), "Retry-After")).delay
        except ValueError:
            date = parsedate_to_datetime(text)
            return due(when(date.replace(tzinfo=date.tzinfo or UTC), "Retry-After")).delay
    except (ValueError, OverflowError):
        return None


def whole(value: object, option: str, least: int, most: int = 2**31 - 1) -> int:
    if not (_is_number(value) and least <= value <= most and isinstance(value, Integral)):
        raise InvalidInput(f"{option} must be a whole number from {least} to {most}, got {value!r}")
    return int(value)


def name(value: object, option: str, *, empty: bool = False) -> str:
    """Check a queue, a label or the like: short text with no control characters."""
    if not isinstance(value, str):
        raise InvalidInput(f"{option} must be str, got {type(value).__name__}")
    if len(value) > MAX_NAME or not (value or empty):
        raise InvalidInput(f"{option} must be 1 to {MAX_NAME} characters long, got {len(value)}")
    if not value.isprintable():
        raise InvalidInput(f"{option} must hold only printable characters, got {value!r}")
    return str.__str__(value)


def tenant(value: object, option: str = "tenant") -> str:
    """Check a tenant's name. A number or a UUID names the same tenant as its text does."""
    if isinstance(value, Integral | UUID) and not isinstance(value, bool):
        return str(value)
    return name(value, option)


def number(value: object, what: str, *, least: float, most: float = sys.float_info.max) -> float:
    try:
        real = math.nan if isinstance(value, str | bytes) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        real = math.nan
    if not least <= real <= most:
        bounds = f"{least:g} or more" if most == sys.float_info.max else f"{least:g} to {most:g}"
        raise InvalidInput(f"{what} must be a number, {bounds}, got {value!r:.50}")
    return real


def weight(value: object) -> float:
    return number(value, "a weight", least=0.001, most=1e6)


def size(value: object) -> float | None:
    return None if value is None else number(value, "a size hint", least=0)


def rate(value: object, option: str = "rate") -> float:
    """Return a rate, such as `10`, `"100/m"` or `"5/10s"`, in starts per second."""
    amount, period = rate_parts(value, option)
    return amount / period


def rate_parts(value: object, option: str = "rate") -> tuple[float, float]:
    """Split a rate into its amount and its period in seconds: "100/m" gives (100, 60)."""
    text = value.lower().replace(" ", "") if isinstance(value, str) else f"{value}/s"
    match = re.fullmatch(r"(\d+\.?\d*(?:e[+-]\d+)?)/([1-9]\d*)?([a-z]+)", text)
    if not match or match[3] not in _PERIODS or not 0 < float(match[1]) < math.inf:
        raise InvalidInput(
            f"{option} must be starts a second, or like '10/s', '100/m' or '1/250ms', got {value!r}"
        )
    return float(match[1]), int(match[2] or 1) * _PERIODS[match[3]]


def key(value: object, option: str = "a key") -> str:
    """Turn a coalescing key or a lock into text. Equal values give equal text in any process."""
    try:
        plain = msgspec.to_builtins(value, enc_hook=_to_key, order="deterministic")
        text = plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()
        size = len(text.encode())
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{option} must be text or a JSON value: {error}") from None
    if secrets.COMPARABLE.search(text.encode()):
        try:
            return secrets.digest(text.encode())
        except InvalidInput as error:
            raise InvalidInput(f"cannot store {option}: {error}") from None
    if any(mask in text for mask in secrets.MASKS) and secrets.ciphers():
        raise InvalidInput(
            f"{option} holds a secret as it prints, which is the same for every secret:"
            " give the secret itself, or a tuple that holds it, in place of an f-string"
        )
    # A key is hashed if it is too long for an index, or has a NUL, which PostgreSQL cannot store.
    if size <= MAX_NAME and "\0" not in text:
        return text
    from hashlib import sha256  # here, because it is slow to import

    return sha256(text.encode()).hexdigest()


def _to_key(value: Any) -> object:
    if secrets.is_secret(type(value)):
        return secrets.comparable(value.get_secret_value())
    return dict(iter(value)) if is_model(type(value)) and holds_secret(value) else to_plain(value)
