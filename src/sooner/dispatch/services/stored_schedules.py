"""Enqueueing the jobs of schedules that were made at run time, a batch at a time."""

import logging
import math
from functools import cache, partial

from sooner.client.app import App
from sooner.client.schedules import tick
from sooner.core.cron import Cron
from sooner.core.records import NewJob
from sooner.errors import StoreError, StoreFull
from sooner.store.fleet.schedules import DueSchedules, Overtaken, advance

log = logging.getLogger("sooner")

BATCH = 200  # in one transaction, which claims may have to wait for
POLL_SECONDS = 1.0  # for schedules that are new or changed
FULL_SECONDS = 10.0  # until another try on a disk that is full
UNREADABLE_SECONDS = 60.0  # until another try at a schedule whose zone this machine lacks


class StoredSchedules:
    """A worker ticks those whose task it has, so that their jobs are built as any others are."""

    def __init__(self, app: App) -> None:
        self._app = app
        self.look_at = 0.0  # on the store's clock

    def run(self, now: float) -> bool:
        """Return True if more may be due already."""
        poll = self._app.store.schedules.poll(self._app.tasks, BATCH)
        if not poll.rows:
            self.look_at = now + min(POLL_SECONDS, (poll.next_at or math.inf) - poll.now)
            return False
        try:
            self._enqueue(poll)
            return len(poll.rows) == BATCH
        except Overtaken:  # most likely by another worker, which is best left to do the rest
            self.look_at = now + POLL_SECONDS / 2
        except StoreFull as error:  # only running jobs makes room, so go on to that
            self.look_at = now + FULL_SECONDS
            log.error("put off the ticks of stored schedules: %s", error)
        return False

    def _enqueue(self, poll: DueSchedules) -> None:
        @cache  # many schedules share their times
        def next_tick(expression: str, zone: str) -> float:
            return Cron(expression, zone, stored=True).next_after(poll.now)

        jobs: list[NewJob] = []
        ticks, skipped = [], []
        for row in poll.rows:
            next_at = poll.now + UNREADABLE_SECONDS
            try:
                next_at = next_tick(row.expression, row.zone)
                if row.next_at <= poll.now:
                    jobs += tick(self._app.tasks[row.task], row).jobs
            except StoreError:
                raise
            except BaseException as error:  # the task's own functions, or an on_enqueue hook
                skipped.append((row.name, error))
            ticks.append((row, next_at))
        self._app.store.enqueue(jobs, only_if=partial(advance, ticks=ticks))
        if skipped:
            name, cause = skipped[0]
            message = "skipped a tick of %d schedule(s), such as %r: %s"
            log.error(message, len(skipped), name, cause, exc_info=cause)
