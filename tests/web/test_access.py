import re
import time
from types import SimpleNamespace

import pytest
from fastapi import FastAPI

from sooner.errors import InvalidInput
from sooner.web import Site, auth
from tests.web.serving import TOKEN, Client

pytestmark = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def signed_in(api):
    browser = Client(api.base_url, token=None)
    browser.get("/", params={"token": TOKEN})
    return browser, re.search(r'name="proof" value="(\w+)"', browser.get("/").text)[1]


def test_everything_but_health_needs_the_token(api):
    id_ = api.submit(arguments={"secret": "xyzzy"})
    routes = api.site._router.routes
    assert len(routes) > 20
    for token in (None, "wrong", TOKEN[:-1]):
        with Client(api.base_url, token) as stranger:
            for route in routes:
                path = route.path.replace("{id:path}", id_)
                response = stranger.request(min(route.methods), path, params={"id": id_})
                assert response.status_code == (200 if path == "/health" else 401), path
                assert "xyzzy" not in response.text and "sooner.db" not in response.text
    assert api.job(id_)["state"] == "ready"


def test_a_site_cannot_be_made_without_a_token(app, monkeypatch):
    monkeypatch.delenv("SOONER_TOKEN", raising=False)
    for token in (None, "", " ", "é"):
        with pytest.raises(InvalidInput, match="token"):
            Site(app, token=token)


def test_the_link_leaves_a_cookie_that_is_not_the_token(api):
    with Client(api.base_url, token=None) as browser:
        welcome = browser.get("/jobs", params={"token": TOKEN, "state": "ready"})
        assert (welcome.status_code, welcome.headers["location"]) == (303, "/jobs?state=ready")
        cookie = welcome.headers["set-cookie"]
        assert "HttpOnly" in cookie and "SameSite=lax" in cookie and TOKEN not in cookie
        page = browser.get("/jobs")
        assert page.status_code == 200 and TOKEN not in page.text
        assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
        assert browser.post("/v1/jobs", json={"task": "t"}).status_code == 401


def test_a_stranger_cannot_have_a_long_form_parsed(api):
    with Client(api.base_url, token=None) as stranger:
        assert stranger.post("/sign-in", content=b"a&" * 20_000).status_code == 413
        longest = {"token": TOKEN, "back": "jobs?text=" + "%" * 7990}
        assert stranger.post("/sign-in", data=longest).status_code == 303


@pytest.mark.parametrize("token", [TOKEN, "only-looks"])
def test_a_session_ends_after_14_days_whatever_the_browser_keeps(app, serve, monkeypatch, token):
    def status_after(seconds, cookie):
        monkeypatch.setattr(auth, "time", SimpleNamespace(time=lambda: now + seconds))
        return browser.get("/jobs", headers={"Cookie": cookie}).status_code

    with Client(serve(app, view_token="only-looks").base_url, token=None) as browser:
        now, days = time.time(), 14 * 86400
        cookie, *settings = (
            browser.get("/", params={"token": token}).headers["set-cookie"].split("; ")
        )
        assert f"Max-Age={days}" in settings
        assert [status_after(days + more, cookie) for more in (-2, 600)] == [200, 401]
        assert status_after(days + 600, cookie.replace("=", "=f")) == 401


def test_a_form_needs_proof_that_it_came_from_a_page(api):
    id_ = api.submit()
    browser, proof = signed_in(api)
    form = {"action": "cancel", "id": id_}
    for forged in ({}, {"proof": ""}, {"proof": "0" * 64}, {"proof": "é"}):
        assert browser.post("/act", data=form | forged).status_code == 403
        assert browser.post("/sign-out", data=forged).status_code == 403
    assert browser.get("/act", params=form | {"proof": proof}).status_code == 405
    assert browser.post("/act", data={"action": "cancel", "proof": proof}).status_code == 422
    assert api.job(id_)["state"] == "ready"
    done = browser.post("/act", data=form | {"proof": proof, "back": "//example.test/"})
    assert done.headers["location"] == "/?did=cancel.1.1.0.0"
    assert api.job(id_)["state"] == "cancelled"


def test_a_mounted_site_keeps_to_its_prefix(app, serve):
    def mount(site):
        outer = FastAPI()
        outer.mount("/admin/queue", site)
        return outer

    api = serve(app, mount, "/admin/queue")
    id_ = api.submit()
    api.call("nack", token=api.take()["token"], retries=0)
    browser, proof = signed_in(api)
    assert [cookie.path for cookie in browser.cookies.jar] == ["/admin/queue"]
    for page in ("", "waits", "tasks", "workers", "jobs", "failed", f"job?id={id_}"):
        targets = re.findall(r' (?:href|action)="(?!data:|#)([^"]*)', browser.get(f"/{page}").text)
        assert len(targets) > 7 and all(t.startswith("/admin/queue/") for t in targets)
    done = browser.post("/act", data={"action": "retry", "id": id_, "proof": proof, "back": "jobs"})
    assert done.headers["location"] == "/admin/queue/jobs?did=retry.1.1.0.0"
    assert api.get("/openapi.json").json()["servers"] == [{"url": "/admin/queue"}]
