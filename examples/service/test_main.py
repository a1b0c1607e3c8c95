import pytest
from fastapi.testclient import TestClient
from main import api
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind
from shop import app, tracing

from sooner.testing import arun_jobs


@pytest.fixture
def client():
    with TestClient(api) as client:
        yield client
    tracing.force_flush()


def place_order(client, address):
    order = client.post("/acme/orders", json={"address": address}).json()["id"]
    jobs = client.portal.call(arun_jobs, app)  # on the loop that the engine's connections are on
    return client.get(f"/acme/orders/{order}").json()["status"], jobs


def test_order_is_shipped_and_its_tenant_gets_a_receipt(client, caplog):
    caplog.set_level("INFO", "shop")
    status, jobs = place_order(client, "1 Main Street")
    assert (status, [job.state for job in jobs]) == ("shipped", ["succeeded", "succeeded"])
    assert "mailed acme the receipt" in caplog.text


def test_one_trace_runs_from_the_request_to_the_jobs_child(client):
    tracing.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    place_order(client, "1 Main Street")
    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
    chain = [span for span in spans.values() if span.name == "process mail"]
    while chain[-1].parent:
        chain.append(spans[chain[-1].parent.span_id])
    names = ["process mail", "send mail", "process default", "send default"]
    assert [span.name for span in chain[:4]] == names
    assert chain[-1].kind == SpanKind.SERVER


def test_order_that_cannot_be_shipped_raises_an_alert(client, caplog):
    assert place_order(client, " ")[0] == "placed"
    assert "page the team: shop.ship for acme failed" in caplog.text
