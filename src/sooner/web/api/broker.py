"""Passes pulls and acks to the one thread that may use the consumers' dispatchers.

The thread starts with the first request and ends when it has nothing left to look after, because
an ASGI app that is mounted in another gets no start-up or shutdown events.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any, NamedTuple

from starlette.types import Receive

from sooner.client.app import App
from sooner.core import checks
from sooner.core.records import Retention
from sooner.dispatch.services.maintenance import Maintenance
from sooner.errors import InvalidInput, SoonerError
from sooner.support.waker import Waker
from sooner.web.api.consumers import ConsumerGroup, LongPoll, Wants
from sooner.web.api.events import Waits, hangs_up
from sooner.web.api.messages import Ack, Delivery, Nack, Pull, ReceiptStatus
from sooner.web.api.settling import settle
from sooner.web.wire import TooManyPools

log = logging.getLogger("sooner")

MAX_GROUPS = 32  # Each group keeps a connection to the store.


class _Settlement(NamedTuple):
    reports: Sequence[Ack | Nack]
    answer: Future[list[ReceiptStatus]]


class Broker:
    def __init__(self, app: App, retention: Retention | None) -> None:
        self._app = app
        self._retention = retention
        self._groups: dict[Wants, ConsumerGroup] = {}
        self._maintenance: Maintenance | None = None  # This runs while there are groups.
        self._lock = threading.Lock()
        self._inbox: list[LongPoll | _Settlement] = []
        self._waker: Waker | None = None  # This is set while the thread runs.
        self._thread: threading.Thread | None = None
        self.waits = Waits()

    async def pull(self, pull: Pull, receive: Receive) -> list[Delivery]:
        """Wait for jobs. If the client disconnects, jobs claimed for it go back to the queue."""
        if self.waits.closed:
            return []
        poll = LongPoll(_wants(pull), pull, time.monotonic() + pull.wait, _answer())
        self._post(poll)
        jobs: list[Delivery] | None = None
        try:
            jobs = await self.waits.first(hangs_up(receive), asyncio.wrap_future(poll.answer))
        finally:
            if jobs is None:
                poll.abandoned = True
                poll.answer.add_done_callback(self._release)
        return jobs or []

    async def settle(self, reports: Sequence[Ack | Nack]) -> list[ReceiptStatus]:
        """Record acks and nacks. Concurrent calls are written in one database commit."""
        self._post(settlement := _Settlement(reports, _answer()))
        return await asyncio.wrap_future(settlement.answer)

    def close(self) -> None:
        """End waiting requests, save the learned run times, and hand out no more jobs."""
        self.waits.close()
        self._post()
        if self._thread:
            self._thread.join()

    def _release(self, answer: Future[list[Delivery]]) -> None:
        if not answer.exception() and (jobs := answer.result()):
            self._post(_Settlement([Nack(job.token, "unstarted") for job in jobs], _answer()))

    def _post(self, *items: LongPoll | _Settlement) -> None:
        with self._lock:
            if self._waker is None:
                self._waker = Waker()
                self._thread = threading.Thread(
                    target=self._run, args=(self._waker,), name="sooner-broker", daemon=True
                )
                self._thread.start()
            if not self._inbox:  # If the inbox has items, their poster already woke the thread.
                self._waker.wake()
            self._inbox += items

    def _run(self, waker: Waker) -> None:
        with closing(waker):
            while (inbox := self._collect(waker)) is not None:
                if settlements := [item for item in inbox if isinstance(item, _Settlement)]:
                    self._settle(settlements)
                polls = [item for item in inbox if isinstance(item, LongPoll)]
                for poll in polls:
                    self._admit(poll)
                for wants in list(self._groups):
                    self._serve(wants, new_polls=any(poll.wants == wants for poll in polls))
                if self._maintenance and not self._groups:
                    self._maintenance.close()
                    self._maintenance = None

    def _collect(self, waker: Waker) -> list[LongPoll | _Settlement] | None:
        """Wait for work, and empty the inbox. Return None if the idle thread should end."""
        if groups := self._groups.values():
            listeners = (group.dispatcher.listener for group in groups)
            waker.wait(min(group.wake_at for group in groups), *listeners)
        with self._lock:
            inbox, self._inbox = self._inbox, []
            if inbox or self._groups:
                return inbox
            self._waker = None
            return None

    def _settle(self, settlements: list[_Settlement]) -> None:
        reports = [report for settlement in settlements for report in settlement.reports]
        try:
            statuses = iter(settle(self._app, self._groups.values(), reports))
        except Exception as error:
            for _, answer in settlements:
                answer.set_exception(error)
        else:
            for own, answer in settlements:
                answer.set_result([next(statuses) for _ in own])

    def _admit(self, poll: LongPoll) -> None:
        try:
            if poll.wants not in self._groups:
                self._make_room()
                if self._maintenance is None:
                    self._maintenance = Maintenance(self._app.store, self._retention)
                    self._maintenance.start()
                self._groups[poll.wants] = ConsumerGroup(self._app, poll.wants, self._maintenance)
            self._groups[poll.wants].polls.append(poll)
        except Exception as error:
            poll.answer.set_exception(error)

    def _make_room(self) -> None:
        if len(self._groups) < MAX_GROUPS:
            return
        unwatched = [wants for wants, group in self._groups.items() if not group.polls]
        if not unwatched:
            raise TooManyPools(
                f"consumers are already waiting on {MAX_GROUPS} different sets of tasks and queues:"
                " let them share sets, or start another server"
            )
        self._dissolve(min(unwatched, key=lambda wants: self._groups[wants].used_at))

    def _serve(self, wants: Wants, *, new_polls: bool) -> None:
        group = self._groups[wants]
        try:
            if self.waits.closed or group.idle:
                for poll in self._dissolve(wants):
                    poll.answer.set_result([])
            elif group.limits_changed():  # Re-post its polls, to form a group with the new limits.
                self._post(*self._dissolve(wants))
            else:
                group.serve(new_polls=new_polls)
        except Exception as error:  # Drop the group; the next request for jobs creates a new one.
            unexpected = not isinstance(error, SoonerError)
            log.error("cannot hand out jobs: %s", error, exc_info=unexpected)
            for poll in self._dissolve(wants):
                poll.answer.set_exception(error)

    def _dissolve(self, wants: Wants) -> Sequence[LongPoll]:
        """Close a consumer group and return its waiting polls. Its jobs can still be acked."""
        self._groups[wants].dispatcher.close()
        return self._groups.pop(wants).polls


def _answer() -> Future[Any]:
    """Make a future that cannot be cancelled, so that setting its result later never fails."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()
    return future


def _wants(pull: Pull) -> Wants:
    if pull.tasks is None and pull.queues is None:
        raise InvalidInput(
            "a pull must name its `tasks` or its `queues`, or it would take other workers' jobs"
        )

    def named(names: list[str] | None, what: str) -> tuple[str, ...] | None:
        return tuple(sorted({checks.name(name, what) for name in names})) if names else None

    return Wants(named(pull.queues, "a queue"), named(pull.tasks, "a task"))
