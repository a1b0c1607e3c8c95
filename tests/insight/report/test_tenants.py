"""Waits behind a lock, a tenant's pause or a limit are blamed on those."""

import pytest

from sooner import waits
from sooner.core.limits import LimitRule
from tests.web.staging import fleet, later


def under(store, slots=4, **limit):
    return fleet(store, slots=slots, limits={"work": (LimitRule("shared", **limit),)})


def chief(causes):
    return next(iter(causes))


def test_a_wait_behind_a_lock_names_its_holder(store):
    driver = fleet(store, slots=4)
    first = driver.start("first", lock="order-17")
    driver.add("second", lock="order-17")
    driver.add("child", lock="order-18", after=["first"])
    driver.add("withdrawn", lock="order-17")
    later(driver, 60)
    found = waits.why(store, "second")
    assert (found.cause, found.waiting_for) == ("lock", {"first": "running"})
    assert "the lock “order-17”, which job first holds (running)" in found.summary
    driver.cancel("withdrawn")
    driver.end(first)
    driver.drain()
    causes = {id_: chief(waits.why(store, id_).causes) for id_ in ("second", "child", "withdrawn")}
    assert causes == {"second": "lock", "child": "dependency", "withdrawn": "lock"}


def test_a_tenants_pause_explains_only_that_tenants_waits(store):
    driver = fleet(store, slots=1)
    driver.start("busy", tenant="big")
    store.control.pause("tenant", "a b")
    store.shares.set_weight("small", 2)
    driver.add("held", tenant="a b")
    driver.add("queued", tenant="small")
    later(driver, 60)
    held, queued = (waits.why(store, id_) for id_ in ("held", "queued"))
    assert (held.cause, chief(held.causes)) == ("paused", "paused")
    assert "`sooner jobs resume --tenant 'a b'`" in held.summary
    assert (queued.cause, chief(queued.causes)) == ("queued", "queued")
    assert "'small', of weight 2, has 0 of the 1 running job, and 'big' has 1" in queued.summary

    report = waits.report(store)
    rows = {row.tenant: (row.slot_share, chief(row.causes)) for row in report.by_tenant[1:]}
    assert rows == {"a b": (0, "paused"), "small": (0, "queued")}
    assert "3; slot time went to big 100%" in str(report)


@pytest.mark.parametrize("slots", [1, 4])
def test_a_full_limit_is_named_with_its_jobs_even_if_the_slots_are_full_too(store, slots):
    limit = {"concurrency": 1, "per_tenant": True}
    driver = under(store, slots, **limit)
    driver.add("first", tenant="a")
    driver.claim_within(**limit)
    driver.add("second", tenant="a")  # only now, so that the limit is full for all of its wait
    later(driver, 60)
    driver.add("other", tenant="b")
    found = waits.why(store, "second")
    assert (found.cause, found.limit, found.waiting_for) == (
        "limit",
        "shared",
        {"first": "running"},
    )
    assert "limit 'shared' for tenant 'a' is full, with 1 job running" in found.summary
    assert found.causes["limit"] == pytest.approx(found.wait, abs=0.2)
    assert found.estimated_start is None
    assert waits.why(store, "other").cause != "limit"
    assert waits.report(store).by_lane[0].verdict == "held"


def test_a_tenant_is_judged_by_its_own_concurrency(store):
    limit = {"concurrency": 1, "per_tenant": True}
    driver = under(store, 2, **limit)
    store.limits.set(LimitRule("shared", **limit), "gold", {"concurrency": 3})
    for id_ in ("first", "second"):
        driver.add(id_, tenant="gold")
    assert len(driver.claim_within(**limit).claims) == 2
    driver.add("third", tenant="gold")
    later(driver, 60)
    found = waits.why(store, "third")
    assert (found.cause, chief(found.causes)) == ("queued", "queued")


def test_a_spent_rate_and_a_hold_say_when_they_open(store):
    limit = {"rate": 1 / 3600, "burst": 2, "per_tenant": True}
    driver = under(store, 1, **limit)
    for id_ in ("first", "second", "third"):
        driver.add(id_, tenant="a")
    driver.end(driver.claim_within(**limit).claims)
    driver.add("busy", task="other")
    driver.claim(task="other")
    driver.add("held", tenant="b")
    store.limits.hold("shared", 7800, "b")
    later(driver, 600)
    third, held = (waits.why(store, id_) for id_ in ("third", "held"))
    assert "for tenant 'a' has used up its rate, and opens in " in third.summary
    assert chief(third.causes) == "limit"
    assert "for tenant 'b' is on hold, and opens in " in held.summary


def test_an_open_limit_is_not_blamed_for_a_worker_that_takes_nothing(store):
    driver = under(store, concurrency=1, per_tenant=True)
    driver.add("waiting", tenant="a")
    later(driver, 60)
    assert waits.why(store, "waiting").cause == "idle"


def test_a_tenant_that_has_spent_its_tokens_is_not_blamed_on_busy_slots(store):
    limit = {"rate": 0.1, "burst": 100, "per_tenant": True, "costed": True}
    driver = under(store, 1, **limit)
    for id_ in ("first", "second"):
        driver.add(id_, tenant="a", costs='{"shared": 90}')
    driver.end(driver.claim_within(**limit).claims)
    driver.add("busy", task="other")
    driver.claim(task="other")
    later(driver, 600)
    found = waits.why(store, "second")
    assert (found.cause, chief(found.causes)) == ("limit", "limit")
