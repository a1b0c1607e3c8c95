"""A worker's children: starting, feeding, stopping and replacing them."""

import logging
import math
from collections.abc import Callable

from msgspec.structs import replace

from sooner.client.app import App
from sooner.dispatch.in_flight import ClaimBatch
from sooner.errors import SoonerError
from sooner.store.maintenance import lost
from sooner.store.records import Failure, Key, Outcome, unstarted
from sooner.worker.attempt import StopReason, stopped
from sooner.worker.channel import Jobs, Setup, Stop, Work
from sooner.worker.config import Config
from sooner.worker.process import Child
from sooner.worker.slot_allocator import SlotAllocator

log = logging.getLogger("sooner")

MAX_CRASHES = 4
SUSPECT_GROUPS = 4
START_SECONDS = 600.0  # for importing the app and running its start-up hooks
STOP_SECONDS = 5.0  # for an async job to obey its cancellation, before its process is retired
SOLO_IDLE_SECONDS = 60.0
CHECK_SECONDS = 0.5
MAX_RESPAWN_SECONDS = 30.0


class ProcessPool:
    def __init__(self, app: App, setup: Setup, config: Config, now: Callable[[], float]) -> None:
        self._app = app
        self._setup = setup
        self._config = config
        self._now = now
        self._max_jobs = config.max_jobs or math.inf
        self._killable = {t.name for t in app.tasks.values() if t.config.timeout and not t.is_async}
        self._check_at = 0.0
        self._spawn_at = 0.0
        self._spawn_pause = 0.0
        self.has_started = False  # some child has been ready
        self._dismissed = False
        self.children: list[Child] = []
        self.outcomes: list[Outcome] = []  # for the caller to take

    @property
    def wake_at(self) -> float:
        times = (min([c.kill_at, *c.deadlines.values()]) for c in self.children)
        return min([self._check_at, *times])

    def seating(self) -> SlotAllocator:
        return SlotAllocator(self.children, self._config.slots, self._max_jobs, self._now())

    def assign(
        self, seating: SlotAllocator, turns: list[ClaimBatch], offset: float
    ) -> dict[str, float]:
        """Return the tasks whose jobs no process can be started for, and until when."""
        shares, unplaced = seating.share(turns, self._killable, self._solo)
        self.outcomes += [unstarted(c.seq, c.token) for _, claims in unplaced for c in claims]
        for child, share in shares.items():
            jobs = [Jobs(turn.kind.task, turn.predicted, claims) for turn, claims in share]
            slots = seating.slots.get(child, child.width)
            child.channel.send(Work(slots, offset, jobs, child.hand_backs))
            if child.ready_at:
                self._arm(child, [(c[0].seq, c[0].token) for turn, c in share if not turn.tiny])
        return {t.kind.task: self._spawn_at for t, _ in unplaced if self._spawn_at > self._now()}

    def hear(self, child: Child) -> None:
        starting = not child.ready_at
        child.channel.flush()
        self.outcomes += child.collect(self._now())
        if starting and child.ready_at:
            self.has_started, self._spawn_pause = True, 0.0
            self._arm(child, list(child.jobs))  # starting a process is not part of a job's time
        if child.channel.closed:
            self._bury(child, by_us=child.quitting)

    def stop(self, key: Key, reason: StopReason) -> None:
        child = next((child for child in self.children if key in child.jobs), None)
        if child is None or key in child.stopping:
            return
        child.stopping[key] = reason
        task = self._app.tasks[child.jobs[key].kind.task]
        if child.alone and task.config.timeout and (reason == "timeout" or not task.is_async):
            self._bury(child, by_us=True)
            return
        child.channel.send(Stop(key, reason))
        if task.is_async:
            child.deadlines[key] = self._now() + STOP_SECONDS

    def tend(self) -> None:
        now = self._now()
        checking = now >= self._check_at
        if checking:
            self._check_at = now + CHECK_SECONDS
        for child in list(self.children):
            if checking:
                self._check(child, now)
            for key in [key for key, deadline in child.deadlines.items() if deadline <= now]:
                self._overdue(child, key, now)
            child.retiring |= child.taken >= self._max_jobs
            if child not in self.children:
                continue
            if child.retiring and not child.jobs:
                child.quit(now)
            if not child.stopping and not child.quitting:
                child.kill_at = math.inf  # the job that would not stop has, after all
            stuck = child.kill_at < math.inf and child.jobs.keys() <= child.stopping.keys()
            if now >= child.kill_at or (stuck and child.jobs):
                self._bury(child, by_us=True)
        seated = {child.seat for child in self.children if not child.solo and not child.retiring}
        for seat in range(self._config.processes):
            if seat not in seated and not self._dismissed:
                self._spawn(seat, solo=False)

    def dismiss(self, *, at_once: bool) -> None:
        """Let each child end once its jobs have, or kill it and hand its jobs back."""
        self._dismissed = True
        for child in list(self.children):
            child.retiring = True
            if at_once and child.jobs:
                self._bury(child, by_us=True)

    def _solo(self, seat: int, crashes: int) -> Child | None:
        """Suspects are split over a few processes, and split again if one of those dies."""
        solos = [child for child in self.children if child.solo and not child.retiring]
        groups = [c for c in solos if crashes and c.jobs and (c.seat, c.crashes) == (seat, crashes)]
        if len(groups) >= SUSPECT_GROUPS:
            smallest = min(groups, key=lambda child: len(child.jobs))
            smallest.width = len(smallest.jobs) + 1
            return smallest
        idle = [child for child in solos if not child.jobs]
        child = max(idle, key=lambda c: c.busy_at) if idle else self._spawn(seat, solo=True)
        if child:
            child.seat, child.crashes, child.width = seat, crashes, 1
        return child

    def _spawn(self, seat: int, *, solo: bool) -> Child | None:
        if self._now() < self._spawn_at:
            return None
        try:
            child = Child(replace(self._setup, solo=solo), seat, self._now())
        except OSError as error:
            self._could_not_start(str(error))
            return None
        self.children.append(child)
        return child

    def _could_not_start(self, cause: str) -> None:
        if not self.has_started:
            raise SoonerError(f"a worker process could not start: {cause}")
        self._spawn_pause = min(MAX_RESPAWN_SECONDS, 2 * self._spawn_pause + 0.1)
        self._spawn_at = self._now() + self._spawn_pause
        log.error("a worker process could not start: %s", cause)

    def _arm(self, child: Child, keys: list[Key]) -> None:
        for key in keys:
            if timeout := self._app.tasks[child.jobs[key].kind.task].config.timeout:
                child.deadlines[key] = self._now() + timeout

    def _overdue(self, child: Child, key: Key, now: float) -> None:
        child.deadlines.pop(key, None)
        if key not in child.stopping:
            self.stop(key, "timeout")
            return
        log.warning(
            "an async job will not stop; replacing process %d when its others end", child.pid
        )
        child.retiring = True
        child.kill_at = min(child.kill_at, now + self._config.grace)

    def _check(self, child: Child, now: float) -> None:
        dead, frozen_seconds, memory = child.vitals(now)
        if dead:
            self._bury(child, by_us=child.quitting)
        elif frozen_seconds > self._config.lease:  # our renewals would keep its jobs for ever
            self._bury(child, by_us=child.quitting, cause="was frozen for longer than the lease")
        elif not child.ready_at and now - child.born_at > START_SECONDS:
            self._bury(child, by_us=True)
            self._could_not_start(f"it was not ready after {START_SECONDS:g} s")
        elif child.solo and not child.jobs and now - child.busy_at > SOLO_IDLE_SECONDS:
            child.retiring = True
        elif child.taken and not child.retiring and memory > (self._config.max_memory or math.inf):
            log.info("replacing process %d, which has grown to %d MB", child.pid, memory >> 20)
            child.retiring = True

    def _bury(self, child: Child, *, by_us: bool, cause: str = "") -> None:
        """Only once the process is gone may its jobs be run again."""
        ending = child.kill()
        how = cause or ending
        began = child.busy_at
        if last_words := child.collect(self._now()):
            self.outcomes += last_words
            began = self._now()
        child.close()
        child.deadlines.clear()
        self.children.remove(child)
        for index, key in enumerate(child.jobs):
            waiting = not child.ready_at or (child.solo and index >= child.width)
            self.outcomes.append(
                unstarted(*key) if waiting else self._cut_short(child, key, began, how, by_us)
            )
        if not by_us and not child.ready_at:
            self._could_not_start(f"it {how}")
        elif not by_us:
            log.error("process %d %s, with %d job(s) in hand", child.pid, how, len(child.jobs))

    def _cut_short(self, child: Child, key: Key, began: float, how: str, by_us: bool) -> Outcome:
        turn, now = child.jobs[key], self._now()
        claim = turn.claim(key[0])
        # Of a tiny job among many, we cannot know whether it had even started.
        start = min(began if child.alone else now if turn.tiny else turn.at, now)
        if reason := child.stopping.get(key):
            return stopped(claim, self._app.tasks[turn.kind.task].config, reason, start, now)
        if by_us:
            return Outcome(*key, "interrupted", start, now, retry_in=0.0)
        if not child.alone:
            return Outcome(
                *key, "lost", start, now, None, *lost(f"its process {how}", claim.crashes)
            )
        error = Failure("Crashed", f"its process {how}").to_json()
        retry_in = 0.0 if claim.crashes + 1 < MAX_CRASHES else None
        return Outcome(*key, "crashed", start, now, None, error, retry_in)
