"""A group of HTTP consumers that want the same jobs. The scheduler treats it as one worker."""

import os
import socket
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

from msgspec import Raw, Struct
from msgspec.structs import replace

from sooner.client.app import App
from sooner.codec.codecs import has_secret
from sooner.core.attempts import Claim, Failure, Key, Outcome, unstarted
from sooner.core.limits import LimitRule
from sooner.core.options import MAX_BATCH
from sooner.core.records import WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.in_flight import MAX_BYTES, ClaimBatch
from sooner.dispatch.services.maintenance import Maintenance
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store.queries.job_detail import read_claims
from sooner.web.api.messages import Delivery, Pull, format_token

LINGER = 30.0  # Consumers count as a live worker for this many seconds after their last pull.
BRIEF = 1.0  # A pull that waits for fewer seconds may end before the dispatcher next polls.
_NO_KEY = Failure("MissingKey", "a consumer over HTTP is never given a secret").to_json()


class Wants(NamedTuple):
    queues: tuple[str, ...] | None
    tasks: tuple[str, ...] | None


class LongPoll(Struct, eq=False):
    """A pull that is waiting for jobs."""

    wants: Wants
    pull: Pull
    until: float  # The pull's wait ends at this time on the monotonic clock.
    answer: Future[list[Delivery]]
    abandoned: bool = False  # The client has hung up.


def known_limits(app: App) -> dict[str, tuple[LimitRule, ...]]:
    """Return the limits of the app's tasks, and those that workers registered for other tasks."""
    registered = app.store.workers.limits()
    others = {task: rules for task, rules in registered.items() if task not in app.tasks}
    return others | app.task_limits()


class ConsumerGroup:
    def __init__(self, app: App, wants: Wants, maintenance: Maintenance) -> None:
        self._app = app
        name = f"HTTP consumers via {socket.gethostname()}:{os.getpid()}"
        self._spec = WorkerSpec(name, *wants, limits=known_limits(app))
        self._limits_read_at = self.used_at = time.monotonic()
        self.dispatcher = Dispatcher(app.store, self._spec, Settings(), maintenance=maintenance)
        self.delivered: dict[Key, ClaimBatch] = {}
        self.polls: deque[LongPoll] = deque()

    @property
    def wake_at(self) -> float:
        """The time on the monotonic clock at which `serve` next has something to do."""
        waiting = [self.dispatcher.claim_at, *(poll.until for poll in self.polls)]
        return min([self.dispatcher.wake_at, *(waiting if self.polls else ())])

    @property
    def idle(self) -> bool:
        return not self.polls and time.monotonic() > self.used_at + LINGER

    def limits_changed(self) -> bool:
        """Whether a deploy changed the tasks' rate or concurrency limits. Checked once a second."""
        if time.monotonic() < self._limits_read_at + 1:
            return False
        self._limits_read_at = time.monotonic()
        return known_limits(self._app) != self._spec.limits

    def serve(self, *, new_polls: bool) -> None:
        """Give jobs to the long polls that have waited longest, and end those that timed out."""
        if new_polls and (listener := self.dispatcher.listener):
            listener.catch_up()  # See the newest jobs, which may outrank those already known.
        self.settle(self._ended_elsewhere(self.dispatcher.tick()))
        now = time.monotonic()
        if self.polls or self.delivered:
            self.used_at = now
        self._deliver()
        if any(poll.until <= now and poll.pull.wait < BRIEF for poll in self.polls):
            self.dispatcher.refresh()
            self._deliver()
        for poll in [poll for poll in self.polls if poll.abandoned or poll.until <= now]:
            self.polls.remove(poll)
            poll.answer.set_result([])

    def settle(self, outcomes: list[Outcome]) -> set[Key]:
        """Record how attempts handed out here ended. Return the keys that the store accepted."""
        for outcome in outcomes:
            outcome.predicted = self.delivered.pop((outcome.seq, outcome.token)).predicted
        self.dispatcher.report(outcomes)
        accepted = self.dispatcher.settle().accepted.values()
        return {(outcome.seq, outcome.token) for group in accepted for outcome in group}

    def _deliver(self) -> None:
        """Give jobs to the oldest polls, claiming at once for adjacent polls with equal leases."""
        while self.polls:
            lease, wanted = self.polls[0].pull.lease, 0
            for poll in self.polls:
                if poll.abandoned or poll.pull.lease != lease or wanted >= MAX_BATCH:
                    break
                wanted += poll.pull.max
            if not wanted:  # The oldest poll's client has hung up.
                self.polls.popleft().answer.set_result([])
                continue
            if not (jobs := self._claim(wanted, lease)):
                return
            while jobs:
                poll = self.polls.popleft()
                poll.answer.set_result(jobs[: poll.pull.max])
                del jobs[: poll.pull.max]

    def _claim(self, count: int, lease: float) -> list[Delivery]:
        jobs: list[Delivery] = []
        size = 0
        while len(jobs) < count and size < MAX_BYTES / 2:
            if not (batches := self.dispatcher.claim(Capacity(count - len(jobs)), lease=lease)):
                break
            for batch in batches:
                for claim in batch.claims:
                    if has_secret(claim.payload):
                        self.dispatcher.report([replace(unstarted(*claim.key), error=_NO_KEY)])
                        self.dispatcher.settle()
                        continue
                    jobs.append(_delivery(batch, claim))
                    self.delivered[claim.key] = batch
                    size += len(claim.payload) + len(claim.meta or "")
                    claim.payload = ""  # This frees memory: the claim is kept while the job runs.
        return jobs

    def _ended_elsewhere(self, doubtful: Iterable[Key]) -> list[Outcome]:
        """Make outcomes for the attempts that another server settled, or whose lease ran out.

        The store rejects these outcomes as stale. They only free the slots and count time used.
        """
        if not (keys := self.delivered.keys() & doubtful):
            return []
        with self._app.store.db.session() as session:
            stored, now = read_claims(session, keys), session.now()
        outcomes = []
        for key in keys:
            claim, batch = stored.get(key), self.delivered[key]
            if claim is None:
                outcomes.append(Outcome(*key, "lost", batch.claimed_at + batch.offset, now))
            elif claim.finished_at is not None:
                outcomes.append(Outcome(*key, "lost", claim.started_at, claim.finished_at))
        return outcomes


def _delivery(batch: ClaimBatch, claim: Claim) -> Delivery:
    kind, token = batch.kind, format_token(*claim.key)
    about = (kind.task, kind.queue, kind.priority, kind.label, kind.tenant)
    arguments, meta = Raw(claim.payload), Raw(claim.meta or "{}")
    return Delivery(claim.id, token, *about, claim.attempt, batch.predicted, arguments, meta)
