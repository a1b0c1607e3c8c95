"""Consumers that run the same tasks from the same queues: one worker, to the scheduler."""

import os
import socket
import time
from collections import deque
from typing import NamedTuple

from msgspec import Raw, Struct

from sooner.client.app import App
from sooner.core.attempts import Key, Outcome
from sooner.core.limits import LimitRule
from sooner.core.records import WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.in_flight import MAX_BYTES, ClaimBatch
from sooner.dispatch.services.maintenance import Maintenance
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store.engines.notifications import Listener, Notification
from sooner.store.queries.tokens import read_claims
from sooner.web.api.messages import MAX_BATCH, Delivery, Pull, format_token
from sooner.web.api.reply import Reply

LINGER = 30.0  # seconds for which consumers count as a live worker after their last pull
LIMITS_EVERY = 1.0  # seconds between looks at the limits that workers have registered
BRIEF = 1.0  # a poll shorter than this may end between two polls of the store


class Wants(NamedTuple):
    queues: tuple[str, ...] | None
    tasks: tuple[str, ...] | None


class LongPoll(Struct, eq=False):
    """A pull that is waiting for jobs."""

    wants: Wants
    pull: Pull
    until: float  # on the monotonic clock
    answer: Reply[list[Delivery]]
    abandoned: bool = False


def known_limits(app: App) -> dict[str, tuple[LimitRule, ...]]:
    """The limits that a server applies: its app's, and for other tasks those of the workers."""
    registered = app.store.workers.limits()
    others = {task: rules for task, rules in registered.items() if task not in app.tasks}
    return others | app.task_limits()


class ConsumerGroup:
    def __init__(self, app: App, wants: Wants, maintenance: Maintenance) -> None:
        self._app = app
        self._wants = wants
        self._maintenance = maintenance
        self._store = app.store
        self._limits = known_limits(app)
        self._limits_read_at = time.monotonic()
        self._dispatcher = self._new_dispatcher()
        self._joined = False  # a poll has come since the last round
        self.delivered: dict[Key, ClaimBatch] = {}
        self.polls: deque[LongPoll] = deque()
        self.used_at = time.monotonic()

    @property
    def listener(self) -> Listener | None:
        return self._dispatcher.listener

    @property
    def wake_at(self) -> float:
        """On the monotonic clock."""
        return min([self._dispatcher.wake_at, *(poll.until for poll in self.polls)])

    @property
    def idle(self) -> bool:
        return time.monotonic() > self.used_at + LINGER

    def add(self, poll: LongPoll) -> None:
        self.polls.append(poll)
        self._joined = True

    def serve(self) -> None:
        """Give jobs to the polls that have waited longest, and end those whose time is up."""
        self._follow_limits()
        if self._joined and self.listener:
            self.listener.catch_up()  # a job that was submitted before a pull may have to go first
        self._joined = False
        if doubtful := self._dispatcher.tick():
            self._forget_ended(doubtful)
        now = time.monotonic()
        if self.polls or self.delivered:
            self.used_at = now
        self._deliver()
        if any(poll.until <= now and poll.pull.wait < BRIEF for poll in self.polls):
            self._dispatcher.refresh()
            self._deliver()
        polls, self.polls = self.polls, deque()
        for poll in polls:
            if poll.abandoned or poll.until <= now:
                poll.answer.set_result([])
            else:
                self.polls.append(poll)

    def ended(self, outcomes: list[Outcome], notification: Notification) -> None:
        """Free the slots of jobs whose outcomes are in the store."""
        for outcome in outcomes:
            self.delivered.pop((outcome.seq, outcome.token), None)
        self._dispatcher.report(outcomes, stored=notification)

    def close(self, error: Exception | None = None) -> None:
        """The jobs that consumers hold have leases of their own, and any server can settle them."""
        while self.polls:
            answer = self.polls.popleft().answer
            answer.set_exception(error) if error else answer.set_result([])
        self._dispatcher.close()

    def _new_dispatcher(self) -> Dispatcher:
        name = f"HTTP consumers via {socket.gethostname()}:{os.getpid()}"
        spec = WorkerSpec(name, *self._wants, limits=self._limits)
        return Dispatcher(self._store, spec, Settings(), maintenance=self._maintenance)

    def _follow_limits(self) -> None:
        """When a deploy has changed the limits, go on as a server that has restarted would."""
        if time.monotonic() < self._limits_read_at + LIMITS_EVERY:
            return
        limits, self._limits_read_at = known_limits(self._app), time.monotonic()
        if limits != self._limits:
            self._limits = limits
            old, self._dispatcher = self._dispatcher, self._new_dispatcher()
            self.delivered.clear()
            old.close()

    def _deliver(self) -> None:
        """Polls that follow each other and want the same lease share one claim."""
        polls = self.polls
        while polls:
            if polls[0].abandoned:
                polls.popleft().answer.set_result([])
                continue
            lease, wanted = polls[0].pull.lease, 0
            for poll in polls:
                if poll.abandoned or poll.pull.lease != lease or wanted >= MAX_BATCH:
                    break
                wanted += poll.pull.max
            if not (jobs := self._claim(wanted, lease)):
                return
            while jobs:
                poll = polls.popleft()
                poll.answer.set_result(jobs[: poll.pull.max])
                del jobs[: poll.pull.max]

    def _claim(self, count: int, lease: float) -> list[Delivery]:
        jobs: list[Delivery] = []
        size = 0
        while len(jobs) < count and size < MAX_BYTES / 2:
            if not (batches := self._dispatcher.claim(Capacity(count - len(jobs)), lease=lease)):
                break
            for batch in batches:
                kind = batch.kind
                for claim in batch.claims:
                    token, arguments = format_token(claim.seq, claim.token), Raw(claim.payload)
                    about = (kind.task, kind.queue, kind.priority, kind.label, kind.tenant)
                    meta = Raw(claim.meta or "{}")
                    jobs.append(
                        Delivery(
                            claim.id, token, *about, claim.attempt, batch.predicted, arguments, meta
                        )
                    )
                    self.delivered[claim.seq, claim.token] = batch
                    size += len(claim.payload) + len(meta)
                    claim.payload = ""  # the claim is kept for as long as the job runs
        return jobs

    def _forget_ended(self, keys: set[Key]) -> None:
        """Of these jobs, free those that another server settled, or whose lease ran out."""
        with self._store.db.session() as session:
            stored, now = read_claims(session, keys), session.now()
        outcomes = []
        for key in keys:
            claim, batch = stored.get(key), self.delivered.get(key)
            if claim is not None and claim.finished_at is not None:
                outcomes.append(Outcome(*key, "lost", claim.started_at, claim.finished_at))
            elif claim is None and batch is not None:
                outcomes.append(Outcome(*key, "lost", batch.claimed_at + batch.offset, now))
        self.ended(outcomes, Notification())
