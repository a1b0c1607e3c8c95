"""Waking those who wait for results or events: one thread and one subscription serve a process."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from msgspec import Struct

from sooner.core.records import FINAL_STATES, JobRecord
from sooner.errors import JobNotFound, StoreError, StoreUnavailable
from sooner.store import Store
from sooner.store.queries import flows
from sooner.support.waker import Waker

LINGER_SECONDS = 20.0  # how long the thread and its connection stay once nobody waits
RETRY_SECONDS = 0.005  # if a job's row was locked, ask this much later to be told of its end
RECONNECT_SECONDS = 0.5


class _Follower(Struct, eq=False):
    """Someone who waits for one job: for its `end`, or else to be woken by any change."""

    job_id: str
    end: Future[JobRecord] | None = None
    wake: Callable[[], object] | None = None
    seen: flows.Head | None = None  # the job's state and last event at the latest `wake`
    subscribed: bool = False  # the store will notify us when the job ends, or it has ended

    def resolve(self, outcome: JobRecord | Exception) -> None:
        with suppress(InvalidStateError):  # the future is already done, or was cancelled
            if self.end and isinstance(outcome, Exception):
                self.end.set_exception(outcome)
            elif self.end and isinstance(outcome, JobRecord):
                self.end.set_result(outcome)


class Watcher:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.pid = os.getpid()
        self._lock = threading.Lock()  # keeps the thread from exiting just as a waiter is added
        self._followers: set[_Follower] = set()
        self._waker: Waker | None = None  # set while the thread runs

    @contextmanager
    def watch(self, job_id: str) -> Iterator[Future[JobRecord]]:
        """Yield a future that gets the job's record once the job has ended."""
        end: Future[JobRecord] = Future()
        with self._following(_Follower(job_id, end)):
            yield end

    def follow(self, job_id: str, wake: Callable[[], object]) -> AbstractContextManager[None]:
        """In a `with` block, call `wake` when the job may have a new event, be over or be gone."""
        return self._following(_Follower(job_id, wake=wake))

    @contextmanager
    def _following(self, follower: _Follower) -> Iterator[None]:
        with self._lock:
            self._followers.add(follower)
            if self._waker is None:
                self._waker = Waker()
                threading.Thread(
                    target=self._run, args=(self._waker,), name="sooner-watcher", daemon=True
                ).start()
            self._waker.wake()
        try:
            yield
        finally:
            # This takes no lock, because the garbage collector may close an abandoned stream on a
            # thread that holds the lock.
            self._followers.discard(follower)

    def _run(self, waker: Waker) -> None:
        with closing(waker):
            while True:
                try:
                    return self._listen(waker)
                except StoreUnavailable:  # keep trying: each waiter has a timeout of its own
                    with suppress(StoreError):  # reads may work even though listening does not
                        self._deliver(self._followers.copy())
                except Exception as error:
                    for each in self._followers.copy():
                        if each.wake:
                            each.wake()  # a stream then gets the error from its own read
                        each.resolve(error)
                time.sleep(RECONNECT_SECONDS)
                if self._stop_if_idle():
                    return None

    def _listen(self, waker: Waker) -> None:
        """Pass the store's notifications on, and poll in case one is lost, until nobody waits."""
        with closing(self.store.db.listen("ends")) as listener:
            for each in self._followers.copy():  # an outage may have lost our subscriptions
                each.subscribed = False
            poll_at = busy_at = time.monotonic()
            pause = RETRY_SECONDS
            while time.monotonic() < busy_at + LINGER_SECONDS or not self._stop_if_idle():
                waker.wait(time.monotonic() + pause, listener)
                notifications, now = listener.read(), time.monotonic()
                followers = self._followers.copy()
                busy_at = now if followers else busy_at
                emitted = {id_ for item in notifications for id_ in item.emitted}
                for each in followers if emitted else ():
                    if each.wake and each.seen and each.seen.run_id in emitted:
                        each.wake()
                ended = {id_ for item in notifications for id_ in item.ended}
                due = {each for each in followers if each.job_id in ended}
                if now >= poll_at or any(item.resync for item in notifications):
                    due, poll_at = followers, now + listener.poll_seconds
                if new := [each for each in followers if not each.subscribed]:
                    announced = self.store.jobs.announce_ends({each.job_id for each in new})
                    for each in new:
                        each.subscribed = each.job_id in announced
                    # A new reader of events also needs those emitted before it subscribed.
                    due |= {each for each in new if each.wake or not each.subscribed}
                self._deliver(due)
                settled = all(each.subscribed for each in new)
                pause = listener.poll_seconds if settled else RETRY_SECONDS

    def _deliver(self, followers: set[_Follower]) -> None:
        """Read each follower's job from the store, and tell the follower if the job has changed."""
        if streams := {each.job_id for each in followers if each.wake}:
            with self.store.db.session() as session:
                heads = flows.heads(session, streams)
            for each in followers:
                if each.wake and ((head := heads.get(each.job_id)) is None or head != each.seen):
                    each.seen = head
                    each.wake()
        unfinished = self.store.jobs.unfinished({e.job_id for e in followers}) if followers else ()
        ended = [each for each in followers if each.job_id not in unfinished]
        awaited = {each.job_id for each in ended if each.end and not each.end.done()}
        records = {each.id: each for each in self.store.jobs.get_many(awaited)} if awaited else {}
        for each in ended:
            record = records.get(each.job_id)
            # The job may be unfinished again, if it was retried between the two reads.
            each.subscribed = record is None or record.state in FINAL_STATES
            if each.subscribed:
                each.resolve(record or JobNotFound(f"job {each.job_id!r} was deleted"))

    def _stop_if_idle(self) -> bool:
        with self._lock:
            if not self._followers:
                self._waker = None
            return self._waker is None
