"""Jobs that a real Celery worker or an HTTP consumer runs, on every page."""

from contextlib import closing

from playwright.sync_api import expect

from tests.brokers import Redis
from tests.conftest import or_skip
from tests.integrations.celery.conftest import CeleryProject
from tests.integrations.celery.launcher import Launcher
from tests.web.staging import PAGES, fail, postgres_only, sqlite_only


@sqlite_only
def test_celerys_jobs_are_on_every_page_with_no_button_that_it_would_ignore(tmp_path, url, visit):
    with (
        or_skip(),
        Redis() as redis,
        Launcher() as launcher,
        closing(CeleryProject(tmp_path, url, redis.url, launcher)) as shop,
    ):
        shop.tasks("""
            @app.task
            def email(how):
                if how == "fail":
                    raise ValueError("no such address")
                if how == "hang":
                    until("finish")
        """)
        shop.worker("--pool", "threads", "--concurrency", 1)
        shop.run(
            "for how in ('pass', 'fail', 'hang', 'wait'): email.apply_async([how], task_id=how)"
        )
        states = {"pass": "succeeded", "fail": "failed", "hang": "running", "wait": "ready"}
        jobs = [f"job?id={shop.job(name, state).id}" for name, state in states.items()]
        for path in (*PAGES, *jobs, "jobs?state=ready", "jobs?state=failed"):
            main = visit(path)
            expect(main).to_contain_text("shop.email")
            assert "sooner worker" not in main.inner_text(), path
            buttons = main.get_by_role("button").all_inner_texts()
            assert all(text.startswith(("Delete", "Search")) for text in buttons), path
        expect(visit("failed")).to_contain_text("ValueError")


@postgres_only
def test_a_consumers_jobs_are_on_every_page_and_it_counts_as_a_worker(api, visit):
    [failed] = fail(api, "no such address", task="email")
    running, waiting = api.submit("email"), api.submit("email")
    api.take(tasks=["email"], lease=600)
    for path in (*PAGES, *(f"job?id={id_}" for id_ in (failed, running, waiting))):
        main = visit(path)
        expect(main).to_contain_text("email")
        told = main.inner_text().lower()
        assert "no worker is running" not in told and "abandoned" not in told, path
    expect(visit().get_by_role("link", name="Running 1")).to_be_visible()
