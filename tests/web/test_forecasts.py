"""Forecasts and slots needed, as an application, an operator and an autoscaler read them."""

import asyncio
import re

import pytest

from sooner.core.kinds import Kind
from sooner.core.records import WorkerSpec
from sooner.scheduling.history import History
from tests.web.test_pages import scrape, text


@pytest.fixture
def last(app, api):
    """The id of the last of 59 jobs that take 10 s each."""
    app.store.estimates.save({Kind("default", 0, "remote"): History(20, 0, 1, 10, 100)})
    return api.call("jobs/batch", [{"task": "remote"}] * 59)[-1]["id"]


def test_a_job_has_one_forecast_in_python_over_http_and_on_its_page(app, api, last):
    held = api.get(f"/v1/forecast/{last}").json()
    assert (held["status"], held["start"]) == ("held", None)
    app.store.workers.register(WorkerSpec("worker", slots=2), 600)
    told, job = api.get(f"/v1/forecast/{last}").json(), app.job(last)
    assert (told["start"], told["end"]) == pytest.approx((290, 300), rel=0.05)
    for forecast in job.forecast(), asyncio.run(job.aforecast()), job.why().forecast:
        assert forecast.start == pytest.approx(told["start"], rel=0.05)
    assert re.search(r"very likely within [^A-Z]+\. It should end", text(api, "/job", id=last))
    assert "very likely" in str(job.why())
    assert api.get("/v1/forecast/nothing").status_code == 404


def test_an_autoscaler_reads_one_number_with_no_worker_up(api, last):
    def slots(**query):
        return api.get("/v1/slots", params=query)

    assert slots().json() == {"slots": 10, "queues": {"default": 10}}
    assert slots(queue="default", wait=300).json()["slots"] == 2
    assert slots(queue="idle").json() == {"slots": 0, "queues": {"idle": 0}}
    assert {slots(wait=bad).status_code for bad in (0, -1, "nan", "inf", "soon")} == {422}
    assert 'sooner_queue_slots_needed{queue="default",wait="60"} 10.0' in api.get("/metrics").text
    assert api.get("/v1/status").json()["queues"][0]["slots_needed"]["600"] == 1
    assert "Drains in held" in text(api, "/")


@pytest.mark.parametrize("query", ["slots?queue=a&queue=b", "slots?wiat=5", "jobs?tennant=acme"])
def test_a_misspelt_or_repeated_parameter_is_refused(api, query):
    refused = api.get(f"/v1/{query}")
    assert refused.status_code == 422 and "each at most once" in refused.json()["message"]


def test_a_queues_work_is_unknown_while_it_holds_a_task_that_has_never_run(api, last):
    def work():
        metric = scrape(api).get(("sooner_queue_work_seconds", "default"))
        assert metric == api.get("/v1/status").json()["queues"][0]["work"]
        return metric

    api.submit(label="new to a known task")
    assert work() == pytest.approx(600)
    api.call("jobs", task="new")
    assert work() is None
    assert api.get("/v1/status").json()["kinds"][0]["estimate"] is None
    assert re.search(r"default 61 \S+ m?s unknown", text(api, "/"))
