"""Getting outcomes into the store, through outages and past one that it will not take."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from msgspec import Struct

from sooner.core.attempts import Failure, Key, Outcome, Stored
from sooner.dispatch.in_flight import MAX_BYTES, ByBatch, ClaimBatch
from sooner.errors import StoreError, StoreFull, StoreLost
from sooner.store import Store
from sooner.store.engines.notifications import Notification
from sooner.support.backoff import Backoff

MAX_LAG = 0.05  # a write that takes longer is waited for, so few ended jobs are ever unrecorded
MAX_REFUSALS = 3
MAX_KEPT = 10_000  # with this many outcomes to retry, or this many bytes, nothing more is claimed
MAX_KEPT_BYTES = 8 * MAX_BYTES


class Settled(NamedTuple):
    accepted: ByBatch  # as the store recorded them, which is what logs and statistics go by
    stale: int  # outcomes that were already recorded, or whose claim no longer held


class _Write(NamedTuple):
    ended: ByBatch
    reply: Future[tuple[Stored, Notification]]
    began_at: float


class _Retry(Struct):
    entries: list[tuple[ClaimBatch, Outcome]]
    refusals: int = 0


class Completer:
    """A write that fails is retried in halves, until any outcome that is to blame stands alone."""

    def __init__(
        self,
        store: Store,
        on_settled: Callable[[Settled, Notification], None],
        wake: Callable[[], None] | None,
    ) -> None:
        """With `wake`, writes run in the background where they can, and call it as they end."""
        self._store = store
        self._on_settled = on_settled
        self._wake = wake if store.db.many_writers else None
        self._new: ByBatch = {}
        self._thread = ThreadPoolExecutor(1, "sooner-settle")
        self._writing: _Write | None = None
        self._retries: deque[_Retry] = deque()
        self._backoff = Backoff(0.02, 2.0)

    @property
    def unsettled(self) -> bool:
        """Any thread may ask, so an outcome enters its next list before it leaves its last."""
        return bool(self._new or self._writing or self._retries)

    @property
    def full(self) -> bool:
        kept = [outcome for retry in self._retries for _, outcome in retry.entries]
        size = sum(len(outcome.result or outcome.error or "") for outcome in kept)
        return len(kept) >= MAX_KEPT or size >= MAX_KEPT_BYTES

    @property
    def wake_at(self) -> float:
        return self._backoff.until if self._retries else math.inf

    def keys(self) -> set[Key]:
        kept = [outcome for retry in self._retries for _, outcome in retry.entries]
        kept += _outcomes(self._writing.ended) if self._writing else []
        return {(outcome.seq, outcome.token) for outcome in kept + _outcomes(self._new)}

    def add(self, ended: ByBatch) -> None:
        for batch, outcomes in ended.items():
            self._new.setdefault(batch, []).extend(outcomes)

    def poll(self) -> None:
        """Take the reply of the write in the background, if it has come."""
        if self._writing and self._writing.reply.done():
            self._collect()

    def write(self) -> None:
        """Store the new outcomes, or in the background, begin to once the last write has ended."""
        if (wake := self._wake) is None:
            self.flush()
            return
        last = self._writing
        if last and (last.reply.done() or time.monotonic() > last.began_at + MAX_LAG):
            self._collect()
        if self._new and not self._writing:
            reply = self._thread.submit(self._store.claims.settle, _outcomes(self._new))
            self._writing = _Write(self._new, reply, time.monotonic())
            self._new = {}
            reply.add_done_callback(lambda _: wake())

    def flush(self) -> None:
        """Return once every new outcome is in the store."""
        self._collect()
        if ended := self._new:
            try:
                self._conclude(ended, lambda: self._store.claims.settle(_outcomes(ended)))
            finally:
                self._new = {}

    def retry(self, *, at_once: bool = False) -> None:
        if at_once:
            self._backoff.reset()
        while self._retries and not self._backoff.waiting:
            retry = self._retries[0]
            try:
                self._write(retry.entries)
            except StoreLost:
                raise
            except StoreError as error:
                self._backoff.failed()
                if half := len(retry.entries) // 2:
                    self._retries += [_Retry(retry.entries[:half]), _Retry(retry.entries[half:])]
                elif isinstance(error, StoreFull) or not self._give_up(retry, error):
                    self._retries.append(retry)
            else:
                self._backoff.reset()
            self._retries.popleft()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _collect(self) -> None:
        if write := self._writing:
            try:
                self._conclude(write.ended, write.reply.result)
            finally:
                self._writing = None

    def _conclude(
        self, ended: ByBatch, get_reply: Callable[[], tuple[Stored, Notification]]
    ) -> None:
        try:
            reply = get_reply()
        except StoreError:
            self._retries.append(_Retry([(b, o) for b in ended for o in ended[b]]))
            raise
        self._deliver(ended, *reply)

    def _give_up(self, retry: _Retry, error: StoreError) -> bool:
        """Fail the job, if the store keeps refusing its outcome while it would take a failure.

        That tells a refusal from an outage or a lock, which like a full disk fail nothing.
        """
        [(batch, outcome)] = retry.entries
        cause = f"the store kept refusing to record that it {outcome.ending}: {error}"
        start = outcome.started_at or batch.claimed_at + batch.offset
        failure = Outcome(outcome.seq, outcome.token, "failed", start, outcome.finished_at or start)
        failure.error = Failure("OutcomeRefused", cause).to_json()
        try:
            self._store.claims.rehearse(failure)
            retry.refusals += 1
            if retry.refusals < MAX_REFUSALS:
                return False
            self._write([(batch, failure)])
        except StoreError:
            return False
        return True

    def _write(self, entries: list[tuple[ClaimBatch, Outcome]]) -> None:
        ended: ByBatch = {}
        for batch, outcome in entries:
            ended.setdefault(batch, []).append(outcome)
        self._deliver(ended, *self._store.claims.settle(_outcomes(ended)))

    def _deliver(self, ended: ByBatch, stored: Stored, notification: Notification) -> None:
        stale = sum(map(len, ended.values())) - len(stored)
        ended = {b: [s for o in ended[b] if (s := stored.get((o.seq, o.token)))] for b in ended}
        self._on_settled(Settled(ended, stale), notification)


def _outcomes(ended: ByBatch) -> list[Outcome]:
    return [outcome for group in ended.values() for outcome in group]
