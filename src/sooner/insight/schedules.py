"""How each schedule stands: when it last ran and how that ended, and which ticks it has missed."""

from collections.abc import Sequence

from msgspec import Struct

from sooner.core.cron import Cron
from sooner.core.records import State
from sooner.errors import InvalidInput
from sooner.store import Store
from sooner.store.fleet.schedules import ScheduleRow
from sooner.support.text import count

LATE = 10.0  # seconds after which a tick that no worker has made counts as missed


class ScheduleStatus(Struct):
    name: str  # `Selection.schedule` lists its jobs by this
    declared: bool  # by `@app.cron` or `@app.every`
    task: str
    expression: str
    zone: str
    next_at: float
    overdue: bool = False
    last_at: float | None = None  # the last tick that made a job
    last_job: str | None = None
    state: State | None = None  # of that job, unless it has been pruned
    missed: int = 0  # the latest run of ticks that made no job; from 100 up, it may be more
    missed_at: float | None = None  # the first of them


def listed(store: Store, prefix: str = "", after: str = "", limit: int = 100) -> list[ScheduleRow]:
    """Return a page of the stored schedules. The first also has all that the deployed code has."""
    current = [] if after else store.schedules.named(store.schedules.current())
    declared = [row for row in current if row.title.startswith(prefix)]
    return declared + store.schedules.page(prefix, after, limit)


def statuses(store: Store, rows: Sequence[ScheduleRow]) -> list[ScheduleStatus]:
    now, found = store.db.now(), []
    states = store.jobs.states([row.last_job for row in rows if row.last_job])
    for row in rows:
        overdue = row.next_at < now - LATE
        if overdue and (ticks := _ticks_since(row, now - LATE)):
            row = row.having_missed(ticks)
        times = row.task, row.expression, row.zone, row.next_at, overdue
        last = row.last_at, row.last_job, states.get(row.last_job or "")
        found.append(
            ScheduleStatus(row.title, bool(row.declared), *times, *last, row.missed, row.missed_at)
        )
    return found


def missed_ticks(missed: int) -> str:
    return "at least " * (missed >= Cron.MAX_COUNTED) + count(missed, "tick")


def _ticks_since(row: ScheduleRow, end: float) -> list[float]:
    try:
        return Cron(row.expression, row.zone, stored=True).between(row.next_at, end)
    except InvalidInput:  # this machine lacks its time zone
        return [row.next_at]
