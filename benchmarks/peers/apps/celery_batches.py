"""celery-batches on Redis, with results kept and late acks. As a program, it is the producer."""

import sys

from celery import Celery
from celery_batches import Batches, SimpleRequest

from benchmarks.harness import pacing, stamps
from benchmarks.peers.apps import URL

app = Celery(broker=URL, backend=URL)
app.conf.update(task_acks_late=True)


@app.task(name="empty", base=Batches, flush_every=100, flush_interval=0.05)
def empty(requests: list[SimpleRequest]) -> None:
    for request in requests:
        stamps.mark(request.args[0])
    for request in requests:
        app.backend.mark_as_done(request.id, request.args[0])


if __name__ == "__main__":
    count, rate = int(sys.argv[1]), float(sys.argv[2])
    sent = stamps.times[count:] if len(stamps.times) > count else [0.0] * count
    # Otherwise this process would subscribe to each result. The worker stores them all the same.
    pacing.send(lambda number: empty.apply_async((number,), ignore_result=True), sent, rate)
