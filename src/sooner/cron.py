"""When a cron expression fires."""

from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from sooner.errors import InvalidInput

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Schedule:
    """Follows Debian's cron over a change of clocks: a job at a fixed hour fires once."""

    def __init__(self, expression: str, tz: str | tzinfo = UTC) -> None:
        self.expression = _NICKNAMES.get(expression, expression)
        try:
            self.zone = tz if isinstance(tz, tzinfo) else ZoneInfo(tz)
        except (KeyError, ValueError, TypeError, OSError):
            raise InvalidInput(f"unknown time zone {tz!r}: give one like 'Europe/Paris'") from None
        try:
            self.next_after(datetime.now(UTC).timestamp())
        except (CronSimError, StopIteration, AttributeError) as error:
            cause = str(error) or "it never fires"
            raise InvalidInput(f"bad cron expression {expression!r}: {cause}") from None

    def next_after(self, at: float) -> float:
        ticks = CronSim(self.expression, datetime.fromtimestamp(at, self.zone))
        while (tick := next(ticks).timestamp()) <= at:  # in an hour that the clocks repeat
            pass
        return float(tick)

    def latest(self, after: float, now: float) -> float | None:
        """Return the last tick in (after, now], if any. Missed ticks are made up by one job."""
        tick, back = None, 60.0
        while tick is None:  # look ever further back, so that a long outage costs no long walk
            start = max(after, now - back)
            while (start := self.next_after(start)) <= now:
                tick = start
            if now - back <= after:
                break
            back *= 8
        return tick
