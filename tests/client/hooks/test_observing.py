"""Logs, traces and Sentry, against the real SDKs with nowhere to send to."""

import json
import subprocess
import sys
from textwrap import dedent

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import sooner
from sooner.integrations import opentelemetry
from sooner.testing import run_jobs
from tests.servers import wait_for
from tests.worker.patches import FIRST_ATTEMPT_TIMED, ONCE_BEGUN

LOGGING = """
import logging

@app.task(retries=0)
def talk():
    extra = {"order": 17, "event": "attempt", "odd": {(1, 2): object()}}
    try:
        1 / 0
    except ZeroDivisionError:
        logging.getLogger("shop").exception("paid %s", "late", extra=extra)
        raise
"""


def test_json_log_names_the_job_and_keeps_tracebacks_and_extra(local):
    job = local.tasks(LOGGING).talk.enqueue()
    events = list(map(json.loads, local.drain("--log-format", "json").splitlines()))
    [line] = [event for event in events if event.get("logger") == "shop"]
    [attempt] = [event for event in events if event["event"] == "attempt"]
    assert (line["job_id"], line["task"], line["order"]) == (job.id, "shop.talk", 17)
    assert line["extra_event"] == "attempt" and "(1, 2)" in line["odd"]
    assert "1 / 0" in line["traceback"] and "1 / 0" in attempt["traceback"]


@pytest.mark.parametrize(
    ("own_format", "line"),
    [
        (None, "ERROR   [shop.talk {}] shop: paid late"),
        ("> %(message)s", "> [shop.talk {}] paid late"),
        ("%(message)s <%(sooner_job)s>", "\npaid late <{}>"),
    ],
)
def test_text_log_names_the_job(local, own_format, line):
    setup = f"logging.basicConfig(format={own_format!r})" if own_format else ""
    job = local.tasks(LOGGING + setup).talk.enqueue()
    assert line.format(job.id) in local.drain()


@pytest.fixture
def traced(embedded):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    for _ in range(2):
        opentelemetry.install(embedded, tracer_provider=provider)
    return provider.get_tracer("test"), exporter.get_finished_spans


def test_spans_form_one_chain_from_the_caller_to_a_jobs_child(embedded, traced):
    tracer, spans = traced

    @embedded.task(queue="mail")
    async def child():
        tracer.start_span("smtp").end()

    @embedded.task
    def parent():
        child.enqueue()

    with tracer.start_as_current_span("request"):
        job = parent.enqueue()
    run_jobs(embedded)
    chain = sorted(spans(), key=lambda span: span.start_time)
    assert [(span.name, span.kind) for span in chain[1:-1]] == [
        ("send default", SpanKind.PRODUCER),
        ("process default", SpanKind.CONSUMER),
        ("send mail", SpanKind.PRODUCER),
        ("process mail", SpanKind.CONSUMER),
    ]
    assert [span.parent.span_id for span in chain[1:]] == [s.context.span_id for s in chain[:-1]]
    assert len({span.context.trace_id for span in chain}) == 1
    assert chain[2].attributes["messaging.message.id"] == job.id


def test_given_traceparent_is_continued_and_only_errors_mark_a_span(embedded, traced):
    @embedded.task(retries=1)
    def task():
        raise sooner.Defer(1) if sooner.current_job().attempt == 1 else KeyError()

    task.using(meta={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "baggage": 7}).enqueue()
    run_jobs(embedded, fast_forward=True)
    _, *attempts = traced[1]()
    assert {span.context.trace_id for span in attempts} == {int("a" * 32, 16)}
    assert [(s.attributes["sooner.outcome"], s.status.status_code) for s in attempts] == [
        ("deferred", StatusCode.UNSET),
        ("retry", StatusCode.ERROR),
        ("failed", StatusCode.ERROR),
    ]


def test_error_type_has_its_module(embedded, traced):
    embedded.task(name="parse", retries=0)(lambda: json.loads("")).enqueue()
    run_jobs(embedded)
    assert traced[1]()[-1].attributes["error.type"] == "json.decoder.JSONDecodeError"


def test_error_type_of_a_retry_is_that_of_its_cause(embedded, traced):
    @embedded.task(retries=0)
    def fetch():
        raise sooner.Retry(30) from KeyError("busy")

    job = fetch.enqueue()
    run_jobs(embedded)
    assert traced[1]()[-1].attributes["error.type"] == job.refresh().error.type == "KeyError"


KILLED = """
import json
import sentry_sdk
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from sooner.integrations import opentelemetry, sentry

class Notes(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            if item.type == "span":
                for span in item.payload.json["items"]:
                    note("sentry", json.dumps(span))
                # The SDK's thread may still be here as its process exits, so the script waits.
                if len((HERE / "sentry.notes").read_text().splitlines()) >= 2:
                    (HERE / "sent.allowed").touch()

class Exporter(ConsoleSpanExporter):
    def export(self, spans):
        for span in spans:
            note("otel", span.to_json(indent=None))

sentry_sdk.init(transport=Notes(), traces_sample_rate=1.0, auto_enabling_integrations=False)
sentry.install(app)
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(Exporter()))
opentelemetry.install(app, tracer_provider=provider)

@app.task(timeout=0.5, retries=1, backoff=0)
def unlucky():
    if sooner.current_job().attempt == 1:
        time.sleep(60)
    if sooner.current_job().attempt == 2:
        os._exit(9)

if __name__ == "__main__":
    with sentry_sdk.start_span(name="request"):
        unlucky.enqueue()
    sentry_sdk.flush()
    until("sent")
"""


def run_script(local, source):
    """Sentry's SDK patches the process that sets it up, so that must not be the test's own."""
    local.env.pop("SENTRY_DSN", None)
    local.tasks("")
    path = local.folder / "shop.py"
    path.write_text(path.read_text() + source)
    return subprocess.check_output([sys.executable, path], env=local.env, text=True).strip()


def test_attempts_that_end_with_their_process_each_get_one_span(local):
    run_script(local, dedent(FIRST_ATTEMPT_TIMED) + KILLED)
    worker = local.worker()
    wait_for(lambda: len(local.notes("sentry")) >= 5)
    worker.terminate()
    assert worker.wait(30) == 0

    def in_order(notes, number):
        """A thread makes a killed attempt's span, maybe after the next attempt has begun."""
        return sorted(map(json.loads, local.notes(notes)), key=lambda s: number(s["attributes"]))

    send, *spans = in_order("otel", lambda each: each.get("sooner.attempt", 0))
    assert {span["parent_id"] for span in spans} == {send["context"]["span_id"]}
    assert [
        (each["sooner.attempt"], each["sooner.outcome"], each.get("error.type"))
        for each in (span["attributes"] for span in spans)
    ] == [(1, "timeout", "Timeout"), (2, "crashed", "Crashed"), (3, "succeeded", None)]

    def retry_count(attributes):
        if "messaging.system" not in attributes:  # the request's span
            return -2
        return attributes.get("messaging.message.retry.count", {"value": -1})["value"]

    _, publish, *spans = in_order("sentry", retry_count)
    assert publish["attributes"]["sentry.op"]["value"] == "queue.publish"
    assert {span["parent_span_id"] for span in spans} == {publish["span_id"]}
    assert [span["status"] for span in spans] == ["error", "error", "ok"]
    for retries, span in enumerate(spans):
        assert span["attributes"]["messaging.message.retry.count"]["value"] == retries
        assert span["attributes"]["messaging.message.receive.latency"]["value"] > 0


SENTRY = """
import json, logging
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
import sooner.integrations.sentry

class Notes(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            note("events", json.dumps(event))

sentry_sdk.init(
    transport=Notes(),
    traces_sample_rate=1.0,
    auto_enabling_integrations=False,
    integrations=[LoggingIntegration(event_level=logging.ERROR)],
)
sooner.integrations.sentry.install(app)

@app.task(retries=1, backoff=0)
def raises(order):
    sentry_sdk.set_tag("order", order)
    if sooner.current_job().attempt == 1:
        raise sooner.Defer(0)
    raise KeyError(order)

@app.task
async def gives_up():
    raise sooner.GiveUp("no")

@app.task(retries=0, timeout=0.05)
async def overruns():
    begun()
    await asyncio.sleep(60)

@app.task
def crashes():
    os._exit(9)

if __name__ == "__main__":
    with sentry_sdk.start_span(name="request") as span:
        raises.using(id="traced", coalesce="k").enqueue("a")
        raises.using(coalesce="k").enqueue("a")
    print(span.trace_id)
    for task in (gives_up, overruns, crashes):
        task.enqueue()
    gives_up.using(expires=0.001).enqueue()
    with app.store.db.session() as session:
        session.query("UPDATE sooner.job SET crashes = 3 WHERE task = 'shop.crashes'")
"""


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_each_failure_reaches_sentry_once(local, log_format):
    trace = run_script(local, dedent(ONCE_BEGUN) + SENTRY)
    local.drain("--log-format", log_format)

    events = [json.loads(line) for line in local.notes("events")]
    by_type = {event["exception"]["values"][-1]["type"]: event for event in events}
    assert len(events) == 5
    assert by_type.keys() == {"KeyError", "GiveUp", "Timeout", "Crashed", "Expired"}
    raised = by_type.pop("KeyError")
    assert raised["exception"]["values"][-1]["stacktrace"]["frames"][-1]["function"] == "raises"
    assert (raised["tags"]["order"], raised["tags"]["sooner.task"]) == ("a", "shop.raises")
    assert raised["contexts"]["job"] == {"id": "traced", "attempt": 3}
    assert raised["contexts"]["trace"]["trace_id"] == trace
    assert raised["event_id"] in local.module.app.job("traced").error.traceback
    assert not any("order" in event["tags"] for event in by_type.values())


def test_importing_sooner_loads_none_of_these_libraries():
    code = "import sys, sooner, sooner.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"opentelemetry", "sentry_sdk", "sqlalchemy", "asyncpg", "fastapi"} & set(loaded)
