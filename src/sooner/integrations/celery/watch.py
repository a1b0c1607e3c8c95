"""What a Celery worker's main process does by the clock: stay on record, and cut its queues."""

import logging
import time
from contextlib import suppress
from typing import Any

from celery.worker import state

from sooner.integrations.celery import brokers
from sooner.integrations.celery.knowledge import ROUTING, SHADOW, Knowledge
from sooner.integrations.celery.settings import Settings
from sooner.integrations.celery.stamp import job_id, marked, storable
from sooner.store.recorded import GRACE, Recorded
from sooner.store.records import WorkerSpec
from sooner.store.sightings import Shift

log = logging.getLogger("sooner.celery")

LEASE = 15.0
RENEW_SECONDS = 2.0
CUT_SECONDS = 0.45  # just under a beat, so that a lone worker has every turn


class Watch:
    def __init__(self, consumer: Any, shift: Shift, settings: Settings) -> None:
        self._consumer = consumer
        self._shift = shift
        self._renewed_at = -LEASE
        self._sweep_at = 0.0
        self._slots = consumer.pool.num_processes
        conf, connection = consumer.app.conf, consumer.connection
        self._routing, where = settings.routing, settings.database.location
        log.info("Sooner: recording tasks in %s", where)
        self._barred: list[str] = []
        if settings.routing:
            queues = list(consumer.app.amqp.queues.consume_from.values())
            for queue, reason in brokers.obstacles(connection, queues, conf).items():
                log.warning("Sooner: queue %r is recorded but not routed: %s", queue, reason)
                self._barred.append(storable(queue))
            if warning := brokers.prefetch_warning(connection, consumer.prefetch_multiplier, conf):
                log.warning("Sooner: routing will gain less than it could: %s", warning)
            self._routing = len(self._barred) < len(queues)

    def __call__(self, recorded: Recorded, knowledge: Knowledge, *, last: bool) -> None:
        now = time.monotonic()
        if last or now - self._renewed_at >= RENEW_SECONDS:
            recorded.renew(self._shift, self._spec(), 0.0 if last else LEASE)
            if now - self._renewed_at >= LEASE:  # others may have been kept away too
                self._sweep_at = now + GRACE
            self._renewed_at = now
        if last:
            return
        recorded.store.maintenance.promote()
        if self._routing:
            knowledge.wanted = True
            if recorded.take_turn("cut", CUT_SECONDS):
                knowledge.post_cuts(recorded, self._barred)
        if now >= self._sweep_at:
            active = [job_id(request.request_dict) for request in list(state.requests.values())]
            recorded.end_unseen(self._shift, active)
            self._sweep_at = now + GRACE

    def _spec(self) -> WorkerSpec:
        """Queues can be added, and a pool can grow, while a worker runs."""
        consumer, app = self._consumer, self._consumer.app
        with suppress(AttributeError):  # a pool that has stopped has no size
            self._slots = consumer.pool.num_processes
        return WorkerSpec(
            self._shift.name,
            queues=tuple(map(storable, list(app.amqp.queues.consume_from))),
            tasks=tuple(map(marked, list(app.tasks))),
            slots=getattr(consumer.controller, "max_concurrency", 0) or self._slots,
            policy=ROUTING if self._routing else SHADOW,
        )
