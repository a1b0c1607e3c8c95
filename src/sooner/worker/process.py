"""A child process as its supervisor sees it: its state, its jobs and their deadlines.

All times are on the monotonic clock.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from sooner.client.task import Task
from sooner.core import attempts
from sooner.core.attempts import Claim, Key, Outcome, StopReason, unstarted
from sooner.dispatch.in_flight import ClaimBatch
from sooner.flows.run import CLEANUP_SECONDS
from sooner.scheduling.planner import OVERHEAD, RELEASE_AFTER
from sooner.worker.child import channel
from sooner.worker.child.attempt import stopped
from sooner.worker.config import WorkerConfig
from sooner.worker.os_process import OsProcess

log = logging.getLogger("sooner")

START_SECONDS = 600.0  # A child has this long to import the app and run its start-up hooks.
QUIT_SECONDS = 10.0  # A child has this long to run its shutdown hooks.
STOP_SECONDS = 5.0  # If an async job ignores its cancellation for this long, its child is retired.
MAX_PAUSE = 30.0  # A paused job then goes on without a slot, as the borrower may want its lock.
ISOLATED_IDLE_SECONDS = 60.0

State = Literal[  # A child only moves down this list.
    "starting",
    "serving",
    "retiring",  # It takes no more jobs, and finishes those that it has.
    "quitting",  # It has been told to exit.
    "killed",  # It has been sent SIGKILL, and has yet to be reaped.
]
Assignment = list[tuple[ClaimBatch, list[Claim]]]


class Death(NamedTuple):
    """How the jobs of a killed child end, unless they were being stopped anyway."""

    ending: Literal["interrupted", "lost", "crashed"]
    cause: str = ""  # If this is empty, the exit status gives the cause.


class _Pause(NamedTuple):
    since: float
    deadline: float  # The job's own deadline, which is put off by the length of the pause.


class Child:
    """Only its own methods change it, and the pool calls them under its lock."""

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
        self.process = OsProcess()
        self.channel = channel.Channel[channel.FromChild](self.process.socket, channel.FromChild)
        self.channel.send(setup)
        self.state: State = "starting"
        self.death = Death("interrupted")
        self.isolated = setup.isolated
        self.group = group  # Its jobs count against this group's slots.
        self.width = 1  # How many jobs an isolated child runs at once. Only quarantine raises it.
        self.deaths = 0  # How many processes have died under each of its quarantined jobs.
        self.jobs: dict[Key, ClaimBatch] = {}  # They are in the order in which they were sent.
        self.stepping: set[Key] = set()  # The jobs that have shown themselves to be flows.
        self.paused: dict[Key, _Pause] = {}
        self._paused_seconds: dict[Key, float] = {}
        self._asked: set[Key] = set()  # The jobs that have been asked to give way.
        self._stopping: dict[Key, StopReason] = {}
        self._cleaning: set[Key] = set()  # The cancelled flows that are running clean-up steps.
        self._deadlines: dict[Key, float] = {}  # For a job's timeout, pause, clean-up or stop.
        self._leaving = False  # The worker is stopping, so no job may pause.
        self.taken = 0  # How many jobs it has taken in all, for --max-jobs.
        self.releases = 0
        self.prefetched_seconds = 0.0  # The predicted run time of its tiny jobs.
        self.prefetching_until = 0.0
        self._born_at = now
        self.ready_at = math.inf  # When it had loaded the app.
        self.busy_at = 0.0  # When a job last came or went.
        self.pinged_at = math.inf  # When the ping that it has not yet answered was sent.
        self._kill_at = math.inf

    @property
    def takes_jobs(self) -> bool:
        return self.state in ("starting", "serving")

    @property
    def slots_used(self) -> int:
        started = min(self.width, len(self.jobs)) if self.isolated else len(self.jobs)
        return started - len(self.paused)

    @property
    def wake_at(self) -> float:
        times = [] if self.state == "killed" else [self._kill_at, *self._deadlines.values()]
        return min(times, default=math.inf)

    @property
    def _alone(self) -> bool:
        """Whether it is running exactly one job, and we know which."""
        return self.isolated and min(self.width, len(self.jobs)) == 1

    def dedicate(self, group: int, deaths: int, width: int) -> None:
        """Set whose slots an isolated child uses, and how many quarantined jobs it runs at once."""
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
        """Send the jobs that `add` has counted."""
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
                case channel.Released():
                    keys = list(self.jobs)
                    del keys[: keys.index(message.first)]
                    self.releases += 1
                    self.taken -= len(keys)
                    outcomes += self._remove([unstarted(*key) for key in keys], now)
                case channel.JobEvent() if message.key in self.jobs:
                    self._on_event(message, now)
                case channel.Ready():
                    self.ready_at = self.busy_at = now
                    self.state = "serving" if self.state == "starting" else self.state
                case channel.Ping():
                    self.pinged_at = math.inf
        if self.channel.closed:
            self._died()
        return outcomes

    def may_pause(self, key: Key) -> bool:
        ending = key in self._stopping or key in self._cleaning
        return not (ending or self._leaving or self.state == "killed")

    def ask_to_give_way(self, keys: set[Key]) -> None:
        keys = {key for key in keys & self.stepping if key not in self.paused}
        if keys != self._asked and self.state != "killed":
            self._asked = keys
            self.channel.send(channel.GiveWay(keys))

    def resume(self, key: Key, now: float) -> None:
        """End the job's pause, if it is in one."""
        if pause := self.paused.pop(key, None):
            seconds = now - pause.since
            self._paused_seconds[key] = self._paused_seconds.get(key, 0.0) + seconds
            self._deadlines[key] = pause.deadline + seconds
            self.channel.send(channel.Resume(key))

    def cancel(self, key: Key, now: float, *, disowned: bool) -> None:
        """A flow may clean up, unless it is `disowned`: another worker may be running it."""
        if disowned or not (key in self._cleaning or self._claim(key).cleans_up):
            self._stop(key, "cancelled", now, may_clean_up=not disowned)

    def leave(self, by: float, now: float) -> None:
        """Tell the jobs when the stopping worker's grace ends, and let them all use it."""
        self._leaving = True
        self.ask_to_give_way(set())
        self.channel.send(channel.Leave(by))
        for key in list(self.paused):
            self.resume(key, now)

    def interrupt(self, unwind_by: float) -> None:
        """End its jobs now, to run elsewhere. Async jobs may unwind until `unwind_by`."""
        if self.ready_at == math.inf:
            self.kill(Death("interrupted"))
        elif any(self._tasks[batch.kind.task].is_async for batch in self.jobs.values()):
            self._quit(unwind_by)
        elif self.jobs and self.state != "quitting":
            self.kill(Death("interrupted"))

    def enforce(self, now: float) -> None:
        """Act on the deadlines that have passed, and move on to the next state if that is due."""
        if self.state == "killed":
            return
        for key in [key for key, deadline in self._deadlines.items() if deadline <= now]:
            self._deadlines.pop(key, None)
            self._on_deadline(key, now)
        spent = self._leaving or self.taken >= (self._config.max_jobs or math.inf)
        if spent:
            self._retire()
        if (spent or self.state == "retiring") and not self.jobs:
            self._quit(now + QUIT_SECONDS)
        if not self._stopping and self.state != "quitting":
            self._kill_at = math.inf  # Any job that would not stop has done so after all.
        only_stuck_jobs = self.jobs and self.jobs.keys() <= self._stopping.keys()
        if now >= self._kill_at or (self._kill_at < math.inf and only_stuck_jobs):
            self.kill(Death("interrupted"))

    def check(self, now: float) -> None:
        """Look at the process from outside, for what it cannot or will not report."""
        config, (dead, frozen_seconds, memory) = self._config, self.process.vitals(now)
        shared = self.state in ("serving", "retiring") and not self.isolated
        if config.health and shared and self.pinged_at == math.inf:
            self.pinged_at = now
            self.channel.send(channel.Ping())
        if dead:
            self._died()
        elif frozen_seconds > config.lease:  # Our renewals would otherwise keep its jobs for ever.
            self._died("was frozen for longer than the lease")
        elif self.state == "starting" and now - self._born_at > START_SECONDS:
            self._died(f"was not ready after {START_SECONDS:g} s")
        elif self.isolated and not self.jobs and now - self.busy_at > ISOLATED_IDLE_SECONDS:
            self._retire()
        elif self.taken and self.state == "serving" and memory > (config.max_memory or math.inf):
            log.info(
                "replacing process %d, which has grown to %d MB", self.process.pid, memory >> 20
            )
            self._retire()

    def kill(self, death: Death) -> None:
        if self.state != "killed":
            self.state, self.death = "killed", death
            self.process.kill()

    def cut_short(self, cause: str, now: float) -> list[Outcome]:
        """Return how each job ends that the child still had when it died of `cause`."""
        outcomes = []
        for index, key in enumerate(self.jobs):
            self.resume(key, now)
            waiting = self.ready_at == math.inf or (self.isolated and index >= self.width)
            outcomes.append(unstarted(*key) if waiting else self._outcome(key, cause, now))
            outcomes[-1].paused = self._paused_seconds.get(key)
        return outcomes

    def _outcome(self, key: Key, cause: str, now: float) -> Outcome:
        batch = self.jobs[key]
        # We cannot know whether a tiny job among many had even started, so it counts no time.
        began = self.busy_at if self._alone else now if batch.tiny else batch.claimed_at
        start, end = min(began, now) + batch.offset, now + batch.offset
        reason, is_flow = self._stopping.get(key), self._claim(key).is_flow or key in self.stepping
        # A cancelled flow that has not begun its clean-up steps has to run again for them.
        must_clean_up = reason == "cancelled" and is_flow and key not in self._cleaning
        if reason and not must_clean_up:
            return stopped(key, self._tasks[batch.kind.task].config, reason, start, end)
        if must_clean_up or self.death.ending == "interrupted":
            return Outcome(*key, "interrupted", start, end, retry_in=0.0)
        if self.death.ending == "lost":
            return attempts.lost(key, start, end, f"its process {cause}")
        return attempts.crashed(key, start, end, f"its process {cause}", alone=self._alone)

    def _claim(self, key: Key) -> Claim:
        return self.jobs[key].claim(key[0])

    def _on_event(self, message: channel.JobEvent, now: float) -> None:
        key = message.key
        if message.event == "started" and key not in self._stopping and key not in self._cleaning:
            timeout = self._tasks[self.jobs[key].kind.task].config.timeout
            self._deadlines[key], self.busy_at = now + (timeout or math.inf), now
        elif message.event == "stepping":
            self.stepping.add(key)
        elif message.event == "paused":
            self._asked.discard(key)
            self.paused[key] = _Pause(now, self._deadlines.get(key, math.inf))
            self._deadlines[key] = now + MAX_PAUSE
            if not self.may_pause(key):
                self.resume(key, now)
        elif message.event == "cleaning_up":
            self.resume(key, now)
            self._stopping.pop(key, None)
            self._cleaning.add(key)
            self._deadlines[key] = now + CLEANUP_SECONDS

    def _remove(self, outcomes: list[Outcome], now: float) -> list[Outcome]:
        watched = self._deadlines or self._stopping or self.stepping or self._cleaning
        for outcome in outcomes:
            batch = self.jobs.pop(key := (outcome.seq, outcome.token), None)
            if batch and batch.tiny:
                self.prefetched_seconds -= (batch.predicted or 0.0) + OVERHEAD
            if watched:
                self.stepping.discard(key)
                self._cleaning.discard(key)
                for by_job in self._deadlines, self._stopping, self.paused, self._paused_seconds:
                    by_job.pop(key, None)
        if self.prefetched_seconds < OVERHEAD / 2:  # What is left is only a rounding error.
            self.prefetched_seconds = self.prefetching_until = 0.0
        self.busy_at = now
        return outcomes

    def _on_deadline(self, key: Key, now: float) -> None:
        if key in self.paused:
            self.resume(key, now)
        elif key not in self._stopping:
            self._stop(key, "cancelled" if key in self._cleaning else "timeout", now)
        else:
            pid = self.process.pid
            log.warning("an async job will not stop; replacing process %d when its others end", pid)
            self._retire()
            self._kill_at = min(self._kill_at, now + self._config.grace)

    def _stop(
        self, key: Key, reason: StopReason, now: float, *, may_clean_up: bool = False
    ) -> None:
        if key in self._stopping or self.state == "killed":
            return
        self._stopping[key] = reason
        task = self._tasks[self.jobs[key].kind.task]
        if self._alone and task.config.killable and (reason == "timeout" or not task.is_async):
            self.kill(Death("interrupted"))
            return
        # A paused job must learn of the stop before it wakes, or it would begin another step.
        self.channel.send(channel.Stop(key, reason, may_clean_up))
        self.resume(key, now)
        if task.is_async:
            self._deadlines[key] = now + STOP_SECONDS

    def _retire(self) -> None:
        if self.state == "serving":
            self.state = "retiring"

    def _quit(self, by: float) -> None:
        if self.state not in ("quitting", "killed"):
            self.state, self._kill_at = "quitting", by
            self._deadlines.clear()
            self.channel.send(channel.Quit())

    def _died(self, cause: str = "") -> None:
        """Kill what is left of it. That is a crash, unless it had been told to exit."""
        self.kill(Death("interrupted" if self.state == "quitting" else "crashed", cause))
