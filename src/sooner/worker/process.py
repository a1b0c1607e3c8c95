"""A child process as its supervisor sees it: its state, its jobs and their deadlines.

All times are on the monotonic clock.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from sooner.client.retries import stopped
from sooner.client.task import Task
from sooner.core import attempts
from sooner.core.attempts import Claim, Key, Outcome, StopReason, unstarted
from sooner.dispatch.in_flight import ClaimBatch
from sooner.flows.run import CLEANUP_SECONDS
from sooner.scheduling.planner import OVERHEAD, RELEASE_AFTER
from sooner.store.fleet.leases import lease_for
from sooner.worker.child import channel
from sooner.worker.config import WorkerConfig
from sooner.worker.os_process import OsProcess

log = logging.getLogger("sooner")

START_SECONDS = 600.0  # A child has this long to import the app and run its start-up hooks.
QUIT_SECONDS = 10.0  # A child has this long to run its shutdown hooks.
UNWIND_SECONDS = 2.0  # After the grace, async jobs' `finally` blocks and shutdown hooks get this.
STOP_SECONDS = 5.0  # If an async job ignores its cancellation for this long, its child is retired.
# After this long, a paused job goes on without a slot. The job that took its slot may be waiting
# for a lock that it holds.
MAX_PAUSE = 30.0
ISOLATED_IDLE_SECONDS = 60.0

State = Literal[  # A child only moves down this list.
    "starting",
    "serving",
    "retiring",  # It takes no more jobs, and finishes those that it has.
    "quitting",  # It has been told to exit.
    "killed",  # It has been sent SIGKILL, and has yet to be reaped.
]
Death = Literal["interrupted", "lost", "crashed"]  # How the jobs of a killed child end.
Assignment = list[tuple[ClaimBatch, list[Claim]]]


class _Watch(Struct):
    """What we track for a job that has a timeout, is a flow, or has been told to stop."""

    deadline: float = math.inf  # For its timeout, its clean-up steps, or its obeying a stop.
    stop_reason: StopReason | None = None
    stuck: bool = False  # It has ignored a stop for STOP_SECONDS.
    cleaning_up: bool = False  # It is a cancelled flow, and is running its clean-up steps.
    paused_seconds: float | None = None


class Child:
    """Only a child's own methods change its fields, and the pool calls them under its lock."""

    def __init__(
        self,
        setup: channel.ChildSetup,
        tasks: Mapping[str, Task[..., Any]],
        config: WorkerConfig,
        group: int,
        now: float,
    ) -> None:
        self._tasks = tasks
        self._config = config
        self.process = OsProcess(setup.relay[0]) if setup.relay else OsProcess()
        self.channel = channel.Channel[channel.FromChild](self.process.socket, channel.FromChild)
        self.channel.send(setup)
        self.state: State = "starting"
        self._kill_at = now + START_SECONDS  # The deadline for starting up, or for quitting.
        self.death: Death = "interrupted"
        self.cause = ""  # Why it was killed. If this is empty, its exit status says why.
        self.isolated = setup.isolated
        self.queues = setup.queues
        self.group = group  # Which of the --processes this child's jobs take slots from.
        self.width = 1  # How many jobs it runs at once if isolated. Only crash suspects share.
        self.deaths = 0  # How many processes have died while running each of those suspects.
        self.jobs: dict[Key, ClaimBatch] = {}  # They are in the order in which they were sent.
        self._watches: defaultdict[Key, _Watch] = defaultdict(_Watch)
        self.stepping: set[Key] = set()  # The jobs that have shown themselves to be flows.
        self._asked: set[Key] = set()  # The flows that were asked to pause and free their slots.
        self.paused: dict[Key, float] = {}  # When each paused flow gave up its slot.
        self._leaving = False  # The worker is stopping, so no job may pause.
        self.taken = 0  # How many jobs it has taken in all, for --max-jobs.
        self.releases = 0  # How often it has handed back jobs that found no slot in time.
        self.prefetched_seconds = 0.0  # The total predicted run time of its very short jobs.
        self.prefetching_until = 0.0  # Until then it takes very short jobs even when it is full.
        self.busy_at = 0.0  # When a job last came or went.
        self.heartbeat_at: float | None = None  # This is None until it has loaded the app.

    @property
    def takes_jobs(self) -> bool:
        return self.state in ("starting", "serving")

    @property
    def slots_used(self) -> int:
        return self._started - len(self.paused)

    @property
    def _started(self) -> int:
        """How many of the child's jobs count as begun. If isolated, it runs `width` at a time."""
        return min(self.width, len(self.jobs)) if self.isolated else len(self.jobs)

    @property
    def _alone(self) -> bool:
        """Whether the child is an isolated process that is running exactly one job."""
        return self.isolated and self._started == 1

    def dedicate(self, group: int, deaths: int, width: int) -> None:
        """Reserve this child for jobs that were in `deaths` crashes, to run `width` at a time."""
        self.group, self.deaths, self.width = group, deaths, width

    def add(self, batch: ClaimBatch, claims: list[Claim], now: float) -> None:
        for claim in claims:
            self.jobs[claim.seq, claim.token] = batch
        self.taken += len(claims)
        self.busy_at = now
        if batch.tiny:
            self.prefetched_seconds += len(claims) * ((batch.predicted or 0.0) + OVERHEAD)
            self.prefetching_until = now + RELEASE_AFTER

    def send(self, assignment: Assignment, slots: int) -> None:
        """Send the child its newly assigned jobs, and how many slots it may use."""
        jobs = [channel.TaskJobs(batch.kind, batch.predicted, some) for batch, some in assignment]
        self.channel.send(channel.Work(slots, assignment[0][0].offset, jobs, self.releases))
        for _, claims in assignment:
            for claim in claims:
                claim.payload = ""  # We keep the claim while the job runs, but not its arguments.

    def receive(self, now: float) -> list[Outcome]:
        """Act on what the child has sent, and return the outcomes of the jobs that have left it."""
        self.channel.flush()
        outcomes = []
        for message in self.channel.receive():
            match message:
                case channel.Ended():
                    outcomes += self._remove(message.outcomes, now)
                case channel.JobEvent(name="released"):
                    keys = list(self.jobs)
                    del keys[: keys.index(message.key)]
                    self.releases += 1
                    self.taken -= len(keys)
                    outcomes += self._remove([unstarted(*key) for key in keys], now)
                case channel.JobEvent() if message.key in self.jobs:
                    self._on_event(message, now)
                case channel.Heartbeat():
                    self.heartbeat_at = now
                    if self.state == "starting":
                        self.state, self.busy_at, self._kill_at = "serving", now, math.inf
        if self.channel.closed:
            self._died()
        return outcomes

    def may_pause(self, key: Key) -> bool:
        ending = self._watches[key].stop_reason or self._watches[key].cleaning_up
        return not (ending or self._leaving or self.state == "killed")

    def ask_to_give_way(self, keys: set[Key]) -> None:
        """Have these flows, and no others, pause before their next step."""
        before, self._asked = self._asked, (keys & self.stepping).difference(self.paused)
        for key in before ^ self._asked:
            self.channel.send(channel.Order(key, "keep_slot" if key in before else "give_way"))

    def resume(self, key: Key, now: float) -> None:
        """Resume the job if it is paused, and extend its deadline by the length of the pause."""
        if key in self.paused:
            watch, seconds = self._watches[key], now - self.paused.pop(key)
            watch.deadline += seconds
            watch.paused_seconds = (watch.paused_seconds or 0.0) + seconds
            self.channel.send(channel.Order(key, "resume"))

    def cancel(self, key: Key, now: float, *, disowned: bool) -> None:
        """Stop a job. A flow may clean up, unless another worker may be running it (`disowned`)."""
        if disowned or not (self._watches[key].cleaning_up or self._claim(key).cleans_up):
            self._stop(key, "cancelled", now, may_clean_up=not disowned)

    def leave(self, by: float, now: float) -> None:
        """Tell the child that the worker stops at time `by`. Once that passes, end its jobs."""
        if not self._leaving:
            self._leaving = True
            self._retire()  # A job that was sent after the notice would not learn of it.
            self.ask_to_give_way(set())
            self.channel.send(channel.Leave(by))
            for key in list(self.paused):
                self.resume(key, now)
        if now < by:
            return
        # A child that seems to be starting may have begun a job, with its heartbeat still unread.
        if any(self._task(key).is_async for key in self.jobs):
            self._quit(now + UNWIND_SECONDS)
        elif not self.heartbeat_at or (self.jobs and self.state != "quitting"):
            self.kill()

    def enforce(self, now: float) -> float:
        """Act on passed deadlines, and change state if that is due. Return the next deadline."""
        for key, due in self._deadlines().items():
            if due <= now:
                self._on_deadline(key, now)
        if self._leaving or self.taken >= (self._config.max_jobs or math.inf):
            self._retire()
        if not self.jobs and (self._leaving or self.state == "retiring"):
            self._quit(now + QUIT_SECONDS)
        if self.state == "retiring" and self._has_only_stuck_jobs():
            self.kill()
        if now >= self._kill_at:
            self._died(f"was not ready after {START_SECONDS:g} s")
        return min([self._kill_at, *self._deadlines().values()])

    def check(self, now: float, *, keep_idle: bool) -> None:
        """Ask the operating system whether the process has died, frozen or grown too large."""
        self._start_unreported_timeout(now)
        config, (dead, frozen_seconds, memory) = self._config, self.process.vitals(now)
        work = now - frozen_seconds - next((batch.claimed_at for batch in self.jobs.values()), now)
        if dead:
            self._died()
        elif frozen_seconds > lease_for(work, config.lease):  # Else its jobs would hang for ever.
            self._died("was frozen for longer than the lease")
        elif not (keep_idle or self.jobs) and now - self.busy_at > ISOLATED_IDLE_SECONDS:
            self._retire()
        elif self.taken and self.state == "serving" and memory > (config.max_memory or math.inf):
            pid = self.process.pid
            log.info("replacing process %d, which has grown to %d MB", pid, memory >> 20)
            self._retire()

    def kill(self, death: Death = "interrupted", cause: str = "") -> None:
        if self.state != "killed":
            self.state, self.death, self.cause, self._kill_at = "killed", death, cause, math.inf
            self.process.kill()

    def cut_short(self, cause: str, now: float) -> list[Outcome]:
        """Return an outcome for each job that the child still had when it died of `cause`."""
        outcomes, started = [], self._started if self.heartbeat_at else 0
        for index, key in enumerate(self.jobs):
            self.resume(key, now)
            outcomes.append(self._outcome(key, cause, now) if index < started else unstarted(*key))
            outcomes[-1].paused = self._watches[key].paused_seconds
        return outcomes

    def _outcome(self, key: Key, cause: str, now: float) -> Outcome:
        batch, watch = self.jobs[key], self._watches[key]
        # Very short jobs are sent in bulk, and this one may not have begun, so record no run time.
        began = self.busy_at if self._alone else now if batch.tiny else batch.claimed_at
        start, end = min(began, now) + batch.offset, now + batch.offset
        reason, is_flow = watch.stop_reason, self._claim(key).is_flow or key in self.stepping
        # A cancelled flow that has not begun its clean-up steps has to run again for them.
        must_clean_up = reason == "cancelled" and is_flow and not watch.cleaning_up
        if reason and not must_clean_up:
            return stopped(key, self._task(key).config, reason, start, end)
        if must_clean_up or self.death == "interrupted":
            return Outcome(*key, "interrupted", start, end, retry_in=0.0)
        if self.death == "lost":
            return attempts.lost(key, start, end, f"its process {cause}")
        return attempts.crashed(key, start, end, f"its process {cause}", alone=self._alone)

    def _claim(self, key: Key) -> Claim:
        return self.jobs[key].claim(key[0])

    def _task(self, key: Key) -> Task[..., Any]:
        return self._tasks[self.jobs[key].kind.task]

    def _start_unreported_timeout(self, now: float) -> None:
        """Time an isolated job that has not begun, as an earlier job may have blocked its child."""
        if self._alone and self.heartbeat_at:
            key = next(iter(self.jobs))
            if key not in self._watches and (timeout := self._task(key).config.timeout):
                self._watches[key].deadline = now + timeout

    def _on_event(self, event: channel.JobEvent, now: float) -> None:
        key, watch = event.key, self._watches[event.key]
        if event.name == "started" and not (watch.stop_reason or watch.cleaning_up):
            watch.deadline, self.busy_at = now + (self._task(key).config.timeout or math.inf), now
        elif event.name == "stepping":
            self.stepping.add(key)
        elif event.name == "paused":
            self._asked.discard(key)
            self.paused[key] = now
            if not self.may_pause(key):
                self.resume(key, now)
        elif event.name == "cleaning_up":
            self.resume(key, now)
            watch.stop_reason, watch.stuck, watch.cleaning_up = None, False, True
            watch.deadline = now + CLEANUP_SECONDS

    def _remove(self, outcomes: list[Outcome], now: float) -> list[Outcome]:
        for outcome in outcomes:
            batch = self.jobs.pop(key := (outcome.seq, outcome.token), None)
            if batch and batch.tiny:
                self.prefetched_seconds -= (batch.predicted or 0.0) + OVERHEAD
            if key in self._watches:
                del self._watches[key]
                self.stepping.discard(key)
                self.paused.pop(key, None)
        if self.prefetched_seconds < OVERHEAD / 2:  # What is left is only a rounding error.
            self.prefetched_seconds = self.prefetching_until = 0.0
        self.busy_at = now
        return outcomes

    def _deadlines(self) -> dict[Key, float]:
        """Return each job's deadline. For a paused job, that is when its pause must end."""
        if self.state in ("quitting", "killed"):
            return {}
        pauses = {key: since + MAX_PAUSE for key, since in self.paused.items()}
        return {key: watch.deadline for key, watch in self._watches.items()} | pauses

    def _on_deadline(self, key: Key, now: float) -> None:
        watch = self._watches[key]
        if key in self.paused:
            self.resume(key, now)
        elif not watch.stop_reason:
            self._stop(key, "cancelled" if watch.cleaning_up else "timeout", now)
        elif not watch.stuck:
            pid = self.process.pid
            log.warning("an async job will not stop; replacing process %d when its others end", pid)
            watch.stuck, watch.deadline = True, now + self._config.grace
            self._retire()
        else:
            self.kill()

    def _has_only_stuck_jobs(self) -> bool:
        """Whether a job has ignored its stop, and every other job has been told to stop too."""
        stopping = [watch for watch in self._watches.values() if watch.stop_reason]
        return len(stopping) == len(self.jobs) and any(watch.stuck for watch in stopping)

    def _stop(
        self, key: Key, reason: StopReason, now: float, *, may_clean_up: bool = False
    ) -> None:
        watch, task = self._watches[key], self._task(key)
        if watch.stop_reason or self.state == "killed":
            return
        watch.stop_reason = reason
        if self._alone and task.config.killable and (reason == "timeout" or not task.is_async):
            self.kill()
            return
        # A paused job must learn of the stop before it wakes, or it would begin another step.
        self.channel.send(channel.Order(key, "clean_up" if may_clean_up else reason))
        self.resume(key, now)
        if task.is_async:
            watch.deadline = now + STOP_SECONDS
        elif watch.deadline <= now:  # A thread cannot be interrupted, so we only wait for it.
            watch.deadline = math.inf

    def _retire(self) -> None:
        if self.state == "serving":
            self.state = "retiring"

    def _quit(self, by: float) -> None:
        if self.state not in ("quitting", "killed"):
            self.state, self._kill_at = "quitting", by
            self.channel.send(channel.Quit())

    def _died(self, cause: str = "") -> None:
        """Kill what is left of the process. That is a crash, unless it had been told to exit."""
        self.kill("interrupted" if self.state == "quitting" else "crashed", cause)
