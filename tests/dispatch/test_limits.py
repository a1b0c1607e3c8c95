"""Named limits, on real workers."""

from itertools import pairwise

import pytest

from sooner import App, InvalidInput
from tests.servers import wait_for

TASKS = """
    crm = app.limit("crm", concurrency=1, per_tenant=True)
    daily = app.limit("daily", rate="2/d", burst=2, per_tenant=True)
    llm = app.limit("llm", rate="1000/s", burst=100)

    @app.task(limits=[crm])
    def read(name: str):
        note("starts", name)
        until(name)

    @app.task(limits=[crm])
    def write(name: str):
        note("starts", name)

    @app.task(limits=[daily])
    def digest():
        note("digests", sooner.current_job().tenant)

    @app.task(limits=[llm.costing(lambda tokens: tokens)])
    def ask(tokens: int):
        return time.time()

    @app.task(rate="50/s")
    def paced(label: str):
        note("paced", label)
"""


def test_a_limit_for_each_tenant_spans_tasks_and_workers_and_holds_up_no_other_tenant(project):
    shop = project.tasks(TASKS)
    project.worker(), project.worker()
    shop.read.using(tenant="a").enqueue("first")
    wait_for(lambda: project.notes("starts"))
    held = shop.write.using(tenant="a").enqueue_many([("held",)] * 20)
    shop.write.using(tenant="b").enqueue("other").result(30)
    shop.write.enqueue("none").result(30)
    assert project.notes("starts") == ["first", "other", "none"]
    project.allow("first")
    for job in held:
        job.result(30)
        assert job.attempts == 1


def test_tenants_that_have_spent_their_burst_are_set_aside_until_it_refills(project):
    shop = project.tasks(TASKS)
    with shop.app.batch():
        for n in range(300):
            shop.digest.using(tenant=f"tenant{n % 100}").enqueue()
    project.worker()
    wait_for(lambda: shop.app.store.jobs.counts()["succeeded"] >= 200)
    shop.digest.using(tenant="late").enqueue().result(30)
    wait_for(lambda: not shop.app.store.shares.open_groups(1))
    assert sorted(project.notes("digests")) == sorted(
        ["late", *(f"tenant{n % 100}" for n in range(200))]
    )


def test_jobs_spend_their_costs_of_a_rate_that_workers_share(project):
    shop = project.tasks(TASKS)
    costs = [5, 100, 20, 60] * 5
    project.worker(), project.worker()
    jobs = shop.ask.enqueue_many([(cost,) for cost in costs])
    last = max(job.result(30) for job in jobs)
    records = [shop.app.store.jobs.get(job.id) for job in jobs]
    assert sum(costs) <= 100 + 1000 * (last - records[0].enqueued_at)
    assert {record.attempt for record in records} == {1}


def test_a_hold_closes_a_limit_for_one_tenant_or_for_all(project):
    shop = project.tasks(TASKS)
    shop.crm.hold(3600, tenant="a")
    with shop.app.store.db.session() as session:
        held_at = session.now()
    shop.llm.hold(0.5)
    held, free = (shop.write.using(tenant=tenant).enqueue(tenant) for tenant in "ab")
    asked = shop.ask.enqueue(1)
    project.worker()
    free.result(30)
    assert asked.result(30) >= held_at + 0.4
    assert held.refresh().state == "ready"


@pytest.mark.parametrize("by", ["label", "tenant"])
def test_a_few_jobs_do_not_wait_behind_a_backlog_under_a_shared_rate(project, by):
    shop = project.tasks(TASKS)
    shop.paced.using(**{by: "big"}).enqueue_many([("big",)] * 300)
    jobs = [shop.paced.using(**{by: f"small{n}"}).enqueue("small") for n in range(5)]
    project.worker("--policy", "fair" if by == "label" else "learned")
    for job in jobs:
        job.result(30)
    assert max(at for at, name in enumerate(project.notes("paced")) if name == "small") < 30


def test_the_jobs_of_one_lock_run_in_order_on_many_workers(project):
    shop = project.tasks("""
        @app.task(lock=lambda key, n: key, backoff=0.01)
        def apply(key: str, n: int):
            if n == 3 and sooner.current_job().attempt == 1:
                raise ConnectionError
            note(key, n)
    """)
    project.worker(), project.worker()
    jobs = shop.apply.enqueue_many([(key, n) for n in range(15) for key in "ab"])
    for job in jobs:
        job.result(30)
    assert project.notes("a") == project.notes("b") == [str(n) for n in range(15)]
    runs = [shop.app.store.jobs.get(job.id) for job in jobs[::2]]
    assert all(one.finished_at <= other.finished_at for one, other in pairwise(runs))


@pytest.mark.parametrize(
    ("cost", "cause"),
    [(101, "never allows more than 100"), (-1, "must be a number"), (10**400, "must be a number")],
)
def test_a_job_that_could_never_start_is_refused(local, cost, cause):
    shop = local.tasks(TASKS)
    with pytest.raises(InvalidInput, match=f"cannot enqueue shop.ask: .*{cause}"):
        shop.ask.enqueue_many([(1,), (cost,)])
    assert not any(shop.app.store.jobs.counts().values())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda app: app.limit("x", concurrency=0), "concurrency must be"),
        (lambda app: app.limit("x", rate="fast"), "rate must be"),
        (lambda app: app.limit("x", burst=5), "needs a rate"),
        (lambda app: app.limit("x", rate=1, burst=0), "burst must be"),
        (lambda app: app.limit("", rate=1), "name must be"),
        (lambda app: [app.limit("x", rate=n) for n in (1, 2)], "two different limits"),
        (lambda app: app.limit("x", concurrency=1).costing(len), "has no rate"),
        (lambda app: app.limit("x", rate=1).hold(1, tenant="a"), "not per_tenant"),
        (lambda app: app.limit("x", rate=1).hold(-1), "a hold must be"),
        (lambda app: app.task(limits=["x"])(wait_for), "what app.limit"),
    ],
)
def test_a_bad_limit_is_refused(sqlite_url, make, cause):
    with pytest.raises(InvalidInput, match=cause):
        make(App(sqlite_url))
