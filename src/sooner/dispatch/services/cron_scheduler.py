"""Enqueueing cron jobs. Every worker tries at every tick, and the store lets one through."""

import logging
import math
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from msgspec import Struct

from sooner.client.app import App
from sooner.client.task import Task
from sooner.core.cron import Cron
from sooner.dispatch.services.stored_schedules import POLL_SECONDS, StoredSchedules
from sooner.errors import StoreError, StoreFull, StoreUnavailable
from sooner.store.fleet.schedules import advance_watermark

log = logging.getLogger("sooner")

CLOSE_SECONDS = 1.0  # for a tick that is under way; one that is cut off stays due


class _Entry(Struct):
    schedule: Cron
    task: Task[..., Any]
    name: str  # of its watermark in the store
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

    def run(self, now: float) -> bool:
        """Return True if more may be due already."""
        stepped_back, self._now = now < self._now - 1.0, now
        more = (now >= self._stored.look_at or stepped_back) and self._stored.run(now)
        for entry in self._entries:
            if now >= entry.next_tick or stepped_back:
                self._tick(entry, now)
                entry.next_tick = entry.schedule.next_after(now)
        return more

    def _tick(self, entry: _Entry, now: float) -> None:
        store = self._app.store
        last = store.schedules.watermark(entry.name, now, entry.schedule.next_after)
        if tick := entry.schedule.latest(max(last, self._replaced_until(entry)), now):
            first = partial(advance_watermark, name=entry.name, at=tick)
            try:
                store.enqueue(entry.task.pack([((), {})]).jobs, only_if=first)
            except StoreFull as error:  # only running jobs makes room, so go on to that
                log.error("skipped a tick: %s", error)
            except StoreError:
                raise
            except BaseException as error:  # the task's own functions, or an on_enqueue hook
                log.exception("skipped a tick: %s", error)

    def _replaced_until(self, entry: _Entry) -> float:
        """After a rollback, the time that the task spent on another schedule was no outage."""
        if entry.next_tick:
            return 0.0
        ours, prefix = {each.name for each in self._entries}, f"cron {entry.task.name} "
        ticks = self._app.store.schedules.watermarks().items()
        return max((at for n, at in ticks if n.startswith(prefix) and n not in ours), default=0.0)


class CronThread(threading.Thread):
    """Building a job runs the user's hooks and functions, which must hold up no other job."""

    def __init__(self, app: App, now: Callable[[], float]) -> None:
        super().__init__(name="sooner-cron", daemon=True)
        self._scheduler = CronScheduler(app)
        self._now = now
        self.closed = threading.Event()
        self.caught_up = False  # with the ticks that were due when it started
        self.looped_at = math.inf  # on the monotonic clock

    def close(self) -> None:
        self.closed.set()
        if self.is_alive():
            self.join(CLOSE_SECONDS)

    def run(self) -> None:
        rest, last_error = 0.0, ""
        while not self.closed.wait(min(rest, POLL_SECONDS)):
            self.looped_at = start = monotonic()
            try:
                more = self._scheduler.run(self._now())
            except Exception as error:
                # The dispatch thread reports an outage.
                if not isinstance(error, StoreUnavailable) and str(error) != last_error:
                    log.error("cannot tick schedules, and will try again: %s", error)
                rest, last_error = POLL_SECONDS, str(error)
                continue
            self.caught_up |= not more
            # Resting for as long as a batch took leaves SQLite free for claims half the time.
            rest = monotonic() - start if more else self._scheduler.next_tick - self._now()
        self.looped_at = math.inf
