"""A Celery app whose traffic Sooner records: celery -A shadow worker --concurrency 2"""

import os
import time

from celery import Celery

from sooner.integrations.celery import install

app = Celery("shadow", broker=os.environ.get("BROKER_URL", "redis://localhost"))
install(app)


@app.task
def email(address: str) -> None:
    time.sleep(0.01)


@app.task
def export(rows: int) -> None:
    time.sleep(rows / 100_000)
