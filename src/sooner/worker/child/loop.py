"""A child's main thread, where its event loop runs the async jobs."""

import asyncio
import logging
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import Context, copy_context
from functools import partial
from time import monotonic

from sooner.client.job import running
from sooner.core.attempts import Outcome
from sooner.worker.child.attempt import Attempt
from sooner.worker.child.channel import Heartbeat, JobEvent, Send
from sooner.worker.child.cpu import CpuMeter
from sooner.worker.logs import exit_on_error

BLOCKED_SECONDS = 0.05  # A loop that takes this long to cancel a job is inside a blocking call.
HEARTBEAT_SECONDS = 0.5
STALL_SECONDS = 1.0  # The log warns of a loop that has not answered for this long.
INTERRUPT = signal.SIGURG  # Nothing else has a use for this signal, and by default it is ignored.

_NO_JOB = Context()


class JobLoop:
    """The main thread makes this and calls `serve`. Any thread may call the rest."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        meter: CpuMeter,
        send: Send,
        on_end: Callable[[Attempt, Outcome], object],
        *,
        shared: bool,
    ) -> None:
        self._shared = shared
        self._meter = meter
        self._send = send
        self._on_end = on_end
        self._loop = loop
        self._context = copy_context()
        self._thread = threading.get_ident()
        self._for_main: asyncio.Queue[Attempt | None] = asyncio.Queue()
        self._to_launch: deque[Attempt] = deque()
        self._tasks: dict[Attempt, asyncio.Task[Outcome]] = {}
        self._cancels_lock = threading.RLock()  # It is reentrant, as a signal handler takes it too.
        self._cancels: set[Attempt] = set()  # The jobs whose cancels have yet to be delivered.
        self._look_now = threading.Event()  # This wakes the watchdog.
        self._warned: set[str] = set()
        signal.signal(INTERRUPT, self._interrupt)
        threading.Thread(target=self._watchdog, name="sooner-watchdog", daemon=True).start()

    def serve(self) -> None:
        """Run the event loop until `close` is called.

        A sync job with a process to itself takes over this thread, and the loop moves to another.
        """
        loop = self._loop
        while attempt := loop.run_until_complete(self._for_main.get()):
            # Async middleware, and what start-up hooks left running, still need the loop.
            thread = threading.Thread(target=loop.run_forever, name="sooner-loop", daemon=True)
            thread.start()
            with closing(asyncio.new_event_loop()) as own:  # For `get_event_loop()` in the job.
                asyncio.set_event_loop(own)
                if attempt.task.config.timeout:
                    self._send(JobEvent(attempt.claim.key, "started"))
                outcome = self.run_sync(attempt)
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            asyncio.set_event_loop(loop)
            self._on_end(attempt, outcome)
            self.wake()

    def run_sync(self, attempt: Attempt) -> Outcome:
        """Run a sync job on the calling thread, with this loop for whatever it has to await."""
        context = self._context.copy()
        if attempt.is_tiny:
            return context.run(attempt.run, self._loop)
        return self._meter.run(attempt.task.name, partial(context.run, attempt.run, self._loop))

    def put(self, attempt: Attempt) -> None:
        """Queue a job. Async jobs start only when `wake` is called, once for a whole batch."""
        if attempt.task.is_async:
            self._to_launch.append(attempt)
        else:
            self._loop.call_soon_threadsafe(self._for_main.put_nowait, attempt)

    def wake(self) -> None:
        if self._to_launch:
            self._loop.call_soon_threadsafe(self._launch, context=self._context)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._for_main.put_nowait, None)

    def cancel(self, attempt: Attempt) -> None:
        with self._cancels_lock:
            self._cancels.add(attempt)
        self._loop.call_soon_threadsafe(self._deliver_cancel, attempt)
        self._look_now.set()

    def _watchdog(self) -> None:
        """Ping the event loop. In a shared process, send a heartbeat whenever the loop answers.

        While the loop is blocked, deliver pending cancellations by signal, and log a warning.
        """
        while True:
            self._look_now.wait(HEARTBEAT_SECONDS)
            self._look_now.clear()
            answered, asked_at = threading.Event(), monotonic()
            with suppress(RuntimeError):  # The loop is closed just before the process exits.
                self._loop.call_soon_threadsafe(answered.set)
            while not answered.wait(BLOCKED_SECONDS):
                if self._cancels:
                    signal.pthread_kill(self._thread, INTERRUPT)
                if self._tasks and monotonic() - asked_at >= STALL_SECONDS:
                    self._warn_of_stall()
            if self._shared:  # Probes ignore isolated children, and there can be hundreds of them.
                self._send(Heartbeat())

    def _launch(self) -> None:
        while self._to_launch:
            attempt = self._to_launch.popleft()
            if attempt.task.config.timeout:  # The loop sends this just before the job's first turn.
                self._loop.call_soon(self._send, JobEvent(attempt.claim.key, "started"))
            name = attempt.task.name
            work = attempt.arun() if attempt.is_tiny else self._meter.arun(name, attempt.arun)
            task = self._tasks[attempt] = self._loop.create_task(work, context=self._context.copy())
            task.add_done_callback(partial(self._finish, attempt), context=_NO_JOB)
            if attempt.stop_reason:
                task.cancel()

    def _finish(self, attempt: Attempt, task: asyncio.Task[Outcome]) -> None:
        try:
            outcome = task.result()
        except asyncio.CancelledError as error:  # The task was cancelled before its first turn.
            outcome = attempt.failed(error)
        except BaseException:
            with exit_on_error():
                raise
        del self._tasks[attempt]
        # The task's context refers to the job, and a cycle would keep both until the next GC.
        attempt.job.host.main = attempt.job.host.coroutine = None
        self._on_end(attempt, outcome)
        self._launch()

    def _deliver_cancel(self, attempt: Attempt) -> None:
        with self._cancels_lock:
            if attempt in self._cancels and (task := self._tasks.get(attempt)):
                task.cancel()
            self._cancels.discard(attempt)

    def _interrupt(self, *_: object) -> None:
        """Signal handler: if the job that blocks the loop is cancelled, raise that inside it."""
        job = running.get(None)
        with self._cancels_lock:
            for attempt in list(self._cancels):
                if attempt.job is job and (task := asyncio.current_task(self._loop)):
                    if task is self._tasks.get(attempt):
                        self._cancels.remove(attempt)
                    raise asyncio.CancelledError

    def _warn_of_stall(self) -> None:
        frame, current = sys._current_frames().get(self._thread), asyncio.current_task(self._loop)
        names = (each.task.name for each, task in self._tasks.copy().items() if task is current)
        if (name := next(names, "something that a job started")) not in self._warned:
            self._warned.add(name)
            logging.getLogger("sooner").warning(
                "%s is blocking the event loop at %s, and other async jobs wait for it:"
                " await asyncio.to_thread there, or make the task a plain def; if it is"
                " computing, give it process=True",
                name,
                frame and f"{frame.f_code.co_filename}, line {frame.f_lineno}",
            )
