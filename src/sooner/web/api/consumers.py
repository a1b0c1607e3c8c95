"""Consumers that run the same tasks from the same queues: one worker, to the scheduler."""

import os
import socket
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw, Struct

from sooner.client.app import App
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.maintenance import Chores
from sooner.errors import StoreError
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store.queries.tokens import read_claims
from sooner.store.records import Outcome, Retention, WorkerSpec
from sooner.web.api.messages import Delivery, Pull, spell_token

LINGER = 30.0  # seconds for which consumers count as a live worker after their last pull
BRIEF = 1.0  # a poll shorter than this may end between two looks, where news is lost


class Wants(NamedTuple):
    queues: tuple[str, ...] | None
    tasks: tuple[str, ...] | None


class Poll(Struct, eq=False):
    """A pull that is waiting for jobs."""

    wants: Wants
    pull: Pull
    until: float  # on the monotonic clock
    answer: Future[list[Delivery]]
    abandoned: bool = False


class Pool:
    def __init__(self, app: App, wants: Wants, retention: Retention | None) -> None:
        spec = WorkerSpec(f"HTTP consumers via {socket.gethostname()}:{os.getpid()}", *wants)
        limits = {name: task.config.limit for name, task in app.tasks.items() if task.config.limit}
        self.dispatcher = Dispatcher(app.store, spec, Settings(), limits=limits)
        self.chores = Chores(self.dispatcher, retention)
        self.polls: deque[Poll] = deque()
        self.used_at = time.monotonic()

    @property
    def wake_at(self) -> float:
        """On the monotonic clock."""
        if not self.polls:
            return self.chores.wake_at
        claim_at = self.dispatcher.wake_at - self.dispatcher.offset
        return min(self.chores.wake_at, claim_at, *(poll.until for poll in self.polls))

    @property
    def idle(self) -> bool:
        return time.monotonic() > self.used_at + LINGER

    def add(self, poll: Poll) -> None:
        """A job that was submitted before this pull must have its chance to go first."""
        if self.chores.listener:
            self.chores.listener.catch_up()
        self.polls.append(poll)

    def serve(self) -> None:
        """Give jobs to the polls that have waited longest, and end those whose time is up."""
        self.chores.run()
        self._let_go()
        now = time.monotonic()
        if self.polls or self.dispatcher.ledger.held:
            self.used_at = now
        self._deal()
        if any(poll.until <= now and poll.pull.wait < BRIEF for poll in self.polls):
            self.chores.look()
            self._deal()
        polls, self.polls = self.polls, deque()
        for poll in polls:
            if poll.abandoned or poll.until <= now:
                poll.answer.set_result([])
            else:
                self.polls.append(poll)

    def close(self, error: Exception | None = None) -> None:
        """The jobs that consumers hold have leases of their own, and any server can settle them."""
        while self.polls:
            answer = self.polls.popleft().answer
            answer.set_exception(error) if error else answer.set_result([])
        with suppress(StoreError):
            self.chores.leave()

    def _deal(self) -> None:
        while self.polls:
            poll = self.polls[0]
            jobs = [] if poll.abandoned else self._claim(poll.pull)
            if not jobs and not poll.abandoned:
                return
            self.polls.popleft().answer.set_result(jobs)

    def _claim(self, pull: Pull) -> list[Delivery]:
        jobs: list[Delivery] = []
        while turns := self.dispatcher.claim(Capacity(slots=pull.max - len(jobs)), pull.lease):
            for turn in turns:
                queue, priority, task, label, *_ = turn.kind
                for claim in turn.claims:
                    token, arguments = spell_token(claim.seq, claim.token), Raw(claim.payload)
                    about = (task, queue, priority, label, claim.attempt, turn.predicted)
                    jobs.append(Delivery(claim.id, token, *about, arguments))
                    claim.payload = ""  # the ledger keeps the claim for as long as it runs
        return jobs

    def _let_go(self) -> None:
        """Free the slots of jobs that another server settled, or whose lease ran out."""
        dispatcher, suspects = self.dispatcher, self.chores.stops
        if not suspects:
            return
        with dispatcher.store.db.session() as session:
            stored = read_claims(session, suspects)
        outcomes, now = [], dispatcher.now()
        while suspects:
            key = suspects.pop()
            claim, turn = stored.get(key), dispatcher.ledger.held.get(key)
            if claim is not None and claim.finished_at is not None:
                outcomes.append(Outcome(*key, "lost", claim.started_at, claim.finished_at))
            elif claim is None and turn is not None:
                outcomes.append(Outcome(*key, "lost", turn.at, now))
        dispatcher.ledger.close(outcomes, now)
