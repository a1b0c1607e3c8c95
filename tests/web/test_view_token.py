"""The view token looks at everything but jobs' data, and changes nothing."""

import re
from contextlib import contextmanager
from typing import NamedTuple

import pytest
from msgspec import Raw, Struct, json

import sooner
from sooner.errors import InvalidInput
from sooner.testing import run_jobs
from sooner.web import Site
from sooner.web.viewers import redacted
from tests.dumps import dump
from tests.web.serving import TOKEN, Client
from tests.web.staging import fleet, readings, sqlite_only

VIEW, MARK = "a-token-that-only-looks", "xyzzy"


@pytest.fixture
def ids(app):
    """Jobs in many states, with MARK in every kind of data that a job has."""

    @sooner.step
    def look_up(text: str) -> str:
        sooner.current_job().emit(text)
        return text

    @app.task(name="flow", retries=0)
    def flow(text: str, then: str) -> str:
        sooner.current_job().report(0.5, look_up(text))
        if then == "raise":
            sooner.step(int)(text)
        return sooner.receive("go") if then == "wait" else text

    jobs = [flow.using(meta={"note": MARK}).enqueue(MARK, then) for then in ("return", "raise")]
    jobs += [flow.using(lock=MARK).enqueue(MARK, "wait") for _ in range(2)]
    jobs.append(flow.using(after=[jobs[1]]).enqueue(MARK, "return"))
    jobs[2].send("other", MARK)
    jobs += app.producer.send(flow.pack_encoded([f'{{"{MARK}": 1}}']))
    app.schedule("nightly", "0 3 * * *", flow, args=(MARK, "return"))
    run_jobs(app)
    fleet(app.store, tasks=("flow",), code=refuser(app))
    return [job.id for job in jobs]


def refuser(app):
    with app.store.db.session() as session:
        return session.value("SELECT max(refused_by) FROM sooner.job")


@contextmanager
def viewer(api, *, browser=False):
    with Client(api.base_url, None if browser else VIEW) as client:
        if browser:
            assert client.get("/", params={"token": VIEW}).status_code == 303
        yield client


def test_no_route_shows_a_viewer_any_data_or_lets_it_change_the_store(app, serve, ids):
    api = serve(app, view_token=VIEW)
    api.get("/failed")  # This page groups new failures, whoever looks at it.
    before, refused, marked = dump(app.store), set(), set()
    with viewer(api) as client:
        for route in api.site._router.routes:
            if "GET" not in route.methods:
                path, form = re.sub("{.*}", ids[1], route.path), {"action": "retry", "id": ids[1]}
                status = client.request(min(route.methods), path, data=form).status_code
                assert status == {"/sign-in": 401, "/sign-out": 303}.get(path, 403), path
                continue
            for path, query in readings(route, ids):
                seen = client.get(path, params=query)
                assert MARK not in seen.text and "Traceback" not in seen.text, path
                if seen.status_code == 403:
                    refused.add(route.path)
                    continue
                whole = api.get(path, params=query)
                assert seen.status_code == whole.status_code < 500, path
                if MARK in whole.text:
                    marked.add(route.path)
                elif not any(id_ in str(seen.url) for id_ in ids) or path in ("/waits", "/tasks"):
                    assert "[hidden]" not in seen.text.rpartition("</style>")[2], (
                        f"{path}: see `viewers.PUBLIC`"
                    )
    assert dump(app.store) == before
    assert refused >= {"/value", "/v1/jobs/{id:path}/events"}
    assert marked >= {
        "/",
        "/job",
        "/jobs",
        "/failed",
        "/v1/jobs",
        "/v1/status",
        "/v1/why/{id:path}",
    }


@sqlite_only
def test_a_viewer_finds_a_job_by_its_id_and_never_by_its_data(app, serve, ids):
    api = serve(app, view_token=VIEW)
    assert ids[0] in api.get("/jobs", params={"text": MARK}).text
    with viewer(api, browser=True) as browser:
        browser.follow_redirects = True
        hit, miss = (browser.get("/jobs", params={"text": text}) for text in (MARK, "plugh"))
        assert hit.text.replace(MARK, "plugh") == miss.text
        found = browser.get("/jobs", params={"text": ids[1]})
        assert "ValueError: [hidden]" in found.text and "data-viewer" in found.text
        assert ids[1] in browser.get("/jobs", params={"text": "", "state": "failed"}).text
        assert browser.get("/jobs", params={"a_new_filter": MARK}).status_code == 403


@sqlite_only
def test_a_viewers_cookie_opens_no_form_but_signing_out(app, serve):
    api = serve(app, view_token=VIEW)
    with viewer(api, browser=True) as browser:
        proof = re.search(r'name="proof" value="(\w+)"', browser.get("/").text)[1]
        paused = browser.post("/act", data={"action": "pause", "queue": "default", "proof": proof})
        assert paused.status_code == 403 and "this needs $SOONER_TOKEN" in paused.text
        assert browser.get("/metrics").status_code == 200
        assert browser.get("/v1/status").status_code == 401
        assert browser.post("/sign-out", data={"proof": proof}).status_code == 303
        assert browser.get("/").status_code == 401
    assert not app.store.control.paused()


def test_a_field_that_nobody_has_listed_is_hidden():
    class Row(NamedTuple):
        task: str
        note: str

    class New(Struct):
        jobs: list[Row]
        counts: dict[str, int]
        value: Raw
        other: object

    new = New([Row("charge", MARK)], {MARK: 3}, Raw(b"7"), ValueError(MARK))
    assert json.decode(json.encode(redacted(new))) == {
        "jobs": [["charge", "[hidden]"]],
        "counts": {"[hidden]": 3},
        "value": "[hidden]",
        "other": "[hidden]",
    }


def test_the_view_token_comes_from_the_environment_and_must_differ(embedded, serve, monkeypatch):
    monkeypatch.setenv("SOONER_VIEW_TOKEN", VIEW)
    with viewer(serve(embedded)) as client:
        assert "sooner_jobs" in client.get("/metrics").text
    for bad in (TOKEN, "two words"):
        with pytest.raises(InvalidInput, match="SOONER_VIEW_TOKEN"):
            Site(embedded, token=TOKEN, view_token=bad)
