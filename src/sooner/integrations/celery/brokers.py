"""What a priority means to each broker, and which settings keep it from meaning anything.

On Redis, a priority is a list named by the queue, `sep` and a step of `priority_steps`. Those
settings are often given only to workers. So each routing worker writes the lists that it reads
into the broker, and a producer lowers a message's priority only if its list is among them.
"""

from bisect import bisect
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from kombu import Connection, Queue

REDIS_STEPS = (0, 3, 6, 9)
LISTS_KEY = "sooner.lists"  # This Redis hash maps each queue to a JSON array of list suffixes.


class Levels(NamedTuple):
    """The two priorities that routing chooses between. One of them is the broker's default."""

    favoured: int
    ordinary: int


def levels(connection: Connection, queue: Queue | None) -> Levels | None:
    """Return the broker priorities for short and for other tasks, or None if it cannot use any."""
    if _why_unordered(connection, queue):
        return None
    if connection.transport.driver_type == "amqp":
        return Levels(favoured=1, ordinary=0)
    return Levels(favoured=0, ordinary=steps(connection)[1])  # On Redis, 0 is the highest.


def lane(connection: Connection, queue: Queue | None, priority: int | None) -> int:
    """Convert a broker priority to Sooner's scale, where higher goes first and the default is 0."""
    if not priority or priority < 0:
        return 0
    match connection.transport.driver_type:
        case "amqp":
            return min(priority, _max_priority(queue), 255)
        case "redis":
            found = steps(connection)
            return -found[bisect(found, min(priority, 9)) - 1]
    return 0


def ceiling_warning(connection: Connection, queue: Queue | None, priority: int) -> str | None:
    """Return a warning if RabbitMQ will lower this priority to the queue's maximum."""
    ceiling = _max_priority(queue) if connection.transport.driver_type == "amqp" else 0
    if queue is None or not 0 < ceiling < priority:
        return None
    return (
        f"queue {queue.name!r} has x-max-priority {ceiling}, so RabbitMQ takes priority {priority}"
        f" as {ceiling}: set task_queue_max_priority to at least {priority}, on a new queue"
    )


def prefetch_warning(connection: Connection, multiplier: int, conf: Any) -> str | None:
    disabled = connection.transport.driver_type == "redis" and conf.get("worker_disable_prefetch")
    if multiplier == 1 or disabled:
        return None
    return (
        f"worker_prefetch_multiplier is {multiplier}, and a message that a worker has prefetched"
        " cannot be overtaken: set it to 1"
    )


def obstacle(connection: Connection, queue: Queue, conf: Any) -> str | None:
    """Return why Sooner must not set priorities on this queue's messages, or None if it may."""
    if conf.task_protocol != 2:
        return "routing needs task_protocol = 2"
    if conf.task_default_priority is not None:
        return "task_default_priority gives every task a priority, which is left alone: unset it"
    return _why_unordered(connection, queue)


def _why_unordered(connection: Connection, queue: Queue | None) -> str | None:
    """Say why the broker cannot be asked to order this queue by priority, if it cannot."""
    match connection.transport.driver_type:
        case "redis":
            strategy = connection.transport_options.get("queue_order_strategy")
            if strategy not in (None, "round_robin"):
                return (
                    "priorities would override queue_order_strategy:"
                    " unset it, and give a queue that must go first a worker of its own"
                )
            first, *others = steps(connection)
            if first != 0 or not others or others[0] > 9:
                return "priority_steps must start with 0 and another step up to 9"
        case "amqp":
            if queue is not None and _is_quorum(queue):
                return "routing needs a classic queue, and this is a quorum queue"
            if not _max_priority(queue):
                return (
                    "it has no x-max-priority, and RabbitMQ cannot add one to a queue that exists:"
                    " set task_queue_max_priority = 9, and give the queue a new name"
                )
        case driver:
            return f"routing needs RabbitMQ or Redis, and the broker is {driver}"
    return None


def steps(connection: Connection) -> list[int]:
    return list(connection.transport_options.get("priority_steps") or REDIS_STEPS)


def list_suffix(connection: Connection, step: int) -> str:
    separator = connection.transport_options.get("sep", "\x06\x16")
    return f"{separator}{step}"


def announce_lists(connection: Connection, queues: Iterable[str], unrouted: list[str]) -> None:
    """Tell producers which Redis priority lists this worker reads: none for `unrouted` queues."""
    suffixes = msgspec.json.encode([list_suffix(connection, step) for step in steps(connection)])
    with connection.default_channel.conn_or_acquire() as client:
        for queue in queues:
            client.hset(LISTS_KEY, queue, "[]" if queue in unrouted else suffixes)


def announced_lists(connection: Connection, queue: str) -> list[str]:
    with connection.default_channel.conn_or_acquire() as client:
        return msgspec.json.decode(client.hget(LISTS_KEY, queue) or "[]", type=list[str])


def _is_quorum(queue: Queue) -> bool:
    return bool((queue.queue_arguments or {}).get("x-queue-type") == "quorum")


def _max_priority(queue: Queue | None) -> int:
    if queue is None or _is_quorum(queue):
        return 0
    return int(queue.max_priority or (queue.queue_arguments or {}).get("x-max-priority") or 0)
