import html
import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sooner.core.kinds import Kind
from sooner.core.records import STATES, NewJob, Selection, WorkerSpec
from sooner.insight.status import status
from sooner.scheduling.auto.recipe import Recipe, Term
from sooner.scheduling.history import History
from sooner.store.celery.events import TaskDelivery, TaskEvent
from sooner.store.celery.records import record
from sooner.store.queries import browsing
from sooner.testing import run_jobs
from sooner.web import cache, metrics

PAGES = ("/", "/waits", "/tasks", "/workers", "/jobs", "/failed")
MARKUP = "<img src=x onerror=alert(1)>\"'{{7*7}}"


def text(api, path, **query):
    api.site._cache.forget()
    page = api.get(path, params=query).raise_for_status().text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page[page.index("<main") :])).split())


def scrape(api):
    api.site._cache.forget()
    families = text_string_to_metric_families(api.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_an_empty_store_says_what_to_do_next(api):
    told = " ".join(text(api, page) for page in PAGES)
    for words in ("No jobs yet", "sooner worker", "Nothing has waited", "No job has failed"):
        assert words in told
    api.submit()
    assert "No worker is running" in text(api, "/")
    assert api.get("/job", params={"id": "nothing"}).status_code == 404


def test_jobs_in_every_state_show_their_text_as_text(app, api):
    named = {"task": MARKUP, "queue": MARKUP, "label": MARKUP, "arguments": {MARKUP: MARKUP}}
    error = dict.fromkeys(("type", "message", "traceback"), MARKUP)
    ids = [api.submit(**named, id=f"{MARKUP}{n}", size=1e308 * (n % 2)) for n in range(3)]
    won, lost, running = sorted(api.pull(queues=[MARKUP], max=3), key=lambda job: job["id"])
    api.call("ack", token=won["token"], result=MARKUP)
    api.call("nack", token=lost["token"], error=error, retries=0)
    others = [
        {"delay": 60},
        {"after": [running["id"]]},
        {"expires": 1e-6},
        *[{"coalesce": "k"}] * 2,
    ]
    ids += [api.submit(**named, **options) for options in others]
    app.job(gone := api.submit(**named)).cancel()
    app.store.maintenance.expire()
    app.pause(task=MARKUP)
    assert all(app.store.jobs.counts().values())

    jobs = [("/job", {"id": id_}) for id_ in (*ids, gone)]
    lists = [("/jobs", {"state": state}) for state in STATES]
    searches = [(page, {name: MARKUP}) for page in ("/jobs", "/tasks") for name in ("text", "task")]
    for path, query in [(page, {}) for page in PAGES] + jobs + lists + searches:
        page = api.get(path, params=query).raise_for_status().text
        assert "<img" not in page and MARKUP in html.unescape(page), (path, query)


def test_celerys_jobs_have_no_buttons_that_it_would_ignore(app, api):
    kind = Kind("celery", 0, "celery:shop.email")
    record(app.store.db, [TaskEvent("celery:1", kind, 1e9, TaskDelivery(1e9))])
    told = " ".join(text(api, page, id="celery:1") for page in ("/", "/tasks", "/job"))
    assert told.count("shop.email") >= 3 and "Pause" not in told and "Cancel" not in told
    assert api.pull(queues=["celery"]) == []


def test_celerys_jobs_show_no_result_since_none_is_recorded(app, api):
    run = TaskDelivery(1e9, started_at=1e9 + 1, finished_at=1e9 + 2, ending="succeeded")
    record(app.store.db, [TaskEvent("celery:1", Kind("celery", 0, "celery:t"), 1e9, run)])
    page = text(api, "/job", id="celery:1")
    assert "succeeded" in page and "Result" not in page


def test_a_result_that_was_changed_is_withheld_from_clients_and_marked_on_pages(app, api):
    @app.task(name="measure")
    def measure():
        return {7: 1.5, "7": 2.5}

    id_ = measure.enqueue().id
    run_jobs(app)
    job = api.job(id_, wait=1)
    assert job["state"] == "succeeded" and job["error"]["type"] == "InvalidResult"
    assert job["result"] is None
    page = text(api, "/job", id=id_)
    assert "not what the task returned" in page and "two of its keys" in page
    assert "InvalidResult" in text(api, "/jobs")


def test_a_retry_says_when_a_parent_is_in_its_way(api):
    child = api.submit(after=[api.submit()])
    api.call("nack", token=api.take()["token"], retries=0)
    assert api.call(f"jobs/{child}/retry")["changed"] is False
    page = api.post("/act", data={"action": "retry", "id": child}, follow_redirects=True)
    assert "must be retried first" in page.text


def test_a_worker_is_not_shown_running_more_jobs_than_it_has_slots(app, api):
    api.call("jobs/batch", [{"task": "remote"}] * 3)
    assert len(api.pull(max=3)) == 3
    with app.store.db.session() as session:
        session.query("UPDATE sooner.worker_session SET slots = 2")
    assert " 2 of 2 " in text(api, "/workers")


def test_a_job_names_the_lane_of_what_it_waits_behind_only_if_that_is_not_its_own(api):
    for priority in (5, 5, 0):
        api.submit(priority=priority)
    last = api.submit()
    api.call("ack", token=api.take()["token"])
    ran, ahead = text(api, "/job", id=last).split("the slots ran")[1].split("Ahead of it")
    assert "remote in lane 5" in ran and "remote in lane 5" in ahead and "lane 0" not in ahead


def test_a_search_finds_text_that_json_escapes_and_labels(api):
    api.submit()
    arguments = {"name": "Zoë", "path": "C:\\tmp"}
    job = {"task": "other", "id": "wanted", "label": "tenant-9", "arguments": arguments}
    api.post("/v1/jobs", content=json.dumps(job, ensure_ascii=True))
    error = {"message": 'no column "größe"'}
    api.call("nack", token=api.take(tasks=["other"])["token"], error=error, retries=0)
    for words in ("zoë", "C:\\tmp", 'column "größe"', "tenant-9", '"name": "Zo'):
        page = api.get("/jobs", params={"text": words}).text
        assert re.findall(r"job\?id=(\w+)", page) == ["wanted"], words


def test_schedules_are_listed_with_their_next_tick_and_say_when_it_was_missed(app, api):
    @app.task
    def digest() -> None: ...

    for number in range(51):
        app.schedule(f"<digest-{number:02}>", "0 9 * * *", digest, tz="Europe/Paris")
    with app.store.db.session() as session:
        session.query("UPDATE sooner.schedule SET next_at = {now} - 90 WHERE name = '<digest-50>'")
    overview = api.get("/").text
    assert "&lt;digest-00&gt;" in overview
    assert "Europe/Paris" in overview
    assert "All schedules" in overview
    first = api.get("/schedules").text
    assert "overdue" not in first
    assert "overdue" in api.get(re.search(r'href="([^"]*after=[^"]*)"', first)[1]).text


def test_odd_queries_get_a_page(api):
    api.submit()
    for name in ("state", "task", "queue", "label", "text", "before", "id", "window", "count"):
        for value in ("\0", "-1", "²", "9" * 5000, "%\\"):
            for path in ("/jobs", "/job") if name != "window" else ("/", "/waits"):
                response = api.get(path, params={name: value, "did": "retry"})
                assert response.status_code in (200, 404, 422), (path, name, value)


def test_a_search_in_bounded_steps_finds_each_job_once(store, monkeypatch):
    monkeypatch.setattr(browsing, "SEARCH_SECONDS", -1)
    monkeypatch.setattr(browsing, "FEW", 50)
    store.enqueue(
        [
            NewJob(f"j{n}", Kind("default", 0, f"Task{n % 3}"), f'{{"n":"{n}%"}}', delay=n % 40)
            for n in range(700)
        ]
    )

    def search(words="", **chosen):
        ids, before = [], None
        with store.db.session() as session:
            while not ids or before:
                selection = Selection(text=words or None, **chosen)
                found = browsing.search(session, selection, limit=7, before=before)
                ids, before = [*(ids or [None]), *found.jobs], found.before
        return [int(job.id[1:]) for job in ids[1:]][::-1]

    assert search("99%") == list(range(99, 700, 100))
    assert search("_") == search("absent") == search(task="absent") == []
    assert search("TASK1") == search(task="Task1") == list(range(1, 700, 3))
    assert search(states=("ready",)) == list(range(0, 700, 40))
    assert search("0%", states=("scheduled",)) == [n for n in range(0, 700, 10) if n % 40]


def test_the_sampled_backlog_adds_up(store):
    store.enqueue([NewJob(f"j{n}", Kind("default", 0, "t"), "{}") for n in range(1234)])
    with store.db.session() as session:
        session.query("UPDATE sooner.job SET ready_at = ready_at - 30")
        session.query(
            "UPDATE sooner.job SET state = 'succeeded', started_at = ready_at + 10,"
            " finished_at = ready_at + 11 WHERE seq <= 600"
        )
    traffic = browsing.traffic(store.db, 3600)
    assert sum(traffic.succeeded) == 600 and traffic.sampled
    assert traffic.ready[0] == 0 and traffic.ready[-1] == pytest.approx(634, abs=21)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_the_time_to_drain_follows_slots_queues_and_pauses(app, api):
    def drain():
        return (seconds := status(app.store).drain.seconds) and round(seconds)

    assert drain() == 0
    api.submit()
    api.call("ack", token=api.take()["token"], seconds=2)
    api.site.close()
    api.call("jobs/batch", [{"task": "remote"}] * 40)
    assert drain() is None
    app.store.workers.register(WorkerSpec("one", ("default",), slots=4), 600)
    app.store.workers.register(WorkerSpec("two", ("other",), slots=100), 600)
    api.submit(queue="other")
    assert drain() == 20 and "Drains in 20" in text(api, "/")
    app.pause(queue="default")
    assert drain() == 2


def test_metrics_count_what_happened_under_bounded_labels(api, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_VALUES", 3)
    api.submit('z"\\')
    api.call("ack", token=api.take()["token"], seconds=2)
    api.site.close()
    assert scrape(api)["sooner_task_estimate_seconds", 'z"\\'] == 2
    api.call("jobs/batch", [{"task": f"t{n}", "queue": f"q{n}", "label": f"{n}"} for n in range(9)])
    api.get("/v1/jobs/nothing")
    samples = scrape(api)
    assert samples["sooner_jobs", "ready"] == samples["sooner_unserved_jobs",] == 9
    assert samples["sooner_task_successes_total", 'z"\\'] == 1
    ready = {key[1]: n for key, n in samples.items() if key[0] == "sooner_queue_ready_jobs"}
    assert ready == {"default": 0, "q0": 1, "q1": 1, "(other)": 7}
    assert samples["sooner_http_requests_total", "404", "get"] == 1
    assert samples["sooner_wait_mean_seconds", "no_worker"] > 0


def test_an_ack_of_a_cancelled_job_is_no_success(app, api):
    api.submit("work")
    token = api.take()["token"]
    app.store.control.cancel(Selection())
    api.call("ack", token=token, seconds=2)
    api.site.close()
    assert app.store.estimates.load() == app.store.estimates.totals("succeeded") == {}


def test_every_server_counts_each_task_under_the_same_name(app, api, serve):
    def successes(server):
        found = scrape(server).items()
        return {key[1]: n for key, n in found if key[0] == "sooner_task_successes_total" and n}

    early, late = ([f"{letter}{n}" for n in range(65)] for letter in "za")
    for each in (early, late):
        api.call("jobs/batch", [{"task": task} for task in each])
        successes(api)  # This server sees the late tasks only after the early ones.
        app.store.estimates.save({Kind("default", 0, task): History(1, 0, 1, 1.0) for task in each})
    counts = successes(api)
    assert counts == successes(serve(app))
    assert counts.keys() > set(early) and counts["(other)"] == 30


def test_the_tasks_page_says_what_a_tasks_run_time_follows(app, api):
    api.submit(task="render")
    recipe = Recipe((Term(("options", "steps"), "size"),), generation=1, explains=0.5, jobs=80)
    app.store.recipes.lease(["render"], 1, 5.0)
    app.store.recipes.save("render", 1, recipe)
    assert "Run time follows options.steps, which explains 50% of its" in text(api, "/tasks")


def test_running_jobs_are_timed_to_the_moment_and_not_to_the_cached_status(api, monkeypatch):
    monkeypatch.setattr(cache, "FRESH", 600.0)
    monkeypatch.setattr(cache, "MAX_AGE", 600.0)
    api.get("/workers")
    api.submit()
    api.take()
    run = re.findall(r'<td class="figure">(.*?)</td>', api.get("/workers").text)[-1]
    assert run.endswith("s")


def test_a_job_that_ends_while_its_page_is_read_is_shown_in_one_state(api, monkeypatch):
    api.submit(id="job")
    token, listings = api.take()["token"], browsing.listings

    def after_the_ack(*arguments):
        api.call("ack", token=token)
        return listings(*arguments)

    monkeypatch.setattr(browsing, "listings", after_the_ack)
    assert "remote running Cancel job It has been running" in text(api, "/job", id="job")


def test_a_batched_jobs_page_shows_the_calls_that_were_split(app, api):
    @app.batched(retries=0)
    def invert(numbers: list[int]) -> list[float]:
        return [1 / number for number in numbers]

    bad, good = invert.enqueue_many([(0,), (4,)])
    run_jobs(app)
    assert all(words in text(api, "/job", id=good.id) for words in ("split", "succeeded", "0.25"))
    assert "ZeroDivisionError" in text(api, "/job", id=bad.id)
    assert all(text(api, page) for page in PAGES)
