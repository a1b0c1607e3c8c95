"""A child's slots: sync jobs on threads, async jobs on one loop, and one line for both."""

import asyncio
import logging
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from time import monotonic

from sooner.client.app import App
from sooner.client.job import running
from sooner.scheduling.planner import HAND_BACK
from sooner.store.records import Outcome, unstarted
from sooner.worker.attempt import Attempt
from sooner.worker.channel import FromChild, HandBack, Report, Stop, Work

REPORT_EVERY = 0.002  # while there is more to start, outcomes gather for this long
BLOCKED_SECONDS = 0.05  # a loop that has not answered for this long is inside a blocking call
INTERRUPT = signal.SIGURG  # nothing else has a use for it, and by default it is ignored


@contextmanager
def vital() -> Iterator[None]:
    """End the process if the block raises. Its jobs then run again, and are not held for ever."""
    try:
        yield
    except BaseException:
        try:
            logging.getLogger("sooner").exception("a worker process cannot go on")
        finally:
            os._exit(1)


class Executor:
    """Make this on the main thread, which must run the loop."""

    def __init__(self, app: App, send: Callable[[FromChild], None], *, solo: bool) -> None:
        self._app = app
        self._send = send
        self._gather = 0.0 if solo else REPORT_EVERY
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._lock = threading.Lock()
        self._limit = 0
        self._held: deque[tuple[float, Attempt]] = deque()
        self._hand_backs = 0
        self._running: dict[Attempt, asyncio.Task[Outcome] | None] = {}
        self._done: list[Outcome] = []
        self._report_at = 0.0
        self._for_loop: deque[Attempt] = deque()
        self._calls: SimpleQueue[None] = SimpleQueue()
        self._idle_threads = 0
        self._calling = False  # a thread is on its way
        self._unheard: dict[Attempt, float] = {}  # stopped at these times; not yet cancelled
        signal.signal(INTERRUPT, self._interrupt)

    def add(self, work: Work) -> None:
        hand_back_at = monotonic() + HAND_BACK
        attempts = [
            Attempt(self._app.tasks[jobs.task], claim, jobs.predicted, work.offset)
            for jobs in work.jobs
            for claim in jobs.claims
        ]
        with self._lock:
            self._limit = work.slots
            if work.hand_backs == self._hand_backs:
                self._held += [(hand_back_at, attempt) for attempt in attempts]
            self._advance(on_thread=False)
        self._wake_loop()

    def stop(self, order: Stop) -> None:
        with self._lock:
            for attempt in [*self._running, *(held for _, held in self._held)]:
                if (attempt.claim.seq, attempt.claim.token) != order.key:
                    continue
                attempt.stop, attempt.job.cancelled = order.reason, True
                if attempt not in self._running:
                    self._held = deque(each for each in self._held if each[1] is not attempt)
                    self._done.append(unstarted(*order.key))
                    self._flush()
                elif attempt.task.is_async:
                    self._unheard[attempt] = monotonic()
                    self._loop.call_soon_threadsafe(self._cancel, attempt)

    def tend(self) -> float | None:
        """Hand back what has waited too long for a slot, and say how soon to call again."""
        now = monotonic()
        with self._lock:
            if self._held and self._held[0][0] <= now:
                self._flush()
                self._hand_back()
            if min([now, *self._unheard.values()]) <= now - BLOCKED_SECONDS:
                signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)
            if self._held:
                return max(self._held[0][0] - now, 0.001)
        return BLOCKED_SECONDS if self._unheard else None

    def _hand_back(self) -> None:
        free = max(0, self._limit - len(self._running))
        if back := [self._held.pop()[1].claim for _ in range(len(self._held) - free)]:
            self._hand_backs += 1
            self._send(HandBack((back[-1].seq, back[-1].token)))

    def _advance(self, *, on_thread: bool) -> Attempt | None:
        """Fill free slots from the line, in order, and return a job for the calling thread."""
        held, mine = self._held, None
        while held and len(self._running) < self._limit:
            attempt = held[0][1]
            if attempt.task.is_async:
                self._for_loop.append(attempt)
            elif on_thread and mine is None:
                mine = attempt
            else:
                self._call_thread()
                break
            self._running[held.popleft()[1]] = None
        if self._done and (not held or monotonic() >= self._report_at):
            self._flush()
        if on_thread and mine is None:
            self._idle_threads += 1
        return mine

    def _flush(self) -> None:
        done, self._done = self._done, []
        self._report_at = monotonic() + self._gather
        if done:
            self._send(Report(done))

    def _call_thread(self) -> None:
        """Wake one thread, which wakes the next. A string of tiny jobs then needs only one."""
        if not self._calling:
            self._calling = True
            if self._idle_threads:
                self._idle_threads -= 1
            else:
                threading.Thread(target=self._serve, name="sooner-slot", daemon=True).start()
            self._calls.put(None)

    @vital()
    def _serve(self) -> None:
        while True:
            self._calls.get()
            with self._lock:
                self._calling = False
                attempt = self._advance(on_thread=True)
            self._wake_loop()
            while attempt is not None:
                outcome = self._context.copy().run(attempt.run, self._loop)
                with self._lock:
                    del self._running[attempt]
                    self._done.append(outcome)
                    attempt = self._advance(on_thread=True)
                self._wake_loop()

    def _wake_loop(self) -> None:
        if self._for_loop:
            self._loop.call_soon_threadsafe(self._launch, context=self._context)

    def _launch(self) -> None:
        while self._for_loop:
            attempt = self._for_loop.popleft()
            task = self._loop.create_task(attempt.arun(), context=self._context.copy())
            task.add_done_callback(partial(self._finish, attempt), context=_NO_JOB)
            self._running[attempt] = task
            if attempt.stop:
                task.cancel()

    def _finish(self, attempt: Attempt, task: asyncio.Task[Outcome]) -> None:
        try:
            outcome = task.result()
        except asyncio.CancelledError as error:  # before its first step
            outcome = attempt.failed(error)
        except BaseException:
            with vital():
                raise
        with self._lock:
            del self._running[attempt]
            self._done.append(outcome)
            self._advance(on_thread=False)
        self._launch()

    def _cancel(self, attempt: Attempt) -> None:
        if self._unheard.pop(attempt, None) and (task := self._running.get(attempt)):
            task.cancel()

    def _interrupt(self, *_: object) -> None:
        """Cancel a stopped async job from inside the blocking call that it is holding us in."""
        job = running.get(None)
        for attempt in list(self._unheard):
            if attempt.job is job and (task := asyncio.current_task(self._loop)):
                if task is self._running.get(attempt):
                    del self._unheard[attempt]
                raise asyncio.CancelledError


_NO_JOB = Context()
