"""Tenants share the slots of real workers."""

from collections import Counter

import psycopg
import pytest

from sooner import InvalidInput
from tests.servers import wait_for
from tests.worker.patches import TIMED_BY_RESULT

TASKS = """
    @app.task(tenant=lambda account, seconds=0: account)
    def work(account: str | None, seconds: float = 0):
        note("starts", sooner.current_job().tenant)
        time.sleep(seconds)
        return seconds

    @app.task
    def parent():
        return [child.enqueue().id, child.using(tenant="other").enqueue().id]

    @app.task
    def child():
        return sooner.current_job().tenant
"""


def test_other_tenants_do_not_wait_behind_one_tenants_backlog(project):
    shop = project.tasks(TASKS)
    shop.work.enqueue_many([("big", 0.02)] * 2000)
    for _ in range(3):
        project.worker("--slots", 1)
    wait_for(lambda: len(project.notes("starts")) > 10)
    others = shop.work.enqueue_many([(f"small{n}", 0.01 * n) for n in range(5)] + [(None, 0.02)])
    before = len(project.notes("starts"))
    for job in others:
        job.result(60)
    last = max(at for at, tenant in enumerate(project.notes("starts")) if tenant != "big")
    assert last - before < 200  # which leaves room for one worker to stall as two run on


def test_busy_tenants_get_slot_time_by_weight_whatever_their_jobs_take(project):
    shop = project.tasks(TIMED_BY_RESULT + TASKS)
    shop.app.set_weight("long", 2)
    shop.work.enqueue_many([("short", 0.02)] * 1000 + [("long", 0.1)] * 300)
    for _ in range(2):
        project.worker("--slots", 1)
    wait_for(lambda: Counter(project.notes("starts"))["long"] >= 30, 60)
    with shop.app.store.db.session() as session:
        used = session.mapping(
            "SELECT tenant, sum(finished_at - started_at) FROM sooner.job GROUP BY tenant"
        )
    assert used["long"] / used["short"] == pytest.approx(2, rel=0.3)


def test_every_job_of_more_tenants_than_a_worker_looks_at_runs_once(project):
    shop = project.tasks(TASKS)
    calls = [(f"tenant{n % 700}",) for n in range(1500)]
    shop.work.enqueue_many(calls[:1000])
    shop.work.using(delay=0.01).enqueue_many(calls[1000:1200])
    shop.work.using(after=[shop.child.enqueue()], priority=3).enqueue_many(calls[1200:])
    project.worker()
    project.drain()
    assert Counter(project.notes("starts")) == Counter(tenant for (tenant,) in calls)


def test_a_job_inherits_the_tenant_of_the_job_that_enqueues_it(local):
    shop = local.tasks(TASKS)
    job = shop.parent.using(tenant=17).enqueue()
    local.drain()
    assert [shop.app.job(id).result(0) for id in job.result(0)] == ["17", "other"]


def test_paused_tenants_hold_up_no_others_and_run_once_resumed(project):
    shop = project.tasks(TASKS)
    paused = [f"paused{n}" for n in range(60)]
    for tenant in paused:
        assert shop.app.pause(tenant=tenant)
    jobs = shop.work.enqueue_many([(tenant,) for tenant in [*paused, "free"]])
    project.worker()
    jobs[-1].result(30)
    assert project.notes("starts") == ["free"]
    assert shop.app.resume(tenant="paused7")
    jobs[7].result(30)
    assert project.notes("starts") == ["free", "paused7"]


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_tenants_job_in_an_open_transaction_holds_up_nothing(project):
    shop = project.tasks(TASKS)
    project.worker()
    with psycopg.connect(**shop.app.store.db.address.parameters) as connection:
        later = shop.work.using(connection=connection).enqueue("acme")
        shop.work.enqueue("acme").result(30)
    later.result(30)


@pytest.mark.parametrize("tenant", ["", "a\nb", "x" * 256, 1.5, True, ["a"]])
def test_a_bad_tenant_is_refused(local, tenant):
    shop = local.tasks("@app.task(tenant=lambda account: account)\ndef work(account): pass")
    with pytest.raises(InvalidInput, match="tenant"):
        shop.work.using(tenant=tenant)
    with pytest.raises(InvalidInput, match="tenant"):
        shop.work.enqueue(tenant)
    assert not any(shop.app.store.jobs.counts().values())


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), "3", None])
def test_a_bad_weight_is_refused(local, weight):
    with pytest.raises(InvalidInput, match="a weight must be a number"):
        local.tasks(TASKS).app.set_weight("acme", weight)
