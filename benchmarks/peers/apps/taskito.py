"""taskito, on SQLite."""

from functools import partial

from taskito import Queue

from benchmarks.harness.stamps import amark, mark
from benchmarks.peers.apps import URL

app = Queue(URL, workers=32, scheduler_batch_size=64, scheduler_poll_interval_ms=1)
tasks = {"mark": app.task()(mark), "amark": app.task()(amark)}
enqueue = {name: task.delay for name, task in tasks.items()}
enqueue_many = {name: partial(app.enqueue_many, task.name) for name, task in tasks.items()}


def unsettled() -> int:
    return app.stats()["running"]
