import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from urllib.parse import quote

import pytest

import sooner
from sooner.core.records import Selection
from sooner.testing import run_jobs
from sooner.web.wire import MAX_BODY

sqlite_only = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def stored(app):
    return app.store.jobs.count(Selection())


def test_a_known_task_gets_its_types_its_defaults_and_its_size(app, api):
    @app.task(name="bill", queue="money", priority=7, size=lambda day, amount: amount)
    def bill(day: date, amount: Decimal) -> str:
        return f"{day:%A} {amount!r}"

    id_ = api.submit("bill", arguments={"day": "2024-02-29", "amount": "10.50"})
    urgent = api.submit("bill", arguments={"day": "2024-02-29", "amount": "1"}, priority=0)
    assert {kind.size_bin for kind in app.store.claims.heads()} == {1, 4}
    run_jobs(app)
    job = api.job(id_)
    assert (job["result"], job["queue"]) == ("Thursday Decimal('10.50')", "money")
    assert (job["priority"], api.job(urgent)["priority"]) == (7, 0)


@sqlite_only
def test_arguments_that_do_not_fit_the_signature_are_refused_by_name(app, api):
    @app.task(name="resize")
    def resize(path: str, pixels: int): ...

    for arguments, cause in [
        ({"path": "a", "pixels": "many"}, "pixels"),
        ({"path": "a"}, "pixels"),
        ({"path": "a", "pixels": 1, "colour": 2}, "colour"),
        (["a", 1], "by name"),
    ]:
        problem = api.call("jobs", task="resize", arguments=arguments, expect=422)
        assert problem["error"] == "InvalidArguments" and cause in problem["message"]
    assert stored(app) == 0


@sqlite_only
def test_a_parameter_type_that_rejects_its_value_is_a_refusal(app, api):
    @dataclass
    class ClaimRequest:
        items: int

        def __post_init__(self):
            if self.items < 1:
                raise LookupError("an order needs an item")

    @app.task(name="ship")
    def ship(order: ClaimRequest): ...

    problem = api.call("jobs", task="ship", arguments={"order": {"items": 0}}, expect=422)
    assert "an order needs an item" in problem["message"]


def test_an_id_makes_a_submit_safe_to_repeat(app, api):
    id_ = "orders/17 ?#%"
    assert api.submit(id=id_, arguments={"a": 1, "b": 2}) == id_
    api.call("ack", token=api.take()["token"])
    again = api.call("jobs", task="remote", id=id_, arguments={"b": 2.0, "a": 1})
    assert again == {"id": id_, "state": "succeeded", "existed": True}
    assert api.call("jobs", task="remote", id=id_, expect=409)["error"] == "IdConflict"
    api.call("jobs", task="remote", id=id_, arguments={"a": True, "b": 2}, expect=409)
    assert api.job(quote(id_, safe=""))["arguments"] == {"a": 1, "b": 2}
    assert stored(app) == 1


def test_a_batch_is_stored_whole_or_not_at_all(app, api):
    good = {"task": "remote"}
    problem = api.call("jobs/batch", [good, {"task": "a\nb"}], expect=422)
    assert "index 1" in problem["message"]
    api.call("jobs/batch", [good, {**good, "after": ["nothing"]}], expect=404)
    assert stored(app) == 0
    batch = [{**good, "id": "first"}, {**good, "after": ["first"]}, {**good, "delay": 60}]
    jobs = api.call("jobs/batch", batch + [good] * 200)
    assert [job["state"] for job in jobs] == ["ready", "blocked", "scheduled"] + ["ready"] * 200


def test_values_arrive_as_they_were_written(api):
    value = '{"big":9223372036854775809,"exact":0.10000000000000000001,"text":"\\u0000é😀"}'
    api.post("/v1/jobs", content=f'{{"task":"remote","arguments":{value}}}')
    pulled = api.post("/v1/pull", json={"tasks": ["remote"]})
    [job] = pulled.json()
    api.post("/v1/ack", content=f'{{"token":"{job["token"]}","result":{value}}}')
    assert value in pulled.text and api.get(f"/v1/jobs/{job['id']}").text.count(value) == 2


def test_cancel_and_retry_say_whether_they_changed_anything(api):
    id_ = api.submit()
    assert api.call(f"jobs/{id_}/retry") == {"changed": False, "state": "ready"}
    assert api.call(f"jobs/{id_}/cancel") == {"changed": True, "state": "cancelled"}
    assert api.call(f"jobs/{id_}/retry") == {"changed": True, "state": "ready"}
    assert api.get(f"/v1/why/{id_}").json()["cause"] == "no_worker"
    assert api.call("jobs/nothing/cancel", expect=404)["error"] == "JobNotFound"
    assert api.job(id_, wait=0.01)["state"] == "ready"


def test_a_full_queue_asks_the_producer_to_come_back(sqlite_url, serve):
    api = serve(sooner.App(sqlite_url, max_ready={"default": 1}))
    api.submit()
    refused = api.post("/v1/jobs", json={"task": "remote"})
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")


@sqlite_only
def test_bodies_past_a_limit_are_refused_and_store_nothing(app, api):
    def status(arguments):
        return api.post("/v1/jobs", content=b'{"task":"t","arguments":%b}' % arguments).status_code

    def nested(depth):
        return b'{"a":' + b"[" * depth + b"]" * depth + b"}"

    assert status(nested(101)) == status(nested(1_000_000)) == 422
    assert status(json.dumps({"a": "x" * app.backend.max_payload}).encode()) == 413
    assert status(b'{"a":1e999}') == 422
    assert status(b'{"a":"\xff"}') == status(b'{"a":"\\ud800"}') == status(b"{") == 400
    assert api.post("/v1/jobs", content=b" " * (MAX_BODY + 1)).status_code == 413
    assert api.post("/v1/jobs", content=iter([b" " * MAX_BODY, b" "])).status_code == 413
    api.call("jobs/batch", [{"task": "t"}] * 10_001, expect=422)
    for key in "lock", "coalesce":
        for length in 10_001, 10_000_000:
            assert key in api.call("jobs", task="t", **{key: "x" * length}, expect=422)["message"]
    assert "priorty" in api.call("jobs", task="t", priorty=1, expect=422)["message"]
    assert stored(app) == 0
    assert status(nested(100)) == status(b'{"a":[%b[]]}' % (b"[]," * 500)) == 200
