"""The pages that `sooner report` and `sooner simulate` write to a file."""

from playwright.sync_api import expect

from tests.web.staging import fleet, later, sqlite_only


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    return page.evaluate("document.documentElement.scrollWidth") <= 360


def colours(page):
    return page.locator(".causes .legend li").evaluate_all(
        "all => all.map(li => [li.textContent, getComputedStyle(li, '::before').backgroundColor])"
    )


@sqlite_only
def test_a_report_names_its_source_and_has_the_dashboards_colours(project, app, page, visit):
    driver = fleet(app.store, slots=1)
    driver.add("waiting")
    app.pause(queue="default")
    later(driver, 60)
    live = dict(colours(visit("waits").page))
    project.sooner("report", "--html", "report.html")
    page.goto((project.folder / "report.html").as_uri())
    expect(page.locator("main")).to_contain_text(project.url)
    assert dict(colours(page)) == live and len(live) == 4
    assert "`" not in page.inner_text("main") and fits_a_phone(page)


def test_a_simulation_explains_its_terms_and_how_to_apply_it(local, page):
    rows = "".join(f"{n * 100},{'ab'[n % 5 == 0]},{400 if n % 5 == 0 else 10}\n" for n in range(50))
    (local.folder / "trace.csv").write_text(f"arrival_ms,key,duration_ms\n{rows}")
    local.sooner("simulate", "trace.csv", "--slots", 1, "--html", "simulation.html")
    page.goto((local.folder / "simulation.html").as_uri())
    expect(page.locator(".terms dt")).to_contain_text(["fifo", "learned", "oracle", "Load", "Gate"])
    expect(page.locator("main")).to_contain_text("--policy NAME")
    assert fits_a_phone(page)
