"""A button does what it said, once, to the jobs that were counted."""

import html
import re

import sooner
from sooner.testing import run_jobs
from tests.web.staging import fail, fail_ready


def form(page, button):
    [found] = [
        f for f in re.findall(r"<form class=\"act\".*?</form>", page, re.DOTALL) if button in f
    ]
    return {n: html.unescape(v) for n, v in re.findall(r'name="(\w+)" value="([^"]*)"', found)}


def send(api, fields):
    return api.post("/act", data=fields, follow_redirects=True).raise_for_status().text


def test_a_form_sent_again_to_another_server_does_not_rerun_jobs_that_failed_again(app, api, serve):
    ids = fail(api, "boom", "boom")
    retry = form(api.get("/failed").text, "Retry these 2")
    assert "Retried 2 jobs." in send(api, retry)
    fail_ready(api, dict.fromkeys(ids, "boom"))
    assert "Retried 2 jobs." in send(api, retry)
    assert 'notice partly" role="status">Nothing was changed' in send(serve(app), retry)
    assert [api.job(id_)["state"] for id_ in ids] == ["failed"] * 2


def test_a_cancel_leaves_jobs_that_came_later_and_says_which_had_moved_on(app, api):
    first, second = api.submit(), api.submit()
    cancel = form(send(api, form(api.get("/jobs?state=ready").text, "Cancel all 2")), "Cancel 2")
    api.take()
    third = api.submit()
    assert "Cancelled 1 job. Left 1 alone" in send(api, cancel)
    assert [api.job(id_)["state"] for id_ in (first, second, third)] == [
        "running",
        "cancelled",
        "ready",
    ]


def test_a_dependent_that_came_after_the_warning_brings_a_new_warning(api):
    parent = api.submit()
    api.submit(after=[parent])
    asked = send(api, form(api.get(f"/job?id={parent}").text, "Cancel"))
    assert "also cancels 1 dependent job" in asked
    api.submit(after=[parent])
    assert "also cancels 2 dependent jobs" in send(api, form(asked, "Cancel 1 job"))
    assert api.job(parent)["state"] == "ready"


def test_a_retry_offers_to_bring_back_what_the_failure_cancelled(api):
    parent = api.submit("charge")
    child = api.submit(after=[parent])
    grandchild = api.submit(after=[child])
    fail_ready(api, {parent: "boom"})
    deleting = send(api, form(api.get("/failed").text, "Delete it"))
    assert "2 dependent jobs that ended as cancelled can never be retried" in deleting
    asked = send(api, form(api.get("/failed").text, "Retry it"))
    assert "Retried 1 job. Retried 2 dependent jobs." in send(api, form(asked, "and 2 dependents"))
    assert api.job(grandchild)["state"] == "blocked"


def test_retrying_all_shows_every_error_first(api):
    fail(api, "PAYMENT_URL is not set", "card already charged")
    asked = send(api, form(api.get("/failed").text, "Retry all 2"))
    reasons = asked.split("different reasons")[1].split("</section>")[0]
    assert "PAYMENT_URL" in reasons and "already charged" in reasons


def test_the_question_lists_only_the_jobs_that_were_counted(api):
    fail(api, "counted")
    delete = form(api.get("/jobs?state=failed").text, "Delete this job")
    fail(api, "came later")
    asked = send(api, delete)
    assert "RuntimeError: counted" in asked and "came later" not in asked


def test_a_delete_counts_only_the_jobs_that_will_go(app, api):
    needed, _ = fail(api, "boom", "boom")
    api.submit(after=[needed], even_if_failed=True)
    asked = send(api, form(api.get("/failed").text, "Delete these 2"))
    assert "Delete 1 job for good?" in asked and "leaves out 1 selected job" in asked
    assert "Deleted 1 job.<" in send(api, form(asked, "Delete 1 job"))
    asked = send(api, form(api.get("/failed").text, "Delete it"))
    assert "There is nothing to delete" in asked and "leaves out 1 selected job" in asked


def test_a_restart_asks_first_and_runs_every_step_again(app, api):
    calls, message = [], "declined\nby the bank"

    @sooner.step
    def reserve() -> None:
        calls.append("reserve")

    @sooner.step
    def charge() -> None:
        raise ValueError(message)

    @app.task(retries=0)
    def order() -> None:
        reserve()
        charge()

    job = order.enqueue()
    run_jobs(app)
    page = api.get(f"/job?id={job.id}").text
    assert re.search(r"It failed at \S+charge", page) and "\\n" not in page.partition("<main")[2]
    asked = send(api, form(page, "Restart"))
    assert "every step runs again" in asked and api.job(job.id)["state"] == "failed"
    assert "Restarted 1 job." in send(api, form(asked, "Restart 1 job"))
    run_jobs(app)
    assert calls == ["reserve"] * 2


def test_a_message_that_is_not_json_is_refused_with_a_way_back(api):
    id_ = api.submit()
    fields = {"action": "send", "id": id_, "name": "ok", "value": "yes", "back": f"job?id={id_}"}
    refused = api.post("/act", data=fields)
    assert refused.status_code == 400 and f'href="/job?id={id_}">Go back' in refused.text
    assert api.get(f"/v1/jobs/{id_}/steps").json() == []
