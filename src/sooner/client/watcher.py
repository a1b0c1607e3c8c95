"""Waking those who wait for results or events: one thread and one subscription serve a process."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, contextmanager, suppress

from msgspec import Struct

from sooner.core.records import FINAL_STATES, JobRecord
from sooner.errors import JobNotFound, StoreError, StoreUnavailable
from sooner.store import Store
from sooner.store.queries import flows
from sooner.support.waker import Waker

LINGER_SECONDS = 30.0  # that the thread stays, once nobody waits
RETRY_SECONDS = 0.005  # for a job that was locked when we asked to be told of its end
RECONNECT_SECONDS = 0.5


class _Follower(Struct, eq=False):
    job_id: str
    wake: Callable[[], object]
    seen: flows.Head | None = None


class Watcher:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.pid = os.getpid()
        self._lock = threading.Lock()
        self._waiters: dict[str, set[Future[JobRecord]]] = {}
        self._followers: set[_Follower] = set()
        self._new: set[str] = set()
        self._waker: Waker | None = None  # set while the thread runs

    @contextmanager
    def watch(self, job_id: str) -> Iterator[Future[JobRecord]]:
        """Yield a future that gets the job's record once the job has ended."""
        end: Future[JobRecord] = Future()
        with self._lock:
            self._waiters.setdefault(job_id, set()).add(end)
            self._begin(job_id)
        try:
            yield end
        finally:
            with self._lock:
                waiters = self._waiters.get(job_id, set())
                waiters.discard(end)
                if not waiters:
                    self._waiters.pop(job_id, None)

    @contextmanager
    def follow(self, job_id: str, wake: Callable[[], object]) -> Iterator[None]:
        """Call `wake` whenever the job may have emitted, ended or been deleted."""
        with self._lock:
            self._followers.add(follower := _Follower(job_id, wake))
            self._begin(job_id)
        try:
            yield
        finally:
            # No lock: the collector may close a dropped stream on a thread that holds it.
            self._followers.discard(follower)

    def _begin(self, job_id: str) -> None:
        self._new.add(job_id)
        if self._waker is None:
            self._waker = Waker()
            threading.Thread(
                target=self._run, args=(self._waker,), name="sooner-watcher", daemon=True
            ).start()
        self._waker.wake()

    def _wanted(self) -> set[str]:
        return {*self._waiters, *(each.job_id for each in self._followers.copy())}

    def _run(self, waker: Waker) -> None:
        with closing(waker):
            while True:
                try:
                    return self._listen(waker)
                except StoreUnavailable:  # waiters outlast an outage, up to their timeouts
                    with suppress(StoreError):  # it may be only notifications that are out of reach
                        self._deliver(self._wanted())
                    time.sleep(RECONNECT_SECONDS)
                except Exception as error:
                    for job_id in list(self._waiters):
                        self._resolve(job_id, error)
                    for follower in self._followers.copy():  # its own read meets the error
                        follower.wake()
                    time.sleep(RECONNECT_SECONDS if self._followers else 0)
                if self._stop_if_idle():
                    return None

    def _listen(self, waker: Waker) -> None:
        with closing(self.store.db.listen("ends")) as listener:
            unwatched = self._wanted()  # jobs whose end the store may not announce yet
            poll_at = busy_at = time.monotonic()
            while time.monotonic() < busy_at + LINGER_SECONDS or not self._stop_if_idle():
                pause = RETRY_SECONDS if unwatched else listener.poll_seconds
                waker.wait(time.monotonic() + pause, listener)
                notifications, now = listener.read(), time.monotonic()
                emitted = {id_ for item in notifications for id_ in item.emitted}
                for follower in self._followers.copy() if emitted else ():
                    if follower.seen and follower.seen.run_id in emitted:
                        follower.wake()
                with self._lock:
                    unwatched, self._new = unwatched | self._new, set()
                    notified = {id_ for item in notifications for id_ in item.ended}
                    if now >= poll_at or any(item.resync for item in notifications):
                        notified, poll_at = self._wanted(), now + listener.poll_seconds
                    followed = {each.job_id for each in self._followers.copy()}
                    notified = {id_ for id_ in notified if id_ in self._waiters or id_ in followed}
                    unwatched = {i for i in unwatched if i in self._waiters or i in followed}
                    busy_at = now if self._waiters or followed else busy_at
                if unwatched:
                    notified |= unwatched & followed  # for what was emitted before we listened
                    unwatched -= self.store.jobs.announce_ends(unwatched)
                unwatched -= self._deliver(notified | unwatched)

    def _deliver(self, ids: set[str]) -> set[str]:
        """Resolve the waiters of those jobs that have ended, and return the jobs."""
        if followers := [each for each in self._followers.copy() if each.job_id in ids]:
            with self.store.db.session() as session:
                heads = flows.heads(session, {each.job_id for each in followers})
            for each in followers:
                if (head := heads.get(each.job_id)) is None or head != each.seen:
                    each.seen = head
                    each.wake()
        ended = ids - self.store.jobs.unfinished(ids) if ids else ids
        awaited = {id_ for id_ in ended if id_ in self._waiters}
        records = {each.id: each for each in self.store.jobs.get_many(awaited)} if awaited else {}
        for job_id in awaited:
            record = records.get(job_id)
            if record is None:
                self._resolve(job_id, JobNotFound(f"job {job_id!r} was deleted"))
            elif record.state in FINAL_STATES:
                self._resolve(job_id, record)
        return ended

    def _resolve(self, job_id: str, outcome: JobRecord | Exception) -> None:
        with self._lock:
            waiters = self._waiters.pop(job_id, set())
        for end in waiters:
            with suppress(InvalidStateError):  # its waiter has just given up
                if isinstance(outcome, Exception):
                    end.set_exception(outcome)
                else:
                    end.set_result(outcome)

    def _stop_if_idle(self) -> bool:
        with self._lock:
            if not self._waiters and not self._followers:
                self._waker = None
            return self._waker is None
