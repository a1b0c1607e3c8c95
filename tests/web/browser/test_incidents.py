"""What pages say, and what their buttons do, in ordinary incidents."""

import asyncio
import re
import signal

from playwright.sync_api import expect

from sooner.web.dashboard import views
from tests.servers import wait_for
from tests.web.serving import TOKEN, command
from tests.web.staging import (
    fail,
    fail_ready,
    fleet,
    later,
    postgres_only,
    press,
    sqlite_only,
    update,
)


@sqlite_only
def test_now_follows_a_pause_and_a_lost_worker_at_once(app, page, visit):
    driver = fleet(app.store, slots=1)
    driver.start("running")
    driver.add("waiting")
    driver.add("overdue", delay=40)
    later(driver, 30)
    now = visit().locator("#now")
    expect(now).to_contain_text("Too few slots")
    press(now, "Pause")
    expect(now).to_contain_text("Queue default is paused")
    expect(now).not_to_contain_text("slots")
    driver.wait(7200)
    app.resume(queue="default")
    update(page)
    expect(now.locator(".alert").first).to_contain_text("No worker is running: 2 jobs")
    expect(now.get_by_role("link", name="Running 0")).to_be_visible()
    assert not re.search("paused|Nothing is holding|`", now.inner_text(), re.IGNORECASE)
    expect(page.locator("#history h2").first).to_contain_text("History")


@sqlite_only
def test_the_lane_in_trouble_comes_before_quiet_ones(app, page, visit):
    driver = fleet(app.store, slots=1)
    later(driver, 60)
    for priority in (3, 2, 1):
        driver.end(driver.start(f"quiet {priority}", priority=priority))
    driver.start("running")
    driver.add("waiting")
    later(driver, 30)
    expect(visit().locator("#verdicts summary").first).to_contain_text("saturated Priority 0")
    expect(visit("waits").locator(".lane h2").first).to_contain_text("Priority 0")


@sqlite_only
def test_a_retry_reruns_only_the_cause_that_it_showed_however_old(app, api, page, visit):
    charged = fail(api, *["card already charged"] * 100)
    fail(api, *(f"PAYMENT_URL is not set for order {number}" for number in range(600)))
    main = visit("failed")
    expect(main.locator(".cause .examples")).to_contain_text(["PAYMENT_URL", "already charged"])
    press(main, "Retry these 600")
    expect(page.get_by_role("status")).to_have_text("Retried 600 jobs.")
    assert {job.state for job in app.store.jobs.get_many(charged)} == {"failed"}


@sqlite_only
def test_a_double_click_acts_once_even_as_the_next_group_slides_under_it(app, serve, page):
    posts = []

    def slowly(site):
        async def delayed(scope, receive, send):
            if scope["path"] == "/act":
                posts.append(scope)
                await asyncio.sleep(0.15)
            await site(scope, receive, send)

        return delayed

    api = serve(app, slowly)
    fail(api, "first", "first")
    [other] = fail(api, "second")
    page.goto(f"{api.base_url}/failed?token={TOKEN}")
    page.clock.pause_at(page.evaluate("Date.now() / 1000") + 60)
    page.get_by_role("button", name="Retry these 2").evaluate(
        "button => { button.click(); button.click(); }"
    )
    expect(page.get_by_role("status")).to_have_text("Retried 2 jobs.")
    page.wait_for_load_state()
    page.get_by_role("button", name="Retry it").click(force=True)
    expect(page.get_by_role("button", name="Retry it")).to_be_disabled()
    assert len(posts) == 1 and api.job(other)["state"] == "failed"


@postgres_only
def test_delete_all_takes_only_the_jobs_that_were_counted(app, api, page, visit):
    fail(api, "old", "old")
    main = visit("jobs?state=failed")
    fail(api, *["new"] * 40)
    press(main, "Delete all 2…")
    press(main, "Delete 2 jobs")
    expect(page.get_by_role("status")).to_have_text("Deleted 2 jobs.")
    assert app.store.jobs.counts()["failed"] == 40


@sqlite_only
def test_cancelling_a_parent_warns_of_its_dependents_first(api, page, visit):
    parent = api.submit()
    child = api.submit(after=[api.submit(after=[parent])])
    main = visit(f"job?id={parent}")
    press(main, "Cancel")
    expect(main).to_contain_text("This also cancels 2 dependent jobs.")
    assert api.job(child)["state"] == "blocked"
    press(main, "Cancel 1 job")
    expect(page.get_by_role("status")).to_have_text(
        "Cancelled 1 job. This also cancels 2 dependent jobs."
    )
    assert api.job(child)["state"] == "cancelled"


def test_a_job_that_ignores_its_cancel_and_a_worker_that_is_stopping_are_shown(local, page):
    shop = local.tasks("""
        @app.task
        def ship() -> None:
            note("started")
            until("finish")
    """)
    _, link = command(local, "shop:app", "--url", local.url)
    page.goto(f"{link}?token={TOKEN}")
    expect(page.locator("main")).to_contain_text("shop.ship.enqueue(")
    expect(page.locator("pre")).to_have_text(f"sooner worker shop:app --url {local.url}")
    job, worker = shop.ship.enqueue(), local.worker()
    wait_for(lambda: local.notes("started"))
    worker.send_signal(signal.SIGTERM)
    wait_for(lambda: shop.app.store.workers.live()[0].stopping_at)
    page.goto(f"{link}workers")
    expect(page.locator("#workers")).to_contain_text("stopping")

    page.goto(f"{link}job?id={job.id}")
    press(page, "Cancel")
    expect(page.get_by_role("status")).to_have_text("Asked 1 started job to stop.")
    expect(page.locator("#summary")).to_contain_text("Cancel requested.")
    local.allow("finish")
    wait_for(lambda: shop.app.store.jobs.get(job.id).state == "cancelled")
    update(page)
    expect(page.locator("#summary")).to_contain_text("ran to its end")


@postgres_only
def test_a_job_leads_to_all_its_relatives_and_shows_the_arguments_that_ran(api, page, visit):
    parents = [job["id"] for job in api.call("jobs/batch", [{"task": "part"}] * 60)]
    api.submit("join", after=parents)
    main = visit(f"job?id={parents[0]}")
    main.locator("#children").get_by_role("link", name="join").click()
    main.get_by_role("link", name="See all 60").click()
    main.get_by_role("link", name="Next").click()
    expect(main.locator("tbody tr")).to_have_count(10)

    ids = [api.submit("deploy", coalesce="k", arguments={"version": n}) for n in (1, 2, 3)]
    api.call("ack", token=api.take(tasks=["deploy"])["token"], result="deployed version 3")
    for id_ in ids[1::-1]:
        expect(visit(f"job?id={id_}").locator("#arguments")).to_contain_text('"version": 3')
    expect(main.locator("#folded tbody tr")).to_have_count(2)
    expect(main.locator(".times")).to_contain_text("Started")


def test_a_search_shows_its_filters_and_its_match(api, page, visit):
    notes = "x" * 30_000 + " the end"
    api.submit(label="eu", arguments={"notes": notes, "order_no": "ORD-7"})
    other = api.submit(label="us")
    fail(api, "boom")
    main = visit(f"job?id={other}")

    def search(words):
        page.get_by_label("Search jobs").fill(words)
        with page.expect_navigation():
            page.keyboard.press("Enter")

    main.get_by_role("link", name="us", exact=True).click()
    search('"order_no": "ORD-7"')
    expect(main).to_contain_text("Only the jobs that pass the filters above were searched")
    main.get_by_role("link", name="Label: us").click()
    expect(main.locator("mark")).to_have_text('"order_no":"ORD-7"')
    search("message")
    expect(main).to_contain_text("No job matches")
    search("RuntimeError: boom")
    expect(main.locator("mark")).to_have_text("RuntimeError: boom")
    search("ORD-7")
    main.get_by_role("link", name="remote").click()
    main.get_by_role("link", name="See all").click()
    expect(page.locator("body")).to_contain_text(notes)


@postgres_only
def test_paging_goes_both_ways_and_bulk_actions_reach_every_page(
    app, api, page, visit, monkeypatch
):
    monkeypatch.setattr(views, "PAGE", 10)
    jobs = [{"task": "charge", "id": f"j{n}", "arguments": {"n": n}} for n in range(25)]
    api.call("jobs/batch", jobs)
    fail_ready(api, {job["id"]: "boom" for job in jobs})
    main = visit("jobs?state=failed")
    for link, first in (("Older", 14), ("Older", 4), ("Newer", 14), ("Newer", 24)):
        main.get_by_role("link", name=f"{link} jobs").click()
        expect(main.locator("tbody tr").first).to_contain_text(f'{{"n":{first}}}')
    press(main, "Retry all 25…")
    press(main, "Retry 25 jobs")
    expect(page.get_by_role("status")).to_have_text("Retried 25 jobs.")
    assert app.store.jobs.counts()["ready"] == 25


@sqlite_only
def test_other_kinds_can_be_reached_and_due_times_have_a_clock_time(api, page, visit):
    api.call("jobs/batch", [{"task": "remote", "label": f"l{n}"} for n in range(17)])
    api.submit(delay=3600)
    main = visit("tasks")
    main.get_by_role("link", name="and 9 other kinds").click()
    expect(main.locator("tr.kind")).to_have_count(17)
    expect(visit("jobs?state=scheduled")).to_contain_text(
        re.compile(r"Due in .* \d\d:\d\d:\d\d UTC")
    )
