"""Schedules, each with its next tick and its last.

`app.schedule` stores a schedule until it is removed. Workers also store those that their code
declares, and only workers with the same declaration tick one of those.
"""

import secrets
import sys
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import json

from sooner.errors import InvalidInput
from sooner.store.engines.database import Session, StorePart


class ScheduleRow(NamedTuple):
    name: str
    expression: str
    zone: str
    task: str
    payload: str
    options: str  # a JSON object
    next_at: float = 0.0
    version: int = 0  # changes with every write
    set_at: float = 0.0  # when the schedule was made, or last ticked
    last_at: float | None = None  # the last tick that made a job
    last_job: str | None = None  # that job's id
    declared: bool = False  # by `@app.cron` or `@app.every`
    missed: int = 0  # how many ticks made no job, in the latest run of such ticks
    missed_at: float | None = None  # the first of them

    @property
    def title(self) -> str:
        """The name that operators and its jobs know it by. A declared one's begins with a tab."""
        return self.name.removeprefix("\t")

    def having_missed(self, ticks: Sequence[float]) -> "ScheduleRow":
        """Note ticks that made no job. They add to the last such, if no job was made in between."""
        if self.missed_at and self.missed_at > (self.last_at or 0):
            return self._replace(missed=self.missed + len(ticks))
        return self._replace(missed=len(ticks), missed_at=ticks[0]) if ticks else self


class Overtaken(Exception):
    """A schedule has been ticked, changed or removed since it was read."""


_COLUMNS = ", ".join(ScheduleRow._fields)
_SELECT = f"SELECT {_COLUMNS} FROM sooner.schedule"
# Programs save their schedules at each start. If the expression and the zone are unchanged, keep
# the stored `next_at`, unless it is no later than `:since`.
_SAVE = f"""
    INSERT INTO sooner.schedule ({_COLUMNS}) VALUES (
        :name, :expression, :zone, :task, :payload, :options, :next_at, :version,
        {{now}}, NULL, NULL, :declared, 0, NULL
    )
    ON CONFLICT (name) DO UPDATE SET
        next_at = CASE
            WHEN schedule.expression = excluded.expression AND schedule.zone = excluded.zone
                AND schedule.next_at > :since
            THEN schedule.next_at ELSE excluded.next_at
        END,
        expression = excluded.expression, zone = excluded.zone, task = excluded.task,
        payload = excluded.payload, options = excluded.options, version = excluded.version
"""
_REMOVE = "DELETE FROM sooner.schedule WHERE name = :name RETURNING 1"
_RUN_NOW = """
    UPDATE sooner.schedule
    SET next_at = CASE WHEN next_at > {now} THEN {now} ELSE next_at END, version = version + 1
    WHERE name = :name RETURNING 1
"""
_PAGE = f"""
    {_SELECT} WHERE name >= :prefix AND name < :beyond AND name > :after AND declared = :declared
    ORDER BY name LIMIT :limit
"""
_ANY = "SELECT 1 FROM sooner.schedule WHERE NOT declared LIMIT 1"
_NAMED = f"{_SELECT} WHERE name {{in :names TEXT}}"
_COMING = f"""
    {{each task TEXT |
        {_SELECT} WHERE task = each.task AND next_at <= {{now}} + :seconds AND NOT declared
        ORDER BY next_at LIMIT :limit
    }}
"""
_SET_IN_THE_FUTURE = f"""
    {_SELECT} WHERE set_at > {{now}} AND NOT declared AND task {{in :tasks TEXT}} LIMIT :limit
"""
_DEPLOYED = """
    SELECT tasks, schedules, max(lease_until) > {now} FROM sooner.worker_session
    WHERE code <> '' AND tasks IS NOT NULL GROUP BY tasks, schedules ORDER BY max(started_at) DESC
"""
_NEXT_TICKS = """
    SELECT task, min(next_at) FROM sooner.schedule
    WHERE NOT declared OR name {in :current TEXT} GROUP BY task
"""
_ADVANCE = """
    UPDATE sooner.schedule
    SET next_at = new.next_at, last_at = new.last_at, last_job = new.last_job,
        missed = new.missed, missed_at = new.missed_at, version = new.version + 1, set_at = {now}
    FROM {rows
        name TEXT, version BIGINT, next_at FLOAT, last_at FLOAT, last_job TEXT,
        missed INTEGER, missed_at FLOAT
    } AS new
    WHERE schedule.name {is new.name} AND schedule.version = new.version
    RETURNING 1
"""


class Schedules(StorePart):
    def save(
        self, row: ScheduleRow, next_after: Callable[[float], float], since: float | None = None
    ) -> None:
        """Create or replace a schedule. With `since`, skip any run that was due by that time."""
        with self._db.session() as session:
            now = session.now()
            start = now if since is None else min(since, now)
            row = row._replace(next_at=next_after(start), version=secrets.randbits(52))
            session.query(_SAVE, **row._asdict(), since=0.0 if since is None else start)

    def remove(self, name: str) -> bool:
        return bool(self._db.query(_REMOVE, name=name))

    def run_now(self, title: str) -> None:
        """Make a schedule due, so that a worker builds its job just as it does for a tick."""
        name = f"\t{title}" if f"\t{title}" in self.current() else title
        if not (title.isprintable() and self._db.query(_RUN_NOW, name=name)):
            raise InvalidInput(
                f"there is no schedule {title!r:.300}: one that is declared in code"
                " is known once a worker has started with it"
            )

    def named(self, names: Collection[str]) -> list[ScheduleRow]:
        return sorted(map(ScheduleRow._make, self._db.query(_NAMED, names=list(names))))

    def current(self) -> set[str]:
        """Name the schedules that the deployed code declares. Others' rows stay for a rollback.

        A worker that has left still counts, until a newer one has some of its tasks.
        """
        names, newer = set[str](), set[str]()
        for tasks, schedules, live in self._db.query(_DEPLOYED):
            if live or newer.isdisjoint(json.decode(tasks)):
                names.update(json.decode(schedules))
            newer.update(json.decode(tasks))
        return names

    def next_ticks(self) -> dict[str, float]:
        """Say, by task, when the first of its schedules is due."""
        return self._db.mapping(_NEXT_TICKS, current=self.current())

    def page(
        self, prefix: str, after: str, limit: int, *, declared: bool = False
    ) -> list[ScheduleRow]:
        names = {"prefix": prefix, "beyond": prefix + chr(sys.maxunicode), "after": after}
        rows = self._db.query(_PAGE, **names, limit=limit, declared=declared)
        return list(map(ScheduleRow._make, rows))

    def poll(
        self, declared: Collection[str], tasks: Collection[str], seconds: float, limit: int
    ) -> tuple[list[ScheduleRow], float]:
        """Return the schedules that a worker may have to act on, and then the store's time.

        They are those named in `declared`, and those of `tasks` that fire within `seconds` or whose
        last change is dated in the future, which shows that the clock has been set back.
        """
        with self._db.session() as session:
            rows = session.query(_NAMED, names=list(declared)) if declared else []
            if session.query(_ANY):
                each = [(task,) for task in tasks]
                rows += session.query(_COMING, each=each, seconds=seconds, limit=limit)
                rows += session.query(_SET_IN_THE_FUTURE, tasks=list(tasks), limit=limit)
            now = session.now() if rows else 0.0  # with no schedules, nobody needs the time
            return list({row[0]: ScheduleRow._make(row) for row in rows}.values()), now


def advance(session: Session, rows: Sequence[ScheduleRow]) -> bool:
    """Save when each schedule last fired and next fires. Raise if one changed since it was read."""
    fields = attrgetter("name", "version", "next_at", "last_at", "last_job", "missed", "missed_at")
    new = sorted(map(fields, rows))
    if len(session.query(_ADVANCE, rows=new)) < len(new):
        raise Overtaken
    return True
