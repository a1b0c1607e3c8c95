"""A marked secret goes through every path, on real workers, and shows nowhere."""

import base64
import hashlib
import json
import re
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from click.testing import CliRunner
from pydantic import BaseModel, Field, SecretBytes, SecretStr

from sooner import App, InvalidArguments, Secret, receive
from sooner.cli import COMMANDS, main
from sooner.client.remote import spec_of
from sooner.testing import run_jobs
from tests.dumps import dump
from tests.keys import NEW, OLD, use_keys
from tests.servers import wait_for
from tests.web.staging import readings, sqlite_only

MARK = 'xyzzy "plugh"/é'
TASKS = """
import logging
from urllib.parse import quote_plus
import pydantic, sentry_sdk
from opentelemetry.sdk.trace import TracerProvider, export
from sooner.integrations import opentelemetry, sentry

class Notes(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        note("reports", envelope.serialize())

@app.on_startup
def observe():
    provider = TracerProvider()
    spans = export.ConsoleSpanExporter(out=(HERE / "spans.notes").open("a"))
    provider.add_span_processor(export.SimpleSpanProcessor(spans))
    opentelemetry.install(app, tracer_provider=provider)
    sentry_sdk.init(transport=Notes(), auto_enabling_integrations=False)
    sentry.install(app)

@app.on_failure
def report(job):
    note("failures", repr(job))

class Login(pydantic.BaseModel):
    password: pydantic.SecretStr

@sooner.step
def exchange(login: Login) -> sooner.Secret:
    sooner.current_job().emit({"login": login.password})
    return sooner.Secret(login.password.get_secret_value())

@sooner.step
def refuse(token: sooner.Secret) -> None:
    text = token.get_secret_value()
    raise KeyError(text, text.encode(), f"https://api.test/?key={quote_plus(text)}")

@app.task(size="auto", lock=lambda token: token, coalesce=lambda token: token)
def echo(token: sooner.Secret) -> list[sooner.Secret]:
    return [token]

@app.task(retries=0)
def flow(login: Login, then: str):
    token = exchange(login)
    text = token.get_secret_value()
    sooner.current_job().report(0.5, f"using {text}")
    try:
        refuse(token)
    except KeyError:
        logging.exception("refused %s", text, extra={"token": text})
        if then == "raise":
            raise
    return echo.call(token), sooner.receive("go"), login
"""


def leaks(text):
    data = MARK.encode()
    encoded = (base64.b64encode(data), base64.urlsafe_b64encode(data), data.hex().encode())
    forms = ["xyzzy", "plugh", hashlib.sha256(data).hexdigest()[:16], "$unsealed", OLD, NEW]
    return [form for form in (*forms, *(each[:16].decode() for each in encoded)) if form in text]


def outputs(project, ids):
    """Run every command that reads the store, and yield what it printed."""
    lines = [
        ["status", "--all"],
        ["jobs", "list"],
        ["schedules", "list"],
        ["jobs", "waiting"],
        ["report"],
    ]
    lines += [
        [*words, id_] for id_ in ids for words in (["why"], ["jobs", "show"], ["jobs", "steps"])
    ]
    lines += [[*line, "--json"] for line in lines]
    lines += [
        ["jobs", "stream", ids[0]],
        ["export"],
        ["simulate", "--slots", "1", "--size", "auto"],
    ]
    others = {"demo", "worker", "serve", "replay", "copy", "backup", "restore", "weight", "hold"}
    assert {line[0] for line in lines} >= COMMANDS.keys() - others - {"limit"}
    for line in lines:
        done = CliRunner(env={"SOONER_URL": project.url, "COLUMNS": "300"}).invoke(main, line)
        assert done.exit_code == 0, (line, done.output)
        yield done.output


def test_a_secret_shows_in_no_store_log_trace_page_or_output(project, serve, monkeypatch):
    use_keys(monkeypatch, OLD)
    project.env["SOONER_KEYS"] = f"{NEW},{OLD}"
    shop, login = project.tasks(TASKS), {"password": MARK}
    api = serve(shop.app)
    jobs = [shop.flow.enqueue(shop.Login(**login), then) for then in ("return", "raise", "wait")]
    jobs[0].send("go", SecretBytes(MARK.encode()))
    jobs[2].send("unread", SecretStr(MARK))
    jobs.append(shop.app.job(api.submit("shop.echo", arguments={"token": MARK})))
    shop.app.schedule("daily", "0 3 * * *", shop.echo.using(lock=Secret(MARK)), args=[Secret(MARK)])
    log = project.drain("--log-format", "json" if "postgres" in project.url else "text")

    use_keys(monkeypatch, NEW, OLD)
    hidden = {"password": SecretStr(MARK)}
    assert jobs[0].result(0) == ([Secret(MARK)], SecretBytes(MARK.encode()), hidden)
    assert [event.value for event in jobs[0].stream(timeout=0)] == [{"login": SecretStr(MARK)}]
    assert "?key=[hidden]" in jobs[1].refresh().error.message
    assert shop.app.schedules()[0].args == {"token": Secret(MARK)}

    ids = [job.id for job in jobs]
    notes = ["\n".join(project.notes(name)) for name in ("spans", "reports", "failures")]
    assert all("KeyError" in text for text in (log, *notes))
    shown = [log, *outputs(project, ids)]
    for route in api.site._router.routes:
        for path, query in readings(route, ids[:2] if "events" in route.path else ids):
            shown += [api.get(path, params=query).text] if "GET" in route.methods else []
    for path in ("value?part=steps", "value?part=result", "confirm?action=delete"):
        shown += [api.get(f"/{path}&id={id_}").raise_for_status().text for id_ in ids]
    assert "[hidden]" in api.get("/job", params={"id": ids[3]}).text.rpartition("</style>")[2]
    assert ids[0] not in api.get("/jobs", params={"text": "xyzzy"}).text
    assert not [text for text in shown if "$secret:" in text]
    files = [
        path.read_bytes().decode("latin-1")
        for path in project.folder.glob("sooner.db*")
        if path.is_file()
    ]
    for text in (dump(shop.app.store), *files, *notes, *shown):
        assert not leaks(text), re.findall(".{0,200}(?:xyzzy|plugh).{0,50}", text)[:3]


def test_a_worker_that_lacks_the_key_leaves_the_job_and_why_says_so(project, monkeypatch):
    shop = project.tasks("echo = app.task(name='echo')(lambda token: token)")
    use_keys(monkeypatch, NEW)
    job, plain = shop.echo.enqueue(Secret(MARK)), shop.echo.enqueue("plain")
    project.env["SOONER_KEYS"] = OLD
    lacking = project.worker("--processes", 1)
    assert plain.result(60) == "plain"
    wait_for(lambda: "no worker has the key" in job.why().summary)
    assert re.search(r"the key \w{8}, which is not in \$SOONER_KEYS", job.why().summary)
    assert (job.refresh().state, job.attempts) == ("ready", 0) and not leaks(lacking.log)
    project.env["SOONER_KEYS"] = f"{NEW},{OLD}"
    project.worker("--processes", 1)
    assert job.result(60) == Secret(MARK)


def test_plain_text_for_a_secret_is_refused_where_the_code_is_missing(url, app, api, monkeypatch):
    def enter(token: SecretStr | None) -> bool:
        return token == SecretStr(MARK)

    use_keys(monkeypatch, OLD)
    with closing(App(url)) as worker:
        app.store.registry.save({"enter": spec_of(worker.task(name="enter")(enter))})
        assert (
            "is a secret"
            in api.call("jobs", task="enter", arguments={"token": MARK}, expect=422)["message"]
        )
        with pytest.raises(InvalidArguments, match="'token' is a secret"):
            app.remote("enter").enqueue(MARK)
        job = app.remote("enter").enqueue(Secret(MARK))
        run_jobs(worker)
    assert job.result(0) is True and not leaks(dump(app.store))


class Login(BaseModel):
    user: str = ""
    password: SecretStr | None = Field(None, alias="pass")
    others: list["Login"] = []


@dataclass
class Vault:
    keys: dict[str, Secret]


class Pair(NamedTuple):
    user: str
    key: Secret


@sqlite_only
@pytest.mark.parametrize(
    ("type_", "plain", "harmless"),
    [
        (Login, {"pass": MARK}, {"user": "ada", "pass": None}),
        (Login | None, {"others": [{"password": MARK}]}, {"others": [{"user": "ada"}]}),
        (list[Vault], [{"keys": {"a": MARK}}], [{"keys": {}}]),
        (list[Secret], [MARK], []),
        (Pair | None, ["ada", MARK], None),
    ],
)
def test_plain_text_for_a_secret_is_refused_at_any_depth(url, app, api, type_, plain, harmless):
    def enter(value: type_): ...

    with closing(App(url)) as worker:
        app.store.registry.save({"enter": spec_of(worker.task(name="enter")(enter))})
    refusal = api.call("jobs", task="enter", arguments={"value": plain}, expect=422)
    assert "is a secret" in refusal["message"] and not leaks(refusal["message"])
    with pytest.raises(InvalidArguments, match="is a secret"):
        app.remote("enter").enqueue(plain)
    assert api.submit("enter", arguments={"value": harmless})


def test_a_message_from_outside_is_encrypted_as_it_is_sent_or_else_as_it_is_received(
    url, app, api, monkeypatch
):
    use_keys(monkeypatch, OLD)

    @app.task
    def flow() -> bool:
        codes = [receive("code", type=SecretStr) for _ in range(3)]
        login = receive("login", type=Login)
        return {*codes, login.password} == {SecretStr(MARK)}

    job, text = flow.enqueue(), json.dumps(MARK)
    api.call(f"jobs/{job.id}/send", name="code", value=MARK, secret=True)
    form = {"action": "send", "id": job.id, "name": "code", "value": text, "secret": "on"}
    api.post("/act", data=form)
    CliRunner(env={"SOONER_URL": url}).invoke(
        main, ["jobs", "send", job.id, "code", text, "--secret"]
    )
    refusal = api.call(f"jobs/{job.id}/send", name="code", value=1, secret=True, expect=422)
    assert "must be JSON text" in refusal["message"] and not leaks(dump(app.store))
    api.call(f"jobs/{job.id}/send", name="login", value={"pass": MARK})
    run_jobs(app, resume_every_step=True)
    assert job.result(0) is True and not leaks(dump(app.store))


def test_a_consumer_over_http_leaves_a_job_that_holds_a_secret(app, api, monkeypatch):
    use_keys(monkeypatch, OLD)
    task = app.task(name="echo")(lambda token: token)
    job, plain = task.enqueue(Secret(MARK)), task.enqueue("$secret:00000000:AAAA")
    assert api.take()["id"] == plain.id and not api.pull()
    assert "consumer over HTTP" in job.why().summary
    run_jobs(app)
    assert job.result(0) == Secret(MARK)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_worker_does_not_start_with_a_bad_key(project):
    project.tasks("app.task(name='task')(lambda: None)")
    project.env["SOONER_KEYS"] = "xyzzy"
    done = project.sooner("worker", "shop:app", check=False)
    assert done.returncode == 1 and "key 1 of $SOONER_KEYS" in done.stderr
    assert not leaks(done.stderr)
