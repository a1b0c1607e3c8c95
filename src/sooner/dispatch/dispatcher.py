"""Between the store and whoever runs jobs: child processes, a test, or consumers over HTTP.

A caller goes round `report`, `tick`, `claim` and `settle`, and then waits for `listener` or until
`wake_at`. One thread makes all the calls. After a StoreError it simply goes round again.
"""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from sooner.core.attempts import Key, Outcome, unstarted
from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE
from sooner.core.records import WorkerSpec
from sooner.dispatch import giving_way
from sooner.dispatch.claimer import Claimer
from sooner.dispatch.completer import Completer, Settled
from sooner.dispatch.in_flight import MAX_BYTES, ByBatch, ClaimBatch, InFlight
from sooner.dispatch.lease import Lease
from sooner.dispatch.periodic import Periodic
from sooner.dispatch.queue_cache import QueueCache
from sooner.dispatch.services.maintenance import Maintenance, sweep
from sooner.dispatch.statistics import Statistics, run_seconds
from sooner.dispatch.tenant_window import TenantWindow
from sooner.dispatch.throttles import Throttles
from sooner.errors import StoreError
from sooner.scheduling.planner import TINY, Capacity, Planner
from sooner.scheduling.policies import Settings, make_policy
from sooner.store import Store
from sooner.store.engines.notifications import Listener, Notification
from sooner.store.fleet.leases import LEASE
from sooner.store.flows.pauses import set_marks
from sooner.store.jobs.claims import ClaimRequest
from sooner.store.sharing.limits import Released

log = logging.getLogger("sooner")

POLL_SECONDS = 0.1  # for jobs enqueued in a caller's transaction, which sends no notification
SKIP_SECONDS = 0.1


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
        """Jobs of the tasks in `no_prefetch` are claimed only for free slots.

        With `wake`, `settle` need not wait for the store: `wake` is called when it has more to say.
        `introduce` is called when the store has no record of us: at the start, and after a restore.
        """
        self._store = store
        self._spec = spec
        self._no_prefetch = no_prefetch
        self._introduce = introduce
        self._clock = clock
        self._lease = Lease(store, self._spec, lease, clock)
        self._now = now = self._lease.now
        self._statistics = Statistics(store)
        self._statistics.load(now())
        self._policy = policy = make_policy(settings, self._statistics.estimator)
        planner = Planner(policy, self._statistics.estimator, self._max_prefetch)
        self._throttles: Throttles = Throttles(spec, lambda *s: self._cache.on_throttle(*s))
        self._cache = QueueCache(store, planner, spec.queues, self._throttles.throttled, now)
        self._tenants = TenantWindow(
            store.shares, spec.queues or (), policy, self._cache, self._throttles, now
        )
        self._claimer = Claimer(
            store, spec, self._cache, self._tenants, self._throttles, settings.lane_share, now
        )
        self._in_flight = InFlight(policy, self._statistics)
        self._completer = Completer(store, self._on_settled, wake)
        self._maintenance = maintenance or Maintenance(store, None)
        self._polling = Periodic(self._poll, math.inf)
        self._reconciling = Periodic(self._reconcile, self._lease.interval)
        self._sharing = Periodic(self._share_statistics, 1.0)
        self._renew_at = 0.0
        self._next_due = math.inf  # of a scheduled job
        self._has_room = False
        self._notified = False  # in the last tick
        self._settle_first = False
        self._stopping = False
        self._settled = Settled({}, 0)  # for `settle` to return
        self._cancelled: set[Key] = set()  # for `tick` to return
        self._last_cancelled: set[Key] = set()  # that it did return
        self._unknown: set[str] = set()  # tasks that the log has named
        self.disowned: set[Key] = set()  # those that `tick` returns because they are not ours
        self.listener: Listener | None = None

    def now(self) -> float:
        """On the store's clock. Any thread may ask."""
        return self._now()

    @property
    def wake_at(self) -> float:
        """On the monotonic clock."""
        if self._throttles.unrecorded and self._lease.valid:
            return 0.0
        times = [self._renew_at, self._reconciling.at, self._sharing.at, self._completer.wake_at]
        dates = [self._next_due]
        if not self._stopping:  # even with no room, so that no poll comes between two jobs
            times.append(self._polling.at)
        if self._has_room:
            times.append(self._claimer.wake_at)
            dates.append(self._throttles.next_lift)
        return min(*times, min(dates) - self._lease.offset)

    @property
    def lease_until(self) -> float:
        """When, on the monotonic clock, the jobs in flight must stop. Any thread may ask."""
        return self._lease.until if self._in_flight.jobs else math.inf

    @property
    def notifications_can_wait(self) -> bool:
        """Whether notifications are coming that it has no room to act on."""
        return self._notified and not self._has_room and self._store.db.many_writers

    @property
    def unsettled(self) -> bool:
        return self._completer.unsettled

    @property
    def paused(self) -> Collection[Key]:
        """A job that `claim` takes out of these has a slot again."""
        return self._in_flight.paused

    def set_paused(self, keys: Collection[Key]) -> None:
        """Say which jobs have lent their slots. Each waits at the head of its line."""
        self._in_flight.set_paused(keys, self._now())
        self._cache.set_paused(self._in_flight.paused.values())

    def report(self, outcomes: Iterable[Outcome], stored: Notification | None = None) -> None:
        """Free the slots of jobs that have ended. `settle` then records how.

        If the store has their outcomes already, `stored` is what that set in motion.
        """
        ended = self._in_flight.remove(outcomes, self._now())
        if stored is not None:
            self._learn(Settled(ended, 0), stored)
            return
        self._completer.add(ended)
        for batch, group in ended.items():
            frees = batch.linked or (
                self._throttles.limited and batch.kind.task in self._spec.limits
            )
            self._settle_first |= bool(frees) or any(_surprising(batch, each) for each in group)

    def tick(self, *, stopping: bool = False) -> set[Key]:
        """Do what is due. Return the jobs in flight that were cancelled, or are no longer ours."""
        self._has_room = False  # until a claim says otherwise
        try:
            if self._clock() >= self._renew_at or self._throttles.unrecorded:
                self._renew()
            if stopping and not self._stopping:
                self._store.workers.mark_stopping(self._lease.worker)
                self._stopping = True
            self._listen()
            self._reconciling.run_if_due()
            if self._cancelled <= self._last_cancelled:  # a new cancel must not wait for a write
                self._polling.run_if_due()
                self._promote()
                self._sharing.run_if_due()
        except StoreError:
            self._unsubscribe()
            raise
        cancelled, self._cancelled = self._cancelled, set()
        self._last_cancelled = cancelled or self._last_cancelled
        return cancelled

    def claim(
        self,
        capacity: Capacity,
        *,
        lease: float | None = None,
        gated: Collection[str] = (),
        skip: Collection[str] = (),
    ) -> list[ClaimBatch]:
        """Claim what goes next, in order, but not from `gated` queues nor the tasks in `skip`.

        With a `lease`, each job gets one of its own.
        """
        # Settling waits for the disk, so a freed slot is best filled first. But not if the
        # outcomes may change what goes next.
        if self._settle_first:
            self._completer.flush()
        self._completer.poll()  # a write that woke us may have freed a limit or a dependent
        now, spec = self._now(), self._spec
        self._throttles.set_gated(gated, now)
        self._throttles.lift(now)
        self._throttles.set_skipped(skip)
        if skip:
            self._polling.at = min(self._polling.at, self._clock() + SKIP_SECONDS)
        has_room = capacity.slots or (capacity.prefetching and capacity.prefetch_jobs)
        self._has_room = bool(has_room) and self._lease.valid and not self._completer.full
        if not self._has_room:
            if self._lease.valid and self._in_flight.runs:
                self._claimer.read_ahead(self._lease.worker)
            return []
        self._in_flight.age(self._clock(), now)
        background = math.inf
        if spec.reserve and spec.slots:
            background = spec.slots - spec.reserve - self._in_flight.background
        request = ClaimRequest(self._lease.worker, lease=lease, max_bytes=MAX_BYTES)
        won = self._claimer.claim(request, capacity, background, self._in_flight.runs.values())
        batches, claimed_at, offset = [], self._clock(), self._lease.offset
        for pick, claims in won:
            if pick.resumes:
                key = next(k for k, run in self._in_flight.paused.items() if run is pick.resumes)
                self._in_flight.resume(key, claimed_at + offset, pick.mark)
                continue
            predicted = pick.predicted if self._statistics.estimator.known(pick.kind) else None
            linked = any(claim.linked for claim in claims)
            mark = 0 if pick.tiny else pick.mark
            batch = ClaimBatch(
                pick.kind, claims, predicted, pick.tiny, claimed_at, offset, linked, mark
            )
            self._in_flight.add(batch)
            batches.append(batch)
        if lease is None and not self._lease.valid:  # it ran out while the store kept us waiting
            self.report(unstarted(c.seq, c.token) for batch in batches for c in batch.claims)
            return []
        return batches

    def to_give_way(self, stepping: Collection[Key]) -> set[Key]:
        """With no slot free, say which of these jobs should pause before their next step."""
        now, runs = self._now(), self._in_flight.runs
        if len(runs) + len(self.paused) >= giving_way.MAX_JOBS_PER_SLOT * (self._spec.slots or 0):
            return set()
        # A job whose lock the others are waiting for would otherwise take one step for each pause.
        stepping = {*stepping} - self._in_flight.overdue
        self._in_flight.age(self._clock(), now)
        self._policy.set_others(self._claimer.survey(self._lease.worker, runs.values()), now)
        estimator = self._statistics.estimator
        return giving_way.choose(stepping, runs, self._cache, self._policy, estimator, now)

    def settle(self) -> Settled:
        """Record the outcomes that were reported, and return what the store made of them."""
        self._settle_first = False
        self._completer.write()
        self._completer.retry()
        settled, self._settled = self._settled, Settled({}, 0)
        if self._spec.limits:
            self._refund(settled.accepted)
        if self._in_flight.marks:
            self._write_marks()
        return settled

    def refresh(self) -> None:
        """Catch up with the store now, without relying on notifications or on other threads."""
        if not self._lease.valid:
            self._register()
        while sweep(self._store):
            pass
        self._reconcile()
        self._poll()
        self._promote()

    def drained(self) -> bool:
        """Whether no job is running in our queues, and none is ready that we could ever start."""
        # Running jobs first: one that ends between the two reads may have released another.
        running = self._store.jobs.running_queues()
        self.refresh()
        if running.intersection(self._spec.queues or running):
            return False
        return all(map(self._throttles.closed, [*self._cache.waiting(), *self._tenants.waiting()]))

    def close(self) -> None:
        self._unsubscribe()
        self._completer.close()
        with suppress(StoreError):
            self._tenants.flush()
            self._statistics.save()
        with suppress(StoreError):
            self._lease.end(self._throttles.spans(self._now()))
            self._fleet_changed()

    def _max_prefetch(self, kind: Kind) -> float:
        if kind.task in self._no_prefetch or (self._spec.reserve > 0 and kind.priority < 0):
            return 0
        limits = self._spec.limits.get(kind.task, ())
        return min((limit.max_prefetch for limit in limits), default=math.inf)

    def _refund(self, ended: ByBatch) -> None:
        """A job that was released unstarted must not use up a rate, such as one start a day."""
        limits, now = self._spec.limits, self._clock()
        released = [
            Released(batch.kind, outcome.seq, now - batch.claimed_at)
            for batch, outcomes in ended.items()
            if any(limit.slow for limit in limits.get(batch.kind.task, ()))
            for outcome in outcomes
            if outcome.ending == "unstarted"
        ]
        if released:
            with suppress(StoreError):  # to try again might give it back twice
                self._tenants.flush()  # or it would close the shares that this opens
                self._on_notify(self._store.limits.refund(limits, released))

    def _write_marks(self) -> None:
        """Or other workers would count a paused job's slot twice, and overtake too often."""
        marks = self._in_flight.marks
        with suppress(StoreError):  # the next round tries again
            for key in set_marks(self._store.db, marks) | (marks.keys() - self._in_flight.jobs):
                del marks[key]

    def _register(self) -> None:
        """Take a new lease, once the jobs that the last one covered have stopped."""
        if not (self._in_flight.jobs and self._spec.slots):
            if not self._store.workers.exists(self._lease.worker):
                self._introduce()
            self._fleet_changed()
            self._lease.register()

    def _fleet_changed(self) -> None:
        """We are joining or have left, so a deploy may have changed limits or queues."""
        if not self._store.workers.any_like(self._spec):
            self._store.shares.reopen_all(self._spec.tasks)
            self._store.shares.level(self._spec.queues or ())

    def _renew(self) -> None:
        lease, offset = self._lease, self._lease.offset
        if lease.valid:
            lease.renew(self._throttles.spans(self._now()))
        if not lease.valid:
            self._register()
        if abs(lease.offset - offset) > lease.interval:
            self._throttles.lift_all(self._now())
            self._store.shares.reopen_all(None)
        self._renew_at = self._clock() + lease.interval * (1 if lease.valid else 0.1)
        if self._spec.slots:  # with none, each job has a lease of its own
            lease.keep_alive()

    def _listen(self) -> None:
        if self.listener is None:
            self.listener = self._store.db.listen("work")
            self._polling.at = self._reconciling.at = 0.0
            self._completer.retry(at_once=True)
        self._notified = False
        for notification in self.listener.read():
            self._notified = True
            self._on_notify(notification)
        seconds = min(self.listener.poll_seconds, self._lease.interval)
        self._polling.every = min(seconds, POLL_SECONDS if self._store.db.many_writers else seconds)
        busy = self._in_flight.jobs or self._spec.limits
        self._reconciling.every = seconds if busy else self._lease.interval

    def _unsubscribe(self) -> None:
        """The next tick subscribes again, and catches up on everything."""
        listener, self.listener = self.listener, None
        if listener:
            listener.close()

    def _on_notify(self, notification: Notification) -> None:
        self._cache.on_notify(notification.ready)
        self._tenants.on_notify(notification.ready)
        self._tenants.outdated |= notification.reopened
        if notification.due is not None:
            self._next_due = min(self._next_due, notification.due)
        if notification.freed:
            self._throttles.lift_freed(notification.freed, self._now())
        if notification.resync:
            self._throttles.lift_all(self._now())
            self._polling.hasten()
            self._reconciling.hasten()
            self._maintenance.wake()

    def _on_settled(self, settled: Settled, notification: Notification) -> None:
        self._learn(settled, notification)
        accepted, stale = self._settled
        for batch, outcomes in settled.accepted.items():
            accepted.setdefault(batch, []).extend(outcomes)
        self._settled = Settled(accepted, stale + settled.stale)

    def _learn(self, settled: Settled, notification: Notification) -> None:
        for batch, outcomes in settled.accepted.items():
            self._statistics.record(batch.kind, outcomes, batch.waits(outcomes))
            self._maintenance.count_settled(len(outcomes))
        self._on_notify(notification)

    def _poll(self) -> None:
        """Find the jobs that no notification has told of."""
        poll = self._store.claims.poll()
        self._cache.on_poll(poll.lines)
        self._tenants.outdated |= poll.tenants
        self._next_due = poll.due
        if poll.unadmitted:
            self._maintenance.wake()

    def _promote(self) -> None:
        if self._now() >= self._next_due:
            notification = self._store.maintenance.promote()
            self._next_due = math.inf
            self._on_notify(notification)

    def _reconcile(self) -> None:
        """Bring cancels, pauses and limits in line with the store."""
        stored = self._store.workers.held(self._lease.worker)
        ours = self._in_flight.jobs.keys()
        self._cancelled = {key for key in ours if stored.get(key, True)}
        self.disowned = self._cancelled - stored.keys()
        # A claim whose reply never reached us would be kept alive by our renewals for ever.
        if strays := stored.keys() - ours - self._completer.keys():
            self._on_notify(self._store.claims.settle([unstarted(*key) for key in strays])[1])
        self._throttles.set_paused(self._store.control.paused())
        self._throttles.lift_freed([(task, EVERYONE) for task in self._spec.limits], self._now())
        for task in {
            kind.task for kind in (*self._cache.waiting(), *self._tenants.groups)
        } - self._unknown:
            # A consumer over HTTP, which has no slots, asks for some tasks on purpose.
            if self._spec.slots and task not in (self._spec.tasks or [task]):
                self._unknown.add(task)
                log.warning("jobs of %s are waiting for a worker that knows that task", task)

    def _share_statistics(self) -> None:
        self._tenants.flush()
        self._statistics.save()
        self._statistics.load(self._now())


def _surprising(batch: ClaimBatch, outcome: Outcome) -> bool:
    """Whether the job goes back in line, or took so long that the next pick should know."""
    seconds = run_seconds(outcome)
    return outcome.retry_in is not None or seconds > 4 * (batch.predicted or 0.0) + TINY
