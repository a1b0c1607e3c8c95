"""A shop's checkout on Celery: celery -A before worker --beat --queues celery,payments"""

import os

import billing
from celery import Celery
from celery.schedules import crontab

app = Celery("before", broker=os.environ.get("BROKER_URL", "redis://localhost"))
app.conf.task_routes = {"before.charge": {"queue": "payments"}}
mondays = crontab(minute=0, hour=9, day_of_week="mon")
app.conf.beat_schedule = {"remind": {"task": "before.remind", "schedule": mondays}}


@app.task(autoretry_for=(ConnectionError,), max_retries=5, retry_backoff=True)
def charge(order):
    return billing.charge(order)


@app.task
def send_receipt(payment):
    billing.note(f"receipt for {payment}")


@app.task
def alert(request, error, traceback):
    billing.note(f"order {request.args[0]} failed: {type(error).__name__}")


def check_out(order):
    (charge.s(order).on_error(alert.s()) | send_receipt.s()).delay()


@app.task
def remind():
    billing.note("reminders sent")
