"""Keeping a worker's session, claimer and completer up to date with the store.

Whoever runs jobs drives a dispatcher: child processes, a test, or consumers over HTTP. One thread
makes all the calls, in any order, and between them waits for `listener` or until `wake_at`. After
a StoreError it simply calls again.
"""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Literal

from sooner.core.attempts import Key, Outcome, unstarted
from sooner.core.limits import EVERYONE
from sooner.core.records import WorkerSpec
from sooner.dispatch.claimer import Claimer
from sooner.dispatch.completer import Completer, Settled
from sooner.dispatch.in_flight import ByBatch, ClaimBatch
from sooner.dispatch.periodic import Periodic
from sooner.dispatch.services.maintenance import Maintenance, sweep
from sooner.dispatch.session import WorkerSession
from sooner.dispatch.statistics import Statistics, run_seconds
from sooner.dispatch.suspects import Suspects
from sooner.dispatch.waking import Waking
from sooner.errors import StoreError
from sooner.scheduling.planner import TINY, Capacity
from sooner.scheduling.policies import Settings
from sooner.store import Store
from sooner.store.engines.notifications import Listener, Notification
from sooner.store.fleet.leases import LEASE

log = logging.getLogger("sooner")

SKIP_SECONDS = 0.1  # until the next claim, while some task is being skipped
EXCHANGE_SECONDS = 1.0  # between exchanges of statistics and slot time with other workers
COUNT_SECONDS = 5.0  # between counts of the fleet

Stops = dict[Key, Literal["cancelled", "disowned"]]  # a disowned job is no longer this worker's


class Dispatcher:
    def __init__(
        self,
        store: Store,
        spec: WorkerSpec,
        settings: Settings,
        *,
        no_prefetch: Collection[str] = (),
        lease: float = LEASE,
        maintenance: Maintenance | None = None,
        wake: Callable[[], None] | None = None,
        introduce: Callable[[], None] = lambda: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Jobs of the tasks in `no_prefetch` are claimed only when a slot is free.

        If `wake` is given, outcomes may be written in the background, and it is called after each
        write. `introduce` is called before the worker registers, if the store has no row for it.
        """
        self._store = store
        self._spec = spec
        self._introduce = introduce
        self._maintenance = maintenance or Maintenance(store, None)
        self._session = session = WorkerSession(store, spec, lease, clock)
        self._statistics = statistics = Statistics(store, spec.batches)
        statistics.load(session.now())
        self._claimer = Claimer(store, spec, settings, session, statistics.estimator, no_prefetch)
        self._in_flight, self._throttles = self._claimer.in_flight, self._claimer.throttles
        self._completer = Completer(store, self._on_stored, wake)
        self._suspects = Suspects(
            spec.slots, lambda: self._in_flight.jobs.keys() | self._completer.unsettled.keys()
        )
        self._polling, self._reconciling, self._exchanging = Periodic(), Periodic(), Periodic()
        self._next_due = math.inf  # when a scheduled job is next due, on the store's clock
        self._retry_at: float | None = None  # when to claim again; None if the worker was full
        self._notified = False  # whether the last tick read any notification
        self._stopped: set[Key] = set()  # the jobs that `tick` last said to stop
        self._unknown: set[str] = set()  # the tasks that the log has named as unknown
        self._waking, self._counting = Waking(store, spec.serves, clock), Periodic()

    @property
    def listener(self) -> Listener | None:
        return self._waking.listener

    @property
    def wake_at(self) -> float:
        """The monotonic time at which the caller should next call `tick` and `settle`."""
        if self._throttles.unrecorded:
            return 0.0
        due = self._next_due - self._session.offset
        timers = self._polling.at, self._reconciling.at, self._exchanging.at, self._waking.wake_at
        return min(due, *timers, self._session.renew_at, self._completer.retry_at)

    @property
    def claim_at(self) -> float:
        """The monotonic time to try claiming again unprompted, as when a rate limit reopens."""
        if self._retry_at is None or self._session.state != "serving":
            return math.inf
        opens_at = min(self._throttles.closed.values(), default=math.inf)
        return min(self._retry_at, opens_at - self._session.offset)

    @property
    def lease_until(self) -> float:
        """The monotonic time when the lease expires and running jobs must stop. Thread-safe."""
        return self._session.until if self._in_flight.jobs else math.inf

    @property
    def notifications_can_wait(self) -> bool:
        """Whether to put off reading notifications: they keep arriving while the worker is full."""
        return self._notified and self._retry_at is None and self._store.db.many_writers

    @property
    def unsettled(self) -> bool:
        """Whether an outcome is yet to be stored, or a claimed job to start. Thread-safe."""
        return bool(self._suspects.waiting or self._completer.unsettled)

    @property
    def paused(self) -> Collection[Key]:
        """The jobs that have paused to let others use their slots, until `claim` resumes them."""
        return self._in_flight.paused

    def set_paused(self, keys: Collection[Key]) -> None:
        """Set which jobs have paused to free their slots. They go before new jobs of their kind."""
        if keys or self.paused:
            self._claimer.set_paused(keys)

    def report(self, outcomes: Iterable[Outcome]) -> None:
        """Free the slots of jobs that have ended, and keep their outcomes for `settle`."""
        was_paused = bool(self.paused)
        ended = self._in_flight.remove(outcomes, self._session.now())
        if was_paused:
            self._claimer.set_paused(list(self.paused))
        if ended and self._waking.muted:  # find out what has arrived, before choosing the next job
            self._polling.hasten()
        for batch, group in ended.items():
            # Writes are slow, so the next claim goes first unless these outcomes could change it.
            frees_limit = bool(self._throttles.closed) and batch.kind.task in self._spec.limits
            urgent = frees_limit or batch.linked or _changes_plan(batch, group)
            if call := batch.claims[0].batch:
                self._statistics.record_call(batch.kind, group[0], len(call.called))
            for jobs, own in batch.per_job(group).items():
                self._completer.add(jobs, own, urgent=urgent)

    def tick(self, *, stopping: bool = False) -> Stops:
        """Do periodic work, such as lease renewal and polling. Return the jobs that must stop."""
        session, waiting = self._session, self._suspects.waiting
        if waiting and (stopping or not session.live or any(map(self._may_not_start, waiting))):
            self.report(self._suspects.hand_back())
        try:
            if session.clock() >= session.renew_at or self._throttles.unrecorded:
                self._renew()
            session.keep_alive()
            if stopping:
                session.mark_stopping()
            self._listen()
            waking, idle = self._waking, not (self._in_flight.jobs or self._spec.limits)
            every = waking.reread_seconds(session.interval, idle=idle)
            stops = self._reconciling.run_if_due(self._reconcile, every) or {}
            if stops.keys() <= self._stopped:  # skip this if a job newly has to stop: no delay
                if self._spec.slots and self._store.db.many_writers:
                    self._counting.run_if_due(self._count_workers, COUNT_SECONDS)
                every = waking.poll_seconds(busy=bool(self._in_flight.jobs))
                self._polling.run_if_due(
                    self._poll, min(every, session.interval * waking.idle_spacing)
                )
                self._promote()
                self._exchanging.run_if_due(self._exchange_statistics, EXCHANGE_SECONDS)
        except StoreError:
            self._waking.unsubscribe()
            raise
        self._stopped = set(stops) or self._stopped
        return stops

    def claim(
        self,
        capacity: Capacity,
        *,
        lease: float | None = None,
        gated: Collection[str] = (),
        skip: Collection[str] = (),
    ) -> list[ClaimBatch]:
        """Claim the next jobs, in order, except from `gated` queues and of the tasks in `skip`.

        If `lease` is given, each job gets its own lease of that many seconds, not the worker's.
        """
        session, self._retry_at = self._session, None
        if session.state == "unregistered":
            self.refresh()
        self._completer.catch_up()
        self._throttles.set_unavailable(set(gated), set(skip))
        if self._throttles.closed:
            self._throttles.open_limits(session.now())
        if session.state != "serving":
            return []
        free, capacity = capacity.slots, self._suspects.narrow(capacity)
        self._throttles.set_beside_suspect(bool(self._suspects.crowds))
        if self._suspects.waiting and (batches := self._suspects.start(session.clock())):
            return batches
        if self._suspects.crowds and self.paused and free:
            # Paused jobs already count as a suspect's neighbours, so let them go on to their end.
            self.set_paused([*self.paused][free:])
            return []
        if self._suspects.waiting:
            return []
        has_room = capacity.slots or (capacity.prefetching and capacity.prefetch_jobs)
        if not has_room or self._completer.full:
            if self._in_flight.runs:
                self._claimer.read_ahead()
            self._waking.claimed(won=False, has_room=False)
            return []
        batches = self._claimer.claim(capacity, lease)
        self._waking.claimed(won=bool(batches), has_room=len(batches) < capacity.slots)
        skip_until = session.clock() + SKIP_SECONDS if skip else math.inf
        self._retry_at = min(self._claimer.again_at, skip_until)
        if lease is None and not session.live:  # the lease expired while the store kept us waiting
            self.report(unstarted(*claim.key) for batch in batches for claim in batch.claims)
            return []
        batches, returned = self._suspects.screen(batches, session.clock())
        if self._suspects.waiting:
            self.report(returned)
            self._completer.catch_up()  # or a suspect's crash would count against those jobs too
            return self._suspects.start(session.clock())
        return batches

    def to_give_way(self, stepping: Collection[Key]) -> set[Key]:
        """With no slot free, say which of these jobs should pause before their next step."""
        return set() if self._suspects.crowds else self._claimer.to_give_way(stepping)

    def settle(self) -> Settled:
        """Write the outcomes of ended jobs. Return those the store accepted since the last call."""
        settled = self._completer.settle()
        if self._spec.limits:
            self._claimer.refund(settled.accepted)
        with suppress(StoreError):  # the next call tries again
            self._in_flight.write_marks(self._store.db)
        return settled

    def refresh(self) -> None:
        """Catch up with the store now, without relying on notifications or on other threads."""
        if not self._session.live:
            self._renew()
        while sweep(self._store):
            pass
        self._reconcile()
        self._poll()
        self._promote()

    def drained(self) -> bool:
        """Say whether no job is running in our queues, and none is ready that we could start."""
        # Running jobs are read first: one that ends between the two reads may release another.
        running = self._store.jobs.running_queues()
        self.refresh()
        if any(map(self._spec.takes_queue, running)):
            return False
        waiting = [*self._claimer.waiting(), *self._store.shares.waiting_groups()]
        return all(map(self._throttles.excluded, waiting))

    def close(self) -> None:
        self._waking.unsubscribe()
        self._completer.close()
        with suppress(StoreError):
            self._claimer.tenants.flush()
            self._statistics.save()
        with suppress(StoreError):
            self._session.end(self._throttles.take_spans())

    def _may_not_start(self, batch: ClaimBatch) -> bool:
        """Say whether a claimed job has since been cancelled or paused, or its gate has closed."""
        return batch.claims[0].key in self._stopped or self._throttles.excluded(batch.kind)

    def _renew(self) -> None:
        session = self._session
        oldest = next(iter(self._in_flight.jobs.values()), None)
        if session.renew(self._throttles.take_spans(), oldest.claimed_at if oldest else math.inf):
            # The store's clock has jumped, so the times when rate limits were to reopen are wrong.
            self._throttles.open_limits(math.inf)
            self._store.shares.reopen_all(None)
        # A new lease is taken only once the jobs that the last one covered have stopped.
        if not session.live and not (self._in_flight.jobs and self._spec.slots):
            if not self._store.workers.exists(session.worker):
                self._introduce()
            session.register()

    def _listen(self) -> None:
        if self.listener is None:
            self._completer.retry_now()
        notifications, changed = self._waking.read()
        if changed:
            self._polling, self._reconciling = Periodic(), Periodic()
        self._notified = bool(notifications)
        for notification in notifications:
            self._on_notify(notification)

    def _count_workers(self) -> None:
        self._waking.workers = self._store.workers.alike(self._session.worker)
        self._maintenance.share_with(self._waking.workers)

    def _on_notify(self, notification: Notification) -> None:
        self._claimer.on_notify(notification)
        if notification.due is not None:
            self._next_due = min(self._next_due, notification.due)
        if notification.resync:
            self._polling.hasten()
            self._reconciling.hasten()
            self._maintenance.wake()

    def _on_stored(self, accepted: ByBatch, notification: Notification) -> None:
        for batch, outcomes in accepted.items():
            self._statistics.record(batch.kind, outcomes, batch.waits(outcomes))
            self._maintenance.count_settled(len(outcomes))
        self._on_notify(notification)

    def _poll(self) -> None:
        """Query the store for waiting jobs, in case no notification announced them."""
        poll = self._store.claims.poll()
        self._claimer.on_poll(poll)
        self._waking.polled(poll)
        self._next_due = poll.due
        if poll.unadmitted:
            self._maintenance.wake()

    def _promote(self) -> None:
        if self._session.now() >= self._next_due:
            notification, self._next_due = self._store.maintenance.promote(), math.inf
            self._on_notify(notification)

    def _reconcile(self) -> Stops:
        """Reread pauses and job ownership from the store. Return the jobs that must stop."""
        spec = self._spec
        ours = {key: batch.keys(key) for key, batch in self._in_flight.jobs.items()}
        cancelled = self._store.workers.held(self._session.worker)
        # Release jobs whose claim reply was lost, or our lease renewals would hold them for ever.
        if strays := set(cancelled).difference(*ours.values(), self._completer.unsettled):
            self._on_notify(self._store.claims.settle([unstarted(*key) for key in strays])[1])
        self._throttles.set_paused(self._store.control.paused())
        self._throttles.open_limits(0.0, [(task, EVERYONE) for task in spec.limits])
        if spec.slots and spec.tasks:  # skip HTTP consumers (no slots): they take only some tasks
            kinds = [*self._claimer.waiting(), *self._claimer.tenants.groups.values()]
            for task in {kind.task for kind in kinds}.difference(spec.tasks, self._unknown):
                self._unknown.add(task)
                log.warning("jobs of %s are waiting for a worker that knows that task", task)
        # A batched call goes on while any of its jobs is wanted.
        stopping = (key for key in ours if all(cancelled.get(each, True) for each in ours[key]))
        return {key: "cancelled" if key in cancelled else "disowned" for key in stopping}

    def _exchange_statistics(self) -> None:
        self._claimer.tenants.flush()
        self._statistics.save()
        spacing = 1.0 if self._in_flight.jobs else self._waking.idle_spacing
        self._statistics.load(self._session.now(), fresh_for=EXCHANGE_SECONDS * (spacing - 1))


def _changes_plan(batch: ClaimBatch, outcomes: list[Outcome]) -> bool:
    """Say whether these outcomes affect what to claim next: a job is requeued, or far overran."""
    slow = 4 * (batch.predicted or 0.0) + TINY
    return any(each.retry_in is not None or run_seconds(each) > slow for each in outcomes)
