"""Between requests and dispatchers, which are not thread-safe: one thread owns them all.

The thread starts with the first request and ends when it has nothing left to look after, because
an app that is mounted in another hears of neither start-up nor shutdown.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Coroutine, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from sooner.client.app import App
from sooner.core import checks
from sooner.core.records import Retention
from sooner.dispatch.services.maintenance import Maintenance
from sooner.errors import InvalidInput, SoonerError
from sooner.support.waker import Waker
from sooner.web.api.consumers import ConsumerGroup, LongPoll, Wants
from sooner.web.api.messages import Delivery, Nack, Pull, ReceiptStatus
from sooner.web.api.reply import Reply
from sooner.web.api.settling import AckOrNack, settle
from sooner.web.wire import TooManyPools

log = logging.getLogger("sooner")

MAX_GROUPS = 32  # each keeps a connection to the store


class _Settlement(NamedTuple):
    reports: Sequence[AckOrNack]
    answer: Reply[list[ReceiptStatus]] | None


class Broker:
    def __init__(self, app: App, retention: Retention | None) -> None:
        self._app = app
        self._retention = retention
        self._groups: dict[Wants, ConsumerGroup] = {}
        self._maintenance: Maintenance | None = None  # runs while there are groups
        self._lock = threading.Lock()
        self._inbox: list[LongPoll | _Settlement] = []
        self._waker: Waker | None = None  # set while the thread runs
        self._thread: threading.Thread | None = None
        self._closed = False

    async def pull(self, pull: Pull, gone: Coroutine[Any, Any, object]) -> list[Delivery]:
        """Wait for jobs. If `gone` ends first, whatever is claimed goes straight back in line."""
        leaving = asyncio.create_task(gone)
        try:
            poll = LongPoll(_wants(pull), pull, time.monotonic() + pull.wait, Reply(self._release))
            return await self._wait(poll, leaving)
        finally:
            leaving.cancel()

    async def settle(self, reports: Sequence[AckOrNack]) -> list[ReceiptStatus]:
        """Calls that overlap share a commit."""
        answer: Reply[list[ReceiptStatus]] = Reply()
        self._post(_Settlement(reports, answer))
        return await answer.future

    def close(self) -> None:
        """End the polls that are waiting, save what was learned, and hand out no more jobs."""
        self._closed = True
        self._post()
        if self._thread:
            self._thread.join()

    async def _wait(self, poll: LongPoll, leaving: asyncio.Task[object]) -> list[Delivery]:
        answer, heard = poll.answer.future, False

        def give_up(_: object) -> None:
            if not answer.done():
                answer.set_result([])

        leaving.add_done_callback(give_up)
        self._post(poll)
        try:
            jobs = await answer
            heard = not leaving.done()
        finally:
            leaving.remove_done_callback(give_up)
            poll.abandoned = not heard
            if not (heard or answer.cancelled() or answer.exception()):
                self._release(answer.result())
        return jobs if heard else []

    def _release(self, jobs: list[Delivery]) -> None:
        if jobs:
            self._post(_Settlement([Nack(job.token, "unstarted") for job in jobs], None))

    def _post(self, *items: LongPoll | _Settlement) -> None:
        with self._lock:
            woken = bool(self._inbox)
            self._inbox += items
            if self._waker is None:
                self._waker = Waker()
                self._thread = threading.Thread(
                    target=self._run, args=(self._waker,), name="sooner-broker", daemon=True
                )
                self._thread.start()
            if not woken:
                self._waker.wake()

    def _run(self, waker: Waker) -> None:
        with closing(waker):
            while (inbox := self._collect(waker)) is not None:
                self._settle([item for item in inbox if isinstance(item, _Settlement)])
                for poll in inbox:
                    if isinstance(poll, LongPoll):
                        self._admit(poll)
                for wants in list(self._groups):
                    self._serve(wants)
                if self._maintenance and not self._groups:
                    self._maintenance.close()
                    self._maintenance = None

    def _collect(self, waker: Waker) -> list[LongPoll | _Settlement] | None:
        """Wait until there is something to do. None means that the thread is to end."""
        if groups := self._groups.values():
            waker.wait(
                min(group.wake_at for group in groups), *(group.listener for group in groups)
            )
        with self._lock:
            inbox, self._inbox = self._inbox, []
            if inbox or self._groups:
                return inbox
            self._waker = None
            return None

    def _settle(self, settlements: list[_Settlement]) -> None:
        if not settlements:
            return
        reports = [report for settlement in settlements for report in settlement.reports]
        try:
            statuses = iter(settle(self._app, self._groups.values(), reports))
        except Exception as error:
            for _, answer in settlements:
                if answer:
                    answer.set_exception(error)
        else:
            for own, answer in settlements:
                result = [next(statuses) for _ in own]
                if answer:
                    answer.set_result(result)

    def _admit(self, poll: LongPoll) -> None:
        if self._closed:
            return poll.answer.set_result([])
        try:
            if poll.wants not in self._groups:
                self._make_room()
                if self._maintenance is None:
                    self._maintenance = Maintenance(self._app.store, self._retention)
                    self._maintenance.start()
                self._groups[poll.wants] = ConsumerGroup(self._app, poll.wants, self._maintenance)
        except Exception as error:
            return poll.answer.set_exception(error)
        return self._groups[poll.wants].add(poll)

    def _make_room(self) -> None:
        if len(self._groups) < MAX_GROUPS:
            return
        unwatched = [wants for wants, group in self._groups.items() if not group.polls]
        if not unwatched:
            raise TooManyPools(
                f"consumers are already waiting on {MAX_GROUPS} different sets of tasks and queues:"
                " let them share sets, or start another server"
            )
        self._groups.pop(min(unwatched, key=lambda wants: self._groups[wants].used_at)).close()

    def _serve(self, wants: Wants) -> None:
        group = self._groups[wants]
        try:
            if not (self._closed or (group.idle and not group.polls)):
                return group.serve()
        except Exception as error:  # the next pull starts afresh
            log.error(
                "cannot hand out jobs: %s", error, exc_info=not isinstance(error, SoonerError)
            )
            return self._groups.pop(wants).close(error)
        return self._groups.pop(wants).close()


def _wants(pull: Pull) -> Wants:
    if pull.tasks is None and pull.queues is None:
        raise InvalidInput(
            "a pull must name its `tasks` or its `queues`, or it would take other workers' jobs"
        )

    def named(names: list[str] | None, what: str) -> tuple[str, ...] | None:
        return tuple(sorted({checks.name(name, what) for name in names})) if names else None

    return Wants(named(pull.queues, "a queue"), named(pull.tasks, "a task"))
