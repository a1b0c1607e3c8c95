"""Enqueueing cron jobs. Every worker tries at every tick, and the store lets one through."""

import logging
from functools import partial
from typing import Any

from msgspec import Struct

from sooner.client.app import App
from sooner.client.cron import Cron
from sooner.client.task import Task
from sooner.dispatch.stored_schedules import StoredSchedules
from sooner.errors import StoreError, StoreFull
from sooner.store.maintenance import pass_mark

_REWIND = "UPDATE sooner.mark SET at = {now} WHERE name = :name AND at = :last RETURNING at"


class _Entry(Struct):
    schedule: Cron
    task: Task[..., Any]
    mark: str
    next_tick: float = 0.0


class CronScheduler:
    def __init__(self, app: App) -> None:
        self._app = app
        self._now = 0.0  # at the last run
        self._stored = StoredSchedules(app)
        self._entries = [
            _Entry(schedule, task, f"cron {task.name} {schedule.expression} {schedule.zone}")
            for schedule, task in app.crons
        ]

    @property
    def next_tick(self) -> float:
        return min([self._stored.look_at, *(entry.next_tick for entry in self._entries)])

    def run(self, now: float) -> None:
        store = self._app.store
        stepped_back, self._now = now < self._now - 1.0, now
        if now >= self._stored.look_at or stepped_back:
            self._stored.run(now)
        for entry in self._entries:
            if now >= entry.next_tick or stepped_back:
                after = max(self._last_tick(entry, now), self._replaced_until(entry))
                if tick := entry.schedule.latest(after, now):
                    first = partial(pass_mark, name=entry.mark, at=tick)
                    try:
                        store.enqueue(entry.task.pack([((), {})]).jobs, only_if=first)
                    except StoreFull as error:  # only running jobs makes room, so go on to that
                        logging.getLogger("sooner").error("skipped a tick: %s", error)
                    except StoreError:
                        raise
                    except Exception as error:  # the task's own functions, or an on_enqueue hook
                        logging.getLogger("sooner").exception("skipped a tick: %s", error)
                entry.next_tick = entry.schedule.next_after(now)

    def _last_tick(self, entry: _Entry, now: float) -> float:
        """If the clock has stepped back by more than one tick, go on from the new time."""
        last = self._app.store.maintenance.mark(entry.mark)
        if entry.schedule.next_after(now) < last:
            with self._app.store.db.session() as session:
                if entry.schedule.next_after(session.now()) < last:
                    return float(session.value(_REWIND, name=entry.mark, last=last) or last)
        return last

    def _replaced_until(self, entry: _Entry) -> float:
        """After a rollback, the time that the task spent on another schedule was no outage."""
        if entry.next_tick:
            return 0.0
        ours, prefix = {each.mark for each in self._entries}, f"cron {entry.task.name} "
        marks = self._app.store.maintenance.marks().items()
        return max((at for m, at in marks if m.startswith(prefix) and m not in ours), default=0.0)
