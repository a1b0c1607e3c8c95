"""The worker's main loop: deadlines, signals and reaping.

The loop runs no job and never calls the store, so neither can make it late. Its clock is monotonic.
"""

import gc
import logging
import math
import os
import signal
import socket
import sys
from time import monotonic

from sooner.client.app import App
from sooner.core.records import WorkerSpec
from sooner.dispatch.services.scheduler import declared
from sooner.errors import InvalidInput
from sooner.support.waker import Waker
from sooner.worker import health, logs
from sooner.worker.child.channel import ChildSetup
from sooner.worker.config import WorkerConfig
from sooner.worker.dispatch_thread import DispatchThread
from sooner.worker.job_log import JobLog
from sooner.worker.loading import fingerprint, load_app, refuse_green_threads
from sooner.worker.os_process import reap_orphans
from sooner.worker.pool import ProcessPool

log = logging.getLogger("sooner")

SAVE_SECONDS = 4.0  # After the grace, jobs get this long to unwind and have their outcomes stored.
SIGN_OFF_SECONDS = 0.6  # With every outcome stored, a worker has this long to end its lease.
LAPSED_CHECK_SECONDS = 0.02  # While the lease has run out, look this often for jobs to kill.
ORPHAN_SECONDS = 0.5  # After a SIGCHLD, wait this long to look for orphans.


def run_worker(reference: str, config: WorkerConfig, url: str | None = None) -> None:
    """Run the app that `MODULE:APP` names until a signal, or until a burst is done."""
    app = load_app(reference, url)
    refuse_green_threads()
    logs.configure(config.log_format)
    if not app.tasks:
        raise InvalidInput(f"{reference} has no tasks: import the modules that define them in it")
    setup = ChildSetup(reference, url, sys.path, list(app.tasks), config.log_format)
    Supervisor(app, setup, config).run()


class Supervisor:
    def __init__(self, app: App, setup: ChildSetup, config: WorkerConfig) -> None:
        spec = WorkerSpec(
            name=f"{socket.gethostname()}:{os.getpid()}",
            queues=config.queues or None,
            tasks=tuple(sorted(app.tasks)),
            slots=config.all_slots,
            reserve=config.reserve,
            policy=config.settings.policy,
            limits=app.task_limits(),
            code=fingerprint(app.backend.codecs),
            batches=app.task_batches(),
            avoids=() if config.queues else tuple(sorted(app.dedicated_queues)),
            schedules=tuple(sorted(declared(app))),
        )
        self._config = config
        self._waker = Waker()
        self._job_log = JobLog(spec, as_json=config.log_format == "json")
        self._pool = ProcessPool(app, spec, setup, config, self._waker.wake)
        self._dispatch = DispatchThread(
            app, spec, config, self._pool, self._job_log, self._waker.wake
        )
        if config.health:
            health.serve(config.health, self._pool, self._dispatch, config.stuck_after)
        log.info("store: %s", app.store.location)
        log.info("tasks: %s", ", ".join(sorted(app.tasks)))
        self._signals = 0
        self._stop_at = self._exit_at = self._reap_at = math.inf
        self._zombies: set[int] = set()

    def run(self) -> None:
        signal.set_wakeup_fd(self._waker.writer.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_stop_signal)
        signal.signal(signal.SIGCHLD, self._on_child_exit)
        gc.freeze()  # Otherwise each collection would walk through all that the app has imported.
        self._dispatch.start()
        try:
            self._loop()
        finally:
            self._pool.close()
            if self._dispatch.unsaved:
                log.error("some outcomes did not reach the store, so those jobs will run again")
            self._job_log.stopped()
            logs.drain()
        if not self._dispatch.finished:
            os._exit(0)  # An orderly exit would wait for threads that are stuck in the store.

    def _loop(self) -> None:
        pool, dispatch = self._pool, self._dispatch
        ready: list[int] = []
        while True:
            if dispatch.error:
                raise dispatch.error
            now = monotonic()
            wake_at = self._enforce_lease(now)
            if now >= self._reap_at:
                self._zombies = reap_orphans(pool.pids, self._zombies)
                self._reap_at = now + ORPHAN_SECONDS if self._zombies else math.inf
            if self._signals or dispatch.drained:
                wake_at = min(wake_at, self._shut_down(now))
            changed, tick_at = pool.tick(ready)
            if changed:
                dispatch.wake()
            if now >= self._exit_at and (dispatch.unsaved or not pool.pids):
                return
            if dispatch.finished and not dispatch.error and not pool.pids:
                return
            ready = self._waker.poll(min(wake_at, tick_at), pool.events())

    def _enforce_lease(self, now: float) -> float:
        """If the lease has run out, kill the jobs before others take them. Return when to check."""
        if now < (until := self._dispatch.lease_until):
            # `until` is infinite while the worker is idle, but it may claim a job at any moment.
            return min(until, now + self._config.lease / 2)
        cause = "was stopped, as its worker could not renew its lease"
        if count := self._pool.abandon_jobs(cause):
            log.error("the lease has run out: stopped %d job(s), which will run again", count)
        return now + LAPSED_CHECK_SECONDS

    def _shut_down(self, now: float) -> float:
        """Do whatever is due in shutting down, and return when more will be."""
        if self._stop_at == math.inf:
            self._stop_at = now + self._config.grace
            self._dispatch.stop()
            if self._signals:
                message = "stopping: running jobs get %g s; signal again to hand them back now"
                log.info(message, self._config.grace)
        if self._signals > 1:
            self._stop_at = min(self._stop_at, now)
        self._pool.shut_down(self._stop_at)
        self._exit_at = min(self._exit_at, self._stop_at + SAVE_SECONDS)
        if self._signals and not self._dispatch.unsaved:
            self._exit_at = min(self._exit_at, now + SIGN_OFF_SECONDS)
        return min((at for at in (self._stop_at, self._exit_at) if at > now), default=math.inf)

    def _on_stop_signal(self, *_: object) -> None:
        self._signals += 1

    def _on_child_exit(self, *_: object) -> None:
        self._reap_at = min(self._reap_at, monotonic() + ORPHAN_SECONDS)
