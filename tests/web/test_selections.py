"""The command line and the HTTP API find the same jobs as the dashboard does."""

import json

import pytest
from click.testing import CliRunner

import sooner
from sooner.cli.jobs import jobs
from sooner.dispatch.services.scheduler import Scheduler
from sooner.store.queries import flows, waiting
from sooner.testing import run_jobs


@pytest.fixture
def cli(url):
    return lambda *arguments: CliRunner().invoke(jobs, [*arguments, "--url", url])


@pytest.fixture
def listed(api, cli):
    def listed(**filters):
        """Return the ids that a filter finds, once all three interfaces agree on them."""
        ids = {job["id"] for job in api.get("/v1/jobs", params=filters).raise_for_status().json()}
        options = [f"--{name.replace('_', '-')}={value}" for name, value in filters.items()]
        assert {job["id"] for job in json.loads(cli("list", "--json", *options).output)} == ids
        page = api.get("/jobs", params=filters).text
        assert page.count('class="subject"') == len(ids) and all(id_ in page for id_ in ids)
        return ids

    return listed


def test_waiting_flows_are_counted_and_listed_by_what_they_wait_for(
    app, api, cli, listed, monkeypatch
):
    @app.task
    def flow(*names: str) -> None:
        if names:
            sooner.receive_any(names, timeout=3600 if names[1:] else None)
        sooner.sleep(3600)

    calls = [("ok",), ("ok", "no"), ("OK",), (), ("ok",), ("ok",)]
    one, either, other, asleep, answered, cancelled = flow.enqueue_many(calls)
    run_jobs(app)
    answered.send("ok")
    cancelled.cancel()
    run_jobs(app)
    assert listed(waiting_for="receive:ok") == {one.id, either.id}
    assert listed(waiting_for="receive") == {one.id, either.id, other.id}
    assert listed(waiting_for="sleep") == {asleep.id, answered.id}
    assert api.get("/v1/jobs?waiting_for=ok").status_code == 422

    counted = api.get("/v1/waiting").json()
    assert json.loads(cli("waiting", "--json").output) == counted and counted["complete"]
    groups = {group["waiting_for"]: group["flows"] for group in counted["groups"]}
    assert groups == {"receive:ok": 2, "receive:no": 1, "receive:OK": 1, "sleep": 2}
    monkeypatch.setattr(waiting, "MAX_COUNTED", 2)
    assert "only the newest were counted" in cli("waiting").output


def test_a_flow_names_its_failed_and_its_slowest_child(app, api, cli, listed):
    @app.task(retries=0)
    def part(number: int) -> float:
        return 1 / number

    @sooner.step
    def split() -> list[sooner.Job[float]]:
        return part.enqueue_many([(number,) for number in (1, 0, 2)])

    @app.task(retries=0)
    def whole() -> None:
        sooner.join(split())

    job = whole.enqueue()
    run_jobs(app)
    [bad], [slow] = listed(flow=job.id, state="failed"), listed(flow=job.id, text='"number":2')
    app.store.db.query("UPDATE sooner.job SET started_at = started_at - 60 WHERE id = :id", id=slow)
    told = " ".join(str(job.why()).split())
    assert f"Children 2 succeeded, 1 failed Failed {bad} " in told and f"Slowest {slow} " in told
    children = api.get(f"/v1/why/{job.id}").json()["flow"]["children"]
    assert (children["failed"][0]["id"], children["slowest"]["id"]) == (bad, slow)

    assert f"stay failed until they are retried too: {job.id}" in cli("retry", bad).output
    assert api.call(f"jobs/{bad}/retry", {}).get("failed_flows") is None  # nothing was retried
    run_jobs(app)
    assert api.call(f"jobs/{bad}/retry", {})["failed_flows"] == [job.id]


def test_a_blocked_row_says_why_and_an_empty_search_selects_nothing(api, cli):
    api.submit(after=[api.submit(lock="a")])
    api.submit(lock="a")
    page = api.get("/jobs?state=blocked").text
    assert "It depends on other jobs" in page and "It waits its turn for the lock" in page
    assert "must not be empty" in cli("cancel", "--text=").output
    assert "No job matches" in api.get("/jobs", params={"text": "a\0b"}).text


def test_a_long_value_is_left_out_of_the_page_and_is_one_link_away(app, api, monkeypatch):
    monkeypatch.setattr(flows, "MAX_LISTED", 10)

    @sooner.step
    def read() -> str:
        return "a long answer"

    @app.task
    def flow() -> None:
        read()

    job = flow.enqueue()
    run_jobs(app)
    page = api.get("/job", params={"id": job.id}).text
    assert "too long to list" in page and "a long answer" not in page
    assert api.get("/value", params={"id": job.id, "part": "steps"}).json()[0]["value"] == read()


def test_a_schedule_is_run_over_http_and_has_only_its_own_jobs(app, api, listed):
    @app.task
    def digest() -> None: ...

    for name in ("acme", "zeta"):
        app.schedule(name, "@yearly", digest)
        api.call("schedules/run", name=name)
    api.call("schedules/run", name="\0", expect=422)
    Scheduler(app).work()
    [zeta] = api.get("/v1/schedules?after=acme").json()
    assert listed(schedule="zeta") == {zeta["last_job"]} and zeta["state"] == "ready"
