"""Failed jobs by cause."""

import sqlite3
from contextlib import closing

import botocore.config
import botocore.session
import httpx
import psycopg
import pytest
import requests
import sqlalchemy
from starlette.responses import Response

from sooner.core.attempts import Failure
from sooner.core.records import Selection
from sooner.store.jobs import failures
from sooner.store.queries import failed
from tests.store.driver import Driver
from tests.web.serving import in_thread


def cause(message, type="RuntimeError", line=9, task="charge", folder="/srv", code="raise error"):
    frames = f'  File "{folder}/shop.py", line {line}, in charge\n    {code}\n'
    return failures.cause_of(task, Failure(type, message, frames))


def raised(call, *arguments):
    with pytest.raises(Exception) as caught:
        call(*arguments)
    return Failure.of(caught.value)


def assert_groups(call, *groups):
    """Check that the arguments of each group fail with one cause, which no other group has."""
    seen = {}
    for group in groups:
        errors = [raised(call, argument) for argument in group]
        cause, *others = {failures.cause_of("task", error) for error in errors}
        assert not others, errors
        assert seen.setdefault(cause, errors[0]) is errors[0]
        assert failures.origin("task", errors[0]).place.startswith("test_failures.py:")


@pytest.fixture(scope="module")
def upstream():
    """A server that answers /STATUS/CODE/... with that status, and with the code as S3 would."""

    async def answer(scope, receive, send):
        _, status, code, *_ = scope["path"].split("/")
        body = f"<Error><Code>{code}</Code><Message>Refused.</Message></Error>"
        await Response(body, int(status))(scope, receive, send)

    with in_thread(answer) as address:
        yield address


@pytest.mark.parametrize("library", ["httpx", "requests"])
def test_http_errors_are_grouped_by_status_and_not_by_path(upstream, library):
    session = requests.Session()
    session.trust_env = False
    with httpx.Client(verify=False, trust_env=False) if library == "httpx" else session as client:
        paths = ("users/ada", "users/7?page=404", "orders/429")
        groups = [[f"{upstream}/{code}/{path}" for path in paths] for code in (401, 404, 429, 503)]
        assert_groups(lambda url: client.get(url).raise_for_status(), *groups)


def test_botocore_errors_are_grouped_by_code_and_operation(upstream, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    config = botocore.config.Config(
        signature_version=botocore.UNSIGNED, retries={"total_max_attempts": 1}, proxies={}
    )
    s3 = botocore.session.Session().create_client(
        "s3", "us-east-1", endpoint_url=upstream, config=config
    )

    def call(request):
        operation, status, key = request
        getattr(s3, operation)(Bucket=status, Key=key)

    ways = [("get_object", "404", "NoSuchKey"), ("get_object", "403", "AccessDenied")]
    ways += [("get_object", "403", "ExpiredToken"), ("put_object", "403", "AccessDenied")]
    ways += [("head_object", "404", "x"), ("head_object", "403", "x")]
    assert_groups(call, *([(*way[:2], f"{way[2]}/{key}") for key in ("a", "b7")] for way in ways))


TABLE = "CREATE TEMP TABLE users (email TEXT UNIQUE, name TEXT UNIQUE NOT NULL, age INTEGER)"
USERS = "INSERT INTO users VALUES ('a@x.org', 'ada', 1), ('g@y.org', 'grace', 2)"
ROWS = (
    [("a@x.org", "new", 1), ("g@y.org", "newer", 2)],
    [("n@x.org", "ada", 1), ("m@x.org", "grace", 2)],
    [("first", None, 1), ("second", None, 2)],
)


def test_psycopg_errors_are_grouped_by_constraint_and_column_and_not_by_value(postgres_url):
    with psycopg.connect(postgres_url.partition("?")[0], autocommit=True) as db:
        db.execute(f"{TABLE}; {USERS}")
        words = [("x", "y", "old"), ("x", "y", "young")]
        insert = "INSERT INTO users VALUES (%s, %s, %s)"
        assert_groups(lambda row: db.execute(insert, row), *ROWS, words)
        names = ("phone FROM users", "fax FROM users", "1 FROM orders", "1 FROM carts")
        assert_groups(lambda name: db.execute(f"SELECT {name}"), *([name] for name in names))


@pytest.mark.parametrize("driver", ["sqlite", "psycopg"])
def test_sqlalchemy_errors_are_grouped_without_their_parameters(request, driver):
    def connect():
        if driver == "sqlite":
            return sqlite3.connect(":memory:")
        return psycopg.connect(request.getfixturevalue("postgres_url").partition("?")[0])

    url = "sqlite://" if driver == "sqlite" else "postgresql+psycopg://"
    engine = sqlalchemy.create_engine(url, creator=connect, isolation_level="AUTOCOMMIT")
    insert = sqlalchemy.text("INSERT INTO users VALUES (:a, :b, :c)")
    with engine.connect() as db, closing(db.connection.dbapi_connection):
        db.exec_driver_sql(TABLE)
        db.exec_driver_sql(USERS)
        assert_groups(lambda row: db.execute(insert, dict(zip("abc", row, strict=True))), *ROWS)
        db.invalidate()


def test_an_error_that_wraps_others_is_grouped_by_those():
    def wrap(inner):
        raise RuntimeError("cannot sync") from inner

    def gather(inner):
        raise ExceptionGroup("unhandled errors in a TaskGroup", inner)

    gone, slow = (OSError(f"HTTP {code} for order {n}") for code, n in ((404, 1), (429, 2)))
    assert_groups(wrap, [gone, OSError("HTTP 404 for order 77")], [slow])
    assert_groups(gather, [[gone], [gone, gone]], [[slow]], [[gone, slow]])


def test_keys_and_attributes_tell_errors_apart_and_bad_input_does_not():
    assert_groups({}.__getitem__, ["email"], ["price"], ["line1"], ["line2"], [7, 8])
    assert_groups(lambda name: getattr(None, name), ["email"], ["price"])
    assert_groups(int, ["old", "young"])


@pytest.mark.parametrize(
    "messages",
    [
        ("no order 7", "no order 123456", "no order 404"),
        ("no order ORD-7", "no order ORD-404"),
        ("job 0b9f3c1e-7a5d-4c2b-9e1f-aa00bb11cc22", "job deadbeef-abcd-4c2b-9e1f-ffffffffffff"),
        ("bounced: ada@example.com", "bounced: grace@example.org"),
        ("no customer cus_NffrFeUfNVHib", "no customer cus_9s6XKzkNRiz8i3"),
        ("cannot open /tmp/a/b.png", "cannot open /tmp/c.png", "cannot open uploads/d.png"),
        ("missing [1, 2, 3]", "missing [4]"),
        ("can't reach it after 1.5 s", "can't reach it after 30 s"),
        (
            "Max retries exceeded with url: /a (at 0x7f3a)",
            "Max retries exceeded with url: /b (at 0x1)",
        ),
    ],
)
def test_messages_that_differ_only_in_particulars_have_one_cause(messages):
    assert len({cause(message) for message in messages}) == 1


def test_another_message_type_place_or_task_is_another_cause():
    forms = ("HTTP {}", "upstream returned {}", "{}", "[{}] refused", "failed with {}: no")
    forms += ("it sent a {}", "unexpected {} from the bank", "Stripe {} error", "E{}")
    messages = [form.format(code) for form in forms for code in (404, 429, 500)]
    messages += ["PAYMENT_URL is not set", "card already charged", "exit status 1", "exit status 2"]
    messages += ["cannot reach https://pay.test/a", "cannot reach https://mail.test/a"]
    causes = [*map(cause, (*messages, "x", "got text/html", "got image/png"))]
    causes += [cause("x", type="KeyError"), cause("x", code="pay()"), cause("x", task="refund")]
    assert len(set(causes)) == len(causes)


def test_a_deploy_that_moves_the_line_or_the_file_does_not_split_a_cause():
    assert cause("x", folder="/releases/2", line=10) == cause("x")


def test_an_app_that_is_installed_is_still_told_from_its_libraries():
    frames = [("shop/pay.py", 9, "charge"), ("httpx/_models.py", 829, "raise_for_status")]
    text = "".join('  File "/venv/site-packages/{}", line {}, in {}\n'.format(*f) for f in frames)
    assert failures.origin("shop.pay.charge", Failure("E", "", text)).place == "pay.py:9 in charge"


def test_every_failed_job_is_grouped_and_a_retry_forgets_the_cause(store, monkeypatch):
    monkeypatch.setattr(failures, "BATCH", 2)
    driver = Driver(store)

    def groups():
        with store.db.session() as session:
            chosen = Selection(states=("failed",), as_of=session.now())
            found = failed.by_cause(session, chosen, start=0, limit=9)
        return found.ungrouped, [(group.latest[0].task, group.jobs) for group in found.groups]

    for number, task in enumerate("baaaa"):
        driver.end(driver.start(str(number), task=task), "failed")
    assert failures.group_some(store.db) and groups() == (3, [("a", 2)])
    while failures.group_some(store.db):
        pass
    assert groups() == (0, [("a", 4), ("b", 1)])
    driver.retry("0")
    driver.end(driver.claim(), "failed")
    assert groups() == (1, [("a", 4)])
