"""Metadata over HTTP and on a job's page, and the metrics that count attempts."""

import time

from prometheus_client.parser import text_string_to_metric_families

import sooner
from sooner.core.records import Selection
from sooner.testing import run_jobs


def test_submitted_metadata_passes_the_hooks_and_reaches_consumers_and_the_page(app, api):
    @app.on_enqueue
    def stamp(job):
        if job.meta.get("refuse"):
            raise sooner.InvalidInput("not for you")
        job.meta["via"] = job.task

    id_ = api.submit(meta={"request": "<b>r1"})
    expected = {"request": "<b>r1", "via": "remote"}
    assert api.job(id_)["meta"] == api.take()["meta"] == expected
    page = api.get("/job", params={"id": id_}).text
    assert "&lt;b&gt;r1" in page and "<b>r1" not in page
    assert "not for you" in str(api.call("jobs", task="t", meta={"refuse": 1}, expect=422))
    assert "16,384" in str(api.call("jobs", task="t", meta={"a": "x" * 20_000}, expect=422))


def test_failures_and_histograms_outlive_their_jobs(app, api):
    @app.task(name="t", retries=1)
    def task(fail: bool) -> None:
        time.sleep(0.03)
        assert not fail

    task.enqueue_many([(True,), (False,)])
    task.using(expires=0.001).enqueue(False)
    time.sleep(0.11)
    run_jobs(app, fast_forward=True)
    assert app.store.control.delete(Selection()) == 3
    api.submit(queue="held")
    api.take(queues=["held"])

    families = text_string_to_metric_families(api.get("/metrics").text)
    value = {
        (s.name.removeprefix("sooner_"), *sorted(s.labels.values())): s.value
        for family in families
        for s in family.samples
    }
    assert value["queue_running_jobs", "held"] == 1
    assert (value["task_failures_total", "t"], value["task_failures_total", "remote"]) == (2, 0)
    assert value["task_run_seconds_count", "t"] == value["task_wait_seconds_count", "t"] == 3
    assert value["task_run_seconds_bucket", "0.025", "t"] == 0
    assert value["task_run_seconds_sum", "t"] >= 0.09
    assert value["task_wait_seconds_bucket", "0.1", "t"] <= 1  # the retry
