"""The worker's main loop. It runs no job itself, so no job can keep it from renewing leases."""

import gc
import logging
import math
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress

from sooner.client.app import App
from sooner.dispatch.cron_scheduler import CronScheduler
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.maintenance import Chores
from sooner.errors import InvalidInput, StoreError, StoreUnavailable
from sooner.store.records import WorkerSpec
from sooner.worker import logs
from sooner.worker.channel import Setup
from sooner.worker.config import Config
from sooner.worker.gates import Gates
from sooner.worker.loading import load_app
from sooner.worker.pool import ProcessPool

log = logging.getLogger("sooner")

MAX_RECONNECT_SECONDS = 1.0
BURST_POLL_SECONDS = 0.1


def run_worker(reference: str, config: Config, url: str | None = None) -> None:
    """Run the app that `MODULE:APP` names until a signal, or until a burst is done."""
    app = load_app(reference, url)
    logs.configure(config.log_format)
    if not app.tasks:
        raise InvalidInput(f"{reference} has no tasks: import the modules that define them in it")
    setup = Setup(reference, url, sys.path, list(app.tasks), config.log_format)
    Supervisor(app, setup, config).run()


class Supervisor:
    def __init__(self, app: App, setup: Setup, config: Config) -> None:
        self._config = config
        self._store = app.store
        tasks = app.tasks.values()
        spec = WorkerSpec(
            name=f"{socket.gethostname()}:{os.getpid()}",
            queues=config.queues or None,
            tasks=tuple(sorted(app.tasks)),
            slots=config.all_slots,
            reserve=config.reserve,
            policy=config.settings.policy,
        )
        self._dispatcher = Dispatcher(
            self._store,
            spec,
            config.settings,
            limits={task.name: limit for task in tasks if (limit := task.config.limit)},
            one_by_one={task.name for task in tasks if task.config.timeout},
            lease=config.lease,
        )
        self._chores = Chores(self._dispatcher, app.retention)
        self._ticker = CronScheduler(app)
        self._crew = ProcessPool(app, setup, config, self._dispatcher.now)
        self._journal = logs.Journal(spec, as_json=config.log_format == "json")
        self._ear, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        gates = {q: each for q, each in app.gates.items() if q in (config.queues or app.gates)}
        self._gates = Gates(gates, self._ring)
        self._signals = 0
        self._stop_at = math.inf  # this and the next two are on the monotonic clock
        self._reconnect_at = 0.0
        self._burst_check_at = 0.0
        self._reconnect_pause = 0.0
        self._fault = ""

    def run(self) -> None:
        signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._signalled)
        gc.freeze()  # or each collection would walk through all that the app has imported
        self._journal.starting(self._store.location)
        try:
            while self._turn():
                self._wait()
        finally:
            for child in self._crew.children:
                child.kill()
            with suppress(StoreError):
                self._chores.leave()
            self._journal.stopped()

    def _turn(self) -> bool:
        """Do whatever there is to do, and return False when it is time to exit."""
        crew, dispatcher, now = self._crew, self._dispatcher, time.monotonic()
        if self._signals and self._stop_at == math.inf:
            self._stop_at = now + self._config.grace
            log.info("stopping: running jobs get %g s; signal again to hand them back now",
                     self._config.grace)  # fmt: skip
        out_of_time = self._signals > 1 or now >= self._stop_at
        if self._stop_at < math.inf:
            crew.dismiss(at_once=out_of_time)
        crew.tend()
        dispatcher.report(crew.outcomes)
        crew.outcomes.clear()
        if crew.has_started and (now >= self._reconnect_at or out_of_time):
            try:
                self._exchange()
            except StoreError as error:
                self._lose_store(error)
            else:
                if self._reconnect_pause:
                    log.info("the store is back")
                self._reconnect_pause = 0.0
        self._journal.tick()
        if self._stop_at == math.inf or crew.children or crew.outcomes:
            return True
        return bool(dispatcher.unsettled) and not out_of_time

    def _exchange(self) -> None:
        crew, dispatcher, chores = self._crew, self._dispatcher, self._chores
        if not dispatcher.id:
            dispatcher.renew()
            self._journal.started(self._config.processes)
        if dispatcher.settle_first:
            self._settle()
        dispatcher.begin_settling()
        try:
            chores.run()
            while chores.stops:
                crew.stop(chores.stops.pop(), "cancelled")
            idle = self._stop_at == math.inf and self._fill_slots()
        finally:
            self._settle()
        if idle and self._config.burst and self._burst_is_over():
            self._stop_at = time.monotonic() + self._config.grace

    def _settle(self) -> None:
        self._chores.settled(self._journal.record(*self._dispatcher.settle()))

    def _fill_slots(self) -> bool:
        """Return True if there were children to run jobs, and no job for them."""
        dispatcher = self._dispatcher
        self._ticker.run(dispatcher.now())
        dispatcher.holds.set_gated(self._gates.closed(), dispatcher.now())
        seating = self._crew.seating()
        if turns := dispatcher.claim(seating.room()):
            for task, until in self._crew.assign(seating, turns, dispatcher.offset).items():
                dispatcher.holds.limit(task, until, dispatcher.now())
        return bool(seating.hosts) and not turns

    def _burst_is_over(self) -> bool:
        """Jobs that are paused, gated or unknown here are not ready, as far as we are concerned."""
        dispatcher = self._dispatcher
        if dispatcher.ledger.held or time.monotonic() < self._burst_check_at:
            return False
        self._burst_check_at = time.monotonic() + BURST_POLL_SECONDS
        # Running jobs first: one that ends between the two looks may have released another.
        running = self._store.jobs.running_kinds()
        self._chores.look()
        if running & dispatcher.lookout.by_id.keys():
            return False
        return self._gates.answered and all(map(dispatcher.holds.bars, dispatcher.planner.fronts))

    def _lose_store(self, error: StoreError) -> None:
        fault = "" if isinstance(error, StoreUnavailable) else str(error)
        if not self._reconnect_pause or fault != self._fault:
            log.error(
                "%s; running jobs go on, and their outcomes will be kept until it is back", error
            )
        self._fault = fault
        self._chores.close()
        self._reconnect_pause = min(MAX_RECONNECT_SECONDS, 2 * self._reconnect_pause + 0.02)
        self._reconnect_at = time.monotonic() + self._reconnect_pause

    def _wait(self) -> None:
        poll = select.poll()
        poll.register(self._ear, select.POLLIN)
        if self._chores.listener:
            poll.register(self._chores.listener, select.POLLIN)
        children = {child.channel.socket.fileno(): child for child in self._crew.children}
        for fd, child in children.items():
            poll.register(fd, select.POLLIN | (select.POLLOUT if child.channel.unsent else 0))
        for fd, _ in poll.poll(max(0.0, self._wake_at() - time.monotonic()) * 1000):
            if fd in children:
                self._crew.hear(children[fd])
            elif fd == self._ear.fileno():
                self._ear.recv(4096)

    def _wake_at(self) -> float:
        dispatcher, crew = self._dispatcher, self._crew
        if crew.outcomes:
            return 0.0
        store = self._chores.wake_at
        if self._stop_at == math.inf:
            store = min(store, min(dispatcher.wake_at, self._ticker.next_tick) - dispatcher.offset)
            if self._config.burst and not dispatcher.ledger.held:
                store = min(store, time.monotonic() + BURST_POLL_SECONDS)
        elif not all(child.retiring for child in crew.children):
            return 0.0
        if self._reconnect_pause or not crew.has_started:
            store = self._reconnect_at or math.inf
        stop_at = self._stop_at if self._stop_at > time.monotonic() else math.inf
        return min(store, crew.wake_at - dispatcher.offset, stop_at)

    def _signalled(self, *_: object) -> None:
        self._signals += 1

    def _ring(self) -> None:
        with suppress(BlockingIOError):
            self._bell.send(b".")
