"""A job's events and steps over HTTP."""

import json
from contextlib import ExitStack
from urllib.parse import quote

import pytest

import sooner
from sooner.client import stream
from sooner.testing import run_jobs
from tests.servers import wait_for
from tests.web.serving import Client, command
from tests.web.test_pages import text

AWKWARD = "a\r\n\r\nevent: end\ndata: é\n\n"


def talker(app):
    """Return a job that has emitted once, and emits again and ends on the message `go`."""

    @app.task
    def talk() -> None:
        sooner.current_job().emit(AWKWARD)
        sooner.current_job().emit((sooner.receive("go"),))

    job = talk.enqueue()
    run_jobs(app)
    return job


def frames(lines):
    """Yield each frame's fields, as a browser parses them. A comment's name is empty."""
    fields = {}
    for line in lines:
        if line:
            name, _, fields[name] = line.partition(": ")
        else:
            yield fields
            fields = {}


def test_events_come_as_they_are_emitted_and_resume_until_nothing_is_left(app, api):
    job = talker(app)
    path = f"/v1/jobs/{job.id}/events"
    with api.stream("GET", path) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        events = (each for each in frames(response.iter_lines()) if "data" in each)
        assert json.loads(next(events)["data"])["value"] == AWKWARD
        job.send("go", 5)
        run_jobs(app)
        second, end = events
    assert (second["id"], json.loads(second["data"])["value"]) == ("2", [5])
    assert end == {"event": "end", "data": '{"state":"succeeded"}'}
    assert api.get(path, params={"after": 1}).text.startswith("id: 2\n")
    assert api.get(path, params={"after": 1}, headers={"Last-Event-ID": "2"}).status_code == 204
    assert api.get(path, headers={"Last-Event-ID": "two"}).status_code == 422
    assert api.get(path, headers={"Authorization": ""}).status_code == 401
    assert api.get("/v1/jobs/absent/events").status_code == 404


def test_quiet_streams_are_kept_alive_and_leave_nothing_behind(embedded, serve, monkeypatch):
    monkeypatch.setattr(stream, "IDLE_SECONDS", 0.05)
    api, path = serve(embedded), f"/v1/jobs/{talker(embedded).id}/events?after=1"
    with ExitStack() as stack:
        responses = [stack.enter_context(api.stream("GET", path)) for _ in range(50)]
        quiet = frames(responses[0].iter_lines())
        assert [next(quiet) for _ in range(4)] == [{"": "keep-alive"}] * 4
        assert api.head(path).status_code == api.get("/v1/status").status_code == 200
    wait_for(lambda: not embedded.backend.watcher._followers and not api.site._broker.waits.open)


def test_a_server_that_stops_ends_its_streams_but_does_not_say_that_the_job_has(local):
    job = talker(local.tasks("").app)
    server, _ = command(local, "--url", local.url)
    address = server.log.split("Open ")[1].split()[0]
    with Client(address) as api, api.stream("GET", f"/v1/jobs/{job.id}/events") as response:
        server.terminate()
        assert b"\nevent: end" not in response.read()
    assert server.wait(30) == 0
    assert "ERROR" not in server.log.upper()


def test_steps_and_unread_messages_are_served_and_a_restart_forgets_the_steps(app, api):
    job = talker(app)
    job.send("<b>", 1)
    job.cancel()
    run_jobs(app)
    *_, message = steps = api.get(f"/v1/jobs/{job.id}/steps").json()
    assert (steps[0]["kind"], message["state"], message["value"]) == (
        "receive",
        "never received",
        1,
    )
    assert api.get(f"/v1/why/{job.id}").json()["flow"]["messages"][0]["state"] == "never received"
    assert "1 never received" in text(api, "/job", id=job.id)
    assert api.post(f"/v1/jobs/{job.id}/retry", params={"restart": "true"}).json()["changed"]
    assert "receive" not in [step.kind for step in job.steps()]


@pytest.mark.parametrize("id_", ["user/steps", "user/events"])
def test_an_escaped_id_is_not_taken_for_a_part_of_another_job(embedded, serve, id_):
    api = serve(embedded)
    api.submit(id=id_)
    assert api.job(quote(id_, safe=""))["id"] == id_
    assert api.get(f"/v1/jobs/{quote(id_, safe='')}/steps").json() == []
