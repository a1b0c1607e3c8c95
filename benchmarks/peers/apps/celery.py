"""Celery, on Redis."""

from celery import Celery
from redis import Redis

from benchmarks.harness.stamps import mark, nap
from benchmarks.peers.apps import SHOP_TASKS, URL

app = Celery(broker=URL)
app.conf.update(task_acks_late=True, task_ignore_result=True)
enqueue = {"mark": app.task(mark).delay} | dict.fromkeys(SHOP_TASKS, app.task(nap).delay)
redis = Redis.from_url(URL)


def unsettled() -> int:
    return redis.hlen("unacked")
