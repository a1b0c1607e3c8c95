"""A child process, as its supervisor sees it. All times are on the monotonic clock."""

import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil

from sooner.core.attempts import Claim, Key, Outcome, unstarted
from sooner.dispatch.in_flight import ClaimBatch
from sooner.flows.run import CLEANUP_SECONDS
from sooner.scheduling.planner import OVERHEAD, RELEASE_AFTER
from sooner.worker.child.attempt import StopReason
from sooner.worker.child.channel import (
    Advanced,
    Channel,
    ChildSetup,
    CleaningUp,
    Ended,
    FromChild,
    GiveWay,
    Paused,
    Ping,
    Quit,
    Ready,
    Released,
    Resume,
    Started,
    Stepping,
)

QUIT_SECONDS = 10.0  # for shutdown hooks


class Vitals(NamedTuple):
    dead: bool
    frozen_seconds: float = 0.0
    memory: int = 0  # resident, in bytes


class Kill(NamedTuple):
    """Why a process has been sent SIGKILL."""

    planned: bool  # the worker chose to end it, so its jobs are not to blame
    cause: str = ""  # if not its exit status


class Pause(NamedTuple):
    since: float
    deadline: float | None  # the job's, which is put off by the length of the pause


class Child:
    def __init__(self, setup: ChildSetup, group: int, now: float) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        fds = (theirs.fileno(), lifeline)
        try:
            # In a session of its own it misses the terminal's Ctrl-C, and it can be killed
            # together with whatever its jobs have started.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sooner.worker.child", *map(str, fds)],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
            )
        except OSError:
            os.close(self._lifeline)
            raise
        finally:
            theirs.close()
            os.close(lifeline)
        ours.setblocking(False)
        self.channel: Channel[FromChild] = Channel(ours, FromChild)
        self.channel.send(setup)
        self.pid = self._process.pid
        self.isolated = setup.isolated
        self.group = group  # whose slots its jobs count against
        self.width = 1  # how many jobs an isolated child runs at once; more only in quarantine
        self.deaths = 0  # of processes, that each of its quarantined jobs has been through
        self.born_at = now
        self.ready = False
        self.jobs: dict[Key, ClaimBatch] = {}  # in the order in which they were sent
        self.deadlines: dict[Key, float] = {}  # of timeouts, of clean-ups, and of stopped jobs
        self.stopping: dict[Key, StopReason] = {}
        self.stepping: set[Key] = set()
        self.cleaning: set[Key] = set()  # cancelled flows
        self.paused: dict[Key, Pause] = {}
        self.paused_seconds: dict[Key, float] = {}  # of the pauses that have ended
        self._asked: set[Key] = set()  # to give way
        self.taken = 0
        self.releases = 0
        self.prefetched_seconds = 0.0  # predicted, of its tiny jobs
        self.prefetching_until = 0.0
        self.busy_at = 0.0  # when a job last came or went
        self.pinged_at = math.inf  # until it answers
        self.retiring = False
        self.quitting = False
        self.kill_at = math.inf
        self.killed: Kill | None = None
        self._frozen_since = math.inf
        self._switches = 0  # how often it had left the CPU at the last check

    @property
    def slots_used(self) -> int:
        started = min(self.width, len(self.jobs)) if self.isolated else len(self.jobs)
        return started - len(self.paused)

    @property
    def alone(self) -> bool:
        """Whether it is running one job, and we know which."""
        return self.isolated and min(self.width, len(self.jobs)) == 1

    def claim(self, key: Key) -> Claim:
        return self.jobs[key].claim(key[0])

    def add(self, batch: ClaimBatch, claims: list[Claim], now: float) -> None:
        for claim in claims:
            self.jobs[claim.seq, claim.token] = batch
        self.taken += len(claims)
        self.busy_at = now
        if batch.tiny:
            self.prefetched_seconds += len(claims) * ((batch.predicted or 0.0) + OVERHEAD)
            self.prefetching_until = now + RELEASE_AFTER

    def receive(self, now: float, timeouts: Mapping[str, float]) -> list[Outcome]:
        """Read what the child has sent."""
        outcomes = []
        for message in self.channel.receive():
            match message:
                case Ready():
                    self.ready = True
                case Started(key=key) if key in self.jobs:
                    if key not in self.stopping and key not in self.cleaning:
                        self.deadlines[key] = now + timeouts[self.jobs[key].kind.task]
                case Stepping(key=key) if key in self.jobs:
                    self.stepping.add(key)
                    continue
                case Advanced(key=key) if key in self.jobs:
                    self.stepping.add(key)  # a wait that has ended makes it a flow too
                    claim = self.claim(key)
                    claim.failures = claim.crashes = claim.losses = 0
                    continue
                case Paused(key=key) if key in self.jobs:
                    self.paused[key] = Pause(now, self.deadlines.pop(key, None))
                    self._asked.discard(key)
                    continue
                case CleaningUp(key=key) if key in self.jobs:
                    self.resume(key, now)
                    self.stopping.pop(key, None)
                    self.cleaning.add(key)
                    self.deadlines[key] = now + CLEANUP_SECONDS
                    continue
                case Ping():
                    self.pinged_at = math.inf
                    continue
                case Ended():
                    outcomes += self._remove(message.outcomes)
                case Released():
                    outcomes += self._remove(self._released_from(message.first))
            self.busy_at = now
        if self.prefetched_seconds < OVERHEAD / 2:
            self.prefetched_seconds = self.prefetching_until = 0.0
        return outcomes

    def _released_from(self, first: Key) -> list[Outcome]:
        keys = list(self.jobs)
        del keys[: keys.index(first)]
        self.releases += 1
        self.taken -= len(keys)
        return [unstarted(*key) for key in keys]

    def _remove(self, outcomes: list[Outcome]) -> list[Outcome]:
        for outcome in outcomes:
            batch = self.jobs.pop(key := (outcome.seq, outcome.token), None)
            if batch and batch.tiny:
                self.prefetched_seconds -= (batch.predicted or 0.0) + OVERHEAD
            if self.deadlines or self.stopping or self.stepping or self.cleaning or self.paused:
                self.stepping.discard(key)
                self.cleaning.discard(key)
                for by_job in self.deadlines, self.stopping, self.paused, self.paused_seconds:
                    by_job.pop(key, None)
        return outcomes

    def ask_to_give_way(self, keys: set[Key]) -> None:
        keys = {key for key in keys & self.stepping if key not in self.paused}
        if keys != self._asked and not self.killed:
            self._asked = keys
            self.channel.send(GiveWay(keys))

    def resume(self, key: Key, now: float) -> None:
        """End the job's pause, if it is in one."""
        if pause := self.paused.pop(key, None):
            seconds = now - pause.since
            self.paused_seconds[key] = self.paused_seconds.get(key, 0.0) + seconds
            if not self.killed:
                self.channel.send(Resume(key))
                if pause.deadline is not None:
                    self.deadlines[key] = pause.deadline + seconds

    def quit(self, by: float) -> None:
        if not self.quitting:
            self.retiring = self.quitting = True
            self.kill_at = by
            self.deadlines.clear()
            self.channel.send(Quit())

    def ping(self, now: float) -> None:
        if self.pinged_at == math.inf:
            self.pinged_at = now
            self.channel.send(Ping())

    def vitals(self, now: float) -> Vitals:
        try:
            process = psutil.Process(self.pid)
            status, switches = process.status(), sum(process.num_ctx_switches())
            memory = process.memory_info().rss
        except psutil.NoSuchProcess:
            return Vitals(dead=True)
        if status != psutil.STATUS_STOPPED:
            self._frozen_since = math.inf
        elif switches != self._switches or now < self._frozen_since:
            self._frozen_since = now  # a throttled process runs between checks that find it stopped
        self._switches = switches
        return Vitals(status == psutil.STATUS_ZOMBIE, max(0.0, now - self._frozen_since), memory)

    def kill(self, why: Kill) -> None:
        """Send SIGKILL to it and to all that it started. Dying can take long, so do not wait."""
        if not self.killed:
            self.killed, self.retiring, self.kill_at = why, True, math.inf
            self.deadlines.clear()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def reap(self) -> str | None:
        """If it has been killed and is gone, say how it ended."""
        if not self.killed or (code := self._process.poll()) is None:
            return None
        if code >= 0:
            return f"exited with status {code}"
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"

    def close(self) -> None:
        self.channel.socket.close()
        os.close(self._lifeline)


def reap_orphans(children: set[int], seen: set[int]) -> set[int]:
    """Do init's duty for what jobs leave behind. Return the zombies to pass as `seen` next time.

    Only one that has lain since the last call is reaped: a gate may be about to wait for it.
    """
    zombies = set()
    for process in psutil.Process().children():
        with suppress(psutil.Error, OSError):
            adopted = os.getpid() == 1 or os.getsid(process.pid) != os.getsid(0)
            if adopted and process.pid not in children and process.status() == psutil.STATUS_ZOMBIE:
                if process.pid in seen:
                    os.waitpid(process.pid, os.WNOHANG)
                else:
                    zombies.add(process.pid)
    return zombies
