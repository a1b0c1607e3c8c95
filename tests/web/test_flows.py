"""A flow from outside: `why`, the command line, the HTTP API and the job's page."""

import json
import time

import pytest
from click.testing import CliRunner
from starlette.datastructures import QueryParams

import sooner
from sooner.cli.jobs import jobs
from sooner.core.kinds import Kind
from sooner.core.records import Selection
from sooner.scheduling.history import History
from sooner.store.queries.effects import effect_of
from sooner.support.text import duration
from sooner.testing import run_jobs
from sooner.web.dashboard import actions
from tests.web.test_pages import text


def test_a_flow_can_be_followed_and_answered(app, api, url):
    @app.task
    def child() -> int:
        return sooner.receive("n")

    @sooner.step
    def split() -> list[sooner.Job[int]]:
        return [child.enqueue()]

    @app.task
    def parent() -> list:
        sooner.current_job().report(0.999, "<b>nearly</b>")
        children = split()
        return [sooner.receive("<i>ok</i>", timeout=3600), *sooner.join(children)]

    job = parent.enqueue()
    [_, waiting] = run_jobs(app)
    told = str(job.why())
    assert "waits for the message '<i>ok</i>', which times out in" in " ".join(told.split())
    assert "split took" in told
    assert job.why().cause == "suspended"
    assert set(job.why().timeline[-1].causes) == {"suspended"}
    assert "99%: <b>nearly</b>" in told
    assert api.job(job.id)["progress"] == {"fraction": 0.999, "message": "<b>nearly</b>"}
    page = api.get("/job", params={"id": job.id}).text
    assert "99%: &lt;b&gt;nearly" in page
    assert "receive &#39;&lt;i&gt;ok" in page
    assert waiting.id in page
    listed = api.get("/jobs", params={"task": job.task}).text
    assert ">suspended<" in listed
    assert "99% done" in listed

    message = {"name": "<i>ok</i>", "value": {"$types": 1}}
    assert api.post(f"/v1/jobs/{job.id}/send", json=message).json() == {
        "changed": True,
        "state": "ready",
    }
    run_jobs(app)
    assert job.why().waiting_for == {waiting.id: "blocked"}

    def send(value):
        return CliRunner().invoke(jobs, ["send", waiting.id, "n", value, "--url", url])

    assert "must be JSON" in send("five").output
    assert send(json.dumps(-5)).exit_code == 0
    run_jobs(app)
    assert job.result(0) == [{"$types": 1}, -5]
    assert api.post(f"/v1/jobs/{job.id}/send", json=message).status_code == 409
    assert "resumed and ran" in str(job.why())


def test_a_retry_of_a_flow_counts_the_children_that_it_would_run_again(app):
    @app.task(retries=0)
    def child(n: int) -> float:
        return 1 / n

    @sooner.step
    def split() -> list[sooner.Job[float]]:
        return child.enqueue_many([(0,), (0,), (1,)])

    @app.task
    def parent() -> list[float]:
        return sooner.join(split())

    job = parent.enqueue()
    run_jobs(app)
    assert "Traceback" not in job.why().summary
    form = QueryParams({"action": "retry", "id": job.id})
    assert actions.act(app, form) is None  # it asks first
    with app.store.db.session() as session:
        effect = effect_of(session, *actions.read(form))
    assert actions.warnings("retry", effect) == [
        "This also retries 2 unsuccessful jobs that steps enqueued."
    ]


def test_a_cancel_counts_children_at_any_depth_and_a_retry_not_those_that_were_caught(app, api):
    @app.task(retries=0)
    def child(depth: int) -> None:
        if depth < 0:
            raise ValueError
        spawn(depth - 1) if depth else sooner.receive("never")

    @sooner.step
    def spawn(depth: int) -> sooner.Job[None]:
        return child.enqueue(depth)

    @app.task
    def parent() -> None:
        with pytest.raises(sooner.JobFailed):
            sooner.join([spawn(-1)])
        spawn(1)
        sooner.receive("never")

    def effect(action):
        with app.store.db.session() as session:
            return effect_of(session, action, Selection(ids=(job.id,)))

    job = parent.enqueue()
    run_jobs(app)
    assert (effect("cancel").running, effect("cancel").dependents) == (1, 1)
    job.cancel()
    assert "Cancel requested" in text(api, "/job", id=job.id)
    run_jobs(app)
    assert (effect("retry").jobs, effect("retry").members) == (1, 0)


def test_a_flows_run_is_all_of_its_attempts_with_no_prediction_for_one(app, api):
    @sooner.step
    def work() -> None:
        time.sleep(0.05)

    @app.task
    def flow() -> None:
        work()
        sooner.receive("go")

    job = flow.enqueue()
    app.store.estimates.save({Kind("default", 0, job.task): History(20, 0, 1, 7)})
    run_jobs(app)
    assert job.why().predicted is None
    job.send("go", None)
    run_jobs(app)
    why = job.why()
    assert why.run == pytest.approx(sum(entry.run for entry in why.timeline)) and why.run >= 0.05
    assert f"Run {duration(why.run)} Predicted -" in text(api, "/job", id=job.id)
