"""A browser's own reader of server-sent events."""

import pytest

from sooner.testing import run_jobs
from tests.servers import wait_for
from tests.web.serving import TOKEN
from tests.web.test_events import AWKWARD, talker

LISTEN = """path => {
    window.seen = [];
    window.source = new EventSource(path);
    source.onmessage = event => seen.push(JSON.parse(event.data).value);
    source.addEventListener("end", event => seen.push(JSON.parse(event.data).state));
}"""


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_an_event_source_gets_each_event_once_and_then_stops_reconnecting(app, api, page):
    job = talker(app)
    page.set_extra_http_headers({"Authorization": f"Bearer {TOKEN}"})  # as an app's proxy would
    page.goto(f"{api.base_url}/health")
    page.evaluate(LISTEN, f"/v1/jobs/{job.id}/events")
    wait_for(lambda: page.evaluate("seen.length"))
    job.send("go", 5)
    run_jobs(app)
    wait_for(lambda: page.evaluate("source.readyState === EventSource.CLOSED"), every=0.1)
    assert page.evaluate("seen") == [AWKWARD, [5], "succeeded"]
