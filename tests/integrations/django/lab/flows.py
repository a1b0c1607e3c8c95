import asyncio
import os
import signal

from asgiref.sync import sync_to_async
from django.db import transaction
from django.tasks import task
from shop.models import Order

import sooner
from lab.tools import HERE
from sooner.integrations.django import task_options


def note(name, text=""):
    with (HERE / f"{name}.notes").open("a") as file:
        print(text, file=file)


def notes(name):
    path = HERE / f"{name}.notes"
    return path.read_text().splitlines() if path.exists() else []


def orders(item):
    return Order.objects.filter(item=item).count()


def die_once(item, moment):
    if item == moment and not notes("died " + item):
        note("died " + item)
        os.kill(os.getpid(), signal.SIGKILL)


def fail_once():
    if sooner.current_job().attempt == 1:
        raise ConnectionError


@task(takes_context=True)
def ship(context, item):
    note(f"shipped {item}")
    return context.task_result.task.priority


@sooner.step
def pay(item):
    note(item)
    Order.objects.create(item=item)
    die_once(item, "before the checkpoint")


@sooner.step
def pay_alone(item):
    with transaction.atomic():
        note(item)
        Order.objects.create(item=item)
        ship.enqueue(item)


@sooner.step
async def apay(item):
    note(item)
    await Order.objects.acreate(item=item)


@sooner.step
def count(item):
    note(f"counted {item}")
    return orders(item)


@sooner.step
def send(item, priority=0):
    result = ship.using(priority=priority).enqueue(item)
    return [result.id, result.task.priority]


@task
@task_options(retries=1, backoff=0)
def sell(item):
    pay(item)
    pay_alone(item)
    with transaction.atomic():
        counted = count(item)
    fail_once()
    return counted


@task
@task_options(retries=1, backoff=0)
async def asell(item):
    await apay(item)
    await sync_to_async(pay_alone)(item)
    counted = await sync_to_async(count)(item)
    fail_once()
    return counted


def _rolled_back_once(item):
    with transaction.atomic():
        pay(item)
        send(item)
        fail_once()
    if sooner.current_job().attempt == 2:
        raise sooner.Defer(0)


@task
@task_options(retries=1, backoff=0)
def sell_atomically(item):
    _rolled_back_once(item)


@task
@task_options(retries=1, backoff=0)
async def asell_atomically(item):
    await sync_to_async(_rolled_back_once)(item)


@task
def send_atomically(item):
    with transaction.atomic():
        send(item)


@task
async def agather(item):
    await asyncio.gather(apay(f"{item} 1"), sync_to_async(pay)(f"{item} 2"))
    await sooner.asleep(0.01)
    await apay(f"{item} 3")


@task
def delegate():
    return [send("inherits"), send("has its own", -3)]


@sooner.step
def decline():
    raise KeyError("declined")


@task
@task_options(retries=2, backoff=0)
def reacts(item):
    try:
        decline()
    except KeyError:
        pay(item)
        raise


@task
def cleans_up(item):
    try:
        sooner.receive("never")
    except sooner.Cancelled:
        pay(item)
        raise


@task
@task_options(retries=3, backoff=0, process=True)
def mortal(item):
    with transaction.atomic():
        pay(item)
        die_once(item, "before the commit")
    die_once(item, "after the commit")


@task
@task_options(retries=100, backoff=0, process=True)
def endless():
    note("pids", os.getpid())
    for number in range(100_000):
        with transaction.atomic():
            pay(f"endless {number}")
        if notes("enough"):
            break
    return number + 1
