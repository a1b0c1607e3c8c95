"""A page never seems fresher than it is, wherever it is served."""

from contextlib import closing

import httpx
from fastapi import FastAPI
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import sooner
from tests.conftest import or_skip
from tests.servers import Postgres
from tests.web.serving import TOKEN, command, in_thread
from tests.web.staging import PAGES, fail, press, sqlite_only, update


@sqlite_only
def test_a_page_with_text_selected_says_how_old_it_is(api, page, visit):
    api.submit()
    main = visit()
    expect(page.locator("#live")).to_have_text("Live")
    main.locator("h1").select_text()
    expect(page.locator("#live")).to_have_text("Frozen")
    api.submit()
    page.clock.fast_forward(30_000)
    page.mouse.wheel(0, 2000)
    expect(page.locator("#stale")).to_contain_text("s old. It does not update while text is")
    expect(page.locator("#stale")).to_be_in_viewport()
    page.evaluate("scrollTo(0, 0)")
    main.locator("h1").hover(position={"x": 5, "y": 2}, timeout=5000)  # nothing covers it
    page.evaluate("getSelection().empty()")
    update(page)
    expect(main).to_contain_text("2 jobs have waited")
    expect(page.locator("#stale")).to_be_hidden()

    visit("jobs")
    page.clock.fast_forward(180_000)
    expect(page.locator("#live")).to_have_text("Read 3 min ago")


@sqlite_only
def test_an_update_keeps_focus_and_open_evidence(app, api, page, visit):
    api.submit(queue="mail")
    main = visit()
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to the content")).to_be_focused()
    main.locator("#verdicts summary").click()
    pause = main.locator("[data-key=mail]").get_by_role("button")
    pause.focus()
    api.submit(queue="archive")
    app.pause(queue="archive")
    update(page)
    expect(main).to_contain_text("Queue archive is paused")
    expect(pause).to_be_focused()
    expect(main.locator("#verdicts details")).to_have_attribute("open", "")


def test_a_postgresql_outage_is_shown_and_pages_come_back(page, serve):
    with or_skip(), Postgres() as postgres, closing(sooner.App(postgres.url)) as app:
        api = serve(app)
        api.submit()
        page.goto(f"{api.base_url}/?token={TOKEN}")
        postgres.stop()
        update(page)
        expect(page.locator("#stale")).to_contain_text("The store is not answering.")
        expect(page.locator("#live")).to_have_text("Not live")
        page.goto(f"{api.base_url}/jobs")
        expect(page.locator("h1")).to_have_text("The store is not answering")
        postgres.start()
        update(page)
        expect(page.get_by_role("link", name="remote")).to_be_visible()


def test_behind_a_proxy_with_a_prefix_a_dead_server_is_not_blamed_on_the_store(local, page):
    server, link = command(local, "--root-path", "/queue")

    async def forward(request):
        url = f"{link}{request.path_params['path']}?{request.url.query}"
        try:
            async with httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as client:
                answer = await client.get(url, headers=request.headers.raw)
        except httpx.TransportError:
            return Response("<h1>Bad Gateway</h1>", 502, media_type="text/html")
        return Response(answer.content, answer.status_code, answer.headers)

    with in_thread(Starlette(routes=[Route("/queue/{path:path}", forward)])) as proxy:
        page.goto(f"{proxy}/queue/?token={TOKEN}")
        page.get_by_role("link", name="Workers").click()
        expect(page.locator("#live")).to_have_text("Live")
        server.destroy()
        update(page)
        expect(page.locator("#stale")).to_contain_text("A proxy answers 502")
    update(page)
    expect(page.locator("#stale")).to_contain_text("server is not answering")


@sqlite_only
def test_mounted_in_another_app_every_page_and_action_works(app, serve, page):
    def mount(site):
        outer = FastAPI()
        outer.mount("/admin/queue", site)
        return outer

    api = serve(app, mount, "/admin/queue")
    fail(api, "boom")
    page.goto(f"{api.base_url}?token={TOKEN}")
    for name in PAGES[1:]:
        page.get_by_role("link", name=name.capitalize(), exact=True).click()
        page.wait_for_url(f"{api.base_url}{name}")
    press(page, "Delete it…")
    press(page, "Delete 1 job")
    expect(page.get_by_role("status")).to_have_text("Deleted 1 job.")
    assert page.goto(f"{api.base_url}faild").status == 404
    page.get_by_role("link", name="Back to the overview").click()
    page.wait_for_url(str(api.base_url))
