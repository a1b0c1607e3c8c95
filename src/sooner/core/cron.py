"""When a cron expression, or an interval such as `@every 90s`, fires."""

import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, timezone
from itertools import count, islice, takewhile
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from sooner.core import checks
from sooner.errors import InvalidInput

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_FIELD_SIZES = (7, 12, 31, 24, 60, 60)  # how many values each field has, from weekday to second


class Cron:
    """A schedule's ticks. When the clocks change, a fixed time fires once, as in Debian's cron."""

    MAX_COUNTED = 100

    def __init__(
        self, expression: str, tz: str | ZoneInfo | timezone = UTC, *, stored: bool = False
    ) -> None:
        """Parse `expression`. Unless `stored`, refuse a step too big for its field, like `*/90`."""
        text = str(expression).strip().lower()
        self.expression = _NICKNAMES.get(text, expression)
        try:  # the zone is looked up by its name, because the name is what gets stored
            if tz == "UTC":  # this works even on a machine that has no time zone database
                tz = UTC
            elif isinstance(tz, str) and re.fullmatch(r"[+-]\d{4,6}", tz):
                tz = timezone(datetime.strptime(tz, "%z").utcoffset() or timedelta())
            self.zone = tz if isinstance(tz, timezone) else ZoneInfo(str(getattr(tz, "key", tz)))
        except (KeyError, ValueError, OSError):
            raise InvalidInput(
                f"unknown time zone {tz!r}: give a name like 'Europe/Paris', or a ZoneInfo"
            ) from None
        self._interval = 0.0
        if every := re.fullmatch(r"@every +([1-9]\d*)([smhd])", text):
            self._interval = checks.seconds(float(every[1]) * _UNITS[every[2]], "an interval")
            return
        try:
            # CronSim handles a change of clocks as Debian does only if the expression has no field
            # for seconds. So it finds the minutes, and we add the seconds.
            self._seconds = sorted(CronSim(self.expression, datetime.now(UTC)).seconds)
            self._minutes = " ".join(self.expression.split()[-5:])
            self.next_after(datetime.now(UTC).timestamp())
        except (CronSimError, StopIteration, AttributeError) as error:
            cause = str(error) or "it never fires"
            raise InvalidInput(f"bad cron expression {expression!r}: {cause}") from None
        for field, size in zip(reversed(text.split()), _FIELD_SIZES, strict=False):
            step = max(map(int, re.findall(r"/(\d+)", field)), default=0)
            if step > size and not stored:
                raise InvalidInput(
                    f"bad cron expression {expression!r}: a step of {step} is too long for a field"
                    f" that starts again after {size}; use app.every(seconds), or like '@every 90s'"
                )

    @property
    def zone_name(self) -> str:
        """The zone as text, which `Cron` accepts as its `tz`."""
        if isinstance(self.zone, ZoneInfo):
            return self.zone.key
        return "UTC" if self.zone == UTC else f"{datetime.now(self.zone):%z}"

    def next_after(self, at: float) -> float:
        return next(self._after(at))

    def between(self, start: float, end: float) -> list[float]:
        """Return the first MAX_COUNTED ticks that are not before `start`, and are before `end`."""
        ticks = takewhile(lambda tick: tick < end, self._after(math.ceil(start) - 1))
        return list(islice(ticks, self.MAX_COUNTED)) if start < end else []

    def _after(self, at: float) -> Iterator[float]:
        if self._interval:  # counted from the epoch, so that all workers agree
            return (number * self._interval for number in count(at // self._interval + 1))
        minutes = CronSim(self._minutes, datetime.fromtimestamp(at - 60, self.zone))
        ticks = (minute.timestamp() + second for minute in minutes for second in self._seconds)
        return (tick for tick in ticks if tick > at)

    def latest(self, after: float, now: float) -> float | None:
        """Return the last firing time later than `after` and no later than `now`, if any."""
        tick, back = None, 60.0
        while tick is None:  # try the last minute first, so as not to list every tick since `after`
            start = max(after, now - back)
            while (start := self.next_after(start)) <= now:
                tick = start
            if now - back <= after:
                break
            back *= 8
        return tick
