"""The checkout of before.py, moved to Sooner: sooner worker after:app"""

import billing

import sooner

app = sooner.App(defaults={"retry_on": ()})  # like Celery, retry no error unless asked


@app.task(queue="payments", retry_on=ConnectionError, retries=5, max_backoff=600)
def charge(order: int) -> str:
    return billing.charge(order)


@app.task
def send_receipt(payment: str) -> None:
    billing.note(f"receipt for {payment}")


@app.task
def alert(order: int, error_type: str) -> None:
    billing.note(f"order {order} failed: {error_type}")


@app.task
def check_out(order: int) -> None:
    try:
        payment = charge.call(order)  # waits without holding a slot
    except sooner.JobFailed as error:
        alert.call(order, error.error_type)
        raise
    send_receipt.call(payment)


@app.cron("0 9 * * MON")
def remind() -> None:
    billing.note("reminders sent")
