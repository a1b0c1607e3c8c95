"""What forecasts, `why` and reports say of batched jobs, on a virtual clock."""

import json
from contextlib import closing

import pytest

from sooner import waits
from sooner.core.limits import LimitRule
from sooner.core.records import BatchRule
from sooner.insight.forecast.forecasts import forecast
from tests.insight.fleet import Act, Fleet
from tests.web.staging import sqlite_only

pytestmark = sqlite_only


@pytest.fixture
def fleet(store, monkeypatch):
    with closing(Fleet(store, monkeypatch)) as fleet:
        fleet.acts["work"] = lambda claim: Act(2 + 0.2 * len(claim.batch.called))
        yield fleet


def start(fleet, slots, max_wait=0.0, **options):
    return fleet.start(slots, batches={"work": BatchRule(10, max_wait)}, **options)


def started_in(fleet, id):
    began = fleet.now
    fleet.drain()
    return fleet.store.jobs.get(id).started_at - began


def test_a_forecast_counts_full_calls_though_only_small_ones_have_run(fleet):
    start(fleet, 2)
    for jobs in (1, 3, 2):
        fleet.add(jobs)
        fleet.drain()
    last = fleet.add(100)
    found, drain = forecast(fleet.store, last), fleet.status().drain
    assert found.end - found.start == pytest.approx(4, rel=0.05)
    assert drain.seconds == pytest.approx(20, rel=0.15)
    assert found.start == pytest.approx(started_in(fleet, last), rel=0.15)


def test_a_running_call_is_one_busy_slot(fleet):
    start(fleet, 4)
    fleet.add(10)
    fleet.run(1)
    assert fleet.status().running == 1


@pytest.mark.parametrize("rule", [BatchRule(10, 0.0), BatchRule(100, 15.0)], ids=["size", "cost"])
def test_a_full_batch_that_saves_up_is_said_to_wait_for_its_limit(fleet, rule):
    limit = LimitRule("llm", rate=5, burst=100, most=100, costed=True)
    fleet.start(4, batches={"work": rule}, limit=limit)
    last = fleet.add(30, costs=json.dumps({"llm": 10}))
    fleet.run(10)
    assert waits.why(fleet.store, last).cause == "limit"
    assert forecast(fleet.store, last).start == pytest.approx(started_in(fleet, last), rel=0.15)


def test_a_wait_for_a_batch_to_fill_is_named_and_forecast(fleet):
    start(fleet, 4, max_wait=20)
    last = fleet.add(3)
    fleet.run(8)
    found = waits.why(fleet.store, last)
    assert (found.cause, fleet.status().alerts) == ("batch", [])
    assert found.forecast.start == pytest.approx(started_in(fleet, last), abs=0.1)
    found = waits.why(fleet.store, last)
    assert found.causes["batch"] == pytest.approx(20, abs=0.1)
    assert (found.run, found.gave_way) == (pytest.approx(2.6), 0)


def test_a_wait_for_a_tenants_own_rate_is_not_put_down_to_filling(fleet):
    limit = LimitRule("llm", rate=10, burst=100, most=100, per_tenant=True, costed=True)
    start(fleet, 4, max_wait=60, limit=limit)
    last = fleet.add(30, tenant="a", costs=json.dumps({"llm": 10}))
    assert started_in(fleet, last) == pytest.approx(20, abs=0.1)
    assert waits.why(fleet.store, last).causes["limit"] == pytest.approx(20, abs=0.5)


@pytest.mark.parametrize("sizes", [{"concurrency": 2}, {"rate": 1, "burst": 2}])
def test_a_call_counts_once_against_its_tenants_own_limit(fleet, sizes):
    start(fleet, 1, limit=LimitRule("crm", per_tenant=True, **sizes))
    last = fleet.add(30, tenant="a")
    fleet.drain()
    assert waits.why(fleet.store, last).causes["queued"] == pytest.approx(8, abs=0.5)
