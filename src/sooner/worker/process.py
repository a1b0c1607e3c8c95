"""A child process, as its supervisor sees it."""

import math
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil

from sooner.dispatch.in_flight import ClaimBatch
from sooner.scheduling.planner import OVERHEAD
from sooner.store.records import Claim, Key, Outcome, unstarted
from sooner.worker.attempt import StopReason
from sooner.worker.channel import Channel, FromChild, HandBack, Quit, Ready, Report, Setup

QUIT_SECONDS = 10.0  # for shutdown hooks


class Vitals(NamedTuple):
    dead: bool
    frozen_seconds: float = 0.0
    memory: int = 0  # resident, in bytes


class Child:
    """Times here are on the store's clock, as the dispatcher tells it."""

    def __init__(self, setup: Setup, seat: int, now: float) -> None:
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
        self.solo = setup.solo
        self.seat = seat  # whose slots its jobs count against
        self.width = 1  # how many jobs a solo child runs at once; more only if all are suspects
        self.crashes = 0  # that each of those suspects has been through
        self.born_at = now
        self.jobs: dict[Key, ClaimBatch] = {}  # in the order in which they were sent
        self.deadlines: dict[Key, float] = {}  # of jobs with a timeout, and of stopped ones
        self.stopping: dict[Key, StopReason] = {}
        self.ready_at: float | None = None
        self.taken = 0
        self.hand_backs = 0
        self.held_seconds = 0.0  # predicted, of its tiny jobs
        self.brisk_until = 0.0
        self.busy_at = 0.0  # when a job last came or went
        self.retiring = False
        self.quitting = False
        self.kill_at = math.inf
        self._frozen_since = math.inf
        self._switches = 0  # how often it had left the CPU at the last look

    @property
    def slots_used(self) -> int:
        return min(self.width, len(self.jobs)) if self.solo else len(self.jobs)

    @property
    def alone(self) -> bool:
        """Whether it is running one job, and we know which."""
        return self.solo and self.slots_used == 1

    def hold(self, turn: ClaimBatch, claims: list[Claim], now: float) -> None:
        for claim in claims:
            self.jobs[claim.seq, claim.token] = turn
        self.taken += len(claims)
        self.busy_at = now
        if turn.tiny:
            self.held_seconds += len(claims) * ((turn.predicted or 0.0) + OVERHEAD)

    def collect(self, now: float) -> list[Outcome]:
        """Read what the child has said."""
        outcomes = []
        for message in self.channel.receive():
            match message:
                case Ready():
                    self.ready_at = now
                case Report():
                    outcomes += self._release(message.outcomes)
                case HandBack():
                    outcomes += self._release(self._take_back(message.first))
        if self.held_seconds < OVERHEAD / 2:
            self.held_seconds = self.brisk_until = 0.0
        self.busy_at = now
        return outcomes

    def _take_back(self, first: Key) -> list[Outcome]:
        keys = list(self.jobs)
        del keys[: keys.index(first)]
        self.hand_backs += 1
        self.taken -= len(keys)
        return [unstarted(*key) for key in keys]

    def _release(self, outcomes: list[Outcome]) -> list[Outcome]:
        for outcome in outcomes:
            turn = self.jobs.pop(key := (outcome.seq, outcome.token))
            if turn.tiny:
                self.held_seconds -= (turn.predicted or 0.0) + OVERHEAD
            if self.deadlines or self.stopping:
                self.deadlines.pop(key, None)
                self.stopping.pop(key, None)
        return outcomes

    def quit(self, now: float) -> None:
        if not self.quitting:
            self.retiring = self.quitting = True
            self.kill_at = now + QUIT_SECONDS
            self.channel.send(Quit())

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
            self._frozen_since = now  # a throttled process runs between looks that find it stopped
        self._switches = switches
        return Vitals(status == psutil.STATUS_ZOMBIE, max(0.0, now - self._frozen_since), memory)

    def kill(self) -> str:
        """End it, and all that it started, for certain. Say how it ended."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        code = self._process.wait()
        if code >= 0:
            return f"exited with status {code}"
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"

    def close(self) -> None:
        self.channel.socket.close()
        os.close(self._lifeline)
