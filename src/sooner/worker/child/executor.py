"""Giving a child's slots to its jobs in the order in which they came, whether sync or async."""

import os
import threading
from asyncio import AbstractEventLoop
from collections import deque
from concurrent.futures import Future
from queue import SimpleQueue
from time import monotonic, sleep
from typing import Literal

from sooner.client.app import App
from sooner.core.attempts import Key, Outcome, unstarted
from sooner.flows.run import Run
from sooner.scheduling.planner import RELEASE_AFTER
from sooner.worker import logs
from sooner.worker.child import channel
from sooner.worker.child.attempt import Attempt
from sooner.worker.child.batch import BatchAttempt
from sooner.worker.child.channel import ChildSetup, FromChild, JobEvent, Send
from sooner.worker.child.cpu import CpuMeter
from sooner.worker.child.loop import JobLoop

REPORT_EVERY = 0.002  # While more jobs wait to start, outcomes are gathered for this long.
UNWIND_POLL_SECONDS = 0.01


class Executor:
    """One lock guards every field and the sending of messages, so any thread may call."""

    def __init__(self, app: App, send: Send, setup: ChildSetup, loop: AbstractEventLoop) -> None:
        self._tasks = app.tasks
        self._to_supervisor = send
        self._state: Literal["serving", "quitting"] = "serving"
        self._isolated = setup.isolated
        # An isolated process reports each job before starting the next, so a crash has one suspect.
        self._report_every = 0.0 if setup.isolated else REPORT_EVERY
        meter = CpuMeter(shared=setup.slots > 1 and not setup.isolated)
        self._lock = threading.Lock()
        self._slots = 0
        self._waiting: deque[tuple[float, Attempt]] = deque()  # (deadline for a slot, job)
        self._running: set[Attempt] = set()
        self._paused: dict[Key, Future[None]] = {}  # Flows paused so others can use their slots.
        self._releases = 0  # How often we have handed waiting jobs back to the supervisor.
        self._done: list[Outcome] = []  # These have yet to be reported.
        self._report_at = 0.0
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._idle_threads = 0
        self._waking = False  # A thread has been woken, and has not yet taken a job.
        self.loop = JobLoop(loop, meter, self._announce, self._end, shared=not setup.isolated)
        self._announce(channel.Heartbeat())

    def handle(self, message: channel.ToChild) -> None:
        match message:
            case channel.Work():
                self._add(message)
            case channel.Order():
                self._obey(message)
            case channel.Leave():
                with self._lock:
                    for attempt in self._attempts():
                        attempt.job.host.leave_by = message.by

    def tick(self) -> float | None:
        """Hand back the jobs that have waited too long for a slot. Say how soon to call again."""
        now = monotonic()
        with self._lock:
            if self._waiting and self._waiting[0][0] <= now:
                self._flush()
                free = max(0, self._limit() - len(self._running))
                if back := [self._waiting.pop()[1] for _ in range(len(self._waiting) - free)]:
                    self._releases += 1
                    self._send(JobEvent(back[-1].claim.key, "released"))
            return max(self._waiting[0][0] - now, 0.001) if self._waiting else None

    def quit(self) -> None:
        """Unwind any async jobs, and end the loop. The supervisor kills us if that takes long."""
        with self._lock:
            self._flush()
            self._state = "quitting"
            self._waiting.clear()
            unwinding = [attempt for attempt in self._running if attempt.task.is_async]
        for attempt in unwinding:
            if not attempt.stop_reason:
                attempt.job.host.stop(attempt.job)  # A shutdown runs no clean-up steps.
                self.loop.cancel(attempt)
        while not self._running.isdisjoint(unwinding):
            sleep(UNWIND_POLL_SECONDS)
        if self._running:  # Shutdown hooks would close what these sync jobs are still using.
            logs.drain()
            os._exit(0)
        self.loop.close()

    def stepping(self, run: Run) -> None:
        self._announce(JobEvent(run.claim.key, "stepping"))

    def pause(self, run: Run) -> Future[None]:
        with self._lock:
            if (pause := self._paused.get(key := run.claim.key)) is None:
                pause = self._paused[key] = Future()
                pause.set_running_or_notify_cancel()  # After this, no waiter can cancel the future.
                self._send(JobEvent(key, "paused"))
                self._fill_slots()
        self.loop.wake()
        return pause

    def _add(self, work: channel.Work) -> None:
        release_at, tasks, offset = monotonic() + RELEASE_AFTER, self._tasks, work.offset
        attempts = [
            (BatchAttempt if claim.batch else Attempt)(
                tasks[jobs.kind.task], jobs.kind, claim, jobs.predicted, offset, self
            )
            for jobs in work.jobs
            for claim in jobs.claims
        ]
        with self._lock:
            self._slots = work.slots
            # If we handed jobs back while these were in transit, these count as handed back too.
            if work.releases == self._releases:
                self._waiting += [(release_at, attempt) for attempt in attempts]
            self._fill_slots()
        self.loop.wake()

    def _obey(self, order: channel.Order) -> None:
        with self._lock:
            attempt = next((a for a in self._attempts() if a.claim.key == order.key), None)
            if attempt is None:
                return
            if attempt not in self._running:  # The job has not begun, so the order is to stop it.
                self._waiting = deque(each for each in self._waiting if each[1] is not attempt)
                self._done.append(unstarted(*order.key))
                self._flush()
                return
        # This runs outside our lock, as a flow may call us while holding its own lock.
        if order.name in ("give_way", "keep_slot"):
            attempt.job.host.slot_wanted = order.name == "give_way"
        elif order.name == "resume":
            self._resume(attempt)
        elif order.name == "clean_up" and attempt.job.host.is_flow:
            self._announce(JobEvent(order.key, "cleaning_up"))
            attempt.cancel_flow()
        else:
            attempt.stop("timeout" if order.name == "timeout" else "cancelled")
            if attempt.task.is_async:
                self.loop.cancel(attempt)

    def _resume(self, attempt: Attempt) -> None:
        with self._lock:
            pause = self._paused.pop(attempt.claim.key, None)
        attempt.job.host.slot_wanted = False
        if pause:
            pause.set_result(None)

    def _attempts(self) -> list[Attempt]:
        return [*self._running, *(attempt for _, attempt in self._waiting)]

    def _limit(self) -> int:
        """Return how many jobs may be under way. A paused job frees its slot for another.

        In an isolated process, whose job must run alone, the freed slot is used by another process.
        """
        return self._slots if self._isolated else self._slots + len(self._paused)

    def _fill_slots(self, *, on_slot_thread: bool = False) -> Attempt | None:
        """Start waiting jobs in order. With `on_slot_thread`, return a sync job for the caller."""
        waiting, mine = self._waiting, None
        limit = self._limit() if self._paused else self._slots
        while waiting and len(self._running) < limit:
            attempt = waiting[0][1]
            if not (attempt.task.is_async or attempt.task.config.killable):
                if mine or not on_slot_thread:
                    self._wake_thread()
                    break
                mine = attempt
            self._running.add(waiting.popleft()[1])
            if attempt.claim.flow and attempt.claim.cleans_up:
                self._send(JobEvent(attempt.claim.key, "cleaning_up"))
            if attempt is not mine:
                self.loop.put(attempt)
        if self._done and (not waiting or monotonic() >= self._report_at):
            self._flush()
        if on_slot_thread and mine is None:
            self._idle_threads += 1
        return mine

    def _wake_thread(self) -> None:
        """Wake or start one job thread. It wakes the next if jobs still wait, so few are used."""
        if not self._waking:
            self._waking = True
            if self._idle_threads:
                self._idle_threads -= 1
            else:
                threading.Thread(target=self._run_slot, name="sooner-slot", daemon=True).start()
            self._wakeups.put(None)

    @logs.exit_on_error()
    def _run_slot(self) -> None:
        loop = self.loop
        while True:
            self._wakeups.get()
            with self._lock:
                self._waking = False
                attempt = self._fill_slots(on_slot_thread=True)
            loop.wake()
            while attempt is not None:
                attempt = self._end(attempt, loop.run_sync(attempt), on_slot_thread=True)
                loop.wake()

    def _end(
        self, attempt: Attempt, outcome: Outcome, *, on_slot_thread: bool = False
    ) -> Attempt | None:
        """Record a job's outcome and refill its slot. Return any sync job for the caller to run."""
        if self._paused:  # One branch of a flow can end the job while another is paused.
            self._resume(attempt)
        with self._lock:
            self._running.remove(attempt)
            self._done.append(outcome)
            return self._fill_slots(on_slot_thread=on_slot_thread)

    def _flush(self) -> None:
        done, self._done = self._done, []
        self._report_at = monotonic() + self._report_every
        if done:
            self._send(channel.Ended(done))

    def _announce(self, message: FromChild) -> None:
        with self._lock:
            self._send(message)

    def _send(self, message: FromChild) -> None:
        """Send nothing while quitting: our jobs must not be rerun until this process is gone."""
        if self._state == "serving":
            self._to_supervisor(message)
