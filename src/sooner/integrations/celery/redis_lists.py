"""Keeps a producer from sending a message to a Redis list that no worker reads.

On Redis, a priority is a list named by the queue, `sep` and a step of `priority_steps`. Those
settings are often given only to workers. So each routing worker writes the lists that it reads
into the broker, and a producer lowers a message's priority only if its list is among them.
"""

import time
from collections.abc import Iterable

import msgspec
from kombu import Connection

from sooner.integrations.celery import brokers

KEY = "sooner.lists"  # This Redis hash maps each queue to a JSON array of its lists' suffixes.
RECHECK_SECONDS = 1.0


def suffix(connection: Connection, step: int) -> str:
    separator = connection.transport_options.get("sep", "\x06\x16")
    return f"{separator}{step}"


def announce(connection: Connection, queues: Iterable[str], unrouted: Iterable[str]) -> None:
    suffixes = msgspec.json.encode([suffix(connection, step) for step in brokers.steps(connection)])
    lists = dict.fromkeys(queues, suffixes) | dict.fromkeys(unrouted, b"[]")
    with connection.default_channel.conn_or_acquire() as client:
        for queue, value in lists.items():
            client.hset(KEY, queue, value)


class AnnouncedLists:
    """A producer's cache of what workers have announced."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[float, list[str]]] = {}

    def of(self, connection: Connection, queue: str) -> list[str]:
        read_at, suffixes = self._known.get(queue, (-RECHECK_SECONDS, []))
        if (now := time.monotonic()) - read_at >= RECHECK_SECONDS:
            self._known[queue] = (now, suffixes)  # A read that fails is not retried at once.
            with connection.default_channel.conn_or_acquire() as client:
                suffixes = msgspec.json.decode(client.hget(KEY, queue) or "[]", type=list[str])
            self._known[queue] = (now, suffixes)
        return suffixes
