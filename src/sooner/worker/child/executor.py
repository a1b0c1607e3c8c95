"""A child's slots: sync jobs on threads, async jobs on one loop, and one line for both."""

import asyncio
import logging
import math
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from time import monotonic, sleep

from sooner.client.app import App
from sooner.client.job import running
from sooner.core.attempts import Claim, Key, Outcome, unstarted
from sooner.flows.run import Run
from sooner.scheduling.planner import RELEASE_AFTER, TINY
from sooner.worker import logs
from sooner.worker.child.attempt import Attempt
from sooner.worker.child.channel import (
    Advanced,
    CleaningUp,
    Ended,
    FromChild,
    GiveWay,
    Paused,
    Ping,
    Released,
    Started,
    Stepping,
    Stop,
    Work,
)
from sooner.worker.child.cpu import CpuMeter

REPORT_EVERY = 0.002  # while there is more to start, outcomes gather for this long
BLOCKED_SECONDS = 0.05  # a loop that has not answered for this long is inside a blocking call
STALL_SECONDS = 1.0  # a loop that has not answered for this long is worth a warning
INTERRUPT = signal.SIGURG  # nothing else has a use for it, and by default it is ignored

_NO_JOB = Context()


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End the process if the block raises. Its jobs then run again, and are not held for ever."""
    try:
        yield
    except BaseException:
        try:
            logging.getLogger("sooner").exception("a worker process cannot go on")
        finally:
            os._exit(1)


class Executor:
    """Make this on the main thread, inside the loop. Then leave the loop, and call `serve`."""

    def __init__(self, app: App, send: Callable[[FromChild], None], *, isolated: bool) -> None:
        self._app = app
        self._send = send
        self._isolated = isolated
        self._meter = CpuMeter()
        self._for_main: asyncio.Queue[Attempt | None] = asyncio.Queue()
        self._report_every = 0.0 if isolated else REPORT_EVERY
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._lock = threading.Lock()
        self._limit = 0
        self._waiting: deque[tuple[float, Attempt]] = deque()
        self._releases = 0
        self._leave_by = math.inf
        self._paused: dict[Key, Future[None]] = {}  # among the running
        self._running: dict[Attempt, asyncio.Task[Outcome] | None] = {}
        self._done: list[Outcome] = []
        self._report_at = 0.0
        self._for_loop: deque[Attempt] = deque()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._idle_threads = 0
        self._waking = False  # a thread is on its way
        self._to_cancel: dict[Attempt, float] = {}  # stopped at these times; not yet cancelled
        self._pinged_at: float | None = None  # until the loop answers
        self._blockers: set[str] = set()  # tasks that the log has named for blocking the loop
        self._async_jobs = 0  # among the running
        signal.signal(INTERRUPT, self._interrupt)

    def serve(self) -> None:
        """Run the loop until `quit`. A sync job that can be killed has this thread to itself."""
        loop = self._loop
        while attempt := loop.run_until_complete(self._for_main.get()):
            # Async middleware, and what start-up hooks left running, still need the loop.
            thread = threading.Thread(target=loop.run_forever, name="sooner-loop", daemon=True)
            thread.start()
            with closing(asyncio.new_event_loop()) as own:  # as a script's main thread would have
                asyncio.set_event_loop(own)
                outcome = self._run(attempt)
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            asyncio.set_event_loop(loop)
            self._end(attempt, outcome, on_thread=False)

    def quit(self) -> None:
        """Unwind any async jobs, and end `serve`. The supervisor kills us if that takes long."""
        with self._lock:
            self._flush()
            # Unfinished jobs go back in line only when the process, with their threads, is gone.
            self._send = lambda _: None
            self._waiting.clear()
            unwinding = [each for each in self._running if each.task.is_async and not each.stop]
        for attempt in unwinding:
            attempt.job.host.stop(attempt.job)  # the job is not cancelled, so no step cleans up
            self._cancel_soon(attempt)
        while self._async_jobs:
            self.tick()
            sleep(BLOCKED_SECONDS / 5)
        if self._running:  # shutdown hooks would close what these sync jobs are using
            logs.drain()
            os._exit(0)
        self._loop.call_soon_threadsafe(self._for_main.put_nowait, None)

    def ping(self) -> None:
        self._loop.call_soon_threadsafe(self._announce, Ping())

    def add(self, work: Work) -> None:
        release_at = monotonic() + RELEASE_AFTER
        attempts = [
            Attempt(
                self._app.tasks[jobs.kind.task],
                jobs.kind,
                claim,
                jobs.predicted,
                work.offset,
                self,
            )
            for jobs in work.jobs
            for claim in jobs.claims
        ]
        if self._leave_by < math.inf:
            for attempt in attempts:
                attempt.job.host.leave_by = self._leave_by
        with self._lock:
            self._limit = work.slots
            self._meter.shared = not self._isolated and (self._meter.shared or work.slots > 1)
            if work.releases == self._releases:
                self._waiting += [(release_at, attempt) for attempt in attempts]
            self._advance(on_thread=False)
        self._wake_loop()

    def stop(self, message: Stop) -> None:
        with self._lock:
            attempt = next((a for a in self._attempts() if _key(a.claim) == message.key), None)
            if attempt is None:
                return
            if attempt not in self._running:
                self._waiting = deque(each for each in self._waiting if each[1] is not attempt)
                self._done.append(unstarted(*message.key))
                self._flush()
                return
        # A flow has a lock of its own, and may call us while it holds that.
        job, host = attempt.job, attempt.job.host
        if message.may_clean_up and host.is_flow:
            self._announce(CleaningUp(message.key))
            job.cancelled = True
            host.cancel(job)
            return
        attempt.stop, job.cancelled = message.reason, True
        if host.is_flow:
            host.stop(job)
        if attempt.task.is_async:
            self._cancel_soon(attempt)

    def give_way(self, message: GiveWay) -> None:
        with self._lock:
            for attempt in self._running:
                attempt.job.host.slot_wanted = _key(attempt.claim) in message.keys

    def resume(self, key: Key) -> None:
        with self._lock:
            pause = self._paused.pop(key, None)
            for attempt in self._running:
                if _key(attempt.claim) == key:
                    attempt.job.host.slot_wanted = False
        if pause:
            pause.set_result(None)

    def leave(self, by: float) -> None:
        with self._lock:
            self._leave_by = by
            for attempt in self._attempts():
                attempt.job.host.leave_by = by

    def stepping(self, run: Run) -> None:
        self._announce(Stepping(_key(run.claim)))

    def advanced(self, run: Run) -> None:
        self._announce(Advanced(_key(run.claim)))

    def pause(self, run: Run) -> Future[None]:
        with self._lock:
            if (pause := self._paused.get(key := _key(run.claim))) is None:
                pause = self._paused[key] = Future()
                pause.set_running_or_notify_cancel()  # so that no waiter can cancel it
                self._send(Paused(key))
                self._advance(on_thread=False)
        self._wake_loop()
        return pause

    def tick(self) -> float | None:
        """Release what has waited too long for a slot, and say how soon to call again."""
        now = monotonic()
        if self._async_jobs:
            self._watch_loop(now)
        with self._lock:
            if self._waiting and self._waiting[0][0] <= now:
                self._flush()
                self._release_waiting()
            if min([now, *self._to_cancel.values()]) <= now - BLOCKED_SECONDS:
                signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)
            if self._waiting:
                return max(self._waiting[0][0] - now, 0.001)
        if self._to_cancel:
            return BLOCKED_SECONDS
        return STALL_SECONDS / 2 if self._async_jobs else None

    def _watch_loop(self, now: float) -> None:
        """Name a task that keeps the loop, and so every other async job, from running."""
        if (pinged_at := self._pinged_at) is None:
            self._pinged_at = now
            self._loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
        elif now - pinged_at >= STALL_SECONDS:
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            current = asyncio.current_task(self._loop)
            owners = [a for a, task in self._running.copy().items() if task and task is current]
            name = owners[0].task.name if owners else "something that a job started"
            if name not in self._blockers:
                self._blockers.add(name)
                logging.getLogger("sooner").warning(
                    "%s is blocking the event loop at %s, and other async jobs wait for it:"
                    " await asyncio.to_thread there, or make the task a plain def; if it is"
                    " computing, give it process=True",
                    name,
                    frame and f"{frame.f_code.co_filename}, line {frame.f_lineno}",
                )

    def _attempts(self) -> list[Attempt]:
        return [*self._running, *(attempt for _, attempt in self._waiting)]

    def _lent(self) -> int:
        """An isolated child's slot is lent to other processes, so a crash still has one cause."""
        return 0 if self._isolated else len(self._paused)

    def _release_waiting(self) -> None:
        free = max(0, self._limit + self._lent() - len(self._running))
        if back := [self._waiting.pop()[1].claim for _ in range(len(self._waiting) - free)]:
            self._releases += 1
            self._send(Released(_key(back[-1])))

    def _advance(self, *, on_thread: bool) -> Attempt | None:
        """Fill free slots from the line, in order, and return a job for the calling thread."""
        waiting, mine = self._waiting, None
        limit = self._limit + self._lent() if self._paused else self._limit
        while waiting and len(self._running) < limit:
            attempt = waiting[0][1]
            if attempt.task.is_async:
                self._for_loop.append(attempt)
                self._async_jobs += 1
            elif attempt.task.config.killable:
                self._loop.call_soon_threadsafe(self._for_main.put_nowait, attempt)
            elif on_thread and mine is None:
                mine = attempt
            else:
                self._wake_thread()
                break
            self._running[waiting.popleft()[1]] = None
            if attempt.claim.flow and attempt.claim.cleans_up:
                self._send(CleaningUp(_key(attempt.claim)))
        if self._done and (not waiting or monotonic() >= self._report_at):
            self._flush()
        if on_thread and mine is None:
            self._idle_threads += 1
        return mine

    def _flush(self) -> None:
        done, self._done = self._done, []
        self._report_at = monotonic() + self._report_every
        if done:
            self._send(Ended(done))

    def _wake_thread(self) -> None:
        """Wake one thread, which wakes the next. A batch of tiny jobs then needs only one."""
        if not self._waking:
            self._waking = True
            if self._idle_threads:
                self._idle_threads -= 1
            else:
                threading.Thread(target=self._run_slot, name="sooner-slot", daemon=True).start()
            self._wakeups.put(None)

    @exit_on_error()
    def _run_slot(self) -> None:
        while True:
            self._wakeups.get()
            with self._lock:
                self._waking = False
                attempt = self._advance(on_thread=True)
            self._wake_loop()
            while attempt is not None:
                attempt = self._end(attempt, self._run(attempt), on_thread=True)

    def _end(self, attempt: Attempt, outcome: Outcome, *, on_thread: bool) -> Attempt | None:
        """Free a sync job's slot, and return the calling thread's next job."""
        if self._paused:
            self.resume(_key(attempt.claim))
        with self._lock:
            del self._running[attempt]
            self._done.append(outcome)
            following = self._advance(on_thread=on_thread)
        self._wake_loop()
        return following

    def _run(self, attempt: Attempt) -> Outcome:
        context = self._context.copy()
        if _is_tiny(attempt):
            return context.run(attempt.run, self._loop)
        return self._meter.run(attempt.task.name, partial(context.run, attempt.run, self._loop))

    def _wake_loop(self) -> None:
        if self._for_loop:
            self._loop.call_soon_threadsafe(self._launch, context=self._context)

    def _launch(self) -> None:
        while self._for_loop:
            attempt = self._for_loop.popleft()
            if attempt.task.config.timeout:  # this runs just before the task's first step
                self._loop.call_soon(self._announce, Started(_key(attempt.claim)))
            work = (
                attempt.arun()
                if _is_tiny(attempt)
                else self._meter.arun(attempt.task.name, attempt.arun)
            )
            task = self._loop.create_task(work, context=self._context.copy())
            task.add_done_callback(partial(self._finish, attempt), context=_NO_JOB)
            self._running[attempt] = task
            if attempt.stop:
                task.cancel()

    def _announce(self, message: FromChild) -> None:
        with self._lock:
            self._send(message)

    def _finish(self, attempt: Attempt, task: asyncio.Task[Outcome]) -> None:
        try:
            outcome = task.result()
        except asyncio.CancelledError as error:  # before its first step
            outcome = attempt.failed(error)
        except BaseException:
            with exit_on_error():
                raise
        host = attempt.job.host
        host.main = host.coroutine = None  # or a cycle through its context would await the GC
        if self._paused:  # one branch of a flow can end it while another is paused
            self.resume(_key(attempt.claim))
        with self._lock:
            del self._running[attempt]
            self._async_jobs -= 1
            self._done.append(outcome)
            self._advance(on_thread=False)
        self._launch()

    def _cancel_soon(self, attempt: Attempt) -> None:
        with self._lock:
            self._to_cancel[attempt] = monotonic()
        self._loop.call_soon_threadsafe(self._cancel, attempt)

    def _cancel(self, attempt: Attempt) -> None:
        if self._to_cancel.pop(attempt, None) and (task := self._running.get(attempt)):
            task.cancel()

    def _interrupt(self, *_: object) -> None:
        """Cancel a stopped async job from inside the blocking call that it is holding us in."""
        job = running.get(None)
        for attempt in list(self._to_cancel):
            if attempt.job is job and (task := asyncio.current_task(self._loop)):
                if task is self._running.get(attempt):
                    del self._to_cancel[attempt]
                raise asyncio.CancelledError


def _key(claim: Claim) -> Key:
    return claim.seq, claim.token


def _is_tiny(attempt: Attempt) -> bool:
    """To read the CPU's clock would be a fair part of such a job's cost."""
    return attempt.predicted is not None and attempt.predicted < TINY
