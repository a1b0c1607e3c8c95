"""An operator finds jobs and acts on them, with errors, flows and searches as they really come."""

import httpx
import pytest
from playwright.sync_api import expect

import sooner
from sooner.core.limits import LimitRule
from sooner.core.records import Selection
from sooner.dispatch.services.scheduler import Scheduler, declared
from sooner.errors import StoreUnavailable
from sooner.testing import run_jobs
from tests.web.staging import fail, fleet, later, press, update


def test_deleting_the_404s_names_them_and_leaves_the_429s(app, page, visit):
    @app.task(retries=0)
    def fetch(status: int, order: int) -> None:
        request = httpx.Request("GET", f"https://shop.test/orders/{order}")
        httpx.Response(status, request=request).raise_for_status()

    fetch.enqueue_many([(429 if order < 3 else 404, order) for order in range(5)])
    run_jobs(app)
    cards = visit("failed").locator(".cause")
    expect(cards).to_contain_text(["429 Too Many Requests", "404 Not Found"])
    expect(cards.last.locator(".message")).to_contain_text(["orders/4", "orders/3"])
    expect(cards.last).to_contain_text("Raised at test_operating.py:")
    assert "\\n" not in cards.last.inner_text()
    press(cards.last, "Delete these 2…")
    expect(page.locator("#reasons .message")).to_contain_text(["404 Not Found", "404 Not Found"])
    assert "429 Too" not in page.locator("main").inner_text()
    press(page, "Delete 2 jobs")
    expect(cards).to_contain_text(["429 Too Many Requests"])
    assert app.store.jobs.counts()["failed"] == 3


def test_missing_keys_are_told_apart_and_an_error_that_moved_is_not(app, api, page, visit):
    @app.task(retries=0)
    def look_up(key: str) -> None:
        raise KeyError(key)

    look_up.enqueue_many([("email",)] * 4 + [("phone",)] * 3)
    run_jobs(app)
    fail(api, "no paper", line=9)
    fail(api, "no paper", line=10)
    cards = visit("failed").locator(".cause")
    expect(cards).to_contain_text(["email", "phone", "no paper"])
    retries = cards.get_by_role("button", name="Retry these")
    expect(retries).to_have_text([f"Retry these {jobs}" for jobs in (4, 3, 2)])


def test_an_operator_finds_a_waiting_flow_reads_its_steps_and_approves_it(app, page, visit):
    @sooner.step
    def quote(number: int) -> dict[str, int]:
        sooner.current_job().emit(f"quoted {number}")
        return {"cents": 1000 + number}

    @app.task
    def order() -> str:
        for number in range(52):
            quote(number)
        return sooner.receive("approval")["by"]

    job = order.enqueue()
    run_jobs(app)
    job.send("note", "<b>unread</b>")
    visit("flows").get_by_role("link", name="the message 'approval'").click()
    expect(page.locator("tbody tr")).to_contain_text(["Waits for the message 'approval'"])
    page.locator("tbody a").click()
    steps = page.locator("#steps")
    expect(steps).to_contain_text('{"cents":1051}')
    expect(steps.locator("tr").last).to_contain_text('"<b>unread</b>"')
    expect(page.locator("#events tr").last).to_contain_text("quoted 51")
    page.get_by_role("link", name="Earlier steps").click()
    expect(steps.locator("tbody").first).to_contain_text('{"cents":1000}')

    expect(page.get_by_label("Message")).to_have_value("approval")
    page.get_by_label("Value, as JSON").fill('{"by": "Ada"}')
    press(page, "Send")
    expect(page.get_by_role("status")).to_have_text("Sent the message.")
    run_jobs(app)
    assert job.result(0) == "Ada"


def test_a_failed_child_comes_first_and_its_retry_offers_to_retry_its_flow(app, page, visit):
    broken = {33}

    @app.task(retries=0)
    def part(number: int) -> int:
        return 1 // (number not in broken)

    @sooner.step
    def split() -> list[sooner.Job[int]]:
        return part.enqueue_many([(number,) for number in range(35)])

    @app.task(retries=0)
    def whole() -> int:
        return sum(sooner.join(split()))

    job = whole.enqueue()
    run_jobs(app)
    slow = app.store.jobs.find(Selection(task=part.name), limit=9)[-1].id
    app.store.db.query(
        "UPDATE sooner.job SET finished_at = started_at + 90 WHERE id = :id", id=slow
    )
    children = visit(f"job?id={job.id}").locator("#members")
    expect(children.get_by_text("The slowest took")).to_contain_text(slow)
    expect(page.locator(".lead")).to_contain_text("It failed at join")
    expect(children.locator(".chips a")).to_have_text(["34 succeeded", "1 failed"])
    expect(children.locator("tbody tr").first).to_contain_text("ZeroDivisionError")
    children.locator("tbody a").first.click()
    broken.clear()
    press(page, "Retry")
    expect(page.locator(".warnings")).to_contain_text("This leaves 1 parent flow failed")
    press(page, "Retry 1 job and 1 flow")
    expect(page.get_by_role("status")).to_contain_text("Retried 1 job.")
    run_jobs(app)
    assert job.result(0) == 35


def test_a_search_finds_every_match_and_can_be_acted_on(app, api, page, visit):
    words = "Ada\N{NO-BREAK SPACE}L. \N{WOMAN}\N{ZERO WIDTH JOINER}\N{PERSONAL COMPUTER}"
    fail(api, "boom", task="never.succeeded")
    api.submit(id="order-1042")
    for note in ("order-1042", words, "another"):
        api.submit(arguments={"note": note})
    rows = visit("jobs?text=order-1042").locator("tbody tr")
    expect(rows).to_have_count(2)
    expect(page.get_by_label("Task").locator("option")).to_contain_text(["never.succeeded"])
    page.get_by_label("Search jobs").fill(words)
    page.keyboard.press("Enter")
    expect(rows).to_have_count(1)
    expect(page.locator(".heading button")).to_have_text(["Cancel the unfinished…"])
    press(page, "Cancel the unfinished…")
    press(page, "Cancel 1 job")
    expect(page.get_by_role("status")).to_have_text("Cancelled 1 job.")
    [cancelled] = app.store.jobs.find(Selection(states=("cancelled",)), limit=9)
    assert b"Ada" in bytes(cancelled.arguments)


def test_a_pause_keeps_its_page_and_its_focus_and_pages_speak_plainly(app, page, visit):
    driver = fleet(app.store, slots=1)
    driver.start("running", label="auto-1-0a2")
    driver.add("waiting")
    later(driver, 5)
    page.set_viewport_size({"width": 360, "height": 740})
    switch = visit().locator("#queues button")
    expect(page.get_by_role("columnheader", name="Slots needed to start in 60 s")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    def unavailable(**scope):
        raise StoreUnavailable("the server is down")

    with pytest.MonkeyPatch.context() as outage:
        outage.setattr(app, "pause", unavailable)
        switch.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text('"Pause" may not have taken effect')
    page.clock.fast_forward(700)
    page.keyboard.press("Enter")
    expect(switch).to_have_text("Resume")
    expect(switch).to_be_focused()
    expect(page.get_by_role("alert")).to_have_count(0)

    running = visit("workers").locator("#running")
    expect(running).to_contain_text("On box-1")
    expect(running).to_contain_text("similar calls, group 163")


def test_a_schedule_shows_its_last_run_and_missed_ticks_and_can_be_run_now(app, page, visit):
    @app.cron("@yearly", name="report", retries=0)
    def report() -> None:
        raise OSError("no paper")

    report.enqueue()
    fleet(app.store, tasks=("report",), code="one", schedules=tuple(declared(app)))
    scheduler = Scheduler(app)
    scheduler.work()
    visit()
    page.get_by_role("navigation", name="Pages").get_by_role("link", name="Schedules").click()
    row = page.locator("tbody tr")
    expect(row).to_contain_text("none recorded")
    press(row, "Run now")
    expect(page.get_by_role("status")).to_contain_text("will enqueue the job")
    scheduler.work()
    run_jobs(app)
    update(page)
    expect(row).to_contain_text("failed")
    expect(row).not_to_contain_text("Missed")

    app.store.db.query("UPDATE sooner.schedule SET next_at = next_at - 3.1 * 366 * 86400")
    update(page)
    expect(row).to_contain_text("overdue")
    expect(row).to_contain_text("Missed 3 ticks")
    row.get_by_role("link", name="report").click()
    expect(page.locator("tbody .subject")).to_contain_text(["no paper"])
    assert page.locator("tbody tr").count() == 1


def test_a_limit_links_only_to_the_jobs_that_it_holds(app, page, visit):
    rule = LimitRule("crm", concurrency=5, per_tenant=True)
    driver = fleet(app.store, slots=1, limits={"work": (rule,)})
    driver.start("running")
    for id_, tenant in (("held", "big"), ("queued", "small")):
        driver.add(id_, tenant=tenant)
    app.store.limits.hold("crm", 3600, "big")
    later(driver, 5)
    visit().get_by_role("link", name="See the jobs of work, big").click()
    expect(page.locator("tbody .tag")).to_have_text(["big"])


def test_counts_agree_with_the_slots_and_with_what_a_delete_will_take(app, api, page, visit):
    driver = fleet(app.store, slots=2)
    for number in range(3):  # a slot is refilled before its last job's end is stored
        driver.start(f"job{number}", tenant="acme")
    expect(visit().locator("#tenants [data-key=acme] .figure").first).to_have_text("2")
    needed, _ = fail(api, "boom", "boom")
    api.submit(after=[needed], even_if_failed=True)
    press(visit("failed"), "Delete these 2…")
    expect(page.locator("h1")).to_have_text("Delete 1 job for good?")
    expect(page.locator(".warnings")).to_contain_text("leaves out 1 selected job")
