"""Calling an app's `on_failure` hooks, on threads where they hold up no job and no other hook."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from time import monotonic, sleep
from typing import NamedTuple

from sooner.client.hooks import FailedJob
from sooner.core import metadata
from sooner.core.attempts import Failure
from sooner.dispatch.services.service import Service
from sooner.errors import StoreError
from sooner.store import Store
from sooner.store.jobs.notices import Notice
from sooner.support.backoff import doubled

log = logging.getLogger("sooner")

POLL_SECONDS = 0.5
LISTEN_SECONDS = 60.0  # between reminders to the store that some worker has hooks
OWNER_SECONDS = 5.0  # a notice waits this long for a worker with its task, and then any takes it
CALLS = 8  # how many calls of one hook may run at once
CALL_SECONDS = 60.0  # a call that takes longer is taken to hang, and is made again
MAX_THREADS = 32  # the most threads for one hook, counting those whose calls hang
MAX_BACKOFF = 3600.0


def failed_job(notice: Notice) -> FailedJob:
    error = Failure.from_json(notice.error) or Failure("Error", "no cause was recorded")
    about = (notice.job, notice.task, notice.queue, notice.tenant or None, notice.state)
    meta = metadata.decode(notice.meta)
    return FailedJob(*about, notice.attempts, notice.folded_into, error, meta)


def log_error(notice: Notice) -> None:
    log.exception("%s raised on hearing of job %s", notice.hook, notice.job)


class _Call(NamedTuple):
    began_at: float
    handled: Future[bool]  # False if the hook raised


class FailureNotifier(Service):
    def __init__(
        self,
        store: Store,
        hooks: Mapping[str, Callable[[FailedJob], object]],
        tasks: Collection[str],
        lease: float,
        drained: Callable[[], bool],
    ) -> None:
        """If `drained()` is true at shutdown, pending failures are passed to `hooks` first."""
        self._poll_seconds = min(POLL_SECONDS, lease / 4)
        super().__init__("failures", "cannot call on_failure, and will try again", POLL_SECONDS)
        self._notices = store.notices
        self._hooks = hooks
        self._tasks = tasks
        self._lease = lease
        self._drained = drained
        self._calls: dict[Notice, _Call] = {}
        self._listen_at = self._renew_at = 0.0
        self._loop = asyncio.new_event_loop()  # one loop, so async hooks can reuse connections
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def work(self) -> float:
        if monotonic() >= self._listen_at:
            self._notices.listen()
            self._listen_at = monotonic() + LISTEN_SECONDS
        self._settle()
        self._start_calls(OWNER_SECONDS)
        return self._poll_seconds

    def finish(self) -> None:
        while True:
            try:
                self._settle()
                if self._drained():
                    self._start_calls(patience=0.0)
            except StoreError as error:  # giving up here would cut off the calls in progress
                self._log(error)
                sleep(self._poll_seconds)
            if not (awaited := self._awaited()):
                return
            wait([self._calls[n].handled for n in awaited], self._poll_seconds, FIRST_COMPLETED)

    def _awaited(self) -> list[Notice]:
        """Return the failure notices whose hook calls are too recent to count as hung."""
        since = monotonic() - CALL_SECONDS
        return [notice for notice, call in self._calls.items() if call.began_at > since]

    def _settle(self) -> None:
        """Delete failure notices whose hook succeeded. Postpone those that raised or still run."""
        ended = {n: call.handled.result() for n, call in self._calls.items() if call.handled.done()}
        delays = {n: doubled(1.0, n.tries - 1, MAX_BACKOFF) for n in ended if not ended[n]}
        if handled := ended.keys() - delays.keys():
            self._notices.delete(handled)
        if monotonic() >= self._renew_at:
            self._renew_at = monotonic() + self._lease / 4
            calling = (notice for notice in self._awaited() if notice not in ended)
            delays |= {notice: self._lease + (notice.tries - 1) ** 2 for notice in calling}
        if delays:
            self._notices.postpone(delays)
        for notice in ended:
            del self._calls[notice]

    def _start_calls(self, patience: float) -> None:
        """Claim pending failure notices, and call each one's hook on a new thread.

        A notice for a task that this worker lacks is taken only after `patience` seconds.
        """
        awaited, every = [n.hook for n in self._awaited()], [n.hook for n in self._calls]
        room = {
            hook: min(CALLS - awaited.count(hook), MAX_THREADS - every.count(hook))
            for hook in self._hooks
        }
        for notice in self._notices.claim(room, self._tasks, self._lease, patience):
            call = self._calls[notice] = _Call(monotonic(), Future())
            threading.Thread(target=self._call, args=(notice, call.handled), daemon=True).start()

    def _call(self, notice: Notice, handled: Future[bool]) -> None:
        try:
            result = self._hooks[notice.hook](failed_job(notice))
            if inspect.isawaitable(result):
                asyncio.run_coroutine_threadsafe(_finish(result), self._loop).result()
            handled.set_result(True)
        except BaseException:
            log_error(notice)
            handled.set_result(False)
        self.wake()


async def _finish(call: Awaitable[object]) -> None:
    try:
        async with asyncio.timeout(CALL_SECONDS):
            await call
    except (SystemExit, KeyboardInterrupt) as error:  # either would stop the loop
        raise RuntimeError("a hook cannot exit the worker") from error
