"""The producer's side: stamp each message, choose its priority, and note that it was sent."""

import re
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar
from weakref import WeakSet

from celery import Celery
from celery.app.amqp import AMQP
from celery.exceptions import SoftTimeLimitExceeded
from celery.utils.imports import symbol_by_name
from kombu import Connection, Queue
from kombu.transport.virtual.exchange import TopicExchange

from sooner.core import checks
from sooner.integrations.celery import brokers
from sooner.integrations.celery.sidecar import Sidecar
from sooner.integrations.celery.stamp import HEADER, Stamp, storable

T = TypeVar("T")

Options = dict[str, Any]
Hints = Mapping[str, Callable[..., object]]  # By task name, a function of the task's arguments.

RECHECK_SECONDS = 1.0
_TOPICS = TopicExchange(channel=None)
# For quorum queues, Celery delays a message in the broker, and puts the delay's bits in its key.
_DELAY_BITS = re.compile(r"^(?:(?:[01]\.){28})+")


class _AMQPFactory:
    """Replaces an app's AMQP class, and passes each instance to `then`."""

    def __init__(self, original: object, then: Callable[[AMQP], None]) -> None:
        self._original = original
        self._then = then

    def __call__(self, app: Celery) -> AMQP:
        amqp = symbol_by_name(self._original)(app=app)
        self._then(amqp)
        return amqp

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the original AMQP class, since a spawned process wraps its own app again."""
        return symbol_by_name, (self._original,)


class Publisher:
    def __init__(self, sidecar: Sidecar, routing: bool, sizes: Hints, labels: Hints) -> None:
        self.routing = routing
        self._sidecar, self._sizes, self._labels = sidecar, sizes, labels
        # By Redis queue, when to ask again which lists its workers read, and the last answer.
        self._lists: dict[str, tuple[float, list[str]]] = {}
        self._attached: WeakSet[Celery] = WeakSet()

    def attach(self, app: Celery) -> None:
        if app in self._attached:
            return
        self._attached.add(app)
        if "amqp" in vars(app):
            self._wrap(app.amqp)
        else:  # If `app.amqp` were made now, it would miss queues that are configured later.
            app.amqp_cls = _AMQPFactory(app.amqp_cls, self._wrap)

    def _wrap(self, amqp: AMQP) -> None:
        """Wrap the app's sender: Celery's publish signals name neither the app nor the broker."""
        # Making the sender reads the configuration, which may not be loaded yet.
        app, sender = amqp.app, cache(amqp._create_task_sender)

        def send_task_message(producer: Any, name: str, message: Any, **options: Any) -> Any:
            stamp = self._safely("add a header", self._stamp, app, producer, name, message, options)
            sent = sender()(producer, name, message, **options)
            if stamp:
                self._safely("record a message", self._sidecar.note, stamp, name, message.headers)
            return sent

        amqp.send_task_message = send_task_message

    def _safely(self, what: str, call: Callable[..., T], *arguments: object) -> T | None:
        try:
            return call(*arguments)
        except SoftTimeLimitExceeded:  # This belongs to the Celery task that is publishing.
            raise
        except Exception:
            self._sidecar.warn_once(what, f"cannot {what}; its task is sent anyway", trace=True)
            return None

    def _stamp(
        self, app: Celery, producer: Any, name: str, message: Any, options: Options
    ) -> Stamp | None:
        """Add Sooner's header to `options`. With routing on, set the message's priority too."""
        if "id" not in message.headers:  # This is protocol 1, whose workers read no headers.
            return None
        given = options.get("headers") or {}
        before = Stamp.of(given)  # A retry is sent with the headers of the attempt before it.
        queue = find_queue(app, options)
        key = _DELAY_BITS.sub("", str(options.get("routing_key")))
        stamp = Stamp.new(message.headers, queue.name if queue else key)
        if before:  # The store orders attempts by these times, so they must rise on any clock.
            stamp.sent_at = max(stamp.sent_at, before.ready_at + 0.001)
            stamp.ready_at = max(stamp.ready_at, stamp.sent_at)
        self._add_hints(stamp, name, *message.body[:2])
        stamp.given, source = int(options.get("priority") or 0), before or _parent(app)
        if options.get("priority") is not None:
            # A priority that Sooner set on an earlier attempt or a parent task is not the user's.
            stamp.asked = source.asked if source and stamp.given == source.given else stamp.given
        stamp.lane = brokers.lane(producer.connection, queue, stamp.asked)
        levels = self._levels(producer.connection, queue, stamp) if self.routing else None
        if levels:
            stamp.predicted = self._sidecar.router.favour(stamp.kind(name), time.monotonic())
            stamp.given = levels.favoured if stamp.predicted else levels.ordinary
        options["headers"] = {**given, HEADER: stamp.text()}
        if levels:
            options["priority"] = stamp.given
        return stamp

    def _levels(
        self, connection: Connection, queue: Queue | None, stamp: Stamp
    ) -> brokers.Levels | None:
        """Return the high and normal broker priorities, or None to leave the priority alone."""
        if stamp.asked is not None:
            if warning := brokers.ceiling_warning(connection, queue, stamp.asked):
                self._sidecar.warn_once(f"ceiling {stamp.queue}", warning)
            return None
        levels = brokers.levels(connection, queue)
        if levels is None or connection.transport.driver_type != "redis":
            return levels
        ask_at, read = self._lists.get(stamp.queue, (0.0, []))
        if (now := time.monotonic()) >= ask_at:
            what = "ask Redis which lists the workers read"
            answer = self._safely(what, brokers.announced_lists, connection, storable(stamp.queue))
            read = answer or []
            self._lists[stamp.queue] = now + RECHECK_SECONDS, read
        if brokers.list_suffix(connection, levels.ordinary) in read:
            return levels
        if read:
            self._sidecar.warn_once(
                f"lists {stamp.queue}",
                f"queue {stamp.queue!r} is not routed, since its workers have another `sep` or"
                " `priority_steps` in broker_transport_options: give producers the same",
            )
        return None

    def _add_hints(self, stamp: Stamp, name: str, args: Any, kwargs: Any) -> None:
        if size := self._sizes.get(name):
            what = f"get a size for {name}"
            stamp.size = self._safely(what, lambda: checks.size(size(*args, **kwargs)))
        if label := self._labels.get(name):
            what = f"get a label for {name}"
            stamp.label = self._safely(what, lambda: storable(str(label(*args, **kwargs)))) or ""


def find_queue(app: Celery, address: Mapping[str, Any]) -> Queue | None:
    """Find where a message goes, from its sender's options or its delivery info."""
    exchange, key, named = (address.get(part) for part in ("exchange", "routing_key", "queue"))
    queues = app.amqp.queues
    delayed = bool(key and _DELAY_BITS.match(key))
    if delayed:  # A delayed message goes to a delay exchange, so only its key names the queue.
        key = _DELAY_BITS.sub("", str(key))
    if named and not (exchange and key):
        return queues[named] if isinstance(named, str) else named
    if not exchange:
        return queues.get(key)
    wanted = None if delayed else getattr(exchange, "name", exchange)
    for queue in list(queues.values()):
        bindings = (binding for binding in (queue, *queue.bindings) if binding.exchange)
        if any(_binds(binding, wanted, key) for binding in bindings):
            return queue
    return None


def _binds(binding: Any, exchange: str | None, key: str | None) -> bool:
    if exchange not in (None, binding.exchange.name):
        return False
    if binding.exchange.type == "topic":
        return bool(re.match(_TOPICS.key_to_pattern(binding.routing_key), key or ""))
    return bool((exchange and binding.exchange.type == "fanout") or binding.routing_key == key)


def _parent(app: Celery) -> Stamp | None:
    """Return Sooner's header of the running task, if the tasks it sends inherit its priority."""
    parent = app.current_worker_task
    if parent is None or not app.conf.task_inherit_parent_priority:
        return None
    return Stamp.of(vars(parent.request))
