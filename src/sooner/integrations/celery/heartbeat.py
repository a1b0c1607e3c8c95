"""A Celery worker's periodic work: renew its lease, choose what to prioritize, end lost jobs."""

import time
from collections import Counter
from contextlib import suppress
from typing import Any

import msgspec
from celery.worker import state

from sooner.core.records import WorkerSpec
from sooner.integrations.celery import brokers
from sooner.integrations.celery.routing import choose
from sooner.integrations.celery.sidecar import log
from sooner.integrations.celery.stamp import job_id, prefixed, storable
from sooner.scheduling.estimator import Estimator
from sooner.store import Store
from sooner.store.celery import traffic, upkeep
from sooner.store.celery.events import CELERY, PREFIX
from sooner.store.fleet.workers import ExternalWorker

# A worker registers one of these as its policy.
SHADOW, ROUTING = f"{PREFIX}shadow", f"{PREFIX}routing"
LEASE = 15.0
RENEW_SECONDS = 2.0
CHOICE_SECONDS = 0.45  # Just under the sidecar's BEAT, so that the choice is remade on each beat.


class Heartbeat:
    def __init__(self, consumer: Any, worker: int, routing: bool) -> None:
        self._consumer = consumer
        self._worker = ExternalWorker(CELERY, worker, started_at=time.time())
        self._registered: WorkerSpec | None = None
        self._renewed_at = -LEASE
        self._sweep_at = self._loaded_at = 0.0
        self._estimator = Estimator()
        self._slots = _size(consumer.pool)
        self._routing = routing
        self._unrouted: list[str] = []
        self._redis = None
        if routing:
            self._check_queues()
            if consumer.connection.transport.driver_type == "redis":
                # Sooner reads Redis on a thread of its own, so it cannot share Celery's connection.
                self._redis = consumer.app.connection_for_read()

    def _check_queues(self) -> None:
        """Warn of settings that defeat message priorities, and note queues that cannot use them."""
        consumer = self._consumer
        conf, connection = consumer.app.conf, consumer.connection
        queues = list(consumer.app.amqp.queues.consume_from.values())
        for queue in queues:
            if why := brokers.obstacle(connection, queue, conf):
                log.warning("Sooner: queue %r is recorded but not routed: %s", queue.name, why)
                self._unrouted.append(storable(queue.name))
        if warning := brokers.prefetch_warning(connection, consumer.prefetch_multiplier, conf):
            log.warning("Sooner: routing will gain less than it could: %s", warning)
        self._routing = len(self._unrouted) < len(queues)

    def beat(self, store: Store, last: bool) -> None:
        if last:
            self._renew(store, lease=0.0)
            return
        now = time.monotonic()
        if now - self._renewed_at >= RENEW_SECONDS:
            spec = self._renew(store, LEASE)
            if now - self._renewed_at >= LEASE:
                # After an outage, the other workers get time to renew before they count as dead.
                self._sweep_at = now + upkeep.GRACE
            self._renewed_at = now
            if self._redis is not None:  # Redis may have restarted empty, so this is repeated.
                try:
                    brokers.announce_lists(self._redis, spec.queues or (), self._unrouted)
                except Exception as error:  # Celery logs a broker's outage itself.
                    log.debug("Sooner: cannot tell producers which lists are read: %s", error)
            while upkeep.expire(store.db) and time.monotonic() < now + RENEW_SECONDS:
                pass
        store.maintenance.promote()
        if self._routing and traffic.take_turn(store.db, "choose", CHOICE_SECONDS):
            self._choose(store)
        if now >= self._sweep_at:
            active = [job_id(request.request_dict) for request in list(state.requests.values())]
            upkeep.end_unseen_runs(store.db, self._worker.id, active)
            self._sweep_at = now + upkeep.GRACE

    def _choose(self, store: Store) -> None:
        """Store which short tasks producers are to prioritize, in queues whose workers opted in."""
        recent = traffic.read_traffic(store.db)
        # Reload from a second before the last load, in case an estimate was committed late.
        for kind, history in store.estimates.load(self._loaded_at - 1).items():
            self._estimator.load(kind, history)
        self._loaded_at = recent.now
        slots, unrouted = Counter[str](), set(self._unrouted)
        for spec in (worker.spec for worker in store.workers.live()):
            if spec.policy == ROUTING:
                slots.update(dict.fromkeys(spec.queues or (), spec.slots or 0))
            elif spec.policy == SHADOW:
                unrouted.update(spec.queues or ())
        favoured = []
        for queue in slots.keys() - unrouted:
            favoured += choose(recent, queue, slots[queue], self._estimator.predicted)
        traffic.save(store.db, "favoured", msgspec.json.encode(favoured).decode())

    def _renew(self, store: Store, lease: float) -> WorkerSpec:
        """Renew the lease, or register again if the worker's queues or its pool have changed."""
        consumer, app = self._consumer, self._consumer.app
        with suppress(AttributeError):  # A pool that has stopped has no size.
            self._slots = _size(consumer.pool)
        spec = WorkerSpec(
            storable(consumer.hostname),
            queues=tuple(map(storable, list(app.amqp.queues.consume_from))),
            tasks=tuple(map(prefixed, list(app.tasks))),
            slots=getattr(consumer.controller, "max_concurrency", 0) or self._slots,
            policy=ROUTING if self._routing else SHADOW,
        )
        if spec != self._registered or store.workers.renew(self._worker.id, lease) is None:
            store.workers.register(spec, lease, self._worker)
            self._registered = spec
        return spec


def _size(pool: Any) -> int:
    """Return a pool's slots. In Celery 5.5, gevent's `num_processes` counts only the busy ones."""
    return int(pool.limit if pool.is_green else pool.num_processes)
