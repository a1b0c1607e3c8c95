"""The overview names what holds a working fleet's jobs, as one incident follows another."""

from contextlib import closing

from playwright.sync_api import expect

from sooner.core.limits import LimitRule
from sooner.core.records import Selection
from tests.insight.fleet import Act, Fleet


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

        fleet.workers[-1].stop()
        app.store.control.cancel(Selection(states=("ready", "blocked", "scheduled")))
        app.cron("0 3 * * *", name="nightly")(lambda: None)
        expect(after(1)).to_contain_text("No worker is running")
