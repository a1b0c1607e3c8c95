"""The worker's side: turn Celery's signals into events. Celery logs what a receiver raises."""

import time
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from celery import Celery, current_app, signals, states
from celery.exceptions import Reject, Retry, TimeLimitExceeded, WorkerLostError

from sooner.core.attempts import EXPIRED, Ending, Failure
from sooner.integrations.celery import brokers
from sooner.integrations.celery.heartbeat import Heartbeat
from sooner.integrations.celery.publishing import Publisher, find_queue
from sooner.integrations.celery.sidecar import Sidecar, log
from sooner.integrations.celery.stamp import HEADER, Headers, Stamp
from sooner.store.celery.events import DeliveryEnding, TaskDelivery
from sooner.store.fleet.workers import new_id

installed: WeakSet[Celery] = WeakSet()

_REVOKED = Failure("Revoked", "a caller revoked it").to_json()
_UNKNOWN = Failure("NotRegistered", "a worker that does not know its task discarded it").to_json()
_UNSTAMPED = (
    "a task came from a producer that has not called install(). The wait of such a task counts"
    " only from when a worker receives it"
)


class SignalHandlers:
    """Signals are shared by all of a process's apps, so each handler checks which app sent it."""

    def __init__(self, app: Celery, sidecar: Sidecar, publisher: Publisher) -> None:
        self._app, self._sidecar, self._publisher = app, sidecar, publisher
        self._worker: int | None = None  # It is set in the main process of a worker of this app.
        self._received: WeakValueDictionary[str, Any] = WeakValueDictionary()

    def connect(self) -> None:
        for signal, receiver in (
            (signals.worker_ready, self._worker_ready),
            (signals.worker_process_init, self._child_ready),
            (signals.worker_process_shutdown, lambda **_: self._sidecar.stop()),
            (signals.task_received, self._receive),
            (signals.task_prerun, self._start),
            (signals.task_postrun, self._finish),
            (signals.task_failure, self._killed),
            (signals.task_revoked, self._revoke),
            (signals.task_unknown, self._discard),
        ):
            signal.connect(receiver, weak=False, dispatch_uid=f"sooner-{id(self)}")
        installed.add(self._app)

    def _owns(self, app: Celery) -> bool:
        """Whether `app` is this app, or the copy of it that a spawned child runs on."""
        return app == self._app or (app.main == self._app.main and app not in installed)

    def _worker_id(self) -> int:
        self._worker = self._worker or new_id()
        return self._worker

    def _worker_ready(self, sender: Any, **_: object) -> None:
        if sender.app is self._app:
            log.info("Sooner: recording tasks in %s", self._sidecar.database.location)
            heartbeat = Heartbeat(sender, self._worker_id(), self._publisher.routing)
            self._sidecar.heartbeat = heartbeat.beat
            self._sidecar.start()

    def _child_ready(self, **_: object) -> None:
        if self._owns(app := current_app._get_current_object()):
            self._publisher.attach(app)

    def _receive(self, sender: Any, request: Any, **_: object) -> None:
        """Put this worker's id in the message's Sooner header, for the child that runs the task."""
        if sender.app is not self._app:
            return
        headers = request.request_dict
        if (stamp := Stamp.of(headers)) is None:
            self._sidecar.warn_once("unstamped", _UNSTAMPED)
            queue = find_queue(self._app, request.delivery_info)
            stamp = Stamp.new(headers, queue.name if queue else "")
            stamp.given = int(request.delivery_info["priority"] or 0)
            stamp.asked = stamp.given or None
            stamp.lane = brokers.lane(sender.connection, queue, stamp.asked)
            self._sidecar.note(stamp, request.name, headers)
        stamp.worker = self._worker_id()
        headers[HEADER] = stamp.text()
        self._received[request.id] = request

    def _start(self, task: Any, **_: object) -> None:
        request = task.request
        stamp = Stamp.of(vars(request))
        if stamp and stamp.worker and not request.is_eager and self._owns(task.app):
            run = TaskDelivery(stamp.ready_at, max(time.time(), stamp.ready_at), None, stamp.worker)
            request.sooner_run = (id(self), stamp, run.started_at, time.monotonic())
            self._sidecar.note(stamp, task.name, vars(request), run)

    def _finish(self, task: Any, state: str | None, retval: object, **_: object) -> None:
        owner, stamp, start, began = task.request.get("sooner_run", (None,) * 4)
        if owner == id(self) and state:  # A killed task has no state; its parent records the end.
            end, (ending, error) = start + time.monotonic() - began, _ending(state, retval)
            run = TaskDelivery(stamp.ready_at, start, end, stamp.worker, ending, self._json(error))
            self._sidecar.note(stamp, task.name, vars(task.request), run)

    def _killed(self, task_id: str, exception: BaseException, **_: object) -> None:
        """Record a run whose child was killed, which only the main process can report."""
        request = self._received.get(task_id)
        if request and isinstance(exception, TimeLimitExceeded | WorkerLostError):
            ending: Ending = "timeout" if isinstance(exception, TimeLimitExceeded) else "crashed"
            self._end(request.name, request.request_dict, ending, self._json(exception))

    def _revoke(self, sender: Any, request: Any, expired: bool, **_: object) -> None:
        if self._worker and self._owns(sender.app):
            ending: DeliveryEnding = "expired" if expired else "cancelled"
            self._end(sender.name, vars(request), ending, EXPIRED if expired else _REVOKED)

    def _discard(self, sender: Any, message: Any, name: str, **_: object) -> None:
        if sender.app is self._app:
            self._end(name, message.headers or {}, "failed", _UNKNOWN)

    def _end(self, task: str, headers: Headers, ending: DeliveryEnding, error: str | None) -> None:
        """From the main process, record that a task ended, and when it started if it did."""
        if stamp := Stamp.of(headers):
            request = self._received.get(headers["id"])
            same = request and request.request_dict[HEADER] == headers[HEADER]
            began = request.time_start if request and same else None
            start, worker = (max(began, stamp.ready_at), stamp.worker) if began else (None, None)
            end = max(time.time(), start or stamp.sent_at)
            run = TaskDelivery(stamp.ready_at, start, end, worker, ending, error)
            self._sidecar.note(stamp, task, headers, run)

    def _json(self, error: object) -> str | None:
        if not isinstance(error, BaseException):
            return None
        failure = Failure.of(error)
        return (failure if self._sidecar.keep_arguments else Failure(failure.type, "")).to_json()


def _ending(state: str, outcome: object) -> tuple[Ending, object]:
    if state in (states.SUCCESS, states.IGNORED):
        return "succeeded", None
    if isinstance(outcome, Retry):
        return ("failed", outcome.exc) if outcome.exc else ("deferred", None)
    if isinstance(outcome, Reject) and outcome.requeue:
        return "interrupted", outcome
    return "failed", outcome
