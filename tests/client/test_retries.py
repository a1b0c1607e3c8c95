"""Which errors are retried, and when."""

from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

import sooner
from sooner.client.retries import retry_policy
from sooner.testing import run_jobs


def attempts(app, error, **options):
    @app.task(name="call", retries=2, **options)
    def call():
        raise error

    job = call.enqueue()
    run_jobs(app, fast_forward=True)
    assert job.refresh().state == "failed"
    return job.attempts


@pytest.mark.parametrize(
    ("retry_on", "error", "expected"),
    [
        ((ConnectionError,), ConnectionResetError(), 3),
        (ConnectionError, KeyError(), 1),
        ([KeyError, OSError], OSError(), 3),
        ((), OSError(), 1),
        ((), sooner.Retry(), 3),
        (Exception, sooner.GiveUp(), 1),
        (lambda error: error.args == (503,), OSError(503), 3),
        (lambda error: error.args == (503,), OSError(404), 1),
        (lambda error: error.no_such_field, OSError(), 3),
        (OSError, ExceptionGroup("", [OSError(), ExceptionGroup("", [sooner.Retry()])]), 3),
        (OSError, ExceptionGroup("", [OSError(), KeyError()]), 1),
        (None, ExceptionGroup("", [sooner.Retry(1), sooner.GiveUp()]), 1),
    ],
)
def test_only_what_retry_on_names_is_retried(embedded, retry_on, error, expected):
    assert attempts(embedded, error, retry_on=retry_on) == expected


@pytest.mark.parametrize("retry_on", ["OSError", int, (OSError, 3), OSError(), True])
def test_retry_on_that_names_no_exception_is_refused(embedded, retry_on):
    with pytest.raises(sooner.InvalidInput, match="retry_on= takes"):
        embedded.task(name="call", retry_on=retry_on)(lambda: None)


@pytest.mark.parametrize("name", ["GiveUp", "Retry"])
def test_a_job_names_control_flow_as_users_import_it(embedded, name):
    @embedded.task(retries=0)
    def call():
        raise getattr(sooner, name)

    job = call.enqueue()
    run_jobs(embedded)
    assert job.refresh().error.type == f"sooner.{name}"


def test_retry_waits_its_own_delay_and_spends_a_retry(app):
    @app.task(name="call", retries=1)
    def call():
        raise sooner.Retry("7200")

    job = call.enqueue()
    run_jobs(app)
    record = app.store.jobs.get(job.id)
    assert record.state == "scheduled"
    assert record.ready_at - record.enqueued_at == pytest.approx(7200, abs=60)
    run_jobs(app, fast_forward=True)
    assert (job.refresh().state, job.attempts) == ("failed", 2)


def test_retry_after_is_read_in_each_of_its_forms():
    later = datetime.now(UTC) + timedelta(hours=1)
    dates = (format_datetime(later, usegmt=True), later.ctime(), later)
    for delay in (3600, " 3600 ", b"3600", timedelta(hours=1), *dates):
        assert sooner.Retry(delay).seconds == pytest.approx(3600, abs=60)
    for past in (-3, "-3", "Sun, 06 Nov 1994 08:49:37 GMT"):
        assert sooner.Retry(past).seconds == 0
    for unreadable in (None, "", "soon", "nan", "inf", "9" * 400, b"\xff"):
        assert sooner.Retry(unreadable).seconds is None


@pytest.mark.parametrize(
    ("options", "failures", "longest"),
    [
        ({"max_backoff": 600}, 30, 600),
        ({"max_backoff": timedelta(days=1)}, 30, 86400),
        ({"backoff": 60, "max_backoff": 10}, 0, 10),
        ({"backoff": 7200}, 30, 7200),
    ],
)
def test_backoff_stops_doubling_at_its_cap(embedded, options, failures, longest):
    task = embedded.task(name="call", retries=99, **options)(lambda: None)
    assert longest / 2 <= retry_policy(task.config).retry_in(failures) <= longest


@pytest.mark.parametrize(
    ("how", "kind"), [("from", KeyError), ("within", KeyError), ("from None", sooner.Retry)]
)
def test_job_that_runs_out_of_retries_fails_with_the_error_behind_its_retry(embedded, how, kind):
    @embedded.task(retries=1)
    def call():
        try:
            raise KeyError("card")
        except KeyError as error:
            if how == "within":
                raise sooner.Retry(30)  # noqa: B904
            raise sooner.Retry(30) from (error if how == "from" else None)

    job = call.enqueue()
    with pytest.raises(kind):
        run_jobs(embedded, fast_forward=True, raise_errors=True)
    assert job.refresh().attempts == 2
    assert str(job.error) == ("KeyError: 'card'" if kind is KeyError else "sooner.Retry: 30")
    assert "raise sooner.Retry(30)" in job.error.traceback
