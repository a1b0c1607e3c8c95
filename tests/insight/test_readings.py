"""What `status` and `report` say of a working fleet is true, and is the same at each reading."""

from random import Random

import pytest

from sooner.core.kinds import Kind
from sooner.core.limits import LimitRule
from sooner.insight.forecast.backlog import backlog_of
from sooner.insight.forecast.forecasts import drain
from sooner.insight.status import status
from sooner.scheduling.history import History
from sooner.store.fleet.schedules import ScheduleRow
from sooner.store.queries.present import Snapshot
from sooner.waits import why
from tests.insight.fleet import Act
from tests.web import staging
from tests.web.staging import sqlite_only


def said(status):
    return [(alert.cause, alert.advice) for alert in status.alerts]


def varied(seconds):
    random = Random(0)
    return lambda _: Act(seconds * random.uniform(0.8, 1.2))


@pytest.mark.parametrize(
    "rule", [{"rate": 25}, {"rate": 6}, {"concurrency": 9, "per_tenant": True}]
)
def test_full_slots_under_a_limit_that_closes_after_each_start_are_too_few(fleet, rule):
    fleet.acts["work"] = varied(1)
    fleet.start(4, gap=0.05, limit=LimitRule("api", **rule))
    last = fleet.add(600, tenant="acme")
    fleet.run(4)
    for now in fleet.readings(8, every=0.13):
        cause, advice = said(now)[0]
        assert cause == "backlog" and advice.startswith("Too few slots: 4 of 4")
        assert now.limits[0].held == 0 and now.queues[0].slots_needed[60] > 4
    assert why(fleet.store, last).cause == "queued"
    assert fleet.report().by_lane[0].verdict == "saturated"


@pytest.mark.parametrize("per_tenant", [False, True])
def test_a_busy_limit_reads_the_same_between_two_of_its_jobs(fleet, per_tenant):
    fleet.acts["work"] = Act(0.2)
    fleet.start(16, gap=0.02, limit=LimitRule("api", concurrency=2, per_tenant=per_tenant))
    fleet.add(500, tenant="acme")
    fleet.run(3.9)
    readings = list(fleet.readings(13, every=0.018))
    assert {now.running for now in readings} == {0, 2}
    for now in readings:
        assert (now.alerts[0].cause, now.alerts[0].jobs) == ("limit", now.jobs["ready"])
        assert now.limits[0].held == now.jobs["ready"]
        assert now.drain.seconds == pytest.approx(now.jobs["ready"] * 0.11, rel=0.15)


@sqlite_only
@pytest.mark.parametrize(
    ("rule", "seconds", "others", "words"),
    [
        ({"rate": 2}, 0.1, 0, "Raise the limit if"),
        ({"rate": 0.2}, 0.1, 0, "Raise the limit if"),
        ({"rate": 1}, 0.1, 300, "Raise the limit if"),  # other jobs fill the slots
        ({"concurrency": 1}, 1, 300, "Raise the limit if"),
        ({"concurrency": 4}, 1, 0, "Raise the limit and add slots"),
        ({"rate": 4}, 1, 0, "Raise the limit and add slots"),
        ({"rate": 2, "burst": 300}, 1, 0, "Too few slots"),  # it is far from spent
        ({"rate": 0.25}, 30, 0, "Too few slots"),  # it closes for 4 s after each start
    ],
)
def test_whichever_of_a_limit_and_the_slots_allows_less_is_named(
    fleet, rule, seconds, others, words
):
    fleet.acts = {"work": Act(seconds), "other": varied(0.7)}
    fleet.store.estimates.save({Kind("default", 1, "work"): History(20, 0, 1, seconds)})
    fleet.start(4, gap=0.01, limit=LimitRule("api", **rule))
    fleet.add(400, priority=1)
    fleet.add(others or 1, task="other")
    fleet.run(max(6, seconds))
    for now in fleet.readings(8, every=0.67):
        own = [alert for alert in now.alerts if alert.cause == "limit"] or now.alerts
        assert own[0].advice.startswith(words)


def test_jobs_behind_a_lock_raise_an_alert_and_have_no_forecast(fleet):
    fleet.start(4)
    fleet.add(60, lock="ledger")
    fleet.run(4)
    for now in fleet.readings(3, every=0.4):
        assert [(alert.cause, alert.jobs > 50) for alert in now.alerts] == [("lock", True)]
        assert now.drain.status == "unknown" and "behind locks" in now.drain.note


def test_a_few_jobs_behind_a_lock_leave_the_forecast_of_the_rest(fleet):
    fleet.acts["work"] = Act(5)
    fleet.start(4)
    fleet.add(40)
    fleet.add(2, lock="ledger")
    fleet.run(7)
    found = fleet.status().drain
    assert found.note == "but for 1 job behind locks or in flows that wait"
    assert found.seconds == pytest.approx(fleet.drain(), rel=0.25)


def test_flows_that_sleep_are_not_forecast_by_one_stay_on_a_slot(fleet):
    fleet.acts["work"] = lambda claim: Act(1, "suspended", 0.2) if claim.attempt < 4 else Act(1)
    fleet.start(4)
    fleet.add(12)
    for now in fleet.readings(10, every=1.1):
        assert (now.drain.status, now.queues[0].work) == ("unknown", None)
    assert now.kinds[0].suspends
    fleet.drain()
    assert fleet.status().drain.status == "empty"


@sqlite_only
@pytest.mark.parametrize(
    "rule", [{"concurrency": 2}, {"rate": 3}, {"rate": 2, "burst": 20}, {"rate": 25}]
)
@pytest.mark.parametrize("tenants", [[""], ["a", "b"]])
def test_a_backlog_under_a_limit_drains_when_it_was_said_to(fleet, rule, tenants):
    fleet.acts["work"] = varied(1)
    fleet.start(5, gap=0.01, limit=LimitRule("api", per_tenant=len(tenants) > 1, **rule))
    for tenant in tenants:
        fleet.add(70 // len(tenants), tenant=tenant)
    fleet.run(3)
    assert fleet.status().drain.seconds == pytest.approx(fleet.drain(), rel=0.25)


@sqlite_only
@pytest.mark.parametrize(("rule", "known"), [({"concurrency": 2}, False), ({"rate": 5}, True)])
def test_tiny_jobs_have_a_forecast_only_if_a_rate_sets_their_pace(fleet, rule, known):
    fleet.acts["work"] = Act(0.0001)
    fleet.start(4, gap=0.1, limit=LimitRule("api", **rule))
    fleet.add(500)
    fleet.run(1.5)
    assert fleet.status().drain.seconds == (pytest.approx(99, rel=0.1) if known else None)


@sqlite_only
def test_jobs_that_end_during_a_reading_do_not_widen_their_limit(fleet):
    worker = fleet.start(16, limit=LimitRule("api", concurrency=2))
    fleet.add(100)
    fleet.run(2.5)
    seen = Snapshot(fleet.store)
    worker.stop()
    seen.allowances = Snapshot(fleet.store).allowances
    assert drain(seen, backlog_of(fleet.store, seen)).seconds == pytest.approx(48, rel=0.1)


@pytest.mark.parametrize(("priority", "words"), [(5, "priority overrides"), (0, "their share")])
def test_a_flood_is_said_to_leave_others_their_share_only_if_it_does(fleet, priority, words):
    fleet.start(4)
    fleet.add(400, tenant="flood", priority=priority)
    last = fleet.add(20, tenant="small")
    fleet.run(6)
    now = fleet.status()
    assert words in dict(said(now))["one_tenant"]
    assert ("higher priority go first" in why(fleet.store, last).summary) == bool(priority)
    [left] = (tenant.ready for tenant in now.tenants if tenant.name == "small")
    assert left > 15 if priority else left < 10


def test_a_few_bursts_of_tiny_jobs_are_not_called_saturation(fleet):
    fleet.acts["work"] = Act(0.0005)
    fleet.start(4, gap=0.02)
    for _ in range(2):
        fleet.add(80)
        fleet.run(6)
    [lane] = (report := fleet.report()).by_lane
    assert report.load.busy_slots < 0.1 and lane.verdict == "bursty"
    assert "slots" not in lane.advice and "slots were busy" not in lane.evidence


@pytest.mark.parametrize(("jobs", "too_few"), [(100, False), (1000, True)])
def test_slots_are_too_few_only_if_more_are_needed(fleet, jobs, too_few):
    fleet.start(10)
    fleet.add(jobs)
    fleet.run(4.5)
    now = fleet.status()
    assert ("Too few slots" in now.alerts[0].advice) == too_few
    assert (now.queues[0].slots_needed[60] > 10) == too_few


@pytest.mark.parametrize(("others", "named"), [("a", True), ("ab", False)])
def test_a_task_is_said_to_fill_the_slots_only_if_it_has_most_of_them(store, others, named):
    driver = staging.fleet(store, slots=2 + len(others))
    for number, task in enumerate(["work", "work", *others]):
        driver.start(f"job{number}", task=task)
    driver.add("waiting")
    staging.later(driver, 5)
    assert ("above all with work" in status(store).alerts[0].advice) == named


def test_a_hold_on_one_tenant_is_shown_whether_or_not_its_jobs_wait(fleet):
    fleet.start(2, limit=LimitRule("crm", rate=100, per_tenant=True))
    fleet.store.limits.hold("crm", 120, "acme")
    assert fleet.status().limits[0].allows().endswith("; tenant acme on hold for 2 min")
    fleet.add(tenant="acme")
    fleet.run(1)
    [alert] = fleet.status().alerts
    assert "is on hold for some tenants" in alert.summary and "Raise" not in alert.advice


def test_no_table_shows_more_jobs_running_than_there_are_slots(store):
    driver = staging.fleet(store, slots=16, limits={"work": (LimitRule("api", rate=1000),)})
    for number in range(17):  # a slot is refilled before its last job's end is stored
        driver.start(f"job{number}", tenant="acme")
    now = status(store)
    rows = now, now.tenants[0], now.queues[0], now.limits[0], now.workers[0]
    assert [row.running for row in rows] == [16] * 5


def declare(fleet, *names, tasks=("work", "mail")):
    """Start a worker whose code has these schedules. Nothing ticks them."""
    for name in names:
        row = ScheduleRow(name, "@every 10s", "UTC", tasks[0], "{}", "{}", declared=True)
        fleet.store.schedules.save(row, lambda now: now + 10)
    return fleet.start(tasks=tasks, code="v1", schedules=names)


def test_a_schedule_with_no_worker_or_a_missed_tick_is_not_all_clear(fleet):
    worker = declare(fleet, "nightly")
    fleet.run(11)
    assert said(fleet.status()) == []
    fleet.run(6)
    assert [alert.cause for alert in fleet.status().alerts] == ["missed_tick"]
    worker.stop()
    fleet.run(1)
    assert [alert.cause for alert in fleet.status().alerts] == ["no_worker", "missed_tick"]
    declare(fleet, tasks=("another_apps_task",))
    assert [alert.cause for alert in fleet.status().alerts] == ["missed_tick"]


@pytest.mark.parametrize("tasks", [("work", "mail"), ("mail",)])
def test_a_schedule_that_a_deploy_has_removed_misses_no_tick(fleet, tasks):
    old = declare(fleet, "nightly")
    fleet.run(1)
    declare(fleet, tasks=tasks)
    assert fleet.store.schedules.current() == {"nightly"}
    old.stop()
    fleet.run(17)
    assert said(fleet.status()) == []
