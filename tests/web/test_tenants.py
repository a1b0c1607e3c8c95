"""Tenants, locks and limits over HTTP."""

import pytest

from sooner.core.limits import LimitRule
from sooner.core.records import WorkerSpec
from sooner.insight.status import status
from sooner.store.queries import backlog
from sooner.waits import why
from tests.servers import wait_for
from tests.store.driver import job
from tests.web.staging import fleet, later, sqlite_only
from tests.web.test_actions import form, send
from tests.web.test_pages import scrape, text

CRM = LimitRule("crm", concurrency=1, per_tenant=True)
LLM = LimitRule("llm", rate=0.001, burst=100, most=100, costed=True)


def deploy(app, *rules):
    """Register a Python worker that has these limits on the task `remote`, and let it go."""
    limits = {"remote": rules} if rules else {}
    app.store.workers.register(WorkerSpec("box", None, ("remote",), limits=limits, code="c"), 0)


def pulled(api):
    return sorted(job["id"] for job in api.pull(max=10))


def test_a_tenant_and_a_lock_travel_to_the_delivery_and_the_record(api):
    first, second = (api.submit(tenant=17, lock="order-1") for _ in range(2))
    job = api.take(max=5)
    assert (job["id"], job["tenant"]) == (first, "17")
    record = api.job(second)
    assert (record["tenant"], record["lock"], record["state"]) == ("17", "order-1", "blocked")
    api.call("ack", token=job["token"])
    assert api.take()["id"] == second


def test_jobs_are_listed_and_cancelled_by_tenant(api):
    ids = [api.submit(tenant=tenant) for tenant in ("17", "b", "17", None)]

    def listed(**query):
        return [job["id"] for job in api.get("/v1/jobs", params=query).raise_for_status().json()]

    assert listed(tenant=17) == [ids[2], ids[0]]
    assert listed(tenant=17, limit=1, offset=1) == [ids[0]]
    assert api.get("/v1/jobs", params={"tenant": ""}).status_code == 422
    api.call("jobs/cancel", {}, expect=422)
    assert api.call("jobs/cancel", tenant=17) == {"cancelled": 2}
    assert listed(state="ready") == [ids[3], ids[1]]


def test_a_tenant_is_paused_resumed_and_weighted(app, api):
    assert [api.call("pause", tenant="a")["changed"] for _ in range(2)] == [True, False]
    held, free = api.submit(tenant="a"), api.submit(tenant="b")
    assert api.take(max=5)["id"] == free
    api.call("resume", tenant="a")
    assert api.take()["id"] == held
    api.call("weight", tenant="a", weight=3)
    assert app.store.shares.weights(["a"]) == {"a": 3}


def test_a_server_without_the_app_follows_the_limits_that_workers_registered(app, api):
    deploy(app, CRM)
    api.call("hold", limit="crm", seconds=3600, tenant="c")
    for id_ in ("a1", "a2", "b1", "c1"):
        api.submit(id=id_, tenant=id_[0])
    assert pulled(api) == ["a1", "b1"]
    assert pulled(api) == []
    deploy(app)
    wait_for(lambda: pulled(api))


def test_a_tenant_is_given_its_own_limit(app, api):
    deploy(app, CRM)
    for id_ in ("a1", "a2", "a3", "a4", "b1", "b2"):
        api.submit(id=id_, tenant=id_[0])
    api.call("limit", limit="crm", tenant="a", concurrency=3, rate="100/s", burst=10)
    api.call("limit", limit="crm", tenant="b", concurrency=2)
    api.call("limit/reset", limit="crm", tenant="b")
    assert pulled(api) == ["a1", "a2", "a3", "b1"]


def test_a_submits_costs_are_spent_of_the_rate(app, api):
    deploy(app, LLM)
    for id_, cost in {"a": 60, "b": 30, "c": 30}.items():
        api.submit(id=id_, costs={"llm": cost})
    assert pulled(api) == ["a", "b"]


@sqlite_only
def test_bad_input_is_refused_and_nothing_is_stored(app, api):
    deploy(app, LLM)
    app.task(name="known")(lambda: None)
    job = {"task": "remote", "costs": {"llm": 1}}
    for path, body, cause in [
        ("jobs", job | {"tenant": ""}, "tenant"),
        ("jobs", job | {"tenant": "a\nb"}, "tenant must hold only printable"),
        ("jobs", job | {"tenant": True}, "tenant"),
        ("jobs", job | {"costs": {}}, "limit 'llm' counts costs"),
        ("jobs", job | {"costs": {"llm": -1}}, "costs"),
        ("jobs", job | {"costs": {"llm": 1, "lm": 1}}, "no worker has a limit 'lm'"),
        ("jobs", job | {"task": "known"}, "follow from its arguments"),
        ("jobs/batch", [job, job | {"costs": {"llm": 101}}], "never allows more than 100"),
        ("weight", {"tenant": "a", "weight": 0}, "weight"),
        ("pause", {"tenant": "a", "queue": "b"}, "give either"),
        ("limit", {"limit": "llm", "tenant": "a", "rate": 1}, "not per_tenant"),
        ("hold", {"limit": "lm", "seconds": 1}, "choose from llm"),
        ("hold", {"limit": "llm", "seconds": 1, "tenant": "a"}, "not per_tenant"),
    ]:
        assert cause in api.call(path, body, expect=422)["message"]
    assert not any(app.store.jobs.counts().values())
    assert not app.store.control.paused()


def test_a_tenant_at_its_limit_is_not_blamed_on_the_slots(project, app, api):
    driver = fleet(app.store, slots=1, limits={"work": (LimitRule("shared", 1, per_tenant=True),)})
    for number in range(4):
        driver.add(str(number), tenant="acme")
    driver.claim_within(concurrency=1, per_tenant=True)
    later(driver, 10)
    now = status(app.store)
    assert [(alert.cause, alert.jobs) for alert in now.alerts] == [("limit", 3)]
    assert [(each.running, each.ready, each.held) for each in now.limits] == [(1, 3, 3)]
    assert [(each.name, each.limit) for each in now.tenants] == [("acme", "shared")]
    for told in (text(api, "/"), project.sooner("status").stdout):
        assert "Limit shared is closed to some tenants" in told
        assert "1 at once for each tenant" in told
    assert not any("acme" in key for key in scrape(api))


@sqlite_only
def test_the_dashboard_pauses_and_weights_a_tenant(app, api):
    api.submit(tenant="<acme>")
    page = api.get("/jobs", params={"tenant": "<acme>"}).text
    assert "<acme>" not in page
    weigh = form(page, "Set weight")
    assert api.post("/act", data=weigh | {"weight": "much"}).status_code == 422
    assert 'value="2.5"' in send(api, weigh | {"weight": "2.5"})
    assert app.store.shares.weights(["<acme>"]) == {"<acme>": 2.5}
    send(api, form(page, "Pause"))
    assert "Tenant <acme> is paused" in text(api, "/")
    assert "The tenants that ran and waited most" in text(api, "/waits")


def test_status_stays_short_and_its_named_figures_exact_among_many_tenants(store):
    driver = fleet(store, slots=1)
    jobs = [job(f"j{n}", tenant=f"t{n:04}", queue="ab"[n % 2]) for n in range(6000)]
    jobs += [job(f"big{n}", tenant="t5000 big", queue="a") for n in range(500)]
    store.enqueue([*jobs, job("rare", tenant="u", task="rare", queue="c"), job("none", queue="a")])
    store.shares.open_groups(10)
    for number in range(5000, 5030):
        store.control.pause("tenant", f"t{number}")
    later(driver, 1)
    now = status(store)
    assert now.sampled and now.jobs["ready"] == 6502
    assert (now.tenants[0].name, now.tenants[0].ready) == ("t5000 big", 500)
    assert len(now.tenants) <= 20 and {tenant.ready for tenant in now.tenants[1:]} == {1}
    queues = {queue.name: queue.ready for queue in now.queues}
    assert queues == pytest.approx({"a": 3501, "b": 3000, "c": 1}, rel=0.05)
    assert [alert.jobs for alert in now.alerts if alert.cause == "paused"] == [1] * 10 + [20]


@pytest.mark.parametrize("finished", [0, 3000])
def test_a_flood_stays_exact_when_the_sample_holds_nothing_else(store, monkeypatch, finished):
    monkeypatch.setattr(backlog, "EXACT", backlog.EXACT._replace(lines=10))
    monkeypatch.setattr(backlog, "THINNING", 0.2)
    driver = fleet(store, slots=1)
    store.enqueue([job(f"j{n}", tenant=f"t{n:02}") for n in range(12)])
    store.enqueue([job(f"big{n}", tenant="zeta") for n in range(2000)])
    driver.query("UPDATE sooner.job SET seq = seq + :gap WHERE tenant = 'zeta'", gap=finished * 99)
    now = status(store)
    assert now.sampled and now.jobs["ready"] == 2012
    assert (now.tenants[0].name, now.tenants[0].ready) == ("zeta", 2000)


def test_no_more_jobs_are_shown_running_than_there_are_slots(store):
    driver = fleet(store, slots=4, limits={"work": (LimitRule("shared", rate=1e6),)})
    store.enqueue([job(f"j{n}", tenant="acme") for n in range(30)])
    assert len(driver.claim(5)) == 5  # a slot is refilled before its last job's end is stored
    later(driver, 10)
    now = status(store)
    shown = [now, *now.tenants, *now.queues, *now.limits, *now.workers]
    assert [each.running for each in shown] == [4] * 5
    assert "4 of the 4 that are running" in now.alerts[-1].summary
    assert "4 of the 4 running jobs" in why(store, "j29").summary
