"""A worker's children: starting them, giving them jobs, and replacing those that end.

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
from sooner.client.context import KilledAttempt
from sooner.core.attempts import Key, Outcome, unstarted
from sooner.core.kinds import Kind
from sooner.core.records import WorkerSpec
from sooner.dispatch.dispatcher import Stops
from sooner.dispatch.in_flight import MAX_BYTES, ClaimBatch
from sooner.errors import SoonerError
from sooner.scheduling.planner import Capacity
from sooner.support.backoff import Backoff
from sooner.worker.child.channel import ChildSetup
from sooner.worker.config import WorkerConfig
from sooner.worker.placement import Placement
from sooner.worker.process import Child
from sooner.worker.slot_allocator import SlotAllocator

log = logging.getLogger("sooner")

QUARANTINE_PROCESSES = 4
CHECK_SECONDS = 0.5


class Offer(NamedTuple):
    """The jobs that have ended, and what the pool can take on as a result."""

    outcomes: list[Outcome]
    capacity: Capacity
    unplaceable: set[str]  # The tasks that need a new process, while none can be started.
    paused: set[Key]


class ProcessPool:
    def __init__(
        self,
        app: App,
        spec: WorkerSpec,
        setup: ChildSetup,
        config: WorkerConfig,
        wake: Callable[[], None],
    ) -> None:
        """`wake` interrupts the supervisor's sleep, so that it attends to the pool at once."""
        self._app = app
        self._setup = replace(setup, relay=app.store.db.serve_worker())
        self._config = config
        self._wake = wake
        self._placement = Placement(app, spec)
        self._lock = threading.Lock()
        self._children: list[Child] = []
        self._outcomes: list[Outcome] = []
        self._unplaceable: set[str] = set()
        self._offered: dict[Child, int] = {}  # Times each had returned jobs, before the claim.
        self._offered_at = self._check_at = monotonic()
        self._respawn = Backoff(0.1, 30.0)
        self._shutting_down = False
        self._staffed_at = math.inf  # When a child for ordinary jobs was last seen running.
        self.has_started = False  # Some child has loaded the app.

    @property
    def pids(self) -> set[int]:
        with self._lock:
            return {child.process.pid for child in self._children}

    @property
    def has_outcomes(self) -> bool:
        return bool(self._outcomes)

    @property
    def staffed(self) -> bool:
        with self._lock:
            return any(child.state == "serving" for child in self._children)

    def stuck_since(self, since: float) -> str | None:
        """Say what, if anything, has kept jobs from running ever since the time `since`."""
        if self._check_at < since:
            return "the supervisor's loop has not come round"
        with self._lock:
            for child in self._children:
                shared = child.state in ("serving", "retiring") and not child.isolated
                if shared and (child.heartbeat_at or 0.0) < since:
                    tasks = ", ".join(sorted({batch.kind.task for batch in child.jobs.values()}))
                    pid = child.process.pid
                    return f"the event loop of process {pid} ({tasks}) has been blocked"
            failing = self._respawn.failures and not self._shutting_down
            return "no process has started" if failing and self._staffed_at < since else None

    def offer(self) -> Offer:
        with self._lock:
            outcomes, self._outcomes = self._outcomes, []
            self._offered = {child: child.releases for child in self._children}
            self._offered_at = monotonic()
            if not self._respawn.waiting:
                self._unplaceable = set()
            # Claim nothing while the children are far behind in reading what they were sent.
            congested = sum(len(child.channel.unsent) for child in self._children) > MAX_BYTES
            capacity = Capacity(0) if congested else self._allocator(self._children).capacity()
            paused = {key for child in self._children for key in child.paused}
            return Offer(outcomes, capacity, set(self._unplaceable), paused)

    def assign(self, batches: list[ClaimBatch]) -> None:
        """Send claimed jobs to child processes. Any that find no slot go back to the queue."""
        with self._lock:
            # Skip a child that handed jobs back during the claim, or new jobs would overtake them.
            allocator = self._allocator(
                [c for c in self._children if self._offered.get(c, c.releases) == c.releases]
            )
            apart = self._placement.isolates
            assignments = allocator.allocate(batches, apart, self._isolate, monotonic())
            for child, assignment in assignments.items():
                if child:
                    child.send(assignment, allocator.slots.get(child, child.width))
                    if child.channel.unsent or child.state == "starting":
                        self._wake()  # The supervisor has more to poll for.
                    continue
                for batch, claims in assignment:
                    self._outcomes += [unstarted(*claim.key) for claim in claims]
                    self._unplaceable.add(batch.kind.task)

    def cancel(self, stops: Stops) -> None:
        with self._lock:
            for child in self._children:
                for key in child.jobs.keys() & stops:
                    child.cancel(key, monotonic(), disowned=stops[key] == "disowned")
        self._wake()

    def stepping(self) -> set[Key]:
        """Return the running flows that can be asked to pause and free their slots."""
        with self._lock:
            return {key for c in self._children for key in c.stepping if c.may_pause(key)}

    def want_slots(self, keys: set[Key]) -> None:
        """Ask these flows to pause at their next step, and withdraw the request from all others."""
        with self._lock:
            for child in self._children:
                child.ask_to_give_way(keys)

    def resume(self, keys: set[Key]) -> None:
        with self._lock:
            for child in self._children:
                for key in keys:
                    child.resume(key, monotonic())
        self._wake()  # The jobs' timeouts are running again.

    def shut_down(self, grace_ends: float) -> None:
        """Have each child exit when its jobs end. After `grace_ends`, interrupt those jobs."""
        with self._lock:
            self._shutting_down = True
            for child in self._children:
                child.leave(grace_ends, monotonic())

    def abandon_jobs(self, cause: str) -> int:
        """Kill each child that has jobs, and return how many jobs that stops."""
        with self._lock:
            busy = [child for child in self._children if child.jobs and child.state != "killed"]
            for child in busy:
                child.kill("lost", cause)
            return sum(len(child.jobs) for child in busy)

    def close(self) -> None:
        with self._lock:
            self._shutting_down = True
            for child in self._children:
                child.kill()

    def events(self) -> dict[int, int]:
        """Return a `select.poll` event mask for each live child's socket, by descriptor."""
        with self._lock:
            return {
                c.channel.socket.fileno(): select.POLLIN | select.POLLOUT * bool(c.channel.unsent)
                for c in self._children
                if c.state != "killed"
            }

    def tick(self, ready: Collection[int]) -> tuple[bool, float]:
        """Read messages and enforce deadlines. Return (did the pool change, when to call next)."""
        with self._lock:
            now, before = monotonic(), self._summary()
            if checking := now >= self._check_at:
                self._check_at = now + CHECK_SECONDS
            wake_at = self._check_at
            for child in list(self._children):
                if child.channel.socket.fileno() in ready:
                    self._receive(child, now)
                if checking and child.state != "killed":
                    keep = not child.isolated or self._placement.keeps_idle(child.queues)
                    child.check(now, keep_idle=keep)
                if child.state in ("serving", "retiring") and not child.isolated:
                    self._staffed_at = now
                wake_at = min(wake_at, child.enforce(now))
                if child.state == "killed" and (status := child.process.reap()):
                    self._remove(child, child.cause or status, now)
            staffed = {c.group for c in self._children if not c.isolated and c.takes_jobs}
            for group in range(self._config.processes):
                if group not in staffed:
                    self._spawn(group, self._placement.shared_queues, isolated=False)
            return self._summary() != before, wake_at

    def _summary(self) -> list[object]:
        """Summarise the pool. When this changes, the thread that claims jobs must be woken."""
        return [len(self._outcomes)] + [
            (c.state, bool(c.stepping), len(c.paused), bool(c.channel.unsent))
            for c in self._children
        ]

    def _allocator(self, children: list[Child]) -> SlotAllocator:
        config = self._config
        return SlotAllocator(children, config.slots, config.max_jobs or math.inf, self._offered_at)

    def _receive(self, child: Child, now: float) -> None:
        was_starting = not child.heartbeat_at
        self._outcomes += child.receive(now)
        if was_starting and child.heartbeat_at:
            self.has_started = True
            self._respawn.reset()

    def _isolate(self, kind: Kind, group: int, deaths: int) -> Child | None:
        """Find a separate process for a job that may need killing, or was in `deaths` dead ones.

        The jobs of a dead process are spread over up to QUARANTINE_PROCESSES new ones. If one of
        those dies, its jobs are spread again, until the job that is to blame runs alone.
        """
        queues = self._placement.queues_of(kind)
        isolated = [c for c in self._children if c.isolated and c.takes_jobs and c.queues == queues]
        peers = [
            c for c in isolated if deaths and c.jobs and (c.group, c.deaths) == (group, deaths)
        ]
        if len(peers) >= QUARANTINE_PROCESSES:
            smallest = min(peers, key=lambda child: len(child.jobs))
            smallest.dedicate(group, deaths, width=len(smallest.jobs) + 1)
            return smallest
        idle = [child for child in isolated if not child.jobs]
        child = max(idle, key=lambda c: c.busy_at, default=None)
        if child := child or self._spawn(group, queues, isolated=True):
            child.dedicate(group, deaths, width=1)
        return child

    def _spawn(self, group: int, queues: tuple[str, ...], *, isolated: bool) -> Child | None:
        if self._respawn.waiting or self._shutting_down:
            return None
        setup = replace(self._setup, isolated=isolated, slots=self._config.slots, queues=queues)
        try:
            child = Child(setup, self._app.tasks, self._config, group, monotonic())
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

    def _remove(self, child: Child, cause: str, now: float) -> None:
        """Report a dead child's jobs. This waits until it is reaped, so no retry overlaps a run."""
        self._outcomes += child.receive(now)
        killed = child.cut_short(cause, now)
        child.process.close()
        self._children.remove(child)
        self._outcomes += killed
        if killed and self._app.backend.hooks.on_killed:
            threading.Thread(target=self._trace, args=(child, killed), name="sooner-killed").start()
        if child.death == "crashed" and not child.heartbeat_at:
            self._could_not_start(f"it {cause}")
        elif child.death == "crashed":
            about, pid = log.getChild("jobs") if killed else log, child.process.pid
            about.error("process %d %s, with %d job(s) in hand", pid, cause, len(killed))

    def _trace(self, child: Child, outcomes: list[Outcome]) -> None:
        """Have Sentry and OpenTelemetry send spans for the attempts that died with a child.

        Interrupted jobs are left out, because an async one has already sent its own span.
        """
        from sooner.worker.child.attempt import Attempt  # Imported late, as it is slow to load.

        for batch, outcome in zip(child.jobs.values(), outcomes, strict=True):
            if outcome.ending not in ("unstarted", "interrupted"):
                task, claim = self._app.tasks[batch.kind.task], batch.claim(outcome.seq)
                for each in claim.batch.called if claim.batch else [(batch.kind, claim)]:
                    job = Attempt(task, *each, None, batch.offset).job
                    for hook in self._app.backend.hooks.on_killed:
                        hook(KilledAttempt(job, outcome))
