"""The overview names what holds a working fleet's jobs, as one incident follows another."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from sooner.core.limits import LimitRule
from sooner.core.records import Selection
from sooner.store.fleet.schedules import ScheduleRow
from tests.insight.fleet import Act, Fleet
from tests.web import staging


def test_the_overview_names_each_incident_in_turn(app, page, visit, monkeypatch):
    def after(seconds):
        fleet.run(seconds)
        page.reload()
        return page.locator("#now")

    def start_over(slots, limit=None):
        fleet.workers[-1].stop()
        app.store.control.cancel(Selection(states=("ready", "blocked", "scheduled")))
        fleet.start(slots, gap=0.02, limit=limit)

    with closing(Fleet(app.store, monkeypatch)) as fleet:
        visit()
        fleet.acts["work"] = Act(0.0005)
        fleet.start(4, gap=0.02)
        fleet.add(60)
        expect(after(6)).to_contain_text("Nothing is holding jobs up")
        expect(page.locator("#verdicts summary")).to_contain_text("bursty")

        start_over(2, LimitRule("api", rate=25))
        fleet.acts["work"] = Act(2)
        fleet.add(400, tenant="flood", priority=5)
        fleet.add(5, tenant="small")
        expect(now := after(5)).to_contain_text("Too few slots: 2 of 2")
        expect(now).to_contain_text("priority overrides")
        expect(now).not_to_contain_text("will not help")

        start_over(4, LimitRule("api", concurrency=1, per_tenant=True))
        app.store.limits.hold("api", 600, "other")
        fleet.add(20, tenant="acme")
        expect(after(5)).to_contain_text("Raise the limit if")
        expect(page.locator("#limits tbody")).to_contain_text("tenant other on hold")
        expect(page.locator("#limits td.figure")).to_have_text(["1", "17", "17"])

        start_over(4)
        fleet.add(20, lock="ledger")
        expect(after(4)).to_contain_text("wait their turn for locks")

        start_over(4)
        fleet.acts["flow"] = Act(1, "suspended", 0.2)
        fleet.add(12, task="flow")
        expect(after(2).get_by_role("link", name="Drains in")).to_contain_text("unknown")
        expect(page.locator("#queues td.figure").nth(2)).to_have_text("unknown")  # their work
        fleet.acts["flow"] = lambda claim: Act(1, "suspended", 0.2) if claim.attempt < 3 else Act(1)
        fleet.drain()
        expect(visit("tasks").locator("[data-key=flow]")).to_contain_text("between waits")
        visit()

        fleet.workers[-1].stop()
        app.store.control.cancel(Selection(states=("ready", "blocked", "scheduled")))
        app.cron("0 3 * * *", name="nightly")(lambda: None)
        expect(after(1)).to_contain_text("No worker is running")


def test_a_busy_limit_reads_the_same_at_each_update(app, page, visit, monkeypatch):
    with closing(Fleet(app.store, monkeypatch)) as fleet:
        fleet.acts["work"] = Act(0.2)
        fleet.start(16, gap=0.02, limit=LimitRule("api", concurrency=2))
        fleet.add(500)
        fleet.run(4.14)
        running = set()
        for now in fleet.readings(6, every=0.016):
            running.add(now.running)
            expect(visit().locator("#now")).to_contain_text("Raise the limit if")
            expect(page.locator("#limits td.figure").last).to_have_text(str(now.jobs["ready"]))
            drains_in = page.get_by_role("link", name="Drains in").locator("b").inner_text()
            seconds = now.jobs["ready"] * 0.11
            assert float(drains_in.removesuffix(" s")) == pytest.approx(seconds, rel=0.15)
        assert running == {0, 2}  # one reading fell between two jobs


def test_a_missed_tick_is_no_all_clear(app, page, visit):
    staging.fleet(app.store, slots=1, tasks=("other",))
    row = ScheduleRow("nightly", "0 3 * * *", "UTC", "report", "{}", "{}")
    app.store.schedules.save(row, lambda now: now - 7200)
    expect(now := visit().locator("#now")).to_contain_text("A schedule of report was due 2 h ago")
    expect(now).not_to_contain_text("Nothing is holding")
