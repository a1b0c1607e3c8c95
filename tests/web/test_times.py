"""Times over HTTP, and tasks that the server knows only from the store."""

from datetime import UTC, datetime

LATER = datetime(2100, 1, 1, tzinfo=UTC)


def test_job_is_submitted_for_a_time_and_rescheduled(api):
    id_ = api.submit("ship", at=LATER.isoformat())
    assert api.job(id_)["ready_at"] == LATER.timestamp()
    path = f"/v1/jobs/{id_}/reschedule"
    for unclear in ({"at": "2100-01-01T00:00:00"}, {"at": LATER.isoformat(), "delay": 1}):
        assert api.post(path, json=unclear).is_client_error
    assert api.post(path, json={}).json() == {"changed": True, "state": "ready"}
    assert api.post(path, json={"delay": 600}).json() == {"changed": True, "state": "scheduled"}
    assert api.post("/v1/jobs/none/reschedule", json={}).status_code == 404


def test_debounced_submits_are_one_run(api):
    first, *rest = (api.submit("index", coalesce="k", debounce=600) for _ in range(20))
    assert {api.job(id_)["folded_into"] for id_ in rest} == {first}
    assert api.job(first)["ready_at"] >= api.job(rest[-1])["enqueued_at"] + 599.999


def test_server_without_the_app_uses_what_workers_registered(app, api):
    as_of_0_2 = (
        '{"queue":"post","priority":7,"debounce":null,"max_debounce":null,'
        '"parameters":[],"computed":[]}'
    )
    with app.store.db.session() as session:
        session.query("INSERT INTO sooner.task VALUES ('ship', :spec)", spec=as_of_0_2)
    job = api.job(api.submit("ship"))
    assert (job["queue"], job["priority"]) == ("post", 7)
