"""The same app, with its shortest tasks sent first: celery -A routed worker --concurrency 2"""

import os
import time

from celery import Celery

from sooner.integrations.celery import install

app = Celery("routed", broker=os.environ.get("BROKER_URL", "redis://localhost"))
app.conf.worker_prefetch_multiplier = 1
app.conf.task_queue_max_priority = 9  # for RabbitMQ, which takes it only on a new queue
app.conf.task_default_queue = "routed"
install(app, mode="routing", sizes={"routed.export": lambda rows: rows})


@app.task
def email(address: str) -> None:
    time.sleep(0.01)


@app.task
def export(rows: int) -> None:
    time.sleep(rows / 100_000)
