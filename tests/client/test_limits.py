"""Changing a limit while workers run: a tenant's own sizes, and a job's real cost."""

import asyncio
from collections import Counter
from contextlib import closing

import pytest

from sooner import App, InvalidInput, SoonerError
from sooner.core.kinds import Kind
from sooner.core.records import WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.testing import run_jobs
from tests.servers import wait_for
from tests.store.driver import HOUR, Driver


@pytest.fixture
def app(url):
    with closing(App(url)) as app:
        yield app


def started(app):
    """Have a new worker claim all that it can, and count the jobs by tenant."""
    spec, found = WorkerSpec("test", limits=app.task_limits()), Counter()
    with closing(Dispatcher(app.store, spec, Settings(), lease=HOUR)) as worker:
        worker.refresh()
        while batches := worker.claim(Capacity(50), lease=HOUR):
            found.update(batch.kind.tenant for batch in batches for _ in batch.claims)
    return found


def fill(app, limit, tenants="ab"):
    task = app.task(name="work", limits=[limit])(lambda: None)
    for tenant in tenants:
        task.using(tenant=tenant).enqueue_many([()] * 10)


def debt(app, tenant=""):
    kinds = [Kind("default", 0, "work", tenant=tenant)]
    [allowance] = app.store.limits.allowances(app.task_limits(), kinds).values()
    return round(allowance.debt)


@pytest.mark.parametrize(
    "declared", [{"concurrency": 2}, {"rate": "9/d", "burst": 9}], ids=["same", "other"]
)
def test_a_tenant_has_its_own_concurrency_until_it_is_reset(app, declared):
    crm = app.limit("crm", per_tenant=True, **declared)
    fill(app, crm)
    crm.set(tenant="a", concurrency=1)
    assert started(app) == {"a": 1, "b": declared.get("burst", 2)}
    asyncio.run(crm.aset(tenant="a", concurrency=4))
    assert started(app) == {"a": 3}
    assert [crm.reset(tenant="a"), asyncio.run(crm.areset(tenant="a"))] == [True, False]
    assert started(app) == ({"a": 5} if "rate" in declared else {})


def test_a_new_rate_reaches_a_tenant_that_waits_and_forgives_nothing(app):
    crm, clock = app.limit("crm", rate="1/d", per_tenant=True), Driver(app.store)
    fill(app, crm)
    assert started(app) == {"a": 1, "b": 1}
    clock.wait(HOUR)
    crm.set(tenant="a", rate="1/h")
    assert not started(app)
    crm.set(tenant="a", burst=3)
    assert started(app) == {"a": 2}
    assert app.store.limits.of_tenant(crm.rule, "a").rate == 1 / HOUR
    clock.prune()
    assert app.store.limits.of_tenant(crm.rule, "a").burst == 3


@pytest.mark.parametrize("per_tenant", [False, True])
def test_a_job_corrects_its_cost_but_saves_up_no_more_than_the_burst(app, per_tenant):
    llm, debts = app.limit("llm", rate="1000/d", burst=1000, per_tenant=per_tenant), []

    @app.task(name="work", limits=[llm.costing(lambda: 600)])
    async def work() -> None:
        for amount in (1500, -1200, -5000):
            await llm.acharge(amount)
            debts.append(debt(app, "a"))

    work.using(tenant="a").enqueue()
    run_jobs(app, raise_errors=True)
    assert debts == [1500, 300, 0]


@pytest.mark.parametrize("per_tenant", [False, True])
def test_cost_that_is_given_back_starts_a_job_that_waits(project, per_tenant):
    shop = project.tasks(f"""
        llm = app.limit("llm", rate="100/d", burst=100, per_tenant={per_tenant})

        @app.task(limits=[llm.costing(lambda name: 80)], tenant=lambda name: "a")
        def ask(name: str):
            until("answered")
            llm.charge(-70)
    """)
    first, second = shop.ask.enqueue_many([("first",), ("second",)])
    project.worker()
    wait_for(lambda: first.refresh().state == "running" and second.why().limit == "llm")
    project.allow("answered")
    second.result(30)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda shared, own: shared.set(tenant="a", rate=5), "not per_tenant"),
        (lambda shared, own: shared.reset(tenant="a"), "not per_tenant"),
        (lambda shared, own: own.set(tenant="a"), "give the tenant a rate"),
        (lambda shared, own: own.set(tenant="a", rate="fast"), "rate must be"),
        (lambda shared, own: own.set(tenant="a", concurrency=0), "concurrency must be"),
        (lambda shared, own: own.set(tenant="a", concurrency=10**30), "concurrency must be"),
        (lambda shared, own: own.set(tenant="a", burst=5), "give a rate with the burst"),
        (lambda shared, own: own.set(tenant=None, rate=1), "tenant"),
        (lambda shared, own: own.charge(1), "has no rate"),
        (lambda shared, own: shared.charge(float("nan")), "a charge must be a number"),
    ],
)
def test_a_bad_change_is_refused(sqlite_url, call, cause):
    app = App(sqlite_url)
    with pytest.raises(InvalidInput, match=cause):
        call(app.limit("shared", rate=1), app.limit("own", concurrency=1, per_tenant=True))


def test_a_charge_needs_a_job(sqlite_url):
    with pytest.raises(SoonerError, match="there is none here"):
        App(sqlite_url).limit("llm", rate=1).charge(1)
