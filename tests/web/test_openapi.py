import hypothesis
import pytest
import requests
import schemathesis
from schemathesis.specs.openapi import checks

from sooner.core.records import Selection

CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.response_schema_conformance,
    checks.content_type_conformance,
]


@pytest.fixture(scope="module")
def generated():
    """Generating requests costs far more than answering them, so both engines get the same ones."""
    return []


def requests_for(document):
    schema = schemathesis.openapi.from_dict(document)
    schema.validate()
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) == sum(map(len, document["paths"].values())) > 10
    cases = []
    for operation in operations:

        @hypothesis.given(operation.as_strategy())
        @hypothesis.settings(max_examples=12, suppress_health_check=list(hypothesis.HealthCheck))
        def collect(case):
            if case.path == "/v1/pull":
                case.body = {**case.body, "wait": 0}
            if "wait" in case.query:  # its id may be that of a job that will never end
                case.query["wait"] = min(case.query["wait"], 0.01)
            cases.append(case)

        collect()
    return cases


def test_generated_requests_get_the_documented_answers(app, api, generated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for its caches
    if not generated:
        generated += requests_for(api.get("/openapi.json").json())
    codes = set()
    with requests.Session() as session:
        for case in generated:
            if case.path.endswith("/events"):
                app.store.control.cancel(Selection())
            response = case.call(str(api.base_url), session, dict(api.headers))
            case.validate_response(response, checks=CHECKS)
            codes.add(response.status_code)
    assert {200, 404, 409, 422} <= codes


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_answers_about_real_jobs_fit_the_document(api):
    schema = schemathesis.openapi.from_dict(api.get("/openapi.json").json())
    id_ = api.submit(size=3)
    pulled = api.post("/v1/pull", json={"tasks": ["remote"]})
    schema["/v1/pull"]["POST"].validate_response(pulled)
    api.call("nack", token=pulled.json()[0]["token"])
    for path in ("/v1/jobs/{id}", "/v1/jobs/{id}/steps", "/v1/why/{id}", "/v1/status"):
        schema[path]["GET"].validate_response(api.get(path.format(id=id_)))
