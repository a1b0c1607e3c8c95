"""Enqueueing a task by its name."""

import asyncio
from contextlib import closing
from dataclasses import dataclass
from datetime import date

import pytest

import sooner
from sooner.client.remote import spec_of
from sooner.testing import run_jobs


@pytest.fixture
def producer(url):
    with closing(sooner.App(url)) as app:
        yield app


def register(app):
    app.store.registry.save({name: spec_of(task) for name, task in app.tasks.items()})


def test_job_gets_the_queue_and_options_that_a_worker_registered(project, producer):
    project.tasks("""
        @app.task(queue="post", priority=7, debounce=0.01)
        def ship(order: int, express: bool = False) -> str:
            return f"{order} {express}"
    """)
    project.worker("--queue", "post")
    ship = producer.remote("shop.ship")
    job = ship.enqueue(17)
    assert job.result(30) == "17 False"
    assert producer.store.jobs.get(job.id).priority == 7
    urgent = asyncio.run(ship.using(priority=9).aenqueue(order=1, express=True))
    assert (urgent.result(30), producer.store.jobs.get(urgent.id).priority) == ("1 True", 9)
    with pytest.raises(sooner.InvalidArguments, match="order"):
        ship.enqueue(odrer=17)


@dataclass
class Parcel:
    sent: date


@pytest.mark.parametrize("registered", [True, False])
def test_values_arrive_as_the_real_task_annotates_them(app, producer, registered):
    @app.task(name="ship")
    def ship(day: date, parcel: Parcel, raw, note=None) -> bool:
        return (day, parcel, raw, note) == (leap, Parcel(leap), (b"1", leap), None)

    leap = date(2024, 2, 29)
    if registered:
        register(app)
    job = producer.remote("ship").enqueue(day=leap, parcel={"sent": leap}, raw=(b"1", leap))
    run_jobs(app)
    assert job.result(0) is True


def test_it_says_what_it_cannot_know(app, producer, caplog, url):
    name = f"unknown {url}"[-200:]
    assert producer.store.jobs.get(producer.remote(name).enqueue(a=1).id).queue == "default"
    assert f"no worker has registered {name}" in caplog.text
    with pytest.raises(sooner.InvalidArguments, match="by name"):
        producer.remote(name).enqueue(1)

    app.task(name="bill", tenant=lambda n: n, lock=lambda n: n)(lambda n: n)
    register(app)
    bill = producer.remote("bill")
    with pytest.raises(sooner.InvalidInput, match="give tenant="):
        bill.enqueue(1)
    with pytest.raises(sooner.InvalidInput, match="give lock="):
        bill.using(tenant=1).enqueue(1)
    assert len(bill.using(tenant=1).using(lock=None).enqueue_many([(1,), (2,)])) == 2
    assert app.remote("bill").enqueue(1).state == "ready"  # this app has the code
