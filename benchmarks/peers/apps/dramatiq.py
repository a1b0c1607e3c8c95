"""Dramatiq, on Redis."""

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.harness.stamps import mark, nap
from benchmarks.peers.apps import SHOP_TASKS, URL

app = RedisBroker(url=URL)
dramatiq.set_broker(app)
enqueue = {"mark": dramatiq.actor(mark).send} | dict.fromkeys(SHOP_TASKS, dramatiq.actor(nap).send)


def unsettled() -> int:
    return app.client.hlen("dramatiq:default.msgs")
