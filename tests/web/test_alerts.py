"""What holds jobs at this moment."""

from sooner import sleep
from sooner.core.records import Hold, NewJob, WorkerSpec
from sooner.dispatch.services.scheduler import Scheduler, declared
from sooner.insight.status import status
from sooner.scheduling.history import History
from sooner.testing import run_jobs
from sooner.waits import why
from tests.store.driver import job
from tests.web.staging import fleet, later
from tests.web.test_pages import scrape, text


def causes(store):
    return [alert.cause for alert in status(store).alerts]


def test_a_healthy_store_has_no_alert(store):
    assert causes(store) == []
    driver = fleet(store, slots=2)
    driver.start("running")
    driver.add("just enqueued")
    driver.add("tomorrow", delay=86400)
    assert causes(store) == []


def test_with_no_worker_overdue_and_abandoned_jobs_count_everywhere(project, app, api):
    driver = fleet(app.store, slots=4)
    for number in range(3):
        driver.start(f"running {number}")
    for number in range(25):
        driver.add(f"overdue {number}", delay=5)
    driver.wait(7200)
    now = status(app.store)
    assert [(a.cause, a.jobs) for a in now.alerts] == [("no_worker", 25), ("abandoned", 3)]
    assert now.running == 0
    samples = scrape(api)
    assert samples["sooner_unserved_jobs",] == 28 and samples["sooner_alerts", "paused"] == 0
    assert samples["sooner_alert_jobs", "no_worker"] == 25
    for told in (text(api, "/"), project.sooner("status").stdout):
        assert "No worker is running: 25 jobs have waited" in told and "left 3 jobs" in told
    assert "Its worker is gone" in text(api, "/job", id="running 0")


def test_a_backlog_is_blamed_on_what_holds_it_now(store):
    driver = fleet(store, slots=1)
    driver.start("long", task="report")
    driver.add("waiting")
    later(driver, 30)
    [alert] = status(store).alerts
    assert "Too few slots: 1 of 1 busy, above all with report" in alert.advice
    store.control.pause("queue", "default")
    assert causes(store) == ["paused"]
    store.workers.renew(driver.worker, 0)
    assert causes(store) == ["no_worker", "abandoned", "paused"]
    store.control.resume("queue", "default")
    assert causes(store) == ["no_worker", "abandoned"]


def test_a_gate_holds_jobs_only_while_it_is_closed_on_every_worker(store):
    driver = fleet(store, slots=1)
    driver.add("waiting")
    later(driver, 30)
    now = driver.now()
    store.workers.renew(driver.worker, 3600, [Hold("gate", "queue", "default", now - 9, now + 60)])
    assert causes(store) == ["gate"]
    other = store.workers.register(WorkerSpec("open", slots=1), 3600)
    assert causes(store) == ["backlog"]
    store.workers.renew(other, 0)
    later(driver, 120)
    assert causes(store) == ["backlog"]


def test_reserved_slots_are_named(store):
    driver = fleet(store, slots=2, reserve=1)
    driver.start("running", priority=-1)
    driver.add("waiting", priority=-1)
    later(driver, 30)
    assert "--reserve" in status(store).alerts[0].advice


def test_a_queue_or_a_task_that_no_worker_takes_is_named(store):
    driver = fleet(store, queues=("default",), tasks=("work",))
    driver.add("a", queue="my mail")
    driver.add("b", task="renamed")
    alerts = status(store).alerts
    assert sorted(str(alert.scope) for alert in alerts) == [
        "{'queue': 'my mail'}",
        "{'task': 'renamed'}",
    ]
    assert any("'my mail'`" in alert.advice for alert in alerts)


def test_a_silent_or_stopping_worker_does_not_look_healthy(store):
    driver = fleet(store, slots=2)
    driver.start("running")
    driver.wait(8)
    assert causes(store) == ["silent_worker"] and status(store).workers[0].state == "silent"
    store.workers.mark_stopping(driver.worker)
    later(driver, 0)
    assert causes(store) == ["stopping_worker"] and status(store).workers[0].state == "stopping"
    driver.add("waiting")
    assert causes(store) == ["unserved", "stopping_worker"]


def test_a_task_whose_jobs_all_back_off_is_not_all_clear(store):
    driver = fleet(store, slots=8)
    for number in range(6):
        driver.end(driver.start(str(number)), "failed", retry_in=600)
    assert [alert.summary for alert in status(store).alerts] == [
        "Task work failed 6 times in the last minute."
    ]
    driver.query("UPDATE sooner.attempt SET finished_at = finished_at - 90")
    assert causes(store) == ["put_off"] and status(store).tasks == ["work"]


def test_a_job_that_keeps_deferring_is_not_all_clear(store):
    driver = fleet(store, slots=8)
    driver.add("polling")
    for _ in range(4):
        driver.end(driver.claim(), "deferred", retry_in=0)
    driver.end(driver.claim(), "deferred", retry_in=600)
    assert "deferred, and had up to 5 attempts" in status(store).alerts[0].summary


def test_a_job_that_runs_far_longer_than_its_task_does_is_named(store):
    driver = fleet(store, slots=8)
    store.estimates.save({job("").kind: History(20, 0, 20, 1.0)})
    driver.start("hung")
    later(driver, 30)
    assert causes(store) == []
    later(driver, 600)
    assert causes(store) == ["overrun"]


def test_a_tenant_that_fills_the_backlog_is_named(app, api):
    driver = fleet(app.store, slots=1)
    tenants = ["acme"] * 19 + ["small"]
    kinds = [job("").kind._replace(tenant=tenant) for tenant in tenants]
    app.store.enqueue([NewJob(str(n), kind, "{}") for n, kind in enumerate(kinds)])
    later(driver, 30)
    told = text(api, "/")
    assert "Tenant acme has 95% of the ready jobs" in told and " small 0 1 " in told
    assert "Cancel all 19" in text(api, "/jobs", state="ready", tenant="acme")
    app.store.control.pause("tenant", "acme")
    held = [(alert.cause, alert.jobs) for alert in status(app.store).alerts]
    assert held[:2] == [("paused", 19), ("backlog", 1)]


def test_a_flow_that_sleeps_again_and_again_is_no_trouble(store):
    driver = fleet(store, slots=1)
    driver.add("poller", delay=60)
    driver.query("UPDATE sooner.job SET attempt = 9, blocked_by = 'suspension'")
    assert causes(store) == []


def test_why_does_not_call_an_abandoned_job_running(store):
    driver = fleet(store, slots=1)
    driver.start("left")
    assert "It has been running" in why(store, "left").summary
    driver.wait(7200)
    assert "Its worker is gone" in why(store, "left").summary
    assert "is running" not in str(why(store, "left"))


def test_a_schedule_that_no_worker_has_ever_run_is_not_all_clear(app, serve):
    app.cron("0 3 * * *", name="nightly")(lambda: None)
    told = text(serve(app), "/")
    assert "No worker is running" in told and "Nothing is holding" not in told


def test_pages_do_not_take_one_stay_of_a_flow_for_the_whole(app, api):
    @app.task(name="flow")
    def flow():
        sleep(3600)

    flow.enqueue()
    run_jobs(app)
    flow.enqueue()
    fleet(app.store, slots=1)
    assert "Drains in unknown" in text(api, "/") and "between waits" in text(api, "/tasks")


def test_run_jobs_leaves_a_declared_schedule_on_the_list(app, api):
    app.cron("0 3 * * *", name="nightly")(lambda: None)
    Scheduler(app).work()
    fleet(app.store, tasks=("nightly",), code="v1", schedules=tuple(declared(app))).wait(7200)
    run_jobs(app)
    assert [each["task"] for each in api.get("/v1/schedules").json()] == ["nightly"]
