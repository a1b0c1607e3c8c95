"""The thread that moves jobs between the store and the pool.

It waits for the store, so that the supervisor never has to. Its times are on the monotonic clock.
"""

import logging
import math
import threading
from collections.abc import Callable
from time import monotonic

from sooner.client.app import App
from sooner.client.remote import spec_of
from sooner.core.records import WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.services.learning import Learning
from sooner.dispatch.services.maintenance import Maintenance
from sooner.dispatch.services.scheduler import Scheduler
from sooner.dispatch.services.service import Service
from sooner.errors import ServerFull, StoreError, StoreFull, StoreLost, StoreUnavailable
from sooner.support.backoff import Backoff
from sooner.support.waker import Waker
from sooner.worker.config import WorkerConfig
from sooner.worker.job_log import JobLog
from sooner.worker.pool import ProcessPool

log = logging.getLogger("sooner")

WIDE_SECONDS = 10.0  # A worker that has had no job for this long keeps one pooled connection.
TICK_SECONDS = 1.0  # A stopping worker waits this long for a schedule's tick that is under way.
BURST_POLL_SECONDS = 0.1  # Under --burst, check this often whether any work is left.
LOOK_SECONDS = 0.05  # With no slot free, check this often whether a flow should give way.
# With no slot free, read notifications only this often. Otherwise each enqueue would wake every
# worker of a busy fleet.
BUSY_LISTEN_SECONDS = 0.1


class DispatchThread(threading.Thread):
    def __init__(
        self,
        app: App,
        spec: WorkerSpec,
        config: WorkerConfig,
        pool: ProcessPool,
        job_log: JobLog,
        wake_supervisor: Callable[[], None],
    ) -> None:
        super().__init__(name="sooner-dispatch", daemon=True)
        self._app = app
        self._config = config
        self._pool = pool
        self._job_log = job_log
        self._wake_supervisor = wake_supervisor
        self._waker = Waker()
        self.wake = self._waker.wake
        self._maintenance = maintenance = Maintenance(app.store, app.retention, config.lease)
        self._dispatcher = Dispatcher(
            app.store,
            spec,
            config.settings,
            no_prefetch={task.name for task in app.tasks.values() if task.config.killable},
            lease=config.lease,
            maintenance=maintenance,
            wake=self.wake,
            introduce=self._introduce,
        )
        self.cron = Scheduler(app)
        self._services: list[Service] = [maintenance, Learning(app)]
        # `FailureNotifier` and `Gate` are imported only if needed, since both load asyncio.
        if hooks := app.backend.hooks.on_failure:
            from sooner.dispatch.services.failure_notifier import FailureNotifier

            notifier = FailureNotifier(
                app.store, hooks, app.tasks, config.lease, lambda: self.drained
            )
            self._services.append(notifier)
        self._gates = []
        for queue in filter(spec.takes_queue, app.gates):
            for predicate in app.gates[queue]:
                from sooner.dispatch.services.gates import Gate

                self._gates.append(Gate(queue, predicate, self.wake))
        self._reconnect = Backoff(0.02, 1.0)
        self._last_error = ""
        self._burst_check_at = 0.0
        self._look_at = math.inf  # When to check next whether a flow should pause for other jobs.
        self._assigned = 0  # How many jobs the pool has been given, and has not yet reported.
        self._stop_asked = threading.Event()
        self.drained = False  # Under --burst, no work is left.
        self.looped_at = math.inf  # When an exchange with the store last began or ended.
        self.exchanged_at = -math.inf  # When such an exchange last succeeded.
        self.finished = False
        self.error: BaseException | None = None  # The supervisor raises what ended this thread.

    @property
    def stopping(self) -> bool:
        return self.drained or self._stop_asked.is_set()

    @property
    def lease_until(self) -> float:
        return self._dispatcher.lease_until

    @property
    def unsaved(self) -> bool:
        """Whether a job's outcome has yet to reach the store."""
        return bool(self._assigned or self._dispatcher.unsettled)

    def stop(self) -> None:
        """Claim no more, and finish once every outcome is in the store."""
        self._stop_asked.set()
        self.cron.close(0)
        self.wake()

    def run(self) -> None:
        try:
            for gate in self._gates:
                gate.start()
            while not self.stopping or self.unsaved:
                if self._pool.has_started and not self._reconnect.waiting:
                    self._try_exchange()
                if not self.stopping or self.unsaved:
                    self._wait()
            self.cron.close(TICK_SECONDS)
            self._dispatcher.close()
            for service in self._services:
                service.close()
        except BaseException as error:
            self.error = error
        finally:
            self.finished, self.looped_at = True, math.inf
            self._wake_supervisor()

    def _introduce(self) -> None:
        """Register our tasks, and have the store record failed jobs for our `on_failure` hooks."""
        app = self._app
        app.store.registry.save({name: spec_of(task) for name, task in app.tasks.items()})
        if app.backend.hooks.on_failure:
            app.store.notices.listen()

    def _try_exchange(self) -> None:
        """Report outcomes and claim jobs. If the store fails, log each new cause and back off."""
        self.looped_at = monotonic()
        try:
            self._exchange()
        except StoreLost:
            raise
        except StoreError as error:
            if isinstance(error, StoreFull) and not self._maintenance.ident:
                self._maintenance.start()  # No tick may succeed until pruning has made room.
            outage = isinstance(error, StoreUnavailable) and not isinstance(error, ServerFull)
            cause = "" if outage else str(error)
            if not self._reconnect.failures or cause != self._last_error:
                log.error("%s; outcomes will be kept until it is back", error)
            self._last_error = cause
            self._reconnect.failed()
            self.looped_at = monotonic()
        else:
            if self._reconnect.failures:
                log.info("the store is back")
            self._reconnect.reset()
            self.looped_at = self.exchanged_at = monotonic()

    def _exchange(self) -> None:
        dispatcher, pool = self._dispatcher, self._pool
        outcomes, capacity, unplaceable, paused = pool.offer()
        dispatcher.report(outcomes)
        dispatcher.set_paused(paused)
        if self._assigned:
            self._app.store.db.pool.widen(WIDE_SECONDS)
        self._assigned -= len(outcomes)
        batches = []
        try:
            if stops := dispatcher.tick(stopping=self.stopping):
                pool.cancel(stops)
            if not self.cron.ident:  # The worker has just registered, so its services may start.
                for service in (*self._services, self.cron):
                    if not service.ident:
                        service.start()
                self._job_log.started(self._config.processes)
            if not self.stopping:
                gated = {gate.queue for gate in self._gates if not gate.is_open()}
                batches = dispatcher.claim(capacity, gated=gated, skip=unplaceable)
            if resumed := paused.difference(dispatcher.paused):
                pool.resume(resumed)
            if batches:
                self._assigned += sum(len(batch.claims) for batch in batches)
                pool.assign(batches)
            if not self.stopping:
                self._ask_to_give_way(full=not capacity.slots, refilled=bool(batches or resumed))
        finally:
            self._job_log.record(dispatcher.settle())
        if self._config.burst and capacity.slots and not self.unsaved:
            self._check_burst()

    def _ask_to_give_way(self, *, full: bool, refilled: bool) -> None:
        """Choose which running flows should pause, so that waiting jobs can have their slots.

        `full`: no slot was free before the latest claim. `refilled`: jobs just started or resumed.
        """
        now = monotonic()
        if not (stepping := self._pool.stepping()) or not (full or refilled):
            self._look_at = math.inf
            self._pool.want_slots(set())
        elif now >= self._look_at or self._look_at == math.inf or not full:
            self._look_at = now + LOOK_SECONDS
            self._pool.want_slots(self._dispatcher.to_give_way(stepping) if full else set())

    def _check_burst(self) -> None:
        if (now := monotonic()) >= self._burst_check_at:
            self._burst_check_at = now + BURST_POLL_SECONDS
            answered = all(gate.is_open() is not None for gate in self._gates)
            if answered and self.cron.caught_up and self._dispatcher.drained():
                self.drained = True
                self._wake_supervisor()

    def _wait(self) -> None:
        if not self._pool.has_started:
            self._waker.wait(math.inf)
        elif self._reconnect.failures:
            self._waker.wait(self._reconnect.until)
        elif not self._pool.has_outcomes:
            until = self._dispatcher.wake_at
            if not self.stopping:
                until = min(until, self._dispatcher.claim_at, self._look_at)
            if self._config.burst and not self._assigned:
                until = min(until, monotonic() + BURST_POLL_SECONDS)
            if self._dispatcher.notifications_can_wait:
                self._waker.wait(min(until, monotonic() + BUSY_LISTEN_SECONDS))
            else:
                self._waker.wait(until, self._dispatcher.listener)
