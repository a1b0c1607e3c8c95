"""Calling an app's `on_failure` hooks, on threads where they hold up no job and no other hook."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping
from time import monotonic

from sooner.client.hooks import FailedJob
from sooner.core import metadata
from sooner.core.attempts import Failure
from sooner.errors import StoreUnavailable
from sooner.store import Store
from sooner.store.jobs.notices import Notice
from sooner.support.backoff import doubled

log = logging.getLogger("sooner")

POLL_SECONDS = 0.5
LISTEN_SECONDS = 60.0
OWNER_SECONDS = 5.0  # for the workers that have a job's task to take its notice, before others do
CALLS = 8  # of one hook at once
CALL_SECONDS = 60.0  # after which a call is taken to hang, and is made again
MAX_THREADS = 32  # of one hook, with the calls that hang
MAX_BACKOFF = 3600.0


def failed_job(notice: Notice) -> FailedJob:
    error = Failure.from_json(notice.error) or Failure("Error", "no cause was recorded")
    about = (notice.job, notice.task, notice.queue, notice.tenant or None, notice.state)
    meta = metadata.decode(notice.meta)
    return FailedJob(*about, notice.attempts, notice.folded_into, error, meta)


def log_error(notice: Notice) -> None:
    log.exception("%s raised on hearing of job %s", notice.hook, notice.job)


class FailureNotifier(threading.Thread):
    def __init__(
        self,
        store: Store,
        hooks: Mapping[str, Callable[[FailedJob], object]],
        tasks: Collection[str],
        lease: float,
    ) -> None:
        super().__init__(name="sooner-failures", daemon=True)
        self._notices = store.notices
        self._hooks = hooks
        self._tasks = tasks
        self._lease = lease
        self._calls: dict[Notice, float] = {}  # when each began
        self._returned: dict[Notice, bool] = {}  # False if it raised; the calls' threads add to it
        self._woken = threading.Event()
        self._listen_at = self._renew_at = 0.0
        self._closing = self._draining = False
        self._last_error = ""
        self._loop = asyncio.new_event_loop()  # one for all calls, so they can share connections

    def close(self, *, drain: bool) -> None:
        """Wait for the calls under way, and with `drain` for all that are due."""
        self._draining, self._closing = drain, True
        self._woken.set()
        if self.is_alive():
            self.join()

    def run(self) -> None:
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        while True:
            self._woken.clear()
            closing, now = self._closing, monotonic()
            try:
                self._listen(now)
                self._settle(now)
                if self._draining or not closing:
                    self._start_calls(now)
            except Exception as error:  # the store's, or no thread to be had
                if not isinstance(error, StoreUnavailable) and str(error) != self._last_error:
                    log.error("cannot call on_failure, and will try again: %s", error)
                self._last_error = str(error)
            if closing and not self._awaited(now):
                return
            self._woken.wait(min(POLL_SECONDS, self._lease / 4))

    def _listen(self, now: float) -> None:
        if now >= self._listen_at:
            self._notices.listen()
            self._listen_at = now + LISTEN_SECONDS

    def _awaited(self, now: float) -> list[Notice]:
        return [notice for notice, began in self._calls.items() if now - began < CALL_SECONDS]

    def _settle(self, now: float) -> None:
        returned = self._returned.copy()
        if handled := [notice for notice, ok in returned.items() if ok]:
            self._notices.delete(handled)
        delays = {n: doubled(1.0, n.tries - 1, MAX_BACKOFF) for n in returned if not returned[n]}
        if now >= self._renew_at:
            self._renew_at = now + self._lease / 4
            calling = (notice for notice in self._awaited(now) if notice not in returned)
            delays |= {notice: self._lease + (notice.tries - 1) ** 2 for notice in calling}
        if delays:
            self._notices.postpone(delays)
        for notice in returned:
            del self._returned[notice], self._calls[notice]

    def _start_calls(self, now: float) -> None:
        awaited, every = [n.hook for n in self._awaited(now)], [n.hook for n in self._calls]
        room = {
            hook: min(CALLS - awaited.count(hook), MAX_THREADS - every.count(hook))
            for hook in self._hooks
        }
        patience = 0.0 if self._draining else OWNER_SECONDS
        for notice in self._notices.claim(room, self._tasks, self._lease, patience):
            self._calls[notice] = now
            threading.Thread(target=self._call, args=(notice,), daemon=True).start()

    def _call(self, notice: Notice) -> None:
        try:
            result = self._hooks[notice.hook](failed_job(notice))
            if inspect.isawaitable(result):
                asyncio.run_coroutine_threadsafe(_finish(result), self._loop).result()
            self._returned[notice] = True
        except BaseException:
            log_error(notice)
            self._returned[notice] = False
        self._woken.set()


async def _finish(call: Awaitable[object]) -> None:
    try:
        async with asyncio.timeout(CALL_SECONDS):
            await call
    except (SystemExit, KeyboardInterrupt) as error:  # either would stop the loop
        raise RuntimeError("a hook cannot exit the worker") from error
