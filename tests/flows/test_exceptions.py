"""A restored exception reads as the live one did, or says what was not stored."""

import asyncio
import errno
import gc
import json
import logging
import socket
import subprocess
import sys
import threading
import traceback
import urllib.error
import urllib.request
from dataclasses import dataclass
from decimal import Decimal
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import botocore.session
import httpx
import psycopg
import psycopg2
import pydantic
import pytest
import requests
import sqlalchemy

import sooner
from sooner.codec.codecs import ValueCodec
from sooner.flows.journal.exceptions import MAX_BYTES, decode, encode
from sooner.flows.journal.stand_ins import NotStored

SECRET = "hunter2"
CREDENTIALS = {"Authorization": f"Bearer {SECRET}", "X-Own": SECRET, "Cookie": f"id={SECRET}"}
BODIES = {
    "/": '{"error": "später"}'.encode(),
    "/binary": bytes(range(256)),
    "/large": b"x" * 800_000,
    "/huge": b"x" * 2_000_000,
    "/bucket/key": b"<Error><Code>NoSuchKey</Code><Message>gone</Message></Error>",
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(404 if "bucket" in self.path else 503)
        self.send_header("Retry-After", "7")
        self.send_header("Set-Cookie", f"id={SECRET}")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(BODIES[self.path])))
        self.end_headers()
        self.wfile.write(BODIES[self.path])

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def silent():
    """A socket of ours that refuses connections, or never answers once it listens."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock, f"http://127.0.0.1:{sock.getsockname()[1]}/"


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))


def raised(call, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        call(*args, **kwargs)
    return caught.value


def restored(live, *same, exact=True):
    """Check what holds of every exception, and that the expressions `same` read alike."""
    text = encode(live)
    assert len(text) <= MAX_BYTES
    assert SECRET not in text
    error = decode(text)
    assert isinstance(error, type(live))
    assert type(error) is type(live) or not exact
    assert (type(error).__name__, str(error)) == (type(live).__name__, str(live))
    assert not hasattr(error, "never_there")
    assert repr(error) and traceback.format_exception(error)
    assert logging.Formatter().formatException((type(error), error, None))
    assert str(decode(encode(error))) == str(live)
    for expression in same:
        assert eval(expression, {"e": error}) == eval(expression, {"e": live}), expression
    return error


def refuses(error, *expressions):
    for expression in expressions:
        with pytest.raises(NotStored, match="inside the step"):
            eval(expression, {"e": error})


def status_error(client, url):
    body = {"content" if client is httpx else "data": SECRET}
    return raised(client.post(url, headers=CREDENTIALS, **body).raise_for_status)


RESPONSE = [
    *(f"e.response.{name}" for name in ("status_code", "text", "content", "json()", "elapsed")),
    "e.response.headers['RETRY-after'], e.response.headers.get('nope', 1)",
    "'set-cookie' in e.response.headers, list(e.response.headers)",
    "bool(e.response), str(e.response), hasattr(e.response, 'nope'), e.response.close()",
    "e.response.url",
    "e.request.method, str(e.request.url), e.request is e.response.request",
]
CREDENTIAL_READS = ["e.request.headers", "e.response.cookies", "e.response.headers['set-cookie']"]


def test_httpx_status_error_keeps_its_response(site):
    more = ["e.response.is_server_error", "e.request.url.path", "e.response.reason_phrase"]
    error = restored(status_error(httpx, site), *RESPONSE, *more)
    assert isinstance(error.response, httpx.Response)
    assert error.request.url == site
    refuses(error, *CREDENTIAL_READS, "e.request.content")


def test_requests_error_keeps_its_falsy_response(site):
    error = restored(status_error(requests, site), *RESPONSE, "e.response.ok, e.response.reason")
    refuses(error, *CREDENTIAL_READS, "e.request.body")


@pytest.mark.parametrize("client", [httpx, requests])
def test_body_that_is_not_json_fails_to_parse_as_it_did(client, site):
    live = status_error(client, f"{site}/binary")
    error = restored(live, "e.response.content", "e.response.text")
    assert type(raised(error.response.json)) is type(raised(live.response.json))


@pytest.mark.parametrize("client", [httpx, requests])
def test_body_is_left_out_only_past_the_limit(client, site):
    restored(status_error(client, f"{site}/large"), "e.response.text", "e.response.content")
    error = restored(status_error(client, f"{site}/huge"), "e.response.headers['retry-after']")
    refuses(error, "e.response.text", "e.response.content", "e.response.json()")


def test_streaming_body_is_not_read(site):
    with requests.get(site, stream=True) as response:
        refuses(restored(raised(response.raise_for_status)), "e.response.text")
        assert response.raw.read() == BODIES["/"]
    with httpx.stream("GET", site) as response:
        refuses(restored(raised(response.raise_for_status)), "e.response.text")
        assert response.read() == BODIES["/"]


@pytest.mark.parametrize("client", [httpx, requests])
@pytest.mark.parametrize("listens", [False, True])
def test_connection_errors_and_timeouts_keep_their_request(client, listens, silent):
    sock, url = silent
    if listens:
        sock.listen()
    live = raised(client.get, url, headers=CREDENTIALS, timeout=0.1)
    restored(live, "e.request.method, str(e.request.url)", "str(e.__cause__ or e.__context__)")


async def aiohttp_get(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.get(url, headers=CREDENTIALS)


def test_aiohttp_errors_keep_status_headers_and_address(site, silent):
    live = raised(asyncio.run, aiohttp_get(site))
    same = ["e.status, e.message, e.headers['retry-after'], e.history", "e.request_info.url"]
    refuses(restored(live, *same, "e.request_info.method"), "e.request_info.headers")
    restored(raised(asyncio.run, aiohttp_get(silent[1])), "e.host, e.port, e.os_error.errno")


def test_urllib_error_keeps_code_and_headers_and_leaves_its_file_unread(site):
    request = urllib.request.Request(site, headers=CREDENTIALS)
    with raised(urllib.request.urlopen, request) as live:
        same = "e.code, e.status, e.reason, e.url, e.headers['retry-after'], e.headers['nope']"
        error = restored(live, same)
        assert live.read() == BODIES["/"]
    refuses(error, "e.read()")
    error.close()
    made = urllib.error.HTTPError(site, 500, "Oops", {}, None)
    refuses(restored(made, "e.code", exact=False), "e.read()")
    made.close()


def s3_options(site):
    keys = {"aws_access_key_id": "fake", "aws_secret_access_key": SECRET}
    return {"endpoint_url": site, "region_name": "us-east-1", **keys}


def s3(site):
    return botocore.session.Session().create_client("s3", **s3_options(site))


def test_botocore_error_matches_the_class_of_every_session(site):
    live = raised(s3(site).get_object, Bucket="bucket", Key="key")
    headers = "e.response['ResponseMetadata']['HTTPHeaders']['retry-after']"
    error = restored(live, "e.response['Error'], e.operation_name", headers, exact=False)
    later = s3(site).exceptions
    assert isinstance(error, later.NoSuchKey)
    assert not isinstance(error, later.NoSuchBucket)


def in_new_process(code, live):
    start = "import sys\nfrom sooner.flows.journal.exceptions import *\ntext = sys.stdin.read()\n"
    command = [sys.executable, "-c", start + code]
    done = subprocess.run(command, input=encode(live), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_botocore_error_is_caught_in_a_process_that_has_not_made_its_class(site):
    code = f"""
import botocore.session
client = botocore.session.Session().create_client("s3", **{s3_options(site)})
try:
    raise decode(text)
except client.exceptions.NoSuchKey as error:
    print(error.response["Error"]["Code"])
"""
    live = raised(s3(site).get_object, Bucket="bucket", Key="key")
    assert in_new_process(code, live) == "NoSuchKey"


def test_class_whose_module_only_the_step_imports_is_rebuilt_and_not_imported():
    code = 'print(repr(decode(text)), "httpx" in sys.modules)'
    assert in_new_process(code, httpx.ReadError("x")) == "ReadError('x') False"


def test_class_that_its_module_no_longer_has_is_named():
    with pytest.raises(NotStored, match="cannot raise a step's Renamed again"):
        decode(encode(httpx.ReadError("x")).replace("ReadError", "Renamed"))


def test_cause_whose_class_is_not_loaded_does_not_stop_a_resume():
    live = ValueError("outer")
    live.__cause__ = httpx.ReadError("inner")
    assert in_new_process("print(repr(decode(text).__cause__))", live) == "ReadError('inner')"


class APIStatusError(Exception):
    def __init__(self, message, *, response, client=None):
        super().__init__(message)
        self.request, self.response, self.body = response.request, response, response.json()
        self.client = client


def test_sdk_error_keeps_the_response_that_it_holds(site):
    live = APIStatusError("busy", response=status_error(httpx, site).response)
    restored(live, *RESPONSE, "e.body")


def test_object_that_is_not_data_is_refused_by_name_even_to_hasattr(site):
    with requests.Session() as session:
        session.params = {"key": SECRET}
        live = APIStatusError("busy", response=httpx.get(site), client=session)
    error = restored(live, "e.body", exact=False)
    refuses(error, "hasattr(e, 'client')", "getattr(e, 'client', None)")
    with pytest.raises(NotStored, match=r"APIStatusError\.client"):
        _ = error.client


@pytest.mark.parametrize("driver", [psycopg, psycopg2])
def test_database_error_keeps_its_state_and_diagnostics(driver, postgres):
    connection = driver.connect(postgres.url)
    statement = "CREATE TEMP TABLE t (a int UNIQUE); INSERT INTO t VALUES (1), (1)"
    live = raised(connection.cursor().execute, statement)
    code = "e.sqlstate" if driver is psycopg else "e.pgcode"
    restored(live, code, "e.diag.constraint_name, e.diag.message_detail", exact=False)
    connection.close()


def test_text_is_valid_jsonb_whatever_the_message_holds(postgres):
    live = ValueError("nul \0, surrogate \ud800 " + "long" * 1000, b"\0\xff", float("inf"))
    restored(live, "e.args")
    restored(live := ValueError(live.args[0]), "e.args")
    with psycopg.connect(postgres.url) as connection:
        [stored] = connection.execute("SELECT %s::jsonb", [encode(live)]).fetchone()
    assert (stored["module"], stored["type"]) == ("builtins", "ValueError")
    assert len(stored["message"]) == 1000
    assert decode(json.dumps(stored)).args == live.args


def test_sqlalchemy_error_keeps_the_drivers():
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as connection:
        live = raised(connection.exec_driver_sql, "SELECT * FROM nowhere")
    engine.dispose()
    restored(live, "type(e.orig), e.orig.sqlite_errorname, e.statement, e.orig is e.__cause__")


def test_pydantic_error_lists_its_errors():
    class Order(pydantic.BaseModel):
        count: int = pydantic.Field(gt=0)
        name: str

    same = "e.errors(), e.errors(include_url=False), e.error_count(), e.title, e.json()"
    restored(raised(Order, count=0), same, exact=False)


@dataclass
class Price:
    amount: Decimal
    api_key: str


class Slotted(Exception):
    __slots__ = ("price", "unset")

    def __new__(cls, *, price):
        return super().__new__(cls)

    def __init__(self, *, price):
        super().__init__("too dear")
        self.price = price


def joined_failure():
    error = sooner.JobFailed("failed", "ValueError", "Traceback")
    error.joined = True
    return error


@pytest.mark.parametrize(
    ("live", "same"),
    [
        (subprocess.CalledProcessError(2, ["ls"], b"\xff", "no"), "e.cmd, e.stdout, e.returncode"),
        (OSError(errno.ENOENT, "No such file", "a.txt"), "e.errno, e.filename, e.filename2"),
        (OSError("plain"), "e.errno, e.filename"),
        (BlockingIOError(errno.EAGAIN, "again", 3), "e.characters_written"),
        (raised(b"a\xff".decode), "e.object, e.start, e.end, e.reason, e.encoding"),
        (ImportError("no", name="a", path="b"), "e.name, e.path, e.msg"),
        (raised(compile, "a b", "f", "exec"), "e.lineno, e.text"),
        (raised(json.loads, "{"), "e.pos, e.doc"),
        (KeyError(("a", 1)), "e.args"),
        (Slotted(price=Decimal("1.5")), "e.price, hasattr(e, 'unset')"),
        (sooner.Defer(5), "e.seconds"),
        (sooner.Retry("3"), "e.seconds"),
        (sooner.Retry(), "e.seconds"),
        (sooner.GiveUp("no"), "e.args"),
        (joined_failure(), "e.joined, e.error_type, e.traceback"),
    ],
)
def test_exception_with_plain_data_comes_back_as_it_was(live, same):
    restored(live, same, "e.args", "repr(e)")


def test_enums_and_the_fields_of_records_are_kept_without_their_secrets():
    live = ValueError("declined")
    live.status, live.price = HTTPStatus.GONE, Price(Decimal(2), SECRET)
    error = restored(live, "e.status.phrase, e.price.amount, bool(e.price)")
    assert isinstance(error.price, Price)
    refuses(error, "e.price.api_key")


def test_long_message_is_kept_whole_while_it_fits():
    restored(ValueError("x" * 500_000), "e.args")
    assert str(decode(encode(ValueError("x" * 2_000_000)))) == "x" * 1000


def test_attribute_error_is_formatted_without_its_object():
    live = raised(getattr, {"password": SECRET}, "nope")
    refuses(restored(live, "e.name", exact=False), "e.obj")


def test_group_is_split_by_except_star(site):
    live = ExceptionGroup("all", [KeyError(1), ExceptionGroup("in", [status_error(httpx, site)])])
    seen = []
    try:
        raise restored(live, "e.message")
    except* KeyError as group:
        seen.append(group.exceptions[0].args)
    except* httpx.HTTPStatusError as group:
        seen.append(group.exceptions[0].exceptions[0].response.status_code)
    assert seen == [(1,), 503]


def test_causes_and_notes_are_kept():
    live = ValueError("outer")
    live.add_note("a note")
    live.__cause__ = TimeoutError("middle")
    live.__cause__.__context__ = asyncio.CancelledError()
    assert traceback.format_exception(restored(live)) == traceback.format_exception(live)


def local_class():
    class Declined(LookupError):
        def __init_subclass__(cls, *, required):
            pass

        def advice(self):
            return "wait"

    return Declined


def test_local_class_matches_each_call_of_its_function():
    first, second = local_class(), local_class()
    assert isinstance(restored(first("no"), "e.advice()", exact=False), second)


def test_local_class_that_no_longer_exists_is_caught_by_its_bases():
    text = encode(local_class()("no"))
    gc.collect()
    error = decode(text)
    assert isinstance(error, LookupError)
    assert (type(error).__name__, str(error)) == ("Declined", "no")
    refuses(error, "e.advice()")


def test_cycles_depth_and_bulk_are_bounded():
    live = ValueError("first")
    for number in range(2000):
        cause, live = live, ValueError(number)
        live.__cause__ = cause
    live.rows = [f"row {number:020}" for number in range(100_000)]
    live.me, live.status = live, "after the rows"
    refuses(restored(live, "e.status, e.__cause__.args", exact=False), "e.rows", "e.me")


def test_encoding_runs_no_property_and_survives_a_broken_str():
    ran = []

    class Broken(Exception):
        body = property(ran.append)

        def __str__(self):
            raise RuntimeError

    live = Broken()
    live.rows = (ran.append(row) for row in [1])
    refuses(decode(encode(live)), "e.rows")
    assert not ran


def stored_by_0_2(module, name, args, state):
    parts = ValueCodec().encode([args, state]).decode()
    return json.dumps({"module": module, "type": name, "parts": parts})


def test_exception_stored_by_0_2_is_restored():
    state = {"errno": 2, "strerror": "gone", "filename": "a"}
    error = decode(stored_by_0_2("builtins", "FileNotFoundError", [2, "gone"], state))
    assert (type(error), str(error)) == (FileNotFoundError, "[Errno 2] gone: 'a'")
    error = decode(stored_by_0_2("httpx", "HTTPStatusError", ["503"], {}))
    assert isinstance(error, httpx.HTTPStatusError) and str(error) == "503"
    refuses(error, "e.response", "e.request")


@pytest.mark.parametrize("name", [("os", "system"), ("builtins", "dict"), ("builtins", "Gone")])
def test_name_that_is_no_exception_is_refused(name):
    with pytest.raises(NotStored):
        decode(stored_by_0_2(*name, [], {}))
