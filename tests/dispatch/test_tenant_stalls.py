"""No tenant's job is overlooked, whatever other tenants, an operator or a deploy have done."""

from contextlib import ExitStack, closing

import pytest

from sooner import App, QueueFull
from sooner.core.attempts import Outcome, unstarted
from sooner.core.limits import LimitRule
from sooner.core.records import WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.services.maintenance import Maintenance
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from tests.servers import wait_for
from tests.store.driver import HOUR, Driver, job, these

DAILY = {"work": (LimitRule("daily", rate=1 / 86400, per_tenant=True),)}
ONE_EACH = {"work": (LimitRule("crm", concurrency=1, per_tenant=True),)}


@pytest.fixture
def jobs(url):
    with closing(App(url)) as app:
        yield Driver(app.store)


@pytest.fixture
def worker(jobs):
    with ExitStack() as stack:

        def start(queues=None, limits=None):
            spec = WorkerSpec("test", queues, ("work",), limits=limits or {})
            dispatcher = Dispatcher(jobs.store, spec, Settings(), lease=HOUR)
            stack.callback(dispatcher.close)
            dispatcher.refresh()
            jobs.store.maintenance.follow_deploys()
            return dispatcher

        yield start


def run_one(dispatcher, seconds=0.0):
    """Claim a job, have it take that long, and return its id."""
    dispatcher.refresh()
    for batch in dispatcher.claim(Capacity(slots=1)):
        [claim], now = batch.claims, batch.claimed_at + batch.offset
        dispatcher.report([Outcome(claim.seq, claim.token, "succeeded", now, now + seconds)])
        dispatcher.settle()
        return claim.id
    return None


def backlog(jobs, tenant, count):
    jobs.store.enqueue([job(f"{tenant}{n}", tenant=tenant) for n in range(count)])


@pytest.mark.parametrize("why", ["paused", "cancelled"])
def test_one_claim_looks_past_many_tenants_with_nothing_to_start(jobs, worker, why):
    names = [f"t{n}" for n in range(60)]
    jobs.store.enqueue([job(name, tenant=name) for name in names])
    if why == "cancelled":
        jobs.store.control.cancel(these(*names))
    for name in names if why == "paused" else ():
        jobs.store.control.pause("tenant", name)
    jobs.add("free", tenant="free")
    assert run_one(worker()) == "free"


def test_tenants_whose_limit_is_taken_in_another_queue_hold_up_no_other(jobs, worker):
    names = [f"t{n}" for n in range(700)]
    jobs.store.enqueue([job(f"{name} there", tenant=name, queue="other") for name in names])
    there = {claim.id: claim for claim in jobs.claim()}
    assert len(there) == len(names)
    jobs.store.enqueue([job(name, tenant=name) for name in names])
    backlog(jobs, "free", 2)
    one = worker(("default",), ONE_EACH)
    assert [run_one(one) for _ in range(3)] == ["free0", "free1", None]
    jobs.end(there["t600 there"])
    assert run_one(one) == "t600"


@pytest.mark.parametrize("own", [False, True], ids=["declared", "their own"])
def test_tenants_at_a_limit_hide_no_free_one_beside_a_rate_and_other_work(jobs, worker, own):
    rule = LimitRule("crm", None if own else 1, rate=1000, burst=1000, per_tenant=True)
    names = [f"t{n}" for n in range(300)]
    for name in names if own else ():
        jobs.store.limits.set(rule, name, {"concurrency": 1})
    jobs.store.enqueue([job(f"{name} there", tenant=name, queue="other") for name in names])
    jobs.store.enqueue([job(f"busy{n}", tenant=f"busy{n}", queue="more") for n in range(300)])
    jobs.claim()
    jobs.store.enqueue([job(name, tenant=name) for name in names])
    backlog(jobs, "free", 2)
    one = worker(("default",), {"work": (rule,)})
    assert [run_one(one, 10) for _ in range(3)] == ["free0", "free1", None]


def test_one_claim_fills_many_slots_from_as_many_tenants(jobs, worker):
    jobs.store.enqueue([job(str(n), tenant=f"t{n // 3}") for n in range(2100)])
    batches = worker().claim(Capacity(slots=700))
    assert len({batch.kind.tenant for batch in batches}) == len(batches) == 700


def test_a_worker_that_has_yet_to_hear_of_a_resume_does_not_strand_the_tenant(jobs, worker):
    jobs.add("a", tenant="acme")
    jobs.store.control.pause("tenant", "acme")
    late = worker()
    jobs.store.control.resume("tenant", "acme")
    assert not late.claim(Capacity(slots=1)) + late.claim(Capacity(slots=1))
    assert run_one(late) == "a"


@pytest.mark.parametrize("rolling", [False, True])
def test_a_deploy_that_removes_a_limit_frees_the_tenants_that_it_held(jobs, worker, rolling):
    backlog(jobs, "a", 2)
    new = worker() if rolling else None
    old = worker(limits=DAILY)
    assert [run_one(old), run_one(old)] == ["a0", None]
    if rolling:
        old.close()
        jobs.store.maintenance.follow_deploys()
    assert run_one(new or worker()) == "a1"


def test_a_stop_that_commits_just_after_maintenance_has_looked_is_noticed(jobs, worker):
    backlog(jobs, "a", 2)
    new, old = worker(), worker(limits=DAILY)
    jobs.query("UPDATE sooner.worker_session SET started_at = started_at - 60")
    assert [run_one(old), run_one(old)] == ["a0", None]
    stopped_at = jobs.store.db.now()
    jobs.store.maintenance.follow_deploys()
    assert run_one(new) is None
    stop = "UPDATE sooner.worker_session SET lease_until = :at WHERE limits LIKE :daily"
    jobs.query(stop, at=stopped_at, daily="%daily%")
    jobs.store.maintenance.follow_deploys()
    assert run_one(new) == "a1"


def test_tenants_are_freed_from_an_old_limit_when_its_last_worker_is_killed(jobs, worker):
    backlog(jobs, "a", 2)
    new, old = worker(), worker(limits=DAILY)
    assert [run_one(old), run_one(old)] == ["a0", None]
    jobs.store.maintenance.follow_deploys()
    assert run_one(new) is None
    died = "lease_until = {now}, seen_at = {now} - 10"
    jobs.query(f"UPDATE sooner.worker_session SET {died} WHERE limits LIKE :daily", daily="%daily%")
    with closing(Maintenance(jobs.store, None)) as maintenance:
        maintenance.start()
        assert wait_for(lambda: run_one(new)) == "a1"


@pytest.mark.parametrize("why", ["paused", "cancelled"])
def test_a_burst_does_not_wait_for_the_limit_of_a_tenant_with_nothing_to_start(jobs, worker, why):
    backlog(jobs, "a", 2)
    burst = worker(limits=DAILY)
    assert [run_one(burst), run_one(burst)] == ["a0", None]
    assert not burst.drained()
    jobs.cancel("a1") if why == "cancelled" else jobs.store.control.pause("tenant", "a")
    assert burst.drained()


def test_a_tenant_whose_weight_is_raised_does_not_wait_out_its_old_lead(jobs, worker):
    jobs.store.shares.set_weight("a", 0.001)
    backlog(jobs, "a", 10)
    backlog(jobs, "b", 20)
    one = worker()
    assert sorted(run_one(one, 10)[0] for _ in range(5)) == [*"abbbb"]
    jobs.store.shares.set_weight("a", 1)
    assert "a" in [run_one(one, 10)[0] for _ in range(3)]


def test_tenants_keep_their_turn_when_a_deploy_changes_the_workers_queues(jobs, worker):
    backlog(jobs, "a", 10)
    old = worker()
    assert all(run_one(old, 1000) for _ in range(5))
    old.close()
    backlog(jobs, "b", 2000)
    new = worker(("default",))
    assert "a" in [run_one(new, 1000)[0] for _ in range(4)]


def test_jobs_with_no_tenant_share_the_slots_as_one_more_tenant(jobs, worker):
    backlog(jobs, "a", 10)
    backlog(jobs, "", 10)
    workers = worker(), worker()
    ran = [run_one(each, 10) for each in workers * 4]
    assert 3 <= sum(id_.startswith("a") for id_ in ran) <= 5


def test_a_cap_counts_each_tenants_job_of_one_coalescing_key(sqlite_url):
    with closing(App(sqlite_url, max_ready={"default": 3})) as app:
        work = app.task(name="work")(lambda: None)
        with pytest.raises(QueueFull), app.batch():
            for tenant in range(4):
                work.using(tenant=tenant, coalesce="key").enqueue()


@pytest.mark.parametrize("tenant", ["", "a"])
@pytest.mark.parametrize("per_tenant", [False, True])
def test_job_that_is_released_unstarted_gives_its_start_back(jobs, worker, tenant, per_tenant):
    backlog(jobs, tenant, 2)
    dispatcher = worker(limits={"work": (LimitRule("day", rate=1e-5, per_tenant=per_tenant),)})
    [claim] = dispatcher.claim(Capacity(slots=1))[0].claims
    dispatcher.report([unstarted(claim.seq, claim.token)])
    dispatcher.settle()
    assert wait_for(lambda: run_one(dispatcher)) == claim.id
    assert run_one(dispatcher) is None


@pytest.mark.parametrize(("rate", "claimed"), [(1 / 86400, 1), (3.0, 3)])
def test_plan_prefetches_no_more_than_a_second_of_a_rate(jobs, worker, rate, claimed):
    backlog(jobs, "a", 50)
    dispatcher = worker(limits={"work": (LimitRule("api", rate=rate, burst=40, per_tenant=True),)})
    assert run_one(dispatcher, 1e-5) == "a0"  # so the task is known to be tiny
    batches = dispatcher.claim(Capacity(1, prefetch_seconds=1.0, prefetch_jobs=1000))
    assert sum(len(batch.claims) for batch in batches) == claimed
