"""Enqueueing the jobs of schedules. Every worker tries each tick, and the store lets one through.

A worker ticks only the schedules whose task it has, so that it builds their jobs as any others are
built. That runs the task's own functions and the `on_enqueue` hooks.
"""

import logging
import sys
from functools import lru_cache, partial
from time import monotonic

from sooner.client.app import App
from sooner.core.cron import Cron
from sooner.core.records import NewJob
from sooner.dispatch.services.service import Service
from sooner.errors import StoreError, StoreFull
from sooner.store.fleet.schedules import Overtaken, ScheduleRow, advance

log = logging.getLogger("sooner")

BATCH = 200  # schedules in one transaction, which claims may have to wait for
POLL_SECONDS = 1.0  # between looks for schedules that are new or changed
FULL_SECONDS = 10.0  # until another try on a disk that is full
UNREADABLE_SECONDS = 60.0  # until another try at a schedule whose zone this machine lacks


class Scheduler(Service):
    def __init__(self, app: App) -> None:
        super().__init__("scheduler", "cannot tick schedules, and will try again", POLL_SECONDS)
        self._app = app
        self._declared = declared(app)
        self._has_declared = False
        self.caught_up = False  # whether the schedules that were due at startup have been handled

    def work(self) -> float:
        start, schedules = monotonic(), self._app.store.schedules
        if not self._has_declared:
            self._declare()
        rows, now = schedules.poll(self._declared, self._app.tasks, POLL_SECONDS, BATCH)
        # Restoring a backup may remove the schedules defined in code; if so, store them again.
        self._has_declared = self._declared.keys() <= {row.name for row in rows}
        rows.sort(key=lambda row: (not row.declared, row.next_at))
        due = [row for row in rows if row.next_at <= now or row.set_at > now]
        try:
            advanced = self._tick(due[:BATCH], now) if due else []
        except Overtaken:  # most likely another worker is ticking, and is left to do the rest
            return POLL_SECONDS / 2
        except StoreFull as error:  # don't hold up a `--burst` worker, whose jobs free disk space
            log.error("put off the ticks of schedules: %s", error)
            self.caught_up = True
            return FULL_SECONDS
        took = monotonic() - start
        if len(due) >= BATCH:
            return took  # rest as long as the batch took, so claims get SQLite half of the time
        self.caught_up = True
        waits = [row.next_at - now for row in rows + advanced if row.next_at > now]
        return min([POLL_SECONDS, *waits]) - (took if due else 0.0)

    def _declare(self) -> None:
        """Save the schedules that the app's code defines. A new one starts from now.

        A known one resumes from when it last fired, or from when a schedule that replaced it did.
        So rolling back a deploy does not treat the time in between as missed runs.
        """
        schedules = self._app.store.schedules
        for name, (cron, task) in self._declared.items():
            stored = schedules.page(_prefix(task), "", sys.maxsize, declared=True)
            others = self._declared.keys() - {name}
            ticks = {each.name: each.set_at for each in stored if each.name not in others}
            row = ScheduleRow(
                name, cron.expression, cron.zone_name, task, "{}", "{}", declared=True
            )
            schedules.save(row, cron.next_after, max(ticks.values()) if name in ticks else None)

    def _tick(self, rows: list[ScheduleRow], now: float) -> list[ScheduleRow]:
        """Enqueue the jobs that are due and move the schedules on, in one transaction."""
        jobs: list[NewJob] = []
        advanced, skipped = [], []
        for row in rows:
            new = row._replace(next_at=max(row.next_at, now + UNREADABLE_SECONDS))
            try:
                missed, due_at, next_at = _ticks(row.expression, row.zone, row.next_at, now)
                new = row._replace(next_at=next_at).having_missed(missed)
                if due_at is not None:
                    jobs += self._app.tasks[row.task].pack_stored(row.payload, row.options).jobs
                    jobs[-1].schedule = row.title
                    new = new._replace(last_at=due_at, last_job=jobs[-1].id)
            except StoreError:
                raise
            except BaseException as error:  # from the task's own functions, or an on_enqueue hook
                skipped.append((row.title, error))
                new = new.having_missed([row.next_at])
            advanced.append(new)
        self._app.store.enqueue(jobs, only_if=partial(advance, rows=advanced))
        if skipped:
            name, cause = skipped[0]
            message = "skipped a tick of %d schedule(s), such as %r: %s"
            log.error(message, len(skipped), name, cause, exc_info=cause)
        return advanced


def declared(app: App) -> dict[str, tuple[Cron, str]]:
    """Map the name of each schedule in the app's code to its times and its task."""
    return {
        f"{_prefix(task.name)}{cron.expression} {cron.zone}": (cron, task.name)
        for cron, task in app.crons
    }


def _prefix(task: str) -> str:
    """Return the name prefix of a task's schedules defined in code. Users' names have no tabs."""
    return f"\tcron {task} "


@lru_cache(BATCH)  # many schedules share their times
def _ticks(
    expression: str, zone: str, next_at: float, now: float
) -> tuple[list[float], float | None, float]:
    """Return the ticks that were missed, the one to enqueue a job for now, if any, and the next.

    One job makes up for all the ticks that were missed. If the clock is set back past a schedule's
    last tick, that tick does not fire again. If it is set back past several, they all fire again,
    so that the schedule does not stand still.
    """
    cron = Cron(expression, zone, stored=True)
    first = cron.next_after(now)
    if next_at <= now:
        due_at = cron.latest(next_at, now) or next_at
        return cron.between(next_at, due_at), due_at, first
    return [], None, first if cron.next_after(first) < next_at else next_at
