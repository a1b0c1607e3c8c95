"""When jobs are due: `at=`, rescheduling and debouncing."""

import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import sooner
from sooner.testing import run_jobs

LATER = datetime(2100, 1, 1, 9, tzinfo=ZoneInfo("Asia/Tokyo"))


@pytest.fixture
def ship(app):
    @app.task(name="ship")
    def ship(order: int = 0, note: str = "") -> int:
        ship.ran.append(order)
        return order

    ship.ran = []
    return ship


def due(app, job):
    return app.store.jobs.get(job.id).ready_at


def test_job_is_due_at_exactly_its_time_and_a_past_time_means_now(app, ship):
    future = ship.using(at=LATER).enqueue(1)
    soon = ship.using(at=3600).enqueue(2)
    first = ship.enqueue(3)
    for order, past in enumerate((datetime(1999, 1, 1, tzinfo=UTC), -5, timedelta(days=-1)), 4):
        ship.using(at=past, expires=600).enqueue(order)
    assert (future.state, due(app, future)) == ("scheduled", LATER.timestamp())
    assert due(app, soon) - due(app, first) == pytest.approx(3600, abs=60)
    run_jobs(app)
    assert ship.ran == [3, 4, 5, 6]


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("when", "cause"),
    [
        (datetime(2100, 1, 1), "no time zone"),
        (time.time(), "looks like a timestamp"),
        ("tomorrow", "must be a datetime"),
        (float("nan"), "got nan"),
        (datetime.max.replace(tzinfo=UTC), "within 100 years"),
    ],
    ids=["naive", "timestamp", "text", "nan", "far"],
)
def test_unclear_time_is_refused(ship, when, cause):
    with pytest.raises(sooner.InvalidInput, match=cause):
        ship.using(at=when)
    with pytest.raises(sooner.InvalidInput, match=cause):
        ship.enqueue().reschedule(when)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_job_has_one_time(ship):
    with pytest.raises(sooner.InvalidInput, match="not both"):
        ship.using(at=LATER, delay=5)
    assert ship.using(at=LATER).using(delay=0).enqueue().state == "ready"


@pytest.mark.parametrize("options", [{}, {"tenant": "acme"}, {"coalesce": "k"}, {"lock": "k"}])
def test_job_can_be_put_off_and_brought_forward(app, ship, options):
    job = ship.using(expires=600, **options).enqueue(1)
    assert job.reschedule(LATER)
    assert (job.state, due(app, job), run_jobs(app)) == ("scheduled", LATER.timestamp(), [])
    assert job.reschedule()
    run_jobs(app)
    assert job.result(0) == 1
    assert not job.reschedule(5)


def test_expiry_moves_with_the_job(app, ship):
    job = ship.using(delay=3600, expires=0.05).enqueue()
    job.reschedule(0)
    time.sleep(0.1)
    run_jobs(app)
    assert job.refresh().state == "expired"


def test_reschedule_wakes_a_deferred_job_but_not_a_running_one(app):
    @app.task(name="poll", retries=0)
    def poll() -> bool:
        me = sooner.current_job()
        if me.attempt == 1:
            raise sooner.Defer(3600)
        return app.job(me.id).reschedule(60)

    job = poll.enqueue()
    run_jobs(app)
    assert job.reschedule(-1)
    run_jobs(app)
    assert job.result(0) is False


def test_rescheduled_job_still_waits_for_its_parent(app, ship):
    parent = ship.using(delay=3600).enqueue(1)
    child = ship.using(after=parent).enqueue(2)
    assert child.reschedule(0) and not run_jobs(app)
    assert child.reschedule(LATER) and parent.reschedule(0)
    run_jobs(app)
    assert (ship.ran, child.refresh().state) == ([1], "scheduled")


def test_twenty_triggers_give_one_run_after_the_last(app, ship):
    jobs = [ship.using(coalesce="k", debounce=600).enqueue(n) for n in range(20)]
    last = app.store.jobs.get(jobs[-1].id).enqueued_at
    assert due(app, jobs[0]) == pytest.approx(last + 600, abs=1e-4)
    assert not run_jobs(app)
    assert jobs[7].reschedule(0)
    run_jobs(app)
    assert ship.ran == [19]
    assert {job.result(0) for job in jobs} == {19}


def test_triggers_cannot_put_a_run_off_past_the_longest_delay(app, ship):
    first = ship.using(coalesce="k", debounce=10).enqueue()
    ship.using(coalesce="k", debounce=5000).enqueue()
    began = app.store.jobs.get(first.id).enqueued_at
    assert due(app, first) == pytest.approx(began + 100, abs=1e-4)
    ship.using(coalesce="k", debounce=5000, max_debounce=1).enqueue()
    assert due(app, first) < began + 100


def test_a_trigger_does_not_put_off_a_job_that_was_not_debounced(app, ship):
    ship.using(coalesce="k", debounce=600).enqueue(1)
    ship.using(coalesce="k").enqueue(2)
    ship.using(coalesce="k", debounce=600).enqueue(3)
    run_jobs(app)
    assert ship.ran == [3]


def test_without_a_key_only_equal_calls_are_debounced_together(app, ship):
    debounced = ship.using(debounce=600)
    debounced.enqueue(1, "a")
    debounced.enqueue(note="a", order=1)
    debounced.enqueue(2, "a")
    run_jobs(app, fast_forward=True)
    assert ship.ran == [1, 2]


def test_equal_dicts_are_debounced_together_in_any_order(embedded):
    echo = embedded.task(name="echo", debounce=600)(lambda value: value)
    values = [{"a": 0.5, "b": 2**70}, {"b": 2**70, "a": 0.5}, {"b": 2**70 + 1, "a": 0.5}]
    jobs = echo.enqueue_many([(value,) for value in values])
    run_jobs(embedded, fast_forward=True)
    assert [job.result(0) for job in jobs] == values
    assert sum(job.attempts for job in jobs) == 2


def test_trigger_during_a_run_gives_one_more_run(app):
    @app.task(name="index", coalesce=lambda n: "all", debounce=600)
    def index(n: int) -> int:
        if n == 0:
            later.extend(index.enqueue_many([(1,), (2,)]))
        return n

    later = []
    index.enqueue(0).reschedule(0)
    assert len(run_jobs(app)) == 1
    assert later[0].refresh().state == "scheduled"
    assert len(run_jobs(app, fast_forward=True)) == 1
    assert later[0].result(0) == 2
