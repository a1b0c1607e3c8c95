import pytest
from playwright.sync_api import expect
from starlette.responses import HTMLResponse

from sooner.store.queries import browsing
from tests.web.serving import TOKEN, command, in_thread
from tests.web.staging import press, sqlite_only

MARKUP = "<img src=x onerror='document.title=`owned`'></pre><script>alert(1)</script>"


def test_someone_signs_in_finds_a_failed_job_retries_it_and_sees_it_succeed(local, page):
    shop = local.tasks("""
        @app.task(retries=0)
        def greet(name: str) -> str:
            if not (HERE / "fix.allowed").exists():
                raise ValueError(f"cannot greet {name}")
            until("finish")
            return f"Hello, {name}"
    """)
    job = shop.greet.enqueue(MARKUP)
    local.worker()
    _, link = command(local, "shop:app")
    with pytest.raises(Exception, match="cannot greet"):
        job.result(90)

    page.goto(f"{link}failed")
    page.get_by_label("Token").fill("a guess")
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("alert")).to_contain_text("not this server's token")
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("details pre")).to_contain_text(f"ValueError: cannot greet {MARKUP}")

    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_label("Search jobs").fill("CANNOT greet")
    page.keyboard.press("Enter")
    page.wait_for_url("**/jobs?text=*")
    page.get_by_role("link", name="shop.greet").click()
    expect(page.locator("#arguments")).to_contain_text(MARKUP)
    local.allow("fix")
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("status")).to_have_text("Retried 1 job.")
    local.allow("finish")  # only now, so that it is the live update that shows the end
    expect(page.locator("h1")).to_contain_text("succeeded")
    expect(page.locator("#result")).to_contain_text(f"Hello, {MARKUP}")
    assert page.locator("main img, main script").count() == 0 and "owned" not in page.title()

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()


@sqlite_only
def test_on_a_phone_someone_pauses_searches_far_back_and_cancels(app, api, page, monkeypatch):
    monkeypatch.setattr(browsing, "SEARCH_SECONDS", -1)
    id_ = api.submit("a.very.long_name" * 12, arguments={"word": "needle" + "x" * 500})
    api.call("jobs/batch", [{"task": "remote"}] * 350)
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{api.base_url}/?token={TOKEN}")
    assert TOKEN not in page.url
    page.get_by_role("button", name="Live").click()  # or an update may move Pause in mid-click
    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("button", name="Resume").first).to_be_visible()
    assert app.store.control.paused() == {("queue", "default")}
    for path in ("", "waits", "tasks", "workers", "jobs", "failed", f"job?id={id_}"):
        page.goto(f"{api.base_url}/{path}")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path

    page.goto(f"{api.base_url}/jobs?text=needle")
    expect(page.locator("tbody tr")).to_contain_text(["needle"])
    page.goto(f"{api.base_url}/jobs?text=haystack")
    expect(page.get_by_text("No job matches")).to_be_visible()

    page.goto(f"{api.base_url}/jobs?state=ready&task=remote")
    press(page, "Cancel all 350…")
    page.get_by_role("link", name="Go back").click()
    press(page, "Cancel all 350…")
    press(page, "Cancel 350 jobs")
    expect(page.get_by_role("status")).to_contain_text("Cancelled 350 jobs.")

    # A page on another port is the same site, so the browser sends the cookie with its form.
    form = f'<form method=post action="{api.base_url}/act"><input name=id value={id_}>'
    with in_thread(HTMLResponse(f"{form}<button name=action value=cancel>Win</button>")) as other:
        page.goto(other)
        page.get_by_role("button").click()
        expect(page.get_by_text("did not come from the dashboard")).to_be_visible()
    assert api.job(id_)["state"] == "ready"
