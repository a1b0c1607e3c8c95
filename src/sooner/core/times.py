"""Reading the times that users give: when a job is due, and a server's Retry-After."""

import time
from datetime import UTC, datetime, timedelta
from numbers import Real

from sooner.core import checks
from sooner.core.records import Due
from sooner.errors import InvalidInput

When = datetime | checks.Seconds
RetryAfter = When | str | bytes | None

# A number this large would be over 31 years from now, so it is surely a timestamp given by mistake.
_TIMESTAMPS = 1e9


def when(value: object, option: str) -> datetime | float:
    """Check an aware datetime, or seconds from now. A time in the past means now."""
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise InvalidInput(
                f"{option} got {value}, which has no time zone: give it a tzinfo, or use"
                " datetime.now(UTC)"
            )
        if value.timestamp() - time.time() > checks.MAX_SECONDS:
            raise InvalidInput(f"{option} must be within 100 years, got {value}")
        return value
    if isinstance(value, timedelta):
        return checks.seconds(max(value, timedelta()), option)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InvalidInput(
            f"{option} must be a datetime with a time zone, a timedelta or seconds from now,"
            f" got {type(value).__name__}"
        )
    if (seconds := checks.seconds(0.0 if value < 0 else value, option)) >= _TIMESTAMPS:
        raise InvalidInput(
            f"{option} takes seconds from now, and {value} looks like a timestamp:"
            " give datetime.fromtimestamp(value, UTC)"
        )
    return seconds


def due(moment: datetime | float) -> Due:
    if isinstance(moment, datetime):
        return Due(max(0.0, moment.timestamp() - time.time()), moment.timestamp())
    return Due(moment)


def retry_after(value: RetryAfter) -> float | None:
    """Return a delay in seconds. A header is not the user's own, so a bad one gives None."""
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
