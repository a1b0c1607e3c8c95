"""Getting outcomes into the store, through outages and past any outcome that it refuses."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from sooner.core.attempts import Failure, Key, Outcome, Stored
from sooner.dispatch.in_flight import MAX_BYTES, ByBatch, ClaimBatch
from sooner.errors import StoreError, StoreFull, StoreLost
from sooner.store import Store
from sooner.store.engines.notifications import Notification
from sooner.support.backoff import Backoff

MAX_LAG = 0.05  # a write that takes longer is waited for, so few ended jobs are ever unrecorded
MAX_REFUSALS = 3
MAX_KEPT = 10_000  # nothing more is claimed while this many outcomes, or bytes, wait for a retry
MAX_KEPT_BYTES = 8 * MAX_BYTES

_Reply = tuple[Stored, Notification]


class Settled(NamedTuple):
    accepted: ByBatch  # the outcomes as the store recorded them, which logs and statistics go by
    stale: int  # how many outcomes were already recorded, or came from a claim that had lapsed


class _Write(NamedTuple):
    outcomes: list[Outcome]
    reply: Future[_Reply]
    began_at: float


class Completer:
    """A write that fails is retried in halves, until any outcome that is to blame stands alone."""

    def __init__(
        self,
        store: Store,
        on_stored: Callable[[ByBatch, Notification], None],
        wake: Callable[[], None] | None,
    ) -> None:
        """If `wake` is given and the database allows, write in the background and call it after."""
        self._claims = store.claims
        self._on_stored = on_stored
        self._wake = wake if store.db.many_writers else None
        self._thread = ThreadPoolExecutor(1, "sooner-settle")
        # An unsettled outcome is in one of the next three: new, being written, or to be retried.
        self._new: list[Outcome] = []
        self._writing: _Write | None = None
        self._retries: deque[list[Outcome]] = deque()
        self._urgent = False
        self._refusals: Counter[Key] = Counter()
        self._backoff = Backoff(0.02, 2.0)
        self._accepted: ByBatch = defaultdict(list)
        self._stale = 0
        self.unsettled: dict[Key, ClaimBatch] = {}

    @property
    def full(self) -> bool:
        kept = [outcome for outcomes in self._retries for outcome in outcomes]
        size = sum(len(outcome.result or outcome.error or "") for outcome in kept)
        return len(kept) >= MAX_KEPT or size >= MAX_KEPT_BYTES

    @property
    def retry_at(self) -> float:
        return self._backoff.until if self._retries else math.inf

    def add(self, batch: ClaimBatch, outcomes: list[Outcome], *, urgent: bool) -> None:
        """Keep outcomes for the next write. `urgent` ones are written before the next claim."""
        self.unsettled |= {(outcome.seq, outcome.token): batch for outcome in outcomes}
        self._new += outcomes
        self._urgent |= urgent

    def catch_up(self) -> None:
        """Write new job outcomes now if any is urgent; else collect a finished background write."""
        if self._urgent:
            self._flush()
        elif self._writing and self._writing.reply.done():
            self._collect()

    def settle(self) -> Settled:
        """Write new job outcomes, or begin to, and return those stored since the last call."""
        self._urgent, wake, last = False, self._wake, self._writing
        if wake is None:
            self._flush()
        elif last and (last.reply.done() or time.monotonic() > last.began_at + MAX_LAG):
            self._collect()
        if wake and self._new and not self._writing:
            reply = self._thread.submit(self._claims.settle, self._new)
            self._writing, self._new = _Write(self._new, reply, time.monotonic()), []
            reply.add_done_callback(lambda _: wake())
        while self._retries and not self._backoff.waiting:
            self._retry(self._retries.popleft())
        settled = Settled(self._accepted, self._stale)
        self._accepted, self._stale = defaultdict(list), 0
        return settled

    def retry_now(self) -> None:
        self._backoff.reset()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _flush(self) -> None:
        self._collect()
        outcomes, self._new, self._urgent = self._new, [], False
        if outcomes:
            self._conclude(outcomes, partial(self._claims.settle, outcomes))

    def _collect(self) -> None:
        if write := self._writing:
            self._writing = None
            self._conclude(write.outcomes, write.reply.result)

    def _conclude(self, outcomes: list[Outcome], get_reply: Callable[[], _Reply]) -> None:
        try:
            reply = get_reply()
        except StoreError:
            self._retries.append(outcomes)
            raise
        self._deliver(outcomes, *reply)

    def _retry(self, outcomes: list[Outcome]) -> None:
        try:
            reply = self._claims.settle(outcomes)
        except StoreLost:
            raise
        except StoreError as error:
            self._backoff.failed()
            if half := len(outcomes) // 2:
                self._retries += [outcomes[:half], outcomes[half:]]
            elif isinstance(error, StoreFull) or not self._fail_instead(outcomes[0], error):
                self._retries.append(outcomes)
        else:
            self._backoff.reset()
            self._deliver(outcomes, *reply)

    def _fail_instead(self, outcome: Outcome, error: StoreError) -> bool:
        """Fail the job if the store keeps refusing its outcome. Say whether that was done.

        A refusal counts only if a trial write of a failure works, so an outage fails no job.
        """
        batch = self.unsettled[key := (outcome.seq, outcome.token)]
        cause = f"the store kept refusing to record that it {outcome.ending}: {error}"
        start = outcome.started_at or batch.claimed_at + batch.offset
        failure = Outcome(*key, "failed", start, outcome.finished_at or start)
        failure.error = Failure("OutcomeRefused", cause).to_json()
        try:
            self._claims.dry_run(failure)
            self._refusals[key] += 1
            if self._refusals[key] < MAX_REFUSALS:
                return False
            reply = self._claims.settle([failure])
        except StoreError:
            return False
        del self._refusals[key]
        self._deliver([failure], *reply)
        return True

    def _deliver(self, outcomes: list[Outcome], stored: Stored, notification: Notification) -> None:
        accepted: ByBatch = defaultdict(list)
        for outcome in outcomes:
            batch = self.unsettled.pop(key := (outcome.seq, outcome.token))
            if recorded := stored.get(key):
                accepted[batch].append(recorded)
        self._stale += len(outcomes) - len(stored)
        for batch, group in accepted.items():
            self._accepted[batch] += group
        self._on_stored(accepted, notification)
