"""A worker's children: starting, feeding, stopping and replacing them.

The supervisor and the dispatch thread share the pool. Its lock is held only for work that cannot
block: the sockets never wait, and neither does a kill.
"""

import logging
import math
import select
import threading
from collections.abc import Callable, Collection
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from sooner.client.app import App
from sooner.core.attempts import Failure, Key, Outcome, unstarted
from sooner.dispatch.in_flight import MAX_BYTES, ClaimBatch
from sooner.errors import SoonerError
from sooner.scheduling.planner import Capacity
from sooner.store.fleet.leases import lost
from sooner.support.backoff import Backoff
from sooner.worker.child.attempt import StopReason, stopped
from sooner.worker.child.channel import ChildSetup, Leave, Stop, TaskJobs, Work
from sooner.worker.config import WorkerConfig
from sooner.worker.process import QUIT_SECONDS, Child, Kill
from sooner.worker.slot_allocator import Assignment, SlotAllocator

log = logging.getLogger("sooner")

MAX_CRASHES = 4
QUARANTINE_PROCESSES = 4
START_SECONDS = 600.0  # for importing the app and running its start-up hooks
STOP_SECONDS = 5.0  # for an async job to obey its cancellation, before its process is retired
UNWIND_SECONDS = 2.0  # after the grace, for async jobs' `finally` blocks and then shutdown hooks
MAX_PAUSE = 30.0  # then a job goes on without a slot, since the borrower may want its lock
ISOLATED_IDLE_SECONDS = 60.0
CHECK_SECONDS = 0.5


class Offer(NamedTuple):
    """The jobs that have ended, and what the pool can take on as a result."""

    outcomes: list[Outcome]
    capacity: Capacity
    unplaceable: set[str]  # tasks that need a new process, while none can be started
    paused: set[Key]


class ProcessPool:
    def __init__(
        self, app: App, setup: ChildSetup, config: WorkerConfig, wake: Callable[[], None]
    ) -> None:
        """`wake` is called when `tick` is needed sooner than it last said."""
        self._tasks = app.tasks
        self._setup = setup
        self._config = config
        self._wake = wake
        self._max_jobs = config.max_jobs or math.inf
        self._timeouts = {n: t.config.timeout for n, t in app.tasks.items() if t.config.timeout}
        self._killable = {name for name in self._timeouts if not app.tasks[name].is_async}
        self._apart = self._killable | {n for n, t in app.tasks.items() if t.config.process}
        self._lock = threading.Lock()
        self._children: list[Child] = []
        self._outcomes: list[Outcome] = []
        self._unplaceable: set[str] = set()
        self._offered: dict[Child, int] = {}  # each child's count of releases at the last offer
        self._offered_at = self._check_at = self._tick_at = 0.0
        self._respawn = Backoff(0.1, 30.0)
        self._shutting_down = False
        self._staffed_at = math.inf  # when a shared child was last seen ready
        self.has_started = False  # some child has been ready

    @property
    def pids(self) -> set[int]:
        with self._lock:
            return {child.pid for child in self._children}

    @property
    def has_outcomes(self) -> bool:
        return bool(self._outcomes)

    @property
    def staffed(self) -> bool:
        with self._lock:
            return any(child.ready and not child.retiring for child in self._children)

    def stuck_since(self, since: float) -> str | None:
        """Say what has kept jobs from running for all the time since then, if anything has."""
        with self._lock:
            for child in self._children:
                if child.pinged_at < since and not child.killed:
                    tasks = ", ".join(sorted({batch.kind.task for batch in child.jobs.values()}))
                    return f"the event loop of process {child.pid} ({tasks}) has been blocked"
            failing = self._respawn.failures and not self._shutting_down
            return "no process has started" if failing and self._staffed_at < since else None

    def offer(self) -> Offer:
        with self._lock:
            outcomes, self._outcomes = self._outcomes, []
            self._offered = {child: child.releases for child in self._children}
            self._offered_at = monotonic()
            if not self._respawn.waiting:
                self._unplaceable = set()
            congested = sum(len(child.channel.unsent) for child in self._children) > MAX_BYTES
            capacity = Capacity(0) if congested else self._allocator(self._children).capacity()
            paused = {key for child in self._children for key in child.paused}
            return Offer(outcomes, capacity, set(self._unplaceable), paused)

    def assign(self, batches: list[ClaimBatch]) -> None:
        """Start jobs that were claimed for the last offer. Any that no longer fit are released."""
        with self._lock:
            # New jobs must not pass those that a child has released since the offer.
            allocator = self._allocator(
                [c for c in self._children if self._offered.get(c, c.releases) == c.releases]
            )
            assignments = allocator.allocate(batches, self._apart, self._isolate, monotonic())
            for child, assignment in assignments.items():
                if child:
                    self._send(child, assignment, allocator.slots.get(child, child.width))
                    continue
                for batch, claims in assignment:
                    self._outcomes += [unstarted(claim.seq, claim.token) for claim in claims]
                    self._unplaceable.add(batch.kind.task)

    def cancel(self, keys: Collection[Key], disowned: Collection[Key]) -> None:
        """A flow may clean up, unless it is `disowned`: another worker may be running it."""
        with self._lock:
            for child in self._children:
                for key in child.jobs.keys() & keys:
                    if key in disowned:
                        self._stop(child, key, "cancelled")
                    elif key not in child.cleaning and not child.claim(key).cleans_up:
                        self._stop(child, key, "cancelled", may_clean_up=True)
        self._wake()

    def stepping(self) -> set[Key]:
        """The jobs that can be asked to give way."""
        with self._lock:
            return {k for c in self._children for k in c.stepping if self._may_pause(c, k)}

    def want_slots(self, keys: set[Key]) -> None:
        """Have these jobs, and no others, give way at their next step."""
        with self._lock:
            for child in self._children:
                child.ask_to_give_way(keys)

    def resume(self, keys: set[Key]) -> None:
        with self._lock:
            for child in self._children:
                for key in keys:
                    child.resume(key, monotonic())
        self._wake()  # their timeouts run again

    def shut_down(self, leave_by: float, *, at_once: bool) -> None:
        """Let each child end once its jobs have, or end it now, which releases its jobs."""
        with self._lock:
            told, self._shutting_down = self._shutting_down, True
            for child in self._children:
                child.retiring = True
                child.ask_to_give_way(set())
                if not told:
                    child.channel.send(Leave(leave_by))
                if not at_once or (child.ready and (child.quitting or not child.jobs)):
                    continue
                tasks = (self._tasks[batch.kind.task] for batch in child.jobs.values())
                if child.ready and any(task.is_async for task in tasks):
                    child.quit(monotonic() + UNWIND_SECONDS)
                else:
                    child.kill(Kill(planned=True))

    def abandon_jobs(self, cause: str) -> int:
        """Kill each child that has jobs, and return how many jobs that stops."""
        with self._lock:
            busy = [child for child in self._children if child.jobs and not child.killed]
            for child in busy:
                child.kill(Kill(planned=True, cause=cause))
            return sum(len(child.jobs) for child in busy)

    def close(self) -> None:
        with self._lock:
            self._shutting_down = True
            for child in self._children:
                child.kill(Kill(planned=True))

    def events(self) -> dict[int, int]:
        """What to poll for. Pass the descriptors that are ready to `tick`."""
        with self._lock:
            return {
                c.channel.socket.fileno(): select.POLLIN | select.POLLOUT * bool(c.channel.unsent)
                for c in self._children
                if not c.killed
            }

    def tick(self, ready: Collection[int]) -> tuple[bool, float]:
        """Read messages and act on deadlines. Say if the offer has changed, and when to return."""
        with self._lock:
            now, changed = monotonic(), False
            if checking := now >= self._check_at:
                self._check_at = now + CHECK_SECONDS
            for child in list(self._children):
                if child.channel.socket.fileno() in ready:
                    changed |= self._receive(child, now)
                if checking and not child.killed:
                    self._check(child, now)
                if child.paused:
                    changed |= self._end_pauses(child, now)
                if not child.killed:
                    self._enforce(child, now)
                if ending := child.reap():
                    self._remove(child, ending, now)
                    changed = True
            staffed = {c.group for c in self._children if not c.isolated and not c.retiring}
            for group in range(self._config.processes):
                if group not in staffed:
                    self._spawn(group, isolated=False)
            times = (min([c.kill_at, *c.deadlines.values()]) for c in self._children)
            self._tick_at = min([self._check_at, *times])
            return changed, self._tick_at

    def _allocator(self, children: list[Child]) -> SlotAllocator:
        return SlotAllocator(children, self._config.slots, self._max_jobs, self._offered_at)

    def _send(self, child: Child, assignment: Assignment, slots: int) -> None:
        jobs = [TaskJobs(batch.kind, batch.predicted, claims) for batch, claims in assignment]
        child.channel.send(Work(slots, assignment[0][0].offset, jobs, child.releases))
        for _, claims in assignment:
            for claim in claims:
                claim.payload = ""  # the claim is kept for as long as the job runs
        if child.ready and child.isolated:
            self._start_timeouts(child)
        soonest = min(child.deadlines.values(), default=math.inf)
        if child.channel.unsent or not child.ready or soonest < self._tick_at:
            self._wake()

    def _start_timeouts(self, child: Child) -> None:
        """For sync jobs. An async job's timeout starts when the child says that the job has."""
        for key, batch in child.jobs.items():
            timed = batch.kind.task in self._killable and not child.claim(key).cleans_up
            if timed and key not in child.stopping:
                child.deadlines.setdefault(key, monotonic() + self._timeouts[batch.kind.task])

    def _receive(self, child: Child, now: float) -> bool:
        was_ready, was_sending = child.ready, bool(child.channel.unsent)
        flows = bool(child.stepping), len(child.paused)
        child.channel.flush()
        outcomes = child.receive(now, self._timeouts)
        self._outcomes += outcomes
        if became_ready := child.ready and not was_ready:
            self.has_started = True
            self._respawn.reset()
            self._start_timeouts(child)  # starting a process is not part of a job's time
        if child.channel.closed:
            child.kill(Kill(planned=child.quitting))
        changed = bool(outcomes) or flows != (bool(child.stepping), len(child.paused))
        return changed or became_ready or (was_sending and not child.channel.unsent)

    def _may_pause(self, child: Child, key: Key) -> bool:
        ending = key in child.stopping or key in child.cleaning
        return not (ending or child.killed or self._shutting_down)

    def _end_pauses(self, child: Child, now: float) -> bool:
        """Wake the jobs that cannot wait for a slot any longer, and say if there were any."""
        over = [
            key
            for key, pause in child.paused.items()
            if now >= pause.since + MAX_PAUSE or not self._may_pause(child, key)
        ]
        for key in over:
            child.resume(key, now)
        return bool(over)

    def _stop(
        self, child: Child, key: Key, reason: StopReason, *, may_clean_up: bool = False
    ) -> None:
        if key in child.stopping or child.killed:
            return
        child.stopping[key] = reason
        task = self._tasks[child.jobs[key].kind.task]
        killable = task.config.killable
        if child.alone and killable and (reason == "timeout" or not task.is_async):
            child.kill(Kill(planned=True))
            return
        # The job learns of the stop before it wakes, or it would begin another step.
        child.channel.send(Stop(key, reason, may_clean_up))
        child.resume(key, monotonic())
        if task.is_async:
            child.deadlines[key] = monotonic() + STOP_SECONDS

    def _enforce(self, child: Child, now: float) -> None:
        for key in [key for key, deadline in child.deadlines.items() if deadline <= now]:
            child.deadlines.pop(key, None)
            if key not in child.stopping:
                self._stop(child, key, "cancelled" if key in child.cleaning else "timeout")
                continue
            log.warning(
                "an async job will not stop; replacing process %d when its others end", child.pid
            )
            child.retiring = True
            child.kill_at = min(child.kill_at, now + self._config.grace)
        child.retiring |= child.taken >= self._max_jobs
        if child.retiring and not child.jobs:
            child.quit(now + QUIT_SECONDS)
        if not child.stopping and not child.quitting:
            child.kill_at = math.inf  # the job that would not stop has, after all
        stuck = child.kill_at < math.inf and child.jobs.keys() <= child.stopping.keys()
        if now >= child.kill_at or (stuck and child.jobs):
            child.kill(Kill(planned=True))

    def _check(self, child: Child, now: float) -> None:
        if child.ready and not child.isolated and not child.quitting:
            self._staffed_at = now
            if self._config.health:
                child.ping(now)
        dead, frozen_seconds, memory = child.vitals(now)
        if dead:
            child.kill(Kill(child.quitting))
        elif frozen_seconds > self._config.lease:  # our renewals would keep its jobs for ever
            child.kill(Kill(child.quitting, "was frozen for longer than the lease"))
        elif not child.ready and now - child.born_at > START_SECONDS:
            child.kill(Kill(False, f"was not ready after {START_SECONDS:g} s"))
        elif child.isolated and not child.jobs and now - child.busy_at > ISOLATED_IDLE_SECONDS:
            child.retiring = True
        elif child.taken and not child.retiring and memory > (self._config.max_memory or math.inf):
            log.info("replacing process %d, which has grown to %d MB", child.pid, memory >> 20)
            child.retiring = True

    def _isolate(self, group: int, deaths: int) -> Child | None:
        """Quarantined jobs are split over a few processes, and again if one of those dies."""
        isolated = [child for child in self._children if child.isolated and not child.retiring]
        peers = [
            c for c in isolated if deaths and c.jobs and (c.group, c.deaths) == (group, deaths)
        ]
        if len(peers) >= QUARANTINE_PROCESSES:
            smallest = min(peers, key=lambda child: len(child.jobs))
            smallest.width = len(smallest.jobs) + 1
            return smallest
        idle = [child for child in isolated if not child.jobs]
        child = max(idle, key=lambda c: c.busy_at) if idle else self._spawn(group, isolated=True)
        if child:
            child.group, child.deaths, child.width = group, deaths, 1
        return child

    def _spawn(self, group: int, *, isolated: bool) -> Child | None:
        if self._respawn.waiting or self._shutting_down:
            return None
        try:
            child = Child(replace(self._setup, isolated=isolated), group, monotonic())
        except OSError as error:
            self._could_not_start(str(error))
            return None
        self._children.append(child)
        return child

    def _could_not_start(self, cause: str) -> None:
        if not self.has_started:
            raise SoonerError(f"a worker process could not start: {cause}")
        self._respawn.failed()
        log.error("a worker process could not start: %s", cause)

    def _remove(self, child: Child, ending: str, now: float) -> None:
        """Only once the process is gone may its jobs be run again."""
        assert child.killed
        planned, how = child.killed.planned, child.killed.cause or ending
        self._outcomes += child.receive(now, self._timeouts)
        child.close()
        self._children.remove(child)
        for index, key in enumerate(child.jobs):
            waiting = not child.ready or (child.isolated and index >= child.width)
            child.resume(key, now)
            outcome = (
                unstarted(*key) if waiting else self._cut_short(child, key, child.killed, how, now)
            )
            outcome.paused = child.paused_seconds.get(key)
            self._outcomes.append(outcome)
        if not planned and not child.ready:
            self._could_not_start(f"it {how}")
        elif not planned:
            about = log.getChild("jobs") if child.jobs else log
            about.error("process %d %s, with %d job(s) in hand", child.pid, how, len(child.jobs))

    def _cut_short(self, child: Child, key: Key, kill: Kill, how: str, now: float) -> Outcome:
        batch = child.jobs[key]
        claim = batch.claim(key[0])
        # Of a tiny job among many, we cannot know whether it had even started.
        began = child.busy_at if child.alone else now if batch.tiny else batch.claimed_at
        start, end = min(began, now) + batch.offset, now + batch.offset
        reason, is_flow = child.stopping.get(key), claim.is_flow or key in child.stepping
        if reason == "cancelled" and is_flow and key not in child.cleaning:
            return Outcome(*key, "interrupted", start, end, retry_in=0.0)  # to clean up next
        if reason:
            return stopped(claim, self._tasks[batch.kind.task].config, reason, start, end)
        if kill.planned and not kill.cause:
            return Outcome(*key, "interrupted", start, end, retry_in=0.0)
        if kill.planned:
            return lost(key, start, end, f"its process {how}", claim.losses)
        # Among other jobs it may not be to blame, so it fails only by a death on its own.
        error = Failure("Crashed", f"its process {how}").to_json()
        retry_in = None if child.alone and claim.crashes + 1 >= MAX_CRASHES else 0.0
        return Outcome(*key, "crashed", start, end, None, error, retry_in)
