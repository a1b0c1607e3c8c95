import asyncio
import time

from asgiref.sync import sync_to_async
from django.db import connection
from django.tasks import task
from shop.models import Order

import sooner
from lab.tools import HERE, wait_for
from sooner.integrations.django import task_options


class OutOfStock(Exception):
    pass


@task
def echo(*args, **kwargs):
    return args, kwargs


@task
def add(a, b=1):
    return a + b


@task
def log(text):
    with (HERE / "log").open("a") as file:
        print(text, file=file)


@task
def item_of(order_id):
    return Order.objects.get(pk=order_id).item


@task
async def aitem_of(order_id):
    return (await Order.objects.aget(pk=order_id)).item


@task
def fail():
    raise OutOfStock("no teapots")


@task
async def afail():
    raise KeyError("teapot")


@task_options(retries=2, backoff=0)
@task(takes_context=True)
def flaky(context, failures):
    result = context.task_result
    if context.attempt <= failures:
        raise OutOfStock(f"attempt {context.attempt}")
    return {
        "id": result.id,
        "args": result.args,
        "status": result.status,
        "queue": result.task.queue_name,
        "priority": result.task.priority,
        "errors": len(result.errors),
        "workers": result.worker_ids,
        "enqueued_at": result.enqueued_at.isoformat(),
    }


@task(takes_context=True)
def defers_once(context):
    if context.attempt == 1:
        raise sooner.Defer(0)


@task
@task_options(retries=2)
def returns_a_set():
    return {1}


@task
@task_options(timeout=0.2)
async def ahang():
    await asyncio.sleep(600)


@task
@task_options(timeout=0.2)
def hang():
    time.sleep(600)


@task
def hold(name):
    wait_for((HERE / name).exists)


@task
async def ameet(mine, theirs):
    """Only returns if two jobs can be inside the ORM's thread at once."""
    (HERE / mine).touch()
    await sync_to_async(wait_for)((HERE / theirs).exists)


@task(takes_context=True)
@task_options(coalesce=lambda key, pages: key, size=lambda key, pages: pages)
def reindex(context, key, pages=5):
    return pages


@task
def fan_out(number):
    return add.enqueue(number).id


def _backend_pid():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return cursor.fetchone()[0]


@task
def backend_pid():
    return _backend_pid()


@task
async def abackend_pid():
    return await sync_to_async(_backend_pid)()


@task
@task_options(retries=2, backoff=0, retry_on=ConnectionError, process=True)
def choosy():
    raise (ConnectionError if sooner.current_job().attempt == 1 else KeyError)()
