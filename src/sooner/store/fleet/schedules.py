"""Schedules that are made at run time, and the last tick of each that is declared in code."""

import secrets
import sys
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from sooner.store.engines.database import Database, Session

REWIND_SECONDS = 300.0  # a schedule that was set this far ahead of now saw the clock step back


class ScheduleRow(NamedTuple):
    name: str
    expression: str
    zone: str
    task: str
    payload: str
    options: str  # a JSON object
    next_at: float = 0.0
    version: int = 0


class Overtaken(Exception):
    """A schedule has been ticked, changed or removed since it was read."""


_COLUMNS = ", ".join(ScheduleRow._fields)
# With the same times, a tick that is due stays due: programs set their schedules at each start.
_SAVE = f"""
    INSERT INTO sooner.schedule ({_COLUMNS}, set_at)
    VALUES (:name, :expression, :zone, :task, :payload, :options, :next_at, :version, {{now}})
    ON CONFLICT (name) DO UPDATE SET
        next_at = CASE WHEN schedule.expression = excluded.expression
            AND schedule.zone = excluded.zone THEN schedule.next_at ELSE excluded.next_at END,
        expression = excluded.expression, zone = excluded.zone, task = excluded.task,
        payload = excluded.payload, options = excluded.options, version = excluded.version
"""
_REMOVE = "DELETE FROM sooner.schedule WHERE name = :name RETURNING 1"
_PAGE = f"""
    SELECT {_COLUMNS} FROM sooner.schedule
    WHERE name >= :prefix AND name < :beyond AND name > :after
    ORDER BY name LIMIT :limit
"""
_CLOCKS = "SELECT {now}, (SELECT max(set_at) FROM sooner.schedule)"
_NEXT = """
    {each task TEXT |
        SELECT next_at, task FROM sooner.schedule WHERE task = each.task ORDER BY next_at LIMIT 1
    }
"""
_DUE = f"""
    SELECT {_COLUMNS} FROM sooner.schedule WHERE task = :task AND next_at <= :until
    ORDER BY next_at LIMIT :limit
"""
_AHEAD = f"SELECT {_COLUMNS} FROM sooner.schedule WHERE set_at > :after LIMIT :limit"
_ADVANCE = """
    UPDATE sooner.schedule SET next_at = new.next_at, version = new.version + 1, set_at = {now}
    FROM {rows name TEXT, version BIGINT, next_at FLOAT} AS new
    WHERE schedule.name {is new.name} AND schedule.version = new.version
    RETURNING 1
"""
_START_WATERMARK = """
    INSERT INTO sooner.mark (name, at) VALUES (:name, {now})
    ON CONFLICT (name) DO UPDATE SET at = mark.at RETURNING at
"""
_ADVANCE_WATERMARK = "UPDATE sooner.mark SET at = :at WHERE name = :name AND at < :at RETURNING 1"
_REWIND_WATERMARK = """
    UPDATE sooner.mark SET at = {now} WHERE name = :name AND at = :last RETURNING at
"""


class DueSchedules(NamedTuple):
    now: float
    rows: list[ScheduleRow]  # those that are due, or whose next tick must be worked out again
    next_at: float | None = None  # of the earliest, if there are no rows


class Schedules:
    def __init__(self, db: Database) -> None:
        self._db = db

    def save(self, row: ScheduleRow, next_after: Callable[[float], float]) -> None:
        with self._db.session() as session:
            row = row._replace(next_at=next_after(session.now()), version=secrets.randbits(52))
            session.query(_SAVE, **row._asdict())

    def remove(self, name: str) -> bool:
        with self._db.session() as session:
            return bool(session.query(_REMOVE, name=name))

    def page(self, prefix: str, after: str, limit: int) -> list[ScheduleRow]:
        with self._db.session() as session:
            beyond = prefix + chr(sys.maxunicode)
            rows = session.query(_PAGE, prefix=prefix, beyond=beyond, after=after, limit=limit)
        return list(map(ScheduleRow._make, rows))

    def poll(self, tasks: Collection[str], limit: int) -> DueSchedules:
        """Find these tasks' due schedules: an index probe a task, or just one if none is stored."""
        with self._db.session() as session:
            [(now, set_at)] = session.query(_CLOCKS)
            if set_at is None:
                return DueSchedules(now, [])
            if set_at > now + REWIND_SECONDS:
                rows = session.query(_AHEAD, after=now + REWIND_SECONDS, limit=limit)
                return DueSchedules(now, list(map(ScheduleRow._make, rows)))
            firsts = sorted(session.query(_NEXT, each=[(task,) for task in tasks]))
            rows = []
            for next_at, task in firsts:
                if next_at <= now and len(rows) < limit:
                    rows += session.query(_DUE, task=task, until=now, limit=limit - len(rows))
        next_at = firsts[0][0] if firsts else None
        return DueSchedules(now, list(map(ScheduleRow._make, rows)), next_at)

    def watermark(self, name: str, now: float, next_after: Callable[[float], float]) -> float:
        """Return a declared schedule's last tick. A new one starts from now.

        So does one whose last tick is more than a tick ahead, as the clock has stepped back.
        """
        with self._db.session() as session:
            last: float = session.value(_START_WATERMARK, name=name)
            if next_after(max(now, session.now())) < last:
                return session.value(_REWIND_WATERMARK, name=name, last=last) or last
        return last

    def watermarks(self) -> dict[str, float]:
        with self._db.session() as session:
            return session.mapping("SELECT name, at FROM sooner.mark")


def advance_watermark(session: Session, name: str, at: float) -> bool:
    """Record a declared schedule's tick. Of all who try, one gets True."""
    return bool(session.query(_ADVANCE_WATERMARK, name=name, at=at))


def advance(session: Session, ticks: Sequence[tuple[ScheduleRow, float]]) -> bool:
    """Give each schedule its next tick. Of all who try with one reading of them, one succeeds."""
    rows = sorted((row.name, row.version, next_at) for row, next_at in ticks)
    if len(session.query(_ADVANCE, rows=rows)) < len(rows):
        raise Overtaken
    return True
