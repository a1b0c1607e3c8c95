"""The periodic work of a Celery worker's main process: its lease, its cuts and its sweeps."""

import logging
import time
from contextlib import suppress
from typing import Any

from celery.worker import state

from sooner.core.records import WorkerSpec
from sooner.integrations.celery import brokers, maintenance, records, redis_lists
from sooner.integrations.celery.estimate_cache import ROUTING, SHADOW, EstimateCache
from sooner.integrations.celery.events import WorkerSession
from sooner.integrations.celery.options import InstallOptions
from sooner.integrations.celery.stamp import job_id, prefixed, storable
from sooner.store import Store

log = logging.getLogger("sooner.celery")

LEASE = 15.0
RENEW_SECONDS = 2.0
CUT_SECONDS = 0.45  # just under a beat, so that a lone worker has every turn


class Heartbeat:
    def __init__(self, consumer: Any, session: WorkerSession, settings: InstallOptions) -> None:
        self._consumer = consumer
        self._session = session
        self._renewed_at = -LEASE
        self._sweep_at = 0.0
        self._slots = _size(consumer.pool)
        conf, connection = consumer.app.conf, consumer.connection
        self._routing, where = settings.routing, settings.database.location
        log.info("Sooner: recording tasks in %s", where)
        self._barred: list[str] = []
        self._redis = None  # a connection of its own, since the consumer's is not thread-safe
        if settings.routing and connection.transport.driver_type == "redis":
            self._redis = consumer.app.connection_for_read()
        if settings.routing:
            queues = list(consumer.app.amqp.queues.consume_from.values())
            for queue in queues:
                if why := brokers.obstacle(connection, queue, conf):
                    log.warning("Sooner: queue %r is recorded but not routed: %s", queue.name, why)
                    self._barred.append(storable(queue.name))
            if warning := brokers.prefetch_warning(connection, consumer.prefetch_multiplier, conf):
                log.warning("Sooner: routing will gain less than it could: %s", warning)
            self._routing = len(self._barred) < len(queues)

    def beat(self, store: Store, estimates: EstimateCache, *, last: bool) -> None:
        now = time.monotonic()
        if last or now - self._renewed_at >= RENEW_SECONDS:
            records.renew(store.db, self._session, self._spec(), 0.0 if last else LEASE)
            if now - self._renewed_at >= LEASE:  # after an outage, let the others catch up
                self._sweep_at = now + maintenance.GRACE
            self._renewed_at = now
            if not last:
                self._announce_lists()
                while maintenance.expire(store.db) and time.monotonic() < now + RENEW_SECONDS:
                    pass
        if last:
            return
        store.maintenance.promote()
        if self._routing:
            estimates.wanted = True
            if maintenance.take_turn(store.db, "cut", CUT_SECONDS):
                estimates.save_cuts(store, self._barred)
        if now >= self._sweep_at:
            active = [job_id(request.request_dict) for request in list(state.requests.values())]
            maintenance.end_unseen_runs(store.db, self._session, active)
            self._sweep_at = now + maintenance.GRACE

    def _announce_lists(self) -> None:
        """Repeated, since queues can be added and Redis can restart empty."""
        if self._redis is not None:
            queues = map(storable, list(self._consumer.app.amqp.queues.consume_from))
            try:
                redis_lists.announce(self._redis, queues, self._barred)
            except Exception as error:  # Celery logs a broker's outage itself
                log.debug("Sooner: cannot tell producers which lists are read: %s", error)

    def _spec(self) -> WorkerSpec:
        """Queues can be added, and a pool can grow, while a worker runs."""
        consumer, app = self._consumer, self._consumer.app
        with suppress(AttributeError):  # a pool that has stopped has no size
            self._slots = _size(consumer.pool)
        return WorkerSpec(
            self._session.name,
            queues=tuple(map(storable, list(app.amqp.queues.consume_from))),
            tasks=tuple(map(prefixed, list(app.tasks))),
            slots=getattr(consumer.controller, "max_concurrency", 0) or self._slots,
            policy=ROUTING if self._routing else SHADOW,
        )


def _size(pool: Any) -> int:
    """In Celery 5.5, a gevent pool's `num_processes` counts only the greenlets that are busy."""
    return int(pool.limit if pool.is_green else pool.num_processes)
