"""taskiq, on Redis streams."""

import uvloop
from redis import Redis
from taskiq_redis import RedisStreamBroker

from benchmarks.harness.stamps import amark, mark
from benchmarks.peers.apps import URL

# Without consumer_id, a worker skips the jobs that were enqueued before it started.
app = RedisStreamBroker(URL, consumer_id="0")
enqueue = aenqueue = {"mark": app.task(mark).kiq, "amark": app.task(amark).kiq}
connect, new_loop = app.startup, uvloop.new_event_loop
redis = Redis.from_url(URL)


def unsettled() -> int:
    return redis.xpending("taskiq", "taskiq")["pending"]
